"""Turning the state that an earlier release saved into today's. docs/internals.md lists the versions.

A ring's pickle has no version, so these go by the keys that are there. They leave today's state as it is, and
copy no array that a later version has in the same form.
"""

from typing import Any

import numpy as np

from replaybank import _saved
from replaybank.legacy import rows
from replaybank.sampling.chain import ENDS, NONE
from replaybank.sampling.priorities import HIGHEST
from replaybank.schema import action_scales
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS

_BAD_RECORDERS = "its list of recorders is not valid"
_BAD_EPISODES = "its record of episodes is not valid"
_GAMMA = 0.99  # what every sampler took before version 7, unless it was given another


def buffer(state: _saved.State) -> _saved.State:
    """The state of a bank or a replay buffer, with its ring under "bank"."""
    if _saved.check_version(state) < rows.FIRST_FLAT_VERSION and "bank" not in state:
        state = state | {"bank": rows.flat_ring(state)}
        state["timeouts"] = state["timeouts"] + np.float32(0)  # A gap was marked with -0.0.
    bank = _saved.field(state, "bank", dict)
    options = state.get("options")
    if not isinstance(options, dict):
        return state | {"bank": ring(bank)}
    # Before version 7, only an SB3 buffer had a gamma, and its weights were scaled over all that it held.
    bank = {"gamma": options.get("gamma", _GAMMA)} | bank
    return state | {"bank": ring(bank), "options": {"normalize": "buffer"} | options}


def ring(state: _saved.State) -> _saved.State:
    """The state of a ring of version 3 or later."""
    schema = _saved.field(state, "schema", dict)
    n_envs = _saved.integer(schema, "n_envs", 1, MAX_ENVS)
    capacity = _saved.integer(schema, "capacity", n_envs, MAX_TRANSITIONS)
    count = _saved.integer(state, "count", 0, 1 << 60)
    columns = [_column(each, capacity, count) for each in _saved.field(state, "columns", list)]
    added = {"prefetched": {"queues": []}, "gamma": _GAMMA, "metas": [], "copies": 0}
    changed = {
        "schema": completed_schema(_with_action_scale(schema, columns)),
        "columns": columns,
        "episodes": _episodes(_saved.field(state, "episodes", dict), n_envs, capacity, count),
        "priorities": _priorities(state.get("priorities")),
    }
    return added | {"threads": None, "discounts": None} | state | changed


def completed_schema(schema: _saved.State) -> _saved.State:
    """Before version 7, every bank had a capacity. Before 10, steps had one reward and no discount."""
    return {"grows": False, "reward_space": None, "has_discounts": False} | schema


def _priorities(state: Any) -> Any:
    """Before version 10, only `priority ** alpha` was kept, in float32. Its root in float64 gives it again.

    Under an alpha of 0, every priority was 1.
    """
    if not (isinstance(state, dict) and "leaves" in state):
        return state
    alpha = _saved.field(state, "alpha", float)
    leaves = _saved.array(state, "leaves", np.float32, None, written=False)
    _saved.expect(((leaves > 0) & (leaves <= 2 * HIGHEST)).all(), "a priority is out of range")
    with np.errstate(over="ignore", under="ignore"):
        roots = leaves.astype(np.float64) ** (1 / alpha if alpha > 0 else 0)
    return {"alpha": alpha, "given": np.minimum(roots, HIGHEST)}


def _with_action_scale(schema: _saved.State, columns: list[Any]) -> _saved.State:
    """Before version 7, a buffer was saved as scaled whoever had filled it. Its actions may disprove that."""
    if "action_scale" in schema:
        return schema
    if schema.get("scaled_actions") is not True:
        return schema | {"action_scale": action_scales.ENV}
    _saved.expect(len(columns) > 1, "its actions and fields do not match their spaces")
    may_be_scaled = action_scales.may_be_scaled(_saved.field(columns[1], "values", np.ndarray))
    return schema | {"action_scale": action_scales.SB3 if may_be_scaled else action_scales.UNKNOWN}


def _column(state: Any, capacity: int, count: int) -> Any:
    """Versions 3 and 4 saved a field of a bank on disk as its file had it, with spare slots."""
    if not (isinstance(state, dict) and "slots" in state):
        return state
    if "values" not in state:  # Before version 9, nothing was packed, and no files were listed.
        return {"files": [0] if state.get("copies") is None else [0, 1]} | state
    slots = _saved.integer(state, "slots", capacity, 1 << 32)
    values = _saved.field(state, "values", np.ndarray)
    _saved.expect(values.shape[:1] == (min(count, slots),), "a field does not have a row for each slot")
    numbers = count - 1 - (count - 1 - np.arange(min(count, capacity))) % capacity
    return {"values": values[numbers % slots]}


def _episodes(state: _saved.State, n_envs: int, capacity: int, count: int) -> _saved.State:
    if "running" not in state:
        state = state | _streams_of_version_6(state, capacity, count)
    if "recorders" in state:
        changed = _streams_of_version_7(state, n_envs + 1, count)
        state = {name: value for name, value in state.items() if name != "recorders"} | changed
    return {"games": np.zeros(0, np.int64), "endings": [], "links": None, "recent_recorders": None} | state


def _streams_of_version_6(state: _saved.State, capacity: int, count: int) -> _saved.State:
    """It added a stream for whole episodes, recorders, and whether each stream's episode goes on."""
    newest = np.append(_saved.array(state, "newest", np.int64, None), NONE)
    saved_flags = _saved.array(state, "marks", np.uint8, min(count, capacity), written=False)
    _saved.expect(newest.max() < count, _BAD_EPISODES)
    running = newest >= max(count - capacity, 0)
    running[running] = saved_flags[newest[running] % capacity] & ENDS == 0
    return {"newest": newest, "running": running, "recorders": []}


def _streams_of_version_7(state: _saved.State, own: int, count: int) -> _saved.State:
    """It keeps the recorders' streams apart from the bank's `own`, which they used to follow."""
    newest = _saved.array(state, "newest", np.int64, None)
    running = _saved.array(state, "running", bool, len(newest))
    listed = _saved.field(state, "recorders", list)
    for each in listed:
        _saved.expect(type(each) is list and list(map(type, each)) == [str, int, int, int], _BAD_RECORDERS)
    listed = sorted(listed, key=lambda each: each[1])
    end = own
    for _, first, streams, expected in listed:
        _saved.expect(first == end and 1 < streams <= len(newest) and 0 <= expected < 1 << 62, _BAD_RECORDERS)
        end += streams
    _saved.expect(end == len(newest) and len({each[0] for each in listed}) == len(listed), _BAD_RECORDERS)
    records = {
        "names": [name for name, *_ in listed],
        "numbers": np.array([[streams, expected, count] for _, _, streams, expected in listed], np.int64),
        "newest": newest[own:],
        "running": running[own:],
    }
    return {
        "newest": newest[:own],
        "running": running[:own],
        "recorder_blocks": [],
        "recent_recorders": records if listed else None,
    }
