"""Exact, compressed replay and rollout buffers for reinforcement learning from pixels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replaybank import _extras

if TYPE_CHECKING:
    from replaybank._scores import CutScore as CutScore
    from replaybank.agent import StepAgent as StepAgent
    from replaybank.algorithms.dqn import PrioritizedDQN as PrioritizedDQN
    from replaybank.algorithms.qrdqn import PrioritizedQRDQN as PrioritizedQRDQN
    from replaybank.algorithms.sac import PrioritizedSAC as PrioritizedSAC
    from replaybank.bank.bank import Bank as Bank
    from replaybank.bank.batches import Batch as Batch
    from replaybank.bank.batches import Sequences as Sequences
    from replaybank.bank.batches import Stats as Stats
    from replaybank.bank.batches import Windows as Windows
    from replaybank.bank.chunk import Chunk as Chunk
    from replaybank.bank.episode import Episode as Episode
    from replaybank.bank.mixture import Mixture as Mixture
    from replaybank.bank.recorder import Recorder as Recorder
    from replaybank.bank.view import View as View
    from replaybank.buffers.contrib import (
        CompressedMaskableDictRolloutBuffer as CompressedMaskableDictRolloutBuffer,
    )
    from replaybank.buffers.contrib import CompressedMaskableRolloutBuffer as CompressedMaskableRolloutBuffer
    from replaybank.buffers.contrib import (
        CompressedRecurrentDictRolloutBuffer as CompressedRecurrentDictRolloutBuffer,
    )
    from replaybank.buffers.contrib import (
        CompressedRecurrentRolloutBuffer as CompressedRecurrentRolloutBuffer,
    )
    from replaybank.buffers.gpu import GpuReplayBuffer as GpuReplayBuffer
    from replaybank.buffers.gpu import GpuRolloutBuffer as GpuRolloutBuffer
    from replaybank.buffers.her import CompressedHerReplayBuffer as CompressedHerReplayBuffer
    from replaybank.buffers.replay import CompressedDictReplayBuffer as CompressedDictReplayBuffer
    from replaybank.buffers.replay import CompressedReplayBuffer as CompressedReplayBuffer
    from replaybank.buffers.rollout import CompressedDictRolloutBuffer as CompressedDictRolloutBuffer
    from replaybank.buffers.rollout import CompressedRolloutBuffer as CompressedRolloutBuffer
    from replaybank.envs.factory import make_env as make_env
    from replaybank.evaluation import eval_model as eval_model
    from replaybank.evaluation import process_outcome as process_outcome
    from replaybank.loading import load as load
    from replaybank.migration.extra_buffers import find_buffer_dtypes as find_buffer_dtypes
    from replaybank.migration.replay import from_sb3 as from_sb3
    from replaybank.migration.rollouts import compress_rollouts as compress_rollouts
    from replaybank.records import BaseRecordBuffer as BaseRecordBuffer
    from replaybank.records import DummyRecordBuffer as DummyRecordBuffer
    from replaybank.records import FramelessRecordBuffer as FramelessRecordBuffer
    from replaybank.records import RecordBuffer as RecordBuffer
    from replaybank.runs.checkpoints.callback import ResumeCallback as ResumeCallback
    from replaybank.warmup import warm_up as warm_up

# Names load on first use, so that worker processes and `replaybank --help` import only what they need.
_MODULES = {
    "_scores": ["CutScore"],
    "bank.bank": ["Bank"],
    "bank.chunk": ["Chunk"],
    "bank.recorder": ["Recorder"],
    "bank.episode": ["Episode"],
    "bank.mixture": ["Mixture"],
    "bank.batches": ["Batch", "Sequences", "Stats", "Windows"],
    "bank.view": ["View"],
    "loading": ["load"],
    "records": ["BaseRecordBuffer", "DummyRecordBuffer", "FramelessRecordBuffer", "RecordBuffer"],
}
_SB3_MODULES = {
    "agent": ["StepAgent"],
    "algorithms.dqn": ["PrioritizedDQN"],
    "algorithms.sac": ["PrioritizedSAC"],
    "buffers.gpu": ["GpuReplayBuffer", "GpuRolloutBuffer"],
    "buffers.her": ["CompressedHerReplayBuffer"],
    "buffers.replay": ["CompressedDictReplayBuffer", "CompressedReplayBuffer"],
    "buffers.rollout": ["CompressedDictRolloutBuffer", "CompressedRolloutBuffer"],
    "envs.factory": ["make_env"],
    "evaluation": ["eval_model", "process_outcome"],
    "migration.extra_buffers": ["find_buffer_dtypes"],
    "migration.replay": ["from_sb3"],
    "migration.rollouts": ["compress_rollouts"],
    "runs.checkpoints.callback": ["ResumeCallback"],
    "warmup": ["warm_up"],
}
_CONTRIB_MODULES = {
    "algorithms.qrdqn": ["PrioritizedQRDQN"],
    "buffers.contrib": [
        "CompressedMaskableDictRolloutBuffer",
        "CompressedMaskableRolloutBuffer",
        "CompressedRecurrentDictRolloutBuffer",
        "CompressedRecurrentRolloutBuffer",
    ],
}

# `import *` and `dir` leave out the names of sb3-contrib, and those of SB3 where it is not installed.
_LISTED = _MODULES | _SB3_MODULES if _extras.is_installed("stable_baselines3") else _MODULES
__all__ = sorted(name for names in _LISTED.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "datasets":
        return import_module(f"{__name__}.datasets")
    for module, names in (_MODULES | _SB3_MODULES | _CONTRIB_MODULES).items():
        if name in names:
            if module in _SB3_MODULES:
                _extras.check_installed("stable_baselines3", "sb3")
            elif module in _CONTRIB_MODULES:
                _extras.check_installed("sb3_contrib", "contrib")
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
