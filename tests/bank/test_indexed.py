"""`Indexed` against plain arrays."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank.bank import indexed
from replaybank.bank.indexed import Indexed
from replaybank.bank.owners import indexed_ring
from tests.interrupts import interrupted

FRAMES, VECTOR = (2, 16, 24), (2, 3, 3)


class Twins:
    """Each frame holds its lane and its step."""

    def __init__(self, size, shape=FRAMES, sides=2):
        self.ours = Indexed(size, shape, np.dtype(np.uint8), sides)
        self.arrays, self.steps = np.zeros((sides, size, *shape), np.uint8), np.zeros(8, int)

    def transitions(self, lanes):
        sides = np.zeros((len(self.arrays), len(lanes), *self.ours.shape), np.uint8)
        for item, lane in enumerate(lanes):
            self.steps[lane] += 1
            steps = self.steps[lane] + np.arange(len(sides))[:, None] + np.arange(2)
            sides[:, item, :, 0, 0], sides[:, item, :, 1, 1], sides[:, item, :, 2, 2] = (
                lane,
                steps,
                steps >> 8,
            )
        return sides

    def write(self, indices, lanes=None):
        indices, lanes = np.array(indices), np.array(lanes or [0] * len(indices))
        self.arrays[:, indices] = sides = self.transitions(lanes)
        self.ours.write(indices, lanes, list(sides))
        return self

    def check(self):
        np.testing.assert_array_equal(self.ours.read(np.arange(self.ours.size)), self.arrays)


WRITES = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3)), min_size=1, max_size=30)


@settings(max_examples=60)
@given(
    st.lists(WRITES | st.sampled_from(["pickle", "clear", "update"]), max_size=20),
    st.sampled_from([FRAMES, VECTOR]),
    st.sampled_from([1, 2]),
)
def test_any_writes_read_back(moves, shape, sides):
    twins = Twins(12, shape, sides)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "_MIN_SPILL", 3)
        for move in moves:
            before, pending = twins.arrays.copy(), twins.ours.fetch(np.arange(12))
            if move == "pickle":
                twins.ours = pickle.loads(pickle.dumps(twins.ours))
            elif move == "clear":
                twins.ours.clear()
                twins.arrays[:] = 0
            elif move == "update":
                twins.arrays[-1, ::3] += 1
                twins.ours.update(np.arange(12), {sides - 1: twins.arrays[-1]})
            else:
                twins.write(*zip(*move, strict=True))
            twins.check()
            np.testing.assert_array_equal(pending(1), before)


def kept(ours):
    return sum(len(ring["owners"]) for ring in ours.state()["rings"])


def test_writing_in_turn_or_writing_back_the_same_values_moves_nothing():
    twins = Twins(100)
    for first in range(0, 700, 7):
        twins.write(np.arange(first, first + 7) % 100)
        twins.ours.update(np.arange(5), dict(enumerate(twins.arrays[:, :5])))
        assert kept(twins.ours) == min(first + 7, 100)


@pytest.mark.parametrize("hot", [5, 200, 600])
def test_memory_stays_level_under_random_writes_and_returns_after_a_lap(hot):
    twins, rng, sizes = Twins(600).write(range(600)), np.random.default_rng(0), []
    for _ in range(400):
        twins.write(rng.integers(hot, size=30))
        sizes.append(twins.ours.nbytes)
    assert 600 < kept(twins.ours) <= 3 * 600 + 75
    assert max(sizes[200:]) < 1.2 * max(sizes[:200])
    twins.check()
    assert kept(twins.write(range(600)).write([0]).ours) == 600


@pytest.mark.parametrize("lanes", [[0] * 5, [0, 1, 2, 0, 1]], ids=["same lanes", "more lanes"])
def test_an_interrupted_write_stores_all_or_nothing(lanes, monkeypatch):
    monkeypatch.setattr(indexed_ring, "_CALL_TRANSITIONS", 2)
    monkeypatch.setattr(indexed, "_MIN_SPILL", 3)
    start, indices = Twins(12).write(range(12)).write([5, 6, 7]), np.array([0, 9, 5, 1, 6])
    outcomes = set()
    for line in itertools.count(0, 17):
        twins = copy.deepcopy(start)
        sides = twins.transitions(lanes)
        if not interrupted(partial(twins.ours.write, indices, np.array(lanes), list(sides)), line):
            break
        outcomes.add(stored := np.array_equal(twins.ours.read(indices), sides))
        if stored:
            twins.arrays[:, indices] = sides
        twins.check()
        twins.write([3, 4, 8, 3]).check()
    assert outcomes == {False, True}


def test_threads_read_whole_transitions_during_writes():
    twins, rng = Twins(50).write(range(50)), np.random.default_rng(0)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [twins.write(rng.integers(50, size=9)) for _ in range(200)])
        while not writing.done():
            obs, next_obs = twins.ours.read(np.arange(50))
            assert (obs[:, 1] == next_obs[:, 0]).all() and (obs[:, 0, 1, 1] + 1 == obs[:, 1, 1, 1]).all()
        writing.result()
    twins.check()


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["rings"][0]["owners"].put(0, 12),
        lambda state: state["rings"][0]["owners"].put(0, -2),
        lambda state: state["rings"][0]["owners"].put([0, 1], 3),
        lambda state: state["rings"][0]["lanes"].put(0, 1),
        lambda state: state["rings"][0].update(count=99),
        lambda state: state["rings"][1].update(count=13),
        lambda state: state.update(rings=[]),
        lambda state: state.update(dtype="|O"),
        lambda state: state.update(shape=[2, 16, 25]),
        lambda state: state.update(sides=3),
    ],
)
def test_a_damaged_state_is_refused(damage):
    state = Twins(12).write(range(12)).write([5, 6]).ours.state()
    damage(state)
    with pytest.raises(ValueError, match="damaged"):
        Indexed.from_state(state)
