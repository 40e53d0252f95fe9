"""A run's versioned JSON records, and the lock that keeps other processes out of its folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from replaybank._files import replacing
from replaybank._lock import Lock

Record = dict[str, Any]
LOCK = ".lock"
_locks: "WeakValueDictionary[Path, FolderLock]" = WeakValueDictionary()


def write_record(path: Path, version: int, record: Record) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"version": version} | record, indent=2) + "\n", encoding="utf-8")


def read_record(
    path: Path, version: int, upgrade: Callable[[Record], Record] | None = None, **kinds: Any
) -> Record:
    """The JSON object in `path`, with fields of these kinds. One older than `version` goes to `upgrade`."""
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
    if upgrade is not None and record["version"] < version:
        record = upgrade(record)
    for name, kind in kinds.items():
        if name not in record or not isinstance(record[name], kind):
            raise ValueError(f"{path} is damaged: {name!r} is missing or of the wrong type.")
    return record


class FolderLock:
    """Shares a folder's `Lock` within this process. It is held until each `acquire` has its `release`."""

    _lock: Lock
    _depth: int

    def __new__(cls, folder: Path) -> "FolderLock":
        # One for the whole process, so that a notebook can go on after a `learn` that raised.
        folder = folder.resolve()
        if (lock := _locks.get(folder)) is None:
            lock = super().__new__(cls)
            lock._lock = Lock(folder / LOCK)
            _locks[folder] = lock
        return lock

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderLock, (self._lock.path.parent,)

    def acquire(self) -> None:
        folder = self._lock.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_held:
            self._depth = 0
            try:
                self._lock.take()
            except BlockingIOError as error:
                advice = f"Stop it first, or use another folder. {error}".rstrip()
                raise BlockingIOError(f"Another process is training in {folder}. {advice}") from None
        self._depth += 1

    def release(self) -> None:
        if self._lock.is_held:
            self._depth -= 1
            if not self._depth:
                self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
