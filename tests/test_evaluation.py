import copy
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import replaybank
from replaybank import CutScore, eval_model, make_env, process_outcome
from tests.scripted import Constant, Counter, Goals, Lives, Masked, Picture, buffer_for, vector


def three_lives(length=15):
    return vector(ClipRewardEnv(EpisodicLifeEnv(Monitor(Lives(length)))), monitor=False)


def test_process_outcome_reads_finished_games_only():
    scores, finished = process_outcome([{"lives": 2}, {"episode": {"r": 7}}, {"episode": {"r": -np.inf}}])
    np.testing.assert_array_equal(scores, [np.nan, 7.0, -np.inf])
    assert finished.tolist() == [False, True, True]
    assert (scores.dtype, finished.dtype) == (float, bool)


def test_short_games_do_not_crowd_out_long_ones():
    returns, seconds = eval_model(10, vector(Counter(2), Counter(50)), Constant())
    assert (len(returns), np.mean(returns), seconds) == (10, 26, [])


@pytest.mark.parametrize("n_eps", [1, 2, 7])
def test_exactly_n_eps_whatever_the_number_of_environments(n_eps):
    assert eval_model(n_eps, vector(Counter(), Counter(), Counter()), Constant())[0] == [5.0] * n_eps


def test_a_game_has_one_raw_score_and_a_done_for_each_life():
    env = three_lives()
    buffer = buffer_for(env)
    assert eval_model(2, env, Constant(), buffer=buffer)[0] == [150, 150]
    assert buffer.dones.sum() == 6
    assert set(buffer.rewards[: buffer.pos, 0]) == {1}


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_lives_add_up_to_a_game_with_no_monitor_beneath_them(wrap):
    env = wrap(vector(EpisodicLifeEnv(Lives()), monitor=False))
    # The idle step after each of two lost lives is out of sight.
    assert eval_model(2, env, Constant())[0] == [130, 130]


def test_a_game_that_another_policy_began_is_not_counted():
    env = three_lives()
    game = env.envs[0].unwrapped
    env.reset()
    for _ in range(7):
        env.step([2])
    game.reward = 1.0
    assert eval_model(1, env, Constant())[0] == [15]


def test_the_last_step_holds_the_terminal_observation_and_the_timeout():
    env = vector(Counter(3, timeout=True))
    buffer = buffer_for(env)
    eval_model(2, env, Constant(), buffer=buffer)
    assert buffer.next_observations[2, 0].tolist() == [0, 0, 3]
    assert buffer.observations[3, 0].tolist() == [0, 1, 0]
    assert buffer.timeouts[:6, 0].tolist() == [0, 0, 1, 0, 0, 1]


def test_continuous_actions_are_stored_scaled():
    game = Counter(action_space=spaces.Box(-2, 2, (1,)))
    env = vector(game)
    buffer = buffer_for(env)
    eval_model(1, env, Constant([1.0]), buffer=buffer)
    assert buffer.actions[:5].ravel().tolist() == [0.5] * 5
    assert np.ravel(game.actions).tolist() == [1.0] * 5


@pytest.mark.parametrize("cls", ["SB3", "CompressedReplayBuffer"])
@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_the_buffer_equals_sb3s_own_on_stacked_channel_last_images(algorithm, cls):
    def build(cls):
        actions = spaces.Discrete(3) if algorithm is DQN else spaces.Box(-2, 2, (2,))
        games = Picture(4, action_space=actions), Picture(6, 1, timeout=True, action_space=actions)
        env = VecFrameStack(vector(*games), 2)
        options = {"learning_starts": 0, "gradient_steps": 0, "policy_kwargs": {"net_arch": [4]}}
        return env, algorithm("MlpPolicy", env, buffer_size=100, replay_buffer_class=cls, seed=0, **options)

    env, ours = build(ReplayBuffer if cls == "SB3" else getattr(replaybank, cls))
    ours.exploration_rate = 0
    eval_model(4, env, ours, buffer=ours.replay_buffer, deterministic=False)
    _, theirs = build(ReplayBuffer)
    theirs.exploration_schedule = lambda progress: 0
    theirs.learn(24)
    assert ours.replay_buffer.pos == theirs.replay_buffer.pos == 12
    for field in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(*(getattr(m.replay_buffer, field)[:12] for m in (ours, theirs)))


def test_vecnormalize_gives_raw_data_and_keeps_its_statistics():
    inner = vector(Counter(30, reward=7.0), monitor=False)
    env = VecNormalize(inner, clip_obs=2.0)
    env.reset()
    for _ in range(3):
        env.step([0])
    before = copy.deepcopy((env.obs_rms, env.ret_rms))
    seen = []

    class Watcher:
        def predict(self, obs, deterministic):
            seen.append(obs)
            return np.zeros(1, int), None

    buffer = buffer_for(env)
    assert eval_model(1, env, Watcher(), buffer=buffer)[0] == [210]
    assert np.abs(seen).max() == 2
    # The terminal observation is far outside the clipping range, so unnormalising could not recover it.
    assert buffer.next_observations[:30, 0].tolist() == [[0, 1, t] for t in range(1, 31)]
    assert set(buffer.rewards[:30, 0]) == {7}
    for old, new in zip(before, (env.obs_rms, env.ret_rms), strict=True):
        np.testing.assert_equal(vars(old), vars(new))
    assert env.training and env.venv is inner


def test_a_vecmonitor_above_vecnormalize_still_gives_raw_scores():
    env = VecMonitor(VecNormalize(vector(Counter(reward=70.0), monitor=False)))
    assert eval_model(2, env, Constant())[0] == [350, 350]


def test_without_a_monitor_rewards_are_summed():
    assert eval_model(3, Counter(4, reward=0.5), Constant())[0] == [2, 2, 2]


def test_endless_games_stop_at_the_limit_and_the_rest_are_whole():
    env = vector(Counter(None), Counter(7, name=1), Counter(13, name=2))
    returns, _ = eval_model(9, env, Constant(), max_game_steps=10)
    assert sorted(returns) == [7] * 3 + [10] * 6
    assert [isinstance(score, CutScore) for score in sorted(returns)] == [False] * 3 + [True] * 6
    assert (repr(sorted(returns)[2:4]), str(max(returns))) == ("[7.0, 10.0 (cut)]", "10.0")


def test_a_game_at_the_limit_has_its_raw_score_and_the_next_starts_afresh():
    # 20 steps, and an idle one after each of two lost lives.
    assert eval_model(2, three_lives(None), Constant(), max_game_steps=20)[0] == [220, 220]


def test_a_game_that_ends_on_the_limit_is_whole():
    assert repr(eval_model(2, Counter(10), Constant(), max_game_steps=10)[0]) == "[10.0, 10.0]"


@pytest.mark.parametrize(("limit", "emulator_frames"), [(60, 108_000), (None, 300)])
def test_breakout_without_firing_ends_and_says_so(limit, emulator_frames):
    env = make_env(
        "BreakoutNoFrameskip-v4",
        1,
        seed=0,
        wrapper_kwargs={"terminal_on_life_loss": False},
        env_kwargs={"max_num_frames_per_episode": emulator_frames},
    )
    scores, _ = eval_model(2, env, Constant(0), max_game_steps=limit)
    assert [type(score) for score in scores] == [CutScore, CutScore]


@pytest.mark.parametrize("backend", ["sb3", "ale"])
def test_a_real_game_at_the_limit_has_its_unclipped_score(backend):
    env = make_env("MsPacmanNoFrameskip-v4", 1, seed=0, backend=backend)
    buffer = buffer_for(env, size=120)
    (score,), _ = eval_model(1, env, Constant(0), buffer=buffer, max_game_steps=110)
    assert isinstance(score, CutScore)
    assert score == 10 * buffer.rewards.sum() > 0  # 10 points a dot


def test_real_breakout_gives_whole_games_again_on_a_used_environment():
    env = make_env("BreakoutNoFrameskip-v4", 2, seed=0)
    first, _ = eval_model(1, env, None, close_env=False, seed=3)
    buffer = buffer_for(env, replaybank.CompressedReplayBuffer, 2000)
    assert eval_model(1, env, None, buffer=buffer, seed=3)[0] == first
    assert buffer.dones[: buffer.pos, 1].sum() == 5


def test_a_generator_of_buffers_and_dict_observations():
    env = vector(Goals(3))
    buffers = [buffer_for(env, DictReplayBuffer) for _ in range(2)]
    _, seconds = eval_model(1, env, Constant(), buffer=iter(buffers))
    assert len(seconds) == 2 and min(seconds) > 0
    for buffer in buffers:
        assert buffer.next_observations["achieved_goal"][:3, 0, 2].tolist() == [1, 2, 3]


def test_recurrent_state_is_carried_and_reset_with_each_episode():
    def amnesiac_game():
        game = Counter(4, action_space=spaces.Box(-5, 5, (1,)))
        game.observe = lambda: np.ones(3, np.float32)
        return game

    games = [amnesiac_game(), amnesiac_game()]
    games[1].length = 3
    env = vector(*games)
    model = RecurrentPPO("MlpLstmPolicy", env, seed=0, policy_kwargs={"lstm_hidden_size": 4, "net_arch": []})
    eval_model(4, env, model)
    actions = np.ravel(games[0].actions)
    assert len(set(actions[:4])) == 4
    np.testing.assert_array_equal(actions[:4], actions[4:8])


def test_action_masks_are_used():
    game = Masked(9)
    env = vector(game)
    eval_model(1, env, MaskablePPO("MlpPolicy", env, seed=0), deterministic=False)
    assert game.actions == [0, 1, 2] * 3


def test_a_seed_fixes_the_scores():
    first, again, other = (eval_model(4, gym.make("CartPole-v1"), None, seed=seed)[0] for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("close", [True, False])
def test_close_env(close):
    game = Counter()
    eval_model(1, game, Constant(), close)
    assert game.closed == close


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda env: {"n_eps": 0}, ValueError, "at least 1"),
        (lambda env: {"n_eps": 2.5}, TypeError, "whole number"),
        (lambda env: {"model": "dqn.zip"}, TypeError, "no predict"),
        (lambda env: {"eval_env": "Pong"}, TypeError, "VecEnv"),
        (lambda env: {"max_game_steps": 0}, ValueError, "max_game_steps"),
        (lambda env: {"buffer": buffer_for(env, RolloutBuffer)}, TypeError, "log-probabilities"),
        (lambda env: {"buffer": 3}, TypeError, "not int"),
        (lambda env: {"buffer": [buffer_for(env)] * 2}, ValueError, "twice"),
        (lambda env: {"buffer": buffer_for(env, n_envs=2)}, ValueError, "multiple"),
        (lambda env: {"buffer": buffer_for(vector(Picture()))}, ValueError, "observation space"),
        (
            lambda env: {"buffer": buffer_for(vector(Counter(action_space=spaces.Discrete(2))))},
            ValueError,
            "action space",
        ),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, error, message):
    game = Counter()
    env = vector(game)
    with pytest.raises(error, match=message):
        eval_model(**{"n_eps": 1, "eval_env": env, "model": Constant()} | arguments(env))
    assert game.episode == -1 and not game.closed


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    eval_model(1, Counter(), Constant())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    eval_model(1, Counter(), Constant())
    assert "Evaluating" in capsys.readouterr().err
