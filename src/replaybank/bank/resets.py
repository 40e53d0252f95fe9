"""Telling transitions from resets, and finding an episode's last observation, in each autoreset mode."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaybank.bank.boundaries import NOBODY
from replaybank.bank.ring import Ring
from replaybank.schema import values
from replaybank.storage.layout import as_bytes

_ENOUGH_STEPS = 16  # of each environment, to judge a loop by


def games(info: Any, n_envs: int) -> np.ndarray:
    """For ale-py's own vector, the frame at which each game began.

    With `life_loss_info` it sets `terminated` at a lost life and plays on. Nothing else shows that.
    """
    if type(info) is not dict or "frame_number" not in info or "env_id" not in info or "_env_id" in info:
        return NOBODY
    began = np.subtract(info["frame_number"], info.get("episode_frame_number", 0), dtype=np.int64)
    return began if began.shape == (n_envs,) else NOBODY


def _played_on(ring: Ring, envs: np.ndarray, began: np.ndarray) -> np.ndarray:
    before = ring.boundaries.games
    return began[envs] == before[envs] if len(began) and len(before) else np.zeros(len(envs), bool)


def _final(info: Any) -> Any:
    if isinstance(info, list | tuple):  # as under DictInfoToList
        return [each.get("final_obs") if isinstance(each, Mapping) else None for each in info]
    return info.get("final_obs") if isinstance(info, Mapping) else None


def with_final_obs(
    ring: Ring, next_obs: list[np.ndarray], flags: np.ndarray, info: Any, began: np.ndarray
) -> list[np.ndarray]:
    """`next_obs` of a same-step vector, with the last observation where an episode ended."""
    ended = np.flatnonzero(flags)
    ended, final = ended[~_played_on(ring, ended, began)], _final(info)
    name, n_envs = 'info["final_obs"]', ring.schema.n_envs
    # Gymnasium gives an array of objects, one for each environment. ale-py gives a whole batch.
    one_each = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
    if final is None or (one_each and (len(final) != n_envs or any(final[env] is None for env in ended))):
        raise ValueError(
            f'An episode ended, and with autoreset="same_step" its last observation must be in {name}. '
            'Pass the step\'s info to add. If next_obs already holds it, use autoreset="disabled".'
        )
    patched = [array.copy() for array in next_obs]
    if one_each:
        for env in ended.tolist():
            for array, last in zip(
                patched, ring.observation.check(f"{name}[{env}]", final[env], ()), strict=True
            ):
                array[env] = last[0]
    else:  # the other environments' entries may be anything
        parts = zip(patched, ring.observation.leaves, ring.observation.split(name, final), strict=True)
        for array, leaf, batch in parts:
            batch = values.numeric(name, batch)
            if batch.shape[:1] != (n_envs,):
                raise ValueError(f"{name} has shape {batch.shape}, but needs an entry for each environment.")
            array[ended] = leaf.check(name, batch[ended], (len(ended),))
    return patched


def real_steps(ring: Ring, obs: Sequence[np.ndarray], flags: np.ndarray, began: np.ndarray) -> np.ndarray:
    """The environments for which this step is a transition, and not the reset after an episode."""
    resetting = ring.boundaries.resetting
    is_reset = (flags[resetting] == 0) & ~_played_on(ring, resetting, began)
    with ring.lock:
        lasts = ring.read(2 * ring.boundaries.newest[resetting] + 1)
    for array, last in zip(obs, lasts, strict=True):  # else the caller has reset it
        is_reset &= (as_bytes(array[resetting]) == as_bytes(last)).all(axis=1)
    return np.delete(ring.boundaries.everyone, resetting[is_reset])


def warn_if_unchained(ring: Ring) -> None:
    """Warn once if most steps do not continue the step before them."""
    boundaries = ring.boundaries
    if not boundaries.has_warned and boundaries.broken >= max(
        _ENOUGH_STEPS * ring.schema.n_envs, ring.count / 2
    ):
        boundaries.has_warned = True
        warnings.warn(
            "In most steps, obs is not the previous step's next_obs. So each is stored as an episode of its "
            "own, and a vector's reset steps cannot be left out. Store observations before normalizing them, "
            "and if the environment reuses one array, copy obs before calling step.",
            stacklevel=4,
        )
