"""`CompressedStorage`: TorchRL's storage interface over compressed contents."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch.utils._pytree import tree_map_only
from torchrl.data import Storage, TensorDictMaxValueWriter, TensorDictRoundRobinWriter, TensorStorage

from replaybank import _arguments, _saved
from replaybank._saved import VERSION, check_version
from replaybank.adapters.torchrl.contents import Contents
from replaybank.adapters.torchrl.images import refuse_other_processes
from replaybank.adapters.torchrl.layout import Key, StepLayout
from replaybank.adapters.torchrl.positions import is_integer_array, positions
from replaybank.bank import loading
from replaybank.device.opening import open_outlet
from replaybank.device.torch_backend import find_device
from replaybank.disk import snapshot
from replaybank.schema.schema import MAX_TRANSITIONS
from replaybank.storage.outlet import HOST

_KIND = "torchrl"
_FILE = "storage.safetensors"
_MAX_NDIM = 8
_INDEX = ("index",)


def _tensordict(data: Any) -> TensorDictBase:
    if isinstance(data, list) and data and all(isinstance(each, TensorDictBase) for each in data):
        return LazyStackedTensorDict(*data)
    if not isinstance(data, TensorDictBase):
        raise TypeError(
            f"CompressedStorage holds TensorDicts, not a {type(data).__name__}. Wrap it in a TensorDict."
        )
    return data


class CompressedStorage(TensorStorage):
    """Stands where a `LazyTensorStorage` does and returns the same tensors, but keeps images compressed.

    >>> from torchrl.data import TensorDictReplayBuffer
    >>> buffer = TensorDictReplayBuffer(storage=CompressedStorage(1_000_000), batch_size=32)

    :param max_size: the most items to hold. With `ndim=2`, an item is one step of one environment.
    :param ndim: how many leading dimensions of the data count as items, as in `LazyTensorStorage`
    :param device: where batches go, as with `Bank.on`
    :raises ValueError: if a number is not a positive whole one, or there is no such device. A write raises
        it, and changes nothing, if the keys, shapes or dtypes do not fit those of the first TensorDict.
    """

    # TorchRL shares the length between processes. Here a forked child keeps the data that it had, so it must
    # keep the length too.
    _len = 0
    _outlet = HOST

    def __init__(self, max_size: int, *, ndim: int = 1, device: torch.device | str = "cpu") -> None:
        max_size = _arguments.size("max_size", max_size, 1, MAX_TRANSITIONS)
        super().__init__(None, max_size, ndim=_arguments.whole_number("ndim", ndim, 1, _MAX_NDIM))
        self._contents: Contents | None = None
        if device != "cpu":
            self._outlet = open_outlet(find_device(device))
        self._owner = os.getpid()

    def _hold(self, contents: Contents | None, length: int) -> None:
        """`_storage` is where TorchRL's own code looks for the data."""
        parts: dict[str, Any] = {"_contents": contents, "_len": length, "initialized": contents is not None}
        parts["_storage"] = contents and contents.view(contents.shape[0])
        self.__dict__.update(parts, max_size=prod(contents.shape[: self.ndim]) if contents else self.max_size)

    @property
    def _total_shape(self) -> torch.Size | None:
        return torch.Size(self._contents.shape[: self.ndim]) if self._contents else None

    @property
    def nbytes(self) -> int:
        """The memory that it holds, in bytes. Keys that are not images count as if it were full."""
        return self._contents.nbytes if self._contents else 0

    def _layout(self, data: TensorDictBase, skipped: int) -> StepLayout:
        if self._contents:
            return self._contents.layout
        if data.ndim < skipped + self.ndim - 1:
            raise ValueError(
                f"The TensorDict has batch size {tuple(data.shape)}, but with ndim={self.ndim} it needs "
                f"{skipped + self.ndim - 1} batch dimensions. Set its batch_size, or change ndim."
            )
        return StepLayout.of(data, skipped)

    def _rows(self, layout: StepLayout) -> int:
        return -(-self.max_size // prod(layout.batch[: self.ndim - 1]))

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        # A writer asks this, then moves its cursor, and only then calls `set`. To leave the buffer as it was,
        # bad data must be refused here.
        if single_data is None and batched_data is None:
            return super()._max_size_along_dim0()
        refuse_other_processes(self._owner)
        data = _tensordict(batched_data if single_data is None else single_data)
        skipped = single_data is None
        layout = self._layout(data, int(skipped))
        ignored = [_INDEX] if self._writer_sets_index() else []
        layout.checked(data, (*data.shape[:skipped], *layout.batch), True, ignored)
        return self._rows(layout)

    def _writer_sets_index(self) -> bool:
        writers = (getattr(each, "writer", None) for each in self._attached_entities)
        return any(isinstance(x, TensorDictRoundRobinWriter | TensorDictMaxValueWriter) for x in writers)

    def _allowing_for_index(self, layout: StepLayout, data: TensorDictBase) -> tuple[StepLayout, list[Key]]:
        """The layout to store `data` in, and the keys that it may lack.

        The writer's key "index" comes and goes: `TensorDictMaxValueWriter` sets it only in `add`.
        """
        slots = data.get("index", None)
        if (slots is None) == (_INDEX in layout.shapes) and self._writer_sets_index():
            if slots is None:
                return layout, [_INDEX]
            if isinstance(slots, torch.Tensor):
                return layout.with_tensor(_INDEX, tuple(slots.shape[data.ndim :]), slots.dtype), []
        return layout, []

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Write at an index. Without `set_cursor`, as in `storage[index] = data`, keys may be left out."""
        refuse_other_processes(self._owner)
        data = _tensordict(data)
        index = cursor if isinstance(cursor, tuple) else (cursor,)
        contents = self._contents
        length = self._len
        if contents is None:
            is_one = not isinstance(index[0], slice) and np.ndim(index[0]) == 0
            layout = self._layout(data, 0 if is_one else 1)
            contents = Contents(layout, self._rows(layout), self.ndim)
        at = positions(contents.window, index)
        if not set_cursor and data.ndim < at.ndim and data.shape == at.shape[at.ndim - data.ndim :]:
            data = data.expand(at.shape)
        layout, ignored = self._allowing_for_index(contents.layout, data)
        tensors = layout.checked(data, at.shape, set_cursor, ignored)
        if layout is not contents.layout:
            contents.widen(layout)
            self._hold(contents, length)
        if set_cursor:
            length = min(
                length + at.size // prod(contents.shape[self.ndim :]), prod(contents.shape[: self.ndim])
            )

        def count() -> None:
            if contents is not self._contents:
                self._hold(contents, length)
            if set_cursor:
                self._len = length
                self._set_last_cursor(
                    torch.as_tensor(cursor) if isinstance(cursor, np.ndarray | list) else cursor
                )
            self._bump_mutation_revision()

        contents.write(at.ravel(), tensors, set_cursor, count)

    def _read(self, index: Any, defer: bool) -> Any:
        if (contents := self._contents) is None:
            raise RuntimeError("The storage is empty. Add data before reading from it.")
        parts = index if isinstance(index, tuple) else (index,)
        rows = self._len_along_dim0
        if 0 < len(parts) <= len(contents.shape) and all(map(is_integer_array, parts)):
            at = positions(contents.window[:rows], parts)
            return contents.take(at, len(contents.shape) - len(parts), defer, HOST if defer else self._outlet)
        view = contents.view(rows)
        if isinstance(index, slice) and index == slice(None):
            # When it is full, TorchRL's storage gives its own TensorDict here, so replacing an entry changes
            # the storage. That cannot work on a view, and the lock keeps it from failing in silence.
            return view.lock_() if self._is_full else view
        with contents.lock:
            return view[index]

    def get(self, index: Any) -> Any:
        """The items at an index. As in TorchRL, integers and slices give a view, and other indices a copy."""
        return self._read(index, defer=False)

    def __getitem__(self, index: Any) -> Any:
        # A slice sampler passes a tuple of tensors to look at a batch's flags, before the buffer calls `get`.
        return self._read(index, defer=isinstance(index, tuple) and all(map(torch.is_tensor, index)))

    def _empty(self) -> None:
        old = self._contents  # views that were taken before keep it
        self._hold(old and Contents(old.layout, old.shape[0], self.ndim), 0)
        self._bump_mutation_revision()

    def _share_memory_(self) -> None:
        """Nothing can be shared, and `_fork_safe` tells TorchRL so."""

    def _fork_safe(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"CompressedStorage(max_size={self.max_size}, ndim={self.ndim}, len={len(self)})"

    @contextmanager
    def _state(self) -> Iterator[_saved.State]:
        """No write changes the state's arrays until the block ends."""
        contents = self._contents
        with contents.lock if contents else nullcontext():
            yield {
                "version": VERSION,
                "kind": _KIND,
                "max_size": self.max_size,
                "ndim": self.ndim,
                "length": int(self._len),
                "last_cursor": self._last_cursor_index,
                "contents": contents and contents.state(self._len_along_dim0),
            }

    def _restore(self, state: _saved.State) -> None:
        if not isinstance(state, dict) or state.get("kind") != _KIND:
            raise ValueError(
                "This was not saved by a CompressedStorage. Load it into the kind of storage that saved it, "
                "and extend a buffer that has a CompressedStorage with its data."
            )
        check_version(state)
        size = _saved.integer(state, "max_size", 1, MAX_TRANSITIONS)
        ndim = _saved.field(state, "ndim", int)
        contents = None
        if ndim == self.ndim and state.get("contents") is not None:
            contents = Contents.from_state(_saved.field(state, "contents", dict), ndim)
            _saved.expect(prod(contents.shape[:ndim]) == size, "its size does not match its contents")
        if ndim != self.ndim or (contents and contents.shape[0] != self._rows(contents.layout)):
            raise ValueError(
                f"It was saved by CompressedStorage({size}, ndim={ndim}), but this one has max_size="
                f"{self.max_size} and ndim={self.ndim}. Build the storage with the same arguments."
            )
        length = _saved.integer(state, "length", 0, size if contents else 0)
        cursor = None if state.get("last_cursor") is None else _saved.integer(state, "last_cursor", 0, size)
        self._hold(contents, length)
        self._set_last_cursor(cursor)
        self._bump_mutation_revision()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the compressed data, which `torch.load` opens with `weights_only=True`."""
        with self._state() as state:
            return tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restore(tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().numpy().copy(), state_dict))

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save the compressed data in the folder `path`. A save that fails leaves the one that was there."""
        with self._state() as state:
            snapshot.write(Path(path) / _FILE, state)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the data with what `dumps` saved.

        :raises ValueError: if the file is damaged, or is another storage's. Nothing is changed.
        """
        with loading.naming(path):
            is_foreign = any(Path(path).iterdir()) and not (Path(path) / _FILE).exists()
            self._restore({} if is_foreign else loading.read(Path(path) / _FILE))

    def _refuse_other_formats(self, *_: Any) -> NoReturn:
        raise ValueError("CompressedStorage saves in its own format. It takes no checkpointer and no hooks.")

    register_save_hook = register_load_hook = _refuse_other_formats

    @property
    def checkpointer(self) -> None:
        return None

    @checkpointer.setter
    def checkpointer(self, value: Any) -> None:
        if value is not None:
            self._refuse_other_formats()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            raise RuntimeError(
                "A CompressedStorage cannot be shared with another process. Do not pass the buffer to a "
                "multiprocess collector or to DataLoader workers: use it in the process that made it."
            )
        with self._state() as state:
            saved = tree_map_only(np.ndarray, np.copy, state)
        return Storage.__getstate__(self) | {"_contents": saved, "_storage": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Storage.__setstate__(self, state | {"_contents": None, "_owner": os.getpid()})
        self._restore(state["_contents"])
