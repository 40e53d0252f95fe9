"""torch's devices."""

import re
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch

from replaybank.device.backend import Backend, Block, Card, Form, Launch, Part

# Only CUDA's allocator has an error class of its own.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|Invalid buffer size")
_NUMPY_DTYPES = "u1", "f4", "?", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f8"


def find_device(name: torch.device | str) -> torch.device:
    """The device that was asked for. Unlike SB3's `get_device`, this never falls back to the CPU."""
    try:
        device = torch.empty(1, device=torch.device(name)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each back end has its own
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(
            f"Cannot use the device {name!r}: torch {torch.__version__} does not have it here ({cause}). "
            'Name one that it has, such as "cpu", "cuda", "cuda:1" or "mps".'
        ) from error
    if device.type == "meta":
        raise ValueError("Cannot use the device 'meta', which holds no data. Name a real device.")
    return device


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def aligned_tensor(array: np.ndarray) -> torch.Tensor:
    """Floats may go straight into a matrix product, whose rounding can depend on their alignment."""
    tensor = torch.from_numpy(array)
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


class TorchBackend(Backend):
    """Memory is freed in the order of the current stream, so nothing has to be kept alive for a kernel."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.packs = self._is_cuda = device.type == "cuda"
        if self._is_cuda and torch.version.cuda:  # else it may be AMD's
            self.card = Card(device.index, int(torch.version.cuda.partition(".")[0]))

    def put(self, array: np.ndarray) -> torch.Tensor:
        if self.device.type != "cpu":
            return torch.from_numpy(array).to(self.device)
        return (
            aligned_tensor(array)
            if array.dtype.char == "f" and array.shape[1:] not in ((), (1,))
            else torch.from_numpy(array)
        )

    def concatenate(self, arrays: Sequence[Any]) -> torch.Tensor:
        return torch.cat(list(arrays))

    def page(self, size: int) -> tuple[torch.Tensor, np.ndarray]:
        # torch does not hand out a pinned block again until its copy to the device is done.
        page = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        return page, page.numpy()

    def send(
        self, page: torch.Tensor, parts: Sequence[Part], launches: Sequence[Launch], kept: object = None
    ) -> tuple[list[Any], list[list[Any]]]:
        device, results = self.device, []
        sent = page.to(device, non_blocking=True)
        for launch in launches:
            assert self.kernels is not None
            results.append(
                [torch.empty(shape, dtype=_torch_dtype(dtype), device=device) for shape, dtype in launch.outs]
            )
            stream = torch.cuda.current_stream(device).cuda_stream if self._is_cuda else 0
            self.kernels.launch(launch, stream, sent.data_ptr(), [each.data_ptr() for each in results[-1]])
        # Views would share one count of in-place changes, which autograd checks, and be saved all together.
        storage, arrays = sent.untyped_storage(), []
        for at, shape, dtype in parts:
            own = storage[at : at + prod(shape) * dtype.itemsize]
            arrays.append(torch.empty(0, dtype=_torch_dtype(dtype), device=device).set_(own, 0, shape))  # type: ignore[call-overload]
        return arrays, results

    def allocate(self, size: int) -> Block:
        tensor = torch.empty(size, dtype=torch.uint8, device=self.device)
        return Block(tensor, tensor.data_ptr(), size)

    def download(self, array: torch.Tensor, length: int | None = None) -> np.ndarray:
        wanted = array if length is None else array[:length]
        return (
            torch.empty(wanted.shape, dtype=wanted.dtype, device="cpu", pin_memory=self._is_cuda)
            .copy_(wanted)
            .numpy()
        )

    def find(self, array: Any) -> tuple[Block, Card, Form] | None:
        if not (
            isinstance(array, torch.Tensor) and array.device == self.device and array.layout == torch.strided
        ):
            return None
        for dtype in map(np.dtype, _NUMPY_DTYPES):
            if _torch_dtype(dtype) == array.dtype:
                tensor = array.detach().resolve_neg().contiguous()
                return Block(tensor, tensor.data_ptr(), tensor.nbytes), (tuple(tensor.shape), dtype)
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
