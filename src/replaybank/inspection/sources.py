"""What a path holds: a snapshot, a bank on disk, a folder of checkpoints, one checkpoint, or a run."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaybank.bank.bank import Bank
from replaybank.disk import state_folder
from replaybank.loading import load
from replaybank.runs.checkpoints import store
from replaybank.runs.folder import RunFolder


@dataclass(frozen=True)
class Source:
    path: Path
    buffer: Any = None
    snapshot_bytes: int | None = None
    run: dict[str, Any] | None = None
    why_no_buffer: str = ""
    is_dataset: bool = False


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # The writer has just deleted it.
            total += path.stat().st_size
    return total


def _from_checkpoint(path: Path, checkpoint: Path, run: dict[str, Any] | None) -> Source:
    manifest = store.read_manifest(checkpoint)
    run = {"algorithm": manifest["algorithm"], "steps": manifest["counters"].get("num_timesteps", 0)} | (
        run or {}
    )
    if manifest["buffer"] is None:
        return Source(path, run=run, why_no_buffer=f"{manifest['algorithm']} keeps no replay buffer")
    if manifest["buffer"] != store.SNAPSHOT:
        return Source(path, run=run, why_no_buffer="the buffer is a pickle, which inspect does not open")
    from replaybank.runs.checkpoints import saved_buffer  # which needs SB3

    snapshot = checkpoint / store.SNAPSHOT
    nbytes = _folder_bytes(snapshot) if snapshot.is_dir() else snapshot.stat().st_size
    return Source(path, saved_buffer.for_reading(checkpoint, manifest), nbytes, run)


def _describe_run(folder: RunFolder) -> dict[str, Any]:
    settings, _ = folder.read_record()
    result = folder.read_result()
    if result is None or result["steps"] != folder.saved_steps():
        result = {"scores": None, "cut": None}
    return {"settings": settings.given(), "scores": result["scores"], "cut": result["cut"]}


def open_source(path: Path) -> Source:
    """It takes no lock and runs no code from any file, so a run may be training meanwhile."""
    if not path.is_dir():
        return Source(path, load(path, "cpu"), path.stat().st_size)
    if (path / state_folder.MANIFEST).exists():
        return Source(path, Bank.open(path, readonly=True), _folder_bytes(path))
    if (path / store.MANIFEST).exists():
        return _from_checkpoint(path, path, None)
    folder = RunFolder(path)
    run, checkpoints = (_describe_run(folder), folder.checkpoints) if folder.holds_run() else (None, path)
    while (newest := store.newest(checkpoints)) is not None:
        try:
            return _from_checkpoint(path, newest, run)
        except (OSError, ValueError):
            if newest.exists():  # Otherwise the run has just replaced it with a newer one.
                raise
    if run is None:
        raise ValueError(
            f"{path} holds neither a run, a checkpoint nor a bank. Give one of those, or a snapshot file."
        )
    run |= {"algorithm": run["settings"]["algo"].upper(), "steps": 0}
    return Source(path, run=run, why_no_buffer="the run has no checkpoint yet")
