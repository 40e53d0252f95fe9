import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecNormalize

import replaybank
from replaybank import eval_model, warm_up
from tests.scripted import Constant, Counter, Goals, buffer_for, vector


def n_step_buffer(kind, env, size=4000, **kwargs):
    cls = NStepReplayBuffer if kind == "SB3" else getattr(replaybank, kind)
    return buffer_for(env, cls, size, n_steps=3, gamma=0.5, **kwargs)


def assert_returns_stay_in_their_run(buffer):
    batch = buffer.sample(4000)
    start, end = batch.observations.numpy(), batch.next_observations.numpy()
    np.testing.assert_array_equal(start[:, :2], end[:, :2])
    steps = end[:, 2] - start[:, 2]
    np.testing.assert_array_equal(batch.discounts.numpy().ravel(), 0.5**steps)
    assert set(steps) == {1, 2, 3}
    return batch


@pytest.mark.parametrize("kind", ["SB3", "CompressedReplayBuffer"])
def test_eight_environments_fill_two_columns(kind, monkeypatch):
    monkeypatch.setattr("replaybank.collection.sink.MAX_STAGED_STEPS", 10)
    env = vector(*(Counter(17 + name, name) for name in range(8)))
    buffer = n_step_buffer(kind, env, n_envs=2)
    warm_up(buffer, 2, env, Constant(), warmup_steps=8 * 25)
    stored = buffer.observations[: buffer.pos]
    played = [[name, *divmod(step, 17 + name)] for name in range(8) for step in range(25)]
    assert sorted(stored.reshape(-1, 3).tolist()) == played
    assert stored[:20, 0, 0].tolist() == [0] * 10 + [2] * 10
    batch = assert_returns_stay_in_their_run(buffer)
    name, _, step = batch.next_observations.numpy().T
    np.testing.assert_array_equal(batch.dones.numpy().ravel(), step == 17 + name)


@pytest.mark.parametrize("kind", ["SB3", "CompressedReplayBuffer"])
def test_no_return_reaches_into_or_out_of_a_warm_up(kind):
    env = vector(Counter(None))
    buffer = n_step_buffer(kind, env)

    def add_by_hand(name):
        for t in range(4):
            obs = np.array([[name, 0, t]], np.float32)
            buffer.add(obs, obs + np.float32([0, 0, 1]), np.array([0]), np.ones(1), np.zeros(1, bool), [{}])

    add_by_hand(7)
    warm_up(buffer, 1, env, None, warmup_steps=6)
    add_by_hand(8)
    assert not assert_returns_stay_in_their_run(buffer).dones.any()


def test_an_n_step_buffer_that_ignores_timeouts_keeps_no_stale_mark():
    env = vector(Counter(None), Counter(None, 1))
    buffer = n_step_buffer("SB3", env, n_envs=1, handle_timeout_termination=False)
    warm_up(buffer, 1, env, None, warmup_steps=12)
    assert_returns_stay_in_their_run(buffer)
    assert not buffer.timeouts.any()


@pytest.mark.parametrize("kind", ["SB3", "CompressedHerReplayBuffer"])
@pytest.mark.filterwarnings("error")
def test_her_goals_come_from_the_same_environment(kind):
    env = vector(Goals(7, 1), Goals(9, 2))
    cls = HerReplayBuffer if kind == "SB3" else getattr(replaybank, kind)
    buffer = cls(100, env.observation_space, env.action_space, env=env, device="cpu")
    warm_up(buffer, 1, env, None, warmup_steps=24)
    obs = {key: value.numpy() for key, value in buffer.sample(500).observations.items()}
    relabelled = obs["desired_goal"].any(axis=1)
    np.testing.assert_array_equal(obs["desired_goal"][relabelled, :2], obs["observation"][relabelled, :2])
    assert len(np.unique(obs["observation"], axis=0)) == 24


def test_a_plain_buffer_gets_no_flags_at_seams():
    env = vector(Counter(None), Counter(None, 1))
    buffer = buffer_for(env, n_envs=1)
    warm_up(buffer, 1, env, None, warmup_steps=10)
    assert buffer.pos == 10 and not buffer.dones.any() and not buffer.timeouts.any()


def test_sb3s_memory_saving_buffer_never_bootstraps_from_another_environment():
    env = vector(Counter(None), Counter(None, 1))
    buffer = buffer_for(env, n_envs=1, optimize_memory_usage=True, handle_timeout_termination=False)
    warm_up(buffer, 1, env, None, warmup_steps=10)
    assert np.flatnonzero(buffer.dones).tolist() == [4]


def test_a_ring_that_overflows_keeps_every_environment():
    env = vector(*(Counter(None, name) for name in range(4)))
    buffer = buffer_for(env, size=20, n_envs=1)
    warm_up(buffer, 1, env, None, warmup_steps=400)
    assert np.bincount(buffer.observations[:, 0, 0].astype(int)).tolist() == [5] * 4


def test_an_interrupted_warm_up_stores_what_was_played():
    class Interrupted(Constant):
        def predict(self, obs, **options):
            if obs[0, 2] == 4:
                raise KeyboardInterrupt
            return super().predict(obs, **options)

    env = vector(Counter(None), Counter(None, 1))
    buffer = buffer_for(env, n_envs=1)
    with pytest.raises(KeyboardInterrupt):
        warm_up(buffer, 1, env, Interrupted(), 2)
    assert buffer.pos == 8


@pytest.mark.parametrize(("mean_ep_len", "games"), [(5, 18), (7.5, 12), (1000, 1)])
def test_mean_ep_len_aims_at_nine_tenths_of_the_smallest_buffer(mean_ep_len, games):
    env = vector(Counter(), Counter())
    buffers = (buffer_for(env, size=size) for size in (1000, 100))
    returns, seconds = warm_up(buffers, 2, env, Constant(), mean_ep_len=mean_ep_len)
    assert (returns, len(seconds)) == ([5] * games, 2)
    assert not env.envs[0].unwrapped.closed


def test_warmup_episodes_wins_over_mean_ep_len():
    env = vector(Counter())
    assert warm_up(buffer_for(env), 1, env, Constant(), 3, 5)[0] == [5, 5, 5]


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_random_steps_are_sb3s_own_warm_up(algorithm):
    task = "CartPole-v1" if algorithm is DQN else "Pendulum-v1"
    options = {"buffer_size": 100, "learning_starts": 60, "seed": 0, "policy_kwargs": {"net_arch": [4]}}
    theirs = algorithm("MlpPolicy", gym.make(task), **options).learn(60)
    ours = algorithm("MlpPolicy", gym.make(task), **options)
    warm_up(ours.replay_buffer, 1, ours.get_env(), None, warmup_steps=60)
    assert ours.replay_buffer.pos == 60
    for field in ("actions", "dones"):
        np.testing.assert_array_equal(
            getattr(ours.replay_buffer, field), getattr(theirs.replay_buffer, field)
        )
    np.testing.assert_allclose(ours.replay_buffer.observations, theirs.replay_buffer.observations, atol=1e-5)


def test_training_starts_at_once_after_a_warm_up():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=200, learning_starts=100, seed=0)
    warm_up(model.replay_buffer, 1, model.get_env(), None, warmup_steps=100)
    model.learning_starts = 0
    model.learn(8)
    assert (model._n_updates, model.replay_buffer.pos) == (2, 108)


@pytest.mark.parametrize(("model", "counted"), [(None, 11), (Constant(), 0)])
def test_only_random_play_gathers_normalisation_statistics(model, counted):
    env = VecNormalize(vector(Counter()))
    buffer = buffer_for(env)
    warm_up(buffer, 1, env, model, warmup_steps=10)
    assert round(env.obs_rms.count) == counted
    assert buffer.next_observations[:10, 0, 2].tolist() == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize(
    ("n_playing", "n_envs", "options", "message"),
    [
        (3, 2, {"warmup_episodes": 1}, "multiple"),
        (4, 4, {"warmup_episodes": 1}, "the buffer has n_envs=2"),
        (2, 2, {}, "warmup_episodes, mean_ep_len"),
        (2, 2, {"mean_ep_len": 0}, "positive"),
        (2, 2, {"mean_ep_len": float("nan")}, "positive"),
        (2, 2, {"warmup_episodes": 0}, "at least 1"),
        (4, 2, {"warmup_steps": 10}, "warmup_steps=8 or 12"),
        (2, 2, {"warmup_steps": 10, "warmup_episodes": 1}, "alone"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(n_playing, n_envs, options, message):
    games = [Counter() for _ in range(n_playing)]
    env = vector(*games)
    with pytest.raises(ValueError, match=message):
        warm_up(buffer_for(env, n_envs=2), n_envs, env, Constant(), **options)
    assert games[0].episode == -1


@pytest.mark.parametrize("is_vector", [True, False])
@pytest.mark.parametrize("warms_up", [True, False])
def test_training_goes_on_rightly_after_play_in_its_environment(is_vector, warms_up):
    env = vector(Counter(9)) if is_vector else Counter(9)
    model = DQN("MlpPolicy", env, buffer_size=100, n_steps=3, gamma=0.5).learn(4)
    if warms_up:
        warm_up(model.replay_buffer, 1, env, None, warmup_steps=5)
    else:
        eval_model(1, env, model, close_env=False, max_game_steps=5)
    model.learn(8, reset_num_timesteps=False)
    assert_returns_stay_in_their_run(model.replay_buffer)


def test_a_callback_may_not_play_in_the_environment_that_is_being_stepped():
    env = vector(Counter())
    model = DQN("MlpPolicy", env, buffer_size=100)
    model.learn(8, ConvertCallback(lambda *_: bool(eval_model(1, Counter(), model))))
    with pytest.raises(ValueError, match="play in another environment"):
        model.learn(8, ConvertCallback(lambda *_: bool(eval_model(1, env, model))))
