"""Comparing and compressing observations on the device that made them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaybank._core import RICE_GROUP as GROUP
from replaybank._core import Misfit, address_of
from replaybank.device.backend import BYTE, Backend, Block, Launch, working
from replaybank.device.logs import stack_of
from replaybank.device.pages import Moves, Page
from replaybank.schema.remote import Remote
from replaybank.storage.base import Geometry
from replaybank.storage.layout import Layout
from replaybank.storage.remote_track import Codes, colours_of
from replaybank.storage.scaling import values_of

_THREADS = 128
_HEADER = 4
_NEW_KEY, _MISFIT = 2, 3  # kinds of `Note`
_STEP_COLUMNS = 7
_NOTE_BYTES = 24
_MOST_VALUES = 256 * 8  # bytes, of a scale


def _padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


class Encoder:
    """A `RemoteEncoder` for one store. The device has each environment's last observation and key."""

    def __init__(self, backend: Backend, geometry: Geometry, lock: threading.RLock) -> None:
        self._backend = backend
        self._geometry = geometry
        self._lock = lock
        self._block: Block | None = None  # the scale's values, the keys, and the last observations
        self._layout: Layout | None = None  # whose scale is there

    @property
    def nbytes(self) -> int:
        return self._block.size if self._block else 0

    def remotes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """All of them as `Remote`s, or if any is not the store's kind of array on this device, none."""
        with self._using():
            found = list(map(self._backend.find, arrays))
        geometry = self._geometry
        result = []
        for each in found:
            if each is None:
                return arrays
            block, (shape, dtype) = each
            lead = shape[: max(len(shape) - len(geometry.shape), 0)]
            if (shape, dtype) != (lead + geometry.shape, geometry.dtype):
                return arrays
            addresses = np.arange(block.address, block.address + block.size, geometry.obs_bytes).reshape(lead)
            result.append(Remote(addresses, geometry.shape, self, found))
        return result

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                if not self._backend.is_out_of_memory(error):
                    raise
                raise MemoryError(
                    f"{self._backend.device} has too little memory to compress this step, so it was not "
                    f"stored. Free some and add it again, or add it to the bank itself. {error}"
                ) from None

    def _move(self, moves: Moves, kept: object, size: int = 0) -> list[list[Any]]:
        page = Page(self._backend)
        page.move([moves], kept, page.reserve(16), (((size,), BYTE),) if size else ())
        page.open()
        return page.send((), kept)[1]

    def download(self, remote: Remote) -> np.ndarray:
        size = self._geometry.obs_bytes
        count = remote.addresses.size
        if not count:
            return np.zeros(0, self._geometry.dtype)
        moves = np.stack(
            np.broadcast_arrays(remote.addresses.ravel(), ~(size * np.arange(count)), size, 0), axis=1
        )
        with self._using():
            [[out]] = self._move(moves, remote, self._backend.rounded(count * size))
            return self._backend.download(out, count * size)[: count * size].view(self._geometry.dtype)

    def load(self, latest: np.ndarray) -> None:
        with self._using():
            keys = self._geometry.n_envs * _padded(self._geometry.obs_bytes)
            self._block = block = self._block or self._backend.allocate(_MOST_VALUES + keys + latest.nbytes)
            self._latest_at = block.address + _MOST_VALUES + keys
            self._move((address_of(latest), self._latest_at, latest.nbytes, 1), block)

    def _run(
        self, launch: Launch, layout: Layout, steps: np.ndarray, work_bytes: int, kept: object
    ) -> list[Any]:
        assert self._block is not None and self._backend.kernels is not None
        values_at = self._block.address
        page = Page(self._backend)
        if layout.scale and layout != self._layout:
            values = values_of(layout.scale, layout.itemsize)
            self._move((address_of(values), values_at, values.nbytes, 1), self._block)
            self._layout = layout
        job = np.array(
            [*stack_of(layout, *layout.matrix, values_at), self._latest_at, values_at + _MOST_VALUES, 0]
        )
        job = np.append(job, [len(steps), self._geometry.obs_bytes, colours_of(layout), work_bytes, 0])
        launch = launch._replace(job_at=page.add(job).at)
        job[8] = page.add(steps).at
        page.launches.append(working(self._backend.kernels, launch, work_bytes))
        page.open()
        return page.send((), (kept, self._block))[1][0]

    @staticmethod
    def _steps(envs: np.ndarray, sides: Sequence[Remote]) -> np.ndarray:
        steps = np.zeros((len(envs), _STEP_COLUMNS), np.int64)
        steps[:, 0] = envs
        steps[:, 1] = sides[0].addresses
        steps[:, 2] = sides[1].addresses
        return steps

    def compare(self, layout: Layout, envs: np.ndarray, sides: Sequence[Remote]) -> np.ndarray:
        count = self._backend.rounded(len(envs))
        launch = Launch("compare", count, _THREADS, 0, 0, (((count,), BYTE),))
        with self._using():
            [flags] = self._run(launch, layout, self._steps(envs, sides), 0, sides)
            return self._backend.download(flags)[: len(envs)]

    def encode(
        self, layout: Layout, envs: np.ndarray, sides: Sequence[Remote], new: np.ndarray, has_key: np.ndarray
    ) -> Codes:
        backend = self._backend
        steps = self._steps(envs, sides)
        counts = new.sum(axis=1)
        steps[:, 3:5] = new
        steps[:, 5] = counts.cumsum() - counts
        steps[:, 6] = has_key
        frames = int(counts.sum())
        padded = _padded(layout.frame_size)
        longest = padded * 10 // 8 + padded // GROUP + 8
        room = backend.rounded(max(frames, 1))
        work_bytes = (
            -(-(16 + _padded(layout.matrix[1] + GROUP) + 2 * padded + padded // 4 + longest) // 16) * 16
        )
        outs = ((room * _NOTE_BYTES,), BYTE), ((room * (longest + _HEADER),), BYTE)
        launch = Launch("encode", backend.rounded(len(envs)), _THREADS, 0, 0, outs)
        with self._using():
            notes, codes, *_ = self._run(launch, layout, steps, work_bytes, sides)
            kinds, starts, sizes = backend.download(notes).view(np.int64).reshape(-1, 3)[:frames].T
            if (kinds == _MISFIT).any():
                raise Misfit
            data = backend.download(codes, int((starts + sizes).max(initial=0)))
        return Codes(data, starts, sizes, kinds == _NEW_KEY)
