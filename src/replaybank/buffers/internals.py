"""All that the rest of the package may ask of a replay buffer besides its public members."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th

from replaybank.bank.owners.rows import Rows
from replaybank.bank.writing.target import Recorded
from replaybank.buffers.her import CompressedHerReplayBuffer
from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from replaybank.sampling.chain import FIRST

_CLASSES = CompressedReplayBuffer, CompressedDictReplayBuffer, CompressedHerReplayBuffer


def restorers(device: th.device | str) -> dict[str, Callable[..., Any]]:
    """By kind, the function that makes a buffer of a saved state, and of its `Rows` if those are open."""
    return {cls.KIND: partial(cls._restored, th.device(device)) for cls in _CLASSES}


def takes_coded(buffer: Any) -> bool:
    """Whether `add_coded` stores what the buffer's own `add` would."""
    is_ours = getattr(buffer.add, "__func__", None) is CompressedReplayBuffer.add
    return is_ours and buffer.compression_method == "auto" and not buffer.optimize_memory_usage


def add_coded(
    buffer: CompressedReplayBuffer, sides: list[Any], flags: np.ndarray, columns: Sequence[np.ndarray]
) -> None:
    """Store whole steps from a chunk. `columns` are their actions, rewards, dones and timeouts."""
    if buffer._claimed:
        buffer._settle_claims()
    action, reward, done, timeouts = columns
    steps = buffer._arrays.steps(sides, action, reward, done, timeouts & buffer.handle_timeout_termination)
    buffer._rows.add(steps._replace(flags=steps.flags | flags & FIRST, recorded=Recorded(infers=True)))


def rows_of(buffer: CompressedReplayBuffer) -> Rows:
    return buffer._rows


def save_folder(buffer: CompressedReplayBuffer, folder: Path, earlier: Sequence[Path]) -> None:
    """Save a buffer as a folder of pieces. Those that an `earlier` folder has are linked, not written."""
    buffer._rows.save_folder(buffer._state, folder, earlier)
