"""Every possible sequence is drawn, none other is, and the frequencies are even."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

from replaybank import CompressedReplayBuffer
from tests.bank.twin import World, assert_tree
from tests.play import Play


def named(world, batch):
    """Each sequence as the twin names it, found from its frames and not from its ids."""
    steps = {}
    for each in world.twin.held:
        steps[each.obs[-1, 0, :3].tobytes()] = each.id, False
        if each.is_last:
            steps[each.next_obs[-1, 0, :3].tobytes()] = each.id, True
    return [tuple(steps[obs[-1, 0, :3].tobytes()] for obs in row) for row in batch.obs]


def assert_even(drawn, shares):
    counts = Counter(drawn)
    assert counts.keys() == shares.keys()
    expected = np.array(list(shares.values())) / sum(shares.values()) * len(drawn)
    chi_square = ((np.array([counts[key] for key in shares]) - expected) ** 2 / expected).sum()
    assert chi_square < len(shares) + 5 * np.sqrt(2 * len(shares))


@pytest.mark.parametrize("vector", [(None, None), (3, "next_step"), (2, "same_step")], ids=str)
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("length", [1, 2, 6])
def test_all_sequences_and_no_others_are_drawn_evenly(vector, cross, length):
    world = World(61, *vector, end=0.2).play(70)
    world.reset(0)
    world.play(9)
    drawn = named(world, world.bank.sample_sequences(3000, length, cross_episodes=cross))
    assert_even(drawn, dict.fromkeys(world.twin.sequences(length, cross), 1))


@pytest.mark.parametrize("prioritized", [False, True])
def test_the_few_that_fit_are_found_and_the_longest_is_named(prioritized):
    world = World(900, 2, "next_step", end=0.3, prioritized=prioritized).play(700)
    longest = next(n for n in range(2, 99) if not world.twin.sequences(n + 1, False))
    drawn = named(world, world.bank.sample_sequences(600, longest - 1))
    assert_even(drawn, dict.fromkeys(world.twin.sequences(longest - 1, False), 1))
    for length in (longest + 1, 10**9):
        with pytest.raises(ValueError, match=f"the longest has {longest} steps"):
            world.bank.sample_sequences(4, length)


@pytest.mark.parametrize("cross", [False, True])
def test_a_sequence_is_drawn_by_its_first_steps_priority(cross):
    world = World(40, 2, "next_step", prioritized=True, alpha=1).play(30)
    bank = world.bank
    bank.update_priorities(bank.ids, 1 + bank.ids % 3)
    batch = bank.sample_sequences(4000, 3, cross_episodes=cross, beta=0.5)
    drawn = named(world, batch)
    assert_even(drawn, {steps: 1 + steps[0][0] % 3 for steps in world.twin.sequences(3, cross)})
    np.testing.assert_allclose(batch.weight, [(1 + steps[0][0] % 3) ** -0.5 for steps in drawn], 1e-6)


def test_the_layout_of_a_step():
    world = World(80, 3, "next_step", "nested", "nested", ("latent", "mode"), end=0.3).play(40)
    batch = world.bank.sample_sequences(20, 7, cross_episodes=True)
    assert batch.is_last.any() and batch.is_terminal.any() and batch.weight.tolist() == [1] * 20
    for row, step in np.argwhere(batch.id[:, :-1] >= 0):
        each, is_last = world.twin.all[batch.id[row, step]], batch.is_last[row, step + 1]
        image = batch.obs["a"][0][row]
        assert (image[step] == each.obs["a"][0]).all() and (image[step + 1] == each.next_obs["a"][0]).all()
        assert (batch.reward[row, step], batch.is_first[row, step]) == (each.reward, each.is_first)
        assert (is_last, batch.is_terminal[row, step + 1]) == (each.is_last, each.terminated)
        assert_tree(batch.action[0][row, step : step + 1], world.action_space[0], [each.action[0]])
        assert batch.fields["mode"][row, step] == each.fields["mode"]
    closing = batch.is_last
    assert ((batch.id == -1) == closing).all() and not batch.is_first[closing].any()
    for array in (batch.reward, batch.action[0], batch.action[1]["keys"], *batch.fields.values()):
        assert not array[closing].any()


def test_what_was_sampled_can_be_written_back_and_memory_stays_level():
    bank = World(200, 2, "next_step", fields=("latent", "mode")).play(150).bank
    batch = bank.sample_sequences(4, 16, cross_episodes=True)
    bank.update(batch.id, **batch.fields)  # the closing steps' zeros are outside the space of `mode`
    latents = np.broadcast_to(batch.id[..., None], (4, 16, 80)).astype(np.float32)
    before = bank.nbytes
    tracemalloc.start()
    for _ in range(500):
        bank.update(batch.id, latent=latents)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    ids = batch.id[batch.id >= 0]
    assert (bank.get(ids).fields["latent"] == ids[:, None]).all()
    assert bank.nbytes == before and grown < 20_000


def test_an_sb3_buffer_gives_sequences_through_its_bank():
    play = Play(n_envs=2, end=0)
    buffer = play.build(CompressedReplayBuffer, 60)
    play.fill(40, buffer)
    batch = buffer.bank.sample_sequences(8, 5)
    rows, envs = np.divmod(batch.id % 60, 2)
    assert (np.diff(batch.id) == 2).all()
    np.testing.assert_array_equal(batch.obs, buffer.observations[rows, envs])
    np.testing.assert_array_equal(batch.action, buffer.actions[rows, envs, 0])
    with pytest.raises(ValueError, match="belongs to a CompressedReplayBuffer"):
        buffer.bank.add(*[None] * 6)
