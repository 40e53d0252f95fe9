"""Exact, compressed replay and rollout buffers for Stable-Baselines3, and the tools that fill them."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaybank.agent import StepAgent as StepAgent

# Names load on first use, so that worker processes and `replaybank --help` import only what they need.
_MODULES = {
    "agent": ["StepAgent"],
    "algorithms.dqn": ["PrioritizedDQN"],
    "algorithms.sac": ["PrioritizedSAC"],
    "buffers.compat": ["find_buffer_dtypes"],
    "buffers.convert": ["from_sb3"],
    "buffers.her": ["CompressedHerReplayBuffer"],
    "buffers.loading": ["load"],
    "buffers.record": ["BaseRecordBuffer", "DummyRecordBuffer", "FramelessRecordBuffer", "RecordBuffer"],
    "buffers.replay": ["CompressedDictReplayBuffer", "CompressedReplayBuffer"],
    "buffers.rollout": ["CompressedDictRolloutBuffer", "CompressedRolloutBuffer"],
    "buffers.swap": ["compress_rollouts"],
    "envs.factory": ["make_env"],
    "evaluation": ["eval_model", "process_outcome"],
    "warmup": ["warm_up"],
}
# These need sb3-contrib, so `import *` and `dir` leave them out.
_CONTRIB_MODULES = {
    "algorithms.qrdqn": ["PrioritizedQRDQN"],
    "buffers.contrib": [
        "CompressedMaskableDictRolloutBuffer",
        "CompressedMaskableRolloutBuffer",
        "CompressedRecurrentDictRolloutBuffer",
        "CompressedRecurrentRolloutBuffer",
    ],
}

__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return version(__name__)
    for module, names in (_MODULES | _CONTRIB_MODULES).items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
