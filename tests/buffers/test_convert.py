import pickle

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.save_util import save_to_pkl

import replaybank
from replaybank import from_sb3
from tests.algorithms.filling import assert_same_samples, empty, play
from tests.algorithms.pixels import build, chase

FRUGAL = {"optimize_memory_usage": True, "handle_timeout_termination": False}
KINDS = {
    "plain": (ReplayBuffer, {}),
    "optimize_memory_usage": (ReplayBuffer, FRUGAL),
    "n-step": (NStepReplayBuffer, {"n_steps": 4, "gamma": 0.8}),
    "dict": (DictReplayBuffer, {}),
    "her": (HerReplayBuffer, {"n_sampled_goal": 2, "goal_selection_strategy": "episode"}),
    "her with infos": (HerReplayBuffer, {"copy_info_dict": True}),
}


def contents(buffer):
    return pickle.dumps([value for value in vars(buffer).values() if isinstance(value, np.ndarray | dict)])


@pytest.mark.parametrize(("cls", "options"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("steps", [13, 20, 47])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_copy_samples_and_goes_on_filling_as_its_source(cls, options, steps, n_envs):
    env = chase(n_envs, continuous=n_envs > 1, keyed=issubclass(cls, DictReplayBuffer))
    source = play(env, steps, empty(cls, env, **options))
    before = contents(source)
    ours = from_sb3(source)
    assert (ours.pos, ours.full) == (source.pos, source.full)
    assert type(ours).__name__ == "Compressed" + cls.__name__.removeprefix("NStep")
    assert_same_samples(source, ours)
    if options.get("copy_info_dict"):
        np.testing.assert_equal(ours.infos.tolist(), source.infos.tolist())

    if source.optimize_memory_usage:  # as `learn` does; SB3's would pair observations across the reset
        source.dones[source.pos - 1] = ours.dones[ours.pos - 1] = True
        before = contents(source)
    play(env, 9, ours, seed=1)
    assert contents(source) == before
    if cls is NStepReplayBuffer:  # SB3's would sum rewards across the reset
        source.timeouts[source.pos - 1, source.dones[source.pos - 1] == 0] = 1
    assert_same_samples(play(env, 9, source, seed=1), ours)


@pytest.mark.parametrize("cls", [ReplayBuffer, HerReplayBuffer])
def test_from_a_pickle(cls, tmp_path):
    env = chase(2, keyed=cls is HerReplayBuffer)
    source = play(env, 30, empty(cls, env))
    save_to_pkl(tmp_path / "buffer", source)
    ours = from_sb3(tmp_path / "buffer.pkl")
    if cls is HerReplayBuffer:
        ours.set_env(env)
    assert_same_samples(source, ours)


def test_a_copy_is_smaller_and_may_gain_priorities_and_n_steps():
    env = chase()
    source, three_step = empty(ReplayBuffer, env, 500), empty(NStepReplayBuffer, env, 500, gamma=0.99)
    play(env, 620, source, three_step)
    assert_same_samples(from_sb3(source, n_steps=3), three_step)
    model = build(replaybank.PrioritizedDQN, env, n_steps=3, learning_starts=0)
    model.replay_buffer = from_sb3(source, n_steps=3, prioritized=True)
    assert model.replay_buffer.nbytes < source.observations.nbytes / 4
    assert model.learn(8).replay_buffer.sample(500).weights.min() < 1


def test_an_empty_buffer():
    assert from_sb3(empty(ReplayBuffer, chase())).size() == 0


def test_refusals(tmp_path):
    class Custom(ReplayBuffer):
        pass

    env = chase()
    for cls in (Custom, RolloutBuffer):
        with pytest.raises(ValueError, match=f"not a {cls.__name__}"):
            from_sb3(empty(cls, env))
    with pytest.raises(ValueError, match="source decides buffer_size"):
        from_sb3(empty(ReplayBuffer, env), buffer_size=5)
    with pytest.raises(ValueError, match="lost its terminal observations"):
        from_sb3(empty(ReplayBuffer, env, **FRUGAL), prioritized=True)
    (tmp_path / "cut.pkl").write_bytes(pickle.dumps(empty(ReplayBuffer, env))[:1000])
    with pytest.raises(ValueError, match="not a whole pickle"):
        from_sb3(tmp_path / "cut.pkl")
    with pytest.raises(FileNotFoundError):
        from_sb3(tmp_path / "missing.pkl")
