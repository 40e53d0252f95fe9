"""Loops whose environment writes each observation into the same array.

By the time of `add`, `obs` has then been overwritten by `next_obs`. Its true values are the previous
`next_obs`, or what `reset` returned.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaybank._core import address_of, as_bytes
from replaybank.bank.writing.loop import First, Reset
from replaybank.bank.writing.target import Target
from replaybank.sampling.chain import NONE
from replaybank.schema.schema import NO_FINAL_OBS, SAME_STEP
from replaybank.schema.tree import Tree

_LOST_STEPS = (
    "obs{label} is the same memory as the next observation, so later steps have overwritten it. Copy "
    "each observation as you collect it, as in copy.deepcopy(obs). If it truly stood still, stack the list."
)
_LOST_SIDE = (
    "{name} is a list that holds one array many times, so later steps have overwritten it. Copy each "
    "observation as you collect it, as in copy.deepcopy(obs)."
)
_LOST_FINAL = (
    "{name} is the array that the simulator has already overwritten with the next episode's first "
    "observation, so the episode's last one is lost. Have the environment return a copy of its observation, "
    'or build the bank with autoreset="no_final_obs".'
)


def is_same_memory(a: Any, b: Any) -> bool:
    """Whether a write to one is the same write to the other. Stacks that merely overlap are not."""
    if isinstance(a, np.ndarray):
        if hasattr(b, "data_ptr"):  # a loop may wrap what its environment returned in a tensor
            return a.size > 0 and address_of(a) == b.data_ptr()
        if not isinstance(b, np.ndarray) or (a.base is b.base is None and a is not b):
            return False
        return np.may_share_memory(a, b) and (address_of(a), a.strides) == (address_of(b), b.strides)
    if hasattr(a, "data_ptr") and hasattr(b, "data_ptr"):
        return a.data_ptr() == b.data_ptr() != 0 and a.device == b.device
    return a is b and isinstance(a, list)


def shared_leaves(tree: Tree, a: Any, b: Any) -> list[int]:
    """The positions of the arrays that two observations share."""
    if tree.is_flat:
        return [0] if is_same_memory(a, b) else []
    if a is b and isinstance(a, Mapping | list):
        return list(range(len(tree.leaves)))
    pairs = zip(tree.split("obs", a), tree.split("next_obs", b), strict=True)
    return [position for position, pair in enumerate(pairs) if is_same_memory(*pair)]


def _from_reset(target: Target, reset: Reset, obs: Any, shared: Sequence[int]) -> bool:
    """Whether the shared arrays are those that `reset` returned."""
    return bool(reset.obs) and set(shared) <= set(shared_leaves(target.observation, reset.returned, obs))


def true_obs(
    target: Target, envs: np.ndarray, obs: Any, arrays: list[np.ndarray], shared: Sequence[int]
) -> list[np.ndarray]:
    """The `arrays` of `obs`, with the values that the `shared` ones had before the step."""
    loop = target.loop
    streams = target.index
    found, is_known = target.last_observations(envs)
    is_known &= streams.running[envs] | np.isin(envs, streams.resetting)
    for row, env in enumerate(envs.tolist()) if loop.firsts else ():
        if (first := loop.firsts.get(env)) and first.after == streams.newest[env]:
            is_known[row] = True
            for position in shared:
                found[position][row] = first.obs[position]
    for row, env in enumerate(envs.tolist()) if streams.endings else ():
        if (endings := streams.endings_of(env)) and endings[-1].obs:
            is_known[row] = True
            for position in shared:
                found[position][row] = endings[-1].obs[position][0]
    for reset in loop.resets_before(loop.steps - 1):
        rows = reset.envs[envs]
        is_known[rows] = is_usable = _from_reset(target, reset, obs, shared)
        for position in shared if is_usable else ():
            found[position][rows] = reset.obs[position][envs[rows]]
    if not is_known.all():
        label = target.observation.leaves[shared[0]].label
        raise ValueError(
            f"obs{label} is the same memory as next_obs{label}, so the step has overwritten it, and the bank "
            "does not have its true values. Copy obs before each step, as in copy.deepcopy(obs), or give a "
            "Gymnasium vector copy=True. A bank that Bank.for_env made before the reset needs neither. If "
            "the step truly changed nothing, pass a copy as next_obs."
        )
    return [found[position] if position in shared else array for position, array in enumerate(arrays)]


def refuse_converted(
    target: Target, envs: np.ndarray, obs: Sequence[np.ndarray], next_obs: Sequence[np.ndarray]
) -> None:
    """A loop that converts both after the step, as in `obs / 255`, hides that they were one array.

    The first step after a reset shows it: what `reset` returned has changed, and `obs` has changed with it.
    """
    reset = target.loop.resets[-1]
    tree = target.observation
    if reset.step != target.loop.steps - 1 or not reset.obs or not reset.envs[envs].all():
        return
    for position, (before, after) in enumerate(zip(obs, next_obs, strict=True)):
        are_arrays = isinstance(before, np.ndarray) and isinstance(after, np.ndarray)
        if are_arrays and before.tobytes() == after.tobytes():
            lead = (target.schema.n_envs,) if target.schema.is_vector else ()
            now = np.asarray(tree.check("obs", reset.returned, lead)[position])
            if now[envs].tobytes() != np.asarray(reset.obs[position])[envs].tobytes():
                label = tree.leaves[position].label
                raise ValueError(
                    f"obs{label} equals next_obs{label}, since the step has overwritten the array that it "
                    "was made from. Convert or copy obs before each step, or pass both unconverted."
                )


def note_firsts(
    target: Target, envs: np.ndarray, flags: np.ndarray, ids: Any, next_obs: Sequence[np.ndarray]
) -> None:
    """After a step has been added, keep each `next_obs` of it that began an episode."""
    resets_at_once = target.schema.autoreset in (SAME_STEP, NO_FINAL_OBS)
    for row in np.flatnonzero(flags if resets_at_once else np.equal(ids, NONE)).tolist():
        env = envs.item(row)
        arrays = [np.array(array[row]) for array in next_obs]
        target.loop.firsts[env] = First(target.index.newest.item(env), arrays)


def _is_one_array(items: Any, start: int) -> bool:
    """Whether it is a list that holds the same memory several times, and nothing else from `start` on."""
    is_list = isinstance(items, list | tuple) and len(items) > start + 1
    return is_list and all(is_same_memory(items[start], each) for each in items[start + 1 :])


def _refuse_overwritten_list(label: str, obs: Any, next_obs: Any) -> None:
    """A list holds the environment's own arrays, while a stack of them is a copy."""
    are_lists = isinstance(obs, list | tuple) and isinstance(next_obs, list | tuple)
    shared = sum(map(is_same_memory, obs, next_obs)) if are_lists else 0
    # What `reset` returns may be an array of its own.
    if shared and (shared == len(obs) or (shared > 1 and _is_one_array(next_obs, 0))):
        raise ValueError(_LOST_STEPS.format(label=label))


def refuse_overwritten_steps(tree: Tree, obs: Any, next_obs: Any, checked: Sequence[Sequence[Any]]) -> None:
    """`checked` has both sides of each array, as they would be stored."""
    given = zip(tree.leaves, tree.split("obs", obs), tree.split("next_obs", next_obs), checked, strict=True)
    for leaf, before, after, sides in given:
        _refuse_overwritten_list(leaf.label, before, after)
        # Only one side was copied. An array that truly never changes would agree with the other side.
        for name, items, start in ("obs", before, 1), ("next_obs", after, 0):
            if _is_one_array(items, start):
                first, second = (as_bytes(np.asarray(side)).reshape(len(items), -1) for side in sides)
                if (first[1:] != second[:-1]).any(axis=1).mean() > 0.5:
                    raise ValueError(_LOST_SIDE.format(name=name + leaf.label))


def refuse_overwritten_episode(tree: Tree, obs: Any) -> None:
    for leaf, part in zip(tree.leaves, tree.split("obs", obs), strict=True):
        if isinstance(part, list | tuple):
            _refuse_overwritten_list(leaf.label, part[:-1], part[1:])


def refuse_overwritten_batch(target: Target, name: str, final: Any, next_obs: Any) -> None:
    if shared_leaves(target.observation, final, next_obs):
        raise ValueError(_LOST_FINAL.format(name=name))


def refuse_overwritten_entries(
    target: Target, name: str, final: Any, next_obs: Any, envs: np.ndarray, rows: np.ndarray,
    lasts: Sequence[np.ndarray], firsts: Sequence[np.ndarray],
) -> None:  # fmt: skip
    """`final` has an entry for each of `envs`. `lasts` has its arrays at `rows`, and `firsts` `next_obs`'s.

    An episode may truly end on the observation that the next begins with, so equal values are not enough.
    """
    loop = target.loop
    tree = target.observation
    for position, (last, first) in enumerate(zip(lasts, firsts, strict=True)):
        is_equal = (as_bytes(last) == as_bytes(np.asarray(first[rows]))).all(axis=1)
        for row in rows[is_equal].tolist():
            env = envs.item(row)
            own = loop.own_arrays()
            part = tree.split(name, final[row])[position]
            others = [tree.split("next_obs", next_obs)[position][row], loop.finals.get((env, position))]
            if env < len(own) and position in shared_leaves(tree, final[row], own[env]):
                others.append(part)
            if any(is_same_memory(part, other) for other in others):
                raise ValueError(_LOST_FINAL.format(name=f"{name}[{row}]{tree.leaves[position].label}"))
            loop.finals[env, position] = part
