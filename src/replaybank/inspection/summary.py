"""The figures of `replaybank inspect`, as the JSON object that docs/command-line.md specifies."""

from dataclasses import asdict
from math import isfinite
from typing import Any

import numpy as np

from replaybank.inspection.sources import Source
from replaybank.inspection.timeline import Timeline
from replaybank.runs.memory import MemoryUse

_OPTIONS = ("n_steps", "gamma", "prioritized")
_NO_BUFFER: dict[str, Any] = {
    "kind": None,
    "transitions": 0,
    "capacity": None,
    "n_envs": None,
    "episodes": 0,
    "unfinished_episodes": 0,
    "returns": None,
    "lengths": None,
    "observation_space": None,
    "action_space": None,
    "options": {},
    "action_counts": None,
    "nbytes": 0,
    "nbytes_in_use": 0,
    "memory": {},
    "sb3_nbytes": None,
    "sb3_nbytes_in_use": None,
}


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _for_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_for_json(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def _spread(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    return {"mean": float(values.mean()), "min": values.min().item(), "max": values.max().item()}


def action_counts(actions: np.ndarray) -> dict[int, int] | None:
    """How often each action was taken, if an action is one whole number."""
    if actions.dtype.kind == "f" or actions.size != actions.shape[0] * actions.shape[1]:
        return None
    values, counts = np.unique(actions, return_counts=True)
    return dict(zip(map(int, values), counts.tolist(), strict=True))


def _spaces(buffer: Any, timeline: Timeline) -> dict[str, str | None]:
    if not timeline.is_record:
        return {
            name: " ".join(str(getattr(buffer, name)).split())
            for name in ("observation_space", "action_space")
        }
    frames = buffer.frames
    return {"observation_space": None if frames is None else f"frames {frames.shape[1:]} of {frames.dtype}"}


def summarize(source: Source, timeline: Timeline | None) -> dict[str, Any]:
    """Every key is there for every source, and is null where it does not apply."""
    summary = {"path": str(source.path)} | _NO_BUFFER
    if timeline is not None:
        buffer, episodes, memory = source.buffer, timeline.episodes, source.buffer.memory_report()
        summary |= _spaces(buffer, timeline) | {
            "kind": buffer.KIND,
            "transitions": timeline.transitions,
            "capacity": timeline.capacity,
            "n_envs": timeline.n_envs,
            "episodes": int(episodes.ended.sum()),
            "unfinished_episodes": int((~episodes.ended).sum()),
            "returns": _spread(episodes.returns[episodes.whole]),
            "lengths": _spread(episodes.lengths[episodes.whole]),
            "options": {name: getattr(buffer, name) for name in _OPTIONS if hasattr(buffer, name)},
            "action_counts": action_counts(timeline.actions),
            "nbytes": int(buffer.nbytes),
            "memory": {part: int(nbytes) for part, nbytes in memory.items()},
        }
        if timeline.capacity:
            summary |= asdict(MemoryUse.of(buffer, timeline.transitions, timeline.capacity))
    return _for_json(summary | {"snapshot_bytes": source.snapshot_bytes, "run": source.run})
