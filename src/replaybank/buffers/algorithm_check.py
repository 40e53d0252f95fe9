"""Warns when an algorithm's `n_steps` or `gamma` has not reached the replay buffer that it is building."""

import inspect
import warnings

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def _building_algorithm() -> OffPolicyAlgorithm | None:
    # SB3 and SBX give a buffer no reference to its algorithm, so only the call stack can show it.
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_setup_model":
        frame = frame.f_back
    caller = None if frame is None else frame.f_locals.get("self")
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def warn_if_algorithm_differs(n_steps: int, gamma: float) -> None:
    """Call it from a replay buffer's constructor, with the buffer's own values."""
    model = _building_algorithm()
    if model is None or (model.n_steps == 1 and "gamma" in model.replay_buffer_kwargs):
        return
    wanted = model.n_steps if model.n_steps > 1 else n_steps
    if wanted != n_steps or (n_steps > 1 and model.gamma != gamma):
        warnings.warn(
            f"{type(model).__name__} does not pass its n_steps={model.n_steps} and gamma={model.gamma} to a "
            f"custom replay buffer, so it will train on {n_steps}-step returns"
            + (f" with gamma={gamma}" if n_steps > 1 else "")
            + f'. Pass replay_buffer_kwargs={{"n_steps": {wanted}, "gamma": {model.gamma}}}.',
            stacklevel=3,
        )
