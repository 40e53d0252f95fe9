"""The folder of a bank on disk: what may be in it, and the lock of its one writer."""

import errno
import os
import warnings
import weakref
from functools import cache
from pathlib import Path

from replaybank import _files
from replaybank.bank import field_files
from replaybank.storage import shelf

_LOCK = "writer.lock"
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


def _refuse_other_files(folder: Path) -> None:
    ours = {_LOCK, shelf.MANIFEST, *(path.name for path in _files.leftovers(folder))}
    for name in sorted(os.listdir(folder)):
        if not (name in ours or shelf.PIECE.fullmatch(name) or field_files.NAMES.fullmatch(name)):
            raise ValueError(
                f"{folder} holds other files, such as {name!r}. Give a bank a new or empty folder."
            )


def refuse_unless_new(folder: Path) -> None:
    if (folder / shelf.MANIFEST).exists():
        raise ValueError(
            f"{folder} already holds a bank. Go on with it through Bank.open, or an SB3 buffer's through "
            "CompressedReplayBuffer.open. To start again, delete the folder or give another."
        )
    if folder.exists():
        if not folder.is_dir():
            raise ValueError(f"{folder} is a file. Give a bank a new or empty folder.")
        _refuse_other_files(folder)


def _drop_inherited_claims() -> None:
    for claim in list(_claims):
        claim.release()


@cache
def _watch_forks() -> None:
    # A child's copy of the descriptor would keep the lock held after the writer had died.
    os.register_at_fork(after_in_child=_drop_inherited_claims)


class Claim:
    """The right to write to a folder. The operating system releases it if the process dies."""

    def __init__(self, folder: Path) -> None:
        if os.name != "posix":
            raise OSError("A bank on disk needs Linux or macOS: Windows cannot delete a file that is in use.")
        import fcntl

        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, descriptor)
        self.release.atexit = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise ValueError(
                f"{folder} already has a writer. Close that bank first, or open this one with readonly=True."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            warnings.warn(
                f"The file system of {folder} has no locks, so a second writer is not refused.", stacklevel=2
            )
        _watch_forks()
        _claims.add(self)
        _files.remove_leftovers(folder)

    @property
    def is_held(self) -> bool:
        return self.release.alive
