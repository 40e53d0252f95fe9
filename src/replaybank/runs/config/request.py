"""Combines a config file, `--set` and the other flags into a run's settings and the algorithm's arguments."""

import os
import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from replaybank.runs.config import parsing, values
from replaybank.runs.config.settings import CHOICES, RANGES, Settings, flag

# rl-zoo3's names for our settings.
_ZOO_NAMES = {"n_timesteps": "steps", "env_kwargs": "env_args", "env_wrapper": "wrappers"}
_ZOO_PYTHON = ("callback", "vec_env_wrapper", "monitor_kwargs")
_MAPPINGS = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "env_args", "normalize")
# Buffer arguments that have a flag of their own.
_BUFFER_SETTINGS = {
    "replay_buffer_kwargs": {"n_steps", "prioritized", "storage_device"},
    "rollout_buffer_kwargs": {"storage_device"},
}
# `n_steps` is a setting only when the algorithm, which may not be known yet, is not PPO.
SETTING_NAMES = vars(Settings()).keys() - {"n_steps", "channels_first"}
_KINDS = {field.name: get_args(field.type) for field in fields(Settings)} | {"normalize": (bool, dict)}


def _is_by_environment(content: dict[Any, Any]) -> bool:
    return any(
        isinstance(entry, dict) and (name in ("atari", "default") or re.search(r"-v\d+$", str(name)))
        for name, entry in content.items()
    )


def _section(path: Path, env_id: str | None) -> dict[str, Any]:
    """The whole file, or in one of rl-zoo3's, the entry that the zoo would use for this environment."""
    content = parsing.read_file(path)
    if not _is_by_environment(content):
        return values.plain(str(path), content)
    if env_id is None:
        raise ValueError(f"{path} has an entry for each environment. Give the ENV_ID too.")
    if loose := [name for name, entry in content.items() if not isinstance(entry, dict)]:
        raise ValueError(f"{path} has an entry for each environment, and {loose[0]} is in none. Indent it.")
    name = env_id if env_id in content else env_id.rpartition(":")[2]
    if name not in content:
        from replaybank.runs.environments import is_atari

        name = "atari" if is_atari(env_id) else "default"
    if name not in content:
        raise ValueError(f"{path} has no entry for {env_id}. Add one, or put the values at the top level.")
    return values.plain(f"{name} in {path}", content[name])


def _as_setting(name: str, value: Any) -> Any:
    """The value that the flag of this name would give. Any other name's is left as it is."""
    if name in CHOICES and isinstance(value, str):
        return value.lower()
    if name in RANGES and isinstance(value, float) and value.is_integer():
        return int(value)
    if name == "buffer_directory" and isinstance(value, str):
        return os.path.expanduser(value)
    return values.meant_as(_KINDS.get(name, ()), value)


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    """The same values under our names and in our forms."""
    found: dict[str, Any] = {}
    for written, value in given.items():
        name = written.replace("-", "_")
        name = _ZOO_NAMES.get(name, name)
        if name in found:
            raise ValueError(f"{written} sets {name}, which is already set. Give it once.")
        if name in _ZOO_PYTHON:
            raise ValueError(f"rl-zoo3's {name} needs Python code, and is not supported. Remove it.")
        value = _as_setting(name, value)
        if name in _MAPPINGS and isinstance(value, str):
            value = values.python_literal(written, value)
        if name == "wrappers" and isinstance(value, str | dict):
            value = [value]
        elif name == "normalize" and isinstance(value, bool):
            value = {} if value else None
        found = values.merged(found, values.nested(name, value))
    for kwargs, names in _BUFFER_SETTINGS.items():
        for name in names & found[kwargs].keys() if isinstance(found.get(kwargs), dict) else ():
            value = _as_setting(name, found[kwargs].pop(name))
            if found.setdefault(name, value) != value:
                raise ValueError(f"{name} and {kwargs}.{name} disagree. Give one of them.")
    return found


def combine(
    flags: dict[str, Any], assignments: Iterable[str], path: Path | None, recorded_env_id: str | None = None
) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the algorithm's arguments that were given. A flag or `--set` beats the file."""
    flags = {name: value for name, value in flags.items() if value is not None}
    typed = _translated(parsing.assignments("--set", assignments))
    for name in typed.keys() & flags.keys():
        if typed[name] != flags[name]:
            raise ValueError(f"{flag(name)} and --set {name} disagree. Give one of them.")
    typed |= flags
    env_id = flags.get("env_id", recorded_env_id)
    given = values.merged({} if path is None else _translated(_section(path, env_id)), typed)
    settings = {name: given.pop(name) for name in SETTING_NAMES & given.keys()}
    if "n_steps" in flags:
        settings["n_steps"] = given.pop("n_steps")
    return Settings(**settings), given


def resolve_n_steps(settings: Settings, algo: str, given: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """`n_steps` is the length of PPO's rollout, and for the other algorithms it is `--n-steps`."""
    if algo == "ppo" or "n_steps" not in given:
        return settings, given
    others = {name: value for name, value in given.items() if name != "n_steps"}
    return settings.with_defaults(n_steps=given["n_steps"]), others
