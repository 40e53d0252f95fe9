"""A run's versioned JSON records, and the lock that keeps other processes out of its folder."""

import json
import sys
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock, Timeout

from replaybank._files import replacing

LOCK = ".lock"


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"version": version} | record, indent=2) + "\n", encoding="utf-8")


def read_record(path: Path, version: int, **kinds: Any) -> dict[str, Any]:
    """The JSON object in `path`, which is of `version` or older and has fields of these kinds."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    if not isinstance(record, dict) or type(record.get("version")) is not int:
        raise ValueError(f"{path} is damaged, or was not written by replaybank: it has no version.")
    if record["version"] > version:
        raise ValueError(
            f"{path} has format version {record['version']}, and this replaybank reads up to version "
            f"{version}. Upgrade replaybank to open it."
        )
    for name, kind in kinds.items():
        if name not in record or not isinstance(record[name], kind):
            raise ValueError(f"{path} is damaged: {name!r} is missing or of the wrong type.")
    return record


@cache
def _warn_of_no_locks(device: int) -> None:
    """Once for each file system."""
    warnings.warn(
        "This file system has no file locks, so nothing stops two processes from training in one folder "
        "and overwriting each other's checkpoints. Take care to start only one.",
        stacklevel=2,
    )


def _has_locks(folder: Path) -> bool:
    """Without flock, filelock either raises, or falls back to a lock that the next process deletes."""
    if sys.platform != "win32":
        import fcntl

        with TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


class FolderLock:
    """Keeps other processes out of a folder. The system releases it when its process dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # One for the whole process, so that a notebook can go on after a `learn` that raised.
        self._lock = FileLock(folder.resolve() / LOCK, timeout=0, thread_local=False, is_singleton=True)

    def acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_locked and not _has_locks(self._folder):
            return _warn_of_no_locks(self._folder.stat().st_dev)
        try:
            self._lock.acquire()
        except Timeout:
            raise BlockingIOError(
                f"Another process is training in {self._folder}. Stop it first, or use another folder."
            ) from None

    def release(self) -> None:
        self._lock.release()  # which does nothing if the lock is not held

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
