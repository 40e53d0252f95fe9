"""Checking the arguments of `add`, `extend` and `add_episode`, for a bank or a recorder."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from replaybank.bank import metas, resets, reuse
from replaybank.bank.intake import Foreign, Intake, Rows
from replaybank.bank.staging import all_or_none
from replaybank.bank.streams import NOBODY
from replaybank.sampling import priorities
from replaybank.sampling.chain import FIRST, NONE, TERMINATED, TRUNCATED
from replaybank.schema import values
from replaybank.schema.schema import SAME_STEP

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)
_SINGLE_FLAGS = {
    (a, b): np.array([a * TERMINATED | b * TRUNCATED], np.uint8) for a in (False, True) for b in (False, True)
}
_FLAG_TYPES = bool, np.bool_


def _per_env(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else values.numeric(name, value)
    if array.shape != lead:
        wanted = "one value for each transition" if lead else "a single value"
        raise ValueError(f"{name} has shape {array.shape}, but needs {lead}: {wanted}.")
    return array.reshape(-1)


def _rewards(reward: Any, lead: tuple[int, ...]) -> np.ndarray:
    if type(reward) is np.ndarray and len(lead) == 1 and (reward.shape, reward.dtype) == (lead, _FLOAT):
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
    if len(lead) == 1 and type(terminated) is type(truncated) is np.ndarray:
        usual = terminated.dtype is truncated.dtype is _BOOL and terminated.shape == truncated.shape == lead
        if usual and terminated.tobytes() == truncated.tobytes() == bytes(lead[0]):
            return np.zeros(lead, np.uint8)
    ends, cuts = _flag("terminated", terminated, lead), _flag("truncated", truncated, lead)
    return ends * np.uint8(TERMINATED) | cuts * np.uint8(TRUNCATED)


def refuse_unknown_fields(intake: Intake, given: Mapping[str, Any]) -> None:
    if unknown := [name for name in given if name not in intake.fields]:
        raise ValueError(
            f"The bank has no field {unknown[0]!r}; its fields are {list(intake.fields)}. "
            f"Declare it when you build the bank: fields={{{unknown[0]!r}: space}}."
        )


def _fields(intake: Intake, given: Mapping[str, Any], lead: tuple[int, ...]) -> list[np.ndarray]:
    refuse_unknown_fields(intake, given)
    if missing := [name for name in intake.fields if name not in given]:
        raise ValueError(f"The field {missing[0]!r} is missing. Pass {missing[0]}=... to every add.")
    return [array for name, tree in intake.fields.items() for array in tree.check(name, given[name], lead)]


def _priorities(intake: Intake, priority: Any, lead: tuple[int, ...]) -> np.ndarray | None:
    if priority is None:
        return None
    if not intake.is_prioritized:
        raise ValueError("There are no priorities to give. Build the bank with prioritized=True.")
    array = values.numeric("priority", priority)
    array = _per_env("priority", array if array.ndim else np.broadcast_to(array, lead), lead)
    return priorities.checked(array.astype(np.float64))


def _columns(
    intake: Intake, action: Any, reward: Any, fields: Mapping[str, Any], lead: tuple[int, ...]
) -> list[np.ndarray]:
    columns = [_rewards(reward, lead), *intake.action.check("action", action, lead)]
    return columns + _fields(intake, fields, lead) if fields or intake.fields else columns


def _env_ids(intake: Intake, env_ids: Any) -> np.ndarray:
    n_envs, envs = intake.schema.n_envs, values.numeric("env_ids", env_ids)
    if not intake.schema.is_vector:
        raise ValueError("env_ids is for a vector of environments. Build this with n_envs.")
    if envs.ndim != 1 or (envs.size and envs.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a list of integers, not {envs.dtype} of shape {envs.shape}.")
    if envs.size and not 0 <= envs.min() <= envs.max() < n_envs:
        unknown = envs.min() if envs.min() < 0 else envs.max()
        raise ValueError(f"env_ids holds {unknown}, but the environments are numbered 0 to {n_envs - 1}.")
    envs = envs.astype(np.int64)
    if envs.size and (counts := np.bincount(envs)).max() > 1:
        raise ValueError(
            f"env_ids holds {counts.argmax()} twice. Add each of its steps in a call of its own."
        )
    return envs


def _refuse_final_obs(intake: Intake) -> None:
    if (mode := intake.schema.autoreset) != SAME_STEP:
        raise ValueError(
            f'final_obs is for autoreset="same_step", but this has {mode!r}. Change one of them.'
        )


def _store(intake: Intake, rows: Rows, has_ends: bool, games: np.ndarray, later: int = 0) -> Any:
    """Store one step, and give its ids. The environment has since taken `later` more. Hold `writing`."""
    size, real, streams, loop = len(rows.streams), None, intake.boundaries, intake.loop
    step = loop.steps - 1 - later
    if loop.resets:
        rows = rows._replace(cuts=resets.seen_resets(intake, rows, step))
    if has_ends or len(streams.resetting):
        rows, real = resets.transitions(intake, rows, games, step == loop.last_ending + 1)
    elif games is not streams.games:
        rows = rows._replace(waiting=(NOBODY, games))
    first = intake.add(rows)
    if loop.resets:
        loop.forget_resets(step)
    if has_ends and step >= 0:
        loop.last_ending = step
    if not intake.schema.is_vector:
        return first if real is None else NONE
    return np.arange(first, first + size) if real is None else np.where(real, first - 1 + real.cumsum(), NONE)


def _with_last_observations(
    intake: Intake, envs: np.ndarray, ended: np.ndarray, next_obs: Any, after: list[np.ndarray], info: Any,
    final_obs: Any,
) -> list[np.ndarray]:  # fmt: skip
    """`after`, the arrays of a same-step vector's `next_obs`, with the last observation where one `ended`."""
    name = 'info["final_obs"]' if final_obs is None else "final_obs"
    final = resets.final_in(info) if final_obs is None else final_obs
    lasts = resets.last_observations(intake, name, final, (len(envs),), ended)
    if resets.has_one_each(final):
        reuse.refuse_overwritten_entries(intake, name, final, next_obs, envs, ended, lasts, after)
    else:
        reuse.refuse_overwritten_batch(intake, name, final, next_obs)
    return resets.patched(after, ended, lasts)


def add(
    intake: Intake, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
    info: Any, env_ids: Any, final_obs: Any, priority: Any, fields: dict[str, Any],
) -> Any:  # fmt: skip
    schema, envs = intake.schema, intake.boundaries.everyone
    if not (env_ids is final_obs is priority is None):
        envs = envs if env_ids is None else _env_ids(intake, env_ids)
        if final_obs is not None:
            _refuse_final_obs(intake)
    lead = (len(envs),) if schema.is_vector else ()
    before, after = (
        intake.observation.check("obs", obs, lead),
        intake.observation.check("next_obs", next_obs, lead),
    )
    columns, flags = _columns(intake, action, reward, fields, lead), _flags(terminated, truncated, lead)
    given = None if priority is None else _priorities(intake, priority, lead)
    has_ends = flags.tobytes() != bytes(len(flags))
    shared = reuse.shared_leaves(intake.observation, obs, next_obs)
    with intake.writing:
        if info is None and (has_ends or len(intake.boundaries.resetting)):
            info = resets.seen_info(intake, terminated)
        games = NOBODY if info is None else resets.games(intake, envs, info)
        if shared:
            before = reuse.true_obs(intake, envs, obs, before, shared)
        elif intake.loop.resets:
            reuse.refuse_converted(intake, envs, before, after)
        following = after
        if has_ends and schema.autoreset == SAME_STEP:
            ended = np.flatnonzero(flags)
            if len(ended := ended[~resets.played_on(intake, envs[ended], games)]):
                following = _with_last_observations(intake, envs, ended, next_obs, after, info, final_obs)
        sides = [(before[0], following[0])] if len(before) == 1 else list(zip(before, following, strict=True))
        ids = _store(intake, Rows(envs, sides, columns, flags, None, NOBODY, given), has_ends, games)
        if shared:
            reuse.note_firsts(intake, envs, flags, ids, after)
        return ids


def end_episodes(intake: Intake, envs: np.ndarray) -> None:
    """These environments have been reset."""
    observations = [np.zeros((0, *leaf.shape), leaf.dtype) for leaf in intake.observation.leaves]
    trees = intake.action, *intake.fields.values()
    others = [np.zeros((0, *leaf.shape), leaf.dtype) for tree in trees for leaf in tree.leaves]
    sides, columns = [(array, array) for array in observations], [np.zeros(0, _FLOAT), *others]
    with intake.writing:
        streams = intake.boundaries
        if streams.running[envs].any() or len(streams.resetting):
            waiting = np.setdiff1d(streams.resetting, envs), streams.games
            intake.add(Rows(NOBODY, sides, columns, np.zeros(0, np.uint8), waiting, envs))
        for env in intake.loop.firsts.keys() & set(envs.tolist()):
            del intake.loop.firsts[env]


def end_episode(intake: Intake, env_ids: Any) -> None:
    end_episodes(intake, intake.boundaries.everyone if env_ids is None else _env_ids(intake, env_ids))


def _length(reward: Any) -> int:
    if not (shape := values.numeric("reward", reward).shape):
        raise ValueError("reward is a single value, but needs a first axis with an entry for each step.")
    return shape[0]


def extend(
    intake: Intake, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
    final_obs: Any, priority: Any, fields: dict[str, Any],
) -> np.ndarray:  # fmt: skip
    schema, envs = intake.schema, intake.boundaries.everyone
    lead = (_length(reward), *[schema.n_envs] * schema.is_vector)
    before, after = (
        intake.observation.check("obs", obs, lead),
        intake.observation.check("next_obs", next_obs, lead),
    )
    columns, flags = _columns(intake, action, reward, fields, lead), _flags(terminated, truncated, lead)
    reuse.refuse_overwritten_steps(intake.observation, obs, next_obs)
    given, ended, lasts = _priorities(intake, priority, lead), np.flatnonzero(flags), []
    if final_obs is not None:
        _refuse_final_obs(intake)
    if len(ended) and schema.autoreset == SAME_STEP:
        lasts = resets.last_observations(intake, "final_obs", final_obs, lead, ended)
        if not resets.has_one_each(final_obs):
            reuse.refuse_overwritten_batch(intake, "final_obs", final_obs, next_obs)
    ids, bounds = (
        np.empty(lead, np.int64),
        ended.searchsorted(np.arange(0, prod(lead) + 1, len(envs))).tolist(),
    )
    with intake.writing, all_or_none(intake, prod(lead)) as target:
        for step in range(lead[0]):
            at, ends = slice(step * len(envs), (step + 1) * len(envs)), slice(bounds[step], bounds[step + 1])
            has_ends, following = ends.stop > ends.start, [array[at] for array in after]
            if has_ends and lasts:
                following = resets.patched(following, ended[ends] - at.start, [last[ends] for last in lasts])
            sides = [(array[at], next_array) for array, next_array in zip(before, following, strict=True)]
            rows = Rows(
                envs,
                sides,
                [column[at] for column in columns],
                flags[at],
                priorities=None if given is None else given[at],
            )
            ids[step] = _store(target, rows, has_ends, NOBODY, lead[0] - 1 - step)
    return ids


def add_episode(
    intake: Intake,
    obs: Any,
    action: Any,
    reward: Any,
    terminated: Any,
    truncated: Any,
    priority: Any,
    meta: Any,
    fields: dict[str, Any],
) -> np.ndarray:
    if not (steps := _length(reward)):
        raise ValueError("An episode needs at least one step, but reward is empty.")
    try:
        arrays = intake.observation.check("obs", obs, (steps + 1,))
        columns = _columns(intake, action, reward, fields, (steps,))
    except ValueError as error:
        raise ValueError(
            f"{error} An episode with {steps:,} rewards has {steps + 1:,} observations, and {steps:,} of "
            f"all else."
        ) from None
    reuse.refuse_overwritten_episode(intake.observation, obs)
    flags = np.zeros(steps, np.uint8)
    flags[-1] = _flags(terminated, truncated, ())[0] or TRUNCATED
    flags[0] |= FIRST
    text = b"{}" if meta is None else metas.encoded(meta)
    rows = Rows(
        np.full(steps, intake.schema.n_envs),
        [(array[:-1], array[1:]) for array in arrays],
        columns,
        flags,
        priorities=_priorities(intake, priority, (steps,)),
        foreign=Foreign(metas=[(steps - 1, text)] * (text != b"{}")),
    )
    return intake.add(rows) + np.arange(steps)
