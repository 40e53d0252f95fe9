"""`add_episode`: it turns a whole episode into `Steps`, for a bank or a recorder."""

from typing import Any

import numpy as np

from replaybank import _core
from replaybank.bank.bookkeeping import metas
from replaybank.bank.writing import discounts, forms, reuse
from replaybank.bank.writing.target import Recorded, Steps, Target
from replaybank.sampling.chain import FIRST, NO_FINAL, TRUNCATED


class _Following:
    """`array[1:]` and then its last row again, since a store keeps two sides for every transition.

    Only the slice that ends with that row is copied.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self._array))
        rows = self._array[start + 1 : stop + 1]
        return rows if stop < len(self._array) else np.concatenate([rows, self._array[-1:]])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.copy()

    def copy(self) -> np.ndarray:
        return self[:]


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
    priority: Any, meta: Any, discount: Any, fields: dict[str, Any],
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
    text = b"{}" if meta is None else metas.encoded(meta)
    rows = Steps(
        np.full(steps, target.schema.n_envs),
        [(array[:-1], array[1:]) if has_final_obs else (array, _Following(array)) for array in arrays],
        columns,
        _flags(steps, terminated, truncated, has_final_obs),
        priorities=forms.given_priorities(target.is_prioritized, priority, (steps,)),
        recorded=Recorded(metas=[(steps - 1, text)] * (text != b"{}")),
    )
    with target.writing:
        columns += discounts.column(target, discount, (steps,))  # which is the list that `rows` has
        return target.add(rows) + np.arange(steps)
