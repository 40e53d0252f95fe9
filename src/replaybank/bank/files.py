"""Opening what was saved, with errors that name the file."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from replaybank import _saved
from replaybank.bank.disk import Reader
from replaybank.bank.ring import Ring
from replaybank.bank.versions import VERSION, check_version, saved_ring
from replaybank.storage import snapshot

KIND = "bank"
_KINDS_WITH_A_RING = KIND, "replay", "dict_replay", "her"


@contextmanager
def loading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemoryError) as error:
        cause = error if isinstance(error, ValueError) else f"It needs more memory than there is ({error})."
        raise ValueError(f"Cannot load {os.fspath(path)}. {cause}") from error


def read(path: str | os.PathLike[str]) -> _saved.State:
    """The state in a snapshot or a folder, of a version that this release reads."""
    if os.path.isdir(path):
        state, ring = Reader(path).load()
        return state | {"bank": copy.deepcopy(ring.state())}  # which reads every piece into memory
    state = snapshot.read(path)
    check_version(state)
    _saved.field(state, "kind", str)
    return state


def bank_state(ring: Ring) -> _saved.State:
    return {"version": VERSION, "kind": KIND, "bank": ring.state()}


def refuse_other_kinds(state: _saved.State) -> None:
    if state["kind"] not in _KINDS_WITH_A_RING:
        raise ValueError(f"It holds a {state['kind']!r}, which has no transitions. replaybank.load opens it.")


def own_ring(state: _saved.State) -> Ring:
    """The ring of any saved replay buffer, able to take every value of its spaces."""
    refuse_other_kinds(state)
    ring = saved_ring(state)
    for column, leaf in zip(ring.columns[ring.action_columns], ring.action.leaves, strict=True):
        # SB3's buffers round float64 actions to float32.
        column.keep_as(np.promote_types(column.array.dtype, leaf.narrowest), ring.count)
    return ring
