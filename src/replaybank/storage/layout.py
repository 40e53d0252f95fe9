"""How an observation splits into a stack of frames."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt, prod

import numpy as np

from replaybank.codec.log import Pixels
from replaybank.codec.machine import copy, equal, inline, kernel
from replaybank.storage.scaling import Scale, narrowed

MAX_DEPTH = 64
_BYTE = np.dtype(np.uint8)
_MAX_CHANNELS = 16  # a last axis no longer than this is taken to lie within a pixel


@inline
def _weave_as(target: np.ndarray, source: np.ndarray, depth: int, unit: int, together: bool) -> None:
    units = len(source) // (depth * unit)
    for i in range(units):
        for frame in range(depth):
            woven, apart = (i * depth + frame) * unit, (frame * units + i) * unit
            copy(target, woven if together else apart, source, apart if together else woven, unit)


@inline
def _weave_any(target: np.ndarray, source: np.ndarray, depth: int, unit: int, together: bool) -> None:
    # With constants for the common cases, the compiler turns the small copies into moves and shuffles.
    if unit == 1 and depth == 4:
        _weave_as(target, source, 4, 1, together)
    elif unit == 1:
        _weave_as(target, source, depth, 1, together)
    elif unit == 3:
        _weave_as(target, source, depth, 3, together)
    elif unit == 4:
        _weave_as(target, source, depth, 4, together)
    else:
        _weave_as(target, source, depth, unit, together)


@kernel
def _interleave(stacks: np.ndarray, rows: np.ndarray, spare: np.ndarray, depth: int, unit: int) -> None:
    for row in rows:
        copy(spare, 0, stacks[row], 0, stacks.shape[1])
        _weave_any(stacks[row], spare[0], depth, unit, True)


@kernel
def _separate(target: np.ndarray, source: np.ndarray, depth: int, unit: int) -> None:
    for row in range(len(source)):
        _weave_any(target[row], source[row], depth, unit, False)


@kernel
def _slides(before: np.ndarray, after: np.ndarray, span: int, shift: int) -> bool:
    """Whether, within every `span` bytes, `after` is `before` moved `shift` bytes towards the start."""
    for at in range(0, len(before), span):  # noqa: SIM110 (Numba has no generators)
        if not equal(before, at + shift, after, at, span - shift):
            return False
    return True


def as_bytes(batch: np.ndarray) -> np.ndarray:
    """One row of bytes for each observation, in C order."""
    if not batch.flags.c_contiguous:
        pixels = batch.transpose(0, 2, 3, 1) if batch.ndim == 4 else batch
        if pixels.flags.c_contiguous:  # as VecTransposeImage leaves it; NumPy's copy is many times slower
            planes = np.empty((len(batch), batch[0].nbytes), np.uint8)
            _separate(planes, as_bytes(pixels), batch.shape[1], batch.itemsize)
            return planes
        batch = np.ascontiguousarray(batch)
    rows = batch.reshape(len(batch), -1 if len(batch) else 1)
    return rows if rows.dtype is _BYTE else rows.view(_BYTE)


def in_c_order(batch: np.ndarray) -> np.ndarray:
    return batch if batch.flags.c_contiguous else as_bytes(batch).view(batch.dtype).reshape(batch.shape)


@dataclass(frozen=True)
class Layout:
    """`depth` frames, oldest first, along the first axis of `shape` or along its last.

    With a `scale`, the items are floats of which each is stored as one byte.
    """

    shape: tuple[int, ...]
    itemsize: int
    depth: int = 1
    last_axis: bool = False
    scale: Scale | None = None

    @cached_property
    def _stored_item(self) -> int:
        return 1 if self.scale else self.itemsize

    @cached_property
    def stack_size(self) -> int:
        """The bytes of an observation as it is stored."""
        return prod(self.shape) * self._stored_item

    @cached_property
    def frame_size(self) -> int:
        return self.stack_size // self.depth

    @cached_property
    def unit(self) -> int:
        """The bytes of one frame that lie together in an observation."""
        return self.shape[-1] * self._stored_item // self.depth if self.last_axis else self.frame_size

    @cached_property
    def _frame_shape(self) -> tuple[int, ...]:
        """Without axes of length 1."""
        dims = list(self.shape)
        dims[-1 if self.last_axis else 0] //= self.depth
        return tuple(n for n in dims if n > 1)

    @cached_property
    def pixels(self) -> Pixels:
        dims = self._frame_shape
        if len(dims) > 2 and dims[-1] <= _MAX_CHANNELS:
            return Pixels(dims[-1] * self._stored_item)
        planar = len(dims) == 3 and dims[0] == 3 and self._stored_item == 1
        return Pixels(3, planar=True) if planar else Pixels(self._stored_item)

    @cached_property
    def matrix(self) -> tuple[int, int]:
        """A frame's height and width in bytes, such that rows of pixels stay rows."""
        dims = list(self._frame_shape)
        if len(dims) > 2 and dims[-1] <= _MAX_CHANNELS:
            dims[-2:] = [dims[-2] * dims[-1]]
        if len(dims) > 1:
            return prod(dims[:-1]), dims[-1] * self._stored_item
        count = prod(dims)
        height = next(n for n in range(isqrt(count), 0, -1) if count % n == 0)
        return height, count // height * self._stored_item

    def split(self, observations: np.ndarray) -> np.ndarray:
        """Rows of observation bytes, as they are stored: each frame's bytes together.

        Raises `scaling.Misfit` if a value is not on the scale.
        """
        if self.scale:
            observations = narrowed(observations, self.itemsize, self.scale)
        if not self.last_axis:
            return observations
        stacks = np.empty_like(observations)
        _separate(stacks, observations, self.depth, self.unit)
        return stacks

    def join(self, stacks: np.ndarray, rows: np.ndarray) -> None:
        """Undo the reordering of `split` in the given rows, in place."""
        if self.last_axis:
            _interleave(stacks, rows, np.empty_like(stacks[:1]), self.depth, self.unit)

    def cost(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> int:
        """The bytes of new frames, were each second observation stored after the first."""
        unit = self.unit * self.itemsize // self._stored_item
        return sum(
            self.frame_size * (1 if _slides(a, b, unit * self.depth, unit) else self.depth) for a, b in pairs
        )

    def alternatives(self) -> list["Layout"]:
        """Every layout of this shape."""
        axes = [(False, self.shape[0]), (True, self.shape[-1])][: len(self.shape)]
        return [replace(self, depth=1, last_axis=False)] + [
            replace(self, depth=depth, last_axis=last_axis)
            for last_axis, length in axes
            for depth in range(2, min(length, MAX_DEPTH) + 1)
            if length % depth == 0
        ]
