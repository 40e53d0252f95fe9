"""A run's folder, as docs/checkpoints.md specifies it."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from replaybank._files import leftovers
from replaybank.runs import checkpoint_sets, files
from replaybank.runs.settings import Settings

VERSION = 1
RECORD, RESULT = "run.json", "result.json"
_PACKAGES = ("replaybank", "stable-baselines3", "torch", "gymnasium", "ale-py")
_REQUIRED = {
    "env_id",
    "algo",
    "steps",
    "n_envs",
    "backend",
    "seed",
    "device",
    "checkpoint_every",
    "eval_episodes",
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def numbered(cls, parent: Path, settings: Settings) -> "RunFolder":
        """A new folder in `parent`, named after the run."""
        name = re.sub(r"[^\w.-]+", "_", f"{settings.env_id}-{settings.algo}")
        parent.mkdir(parents=True, exist_ok=True)
        numbers = count(1)
        while True:
            try:
                (path := parent / f"{name}-{next(numbers)}").mkdir()
            except FileExistsError:
                continue
            return cls(path)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model.zip"

    @property
    def progress(self) -> Path:
        return self.path / "progress.csv"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def saved_steps(self) -> int:
        newest = checkpoint_sets.newest(self.checkpoints)
        return 0 if newest is None else checkpoint_sets.steps_of(newest)

    def holds_run(self) -> bool:
        return (self.path / RECORD).is_file()

    def check_unused(self) -> None:
        if self.holds_run():
            raise FileExistsError(
                f"{self.path} already holds a run. Go on with it by --resume, or choose another --out."
            )
        if self.path.exists() and (
            not self.path.is_dir()
            or set(self.path.iterdir()) - {self.path / files.LOCK, *leftovers(self.path)}
        ):
            raise FileExistsError(f"{self.path} exists and is not an empty folder. Choose another --out.")

    def write_record(self, settings: Settings, hyperparameters: dict[str, Any]) -> None:
        packages = {name: version(name) for name in _PACKAGES}
        record = {"settings": settings.given(), "hyperparameters": hyperparameters, "packages": packages}
        files.write_record(self.path / RECORD, VERSION, record)

    def read_record(self) -> tuple[Settings, dict[str, Any]]:
        path = self.path / RECORD
        if not self.holds_run():
            raise FileNotFoundError(f"{self.path} is not a run folder: there is no {path}.")
        record = files.read_record(path, VERSION, settings=dict, hyperparameters=dict)
        if unknown := record["settings"].keys() - vars(Settings()).keys():
            raise ValueError(
                f"{path} has settings that this replaybank lacks, {sorted(unknown)}. Upgrade it."
            )
        try:
            settings = Settings(**record["settings"])
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        if (
            missing := _REQUIRED - settings.given().keys()
            | {"policy", "gamma"} - record["hyperparameters"].keys()
        ):
            raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
        return settings, record["hyperparameters"]

    def write_result(self, steps: int, scores: list[float]) -> None:
        files.write_record(self.path / RESULT, VERSION, {"steps": steps, "scores": scores})

    def read_result(self) -> dict[str, Any] | None:
        path = self.path / RESULT
        return files.read_record(path, VERSION, steps=int, scores=list) if path.exists() else None
