"""Finds a model's schedules, which cannot advance unless the length of training is known."""

from typing import Any

import numpy as np
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

_NAMES = {"lr_schedule": "learning_rate", "exploration_schedule": "exploration rate"}
# A warm-up or a cycle may end where it began, so the two ends are not enough.
_PROGRESS = np.linspace(1, 0, 1010).tolist()


def refuse_schedules(model: Any, fix: str) -> None:
    """Refuse a model with any value that depends on the progress of training. `fix` says how to give that."""
    schedules = {
        name: value
        for name, value in vars(model).items()
        if isinstance(value, FloatSchedule | LinearSchedule)
    }
    for name in dir(model):
        if name.endswith("_schedule") and not name.startswith("_") and callable(getattr(model, name)):
            schedules[name] = getattr(model, name)
    changing = [
        _NAMES.get(name, name.removesuffix("_schedule"))
        for name, schedule in schedules.items()
        if len(set(map(schedule, _PROGRESS))) > 1
    ]
    if changing:
        raise ValueError(
            f"{type(model).__name__} has a schedule for its {' and '.join(sorted(changing))}, which would "
            f"never advance, because the length of training is not known. {fix}"
        )
