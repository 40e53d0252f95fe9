"""The shortcut for usual steps stores what the general path would, and leaves the rest to it."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import Bank, CompressedReplayBuffer
from replaybank.bank.express import REFUSED
from replaybank.bank.ring import Ring
from tests.bank.twin import leaves
from tests.interrupts import first_runs, interrupted
from tests.play import assert_same_samples, box

VECTOR, IMAGE = spaces.Box(-np.inf, np.inf, (3,), np.float32), box((1, 24, 24))
ACTIONS = [spaces.Discrete(300, start=-5), spaces.Box(-1, 1, (2,), np.float32)]
REWARDS = [0.0, 1.0, -128.0, 127.0, 1.0, 0.0, -0.0, 128.0, 0.1, 1e35, np.nan, 0.0]  # the first six fit a byte


@pytest.fixture
def taken(monkeypatch):
    """For each try at the shortcut, whether it stored the step."""
    found, add = [], Ring.add_usual

    def noting(*args):
        found.append((first := add(*args)) != REFUSED)
        return first

    monkeypatch.setattr(Ring, "add_usual", noting)
    return found


def steps(space, actions, n_envs, count=60):
    """With ends, unannounced jumps, and arrays that are read-only or strided."""
    rng, lead = np.random.default_rng(0), (n_envs,) if n_envs else ()
    actions.seed(0)
    obs = rng.integers(0, 9, lead + space.shape).astype(space.dtype)
    for step in range(count):
        next_obs = rng.integers(0, 9, obs.shape).astype(space.dtype)
        action = np.array([actions.sample() for _ in range(n_envs or 1)]).reshape(lead + actions.shape)
        reward = np.full(lead, REWARDS[step // 5])
        if step % 13 == 7:
            next_obs, action = (
                np.repeat(next_obs, 2, -1)[..., ::2],
                np.asfortranarray(action).reshape(action.shape),
            )
        next_obs.flags.writeable = step % 17 != 9
        yield obs, action, reward[()], next_obs, np.full(lead, step % 11 == 10)[()], np.zeros(lead, bool)[()]
        obs = next_obs + (step % 9 == 4)


def new_bank(space, actions, n_envs):
    return Bank(24, space, actions, **({"n_envs": n_envs, "autoreset": "disabled"} if n_envs else {}))


def contents(bank):
    batch = bank.get(bank.ids, n_steps=3)
    values = [np.asarray(leaf).tobytes() for part in batch if part is not None for leaf in leaves(part)]
    return values, [len(episode) for episode in bank.episodes]


@pytest.mark.parametrize("n_envs", [None, 3])
@pytest.mark.parametrize("actions", ACTIONS, ids=["discrete", "box"])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_a_bank_holds_the_same_either_way(space, actions, n_envs, taken, monkeypatch):
    quick, general = new_bank(space, actions, n_envs), new_bank(space, actions, n_envs)
    for number, step in enumerate(steps(space, actions, n_envs)):
        ids = quick.add(*step)
        with monkeypatch.context() as patch:
            patch.setattr(Ring, "add_usual", lambda *_: REFUSED)
            np.testing.assert_equal(ids, general.add(*step))
        assert contents(quick) == contents(general)
        if number == 40:
            quick = pickle.loads(pickle.dumps(quick))
    assert 25 < sum(taken) < 55


@pytest.mark.parametrize("actions", [spaces.Discrete(200), ACTIONS[1]], ids=["discrete", "box"])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_a_buffer_samples_as_sb3s_does(space, actions, taken):
    ours, theirs = (cls(24, space, actions, "cpu", 2) for cls in (CompressedReplayBuffer, ReplayBuffer))
    for number, (obs, action, reward, next_obs, done, _) in enumerate(steps(space, actions, 2)):
        if number == 32 and not actions.shape:
            action = action - 1000  # SB3 stores it
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, action, reward.astype(np.float32), done, [{}, {}])
        assert_same_samples(ours, theirs, seed=number)
    assert sum(taken) > 15


@pytest.mark.parametrize(("action", "reward"), [(295, 0.0), (-6, 0.0), (2**70, 0.0), (0, 1e300)])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_bad_values_are_still_refused(space, action, reward):
    bank, obs = new_bank(space, ACTIONS[0], None), np.zeros(space.shape, space.dtype)
    for _ in range(3):
        bank.add(obs, 0, 0.5, obs.copy(), False, False)
    before = contents(bank)
    with pytest.raises((ValueError, TypeError), match=r"action|reward"):
        bank.add(obs, action, reward, obs + 1, False, False)
    assert contents(bank) == before


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_an_interrupt_leaves_all_of_a_step_or_none(space, taken):
    first = list(steps(space, ACTIONS[0], 2, 5))
    whole = new_bank(space, ACTIONS[0], 2)
    for step in first:
        whole.add(*step)
    assert taken[3]

    def started():
        bank = new_bank(space, ACTIONS[0], 2)
        for step in first[:3]:
            bank.add(*step)
        return bank

    for line in first_runs(partial(started().add, *first[3]), "bank"):
        interrupted(partial((bank := started()).add, *first[3]), line)
        for step in first[len(bank) // 2 :]:
            bank.add(*step)
        assert contents(bank) == contents(whole)
