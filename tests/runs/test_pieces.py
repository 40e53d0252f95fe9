"""Checkpoints that share their pieces, and those of a buffer on disk."""

import errno
import os
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

import replaybank
from replaybank import Bank, ResumeCallback
from replaybank.runs.checkpoints import store
from tests.play import assert_same
from tests.scripted import Goals, vector


class Noise(gym.Env):
    """No frame repeats, so two checkpoints can share only what the first one saved."""

    def __init__(self, side=24):
        self.observation_space = spaces.Box(0, 255, (1, side, side), np.uint8)
        self.action_space = spaces.Discrete(2)

    def frame(self):
        return self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.frame(), {}

    def step(self, action):
        return self.frame(), self.np_random.random(), self.np_random.random() < 0.05, False, {}


def dqn(size=400, cls=replaybank.CompressedReplayBuffer, side=24, one_array=False, **options):
    is_her = cls is replaybank.CompressedHerReplayBuffer
    return DQN(
        "MultiInputPolicy" if is_her else "MlpPolicy",
        vector(Goals(3), Goals(3)) if is_her else vector(Noise(side), Noise(side)),
        buffer_size=size,
        optimize_memory_usage=one_array,
        learning_starts=20 if is_her else 10**6,
        batch_size=4,
        replay_buffer_class=cls,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": []},
        seed=0,
        device="cpu",
    )


def trained(folder, model, steps):
    checkpoints = ResumeCallback(folder)
    checkpoints.restore(model)
    return model.learn(steps, checkpoints, reset_num_timesteps=False)


def killed_after(model, steps):
    """Steps that reach the buffer's folder, and no checkpoint."""
    model.learn(steps, reset_num_timesteps=False).replay_buffer.bank.close()


def contents(bank):
    batch = bank.get(bank.ids)
    return batch.obs, batch.next_obs, batch.action, batch.reward, batch.id


def saved(folder):
    return store.newest(folder) / store.SNAPSHOT


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def share_written(folder, kept):
    """The share of a checkpoint's bytes that are not links to the files in `kept`."""
    paths = list(saved(folder).iterdir())
    new = [path for path in paths if not ((old := kept / path.name).exists() and old.samefile(path))]
    return sum(path.stat().st_size for path in new) / sum(path.stat().st_size for path in paths)


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def links(request, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not request.param:
        monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_writes_what_is_new_also_after_a_resume(tmp_path, on_disk):
    folder, options = tmp_path / "run", {"directory": tmp_path / "buffer"} if on_disk else {}
    model, checkpoints = dqn(4000, **options), ResumeCallback(folder)
    model.learn(3000, checkpoints)
    for lap in range(2):
        kept = shutil.copytree(saved(folder), tmp_path / str(lap), copy_function=os.link)
        if lap:
            model.replay_buffer.bank.close()
            checkpoints.restore(model := dqn(4000, **options))
        model.learn(30, checkpoints, reset_num_timesteps=False)
        # In so small a buffer, the open segment is only a few chunks, and up to an eighth of the capacity.
        assert share_written(folder, kept) < 1 / 4
        assert_same(contents(Bank.load(saved(folder))), contents(model.replay_buffer.bank))


def test_a_checkpoint_shares_most_of_the_segment_that_is_still_filling(tmp_path):
    folder, model = tmp_path / "run", dqn(100_000, side=64)
    checkpoints = ResumeCallback(folder)
    model.learn(1500, checkpoints)
    kept = shutil.copytree(saved(folder), tmp_path / "kept", copy_function=os.link)
    model.learn(30, checkpoints, reset_num_timesteps=False)
    assert share_written(folder, kept) < 1 / 4
    checkpoints.restore(restored := dqn(100_000, side=64))
    assert_same(contents(restored.replay_buffer.bank), contents(model.replay_buffer.bank))


@pytest.mark.parametrize("deleted", [False, True])
def test_a_directory_that_ran_ahead_or_is_gone_goes_back_to_the_checkpoint(tmp_path, links, deleted):
    folder, directory = tmp_path / "run", tmp_path / "buffer"
    first = trained(folder, trained(folder, dqn(directory=directory), 320), 160)
    expected = contents(first.replay_buffer.bank)
    killed_after(first, 600)  # The ring has passed everything that the checkpoint holds.
    if deleted:
        shutil.rmtree(directory)
    second, checkpoints = dqn(directory=directory, threads=3), ResumeCallback(folder)
    assert checkpoints.restore(second) == 480
    assert (second.replay_buffer.bank.directory, second.replay_buffer.threads) == (directory, 3)
    assert_same(contents(Bank.open(directory, readonly=True)), expected)
    second.learn(100, checkpoints, reset_num_timesteps=False)
    assert_same(contents(Bank.load(saved(folder))), contents(second.replay_buffer.bank))


def test_a_buffer_moves_to_disk_and_back_with_each_resume(tmp_path):
    folder, model = tmp_path / "run", None
    for name in (None, "a", "a", "b", None):
        before = model and contents(model.replay_buffer.bank)
        model = trained(folder, dqn(directory=name and tmp_path / name), 40)
        assert model.replay_buffer.bank.directory == (name and tmp_path / name)
        if before:
            assert_same(tuple(part[:-40] for part in contents(model.replay_buffer.bank)), before)
        killed_after(model, 0)


@pytest.mark.parametrize("steps", [40, 700])
@pytest.mark.parametrize("one_array", [False, True])
def test_observations_that_are_plain_in_memory_are_compressed_on_the_way_to_disk(tmp_path, steps, one_array):
    build = partial(dqn, side=17, one_array=one_array, handle_timeout_termination=False)
    folder = tmp_path / "run"
    in_memory = trained(folder, build(), steps).replay_buffer
    assert "plain observations" in in_memory.memory_report()
    checkpoints = ResumeCallback(folder)
    checkpoints.restore(model := build(directory=tmp_path / "buffer"))
    assert_same(contents(model.replay_buffer.bank), contents(in_memory.bank))
    model.learn(40, checkpoints, reset_num_timesteps=False)
    assert_same(contents(Bank.load(saved(folder))), contents(model.replay_buffer.bank))


@pytest.mark.parametrize("cls", [replaybank.CompressedReplayBuffer, replaybank.CompressedHerReplayBuffer])
def test_a_kill_before_the_first_checkpoint_starts_again_in_the_same_directory(tmp_path, cls):
    folder, directory = tmp_path / "run", tmp_path / "buffer"
    for _ in range(2):
        model = dqn(cls=cls, directory=directory)
        assert ResumeCallback(folder).restore(model) == 0
        assert len(Bank.open(directory, readonly=True)) == 0
        killed_after(model, 40)
    killed_after(trained(folder, dqn(cls=cls, directory=directory), 40), 16)
    assert trained(folder, dqn(cls=cls, directory=directory), 40).replay_buffer.size() == 40


def test_a_refused_resume_leaves_every_directory_as_it_was(tmp_path):
    folder, ours, theirs = tmp_path / "run", tmp_path / "ours", tmp_path / "theirs"
    killed_after(trained(folder, dqn(directory=ours), 40), 40)
    killed_after(dqn(directory=theirs), 40)
    before = files(ours), files(theirs)
    for checkpoints, model, cause in [
        (folder, dqn(800, directory=ours), "buffer_size"),
        (folder, dqn(directory=theirs), "holds another bank"),
        (tmp_path / "new", dqn(directory=theirs), "already holds a bank"),
        (tmp_path / "new", dqn(directory=theirs), "holds another bank"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ResumeCallback(checkpoints).restore(model)
        assert (model.num_timesteps, model.replay_buffer.size()) == (0, 0)
    assert (files(ours), files(theirs)) == before


@pytest.mark.parametrize("directory", [None, "buffer"])
def test_a_missing_piece_is_named(tmp_path, directory):
    trained(tmp_path / "run", dqn(), 200)
    (piece := next(saved(tmp_path / "run").glob("*.piece"))).unlink()
    with pytest.raises(ValueError, match=piece.name):
        ResumeCallback(tmp_path / "run").restore(dqn(directory=directory and tmp_path / directory))


def test_a_subclass_on_disk_is_refused_before_it_trains(tmp_path):
    class Mine(replaybank.CompressedReplayBuffer):
        pass

    with pytest.raises(ValueError, match="Mine as a pickle"):
        ResumeCallback(tmp_path / "run").restore(dqn(cls=Mine, directory=tmp_path / "buffer"))
