"""A tensor that is a view of stored images: it shows later writes, and can be written to.

TorchRL's storage gives views of all its keys, and so must this one, or a change would reach only some keys.
A view's `window` is a meta tensor, whose strides and offset count the elements of all the images as if they
lay in one plain tensor. Torch itself then works out which operations give a view, and of what.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from replaybank.adapters.torchrl.images import Images
from replaybank.adapters.torchrl.layout import CPU
from replaybank.adapters.torchrl.lazy import Lazy
from replaybank.adapters.torchrl.positions import gives_view, is_basic, positions, window, with_integers

# These are tried on the window first, which decodes nothing. Any other view is noticed after decoding.
_MAY_GIVE_VIEWS = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze",
    "expand", "expand_as", "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "T", "mT",
    "select", "narrow", "unbind", "split", "split_with_sizes", "chunk", "tensor_split", "unfold",
    "detach", "data", "contiguous",
}  # fmt: skip
_RESHAPE_IN_PLACE = {
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "resize_",
    "resize_as_", "set_",
}  # fmt: skip


def _shares_memory(result: Any, tensor: torch.Tensor) -> bool:
    dense = (x for x in tree_leaves(result) if type(x) is torch.Tensor and x.layout == torch.strided)
    return any(each.untyped_storage() is tensor.untyped_storage() for each in dense)


class LazyImages(Lazy):
    """Some of the elements of one side of the images."""

    _images: Images
    _side: int
    _window: torch.Tensor

    def __new__(cls, images: Images, side: int, shown: torch.Tensor) -> Any:
        tensor: Any = torch.Tensor._make_wrapper_subclass(
            cls, shown.shape, shown.stride(), shown.storage_offset(), dtype=shown.dtype, device=CPU
        )
        tensor._images = images
        tensor._side = side
        tensor._window = shown
        return tensor

    def _steps(self) -> tuple[torch.Tensor, list[int]]:
        """A window of the steps that it touches, and which of its own dimensions that window has.

        If a dimension runs from one image into the next, as after `flatten`, the steps are one range.
        """
        shape = self._window.shape
        strides = self._window.stride()
        size = self._image_size()
        first, start = divmod(int(self._window.storage_offset()), size)
        every = window([self._images.stored.size])
        outer = [d for d, stride in enumerate(strides) if stride and stride % size == 0]
        reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        if start + sum(each for d, each in enumerate(reach) if d not in outer) >= size:
            return every[first : first + (start + sum(reach)) // size + 1], []
        return every.as_strided([shape[d] for d in outer], [strides[d] // size for d in outer], first), outer

    def _image_size(self) -> int:
        return self._images.image_nbytes // self._window.itemsize

    def _part(self, images: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
        """A view of decoded images, which begins where this view does in the first of them."""
        elements = images.view(-1).view(self._window.dtype)
        return elements.as_strided(shape, strides, self._window.storage_offset() % self._image_size())

    def _strides(self, steps: tuple[int, ...]) -> list[int]:
        """Of decoded images, for their leading dimensions."""
        return [stride * self._image_size() for stride in window(steps).stride()]

    def _whole(self, images: torch.Tensor, steps: torch.Tensor, outer: list[int]) -> torch.Tensor:
        packed = dict(zip(outer, self._strides(steps.shape), strict=False))
        strides = [packed.get(d, stride) for d, stride in enumerate(self._window.stride())]
        return self._part(images, self._window.shape, strides)

    def decoded(self) -> torch.Tensor:
        if not self._window.numel():
            return torch.empty_like(self._window, device=CPU)
        steps, outer = self._steps()
        return self._whole(self._images.read(positions(steps), self._side), steps, outer)

    def changed(self, values: torch.Tensor) -> None:
        if not self._window.numel():
            return
        steps, outer = self._steps()
        at = positions(steps)
        if outer == list(range(len(outer))) and self._is_whole_images(len(outer), at.size):
            images = values.contiguous().view(-1).view(self._images.dtype)
        else:
            images = self._images.read(at, self._side)
            self._whole(images, steps, outer).copy_(values)
        self._images.update(at.ravel(), {self._side: images})

    def _is_whole_images(self, leading: int, count: int) -> bool:
        is_in_order = self._window[(0,) * leading].is_contiguous()
        return is_in_order and self._window.numel() == count * self._image_size()

    def _as_view(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of `func` if, on a plain storage, it would be a view. Otherwise NotImplemented."""
        result = func(self._window, *args, **kwargs)
        if not _shares_memory(result, self._window):
            return NotImplemented
        if any(self._images.image_nbytes % each.itemsize for each in tree_leaves(result)):
            raise RuntimeError("An element of this dtype would lie in two stored images. Call clone() first.")
        return tree_map_only(torch.Tensor, lambda each: LazyImages(self._images, self._side, each), result)

    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == "__getitem__" and gives_view(args[0]):
            return self._as_view(func, (with_integers(args[0]),), kwargs)
        if name in _MAY_GIVE_VIEWS:
            return self._as_view(func, args, kwargs)
        if name in _RESHAPE_IN_PLACE:
            raise RuntimeError(f"{name} cannot reshape a view of stored images in place. Call clone() first.")
        if name == "__iter__":
            return iter(self.unbind(0))
        if name == "__setitem__" and gives_view(args[0]):
            part = self[args[0]]
            values = torch.empty(part.shape, dtype=part.dtype)
            values[...] = args[1]
            return part.changed(values)  # type: ignore[attr-defined]
        if name in ("__getitem__", "__setitem__") and self._window.numel():
            return self._by_index(*args)
        return NotImplemented

    def _by_index(self, index: Any, *value: Any) -> Any:
        """Read, or write `value`, at an index that copies. Only the steps that it chooses are decoded."""
        steps, outer = self._steps()
        if not outer or outer != list(range(len(outer))) or not (split := _split(index, len(outer))):
            return NotImplemented
        at = positions(steps, split[0])
        images = self._images.read(at, self._side)
        within = (slice(None),) * at.ndim + split[1]
        shape = self._window.shape[len(outer) :]
        strides = self._window.stride()[len(outer) :]
        values = self._part(images, (*at.shape, *shape), (*self._strides(at.shape), *strides))
        if not value:
            return values[within]
        values[within] = value[0]
        self._images.update(at.ravel(), {self._side: images})
        return None

    def outcome(self, name: str, func: Any, args: Any, kwargs: Any, values: torch.Tensor, result: Any) -> Any:
        if name == "data_ptr":
            self._pointed_to = values  # so that the address stays valid
        elif isinstance(result, np.ndarray):  # which could not pass a change on
            result.flags.writeable = result.flags.writeable and result.base is None
        elif name not in _MAY_GIVE_VIEWS and not name.endswith("_") and _shares_memory(result, values):
            if result is values:
                return self
            if (view := self._as_view(func, args, kwargs)) is not NotImplemented:
                return view
        return result


def _split(index: Any, dimensions: int) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """The parts of an index that choose steps and that lie within an image, if they are independent."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = parts[:-1] if parts and parts[-1] is Ellipsis else parts
    cut = 0
    while cut < len(parts) and dimensions > 0 and parts[cut] is not Ellipsis:
        part = parts[cut]
        cut = cut + 1
        if part is not None:
            mask = None if is_basic(part) else torch.as_tensor(part)
            dimensions -= mask.ndim if mask is not None and mask.dtype in (torch.bool, torch.uint8) else 1
    if dimensions < 0 or not all(map(is_basic, parts[cut:])):
        return None
    return parts[:cut], parts[cut:]
