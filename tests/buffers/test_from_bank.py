"""`from_bank` keeps a buffer's options, unless it is given others."""

import pickle

import numpy as np
import pytest
from stable_baselines3.common.buffers import NStepReplayBuffer

import replaybank
from replaybank import CompressedDictReplayBuffer, CompressedReplayBuffer
from tests.bank.twin import World
from tests.play import DictPlay, Play, assert_same_samples

LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}
OPTIONS = [
    {"n_steps": 3, "gamma": 0.9},
    {"prioritized": True, "alpha": 0.3, "beta": 0.7, "normalize": "buffer"},
    {"handle_timeout_termination": False},
    {"normalize_images": True, "threads": 3},
    {"output_dtype": "float", "compression_method": "zstd-2"},
    {"compression_method": "none"},
    LEAN,
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("way", ["built", "pickled", "snapshot"])
def test_a_resized_buffer_is_as_one_that_was_always_that_large(options, way, tmp_path):
    play = Play(n_envs=2, end=0.3)
    small, large = (play.build(CompressedReplayBuffer, size, **options) for size in (40, 90))
    play.fill(15, small, large)
    for each in (small, large) if "prioritized" in options else ():
        each.update_priorities(np.arange(30), np.arange(30))
        each.anneal_beta(0.5)
    if way == "pickled":
        small = pickle.loads(pickle.dumps(small))
    elif way == "snapshot":
        small.save(tmp_path / "saved")
        small = replaybank.load(tmp_path / "saved", "cpu")
    resized = CompressedReplayBuffer.from_bank(small.bank, buffer_size=90)
    play.fill(15, resized, large)
    assert_same_samples(resized, large, 200)
    for each in (resized, large):
        each.anneal_beta(0.25)
    assert all(getattr(resized, name) == getattr(large, name) for name in [*options, "beta", "device"])


def test_options_that_were_assigned_are_kept():
    play = Play(n_envs=2)
    ours = play.build(CompressedReplayBuffer, 40)
    theirs = play.build(NStepReplayBuffer, 90, n_steps=3, gamma=0.9)
    play.fill(15, ours, theirs)
    ours.n_steps = 3
    ours.gamma = 0.9
    for unset in ({}, {"n_steps": None, "gamma": None, "scaled_actions": None}):
        assert_same_samples(CompressedReplayBuffer.from_bank(ours.bank, buffer_size=90, **unset), theirs, 200)


def test_given_options_come_first():
    play = DictPlay()
    old = play.build(CompressedDictReplayBuffer, 40, n_steps=3, prioritized=True, compression_method="zstd2")
    plain = play.build(CompressedDictReplayBuffer, 40)
    play.fill(15, old, plain)
    new = CompressedDictReplayBuffer.from_bank(
        old.bank, n_steps=1, prioritized=False, compression_kwargs={"compresslevel": 5}
    )
    assert_same_samples(new, plain)
    assert new.compression_method == "zstd5"


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({"n_steps": 1, "prioritized": False, "handle_timeout_termination": False}, True),
        ({"n_steps": 2}, False),
        ({"prioritized": True}, False),
        ({"handle_timeout_termination": True}, False),
        ({"storage_device": "cpu"}, False),
    ],
)
def test_optimize_memory_usage_gives_way_to_what_it_cannot_be_combined_with(options, is_kept):
    play = Play()
    play.fill(5, old := play.build(CompressedReplayBuffer, 40, **LEAN))
    assert CompressedReplayBuffer.from_bank(old.bank, **options).optimize_memory_usage == is_kept


def test_a_plain_bank_gives_its_gamma_and_on_request_its_priorities():
    bank = World(4, prioritized=True, alpha=1, gamma=0.5, end=0).play(4).bank
    bank.update_priorities(bank.ids, [1, 2, 3, 4])
    assert not CompressedReplayBuffer.from_bank(bank).prioritized
    batch = CompressedReplayBuffer.from_bank(bank, prioritized=True, n_steps=2).sample(1000)
    np.testing.assert_allclose(np.bincount(batch.indices), [100, 200, 300, 400], atol=1)
    assert set(batch.discounts.flatten().tolist()) == {0.5, 0.25}


def test_new_steps_push_nothing_out_of_what_a_bank_with_no_capacity_held():
    world, play = World(None).play(64), Play((1, 24, 24), depth=3)
    buffer = CompressedReplayBuffer.from_bank(world.bank)
    play.fill(100, buffer)
    assert np.array_equal(buffer.observations[:64, 0], world.bank.get(world.bank.ids).obs)
    assert CompressedReplayBuffer.from_bank(world.bank, buffer_size=9).size() == 9


def test_only_from_bank_moves_a_buffer_to_disk(tmp_path):
    buffer = CompressedReplayBuffer.from_bank(World(4).bank)
    with pytest.raises(ValueError, match=r"from_bank\(buffer.bank, directory="):
        buffer.directory = tmp_path
