"""Resets some environments of a wrapped Gymnasium vector, and keeps the wrappers' state for the others.

SB3 restarts an episode in the step that ends it, so `GymnasiumVecEnv` resets a finished environment through
`reset_mask`. A next-step vector's own loop never does that, and most wrappers treat it as a full reset.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import (
    DictInfoToList,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
)

from replaybank.envs.lives import playing_on

# The arrays, one row for each environment, that Gymnasium's wrappers clear in every row on a partial reset.
_STATE = {
    NormalizeReward: ("accumulated_reward",),
    RecordEpisodeStatistics: ("episode_returns", "episode_lengths", "episode_start_times"),
}


def wrappers_of(env: VectorEnv) -> list[VectorWrapper]:
    """The wrappers around a vector, from the outermost to the innermost."""
    return [env, *wrappers_of(env.env)] if isinstance(env, VectorWrapper) else []


def check_wrappers(env: VectorEnv, mode: AutoresetMode) -> None:
    """Refuse the wrappers that cannot work behind `GymnasiumVecEnv`."""
    for wrapper in wrappers_of(env):
        name = type(wrapper).__name__
        if isinstance(wrapper, DictInfoToList):
            raise ValueError(f"Remove {name}: GymnasiumVecEnv turns the vector's info into a list itself.")
        if mode is AutoresetMode.SAME_STEP:
            continue
        if isinstance(wrapper, NormalizeObservation) and env.num_envs > 1:
            raise ValueError(
                f"The vector wrapper {name} cannot reset one environment alone, which SB3 needs. Remove it, "
                "and wrap the GymnasiumVecEnv in SB3's VecNormalize."
            )
        if mode is AutoresetMode.NEXT_STEP and not _is_gymnasiums(type(wrapper).step):
            raise ValueError(
                f"{name} has its own step(), which would not see the reset step that follows each episode in "
                "Gymnasium's next-step mode, so any state that it keeps would go wrong. Build the vector "
                "with autoreset_mode='SameStep' or 'Disabled', or subclass Gymnasium's "
                "VectorObservationWrapper, VectorRewardWrapper or VectorActionWrapper."
            )


def reset_some(env: VectorEnv, mode: AutoresetMode, mask: np.ndarray, *, finished: bool) -> tuple[Any, dict]:
    """Reset the environments in `mask`. Their episodes have `finished`, or else are being abandoned."""
    before = [(wrapper, _state(wrapper)) for wrapper in wrappers_of(env)]
    with playing_on(env.unwrapped) if finished else nullcontext():
        result = env.reset(options={"reset_mask": mask.copy()})
    for wrapper, state in before:
        restored = ~mask
        if finished and isinstance(wrapper, NormalizeReward):
            # As in Gymnasium's own loop: a reset step leaves its running return alone, and a loop with
            # autoreset disabled makes this very call.
            restored = np.full_like(mask, mode is AutoresetMode.NEXT_STEP)
        for name, old in state.items():
            new: Any = getattr(wrapper, name, None)
            if any(isinstance(wrapper, cls) and name in names for cls, names in _STATE.items()):
                new[restored] = old[restored]
                if not finished and isinstance(wrapper, NormalizeReward):
                    new[mask] = 0  # In Gymnasium 1.2, its `reset` clears nothing.
            elif finished and mode is AutoresetMode.NEXT_STEP and _differs(old, new, ~mask):
                raise RuntimeError(
                    f"{type(wrapper).__name__} changed its {name!r} for every environment when only some "
                    "were reset, so its results would be wrong. Build the vector with "
                    "autoreset_mode='SameStep'."
                )
    return result


def _is_gymnasiums(definition: Any) -> bool:
    return definition.__module__.startswith("gymnasium.")


def _state(wrapper: VectorWrapper) -> dict[str, np.ndarray]:
    """Copies of the arrays that `reset` may wrongly clear. For a custom `reset`, that is any of them."""
    names = [name for cls, known in _STATE.items() if isinstance(wrapper, cls) for name in known]
    arrays = {name: getattr(wrapper, name) for name in names}
    if not _is_gymnasiums(type(wrapper).reset):
        arrays = vars(wrapper)
    rows = (wrapper.num_envs,)
    return {name: a.copy() for name, a in arrays.items() if isinstance(a, np.ndarray) and a.shape[:1] == rows}


def _differs(old: np.ndarray, new: Any, rows: np.ndarray) -> bool:
    return np.shape(new) != old.shape or np.asarray(new)[rows].tobytes() != old[rows].tobytes()
