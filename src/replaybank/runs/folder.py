"""A run's folder, as docs/internals.md specifies it."""

import json
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from replaybank._files import leftovers
from replaybank._lock import lock_files
from replaybank._scores import CutScore, cut_flags
from replaybank.legacy.runs import upgraded_result
from replaybank.runs import files
from replaybank.runs.checkpoints import store
from replaybank.runs.checkpoints.store import Result
from replaybank.runs.config.settings import Settings, suggestion

VERSION = 3
_RESULT_VERSION = 2
RECORD = "run.json"
RESULT = "result.json"
# Attributes of the model in best_model.zip.
BEST_SCORE = "eval_score"
BEST_CUT = "eval_cut_episodes"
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


def refuse_links(*paths: Path) -> None:
    """A write follows a link, so someone else's folder could have any of the user's files overwritten."""
    for path in paths:
        if path.is_symlink():
            raise ValueError(
                f"{path} is a link, so writing it would change {path.readlink()}. Remove the link, or "
                "replace it with a copy."
            )


@dataclass(frozen=True)
class Best:
    """The evaluation that chose the best model."""

    score: float
    steps: int
    cut_episodes: int | None  # None if the file does not record them


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or whose model `path` is."""
        path = path.absolute()
        in_checkpoint = len(path.parents) > 2 and path.parents[1].name == "checkpoints"
        folder = cls(path if path.is_dir() else path.parents[2 if in_checkpoint else 0])
        own = path in (folder.path, folder.model, folder.best_model) or in_checkpoint
        return folder if own and folder.holds_run() else None

    @classmethod
    def numbered(cls, parent: Path, settings: Settings) -> "RunFolder":
        """A new folder in `parent`, named after the run."""
        name = re.sub(r"[^\w.-]+", "_", f"{settings.env_id}-{settings.algo}")
        parent.mkdir(parents=True, exist_ok=True)
        numbers = count(1)
        while True:
            path = parent / f"{name}-{next(numbers)}"
            try:
                path.mkdir()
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
    def best_model(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.csv"

    @property
    def progress(self) -> Path:
        return self.path / "progress.csv"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def rewritten_files(self) -> list[Path]:
        """Those that a resume writes in place."""
        records = self.path / RECORD, self.path / RESULT, self.checkpoints / store.BUFFER_NOTE
        locks = self.path / files.LOCK, self.checkpoints / files.LOCK
        return [self.model, self.best_model, self.progress, self.evaluations, *records, *locks]

    def has_pickled_buffer(self) -> bool:
        manifest = store.read_newest(self.checkpoints, store.read_manifest)
        return manifest is not None and manifest["buffer"] == store.PICKLE

    def saved_steps(self) -> int:
        newest = store.newest(self.checkpoints)
        return 0 if newest is None else store.steps_of(newest)

    def read_newest(self, read: Callable[[Path], Result]) -> Result | None:
        """Call `read` on the newest model file, if there is one. The checkpoints may have been deleted."""
        found = store.read_newest(self.checkpoints, lambda each: read(each / store.MODEL))
        return read(self.model) if found is None and self.model.exists() else found

    def read_best(self) -> Best | None:
        """From the JSON in the best model's file."""
        if not self.best_model.exists():
            return None
        try:
            with zipfile.ZipFile(self.best_model) as archive:
                data = json.loads(archive.read("data"))
            cut = int(data[BEST_CUT]) if BEST_CUT in data else None
            return Best(float(data[BEST_SCORE]), int(data["num_timesteps"]), cut)
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.best_model} is damaged, or is not this run's. Move it away.") from error

    def holds_run(self) -> bool:
        return (self.path / RECORD).is_file()

    def check_unused(self) -> None:
        if self.holds_run():
            raise FileExistsError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another --out."
            )
        if self.path.exists() and (
            not self.path.is_dir()
            or set(self.path.iterdir()) - {*lock_files(self.path / files.LOCK), *leftovers(self.path)}
        ):
            raise FileExistsError(f"{self.path} exists and is not an empty folder. Choose another --out.")

    def write_record(self, settings: Settings, hyperparameters: dict[str, Any]) -> None:
        packages = {name: version(name) for name in _PACKAGES}
        record: dict[str, Any] = {
            "settings": settings.given(),
            "hyperparameters": hyperparameters,
            "packages": packages,
        }
        if settings.buffer_directory is not None:
            record["folder"] = str(self.path.resolve())  # A copy of the run can then tell that it is one.
        files.write_record(self.path / RECORD, VERSION, record)

    def read_record(self) -> tuple[Settings, dict[str, Any]]:
        path = self.path / RECORD
        if not self.holds_run():
            raise FileNotFoundError(f"{self.path} is not a run folder: there is no {path}.")
        record = files.read_record(path, VERSION, settings=dict, hyperparameters=dict)
        known = vars(Settings()).keys()
        if unknown := sorted(record["settings"].keys() - known):
            raise ValueError(
                f"{path} has an unknown setting, {unknown[0]}. {suggestion(unknown[0], known)} "
                "Upgrade replaybank if a newer one wrote it."
            )
        try:
            settings = Settings(**record["settings"])
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        required = _REQUIRED | (set() if settings.algo == "ppo" else {"buffer_size", "n_steps"})
        missing = required - settings.given().keys() | {"policy", "gamma"} - record["hyperparameters"].keys()
        if missing:
            raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
        return settings, record["hyperparameters"]

    def own_buffer_directory(self, recorded: str) -> str:
        """Where the run's buffer goes: a copy must not write in the original's, nor anyone's run elsewhere.

        The directory is only a working copy of the checkpoint, so any other will do.
        """
        here = self.path.resolve()
        directory = Path(recorded).resolve()
        written_in = files.read_record(self.path / RECORD, VERSION).get("folder")
        if directory.is_relative_to(here) or written_in == str(here):
            return str(directory)
        was_inside = isinstance(written_in, str) and directory.is_relative_to(written_in)
        own = here / (directory.relative_to(str(written_in)) if was_inside else directory.name)
        if not own.resolve().is_relative_to(here):
            raise ValueError(
                f"{self.path} was copied or moved, and {own} leads out of it, to a buffer that may be "
                "another run's. Give --buffer-directory."
            )
        return str(own)

    def write_result(self, steps: int, scores: list[float]) -> None:
        result = {"steps": steps, "scores": scores, "cut": cut_flags(scores)}
        files.write_record(self.path / RESULT, _RESULT_VERSION, result)

    def read_result(self) -> dict[str, Any] | None:
        """The last evaluation's `steps`, `scores` and `cut`, which is None if it was not recorded.

        A score that was cut is a `CutScore` again.
        """
        path = self.path / RESULT
        if not path.exists():
            return None
        result = files.read_record(
            path, _RESULT_VERSION, upgraded_result, steps=int, scores=list, cut=list | None
        )
        if result["cut"] is None:
            return result
        try:
            marked = zip(result["scores"], result["cut"], strict=True)
            return result | {"scores": [CutScore(score) if cut else score for score, cut in marked]}
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: 'cut' does not match 'scores'.") from error
