import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import replaybank
from replaybank.sampling.priorities import Priorities
from tests.play import Play, assert_same_samples, box


def numbered(size, count, n_envs=1, **options):
    """A buffer whose observations hold their transition's number."""
    space = box((1,), np.float32)
    buffer = replaybank.CompressedReplayBuffer(
        size, space, spaces.Discrete(2), "cpu", n_envs, prioritized=True, **options
    )
    grow(buffer, 0, count)
    return buffer


def grow(buffer, first, stop):
    zeros = np.zeros(buffer.n_envs, int)
    for obs in np.arange(first, stop, dtype=np.float32).reshape(-1, buffer.n_envs, 1):
        buffer.add(obs, obs + buffer.n_envs, zeros, zeros, zeros, [{}] * buffer.n_envs)


def numbered_bank(capacity, count):
    bank = replaybank.Bank(
        capacity, spaces.Discrete(2000), spaces.Discrete(2), prioritized=True, alpha=1, seed=0
    )
    bank.add_episode(np.arange(count + 1), np.zeros(count, int), np.zeros(count), terminated=True)
    return bank


def shares(buffer, count):
    np.random.seed(0)
    return np.bincount(buffer.sample(20_000).observations[:, 0].long(), minlength=count) / 20_000


@settings(max_examples=40)
@given(st.integers(1, 5000), st.floats(0.01, 1), st.floats(0, 1), st.integers(0, 99))
def test_the_tree_agrees_with_a_cumulative_sum(capacity, filled, alpha, seed):
    count, rng = max(int(capacity * filled), 1), np.random.default_rng(seed)
    tree, priorities = Priorities(capacity, alpha), 10 ** rng.uniform(-3, 3, count)
    tree.update(np.arange(count), priorities, 0)
    mass = (priorities**alpha).astype(np.float32).astype(float)
    np.random.seed(seed)
    expected = np.searchsorted(
        np.cumsum(mass), (np.arange(64) + np.random.random(64)) / 64 * mass.sum(), "right"
    )
    np.random.seed(seed)
    numbers, weights = tree.tree.draw(np.random.get_bit_generator(), 64, 0.7, False, count, 0)
    assert sorted(numbers) == expected.tolist()
    importance = (count * mass / mass.sum()) ** -0.7
    np.testing.assert_allclose(weights, importance[numbers] / importance.max(), 1e-5)


def test_a_million_wild_updates_leave_no_drift():
    buffer, rng = numbered(200, 100, alpha=1), np.random.default_rng(0)
    for _ in range(100):
        buffer.update_priorities(rng.integers(100, size=10_000), 10 ** rng.uniform(-6, 6, 10_000))
        assert buffer.sample(500).indices.max() < 100
    final = 1e-6 * np.arange(1, 101)
    buffer.update_priorities(np.arange(100), final)
    np.testing.assert_allclose(shares(buffer, 100), final / final.sum(), atol=1e-4)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_late_update_leaves_the_new_transition_its_own_priority(n_envs):
    buffer = numbered(4, 4, n_envs, alpha=1)
    batch = buffer.sample(4)
    grow(buffer, 4, 6)
    buffer.sample(4)
    buffer.update_priorities(batch.indices, th.full((4, 1), 0.25))
    np.testing.assert_allclose(shares(buffer, 6), [0, 0, 0.1, 0.1, 0.4, 0.4], atol=1e-3)


def test_an_update_from_before_a_reset_is_late_too():
    buffer = numbered(4, 3, alpha=1)
    batch = buffer.sample(3)
    buffer.reset()
    grow(buffer, 0, 2)
    buffer.update_priorities(batch.indices, [9, 1, 1])
    np.testing.assert_allclose(shares(buffer, 2), [0.5, 0.5], atol=1e-3)


def test_new_transitions_get_the_highest_priority_and_zeros_can_still_be_drawn():
    buffer = numbered(4, 2, alpha=1)
    buffer.update_priorities([0, 1], [0, 0])
    np.testing.assert_allclose(shares(buffer, 2), [0.5, 0.5], atol=1e-3)
    buffer.update_priorities([0, 1], [2, 4])
    grow(buffer, 2, 3)
    np.testing.assert_allclose(shares(buffer, 3), [0.2, 0.4, 0.4], atol=1e-3)


@pytest.mark.parametrize(
    ("indices", "priorities"),
    [
        ([0, 1], [5, np.nan]),
        ([0, 1], [5, -1]),
        ([0, 1], [5, np.inf]),
        ([0, 2], [5, 1]),
        ([0, -1], [5, 1]),
        ([0, 1], [5]),
        ([0.0], [5]),
    ],
)
def test_a_bad_update_changes_nothing(indices, priorities):
    buffer = numbered(4, 2)
    with pytest.raises(ValueError, match=r"(?i)priorit|index"):
        buffer.update_priorities(indices, priorities)
    np.testing.assert_allclose(shares(buffer, 2), [0.5, 0.5], atol=1e-3)


def test_beta_anneals_from_where_it_began():
    buffer = numbered(4, 2, alpha=1, beta=0.5)
    buffer.update_priorities([0, 1], [1, 16])
    for progress, beta in [(0.5, 0.75), (1, 1), (0, 0.5)]:
        buffer.anneal_beta(progress)
        assert buffer.sample(50).weights.min().item() == pytest.approx(16**-beta)


def test_new_transitions_get_the_highest_priority_that_is_held_now(tmp_path):
    buffer = numbered(600, 300, alpha=1)
    buffer.update_priorities(np.arange(300), np.r_[0.5, np.full(298, 0.25), 1e6])
    buffer.update_priorities([299], [0.25])
    buffer.save(tmp_path / "saved")
    for each in (buffer, replaybank.load(tmp_path / "saved", "cpu")):
        grow(each, 300, 301)
        np.testing.assert_allclose(shares(each, 301) * 303, np.r_[2, np.ones(299), 2], atol=0.04)


def test_a_priority_that_has_been_pushed_out_is_not_passed_on():
    bank = numbered_bank(4, 4)
    bank.update_priorities(bank.ids, [1e6, 1, 1, 2])
    bank.add(4, 0, 0, 5, False, False, priority=1)
    bank.add(5, 0, 0, 6, False, False)
    bank.add_episode([6, 7], [0], [0], terminated=True)
    assert np.bincount(bank.sample(700).id).tolist() == [0, 0, 0, 200, 100, 200, 200]


def draws(bank):
    """Each way to draw by priority, as a function from a size to the ids and the weights."""
    buffer = replaybank.CompressedReplayBuffer.from_bank(bank, prioritized=True, device="cpu")
    view, tensors = bank.view(bank.episodes), bank.on("cpu")
    np.random.seed(0)

    def from_buffer(size):
        batch = buffer.sample(size)
        return batch.indices, batch.weights.numpy().ravel()

    def with_ids(draw):
        def drawn(size):
            batch = draw(size)
            return np.asarray(batch.id).reshape(size, -1)[:, 0], np.asarray(batch.weight)

        return drawn

    return [from_buffer] + [
        with_ids(draw)
        for each in (bank, view, tensors)
        for draw in (
            each.sample,
            each.sample_windows,
            partial(each.sample_sequences, length=1),
            lambda size, each=each: next(each.batches(size)),
        )
    ]


def test_the_order_of_the_rows_tells_nothing():
    for draw in draws(numbered_bank(1000, 1000)):
        minibatches = draw(1024)[0].reshape(4, -1)
        np.testing.assert_allclose(minibatches.mean(1), 500, atol=70)  # four standard errors
        assert abs(np.corrcoef(minibatches.ravel()[1:], minibatches.ravel()[:-1])[0, 1]) < 0.13


def test_every_order_is_as_likely():
    bank = numbered_bank(3, 3)
    counts = Counter(tuple(bank.sample(3).id) for _ in range(900))
    assert len(counts) == 6 and min(counts.values()) > 110


def test_a_priority_of_zero_does_not_shrink_every_weight():
    bank = numbered_bank(4, 4)
    bank.update_priorities(bank.ids, [0, 1, 1, 32])
    for draw in draws(bank):
        ids, weights = draw(200)
        is_real = ids >= 0  # a sequence may begin at the closing step
        np.testing.assert_allclose(weights[is_real], np.where(ids[is_real] == 3, 32**-0.4, 1), 1e-6)


def test_a_buffer_can_scale_its_weights_over_all_that_it_holds(tmp_path):
    buffer = numbered(4, 4, normalize="buffer")
    buffer.update_priorities(range(4), [0, 1, 1, 1])
    buffer.save(tmp_path / "saved")
    resized = replaybank.CompressedReplayBuffer.from_bank(buffer.bank, buffer_size=9)
    for each in (buffer, replaybank.load(tmp_path / "saved", "cpu"), resized):
        np.testing.assert_allclose(each.sample(9).weights, 1e-12 ** (0.6 * 0.4), 1e-5)
        each.normalize = "batch"
        assert (each.sample(9).weights == 1).all()
    with pytest.raises(ValueError, match="normalize must be"):
        buffer.normalize = True


def test_priorities_are_saved(tmp_path):
    play = Play(n_envs=2)
    buffer = play.build(replaybank.CompressedReplayBuffer, 30, prioritized=True, n_steps=2)
    play.fill(3, buffer)
    buffer.reset()
    play.fill(22, buffer)
    buffer.anneal_beta(0.3)
    indices = buffer.sample(20).indices
    buffer.update_priorities(indices, np.arange(20))
    buffer.save(tmp_path / "saved")
    copies = [pickle.loads(pickle.dumps(buffer)), replaybank.load(tmp_path / "saved", "cpu")]
    play.fill(5, buffer, *copies)
    for each in (buffer, *copies):
        each.update_priorities(indices, np.arange(20)[::-1])
    for copy in copies:
        assert_same_samples(copy, buffer)


def test_priorities_that_nobody_updates_draw_a_warning(recwarn):
    neglected, tended = numbered(4, 2), numbered(4, 2)
    tended.update_priorities([0], [1])
    for buffer, warned in ((tended, 0), (neglected, 1)):
        for _ in range(1100):
            buffer.sample(1)
        assert sum("PrioritizedDQN" in str(warning.message) for warning in recwarn) == warned
