"""One compressed key of a storage, together with the same key under "next" if there is one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from math import prod

import numpy as np
import torch

from replaybank.adapters.torchrl.lanes import StreamFinder, fingerprints
from replaybank.adapters.torchrl.layout import CPU, Key
from replaybank.bank.arguments import thread_count
from replaybank.bank.indexed import Indexed
from replaybank.storage.outlet import HOST, Outlet

_NUMPY_HAS = torch.bool, torch.float16, torch.float32, torch.float64
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_DONE = ("next", "done")
_EPISODE_KEYS = (("collector", "traj_ids"), ("episode",))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The same memory. A dtype that NumPy may lack, such as bfloat16, is seen as integers."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor if tensor.dtype in _NUMPY_HAS else tensor.view(_SAME_SIZE[tensor.itemsize])).numpy()


def array_dtype(dtype: torch.dtype) -> np.dtype:
    return as_array(torch.empty(0, dtype=dtype)).dtype


def refuse_other_processes(owner: int) -> None:
    if os.getpid() != owner:
        raise RuntimeError(
            "A CompressedStorage can be written only by the process that made it, since others would not see "
            "the write. Do not pass the buffer to a multiprocess collector: extend it in your own loop."
        )


def _one_each(tensors: Mapping[Key, torch.Tensor], key: Key) -> list[int] | None:
    tensor = tensors.get(key)
    return tensor.flatten().tolist() if tensor is not None and prod(tensor.shape[1:]) == 1 else None


class Images:
    """Takes and gives tensors. `keys` has a key for each side of `stored`."""

    def __init__(self, keys: tuple[Key, ...], dtype: torch.dtype, stored: Indexed) -> None:
        self.keys = keys
        self.dtype = dtype
        self.shape = stored.shape
        self.stored = stored
        self.image_nbytes = prod(self.shape) * dtype.itemsize
        self._lanes = StreamFinder()
        self._owner = os.getpid()
        self._most_threads = thread_count(None)

    def guess_lanes(self, tensors: Mapping[Key, torch.Tensor]) -> np.ndarray:
        """Steps are matched by their images or, with no "next" image to match, by their episode."""
        steps = len(tensors[self.keys[0]])
        if len(self.keys) == 2:
            heads, tails = (fingerprints(as_array(tensors[key])) for key in self.keys)
        else:
            heads = tails = next(filter(None, (_one_each(tensors, k) for k in _EPISODE_KEYS)), [0] * steps)
        return self._lanes.assign(heads, tails, map(bool, _one_each(tensors, _DONE) or [0] * steps))

    def write(self, at: np.ndarray, lanes: np.ndarray, tensors: Mapping[Key, torch.Tensor]) -> None:
        self.stored.write(at, lanes, [as_array(tensors[key]) for key in self.keys])

    def update(self, at: np.ndarray, sides: Mapping[int, torch.Tensor]) -> None:
        refuse_other_processes(self._owner)
        self.stored.update(at, {n: as_array(x).reshape(len(at), *self.shape) for n, x in sides.items()})

    def fetch(
        self, at: np.ndarray, side: int | None = None, outlet: Outlet = HOST
    ) -> Callable[[], list[torch.Tensor]]:
        """Begin to read at positions of any shape. Later writes do not change the result."""
        pending = self.stored.fetch(at.ravel(), side, outlet)
        shape = at.shape + self.shape

        def finish() -> list[torch.Tensor]:
            arrays = pending(min(torch.get_num_threads(), self._most_threads))
            tensors = [torch.as_tensor(array.reshape(shape), device=outlet.device or CPU) for array in arrays]
            return [each if each.dtype == self.dtype else each.view(self.dtype) for each in tensors]

        return finish

    def read(self, at: np.ndarray, side: int) -> torch.Tensor:
        return self.fetch(at, side)()[0]
