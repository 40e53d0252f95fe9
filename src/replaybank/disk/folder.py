"""The folder of a bank on disk: what may be in it, and the lock of its one writer."""

import errno
import os
import re
import warnings
import weakref
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from replaybank import _files
from replaybank.disk import field_files, shelf
from replaybank.legacy import bare_fields

_LOCK = "writer.lock"
_DATA = re.compile("|".join(names.pattern for names in (shelf.PIECE, field_files.NAMES, bare_fields.NAMES)))
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


def _refuse_other_files(folder: Path) -> None:
    ours = {_LOCK, shelf.MANIFEST, *(path.name for path in _files.leftovers(folder))}
    for name in sorted(os.listdir(folder)):
        if not (name in ours or _DATA.fullmatch(name)):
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


def remove_files(folder: Path, names: re.Pattern[str] = _DATA) -> None:
    """Delete the files with these names, and any temporary ones. The caller holds the folder's lock."""
    _files.remove_leftovers(folder)
    for name in filter(names.fullmatch, os.listdir(folder)):
        (folder / name).unlink()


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
        self._folder, self._path, self._lock = folder, os.fspath(folder / _LOCK), _files.Descriptor()
        self._made: list[Path] = []  # the folders that `take` created, innermost first
        self.is_held = False

    def take(self) -> None:
        if os.name != "posix":
            raise OSError("A bank on disk needs Linux or macOS: Windows cannot delete a file that is in use.")
        import fcntl

        _watch_forks()
        _claims.add(self)
        self._made = list(takewhile(lambda path: not path.exists(), (self._folder, *self._folder.parents)))
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(self._lock.open(self._path, os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise ValueError(
                f"{self._folder} already has a writer. Close that bank first, or open this one with "
                "readonly=True."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            warnings.warn(
                f"The file system of {self._folder} has no locks, so a second writer is not refused.",
                stacklevel=2,
            )
        self.is_held = True

    def is_deleted(self) -> bool:
        """A quick check, which misses a folder that was only moved."""
        return not os.fstat(self._lock.number).st_nlink

    def is_lost(self) -> bool:
        """Whether the path now leads to another folder, or to none. An open file's inode is never reused."""
        try:
            return not os.path.samestat(os.fstat(self._lock.number), os.stat(self._path))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def release(self) -> None:
        self.is_held = False
        self._lock.close()

    def undo(self, remove_bank: bool) -> None:
        """Release the folder, and remove it if `take` created it and it is empty."""
        with suppress(OSError):
            if remove_bank and self.is_held and not self.is_lost():
                (self._folder / shelf.MANIFEST).unlink(missing_ok=True)  # first, so that no half is left
                remove_files(self._folder)
                os.unlink(self._path)
        self.release()
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()
