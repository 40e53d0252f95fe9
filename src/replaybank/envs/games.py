"""What an environment id means: whether it exists, whether it is Atari, and its frame skip."""

import re
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from replaybank._arguments import whole_number
from replaybank._extras import require

STANDARD_SKIP = 4
# Earlier releases cannot reset one environment of a vector, and 0.11 reads a centred joystick as down-left.
RECENT_ALE = (0, 12, 1)


def ale() -> ModuleType:
    """ale-py, imported late: importing it registers its games and changes the warning filters."""
    return require("ale_py", "sb3")


def require_recent_ale(feature: str) -> None:
    installed = ale().__version__
    needed = ".".join(map(str, RECENT_ALE))
    if tuple(map(int, re.findall(r"\d+", installed)[:3])) < RECENT_ALE:
        raise ImportError(
            f"{feature} needs ale-py {needed} or later, but {installed} is installed. "
            f'Run `pip install "ale-py>={needed}"`.'
        )


def find_spec(env_id: str) -> EnvSpec:
    """Look `env_id` up as `gymnasium.make` does, and suggest the nearest ids if there is none."""
    if not isinstance(env_id, str):
        raise TypeError(f"env_id must be a string such as 'PongNoFrameskip-v4', not {env_id!r}.")
    ale()
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}"]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)

    known = {key.lower(): key for key in gym.registry}
    typed = name.lower()[:100]
    # A bare name such as "pong" is too short to match a full id, so it is expanded to one first.
    guess = typed if "-v" in typed or "noframeskip" in typed else f"ale/{typed.removeprefix('ale/')}-v5"
    nearest = " or ".join(repr(known[key]) for key in get_close_matches(guess, known))
    advice = f"Did you mean {nearest}?" if nearest else "`gymnasium.pprint_registry()` lists the known ids."
    raise ValueError(f"There is no environment {env_id!r}. {advice}")


def is_atari(env_id: str) -> bool:
    """Tell whether an id is an Atari game, without building it.

    :param env_id: A Gymnasium id.
    :returns: True for ale-py's ids, and for those of its subclasses.
    :raises ValueError: If there is no such id. The message suggests similar ones.

    Example::

        assert is_atari("ALE/Pong-v5") and not is_atari("CartPole-v1")
    """
    entry = find_spec(env_id).entry_point
    if isinstance(entry, type):
        return issubclass(entry, ale().AtariEnv)
    return isinstance(entry, str) and entry.startswith("ale_py")


def find_game(env_id: str) -> EnvSpec:
    """The spec of an Atari game."""
    if not is_atari(env_id):
        raise ValueError(
            f"{env_id!r} is not an Atari game. Pass an id such as 'PongNoFrameskip-v4', or build other "
            "environments with SB3's make_vec_env or replaybank.envs.workers."
        )
    return find_spec(env_id)


def make_game(spec: EnvSpec, **kwargs: Any) -> gym.Env:
    """Build an environment from its spec. This also works in a process that has never registered the id."""
    silence_emulator()
    return gym.make(spec, **kwargs)


def load_rom(game: str, mode: int | None = None, difficulty: int | None = None) -> Any:
    """An emulator with `game` loaded. Refuses an unknown game, and a mode or difficulty that it lacks."""
    silence_emulator()
    roms = require("ale_py.roms", "sb3")
    if game not in roms.get_all_rom_ids():
        raise ValueError(f"ale-py has no game {game!r}. Its names are in snake_case, such as 'ms_pacman'.")
    emulator = ale().ALEInterface()
    emulator.loadROM(roms.get_rom_path(game))
    for name, value, choices in (
        ("mode", mode, emulator.getAvailableModes()),
        ("difficulty", difficulty, emulator.getAvailableDifficulties()),
    ):
        if value is not None and value not in choices:
            raise ValueError(f"The game {game!r} has no {name} {value!r}. Choose one of {choices}.")
    return emulator


def silence_emulator() -> None:
    """Set ale-py's usual log level early, which keeps its banner out of the output."""
    ale().ALEInterface.setLoggerMode(ale().LoggerMode.Error)


def share_out_skip(
    spec: EnvSpec, env_kwargs: dict[str, Any], frame_skip: int | None
) -> tuple[dict[str, Any], int]:
    """Return the emulator's arguments and the wrapper's skip, such that only one of the two skips frames.

    By default the wrapper does the id's skip. The emulator would show only the last frame, and so lose the
    sprites that a game draws on every second frame.
    """
    own_skip = (spec.kwargs | env_kwargs).get("frameskip", STANDARD_SKIP)
    if not isinstance(own_skip, tuple):
        own_skip = whole_number("frameskip", own_skip)
    if own_skip == 1:
        return env_kwargs, STANDARD_SKIP if frame_skip is None else frame_skip
    if frame_skip is not None and frame_skip > 1:
        raise ValueError(
            f"{spec.id} already skips {own_skip} frames, and frame_skip={frame_skip} would multiply that. "
            "Drop frame_skip, or add env_kwargs={'frameskip': 1}."
        )
    if frame_skip is not None or "frameskip" in env_kwargs or not isinstance(own_skip, int):
        return env_kwargs, 1
    env_kwargs = env_kwargs | {"frameskip": 1}
    step_limit = env_kwargs.get("max_episode_steps") or spec.max_episode_steps
    if step_limit is not None and step_limit > 0:
        env_kwargs["max_episode_steps"] = step_limit * own_skip
    return env_kwargs, own_skip
