"""Checks what the caller's loop passes in, and converts it to the form that an SB3 `VecEnv` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from replaybank.collection.step import Observations
from replaybank.envs.batches import copy_row, final_obs, set_row, unbatch_info


@dataclass(frozen=True)
class Outcome:
    """What one step led to in each environment."""

    reached: Observations
    """The terminal observation where an episode ended."""
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    infos: list[dict[str, Any]]


def read_observations(obs: Any, space: spaces.Space, name: str) -> tuple[Observations, int | None]:
    """A batched copy of `obs`, and the size of the batch given: None if it had no batch axis."""
    if not isinstance(space, spaces.Dict):
        return _read_array(obs, space, name)
    if not isinstance(obs, Mapping) or set(obs) != set(space.spaces):
        given = f"the keys {sorted(obs)}" if isinstance(obs, Mapping) else f"type {type(obs).__name__}"
        raise ValueError(
            f"{name} has {given}, but the model expects a dict with the keys {sorted(space.spaces)}."
        )
    parts = {key: _read_array(obs[key], part, f"{name}[{key!r}]") for key, part in space.spaces.items()}
    sizes = {size for _, size in parts.values()}
    if len(sizes) > 1:
        raise ValueError(
            f"The entries of {name} have different batch sizes. Give each of them one row per environment."
        )
    return {key: rows for key, (rows, _) in parts.items()}, sizes.pop()


def _read_array(obs: Any, space: spaces.Space, name: str) -> tuple[np.ndarray, int | None]:
    if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
        raise ValueError(f"{name} is the pair that reset() returns. Unpack it: obs, info = env.reset().")
    given = np.asarray(obs)
    shape = space.shape or ()
    batched = given.ndim > len(shape)
    rows = given if batched else given[None]
    if rows.shape[1:] != shape and is_image_space(space) and rows.shape[1:] == (*shape[1:], shape[0]):
        rows = rows.transpose(0, 3, 1, 2)  # as the VecTransposeImage that SB3 adds would
    if rows.shape[1:] != shape:
        raise ValueError(
            f"{name} has shape {given.shape}, but the model expects {shape}, or a batch of that."
        )
    with np.errstate(invalid="ignore"):
        copy = rows.astype(space.dtype)
    # Floats are rounded to the space's precision, as in SB3's DummyVecEnv. Integers must be exact.
    if copy.dtype != rows.dtype and copy.dtype.kind != "f" and not np.array_equal(copy, rows):
        raise ValueError(
            f"{name} has dtype {rows.dtype}, but the observation space is {copy.dtype}; converting it would "
            "lose data. Fix the space or cast the observation."
        )
    return copy, len(rows) if batched else None


def read_outcome(
    next_obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any, space: spaces.Space, n_envs: int
) -> Outcome:
    """One environment's results, an SB3 `VecEnv`'s or a Gymnasium `VectorEnv`'s, as an `Outcome`."""
    reached, size = read_observations(next_obs, space, "next_obs")
    if (size or 1) != n_envs:
        raise ValueError(f"next_obs is for {size or 1} environments, but the action was for {n_envs}.")
    rewards = _per_env(reward, n_envs, "reward").astype(np.float32)
    if not np.isfinite(rewards).all():
        raise ValueError(
            f"reward is {reward}, and training on it would ruin the weights. Give a finite number."
        )
    ended = _flags(terminated, n_envs, "terminated")
    cut = _flags(truncated, n_envs, "truncated")
    dones = ended | cut
    timeouts = cut & ~ended
    infos = _split_infos(info, n_envs, batched=size is not None)
    for env, each in enumerate(infos):
        # An SB3 VecEnv has one flag, and tells timeouts apart here.
        timeouts[env] |= dones[env] and bool(each.get("TimeLimit.truncated"))
        each["TimeLimit.truncated"] = bool(timeouts[env])
        terminal = each.pop("terminal_observation", each.get("final_obs"))
        if dones[env]:
            if terminal is not None:
                last, _ = read_observations(terminal, space, "The terminal observation")
                set_row(reached, env, copy_row(last, 0))
            each["terminal_observation"] = copy_row(reached, env)
    return Outcome(reached, rewards, dones, timeouts, infos)


def _per_env(value: Any, n_envs: int, name: str) -> np.ndarray:
    values = np.asarray(value)
    if values.size != n_envs or values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold one number for each of {n_envs} environments, but is {value!r}.")
    return values.reshape(n_envs)


def _flags(value: Any, n_envs: int, name: str) -> np.ndarray:
    return _per_env([value] * n_envs if isinstance(value, bool) else value, n_envs, name).astype(bool)


def _split_infos(info: Any, n_envs: int, batched: bool) -> list[dict[str, Any]]:
    if info is None:
        return [{} for _ in range(n_envs)]
    if isinstance(info, Mapping):
        vector = batched and (n_envs > 1 or any(f"_{key}" in info for key in info))
        return [_vector_info(info, env) for env in range(n_envs)] if vector else [dict(info)]
    if len(info) != n_envs:
        raise ValueError(f"info must hold one dict for each of {n_envs} environments, but holds {len(info)}.")
    return [dict(each) for each in info]


def _vector_info(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One environment's part of a Gymnasium vector's info. Its `final_info` is merged in."""

    def has(key: str) -> bool:
        return key in info and (f"_{key}" not in info or info[f"_{key}"][env])

    own = unbatch_info(info, env)
    if has("final_obs"):
        own["final_obs"] = final_obs(info, env)
    if has("final_info"):
        final = info["final_info"]
        own |= unbatch_info(final, env) if isinstance(final, Mapping) else final[env]
    return own
