import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.atari_wrappers import AtariWrapper

from replaybank.envs import atari
from tests.envs.scripted import Cartridge

gym.register_envs(ale_py)

BREAKOUT = "BreakoutNoFrameskip-v4"


@pytest.fixture(scope="module")
def game():
    return gym.make(BREAKOUT)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize(
    "wrap",
    [
        atari.NoopResetEnv,
        atari.MaxAndSkipEnv,
        atari.EpisodicLifeEnv,
        atari.FireResetEnv,
        atari.WarpFrame,
        atari.ScaledFloatFrame,
        atari.ClipRewardEnv,
        pytest.param(lambda env: atari.FrameStack(env, 3), id="FrameStack"),
        atari.wrap_deepmind,
    ],
)
def test_wrapper_passes_the_checker(game, wrap):
    check_env(wrap(game), skip_render_check=True)


def test_a_seed_repeats_a_game_even_in_the_middle_of_one(game):
    env = atari.wrap_deepmind(game)

    def play(seed):
        return np.array([env.reset(seed=seed)[0], *(env.step(step % 4)[0] for step in range(10))])

    first = play(1)
    assert np.array_equal(first, play(1))
    assert not np.array_equal(first, play(2))


@pytest.mark.parametrize("name", ["Breakout", "MsPacman"])
def test_frames_equal_sb3s(name):
    ours = atari.wrap_deepmind(gym.make(f"{name}NoFrameskip-v4"), frame_stack=0)
    theirs = AtariWrapper(gym.make(f"{name}NoFrameskip-v4"))
    assert np.array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0][..., 0])
    episodes = 0
    for action in np.random.default_rng(0).integers(4, size=280):
        (frame, *outcome, _), (expected, *expected_outcome, _) = ours.step(action), theirs.step(action)
        assert outcome == expected_outcome
        if not ours.unwrapped.ale.game_over():
            assert np.array_equal(frame, expected[..., 0])
        if outcome[1]:
            episodes += 1
            assert np.array_equal(ours.reset()[0], theirs.reset()[0][..., 0])
    assert episodes


def test_an_id_that_skips_is_not_skipped_again():
    env = atari.wrap_deepmind(gym.make("ALE/Breakout-v5"), scale=True)
    frames, before = env.reset(seed=0)
    assert env.step(0)[-1]["episode_frame_number"] - before["episode_frame_number"] == 4
    assert (frames.shape, frames.dtype) == ((4, 84, 84), np.float32)
    assert frames.max() == np.float32(round(frames.max() * 255) / 255) < 1


@pytest.mark.parametrize(
    ("env_id", "options"), [("ALE/Backgammon-v5", {}), ("ALE/Breakout-v5", {"continuous": True})]
)
def test_games_without_a_noop_action_or_with_continuous_actions_play(env_id, options):
    env = atari.wrap_deepmind(gym.make(env_id, **options)).spec.make()
    assert env.reset(seed=0)[0].shape == env.step(env.action_space.sample())[0].shape == (4, 84, 84)


@pytest.mark.parametrize("wrap", [atari.NoopResetEnv, atari.EpisodicLifeEnv, atari.FireResetEnv])
def test_each_wrapper_that_acts_on_reset_works_with_continuous_actions(wrap):
    env = wrap(gym.make("ALE/Breakout-v5", continuous=True))
    env.reset(seed=0)
    env.step(np.zeros(3, np.float32))
    assert env.reset()[1]["episode_frame_number"] > 0


def test_the_idle_step_after_a_lost_life_ends_the_game():
    env = atari.EpisodicLifeEnv(Cartridge([3, 9], loses_life_at=2))
    env.reset()
    assert [env.step(0)[2] for _ in range(2)] == [False, True]
    assert env.reset()[0].tolist() == [2, 100]
    assert env.step(0)[0].tolist() == [2, 99]


def test_a_lost_life_does_not_reset_the_game():
    env = atari.EpisodicLifeEnv(Cartridge([9], loses_life_at=1))
    env.reset()
    assert env.step(0)[2]
    assert env.reset()[0].tolist() == [1, 98]


@pytest.mark.parametrize(("length", "expected"), [(1, [2, 99]), (2, [2, 100]), (3, [1, 98])])
def test_the_fire_press_ends_the_episode(length, expected):
    game = Cartridge([length, 9])
    env = atari.FireResetEnv(gym.wrappers.TransformObservation(game, np.copy, None))
    assert env.reset()[0].tolist() == expected
    assert game.actions == [1, 2]


@pytest.mark.parametrize(("length", "brightest", "reward"), [(5, 95, 3), (6, 95, 6), (7, 94, 9), (8, 93, 12)])
def test_a_game_that_ends_within_a_skip_shows_its_last_frames(length, brightest, reward):
    env = atari.MaxAndSkipEnv(Cartridge([length]))
    env.reset()
    assert env.step(0)[0].tolist() == [1, 97]
    frame, *outcome, _ = env.step(0)
    assert (frame.tolist(), outcome) == ([1, brightest], [reward, True, False])


def test_noops_come_from_the_games_generator():
    counts = set()
    for seed in range(20):
        env = atari.NoopResetEnv(Cartridge([50]), noop_max=3)
        count = 100 - env.reset(seed=seed)[0][1]
        assert count == np.random.default_rng(seed).integers(1, 4)
        counts.add(count)
    assert counts == {1, 2, 3}


def test_a_stack_survives_a_reused_frame_and_forgets_the_last_episode():
    env = atari.ClipRewardEnv(atari.FrameStack(Cartridge([9, 9]), 3))
    first, _ = env.reset()
    second, reward, *_ = env.step(0)
    assert env.step(0)[0][:, 1].tolist() == [100, 99, 98]
    assert (first[:, 1].tolist(), second[:, 1].tolist(), reward) == ([100] * 3, [100, 100, 99], 1)
    assert env.reset()[0].tolist() == [[2, 100]] * 3


def test_get_space_dtype():
    assert atari.get_space_dtype(Box(0, 1, (2,), np.float64)) is np.float64
    with pytest.raises(TypeError, match="Discrete"):
        atari.get_space_dtype(Discrete(2))


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (atari.wrap_deepmind, "not an Atari game"),
        (atari.WarpFrame, "grey or channel-last"),
        (atari.ScaledFloatFrame, "finite range"),
        (lambda env: atari.MaxAndSkipEnv(env, 0), "skip must be at least 1"),
        (lambda env: atari.FrameStack(env, 0), "n_frames must be at least 1"),
    ],
)
def test_bad_input(wrap, message):
    with pytest.raises(ValueError, match=message):
        wrap(gym.make("CartPole-v1"))
