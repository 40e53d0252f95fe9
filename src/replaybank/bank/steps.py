"""Checking and storing the arguments of `Bank.add`, in each autoreset mode, and of `Bank.update`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.bank import resets
from replaybank.bank.boundaries import NOBODY
from replaybank.bank.ring import Ring, Step
from replaybank.sampling.chain import TERMINATED, TRUNCATED
from replaybank.schema import values
from replaybank.schema.schema import NEXT_STEP, SAME_STEP

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)
_SINGLE_FLAGS = {
    (a, b): np.array([a * TERMINATED | b * TRUNCATED], np.uint8) for a in (False, True) for b in (False, True)
}
_FLAG_TYPES = bool, np.bool_


def _per_env(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else values.numeric(name, value)
    if array.shape != lead:
        wanted = f"one value for each of the {lead[0]} environments" if lead else "a single value"
        raise ValueError(f"{name} has shape {array.shape}, but needs {lead}: {wanted}.")
    return array if lead else array[None]


def _rewards(reward: Any, lead: tuple[int, ...]) -> np.ndarray:
    if type(reward) is np.ndarray and lead and (reward.shape, reward.dtype) == (lead, _FLOAT):
        return reward
    array = _per_env("reward", reward, lead)
    return values.cast(
        "reward", array if array.dtype.kind == "f" else array.astype(float), _FLOAT, "a reward"
    )


def _flag(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = _per_env(name, value, lead)
    if array.dtype != _BOOL and not values.survives(array, _BOOL):
        raise ValueError(
            f"{name} must be true or false, or 1 or 0, not {np.array2string(array, threshold=16)}."
        )
    return array.astype(_BOOL, copy=False).view(np.uint8)


def _flags(terminated: Any, truncated: Any, lead: tuple[int, ...]) -> np.ndarray:
    if not lead and type(terminated) in _FLAG_TYPES and type(truncated) in _FLAG_TYPES:
        return _SINGLE_FLAGS[terminated, truncated]
    if lead and type(terminated) is type(truncated) is np.ndarray:
        usual = terminated.dtype is truncated.dtype is _BOOL and terminated.shape == truncated.shape == lead
        if usual and terminated.tobytes() == truncated.tobytes() == bytes(lead[0]):
            return np.zeros(lead, np.uint8)
    ends, cuts = _flag("terminated", terminated, lead), _flag("truncated", truncated, lead)
    return ends * np.uint8(TERMINATED) | cuts * np.uint8(TRUNCATED)


def _refuse_unknown_fields(ring: Ring, given: Mapping[str, Any]) -> None:
    if unknown := [name for name in given if name not in ring.fields]:
        raise ValueError(
            f"The bank has no field {unknown[0]!r}; its fields are {list(ring.fields)}. "
            f"Declare it when you build the bank: fields={{{unknown[0]!r}: space}}."
        )


def _fields(ring: Ring, given: Mapping[str, Any], lead: tuple[int, ...]) -> list[np.ndarray]:
    _refuse_unknown_fields(ring, given)
    if missing := [name for name in ring.fields if name not in given]:
        raise ValueError(f"The field {missing[0]!r} is missing. Pass {missing[0]}=... to every add.")
    return [array for name, tree in ring.fields.items() for array in tree.check(name, given[name], lead)]


def add(
    ring: Ring,
    obs: Any,
    action: Any,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any,
    info: Any,
    fields: Mapping[str, Any],
) -> None:
    schema = ring.schema
    lead = (schema.n_envs,) if schema.is_vector else ()
    before, after = (
        ring.observation.check("obs", obs, lead),
        ring.observation.check("next_obs", next_obs, lead),
    )
    columns = [_rewards(reward, lead), *ring.action.check("action", action, lead)]
    if fields or ring.fields:
        columns += _fields(ring, fields, lead)
    flags = _flags(terminated, truncated, lead)
    has_ends = flags.tobytes() != bytes(len(flags))
    with ring.writing:
        envs, games = ring.boundaries.everyone, NOBODY if info is None else resets.games(info, schema.n_envs)
        if has_ends and schema.autoreset == SAME_STEP:
            after = resets.with_final_obs(ring, after, flags, info, games)
        if len(ring.boundaries.resetting):
            envs = resets.real_steps(ring, before, flags, games)
            if not len(envs):
                ring.boundaries.resetting = NOBODY
                return
            before, after, columns = (
                [array[envs] for array in arrays] for arrays in (before, after, columns)
            )
            flags = flags[envs]
        resetting = envs[flags != 0] if has_ends and schema.autoreset == NEXT_STEP else NOBODY
        sides = [(before[0], after[0])] if len(before) == 1 else list(zip(before, after, strict=True))
        ring.add(Step(envs, sides, columns, flags, resetting, games))
        if ring.boundaries.broken:
            resets.warn_if_unchained(ring)


def update(ring: Ring, ids: Any, fields: Mapping[str, Any]) -> None:
    if fixed := [
        name for name in fields if name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    ]:
        raise ValueError(
            f"{fixed[0]} cannot be changed once it is stored. Only the fields can: {list(ring.fields)}."
        )
    _refuse_unknown_fields(ring, fields)
    with ring.updating(), ring.lock:
        numbers = ring.numbers("ids", ids)
        held = (numbers >= ring.oldest).ravel()
        changes = []
        for name, value in fields.items():
            tree = ring.fields[name]
            parts = zip(
                tree.leaves, tree.split(name, value), ring.columns[ring.field_columns[name]], strict=True
            )
            for leaf, part, column in parts:
                array = leaf.check(name, part, numbers.shape, only=held)
                changes.append((column, array))
        ring.update(numbers.ravel()[held], changes)
