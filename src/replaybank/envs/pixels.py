"""Turns any environment that renders into one seen in pixels, in the layout that SB3's CNN takes."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from replaybank.envs.copying import CopyObservation

SMALLEST_CNN_INPUT = 36  # for SB3's NatureCNN


class RepeatAction(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Takes each action `times` times and sums the rewards. Gymnasium 1.2 has no such wrapper."""

    def __init__(self, env: gym.Env, times: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, times=times)
        gym.Wrapper.__init__(self, env)
        self._times = times

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._times):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def _is_bytes(space: spaces.Space) -> bool:
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def channels(space: spaces.Space) -> int | None:
    """The channels of one frame of bytes, `(height, width)` or channel-last. None for any other space."""
    if not _is_bytes(space):
        return None
    shape = space.shape or ()
    return 1 if len(shape) == 2 else shape[2] if len(shape) == 3 and shape[2] <= 4 else None


def _as_channels(frames: np.ndarray) -> np.ndarray:
    if frames.ndim == 4 and frames.shape[3] <= 4:
        frames = np.moveaxis(frames, 3, 1)
    return frames.reshape(-1, *frames.shape[-2:])


def _cnn_space(space: spaces.Space) -> spaces.Box | None:
    """The space after `_as_channels`, if a CNN can take that and could not take `space`."""
    if not _is_bytes(space) or len(space.shape or ()) not in (2, 4):
        return None
    shape = _as_channels(np.empty(space.shape or (), np.uint8)).shape
    # SB3 takes the shortest axis for the channels.
    return (
        spaces.Box(0, 255, shape, np.uint8) if min(shape[1:]) >= max(shape[0], SMALLEST_CNN_INPUT) else None
    )


def needs_channel_axis(space: spaces.Space) -> bool:
    """Whether `ChannelsFirst` would change anything."""
    return any(map(_cnn_space, space.values() if isinstance(space, spaces.Dict) else [space]))


class ChannelsFirst(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Makes a stack of colour frames, or one grey frame, `(channels, height, width)`. In a `Dict` too."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if isinstance(space, spaces.Dict):
            self._keys = [key for key, part in space.items() if _cnn_space(part)]
            self.observation_space = spaces.Dict([(k, _cnn_space(part) or part) for k, part in space.items()])
        else:
            self._keys = []
            self.observation_space = _cnn_space(space) or space

    def observation(self, observation: Any) -> Any:
        if isinstance(self.observation_space, spaces.Dict):
            return {**observation, **{key: _as_channels(np.asarray(observation[key])) for key in self._keys}}
        unchanged = self.observation_space is self.env.observation_space
        return observation if unchanged else _as_channels(np.asarray(observation))


def preprocess(
    env: gym.Env,
    *,
    action_repeat: int | None = None,
    pixels: bool | None = None,
    resize: int | None = None,
    grayscale: bool | None = None,
    frame_stack: int | None = None,
) -> gym.Env:
    """Apply these in order, so that a repeated action is rendered once. `pixels` needs RGB rendering."""
    if action_repeat and action_repeat > 1:
        env = RepeatAction(env, action_repeat)
    if pixels:
        env = wrappers.AddRenderObservation(env, render_only=True)
    found = channels(env.observation_space)
    if (resize and not found) or (grayscale and found not in (1, 3)):
        raise ValueError(
            f"{'--grayscale' if grayscale else '--resize'} needs a grey or RGB image with its channels last, "
            f"and the observations are {env.observation_space}. Add --pixels, or leave it out."
        )
    if resize:
        env = wrappers.ResizeObservation(env, (resize, resize))
    if grayscale and found == 3:
        env = wrappers.GrayscaleObservation(env, keep_dim=True)
    env = CopyObservation(env)
    if frame_stack and frame_stack > 1:
        env = wrappers.FrameStackObservation(env, frame_stack)
    return env
