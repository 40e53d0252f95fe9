"""The native Atari back ends as an SB3 `VecEnv`: life-loss episodes, clipped rewards and raw scores."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from replaybank._arguments import fraction, whole_number
from replaybank.envs._checks import check_names
from replaybank.envs.adapted import AdaptedVecEnv, EpisodeLog
from replaybank.envs.emulators import NO_LIMIT_FRAMES, SEED_LIMIT, Emulator, EmulatorSettings, make_emulator

FIRE = 1

_ENV_KWARGS = (
    "frameskip",
    "full_action_space",
    "max_episode_steps",
    "max_num_frames_per_episode",
    "repeat_action_probability",
)


class NativeAtariVecEnv(AdaptedVecEnv):
    """Ends an episode at each lost life, as SB3's Atari pipeline does.

    The environments step together, so one of them cannot take extra steps after a lost life as in SB3. The
    new episode starts from the frame that ended the last, and its first action is replaced by FIRE.
    """

    render_mode = None

    def __init__(
        self,
        emulator: Emulator,
        n_envs: int,
        settings: EmulatorSettings,
        scores: EpisodeLog,
        *,
        step_length: int,
        terminal_on_life_loss: bool,
        clip_reward: bool,
    ) -> None:
        shape = (settings.stack, settings.screen_size, settings.screen_size)
        super().__init__(n_envs, spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(emulator.n_actions))
        self._emulator = emulator
        self._scores = scores
        self._step_length = step_length
        self._cut_lives = terminal_on_life_loss
        self._clip = clip_reward
        self._old_frames = settings.stack - 1
        self._legal_actions = frozenset(range(emulator.n_actions))
        # Lists and dicts: for a few environments they are several times faster than small arrays.
        self._lives: list[int] = []
        self._must_fire: list[int] = []
        self._stale: dict[int, int] = {}  # Environment -> frames in its stack that predate its episode.
        self._waiting = False

    def reset(self) -> np.ndarray:
        """Fully reset every environment, however many lives it has left."""
        self._check_open()
        if any(self._options):
            self._reset_options()
            raise ValueError("The native back ends take no reset options. Use backend='sb3'.")
        self._drain()
        seeds = [seed % SEED_LIMIT for seed in self._seeds if seed is not None]
        frames, lives = self._emulator.reset(seeds or None)
        self._reset_seeds()
        self._lives = lives.tolist()
        self._must_fire = []
        self._stale = {}
        self._scores.clear()
        for index in range(self.num_envs):
            self._begin_episode(index, frames[index])
        return frames

    def reset_single_env(self, index: int) -> np.ndarray:
        self._check_ready()
        frames, self._lives[index] = self._emulator.reset_one(index)
        self._must_fire = [other for other in self._must_fire if other != index]
        self._scores.clear(index)
        self._begin_episode(index, frames)
        return frames

    def step_async(self, actions: np.ndarray) -> None:
        self._check_ready()
        actions = np.asarray(actions)
        # The emulators check nothing: a bad action hangs them or reads outside their action table.
        if actions.shape != (self.num_envs,) or not self._legal_actions.issuperset(actions.tolist()):
            raise ValueError(
                f"Expected {self.num_envs} actions, each a whole number from 0 to "
                f"{len(self._legal_actions) - 1}, but got {actions!r}."
            )
        actions = actions.astype(np.int32)
        while self._must_fire:
            actions[self._must_fire.pop()] = FIRE
        self._emulator.send(actions)
        self._waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self._waiting:
            raise RuntimeError("Call step_async() before step_wait().")
        self._waiting = False
        frames, rewards, terminated, truncated, lives, last_frames = self._emulator.receive()
        self._scores.add(rewards, self._step_length)
        before = self._lives
        self._lives = lives.tolist()
        infos: list[dict[str, Any]] = [{"lives": n, "TimeLimit.truncated": False} for n in self._lives]
        dones = terminated | truncated
        game_over = dones.tolist()

        for index, count in list(self._stale.items()):
            if count <= 1:
                del self._stale[index]
            else:
                self._stale[index] = count - 1
                (last_frames if game_over[index] else frames)[index, : count - 1] = 0

        if self._lives != before or True in game_over:
            for index, info in enumerate(infos):
                if game_over[index]:
                    info["lives"] = 0 if terminated[index] else before[index]
                    info["TimeLimit.truncated"] = not terminated[index]
                    info["terminal_observation"] = last_frames[index].copy()
                    info["episode"] = self._scores.finish(index)
                # Some games show no lives for a few frames before they end; that is one ending, not two.
                elif self._cut_lives and 0 < self._lives[index] < before[index]:
                    dones[index] = True
                    info["terminal_observation"] = frames[index].copy()
                    if self._emulator.fires:
                        self._must_fire.append(index)
                else:
                    continue
                self._begin_episode(index, frames[index])

        return frames, (np.sign(rewards) if self._clip else rewards).astype(np.float32), dones, infos

    def close(self) -> None:
        if not self.closed:
            self._drain()
            self.closed = True
            self._scores.close()
            del self._emulator  # Neither back end stops its threads until it is freed.

    def _begin_episode(self, index: int, stack: np.ndarray) -> None:
        """Blank all but the newest frame, as `VecFrameStack` does."""
        stack[:-1] = 0
        self._stale[index] = self._old_frames
        self.reset_infos[index] = {"lives": self._lives[index]}

    def _drain(self) -> None:
        """Finish a step that was sent but never received."""
        if self._waiting:
            self._waiting = False
            self._emulator.receive()

    def _check_ready(self) -> None:
        self._check_open()
        if not self._lives:
            raise RuntimeError("Call reset() before the first step.")
        if self._waiting:
            raise RuntimeError("A step is in progress. Call step_wait() first.")


def read_settings(
    spec: EnvSpec, env_kwargs: dict[str, Any], wrapper_kwargs: dict[str, Any], stack: int, threads: int = 0
) -> EmulatorSettings:
    """Merge the id's defaults, the emulator's arguments and the pipeline's settings."""
    game = spec.kwargs | env_kwargs
    own_skip = game.get("frameskip", 4)
    if isinstance(own_skip, tuple):
        raise ValueError(
            f"{spec.id} skips a random number of frames, which only backend='sb3' supports. "
            "Use the game's NoFrameskip-v4 or ALE/...-v5 id."
        )
    if not isinstance(spec.entry_point, str) or game.get("obs_type", "rgb") != "rgb":
        raise ValueError(f"{spec.id} is not one of ale-py's own games, so only backend='sb3' can build it.")
    skip = whole_number("frameskip", own_skip) * wrapper_kwargs["frame_skip"]
    frame_limit = game.get("max_num_frames_per_episode") or NO_LIMIT_FRAMES
    frame_limit = min(whole_number("max_num_frames_per_episode", frame_limit), NO_LIMIT_FRAMES)
    if (step_limit := game.get("max_episode_steps", spec.max_episode_steps)) not in (None, -1):
        frame_limit = min(frame_limit, whole_number("max_episode_steps", step_limit) * own_skip)
    # In SB3, either the emulator or the wrapper may repeat the previous action.
    sticky = fraction("repeat_action_probability", game.get("repeat_action_probability", 0.25))
    sticky += (1 - sticky) * wrapper_kwargs["action_repeat_probability"]
    return EmulatorSettings(
        game=game["game"],
        frame_skip=skip,
        max_pool=wrapper_kwargs["frame_skip"] > 1,
        stack=stack,
        screen_size=wrapper_kwargs["screen_size"],
        noop_max=wrapper_kwargs["noop_max"],
        sticky_probability=sticky,
        full_action_space=bool(game.get("full_action_space")),
        max_steps=-(-frame_limit // skip),
        mode=game.get("mode"),
        difficulty=game.get("difficulty"),
        num_threads=whole_number("num_threads", threads, low=0),
    )


def make_native_env(
    backend: str,
    spec: EnvSpec,
    n_envs: int,
    stack: int,
    seed: int | None,
    env_kwargs: dict[str, Any],
    wrapper_kwargs: dict[str, Any],
    options: dict[str, Any],
) -> NativeAtariVecEnv:
    """Build a native vector from `make_env`'s arguments, or say which of them the back end lacks."""
    owner = f"backend={backend!r}"
    check_names(owner, options, ("monitor_dir", "start_index", "vec_env_kwargs"))
    vec_env_kwargs = options.get("vec_env_kwargs", {})
    check_names(f"vec_env_kwargs of {owner}", vec_env_kwargs, ("num_threads",))
    variants = ("mode", "difficulty")
    asked = [*env_kwargs, *(name for name in variants if spec.kwargs.get(name) is not None)]
    check_names(f"env_kwargs of {owner}", asked, _ENV_KWARGS + (variants if backend == "envpool" else ()))
    start_index = whole_number("start_index", options.get("start_index", 0), low=0)
    settings = read_settings(spec, env_kwargs, wrapper_kwargs, stack, vec_env_kwargs.get("num_threads", 0))

    env = NativeAtariVecEnv(
        make_emulator(backend, settings, n_envs),
        n_envs,
        settings,
        EpisodeLog(n_envs, spec.id, options.get("monitor_dir"), start_index),
        # SB3's Monitor sits below the wrapper, and so counts each of the frames that the wrapper skips.
        step_length=wrapper_kwargs["frame_skip"],
        terminal_on_life_loss=wrapper_kwargs["terminal_on_life_loss"],
        clip_reward=wrapper_kwargs["clip_reward"],
    )
    env.seed(seed)
    if seed is not None:
        env.action_space.seed(seed + start_index)
    return env
