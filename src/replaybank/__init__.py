"""Exact, compressed replay and rollout buffers for Stable-Baselines3, and the tools that fill them."""

from importlib import import_module
from typing import Any

# Names load on first use, so that worker processes and `replaybank --help` import only what they need.
_EXPORTS = {
    "StepAgent": "agent",
    "eval_model": "evaluation",
    "make_env": "envs.factory",
    "process_outcome": "evaluation",
    "warm_up": "warmup",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
