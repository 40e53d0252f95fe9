"""Tensors of images that are decoded only when they are used.

TorchRL's samplers slice or index the whole storage to read one small key. With these tensors in the result,
that decodes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from replaybank.adapters.torchrl.layout import CPU

_NEED_NO_VALUES = {
    "shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "names", "__hash__",
    "dtype", "itemsize", "element_size", "nbytes", "device", "layout", "requires_grad", "grad", "grad_fn",
    "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_floating_point",
    "is_complex", "is_leaf", "is_contiguous", "stride", "storage_offset",
}  # fmt: skip


class Lazy(torch.Tensor):
    """Any operation that needs the values runs on an ordinary tensor from `decoded`."""

    def decoded(self) -> torch.Tensor:
        raise NotImplementedError

    def changed(self, values: torch.Tensor) -> None:
        """An operation has changed, in place, the tensor that `decoded` gave."""

    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of `func(self, *args, **kwargs)` if it needs only some values, or NotImplemented."""
        return NotImplemented

    def outcome(self, name: str, func: Any, args: Any, kwargs: Any, values: torch.Tensor, result: Any) -> Any:
        """What to return for such a call, which gave `result` on `values`, the tensor from `decoded`."""
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        if not args and "input" in kwargs:
            args = (kwargs["input"],)
            kwargs = {key: each for key, each in kwargs.items() if key != "input"}
        if name in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not (args and isinstance(args[0], Lazy)):
            return _run_decoded(func, args, kwargs, may_write_unseen=False)[0]
        call = name, func, args[1:], kwargs
        if (result := args[0].shortcut(*call)) is not NotImplemented:
            return result
        result, values = _run_decoded(func, args, kwargs, may_write_unseen=False)
        return args[0].outcome(*call, values[0], result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_decoded(func, args, kwargs or {}, func._schema.is_mutable)[0]


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.decoded() if isinstance(tensor, Lazy) else tensor


def _run_decoded(
    func: Callable[..., Any], args: Any, kwargs: Any, may_write_unseen: bool
) -> tuple[Any, list[torch.Tensor]]:
    """The result, and the tensors that stood in for the lazy ones."""
    used: list[tuple[Lazy, torch.Tensor, int]] = []

    def decode(lazy: Lazy) -> torch.Tensor:
        with torch.inference_mode(False):  # where tensors would not count their changes
            values = lazy.decoded()
        used.append((lazy, values, values._version))
        return values

    args, kwargs = tree_map_only(Lazy, decode, (args, kwargs))
    result = func(*args, **kwargs)
    for lazy, values, version in used:
        if may_write_unseen or values._version != version:
            lazy.changed(values)
            result = lazy if result is values else result
    return result, [values for _, values, _ in used]


class Deferred(Lazy):
    """A copy of some images as they were when it was made. `decode` must give the same tensor every time."""

    _decode: Callable[[], torch.Tensor]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, decode: Callable[[], torch.Tensor]) -> Any:
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        tensor._decode = decode
        return tensor

    def decoded(self) -> torch.Tensor:
        return self._decode()
