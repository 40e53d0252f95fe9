"""`add_episode`: it turns a whole episode into `Steps`, for a bank or a recorder."""

from typing import Any

import numpy as np

from replaybank import _core
from replaybank.bank import metas
from replaybank.bank.writing import forms, reuse
from replaybank.bank.writing.target import Recorded, Steps, Target
from replaybank.sampling.chain import FIRST, NO_FINAL, TRUNCATED


def _flags(steps: int, terminated: Any, truncated: Any, has_final_obs: bool) -> np.ndarray:
    flags = np.zeros(steps, np.uint8)
    ending, _ = _core.end_marks(
        forms.flags("terminated", terminated, ()), forms.flags("truncated", truncated, ())
    )
    flags[-1] = (ending[0] or TRUNCATED) | (0 if has_final_obs else NO_FINAL)
    flags[0] |= FIRST
    return flags


def _lengths(steps: int, has_final_obs: bool) -> str:
    if not has_final_obs:
        return f"With has_final_obs=False, an episode with {steps:,} rewards has {steps:,} of all else too."
    return (
        f"An episode with {steps:,} rewards has {steps + 1:,} observations, and {steps:,} of all else. If it "
        "has no final observation, pass has_final_obs=False."
    )


def add_episode(
    target: Target, obs: Any, action: Any, reward: Any, terminated: Any, truncated: Any, has_final_obs: Any,
    priority: Any, meta: Any, fields: dict[str, Any],
) -> np.ndarray:  # fmt: skip
    if not (steps := forms.length(reward)):
        raise ValueError("An episode needs at least one step, but reward is empty.")
    has_final_obs = forms.flags("has_final_obs", has_final_obs, ()).item()
    try:
        arrays = target.observation.check("obs", obs, (steps + has_final_obs,))
        columns = target.form.columns(reward, action, fields, (steps,))
    except ValueError as error:
        raise ValueError(f"{error} {_lengths(steps, has_final_obs)}") from None
    reuse.refuse_overwritten_episode(target.observation, obs)
    if not has_final_obs:  # A store keeps two sides for every transition.
        arrays = [np.concatenate([array, array[-1:]]) for array in arrays]
    text = b"{}" if meta is None else metas.encoded(meta)
    rows = Steps(
        np.full(steps, target.schema.n_envs),
        [(array[:-1], array[1:]) for array in arrays],
        columns,
        _flags(steps, terminated, truncated, has_final_obs),
        priorities=forms.given_priorities(target.is_prioritized, priority, (steps,)),
        recorded=Recorded(metas=[(steps - 1, text)] * (text != b"{}")),
    )
    return target.add(rows) + np.arange(steps)
