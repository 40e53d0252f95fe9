"""Real play for the benchmarks: recorded once with a random policy, cached, and replayed as transitions."""

import io
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from replaybank import make_env

TEN_GAMES = (
    "Pong",
    "Breakout",
    "Qbert",
    "SpaceInvaders",
    "MsPacman",
    "Seaquest",
    "Riverraid",
    "Zaxxon",
    "Enduro",
    "BeamRider",
)
# "native" is drawn at 120×160 and not resized, so that it keeps to the game's 256 colours.
DOOM = tuple(
    f"Vizdoom{task}-{kind}"
    for task in ("Basic", "DefendCenter", "HealthGathering", "MyWayHome")
    for kind in ("grey", "colour", "native")
)
STACK = 4
CACHE = Path(__file__).parent / ".streams"


@dataclass(frozen=True)
class Stream:
    """One environment's play, one frame a step. Frames are channel-first."""

    frames: np.ndarray  # the frame that each step starts from, and one more
    last_frames: np.ndarray  # the terminal frame of each episode
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    n_actions: int

    @property
    def spaces(self) -> tuple[spaces.Box, spaces.Discrete]:
        channels, height, width = self.frames.shape[1:]
        high = 255 if self.frames.dtype == np.uint8 else 1
        box = spaces.Box(0, high, (STACK * channels, height, width), self.frames.dtype.type)
        return box, spaces.Discrete(int(self.n_actions))

    def scaled(self) -> "Stream":
        """The same play as float32 from 0 to 1."""
        scale = np.float32(255)
        return replace(self, frames=self.frames / scale, last_frames=self.last_frames / scale)

    def transitions(self, n_envs: int = 1) -> Iterator[tuple[Any, ...]]:
        """Arguments for `add`, stacked as `VecFrameStack` does. Each environment plays its own part."""
        steps, channels = len(self.dones) // n_envs, self.frames.shape[1]
        episode = np.cumsum(self.dones) - 1
        at = np.arange(n_envs) * steps
        obs = np.zeros((n_envs, *self.spaces[0].shape), self.frames.dtype)
        obs[:, -channels:] = self.frames[at]
        for _ in range(steps):
            following = np.concatenate([obs[:, channels:], self.frames[at + 1]], axis=1)
            next_obs, dones = following.copy(), self.dones[at]
            for env in np.flatnonzero(dones):
                next_obs[env, -channels:] = self.last_frames[episode[at[env]]]
                following[env, :-channels] = 0
            infos = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
            yield obs, next_obs, self.actions[at], self.rewards[at], dones, infos
            obs, at = following, at + 1


def _doom(name: str) -> Any:
    import cv2
    import gymnasium as gym
    import vizdoom.gymnasium_wrapper  # registers the tasks

    def shrink(obs: dict[str, np.ndarray]) -> np.ndarray:
        if not name.endswith("grey"):
            return cv2.resize(obs["screen"], (160, 120), interpolation=cv2.INTER_AREA)
        grey = cv2.cvtColor(obs["screen"], cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)[..., None]

    options = {"screen_resolution": vizdoom.ScreenResolution.RES_160X120} if name.endswith("native") else {}
    env = gym.make(f"{name.partition('-')[0]}-v1", frame_skip=4, **options)
    space = spaces.Box(0, 255, (84, 84, 1) if name.endswith("grey") else (120, 160, 3), np.uint8)
    return gym.wrappers.TransformObservation(env, shrink, space)


def _source(name: str, seed: int, backend: str) -> VecEnv:
    """One unstacked, channel-first environment."""
    if name not in DOOM:
        return make_env(f"{name}NoFrameskip-v4", 1, framestack=1, seed=seed, backend=backend)
    return VecTransposeImage(make_vec_env(lambda: _doom(name), seed=seed))


def _record(name: str, steps: int, seed: int, backend: str) -> Stream:
    env = _source(name, seed, backend)
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=steps)
    first = env.reset()[0]
    frames = np.empty((steps + 1, *first.shape), first.dtype)
    frames[0] = first
    last_frames, rewards, dones = [], np.empty(steps, np.float32), np.empty(steps, bool)
    for step in range(steps):
        obs, (rewards[step],), (dones[step],), (info,) = env.step(actions[step : step + 1])
        frames[step + 1] = obs[0]
        if dones[step]:
            last_frames.append(info["terminal_observation"])
    env.close()
    ends = np.array(last_frames, first.dtype).reshape(-1, *first.shape)
    return Stream(frames, ends, actions, rewards, dones, env.action_space.n)


def load(name: str, steps: int, seed: int = 0, backend: str = "sb3") -> Stream:
    """`steps` steps of a game, recorded now unless the cache has them."""
    path = CACHE / f"{name}-{steps}-{seed}-{backend}.npz.zst"
    if path.exists():
        return Stream(**np.load(io.BytesIO(zstandard.decompress(path.read_bytes()))))
    CACHE.mkdir(exist_ok=True)
    with chdir(CACHE):  # ViZDoom leaves files where it runs
        stream, archive = _record(name, steps, seed, backend), io.BytesIO()
    np.savez(archive, **{field.name: getattr(stream, field.name) for field in fields(stream)})
    path.write_bytes(zstandard.compress(archive.getbuffer()))
    return stream
