"""Which of the modules, classes and functions that a run names may be used without `--trust`.

A run folder may come from anyone. It may pick a class of the right kind from the libraries that every run
uses, and whatever this user has given to `replaybank train` before. Anything else could run any code.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from replaybank.runs.config import arguments, names
from replaybank.runs.config.settings import Settings, abridged

_LIBRARIES = (
    "ale_py",
    "gymnasium",
    "replaybank",
    "sb3_contrib",
    "stable_baselines3",
    "torch.nn",
    "torch.optim",
)
_WRITE_FILES = (Monitor, gym.wrappers.RecordVideo)  # wherever their arguments say


@dataclass(frozen=True)
class Named:
    """A `MODULE:NAME` in a run's settings."""

    text: str
    base: type | None  # what it has to be a subclass of; None for an environment's id
    given: Any = None  # a wrapper's arguments

    @property
    def module(self) -> str:
        return self.text.rpartition(":")[0] if self.base is None else names.split(self.text)[0]

    @property
    def in_library(self) -> bool:
        return "._" not in self.module and any(
            f"{self.module}.".startswith(f"{each}.") for each in _LIBRARIES
        )

    def is_harmless(self) -> bool:
        """Whether it can be used with no import but a library's, and is a class of the right kind."""
        if not (self.in_library or self.module in sys.modules):
            return False
        if self.base is None:
            return True
        found = names.find("The class", self.text)
        return (
            isinstance(found, type) and issubclass(found, self.base) and not issubclass(found, _WRITE_FILES)
        )

    def places(self) -> list[str]:
        """Where its outermost package would be imported from now, if anywhere. Nothing is imported."""
        with suppress(ImportError, ValueError):
            if spec := find_spec(self.module.partition(".")[0]):
                places = spec.submodule_search_locations or [str(spec.origin)]
                return sorted({os.path.realpath(place) for place in places})
        return []

    def _note(self) -> Path:
        """It depends on the place, so that another folder's module of the same name is not taken for it."""
        key = json.dumps([self.text, self.given, self.places()], sort_keys=True)
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return Path(state, "replaybank", "trusted", hashlib.sha256(key.encode()).hexdigest())

    def is_remembered(self) -> bool:
        return os.path.exists(self._note())

    def remember(self) -> None:
        with suppress(OSError):  # With a home that is read-only, later commands ask for --trust.
            note = self._note()
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(f"{self.text}\n", encoding="utf-8")


def named_in(settings: Settings, hyperparameters: dict[str, Any]) -> list[Named]:
    """All that these import. A bare name is looked up in a library, and its kind is checked there."""
    found = [Named(settings.env_id or "", None)]
    found += [Named(text, gym.Wrapper, given) for text, given in settings.wrapper_calls()]
    found += [Named(text, base) for text, base in arguments.class_names(hyperparameters)]
    return [each for each in found if each.module]


def remember(typed: Iterable[Named]) -> None:
    """Note what the user has asked to train with, so that the run's later commands need no `--trust`."""
    for each in typed:
        if not (each.in_library and each.is_harmless()):
            each.remember()


def refuse_unknown(named: Iterable[Named], consent: str) -> None:
    """Refuse whatever is neither harmless nor remembered. `consent` says how to use it all the same."""
    if unknown := [each.text for each in named if not (each.is_harmless() or each.is_remembered())]:
        raise ValueError(
            f"The run names code that you have not trained with from here: {abridged(', '.join(unknown))}. "
            f"If you trust that code and the run, {consent}."
        )
