"""Ray: one bank shared among many actors and learners, and workers for SB3. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replaybank import _extras

if TYPE_CHECKING:
    from replaybank.adapters.ray.shared.shard import Shard as Shard
    from replaybank.adapters.ray.shared.shared_bank import SharedBank as SharedBank
    from replaybank.adapters.ray.shared.writer import Writer as Writer
    from replaybank.adapters.ray.workers import Workers as Workers
    from replaybank.envs.supervised import WorkerError as WorkerError

_MODULES = {"Shard": "shared.shard", "SharedBank": "shared.shared_bank", "Writer": "shared.writer"}
_SB3_MODULES = {"WorkerError": "worker_pool", "Workers": "workers"}

__all__ = sorted(_MODULES | _SB3_MODULES if _extras.is_installed("stable_baselines3") else _MODULES)


def __getattr__(name: str) -> Any:
    module = (_MODULES | _SB3_MODULES).get(name)
    if module is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _SB3_MODULES:
        _extras.check_installed("stable_baselines3", "sb3")
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
