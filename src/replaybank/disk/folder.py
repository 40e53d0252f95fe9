"""The folder of a bank on disk: what may be in it, and the lock of its one writer."""

import os
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from replaybank import _files, _saved
from replaybank._lock import Lock, lock_files
from replaybank.disk import field_files, state_folder
from replaybank.legacy import bare_fields

_LOCK = "writer.lock"
_DATA = re.compile(
    "|".join(names.pattern for names in (state_folder.PIECE, field_files.NAMES, bare_fields.NAMES))
)


def _refuse_other_files(folder: Path) -> None:
    ours = {
        state_folder.MANIFEST,
        *(path.name for path in (*lock_files(folder / _LOCK), *_files.leftovers(folder))),
    }
    for name in sorted(os.listdir(folder)):
        if not (name in ours or _DATA.fullmatch(name)):
            raise ValueError(
                f"{folder} holds other files, such as {name!r}. Give a bank a new or empty folder."
            )


def refuse_unless_new(folder: Path) -> None:
    if (folder / state_folder.MANIFEST).exists():
        raise ValueError(
            f"{folder} already holds a bank. Go on with it through Bank.open, or an SB3 buffer's through "
            "CompressedReplayBuffer.open. To start again, delete the folder or give another."
        )
    if folder.exists():
        if not folder.is_dir():
            raise ValueError(f"{folder} is a file. Give a bank a new or empty folder.")
        _refuse_other_files(folder)


def refuse_checkpoint(folder: Path, manifest: _saved.State) -> None:
    """A checkpoint's buffer is a folder of the same kind, which no writer has ever had."""
    lacks_writer = not bare_fields.had_writer(manifest) and "session" not in manifest
    if lacks_writer and not (folder / _LOCK).exists():
        raise ValueError(
            "It is the buffer of a checkpoint, which must not change. Open it with Bank.open(..., "
            "readonly=True), and call copy(directory=...) on that for a bank to add to."
        )


def remove_files(folder: Path, names: re.Pattern[str] = _DATA) -> None:
    """Delete the files with these names, and any temporary ones. The caller holds the folder's lock."""
    _files.remove_leftovers(folder)
    for name in filter(names.fullmatch, os.listdir(folder)):
        (folder / name).unlink()


class WriterLock(Lock):
    """The right to write to a bank's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / _LOCK)
        self._folder = folder
        self._made: list[Path] = []  # the folders that `take` created, innermost first

    def take(self) -> None:
        if os.name != "posix":
            raise OSError("A bank on disk needs Linux or macOS: Windows cannot delete a file that is in use.")
        self._made = list(takewhile(lambda path: not path.exists(), (self._folder, *self._folder.parents)))
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            super().take()
        except BlockingIOError as error:
            raise ValueError(
                f"{self._folder} already has a writer. Close that bank first, or open this one with "
                f"readonly=True. {error}".strip()
            ) from None

    def undo(self, remove_bank: bool) -> None:
        """Release the folder, and remove it if `take` created it and it is empty."""
        with suppress(OSError):
            if remove_bank and self.is_held and not self.is_lost():
                (self._folder / state_folder.MANIFEST).unlink(
                    missing_ok=True
                )  # first, so that no half is left
                remove_files(self._folder)
                self.path.unlink()
        self.release()
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()
