"""A run's versioned JSON records, and the lock that keeps other processes out of its folder."""

import json
from pathlib import Path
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


class FolderLock:
    """Keeps other processes out of a folder. The system drops it when its process dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # One for the whole process, so that a notebook can go on after a `learn` that raised.
        self._lock = FileLock(folder.resolve() / LOCK, timeout=0, thread_local=False, is_singleton=True)

    def acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise BlockingIOError(
                f"Another process is training in {self._folder}. Stop it first, or use another folder."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
