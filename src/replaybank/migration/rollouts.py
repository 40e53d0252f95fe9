"""Giving a model that is already built one of our rollout buffers."""

from importlib import import_module
from typing import Any, TypeVar

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from replaybank.buffers import rollout

Model = TypeVar("Model", bound=OnPolicyAlgorithm)


def compress_rollouts(model: Model, **options: Any) -> Model:
    """Replace an on-policy model's rollout buffer with our version of it.

    RecurrentPPO needs this after it is built and after each `load`, because it takes no buffer class.

    :param model: an on-policy algorithm of SB3 or sb3-contrib
    :param options: further arguments of `CompressedRolloutBuffer`, such as `threads`
    :returns: the same model
    :raises ValueError: if the model has no rollout buffer, or one that is not from SB3 or sb3-contrib

    Example::

        model = compress_rollouts(PPO("MlpPolicy", "CartPole-v1"))
    """
    if not isinstance(model, OnPolicyAlgorithm):
        raise ValueError(
            f"{type(model).__name__} has no rollout buffer. Pass it our replay_buffer_class instead."
        )
    old = model.rollout_buffer
    if isinstance(old, rollout.CompressedRollouts) and not options:
        return model
    buffers = [cls for cls in type(old).__mro__ if issubclass(cls, RolloutBuffer)]
    theirs = next(cls for cls in buffers if not issubclass(cls, rollout.CompressedRollouts))
    package = theirs.__module__.partition(".")[0]
    module = import_module("replaybank.buffers.contrib") if package == "sb3_contrib" else rollout
    if package not in ("sb3_contrib", "stable_baselines3"):
        raise ValueError(
            f"The model's {theirs.__name__} is not one of SB3's, so swapping it would lose its behaviour."
        )
    if hasattr(old, "hidden_state_shape"):
        options["hidden_state_shape"] = old.hidden_state_shape
    ours = getattr(module, f"Compressed{theirs.__name__}")
    settings = {name: getattr(old, name) for name in ("device", "gae_lambda", "gamma", "n_envs")}
    model.rollout_buffer = ours(
        old.buffer_size, old.observation_space, old.action_space, **settings, **options
    )
    return model
