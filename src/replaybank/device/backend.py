"""What a framework must provide: memory on its device, a copy to it, and a place to launch kernels from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

BYTE = np.dtype(np.uint8)
Form = tuple[tuple[int, ...], np.dtype]
NOTHING: Form = (1,), BYTE
_MOST_SCRATCH = 256 << 20
_MOST_LARGE_BLOCKS = 1024


class Card(NamedTuple):
    """An NVIDIA card, as a framework uses it."""

    ordinal: int
    release: int  # of the framework's CUDA, such as 12


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    job_at: int  # in the page
    outs: tuple[Form, ...]  # up to three arrays to make for it


class Kernels(Protocol):
    shared_bytes: int  # the most that a block can have

    def launch(self, launch: Launch, stream: int, page: int, outs: list[int]) -> None: ...


def working(kernels: Kernels, launch: Launch, work_bytes: int) -> Launch:
    """A launch with two outputs, given so much working memory for each block: shared if it fits."""
    if work_bytes <= kernels.shared_bytes:
        return launch._replace(shared_bytes=work_bytes)
    blocks = min(launch.blocks, _MOST_LARGE_BLOCKS, max(_MOST_SCRATCH // work_bytes, 1))
    outs = *[*launch.outs, NOTHING][:2], ((blocks * work_bytes,), BYTE)
    return launch._replace(kernel=f"{launch.kernel}_large", blocks=blocks, outs=outs)


def too_full(device: Any, cause: object) -> MemoryError:
    return MemoryError(
        f"{device} has too little memory free. Nothing is lost: the host has every transition. Free some "
        f"memory and call again, or sample on the host. {cause}"
    )


class Block(NamedTuple):
    """Memory on the device, which stays where it is while `owner` lives."""

    owner: Any
    address: int
    size: int


class PagePart(NamedTuple):
    """An array in a page."""

    at: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Backend(ABC):
    device: Any
    card: Card | None = None
    kernels: Kernels | None = None
    packs = False  # whether arrays are copied faster from a page than from where they are

    @abstractmethod
    def put(self, array: np.ndarray) -> Any:
        """The same values on the device. The two may share their memory."""

    @abstractmethod
    def gather(self, arrays: Sequence[Any], rows: Any) -> Any:
        """These rows of the arrays, when they are joined end to end. `rows` is on the device too."""

    @abstractmethod
    def page(self, size: int) -> tuple[Any, np.ndarray]:
        """Host memory for `send`, and its bytes, which begin at a multiple of 64."""

    @abstractmethod
    def send(
        self, page: Any, parts: Sequence[PagePart], launches: Sequence[Launch], kept: object = None
    ) -> tuple[list[Any], list[list[Any]]]:
        """Copy a page to the device, and launch kernels on it in order, without waiting.

        Gives the parts and each launch's outputs, each in memory of its own. `kept` must live until the
        kernels have run.
        """

    @abstractmethod
    def allocate(self, size: int) -> Block: ...

    @abstractmethod
    def download(self, array: Any, length: int | None = None) -> np.ndarray:
        """A writable copy on the host: of the whole array, or of at least `length` entries of a vector."""

    @abstractmethod
    def find(self, array: Any) -> tuple[Block, Form] | None:
        """An array's memory, in C order, if it is an array of this framework on this device."""

    @abstractmethod
    def is_out_of_memory(self, error: BaseException) -> bool: ...

    @abstractmethod
    def refuse_recording(self) -> None:
        """As `Outlet.refuse_recording`."""

    def new_arrays(self, parts: Sequence[PagePart]) -> tuple[list[Any], list[int]]:
        """An array like each part, for a kernel to fill, and their addresses.

        There are none if `send` copies the parts out as cheaply.
        """
        return [], []

    def dtype_for(self, dtype: np.dtype) -> np.dtype:
        """The dtype that such an array has on the device."""
        return dtype

    def fitted(self, array: np.ndarray) -> np.ndarray:
        """The same values in that dtype, or a `ValueError`."""
        return array

    def rounded(self, size: int) -> int:
        """A size at least this large, for something whose size varies from call to call."""
        return size
