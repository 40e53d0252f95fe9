"""All of a buffer's stores on one device, and what happens when it runs out of memory."""

import re
from collections.abc import Sequence

import numpy as np
import torch as th

from replaybank.storage.base import Store
from replaybank.storage.device.frames import FrameMirror
from replaybank.storage.device.plain import PlainMirror
from replaybank.storage.frames import FrameStore
from replaybank.storage.plain import PlainStore

# Only CUDA's allocator has an error class of its own.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|Invalid buffer size")
_ALIGNMENT = 256


def _mirror(store: Store, device: th.device) -> FrameMirror | PlainMirror:
    if isinstance(store, FrameStore):
        return FrameMirror(store, device)
    assert isinstance(store, PlainStore)
    return PlainMirror(store, device)


def _own_start(tensor: th.Tensor) -> th.Tensor:
    """Floats may go straight into a matrix product, whose rounding can depend on their alignment."""
    shifted = tensor.is_floating_point() and tensor.storage_offset() * tensor.itemsize % _ALIGNMENT
    return tensor.clone() if shifted else tensor


class Mirrors:
    """Holds nothing on the device until the first read. Use it under the lock of the stores' owner."""

    def __init__(self, stores: Sequence[Store], device: th.device) -> None:
        self._stores, self.device = stores, device
        self._dtypes = [th.from_numpy(np.empty(0, store.geometry.dtype)).dtype for store in stores]
        self.clear()

    def clear(self) -> None:
        """Give the device's memory back. Call it whenever the stores are cleared."""
        self._mirrors: list[FrameMirror | PlainMirror] = []

    @property
    def nbytes(self) -> int:
        return sum(mirror.nbytes for mirror in self._mirrors)

    def read(self, places: np.ndarray, count: int, target: th.device | str) -> list[list[th.Tensor]]:
        """For each store of `count` transitions, a tensor on `target` for each column of `places`."""
        # A pool made in inference mode could not be written outside it.
        with th.inference_mode(False):
            # A pool that grows needs its old and its new size at once. Built afresh, it may still fit.
            for _ in range(2):
                try:
                    return self._read(places, count, target)
                except BaseException as error:
                    self.clear()  # it may have stopped halfway through an update
                    if not (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
                        raise
                    cause = str(error)  # the error itself would keep the tensors alive
        raise MemoryError(
            f"{self.device} has too little memory for this buffer and a batch of {len(places):,}. "
            "Nothing is lost: the host has every transition. Free some memory and sample again, or set "
            f"buffer.storage_device = None to sample on the host. torch said: {cause}"
        )

    def _read(self, places: np.ndarray, count: int, target: th.device | str) -> list[list[th.Tensor]]:
        self._mirrors = self._mirrors or [_mirror(store, self.device) for store in self._stores]
        results = []
        for store, mirror, dtype in zip(self._stores, self._mirrors, self._dtypes, strict=True):
            sides = (
                mirror.read(places, count).to(target).view(dtype).view(*places.T.shape, *store.geometry.shape)
            )
            results.append([_own_start(side) for side in sides.unbind()])
        return results
