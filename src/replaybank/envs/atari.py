"""The standard Atari preprocessing, as Gymnasium wrappers.

Each wrapper records its arguments, so that `env.spec.make()` builds the same stack again.
"""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector.utils import batch_space
from stable_baselines3.common import atari_wrappers as sb3

from replaybank._arguments import whole_number
from replaybank._extras import require
from replaybank.envs.games import STANDARD_SKIP
from replaybank.envs.pipeline import Preset, action_meanings, preprocess, with_numbered_actions

cv2 = require("cv2", "sb3")

__all__ = [
    "ClipRewardEnv",
    "EpisodicLifeEnv",
    "FireResetEnv",
    "FrameStack",
    "MaxAndSkipEnv",
    "NoopResetEnv",
    "ScaledFloatFrame",
    "WarpFrame",
    "get_space_dtype",
    "wrap_deepmind",
]

Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]

SCREEN_SIZE = 84


def _box(space: gym.Space) -> Box:
    if not isinstance(space, Box):
        raise TypeError(f"Expected a Box observation space, not {space}.")
    return space


def get_space_dtype(obs_space: gym.Space) -> type[np.generic]:
    """Get the NumPy scalar type of a `Box`.

    :param obs_space: The space.
    :returns: A type such as `np.uint8`.
    :raises TypeError: If the space is not a `Box`.

    Example::

        assert get_space_dtype(Box(0, 255, (84, 84), np.uint8)) is np.uint8
    """
    return np.dtype(_box(obs_space).dtype).type


class NoopResetEnv(sb3.NoopResetEnv, RecordConstructorArgs):
    """After a reset, takes action 0 a random number of times.

    :param env: An Atari environment. The number is drawn from its generator.
    :param noop_max: The most no-ops. The fewest is 1.
    :raises ValueError: If action 0 is not NOOP.

    Example::

        env = NoopResetEnv(gymnasium.make("PongNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env, noop_max: int = 30) -> None:
        RecordConstructorArgs.__init__(self, noop_max=noop_max)
        if action_meanings(env)[0] != "NOOP":
            raise ValueError(f"Action 0 of {env.unwrapped} is not NOOP. Leave NoopResetEnv out.")
        super().__init__(with_numbered_actions(env), whole_number("noop_max", noop_max))


class MaxAndSkipEnv(gym.Wrapper, RecordConstructorArgs):
    """Repeats an action, sums the rewards, and returns the maximum of the last two frames.

    :param env: An environment whose observations are arrays.
    :param skip: How many times each action is taken.
    :raises ValueError: If `skip` is below 1.

    Example::

        env = MaxAndSkipEnv(gymnasium.make("PongNoFrameskip-v4"), skip=4)
    """

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        RecordConstructorArgs.__init__(self, skip=skip)
        super().__init__(env)
        self._skip = whole_number("skip", skip)

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        total = float(reward)
        previous = frame
        for _ in range(self._skip - 1):
            if terminated or truncated:
                break
            previous = np.array(frame)  # The environment may draw the next frame into the same array.
            frame, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
        return np.maximum(previous, frame), total, terminated, truncated, info


class EpisodicLifeEnv(sb3.EpisodicLifeEnv, RecordConstructorArgs):
    """Ends the episode at each lost life. The emulator is reset only at game over, or when given a seed.

    :param env: An Atari environment.

    Example::

        env = EpisodicLifeEnv(gymnasium.make("BreakoutNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(with_numbered_actions(env))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:  # type: ignore[override]
        self.was_real_done |= seed is not None
        return super().reset(seed=seed, options=options)


class FireResetEnv(gym.Wrapper, RecordConstructorArgs):
    """After a reset, takes FIRE and then action 2, which start the games that wait for a button.

    :param env: An Atari environment.
    :raises ValueError: If action 1 is not FIRE.

    Example::

        env = FireResetEnv(gymnasium.make("BreakoutNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(with_numbered_actions(env))
        meanings = action_meanings(env)
        if meanings[1:2] != ["FIRE"]:
            raise ValueError(f"Action 1 of {env.unwrapped} is not FIRE. Leave FireResetEnv out.")
        self._presses = range(1, min(len(meanings), 3))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        frame, info = self.env.reset(seed=seed, options=options)
        for action in self._presses:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                # The same seed would only replay the episode that has just ended.
                frame, info = self.env.reset(options=options)
        return frame, info


class WarpFrame(gym.ObservationWrapper, RecordConstructorArgs):
    """Makes frames grey and 84×84, with no channel axis.

    :param env: An environment with grey or channel-last RGB frames.
    :raises ValueError: If its observations have another shape.

    Example::

        env = WarpFrame(gymnasium.make("PongNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        space = _box(env.observation_space)
        if len(space.shape) < 2 or space.shape[2:] not in ((), (1,), (3,)):
            raise ValueError(f"WarpFrame needs grey or channel-last RGB frames, not shape {space.shape}.")
        self._is_colour = space.shape[2:] == (3,)
        dtype: Any = space.dtype
        self.observation_space = Box(space.low.min(), space.high.max(), (SCREEN_SIZE, SCREEN_SIZE), dtype)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        grey = cv2.cvtColor(observation, cv2.COLOR_RGB2GRAY) if self._is_colour else observation
        return cv2.resize(grey, (SCREEN_SIZE, SCREEN_SIZE), interpolation=cv2.INTER_AREA)


class ScaledFloatFrame(gym.ObservationWrapper, RecordConstructorArgs):
    """Maps the range of the observation space to float32 from 0 to 1.

    :param env: An environment with a `Box` observation space.
    :raises ValueError: If the space is unbounded.

    Example::

        env = ScaledFloatFrame(gymnasium.make("PongNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        space = _box(env.observation_space)
        self._low = np.float32(space.low.min())
        self._span = np.float32(space.high.max()) - self._low
        if not 0 < self._span < np.inf:
            raise ValueError(f"ScaledFloatFrame needs a finite range of values to scale, not {space}.")
        self.observation_space = Box(0.0, 1.0, space.shape, np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return (observation.astype(np.float32) - self._low) / self._span


class ClipRewardEnv(sb3.ClipRewardEnv, RecordConstructorArgs):
    """Replaces each reward by its sign.

    :param env: Any environment.

    Example::

        env = ClipRewardEnv(gymnasium.make("PongNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)


class FrameStack(gym.Wrapper, RecordConstructorArgs):
    """Stacks the latest frames on a new first axis. An episode starts with its first frame, repeated.

    :param env: An environment with a `Box` observation space.
    :param n_frames: The number of frames in an observation.
    :raises ValueError: If `n_frames` is below 1.

    Example::

        env = FrameStack(WarpFrame(gymnasium.make("PongNoFrameskip-v4")), 4)
    """

    # Gymnasium's stack keeps the arrays that it is given, so a reused array would fill it with one frame.
    def __init__(self, env: gym.Env, n_frames: int) -> None:
        RecordConstructorArgs.__init__(self, n_frames=n_frames)
        super().__init__(env)
        self.n_frames = whole_number("n_frames", n_frames)
        space = _box(env.observation_space)
        self.observation_space = batch_space(space, self.n_frames)
        self._stack = np.zeros((self.n_frames, *space.shape), space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._stack[:], info = self.env.reset(seed=seed, options=options)
        return self._stack.copy(), info

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._stack[:-1] = self._stack[1:]
        self._stack[-1] = frame
        return self._stack.copy(), reward, terminated, truncated, info


def wrap_deepmind(
    env: gym.Env,
    episode_life: bool = True,
    clip_rewards: bool = True,
    frame_stack: int = 4,
    scale: bool = False,
    warp_frame: bool = True,
) -> gym.Env:
    """Apply the standard Atari preprocessing to one environment.

    An id that skips frames itself, such as `ALE/Breakout-v5`, gets no second skip.

    The wrappers are, in order, `NoopResetEnv`, `MaxAndSkipEnv`, `EpisodicLifeEnv`, `FireResetEnv`,
    `WarpFrame`, `ScaledFloatFrame`, `ClipRewardEnv` and `FrameStack`. There are no no-ops if action 0 is not
    NOOP, and no press if action 1 is not FIRE.

    :param env: An Atari environment.
    :param episode_life: Whether a lost life ends the episode.
    :param clip_rewards: Whether rewards are replaced by their sign.
    :param frame_stack: The number of frames to stack on a new first axis. 0 adds no axis.
    :param scale: Whether frames become float32 from 0 to 1.
    :param warp_frame: Whether frames become grey and 84×84.
    :returns: The wrapped environment.
    :raises ValueError: If `env` is not an Atari game.

    Example::

        env = wrap_deepmind(gymnasium.make("PongNoFrameskip-v4"))
    """

    def frames(env: gym.Env, size: int) -> gym.Env:
        env = WarpFrame(env) if warp_frame else env
        return ScaledFloatFrame(env) if scale else env

    skips_itself = getattr(env.unwrapped, "_frameskip", 1) != 1  # ale-py has no public name for it.
    env = preprocess(
        env,
        Preset(NoopResetEnv, MaxAndSkipEnv, EpisodicLifeEnv, FireResetEnv, frames, ClipRewardEnv),
        frame_skip=1 if skips_itself else STANDARD_SKIP,
        terminal_on_life_loss=episode_life,
        clip_reward=clip_rewards,
    )
    return FrameStack(env, frame_stack) if frame_stack else env
