"""What a run is asked to do, and which requests make no sense. It imports nothing heavy."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from textwrap import shorten
from typing import Any, get_args

ALGORITHMS = ("dqn", "qrdqn", "ppo", "sac", "td3")
BACKENDS = ("ale", "envpool", "sb3")
MOST_WORKERS = 4096
# These decide what the environment is.
ENVIRONMENT = (
    "env_id",
    "backend",
    "env_args",
    "wrappers",
    "pixels",
    "resize",
    "grayscale",
    "frame_stack",
    "action_repeat",
    "channels_first",
)
CHOICES = {"algo": ALGORITHMS, "backend": BACKENDS}
RANGES = {
    "steps": (1, 10**12),
    "buffer_size": (1, 1 << 31),
    "n_envs": (1, 1024),
    "n_steps": (1, 1 << 16),
    "seed": (0, (1 << 31) - 1),
    "checkpoint_every": (1, 10**12),
    "eval_episodes": (0, 10**6),
    "eval_every": (0, 10**12),
    "workers": (0, MOST_WORKERS),
    "resize": (2, 1024),
    "frame_stack": (1, 64),
    "action_repeat": (1, 1000),
}
# These change neither the model nor the buffer.
BOOKKEEPING = (
    "device",
    "storage_device",
    "buffer_directory",
    "checkpoint_every",
    "eval_episodes",
    "eval_every",
)
_FREE_ON_RESUME = ("steps", "workers", *BOOKKEEPING)
_FLAGS = {"env_id": "ENV_ID", "env_args": "--env-arg", "wrappers": "--wrapper"}
_KINDS = {int: "a whole number", bool: "true or false", str: "text", dict: "a mapping", list: "a list"}


def flag(name: str) -> str:
    without_flag = name in ("normalize", "channels_first")
    return name if without_flag else _FLAGS.get(name, "--" + name.replace("_", "-"))


def abridged(text: str, most: int = 120) -> str:
    """For an error message, which must stay readable whatever it quotes."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-(most // 2) :]}"


def shown(value: Any) -> str:
    return abridged(repr(value))


def suggestion(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "there is no `name`"."""
    lowered = {each.lower(): each for each in sorted(known, reverse=True)}
    if nearest := get_close_matches(name[:100].lower(), lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]}?"
    return f"The names are {shorten(', '.join(sorted(lowered.values())), 800)}."


@dataclass(frozen=True)
class Settings:
    """One field for each option of `replaybank train`. None is "not given", or "does not apply".

    These are stored in run folders, so a new field needs a default that means what older runs did.
    """

    env_id: str | None = None
    algo: str | None = None
    steps: int | None = None
    buffer_size: int | None = None
    n_envs: int | None = None
    n_steps: int | None = None
    prioritized: bool | None = None
    backend: str | None = None
    seed: int | None = None
    device: str | None = None
    checkpoint_every: int | None = None
    eval_episodes: int | None = None
    workers: int | None = None
    storage_device: str | None = None
    eval_every: int | None = None
    env_args: dict | None = None
    wrappers: list | None = None  # each "MODULE:NAME", or {"MODULE:NAME": arguments}
    pixels: bool | None = None
    resize: int | None = None
    grayscale: bool | None = None
    frame_stack: int | None = None
    action_repeat: int | None = None
    channels_first: bool | None = None  # whether a stack of frames is merged into one image for the CNN
    normalize: dict | None = None  # the arguments of `VecNormalize`, if it is used
    buffer_directory: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(value := getattr(self, field.name)) not in (kinds := get_args(field.type)):
                raise ValueError(f"{flag(field.name)} must be {_KINDS[kinds[0]]}, not {shown(value)}.")
        given = self.given()
        for name, choices in CHOICES.items():
            if given.get(name, choices[0]) not in choices:
                raise ValueError(
                    f"{flag(name)} must be one of {', '.join(choices)}, not {shown(given[name])}."
                )
        for name, (low, high) in RANGES.items():
            if not low <= given.get(name, low) <= high:
                raise ValueError(f"{flag(name)} must be from {low} to {high:,}, not {given[name]}.")
        self.wrapper_calls()
        self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        names = "buffer_size", "n_steps", "prioritized", "buffer_directory"
        replay = [flag(name) for name in names if name in self.given()]
        replay += ["--workers"] if self.workers else []
        if self.algo == "ppo" and replay:
            raise ValueError(
                f"PPO has no replay buffer, so it cannot take {' or '.join(replay)}. "
                "Leave that out, or use another --algo."
            )
        if self.buffer_directory == "":
            raise ValueError("--buffer-directory is empty. Give a folder's name, or leave it out.")
        if self.algo == "td3" and self.prioritized:
            raise ValueError("--prioritized works with dqn, qrdqn and sac, not td3. Leave it out.")
        if self.eval_every and self.eval_episodes == 0:
            raise ValueError("--eval-every has nothing to score with --eval-episodes 0. Leave one out.")
        least = (self.n_envs or 1) * (self.n_steps or 1)
        if self.buffer_size is not None and self.buffer_size < least:
            raise ValueError(
                f"--buffer-size {self.buffer_size} cannot hold --n-steps steps of each of --n-envs "
                f"environments. Make it at least {least}."
            )

    def wrapper_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each wrapper's name and arguments, innermost first."""
        calls = []
        for entry in self.wrappers or ():
            name, arguments = (
                next(iter(entry.items())) if type(entry) is dict and len(entry) == 1 else (entry, {})
            )
            if not (isinstance(name, str) and isinstance(arguments, dict | None)):
                raise ValueError(
                    f"A wrapper is MODULE:NAME, alone or mapped to its arguments, not {shown(entry)}."
                )
            calls.append((name, arguments or {}))
        return calls

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(**defaults | self.given())

    def resumed_with(self, changes: "Settings") -> "Settings":
        free = {name: value for name, value in changes.given().items() if name in _FREE_ON_RESUME}
        for name, value in changes.given().items():
            stored = getattr(self, name)
            if name not in free and value != stored and not (stored is None and value is False):
                raise unchangeable(flag(name), stored)
        return replace(self, **free)


def unchangeable(name: str, stored: Any) -> ValueError:
    began = f"without {name}" if stored is None or stored is False else f"with {name} {stored}"
    return ValueError(
        f"This run began {began}, and --resume cannot change that. Leave it out, or start a new run."
    )
