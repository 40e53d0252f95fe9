"""How an observation splits into a stack of frames."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt, prod

import numpy as np

from replaybank import _core
from replaybank.codec.log import Pixels
from replaybank.storage.scaling import Scale

MAX_DEPTH = 64
_MAX_CHANNELS = 16  # a last axis no longer than this is taken to lie within a pixel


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

    @cached_property
    def compiled(self) -> _core.Layout:
        scale = _core.Scale(*self.scale, self.itemsize) if self.scale else None
        return _core.Layout(self.depth, self.frame_size, self.unit, scale)

    def cost(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> int:
        """The bytes of new frames, were each second observation stored after the first."""
        unit = self.unit * self.itemsize // self._stored_item
        return sum(
            self.frame_size * (1 if _core.slides(a, b, unit * self.depth, unit) else self.depth)
            for a, b in pairs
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
