"""Finding the model that is building a replay buffer, adding to one, or training on one.

SB3 and SBX pass `n_steps` and `gamma` only to their own n-step buffer, and give a buffer no reference to its
model. So only the call stack can show it.
"""

import inspect
from functools import partial

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def _model_in(method: str) -> OffPolicyAlgorithm | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(
            model := frame.f_locals.get("self"), OffPolicyAlgorithm
        ):
            return model
        frame = frame.f_back
    return None


building = partial(_model_in, "_setup_model")
adding = partial(_model_in, "_store_transition")
training = partial(_model_in, "train")
