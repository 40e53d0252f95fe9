"""Tensors of images that are decoded only when they are used.

TorchRL's samplers slice or index the whole storage to read one small key. With these tensors in the result,
that decodes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from replaybank.adapters.torchrl.layout import CPU
from replaybank.adapters.torchrl.positions import is_basic, positions

if TYPE_CHECKING:
    from replaybank.adapters.torchrl.images import Images

_NEED_NO_VALUES = {
    "shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "names", "__hash__",
    "dtype", "itemsize", "element_size", "nbytes", "device", "layout", "requires_grad", "grad", "grad_fn",
    "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_floating_point",
    "is_complex", "is_leaf",
}  # fmt: skip


class _Lazy(torch.Tensor):
    """Any operation that needs the values runs on an ordinary tensor from `decoded`."""

    def decoded(self) -> torch.Tensor:
        raise NotImplementedError

    def changed(self, values: torch.Tensor) -> None:
        """An operation has changed, in place, the tensor that `decoded` gave."""

    def shortcut(self, name: str, *args: Any) -> Any:
        """The result of an operation that needs only some of the values, or else NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        is_method = args and isinstance(args[0], _Lazy) and not kwargs
        if is_method and (result := args[0].shortcut(name, *args[1:])) is not NotImplemented:
            return result
        return _run_decoded(func, args, kwargs, may_write_unseen=False)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_decoded(func, args, kwargs, func._schema.is_mutable)


def _run_decoded(func: Callable[..., Any], args: Any, kwargs: Any, may_write_unseen: bool) -> Any:
    used: list[tuple[_Lazy, torch.Tensor, int]] = []

    def decode(lazy: _Lazy) -> torch.Tensor:
        with torch.inference_mode(False):  # where tensors would not count their changes
            values = lazy.decoded()
        used.append((lazy, values, values._version))
        return values

    args, kwargs = tree_map_only(_Lazy, decode, (args, kwargs or {}))
    result = func(*args, **kwargs)
    for lazy, values, version in used:
        if may_write_unseen or values._version != version:
            lazy.changed(values)
            result = lazy if result is values else result
    return result


class Deferred(_Lazy):
    """A copy of some images as they were when it was made. `decode` must give the same tensor every time."""

    _decode: Callable[[], torch.Tensor]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, decode: Callable[[], torch.Tensor]) -> Any:
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        tensor._decode = decode
        return tensor

    def decoded(self) -> torch.Tensor:
        return self._decode()


class View(_Lazy):
    """One side of the images in a window. Like any view, it shows later writes, and can be written to."""

    _images: Images
    _side: int
    _window: torch.Tensor

    def __new__(cls, images: Images, side: int, window: torch.Tensor) -> Any:
        shape = (*window.shape, *images.shape)
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=images.dtype, device=CPU)
        tensor._images, tensor._side, tensor._window = images, side, window
        return tensor

    def decoded(self) -> torch.Tensor:
        return self._images.read(positions(self._window), self._side)

    def changed(self, values: torch.Tensor) -> None:
        self._images.update(positions(self._window).ravel(), {self._side: values})

    def _over(self, window: torch.Tensor) -> View:
        return View(self._images, self._side, window)

    def _split(self, index: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """The parts of an index that choose steps and that lie within an image, if they are independent."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = parts[:-1] if parts and parts[-1] is Ellipsis else parts
        dimensions, cut = self._window.ndim, 0
        while cut < len(parts) and dimensions > 0 and parts[cut] is not Ellipsis:
            part, cut = parts[cut], cut + 1
            if part is not None:
                mask = None if is_basic(part) else torch.as_tensor(part)
                dimensions -= mask.ndim if mask is not None and mask.dtype in (torch.bool, torch.uint8) else 1
        if dimensions < 0 or not all(map(is_basic, parts[cut:])):
            return None
        return parts[:cut], parts[cut:]

    def shortcut(self, name: str, *args: Any) -> Any:
        if name in ("transpose", "flatten") and len(args) == 2:
            is_view = name == "transpose" or self._window.is_contiguous()
            if is_view and all(type(each) is int and 0 <= each < self._window.ndim for each in args):
                return self._over(getattr(self._window, name)(*args))
        if name not in ("__getitem__", "__setitem__") or not (split := self._split(args[0])):
            return NotImplemented
        steps, within = split
        if name == "__getitem__" and not within and all(map(is_basic, steps)):
            return self._over(self._window[steps])
        at = positions(self._window, steps)
        values, within = self._images.read(at, self._side), (slice(None),) * at.ndim + within
        if name == "__getitem__":
            return values[within]
        values[within] = args[1]
        self._images.update(at.ravel(), {self._side: values})
        return None
