"""The figures of `replaybank compare`. It reads only JSON and CSV, so the runs may be training meanwhile."""

from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from replaybank.runs import logs
from replaybank.runs.checkpoints import store
from replaybank.runs.config import values
from replaybank.runs.config.settings import BOOKKEEPING
from replaybank.runs.folder import RunFolder

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class RunSummary:
    path: Path
    configuration: dict[str, Any]  # settings and hyperparameters, by dotted name
    figures: dict[str, Any]
    training: Curve
    evaluations: Curve
    cut_evaluations: Curve  # those in which an episode was cut


def _mean(scores: list[Any]) -> float | None:
    valid = scores and all(isinstance(score, int | float) and isfinite(score) for score in scores)
    return fmean(scores) if valid else None


def _last(curve: Curve) -> int | None:
    return int(curve[-1][1]) if curve else None


def _configuration(settings: dict[str, Any], hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """A schedule is one value, as it is typed."""
    schedules = {
        name: f"lin_{value['linear']}"
        for name, value in hyperparameters.items()
        if isinstance(value, dict) and list(value) == ["linear"]
    }
    return values.flattened(settings | hyperparameters | schedules)


def summarize(path: Path) -> RunSummary:
    folder = RunFolder(path)
    settings, hyperparameters = folder.read_record()
    manifest = store.read_newest(folder.checkpoints, store.read_manifest)
    result = folder.read_result()
    best = folder.read_best()
    steps = manifest["counters"].get("num_timesteps", 0) if manifest else result["steps"] if result else 0
    if result and result["steps"] == steps and result["scores"]:
        source = "evaluation"
        scores = result["scores"]
        cut = None if result["cut"] is None else sum(map(bool, result["cut"]))
    else:
        source = "training"
        scores = [each.get("r") for each in (manifest or {}).get("recent_episodes", ())]
        cut = 0
    training, speed, memory = logs.read_curves(folder.progress, logs.SCORE, logs.SPEED, logs.NBYTES)
    figures = {
        "steps": steps,
        "finished": steps >= (settings.steps or 0),
        "score": _mean(scores),
        "score_from": source if scores else None,
        "episodes": len(scores),
        "cut_episodes": cut,
        "best_score": best and _mean([best.score]),
        "best_cut_episodes": best and best.cut_episodes,
        "steps_per_second": _last(speed),
        "buffer_nbytes": _last(memory),
    }
    evaluations, cut_counts = logs.read_curves(folder.evaluations, logs.EVAL_SCORE, logs.EVAL_CUT)
    cut_at = {step for step, count in cut_counts if count}
    cut_evaluations = [point for point in evaluations if point[0] in cut_at]
    configuration = _configuration(settings.given(), hyperparameters)
    return RunSummary(path, configuration, figures, training, evaluations, cut_evaluations)


def differing(runs: list[RunSummary]) -> list[str]:
    """The names whose values are not the same in all these runs."""
    names = dict.fromkeys(name for run in runs for name in run.configuration)
    first = runs[0].configuration
    return [name for name in names if any(run.configuration.get(name) != first.get(name) for run in runs)]


def groups(runs: list[RunSummary]) -> list[tuple[dict[str, Any], list[RunSummary]]]:
    """The runs that differ only in their seed, each group with the few values that set it apart."""
    distinguishing: list[str] = []

    def split(names: list[str]) -> list[list[RunSummary]]:
        found: list[list[RunSummary]] = []
        for run in runs:
            same = (each for each in found if not set(differing([each[0], run])) & set(names))
            if (group := next(same, None)) is None:
                found.append([run])
            else:
                group.append(run)
        return found

    names = [name for name in differing(runs) if name not in ("seed", *BOOKKEEPING)]
    for name in names:
        if len(names) <= 3 or len(split([*distinguishing, name])) > len(split(distinguishing)):
            distinguishing.append(name)
    return [
        ({name: each[0].configuration.get(name) for name in distinguishing}, each)
        for each in split(distinguishing)
    ]
