"""The figures of `replaybank inspect`, as the JSON object that docs/command-line.md specifies."""

from collections.abc import Mapping
from dataclasses import asdict
from math import isfinite, prod
from typing import Any

import numpy as np

from replaybank.bank import loading
from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals
from replaybank.inspection.sources import Source
from replaybank.inspection.timeline import Timeline
from replaybank.runs.reports.memory import MemoryUse

_OPTIONS = ("n_steps", "gamma", "prioritized")
_REWARD_BYTES = 4
_FLAG_BYTES = 2
_NO_BUFFER: dict[str, Any] = {
    "kind": None,
    "transitions": 0,
    "capacity": None,
    "n_envs": None,
    "episodes": 0,
    "unfinished_episodes": 0,
    "returns": None,
    "returns_by_entry": None,
    "lengths": None,
    "observation_space": None,
    "action_space": None,
    "reward_space": None,
    "has_discounts": False,
    "fields": {},
    "options": {},
    "action_counts": None,
    "nbytes": 0,
    "nbytes_in_use": 0,
    "memory": {},
    "on_disk": False,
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


def _returns(returns: np.ndarray) -> dict[str, Any]:
    """With several rewards for each step: the sum of them all, and each on its own."""
    if returns.ndim == 1 or not len(returns):
        return {"returns": _spread(returns)}
    entries = returns.reshape(len(returns), -1)
    return {"returns": _spread(entries.sum(axis=1)), "returns_by_entry": list(map(_spread, entries.T))}


def action_counts(actions: dict[str, np.ndarray]) -> dict[int, int] | None:
    """How often each action was taken, if an action is one whole number."""
    arrays = list(actions.values())
    if len(arrays) != 1 or arrays[0].dtype.kind == "f" or arrays[0].size != len(arrays[0]):
        return None
    values, counts = np.unique(arrays[0], return_counts=True)
    return dict(zip(map(int, values), counts.tolist(), strict=True))


def _one_line(space: Any) -> str:
    return " ".join(str(space).split())


def _spaces(stored: Any) -> dict[str, Any]:
    return {name: _one_line(getattr(stored, name)) for name in ("observation_space", "action_space")}


def _memory(report: Mapping[str, int], plain: int, transitions: int, capacity: int | None) -> dict[str, Any]:
    parts = {part: int(nbytes) for part, nbytes in report.items()}
    sizes = {"transitions": transitions, "capacity": capacity, "nbytes": sum(parts.values()), "memory": parts}
    return sizes | (asdict(MemoryUse.of_parts(parts, int(plain), transitions, capacity)) if capacity else {})


def _of_bank(bank: Bank) -> dict[str, Any]:
    known = Internals(bank).summary()
    _, action, trees = known.schema.trees()
    reward_bytes = _REWARD_BYTES * prod(known.schema.reward_shape) * (1 + known.schema.has_discounts)
    step_bytes = reward_bytes + _FLAG_BYTES + sum(tree.nbytes for tree in (action, *trees.values()))
    plain = known.plain_bytes + known.schema.capacity * step_bytes
    fields = {name: _one_line(space) for name, space in bank.fields.items()}
    own: dict[str, Any] = {
        "kind": loading.KIND,
        "reward_space": None if bank.reward_space is None else _one_line(bank.reward_space),
        "has_discounts": known.schema.has_discounts,
        "fields": fields,
        "options": {"prioritized": known.is_prioritized},
    }
    own["on_disk"] = bank.directory is not None
    memory = _memory(known.memory, plain, len(known.ids), known.schema.capacity)
    if bank.capacity is None:
        memory |= {"capacity": None, "sb3_nbytes": memory["sb3_nbytes_in_use"]}
    return own | _spaces(bank) | memory


def _of_sb3_buffer(buffer: Any) -> dict[str, Any]:
    sizes = buffer.size() * buffer.n_envs, buffer.buffer_size * buffer.n_envs
    own = {"kind": buffer.KIND, "options": {name: getattr(buffer, name) for name in _OPTIONS}}
    own["on_disk"] = buffer.bank.directory is not None
    return own | _spaces(buffer) | _memory(buffer.memory_report(), buffer.plain_nbytes, *sizes)


def _of_record(record: Any) -> dict[str, Any]:
    frames = record.frames
    capacity = getattr(record, "max_size", None)
    space = None if frames is None else f"frames {frames.shape[1:]} of {frames.dtype}"
    own = {"kind": record.KIND, "observation_space": space}
    return own | _memory(record.memory_report(), record.plain_nbytes, len(record), capacity)


def summarize(source: Source, timeline: Timeline | None) -> dict[str, Any]:
    """Every key is there for every source, and is null where it does not apply."""
    summary = {"path": str(source.path)} | _NO_BUFFER
    if timeline is not None:
        stored = source.buffer
        episodes = timeline.episodes
        describe = (
            _of_record if timeline.is_record else _of_bank if isinstance(stored, Bank) else _of_sb3_buffer
        )
        summary |= describe(stored) | {
            "n_envs": timeline.n_envs,
            "episodes": int(episodes.finished.sum()),
            "unfinished_episodes": int((~episodes.finished).sum()),
            **_returns(timeline.returns[episodes.whole]),
            "lengths": _spread(episodes.lengths[episodes.whole]),
            "action_counts": action_counts(timeline.actions),
        }
    return _for_json(summary | {"snapshot_bytes": source.snapshot_bytes, "run": source.run})
