"""torch's devices."""

import re
import weakref
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch

from replaybank.device.backend import Backend, Block, Card, Form, Launch, PagePart, too_full
from replaybank.storage.tracing import recorded

_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation, and HIP's code too
# The allocators of the CPU and of MPS raise a bare RuntimeError, as CUDA's runtime does in older releases.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|Invalid buffer size")
_NUMPY_DTYPES = "u1", "f4", "?", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f8"
# Few of torch's operations take the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    if (code := getattr(error, "error_code", None)) is not None:  # an AcceleratorError
        return code == _ALLOCATION_FAILED
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def find_device(name: torch.device | str) -> torch.device:
    """The device that was asked for. Unlike SB3's `get_device`, this never falls back to the CPU."""
    try:
        device = torch.empty(1, device=torch.device(name)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each back end has its own
        if is_out_of_memory(error):
            raise too_full(name, error) from None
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
    """Memory is freed in the order of the streams that use it, so nothing is kept alive for a kernel."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.packs = self._is_cuda = device.type == "cuda"
        if self._is_cuda and torch.version.cuda:  # else it may be AMD's
            self.card = Card(device.index, int(torch.version.cuda.partition(".")[0]))
        self._stream: torch.cuda.Stream | None = None  # the one that last used the blocks
        self._blocks: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def put(self, array: np.ndarray) -> torch.Tensor:
        if self.device.type != "cpu":
            return torch.from_numpy(array).to(self.device)
        return (
            aligned_tensor(array)
            if array.dtype.char == "f" and array.shape[1:] not in ((), (1,))
            else torch.from_numpy(array)
        )

    def gather(self, arrays: Sequence[Any], rows: torch.Tensor) -> torch.Tensor:
        dtype = arrays[0].dtype
        joined = torch.cat([array.view(_SIGNED.get(dtype, dtype)) for array in arrays])
        return joined.index_select(0, rows).view(dtype)

    def page(self, size: int) -> tuple[torch.Tensor, np.ndarray]:
        # torch does not hand out a pinned block again until its copy to the device is done.
        page = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        return page, page.numpy()

    def _follow_stream(self) -> int:
        """The current stream's handle. If it has changed, the new one goes on from where the last was."""
        if not self._is_cuda:
            return 0
        stream = torch.cuda.current_stream(self.device)
        if self._stream is not None and self._stream.cuda_stream != stream.cuda_stream:
            stream.wait_stream(self._stream)
            for block in self._blocks.values():
                block.record_stream(stream)
        self._stream = stream
        return stream.cuda_stream

    def _launch(self, page: torch.Tensor, launch: Launch, stream: int) -> list[torch.Tensor]:
        assert self.kernels is not None
        outs = [
            torch.empty(shape, dtype=_torch_dtype(dtype), device=self.device) for shape, dtype in launch.outs
        ]
        self.kernels.launch(launch, stream, page.data_ptr(), [each.data_ptr() for each in outs])
        return outs

    def _copy_out(self, page: torch.Tensor, part: PagePart) -> torch.Tensor:
        """A slice would keep the whole page alive, and torch could neither share it nor record its stream."""
        own = page[part.at : part.at + prod(part.shape) * part.dtype.itemsize]
        return (
            own.view(_torch_dtype(part.dtype)).view(part.shape).to(self.device, non_blocking=True, copy=True)
        )

    def send(
        self, page: torch.Tensor, parts: Sequence[PagePart], launches: Sequence[Launch], kept: object = None
    ) -> tuple[list[Any], list[list[Any]]]:
        results = []
        if launches:
            stream = self._follow_stream()
            page = page.to(self.device, non_blocking=True)
            results = [self._launch(page, launch, stream) for launch in launches]
        return [self._copy_out(page, part) for part in parts], results

    def allocate(self, size: int) -> Block:
        self._follow_stream()
        tensor = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._blocks[id(tensor)] = tensor
        return Block(tensor, tensor.data_ptr(), size)

    def new_arrays(self, parts: Sequence[PagePart]) -> tuple[list[Any], list[int]]:
        device = self.device
        tensors = [torch.empty(shape, dtype=_torch_dtype(dtype), device=device) for _, shape, dtype in parts]
        return tensors, [tensor.data_ptr() for tensor in tensors]

    def download(self, array: torch.Tensor, length: int | None = None) -> np.ndarray:
        wanted = array if length is None else array[:length]
        return (
            torch.empty(wanted.shape, dtype=wanted.dtype, device="cpu", pin_memory=self._is_cuda)
            .copy_(wanted)
            .numpy()
        )

    def find(self, array: Any) -> tuple[Block, Form] | None:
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
        return is_out_of_memory(error)

    def refuse_recording(self) -> None:
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            raise recorded("while a CUDA graph is captured")
        if torch.jit.is_tracing():
            raise recorded("inside torch.jit.trace")
