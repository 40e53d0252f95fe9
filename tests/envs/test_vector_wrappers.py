"""Gymnasium's vector wrappers behind `GymnasiumVecEnv`. The oracle is Gymnasium's own loop."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from replaybank import eval_model
from replaybank.envs.vector import GymnasiumVecEnv
from tests.envs.scripted import Counter
from tests.scripted import Constant

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


def counters(lengths, mode=NEXT_STEP, times_out=False, vector=SyncVectorEnv):
    return vector([partial(Counter, length, times_out) for length in lengths], autoreset_mode=mode)


def our_loop(vector, steps):
    env = GymnasiumVecEnv(vector)
    env.reset()
    return [env.step(np.zeros(env.num_envs, dtype=int)) for _ in range(steps)]


def own_loop(vector, steps):
    """Each environment's rewards, without those of the steps that only reset it."""
    mode, rewards = vector.unwrapped.autoreset_mode, [[] for _ in range(vector.num_envs)]
    vector.reset()
    dones = np.zeros(vector.num_envs, dtype=bool)
    while min(map(len, rewards)) < steps:
        _, batch, terminated, truncated, _ = vector.step(np.zeros(vector.num_envs, dtype=int))
        for index in np.flatnonzero(~dones | (mode is not NEXT_STEP)):
            rewards[index].append(batch[index])
        dones = terminated | truncated
        if mode is DISABLED and dones.any():
            vector.reset(options={"reset_mask": dones.copy()})
    return np.array([each[:steps] for each in rewards], np.float32).T


@every_mode
@pytest.mark.parametrize("times_out", [False, True])
@pytest.mark.parametrize("lengths", [[7], [7, 7], [31, 37, 41, 43]])
def test_normalize_reward_gives_what_gymnasiums_loop_gives(mode, times_out, lengths):
    ours, theirs = (wrappers.NormalizeReward(counters(lengths, mode, times_out)) for _ in range(2))
    rewards, expected = np.array([step[1] for step in our_loop(ours, 300)]), own_loop(theirs, 300)
    # Reset steps put environments of different lengths out of step, so their rewards are pooled in another
    # order. Before Gymnasium 1.4 they also counted as samples.
    counts_resets = not hasattr(theirs, "_prev_dones")
    if mode is NEXT_STEP and (len(set(lengths)) > 1 or counts_resets):
        np.testing.assert_allclose(rewards[-50:], expected[-50:], rtol=0.15 if counts_resets else 0.03)
    else:
        np.testing.assert_array_equal(rewards, expected)


@pytest.mark.parametrize("mode", [NEXT_STEP, DISABLED])
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_record_episode_statistics_counts_whole_episodes(mode, vector):
    with closing(wrappers.RecordEpisodeStatistics(counters([2, 5], mode, vector=vector))) as recorder:
        our_loop(recorder, 6)
    assert (list(recorder.length_queue), list(recorder.return_queue)) == ([2, 2, 5, 2], [4, 4, 10, 4])


@every_mode
def test_scores_recorded_beneath_a_reward_wrapper_stay_raw(mode):
    def build():
        recorder = wrappers.RecordEpisodeStatistics(counters([2, 5], mode))
        return wrappers.TransformReward(recorder, np.sign)

    _, rewards, _, infos = our_loop(build(), 5)[-1]
    assert (rewards[1], infos[1]["episode"]["r"], infos[1]["episode"]["l"]) == (1, 10, 5)
    assert eval_model(2, GymnasiumVecEnv(build()), Constant(0), max_game_steps=4)[0] == [4, 8]


@every_mode
def test_reset_single_env_clears_the_wrappers_for_that_environment_only(mode):
    recorder = wrappers.RecordEpisodeStatistics(counters([9, 9], mode))
    env = GymnasiumVecEnv(normalizer := wrappers.NormalizeReward(recorder, gamma=0.5))
    env.reset()
    env.step(np.zeros(2, dtype=int))
    env.reset_single_env(0)
    env.step(np.zeros(2, dtype=int))
    assert (recorder.episode_returns.tolist(), normalizer.accumulated_reward.tolist()) == ([2, 4], [2, 3])


def test_normalize_observation_works_for_one_environment_and_is_refused_for_more():
    ours, theirs = (wrappers.NormalizeObservation(counters([3])) for _ in range(2))
    seen = []
    for observations, _, dones, infos in our_loop(ours, 9):
        seen += [infos[0]["terminal_observation"], observations[0]] if dones[0] else [observations[0]]
    theirs.reset()
    np.testing.assert_array_equal(seen, [theirs.step(np.array([0]))[0][0] for _ in seen])
    with pytest.raises(ValueError, match=r"NormalizeObservation cannot.*VecNormalize"):
        GymnasiumVecEnv(wrappers.TransformReward(wrappers.NormalizeObservation(counters([3, 4])), abs))


@pytest.mark.filterwarnings("error")
def test_stateless_wrappers_transform_the_terminal_and_first_observations_once():
    vector = wrappers.TransformObservation(wrappers.FlattenObservation(counters([2, 3])), lambda obs: obs + 9)
    observations, _, _, infos = our_loop(vector, 2)[-1]
    assert observations.tolist() == [[11, 9], [10, 11]]
    assert infos[0]["terminal_observation"].tolist() == [10, 11]


def test_record_video_records_the_same_episodes(tmp_path):
    pytest.importorskip("moviepy")

    class Drawn(Counter):
        metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
        render_mode = "rgb_array"

        def render(self):
            return np.zeros((16, 16, 3), np.uint8)

    for loop in (our_loop, own_loop):
        vector = SyncVectorEnv([partial(Drawn, 4), partial(Drawn, 3)])
        options = {"episode_trigger": lambda episode: episode == 1, "name_prefix": loop.__name__}
        with closing(wrappers.RecordVideo(vector, str(tmp_path / loop.__name__), **options)) as recorder:
            loop(recorder, 10)
        assert recorder.episode_id == 2
        assert [path.name for path in (tmp_path / loop.__name__).iterdir()] == [
            f"{loop.__name__}-episode-1.mp4"
        ]


class StepBonus(VectorWrapper):
    """Pays for each step since the last reset, and takes every reset for a full one."""

    def reset(self, **kwargs):
        self.steps = np.zeros(self.num_envs)
        return self.env.reset(**kwargs)

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.steps += 1
        return observations, rewards + self.steps, *rest


class RewardBonus(VectorRewardWrapper):
    reset = StepBonus.reset

    def rewards(self, rewards):
        self.steps += 1
        return rewards + self.steps


def test_a_custom_wrapper_that_would_miss_reset_steps_is_refused():
    with pytest.raises(ValueError, match=r"StepBonus has its own step\(\).*SameStep"):
        GymnasiumVecEnv(StepBonus(counters([2, 3])))
    with pytest.raises(RuntimeError, match=r"RewardBonus changed its 'steps'.*SameStep"):
        our_loop(RewardBonus(counters([2, 3])), 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [SAME_STEP, DISABLED])
def test_a_custom_wrapper_gets_its_own_loop_in_the_other_modes(mode):
    rewards = [step[1] for step in our_loop(StepBonus(counters([2, 3], mode)), 7)]
    np.testing.assert_array_equal(rewards, own_loop(StepBonus(counters([2, 3], mode)), 7))


def test_a_vector_that_lists_its_infos_is_refused():
    with pytest.raises(ValueError, match="Remove DictInfoToList"):
        GymnasiumVecEnv(wrappers.DictInfoToList(gym.make_vec("CartPole-v1", 2, "sync")))
