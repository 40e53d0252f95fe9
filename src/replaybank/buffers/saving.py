"""One versioned state for each buffer, which both its snapshot and its pickle hold."""

import os
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.utils import get_device

from replaybank import _saved
from replaybank.buffers.placement import Placed
from replaybank.storage import snapshot

VERSION = 2


def check_version(state: Any) -> None:
    version = _saved.integer(state, "version", 1, 1 << 31)
    if version > VERSION:
        raise ValueError(
            f"This buffer was saved in format version {version} by a newer replaybank, and this one "
            f"reads up to version {VERSION}. Upgrade replaybank to open it."
        )


class Saveable:
    """A buffer that can be saved. Subclasses give `_state`, and a `_restore` in place of `__init__`."""

    KIND: ClassVar[str]
    # Attributes that `_restore` builds, noted by `_note_attributes`. A pickle keeps all others as they are,
    # so that what a user's subclass adds survives.
    _own_attributes: frozenset[str]

    def _state(self) -> _saved.State:
        raise NotImplementedError

    def _restore(self, state: _saved.State, device: th.device) -> None:
        raise NotImplementedError

    def _note_attributes(self, foreign: set[str]) -> None:
        self._own_attributes = frozenset(vars(self).keys() - foreign | {"_own_attributes"})

    def _versioned(self) -> _saved.State:
        return {"version": VERSION, "kind": self.KIND} | self._state()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, which `replaybank.load` opens. The write is atomic."""
        snapshot.write(path, self._snapshot_state())

    def _snapshot_state(self) -> _saved.State:
        return self._versioned()

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        state = self._versioned() | {"device": str(getattr(self, "device", "cpu")), "attributes": others}
        if isinstance(self, Placed) and self.storage_device is not None:
            state["storage_device"] = str(self.storage_device)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        device = get_device(state["device"])  # falls back to the CPU where there is no CUDA
        self._restore(
            state, th.device("cpu") if device.type == "mps" and not th.mps.is_available() else device
        )
        vars(self).update(state["attributes"])
        if isinstance(self, Placed):
            self._place_again(state.get("storage_device"))
