"""The folder of a model's replay buffer on disk.

It is a working copy, which runs ahead of the newest checkpoint. A checkpoint has its own link to each piece
that it needs, so the folder can always be taken back to it, or made again from it.
"""

from pathlib import Path
from typing import Any

from replaybank.bank.owners.rows import Rows
from replaybank.buffers.internals import restorers, rows_of, save_folder
from replaybank.buffers.replay import CompressedReplayBuffer
from replaybank.disk.state_folder import MANIFEST
from replaybank.runs import files
from replaybank.runs.checkpoints import store

_NOTE_VERSION = 1


def of(buffer: Any) -> Path | None:
    return buffer.bank.directory if isinstance(buffer, CompressedReplayBuffer) else None


def mapped(snapshot: Path) -> Any:
    """A read-only buffer over a folder of pieces."""
    return Rows.mapped(snapshot, restorers("cpu"))


def taken_back(built: Any, snapshot: Path) -> Any:
    """The buffer of a folder of pieces, in `built`'s directory. Another run's bank there is refused."""
    built.bank.close()  # It has the folder's lock if it has ever been added to.
    return Rows.open(built.bank.directory, snapshot, restorers(built.device))


def filled(built: Any, contents: Any, checkpoints: Path) -> Any:
    """A copy of the buffer `contents`, in `built`'s directory."""
    with store.scratch(checkpoints) as scratch:
        save_folder(contents, scratch / store.SNAPSHOT, [])
        return taken_back(built, scratch / store.SNAPSHOT)


def resumed(built: Any, saved: Any, snapshot: Path) -> Any:
    """The buffer `saved`, which was read from a checkpoint's `snapshot`, in `built`'s directory."""
    has_changed = rows_of(saved).frames.compress_for_disk()
    if snapshot.is_dir() and not has_changed:
        return taken_back(built, snapshot)
    return filled(built, saved, snapshot.parent.parent)


def begin(built: Any, checkpoints: Path) -> Any:
    """The buffer for a run with no checkpoint.

    A try that was killed before its first one has left steps in the directory. Its note of the bank's
    identity shows that they are this run's to discard.
    """
    writer = rows_of(built).writer
    assert writer is not None
    note = checkpoints / store.BUFFER_NOTE
    if note.exists() and not built.size() and (writer.folder / MANIFEST).exists():
        writer.identity = files.read_record(note, _NOTE_VERSION, identity=str)["identity"]
        return filled(built, built, checkpoints)
    files.write_record(note, _NOTE_VERSION, {"identity": writer.identity})
    writer.flush()  # so that a folder that cannot be used is refused now
    return built
