"""Opening what was saved, with errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from replaybank import _saved
from replaybank.bank.ring import Ring
from replaybank.disk import snapshot
from replaybank.disk.reader import Reader
from replaybank.legacy import rows, states
from replaybank.storage.columns import Damaged, Overwritten
from replaybank.storage.piece import detached

KIND = "bank"
_KINDS_WITH_A_RING = KIND, "replay", "dict_replay", "her"
WHOLE_READS = 3  # the tries at reading all of a bank whose writer keeps overtaking them


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemoryError) as error:
        cause = error if isinstance(error, ValueError) else f"It needs more memory than there is ({error})."
        raise ValueError(f"Cannot load {os.fspath(path)}. {cause}") from error


def _read_folder(path: str | os.PathLike[str], tries: int = WHOLE_READS) -> _saved.State:
    reader = Reader(path)
    state, ring = reader.load(Ring.from_state)
    try:
        return state | {"bank": detached(ring.state(), pieces=True)}
    except (Overwritten, Damaged):
        if tries == 1 or not reader.is_behind():
            raise
    return _read_folder(path, tries - 1)


def read(path: str | os.PathLike[str]) -> _saved.State:
    """The state in a snapshot or a folder, of a version that this release reads."""
    if os.path.isdir(os.path.expanduser(path)):
        return _read_folder(path)
    state = snapshot.read(path)
    _saved.check_version(state)
    _saved.field(state, "kind", str)
    return state


def bank_state(ring: Ring) -> _saved.State:
    return {"version": _saved.VERSION, "kind": KIND, "bank": ring.state()}


def refuse_other_kinds(state: _saved.State) -> None:
    if state["kind"] not in _KINDS_WITH_A_RING:
        raise ValueError(f"It holds a {state['kind']!r}, which has no transitions. replaybank.load opens it.")


def saved_ring(state: _saved.State) -> Ring:
    """The ring of a saved bank or replay buffer, of any version."""
    ring = Ring.from_state(states.buffer(state)["bank"])
    rows.mark_resets(state, ring.stores, ring)
    return ring
