"""The keys, shapes and dtypes of the TensorDicts in a storage, which the first one fixes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_non_tensor

from replaybank import _saved

Key = tuple[str, ...]
CPU = torch.device("cpu")
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def label(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)


def _entries(data: TensorDictBase, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every tensor and nested TensorDict, parents first."""
    if isinstance(data, LazyStackedTensorDict) and len({frozenset(x.keys()) for x in data.tensordicts}) > 1:
        raise ValueError("The stacked TensorDicts have different keys. Give every step the same keys.")
    for name, value in data.items():
        key = (*path, name)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            yield key, value
        elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
            yield key, value
            yield from _entries(value, key)
        else:
            raise ValueError(
                f"CompressedStorage holds only dense tensors, but {label(key)} is a {type(value).__name__}. "
                "Leave it out with data.exclude(...), or encode it as a tensor."
            )


def _converted(key: Key, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats are rounded to a narrower float, as in TorchRL. No other value may change."""
    value = value.detach().cpu()
    if value.dtype == dtype:
        return value
    result = value.to(dtype)
    if value.is_floating_point() and dtype.is_floating_point:
        fits = torch.equal(result.isinf(), value.isinf())
    else:
        fits = torch.equal(result.to(value.dtype), value) and torch.equal(result.double(), value.double())
    if not fits:
        raise ValueError(
            f"{label(key)} is {value.dtype}, but was {dtype} in the first TensorDict; storing it would lose "
            "data. Give it the same dtype every time."
        )
    return result


@dataclass(frozen=True)
class StepLayout:
    """One item, which is an index of the storage's first dimension. It holds `prod(batch)` steps."""

    batch: tuple[int, ...]
    names: tuple[str | None, ...]  # of the dimensions in `batch`
    shapes: dict[Key, tuple[int, ...]]  # for one step, of every tensor and nested TensorDict
    dtypes: dict[Key, torch.dtype]  # of the tensors

    @classmethod
    def of(cls, data: TensorDictBase, skipped: int) -> StepLayout:
        """The layout of `data` without its first `skipped` dimensions."""
        entries = dict(_entries(data))
        dtypes = {key: value.dtype for key, value in entries.items() if isinstance(value, torch.Tensor)}
        if not dtypes or not prod(data.shape[skipped:]):
            raise ValueError(f"The TensorDict is empty: it has {len(dtypes)} tensors and shape {data.shape}.")
        shapes = {key: tuple(value.shape[data.ndim :]) for key, value in entries.items()}
        return cls(tuple(data.shape[skipped:]), tuple(data.names[skipped:]), shapes, dtypes)

    def with_tensor(self, key: Key, shape: tuple[int, ...], dtype: torch.dtype) -> StepLayout:
        return StepLayout(self.batch, self.names, self.shapes | {key: shape}, self.dtypes | {key: dtype})

    def checked(
        self, data: TensorDictBase, batch: tuple[int, ...], is_whole: bool, ignored: Collection[Key] = ()
    ) -> dict[Key, torch.Tensor]:
        """The tensors of `data`, one row for each step of `batch`. If `is_whole`, none may be missing."""
        given = {k: x for k, x in _entries(data) if isinstance(x, torch.Tensor) and k not in ignored}
        extra = [label(key) for key in given if key not in self.dtypes]
        missing = [label(key) for key in self.dtypes if is_whole and key not in given and key not in ignored]
        if extra or missing:
            found = [
                f"{verb} {', '.join(keys)}" for verb, keys in (("adds", extra), ("lacks", missing)) if keys
            ]
            raise ValueError(
                f"This TensorDict has other keys than the first that was stored: it {' and '.join(found)}. "
                "Store the same keys every time, for example with data.select(...)."
            )
        for key, value in given.items():
            if value.shape != (shape := batch + self.shapes[key]):
                raise ValueError(
                    f"{label(key)} has shape {tuple(value.shape)}, but needs {shape}: the indices written, "
                    "then its shape in the first TensorDict."
                )
            given[key] = _converted(key, value, self.dtypes[key])
        return {key: value.reshape(prod(batch), *self.shapes[key]) for key, value in given.items()}

    @cached_property
    def _children(self) -> dict[Key, list[Key]]:
        parents = [(), *(key for key in self.shapes if key not in self.dtypes)]
        return {parent: [key for key in self.shapes if key[:-1] == parent] for parent in parents}

    def _node(
        self, path: Key, tensors: Mapping[Key, torch.Tensor], batch: tuple[int, ...], device: torch.device
    ) -> TensorDict:
        source: Any = {
            key[-1]: tensors[key] if key in self.dtypes else self._node(key, tensors, batch, device)
            for key in self._children[path]
        }
        return TensorDict(source, torch.Size(batch + self.shapes.get(path, ())), device)

    def build(
        self,
        tensors: Mapping[Key, torch.Tensor],
        batch: tuple[int, ...],
        kept: int,
        device: torch.device = CPU,
    ) -> TensorDict:
        """A TensorDict of shape `batch`, whose last `kept` dimensions are an item's own."""
        result = self._node((), tensors, batch, device)
        if any(names := self.names[len(self.names) - kept :]):
            result.names = [None] * (len(batch) - kept) + list(names)
        return result

    def state(self) -> _saved.State:
        entries = [
            {"key": list(key), "shape": list(shape), "dtype": str(self.dtypes.get(key, ""))}
            for key, shape in self.shapes.items()
        ]
        return {"batch": list(self.batch), "names": list(self.names), "entries": entries}

    @classmethod
    def from_state(cls, state: _saved.State) -> StepLayout:
        def listed(part: Any, name: str, *kinds: type) -> tuple[Any, ...]:
            values = tuple(_saved.field(part, name, list))
            is_valid = all(type(x) in kinds and (type(x) is not int or x >= 0) for x in values)
            _saved.expect(is_valid, f"{name!r} is not valid")
            return values

        layout = cls(listed(state, "batch", int), listed(state, "names", str, type(None)), {}, {})
        _saved.expect(len(layout.names) == len(layout.batch) and all(layout.batch), "'batch' is not valid")
        for entry in _saved.field(state, "entries", list):
            key = listed(entry, "key", str)
            dtype = _saved.field(entry, "dtype", str)
            has_parent = len(key) == 1 or (key[:-1] in layout.shapes and key[:-1] not in layout.dtypes)
            _saved.expect(has_parent and key not in layout.shapes, f"the key {key} is not valid")
            layout.shapes[key] = listed(entry, "shape", int)
            if dtype:
                _saved.expect(dtype in _DTYPES, f"{dtype!r} is not a dtype")
                layout.dtypes[key] = _DTYPES[dtype]
        return layout
