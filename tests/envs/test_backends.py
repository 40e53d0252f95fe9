"""One contract, for every back end of `make_env`."""

from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

import replaybank
from replaybank.envs.factory import BACKENDS
from replaybank.envs.workers import VecPyTorch

BREAKOUT = "BreakoutNoFrameskip-v4"
INVADERS = "SpaceInvadersNoFrameskip-v4"
TINY = {"features_extractor_class": FlattenExtractor, "net_arch": [4]}

every_backend = pytest.mark.parametrize("backend", BACKENDS)
native_backends = pytest.mark.parametrize("backend", ["ale", "envpool"])


def build(backend, env_id=BREAKOUT, n_envs=1, seed=0, **kwargs):
    if backend == "sb3":
        kwargs["vec_env_cls"] = DummyVecEnv
    return closing(replaybank.make_env(env_id, n_envs, seed=seed, backend=backend, **kwargs))


def play(env, actions):
    """Reset, and return each step with the observations before and after it, uncopied."""
    steps, observations = [], env.reset().copy()
    for row in actions:
        after, rewards, dones, infos = env.step(row)
        steps.append(
            SimpleNamespace(before=observations, after=after, rewards=rewards, dones=dones, infos=infos)
        )
        observations = after.copy()
    return steps


def idle(steps, n_envs=1):
    return np.zeros((steps, n_envs), dtype=int)


def assert_follows_sb3s_conventions(steps):
    assert not steps[0].before[:, :-1].any()
    for step, following in pairwise(steps):
        assert np.array_equal(step.after, following.before), "a later step changed a returned array"
        assert step.dones.dtype == bool and step.rewards.dtype == np.float32
        for index, info in enumerate(step.infos):
            assert ("terminal_observation" in info) == step.dones[index]
            reached = info.get("terminal_observation", step.after[index])
            assert np.array_equal(reached[:-1], step.before[index, 1:])
            assert reached[-1].any() and step.after[index, -1].any()
            if step.dones[index]:
                assert not step.after[index, :-1].any()
            else:
                assert not info["TimeLimit.truncated"] and "episode" not in info


@every_backend
def test_contract(backend, tmp_path):
    with build(backend, n_envs=2, monitor_dir=tmp_path) as env:
        assert (env.observation_space, env.action_space) == (Box(0, 255, (4, 84, 84), np.uint8), Discrete(4))
        assert env.env_is_wrapped(Monitor) == [True, True]
        # Breakout waits for fire, which this player never presses.
        steps = play(env, np.tile([0, 3], (270, 1)))
    assert_follows_sb3s_conventions(steps)
    games = []
    for index in range(2):
        ends = [step.infos[index] for step in steps if step.dones[index]]
        assert [(info["lives"], "episode" in info) for info in ends[:5]] == [
            (lives, lives == 0) for lives in (4, 3, 2, 1, 0)
        ]
        assert not any(info["TimeLimit.truncated"] for info in ends)
        games += [(info["episode"]["r"], info["episode"]["l"]) for info in ends if "episode" in info]
        last = next(number for number, step in enumerate(steps) if "episode" in step.infos[index])
        assert 4 * last <= ends[4]["episode"]["l"] <= 4 * last + 100
        assert steps[last + 1].infos[index]["lives"] == 5
    logged = load_results(tmp_path)
    assert sorted(zip(logged.r, logged.l, strict=True)) == sorted(games)


@every_backend
def test_rewards_are_clipped_and_scores_are_not(backend):
    outcomes = []
    for clip in (True, False):
        kwargs = {"env_kwargs": {"max_num_frames_per_episode": 600}, "wrapper_kwargs": {"clip_reward": clip}}
        with build(backend, INVADERS, **kwargs) as env:
            steps = play(env, idle(152) + 1)
        end = next(number for number, step in enumerate(steps) if "episode" in step.infos[0])
        outcomes.append(([step.rewards[0] for step in steps[: end + 1]], steps[end].infos[0]["episode"]["r"]))
    (clipped, score), (raw, same_score) = outcomes
    assert clipped == np.sign(raw).tolist()
    assert score == same_score == sum(raw) > sum(clipped) > 0


@every_backend
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        (BREAKOUT, {"env_kwargs": {"max_num_frames_per_episode": 80}}),
        ("ALE/Breakout-v5", {"env_kwargs": {"max_episode_steps": 20}}),
        (BREAKOUT, {"env_kwargs": {"max_episode_steps": 40}, "wrapper_kwargs": {"frame_skip": 2}}),
    ],
)
def test_a_time_limit_truncates_after_20_steps(backend, env_id, kwargs):
    kwargs = kwargs | {"wrapper_kwargs": kwargs.get("wrapper_kwargs", {}) | {"noop_max": 0}}
    with build(backend, env_id, **kwargs) as env:
        steps = play(env, idle(42))
    assert_follows_sb3s_conventions(steps)
    ends = [number + 1 for number, step in enumerate(steps) if step.dones[0]]
    # SB3 spends two of the steps on its fire press. A late reset would make the second game a step longer.
    assert ends == ([18, 36] if backend == "sb3" else [20, 40])
    info = steps[ends[0] - 1].infos[0]
    assert info["TimeLimit.truncated"] and "episode" in info and info["lives"] == 5


@native_backends
def test_a_truncated_game_ends_in_the_frames_that_an_unlimited_one_shows(backend):
    with build(backend, INVADERS, 2, env_kwargs={"max_num_frames_per_episode": 200}) as env:
        infos = play(env, idle(50, 2) + 4)[-1].infos
    with build(backend, INVADERS, 2) as env:
        unlimited = play(env, idle(50, 2) + 4)[-1].after
    assert np.array_equal([info["terminal_observation"] for info in infos], unlimited)


@every_backend
def test_seeds_repeat_and_differ(backend):
    actions = np.random.default_rng(0).integers(6, size=(12, 1)).repeat(2, axis=1)

    def frames(env):
        return np.array([step.after for step in play(env, actions)])

    with build(backend, "ALE/SpaceInvaders-v5", 2, seed=2**32 - 9) as env:
        first = frames(env)
        assert not np.array_equal(first[:, 0], first[:, 1])
        if backend != "sb3":  # SB3's life-loss wrapper takes no seed in the middle of a game.
            env.seed(2**32 - 9)
            assert np.array_equal(first, frames(env))
    with build(backend, "ALE/SpaceInvaders-v5", 1, seed=2**32 - 8) as env:
        assert np.array_equal(first[:, 1], [step.after[0] for step in play(env, actions[:, :1])])


@every_backend
def test_options(backend):
    wrapper_kwargs = {"terminal_on_life_loss": False, "screen_size": 42}
    with build(
        backend, framestack=0, wrapper_kwargs=wrapper_kwargs, env_kwargs={"full_action_space": True}
    ) as env:
        assert env.action_space == Discrete(18)
        steps = play(env, idle(60) + 1)
    assert steps[0].after.shape == (1, 1, 42, 42)
    assert steps[-1].infos[0]["lives"] < 5 and not any(step.dones[0] for step in steps)


@native_backends
@pytest.mark.parametrize(
    "sticky",
    [
        {"wrapper_kwargs": {"action_repeat_probability": 1.0}},
        {"env_kwargs": {"repeat_action_probability": 1.0}},
    ],
)
def test_an_action_that_always_sticks_is_never_replaced(backend, sticky):
    with build(backend, **sticky) as env:
        steps = play(env, idle(8) + 3)
    with build(backend, **sticky) as env:
        assert np.array_equal(steps[-1].after, play(env, idle(8) + 2)[-1].after)


@native_backends
def test_reset_starts_new_games(backend):
    with build(backend, n_envs=2) as env:
        assert all(info["lives"] < 5 for info in play(env, idle(40, 2))[-1].infos)
        env.step_async(np.zeros(2, dtype=int))
        steps = play(env, idle(135, 2))
    assert [info["lives"] for info in steps[0].infos] == [5, 5]
    number, game = next((n, s.infos[0]["episode"]) for n, s in enumerate(steps, 1) if "episode" in s.infos[0])
    assert game["l"] == 4 * number


@native_backends
def test_reset_single_env_leaves_the_others(backend):
    with build(backend, n_envs=2) as native:
        env = VecPyTorch(native, "cpu")
        env.reset()
        for actions in idle(40, 2):
            before = env.step(actions)[0]
        after = env.reset_single_env(1)
        assert after[0].equal(before[0]) and not after[1, :-1].any() and after[1, -1].any()
        assert [info["lives"] for info in env.step(actions)[3]] == [4, 5]


@native_backends
def test_misuse_raises_and_does_not_hang(backend):
    with build(backend, n_envs=2) as env:
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            env.step(np.array([0, 0]))
        env.reset()
        for actions in ([0, 4], [-1, 0], [0.5, 0], [0], [[0], [0]]):
            with pytest.raises(ValueError, match="Expected 2 actions"):
                env.step(np.array(actions))
        with pytest.raises(RuntimeError, match="step_async"):
            env.step_wait()
        assert env.step([0, 3])[0].shape == (2, 4, 84, 84)
        env.step_async(np.array([0, 0]))
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


@every_backend
def test_dqn_and_ppo_train(backend):
    with build(backend, n_envs=2, wrapper_kwargs={"screen_size": 36}) as env:
        dqn = DQN(
            "CnnPolicy", env, buffer_size=64, learning_starts=16, batch_size=4, policy_kwargs=TINY, seed=0
        )
        ppo = PPO("CnnPolicy", env, n_steps=16, batch_size=16, n_epochs=1, policy_kwargs=TINY, seed=0)
        for model in (dqn, ppo):
            before = model.policy.parameters_to_vector()
            model.learn(64)
            assert not np.array_equal(before, model.policy.parameters_to_vector())


@every_backend
def test_eval_model_scores_whole_games_unclipped(backend):
    class Gunner:
        def predict(self, observations, *args, **kwargs):
            return np.ones(len(observations), dtype=int), None

    kwargs = {"env_kwargs": {"max_num_frames_per_episode": 600}, "wrapper_kwargs": {"noop_max": 0}}
    with build(backend, INVADERS, **kwargs) as env:
        steps = play(env, idle(150) + 1)
        score = next(step.infos[0]["episode"]["r"] for step in steps if "episode" in step.infos[0])
        assert score > sum(step.rewards[0] for step in steps)
        assert replaybank.eval_model(1, env, Gunner())[0] == [score]


@every_backend
@pytest.mark.parametrize(
    ("name", "n_actions"), [("Backgammon", 3), ("VideoCheckers", 5), ("TicTacToe3D", 10)]
)
def test_games_with_no_noop_or_an_unusual_name_play(backend, name, n_actions):
    with build(backend, f"ALE/{name}-v5") as env:
        assert env.action_space == Discrete(n_actions)
        steps = play(env, np.arange(30)[:, None] % n_actions)
    assert all(step.after[0] in env.observation_space for step in steps)
    assert any(step.after.any() for step in steps)  # Not all: a board game blanks the screen to think.


def test_continuous_actions_play_as_the_discrete_ones_that_they_stand_for():
    # NOOP, FIRE, RIGHT and LEFT. These are float64, which ale-py itself would refuse.
    joystick = np.array([[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, np.pi, 0]])
    choices = np.random.default_rng(0).integers(4, size=(80, 1))
    with build("sb3", env_kwargs={"continuous": True}) as env:
        assert env.action_space.shape == (3,)
        steps = play(env, joystick[choices])
        with pytest.raises(ValueError, match="radius, angle, fire"):
            env.step(np.zeros((1, 2)))
    with build("sb3", env_kwargs={"full_action_space": True}) as env:
        expected = play(env, np.array([0, 1, 3, 4])[choices])
    assert any(step.dones[0] for step in steps)
    assert np.array_equal([step.after for step in steps], [step.after for step in expected])
