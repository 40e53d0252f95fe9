"""Checkpoints on disk. Each is a folder that appears, and later vanishes, in one rename."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from replaybank._files import sync_file, sync_folder
from replaybank.legacy.runs import upgraded_manifest
from replaybank.runs import files

VERSION = 2
MANIFEST = "checkpoint.json"
MODEL = "model.zip"
SNAPSHOT = "buffer.safetensors"  # a folder of pieces, under the name by which scripts load it
PICKLE = "buffer.pkl"
FLAX = "weights.msgpack"
BUFFER_NOTE = "buffer.json"  # beside the checkpoints of a buffer on disk
_WHOLE = re.compile(r"step-(\d{12,})")
_PARTIAL = re.compile(r"\.step-\d{12,}\.partial")

Result = TypeVar("Result")


def _name(steps: int) -> str:
    return f"step-{steps:012d}"


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("*") if pattern.fullmatch(path.name) and path.is_dir()]


def newest(folder: Path) -> Path | None:
    return max(_named(folder, _WHOLE), key=steps_of, default=None)


def read_newest(folder: Path, read: Callable[[Path], Result]) -> Result | None:
    """Call `read` on the newest checkpoint, if there is one. It takes no lock, so a run may be training."""
    while (checkpoint := newest(folder)) is not None:
        try:
            return read(checkpoint)
        except (OSError, ValueError):
            if checkpoint.exists():  # Otherwise the run has just replaced it with a newer one.
                raise
    return None


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    return files.read_record(
        checkpoint / MANIFEST,
        VERSION,
        upgraded_manifest,
        algorithm=str,
        n_envs=int,
        counters=dict,
        recent_episodes=list,
        recent_successes=list,
        normalization=dict | None,
        buffer=str | None,
        buffer_on_disk=bool,
    )


def expect_same(checkpoint: Path, what: str, saved: Any, built: Any) -> None:
    if saved != built:
        raise ValueError(
            f"The checkpoint {checkpoint} does not fit this model: {what} was {saved}, and is now {built}. "
            "Build the model as it was built then, or use another folder."
        )


def tidy(folder: Path) -> None:
    """Remove every checkpoint but the newest, and what a kill left unfinished. The caller holds the lock."""
    for partial in _named(folder, _PARTIAL):
        shutil.rmtree(partial)
    for old in sorted(_named(folder, _WHOLE), key=steps_of)[:-1]:
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))


@contextmanager
def scratch(folder: Path, steps: int = 0) -> Iterator[Path]:
    """Give an empty folder, which goes when the block ends, or after a kill at the next `tidy`."""
    tidy(folder)
    partial = folder / f".{_name(steps)}.partial"
    partial.mkdir()
    try:
        yield partial
    finally:
        tidy(folder)


@contextmanager
def writing(folder: Path, steps: int) -> Iterator[Path]:
    """Give an empty folder to fill. The last checkpoint stays until this one is whole and on the disk."""
    with scratch(folder, steps) as partial:
        yield partial
        for path in filter(Path.is_file, partial.iterdir()):  # Pieces are synced as they are written.
            sync_file(path)
        sync_folder(partial)
        partial.rename(folder / _name(steps))
        sync_folder(folder)
