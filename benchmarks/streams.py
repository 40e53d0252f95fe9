"""Real play for the benchmarks: recorded once with a random policy, cached, and replayed as transitions."""

import io
import os
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecTransposeImage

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
# Colour frames of 64×64, but for CarRacing's 96×96.
SCENES = (
    "walker-walk",
    "cartpole-swingup",
    "Crafter",
    "CarRacing",
    "Coinrun",
    "Starpilot",
    "MsPacman-colour",
)
SCENE_STEPS = 3000
# dm_control at 128×128: depth as float32 metres and as uint16 millimetres, and each pixel's object as int32.
# Each has its number of steps. Depth is slow to render.
SENSOR_STEPS = {"metres": 1500, "millimetres": 1500, "objects": 6000}
SENSORS = tuple(
    f"{task}-{kind}"
    for kind in SENSOR_STEPS
    for task in (
        "walker-walk",
        "cheetah-run",
        "cartpole-swingup",
        "finger-spin",
        "quadruped-walk",
        "reacher-easy",
    )
)
STACK = 4
CACHE = (Path(__file__).parent / ".streams").resolve()


def _box(shape: tuple[int, ...], dtype: np.dtype) -> spaces.Box:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return spaces.Box(limits.min, limits.max, shape, dtype.type)


@dataclass(frozen=True)
class Stream:
    """One environment's play, one frame a step. Frames are channel-first."""

    frames: np.ndarray  # the frame that each step starts from, and one more
    last_frames: np.ndarray  # the terminal frame of each episode
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    n_actions: int  # 0 for continuous actions

    @property
    def spaces(self) -> tuple[spaces.Box, spaces.Space]:
        return self.stacked_spaces(STACK)

    def stacked_spaces(self, stack: int, channels_last: bool = False) -> tuple[Any, Any]:
        channels, height, width = self.frames.shape[1:]
        shape = (height, width, stack * channels) if channels_last else (stack * channels, height, width)
        box = _box(shape, self.frames.dtype)
        if self.n_actions:
            return box, spaces.Discrete(int(self.n_actions))
        return box, spaces.Box(-1, 1, self.actions.shape[1:], np.float32)

    def scaled(self) -> "Stream":
        """The same play as float32 from 0 to 1."""
        scale = np.float32(255)
        return replace(self, frames=self.frames / scale, last_frames=self.last_frames / scale)

    def transitions(
        self, n_envs: int = 1, stack: int = STACK, channels_last: bool = False
    ) -> Iterator[tuple[Any, ...]]:
        """Arguments for `add`, stacked as `VecFrameStack` does. Each environment plays its own part."""
        steps, channels = len(self.dones) // n_envs, self.frames.shape[1]
        episode = np.cumsum(self.dones) - 1
        at = np.arange(n_envs) * steps
        obs = np.zeros((n_envs, *self.stacked_spaces(stack)[0].shape), self.frames.dtype)
        obs[:, -channels:] = self.frames[at]
        for _ in range(steps):
            following = np.concatenate([obs[:, channels:], self.frames[at + 1]], axis=1)
            next_obs, dones = following.copy(), self.dones[at]
            for env in np.flatnonzero(dones):
                next_obs[env, -channels:] = self.last_frames[episode[at[env]]]
                following[env, :-channels] = 0
            infos = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
            sides = [side.transpose(0, 2, 3, 1).copy() if channels_last else side for side in (obs, next_obs)]
            yield *sides, self.actions[at], self.rewards[at], dones, infos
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


def _scene(name: str, seed: int) -> Any:
    """A Gymnasium environment that gives one channel-last frame."""
    import gymnasium as gym

    if name == "CarRacing":
        return gym.make("CarRacing-v3")
    if name == "MsPacman-colour":
        import ale_py

        gym.register_envs(ale_py)
        return gym.wrappers.ResizeObservation(gym.make("ALE/MsPacman-v5"), (64, 64))

    class Scene(gym.Env):
        observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)

        def __init__(self, action_space: spaces.Space, reset: Any, step: Any) -> None:
            self.action_space, self._reset, self._step = action_space, reset, step

        def reset(self, **_: Any) -> Any:
            return self._reset(), {}

        def step(self, action: Any) -> Any:
            frame, reward, done = self._step(action)
            return frame, reward, done, False, {}

    if name == "Crafter":
        import crafter

        game = crafter.Env(seed=seed)
        return Scene(spaces.Discrete(game.action_space.n), game.reset, lambda action: game.step(action)[:3])
    if name in ("Coinrun", "Starpilot"):
        import envpool

        pool = envpool.make_gymnasium(f"{name}Hard-v0", num_envs=1, seed=seed, channel_first=False)

        def play(action: Any) -> Any:
            frames, rewards, terminated, truncated, _ = pool.step(np.array([action]))
            return frames[0], rewards[0], terminated[0] or truncated[0]

        return Scene(spaces.Discrete(pool.action_space.n), lambda: pool.reset()[0][0], play)

    os.environ.setdefault("MUJOCO_GL", "osmesa")
    from dm_control import suite

    domain, goal, *kind = name.split("-")
    task = suite.load(domain, goal, task_kwargs={"random": seed})

    def picture(_: Any = None) -> np.ndarray:
        if not kind:
            return task.physics.render(64, 64, camera_id=0).copy()
        if kind == ["objects"]:
            return task.physics.render(128, 128, camera_id=0, segmentation=True)[..., :1].copy()
        return task.physics.render(128, 128, camera_id=0, depth=True)[..., None].copy()

    def twice(action: np.ndarray) -> Any:
        steps = [task.step(action) for _ in range(2)]
        return picture(), sum(step.reward for step in steps), steps[-1].last()

    scene = Scene(
        spaces.Box(-1, 1, task.action_spec().shape, np.float32), lambda: picture(task.reset()), twice
    )
    scene.observation_space = _box(picture().shape, picture().dtype)
    return scene


class _ChannelsFirst(VecTransposeImage):
    """SB3's own takes only uint8."""

    def __init__(self, venv: VecEnv) -> None:
        self.skip = False
        VecEnvWrapper.__init__(self, venv)


def _source(name: str, seed: int, backend: str) -> VecEnv:
    """One unstacked, channel-first environment."""
    if name in SCENES + SENSORS:
        return _ChannelsFirst(make_vec_env(lambda: _scene(name, seed), seed=seed))
    if name not in DOOM:
        return make_env(f"{name}NoFrameskip-v4", 1, framestack=1, seed=seed, backend=backend)
    return VecTransposeImage(make_vec_env(lambda: _doom(name), seed=seed))


def _record(name: str, steps: int, seed: int, backend: str) -> Stream:
    env = _source(name, seed, backend)
    rng, space, n_actions = np.random.default_rng(seed), env.action_space, getattr(env.action_space, "n", 0)
    if n_actions:
        actions = rng.integers(n_actions, size=steps)
    else:
        actions = rng.uniform(space.low, space.high, (steps, *space.shape)).astype(np.float32)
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
    return Stream(frames, ends, actions, rewards, dones, n_actions)


def _in_millimetres(depth: np.ndarray) -> np.ndarray:
    return np.minimum(depth * 1000, 65535).astype(np.uint16)


def load(name: str, steps: int, seed: int = 0, backend: str = "sb3") -> Stream:
    """`steps` steps of a game or a scene, recorded now unless the cache has them."""
    if name.endswith("-millimetres"):  # the same play as in metres
        play = load(name.replace("millimetres", "metres"), steps, seed, backend)
        return replace(
            play, frames=_in_millimetres(play.frames), last_frames=_in_millimetres(play.last_frames)
        )
    path = CACHE / f"{name}-{steps}-{seed}-{backend}.npz.zst"
    if path.exists():
        return Stream(**np.load(io.BytesIO(zstandard.decompress(path.read_bytes()))))
    CACHE.mkdir(exist_ok=True)
    with chdir(CACHE):  # ViZDoom leaves files where it runs
        stream, archive = _record(name, steps, seed, backend), io.BytesIO()
    np.savez(archive, **{field.name: getattr(stream, field.name) for field in fields(stream)})
    path.write_bytes(zstandard.compress(archive.getbuffer()))
    return stream
