"""ale-py's and EnvPool's threaded emulators behind one small interface.

Both play to game over and return raw rewards. ale-py's life-loss mode would restart at each lost life, and
its clipping would hide the score, so `native.py` ends episodes and clips rewards for both emulators.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

from replaybank._extras import require
from replaybank.envs.games import load_rom, require_recent_ale, silence_emulator

ale_py = require("ale_py", "sb3")

# Both take seeds as 32-bit integers, and ale-py reads a negative one as "no seed".
SEED_LIMIT = 2**31 - 1
NO_LIMIT_FRAMES = 2**30
ENVPOOL_ROWS = 210


@dataclass(frozen=True)
class EmulatorSettings:
    """A game and its preprocessing. `max_steps` is in steps of `frame_skip` frames."""

    game: str
    frame_skip: int
    max_pool: bool
    stack: int
    screen_size: int
    noop_max: int
    sticky_probability: float
    full_action_space: bool
    max_steps: int
    mode: int | None = None
    difficulty: int | None = None
    num_threads: int = 0


class EmulatorStep(NamedTuple):
    """One step of every environment. After a game over, `frames` and `lives` already show the restart."""

    frames: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    lives: np.ndarray
    last_frames: np.ndarray  # Valid only in rows that terminated or were truncated.


class Emulator(Protocol):
    """Every array that an emulator returns is new, and the caller's to keep or change."""

    n_actions: int
    fires: bool  # Whether action 1 is the fire button.

    def reset(self, seeds: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
        """Restart every environment, and return their frames and lives."""

    def reset_one(self, index: int) -> tuple[np.ndarray, int]: ...

    def send(self, actions: np.ndarray) -> None: ...

    def receive(self) -> EmulatorStep: ...


class AleEmulator:
    """ale-py's `AtariVectorEnv`.

    This class applies the time limit. ale-py's own limit stops before the step's last frame is drawn, and
    values are bootstrapped from that frame.
    """

    def __init__(self, settings: EmulatorSettings, n_envs: int) -> None:
        require_recent_ale("Unlike the 'sb3' back end, 'ale'")
        silence_emulator()
        self._env = ale_py.AtariVectorEnv(
            settings.game,
            n_envs,
            num_threads=settings.num_threads,
            max_num_frames_per_episode=NO_LIMIT_FRAMES,
            repeat_action_probability=settings.sticky_probability,
            full_action_space=settings.full_action_space,
            autoreset_mode=AutoresetMode.SAME_STEP,
            img_height=settings.screen_size,
            img_width=settings.screen_size,
            stack_num=settings.stack,
            frameskip=settings.frame_skip,
            maxpool=settings.max_pool,
            noop_max=settings.noop_max,
            episodic_life=False,
            reward_clipping=False,
        )
        self._max_steps = settings.max_steps
        self._steps = np.zeros(n_envs, dtype=np.int64)
        actions = self._env.ale.get_action_set()
        self.n_actions = len(actions)
        self.fires = ale_py.Action.FIRE in actions[1:2]

    def reset(self, seeds: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
        frames: Any
        frames, info = self._env.reset(seed=None if seeds is None else np.array(seeds))
        self._steps[:] = 0
        return frames, info["lives"]

    def reset_one(self, index: int) -> tuple[np.ndarray, int]:
        frames: Any
        frames, info = self._env.reset(options={"reset_mask": np.arange(self._env.num_envs) == index})
        self._steps[index] = 0
        return frames[index], int(info["lives"][index])

    def send(self, actions: np.ndarray) -> None:
        self._env.send(actions)

    def receive(self) -> EmulatorStep:
        frames, rewards, terminated, truncated, info = self._env.recv()
        lives = info["lives"]
        last_frames = info.get("final_obs", frames)
        self._steps += 1
        if last_frames is not frames:
            self._steps[terminated | truncated] = 0
        if self._max_steps in self._steps.tolist():
            last_frames = last_frames.copy()
            for index in np.flatnonzero(self._steps == self._max_steps).tolist():
                truncated[index] = True
                last_frames[index] = frames[index]
                frames[index], lives[index] = self.reset_one(index)
        return EmulatorStep(frames, rewards, terminated, truncated, lives, last_frames)


def envpool_fault(settings: EmulatorSettings) -> str | None:
    """Why EnvPool cannot give the frames that `settings` ask for, if it cannot."""
    rows = load_rom(settings.game).getScreenDims()[0]
    if rows > ENVPOOL_ROWS:
        return f"EnvPool shows only the top {ENVPOOL_ROWS} of the {rows} rows of {settings.game}"
    if settings.frame_skip > 1 and not settings.max_pool:
        return "EnvPool cannot skip frames without pooling the last two"
    return None


def envpool_task(game: str) -> str:
    """EnvPool's id for the game whose ROM has this name."""
    return "".join(word.capitalize() for word in game.split("_")) + "-v5"


def envpool_arguments(settings: EmulatorSettings) -> dict[str, Any]:
    """`settings` as arguments of `envpool.make`."""
    return {
        "num_threads": settings.num_threads,
        "max_episode_steps": settings.max_steps,
        "repeat_action_probability": settings.sticky_probability,
        "full_action_space": settings.full_action_space,
        "img_height": settings.screen_size,
        "img_width": settings.screen_size,
        "stack_num": settings.stack,
        "frame_skip": settings.frame_skip,
        # EnvPool counts the fire press among the no-ops, and draws from 1 to noop_max.
        "noop_max": max(settings.noop_max, 1),
        "mode": -1 if settings.mode is None else settings.mode,
        "difficulty": -1 if settings.difficulty is None else settings.difficulty,
    }


class EnvPoolEmulator:
    """EnvPool's Atari pool. Its seeds are fixed when it is built, so each seeded reset builds a new one."""

    def __init__(self, settings: EmulatorSettings, n_envs: int) -> None:
        self._envpool = require("envpool", "envpool")
        self._task = envpool_task(settings.game)
        self._arguments = envpool_arguments(settings) | {"num_envs": n_envs}
        self._pool: Any = None
        # Ask ale-py: EnvPool does not name its actions, and aborts the process if a game lacks a mode.
        probe = load_rom(settings.game, settings.mode, settings.difficulty)
        actions = probe.getLegalActionSet() if settings.full_action_space else probe.getMinimalActionSet()
        self.n_actions = len(actions)
        self.fires = ale_py.Action.FIRE in actions[1:2]

    def reset(self, seeds: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
        if seeds is not None:
            self._pool = self._envpool.make_gymnasium(self._task, seed=seeds, **self._arguments)
        frames, info = self._pool.reset()
        return frames, info["lives"]

    def reset_one(self, index: int) -> tuple[np.ndarray, int]:
        frames, info = self._pool.reset(np.array([index], dtype=np.int32))
        return frames[0], int(info["lives"][0])

    def send(self, actions: np.ndarray) -> None:
        self._pool.send(actions)

    def receive(self) -> EmulatorStep:
        frames, rewards, terminated, truncated, info = self._pool.recv()
        last_frames = frames
        lives = info["lives"]
        (ended,) = (terminated | truncated).nonzero()
        if len(ended):
            # Otherwise EnvPool would use the next step for the reset, and report it as a transition.
            last_frames = frames.copy()
            frames[ended], new_info = self._pool.reset(ended.astype(np.int32))
            lives[ended] = new_info["lives"]
        return EmulatorStep(frames, rewards, terminated, truncated, lives, last_frames)


def make_emulator(backend: str, settings: EmulatorSettings, n_envs: int) -> Emulator:
    """The back end's emulator. ale-py's stands in for EnvPool where EnvPool would give other frames."""
    if backend == "envpool":
        require("envpool", "envpool")
        fault = envpool_fault(settings)
        if fault is None:
            return EnvPoolEmulator(settings, n_envs)
        if settings.mode is not None or settings.difficulty is not None:
            raise ValueError(f"{fault}, and ale-py's threads have no mode or difficulty. Use backend='sb3'.")
    return AleEmulator(settings, n_envs)
