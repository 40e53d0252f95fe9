"""What a storage holds: images compressed, and every other key in a plain array."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from math import prod

import numpy as np
import torch
from tensordict import TensorDict

from replaybank import _saved
from replaybank._core import set_together
from replaybank.adapters.torchrl.images import Images, array_dtype, as_array
from replaybank.adapters.torchrl.layout import CPU, Key, StepLayout, label
from replaybank.adapters.torchrl.lazy import Deferred, plain
from replaybank.adapters.torchrl.positions import window
from replaybank.adapters.torchrl.view import LazyImages
from replaybank.bank.indexed import Indexed, last_of_each
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS
from replaybank.storage.interrupts import run_to_completion
from replaybank.storage.locks import new_lock
from replaybank.storage.outlet import HOST, Outlet

_MIN_IMAGE_BYTES = 256


def _image_keys(layout: StepLayout) -> list[tuple[Key, ...]]:
    """Each key to compress, with its twin under "next" if that has the same shape and dtype."""
    forms = {
        key: (shape, dtype)
        for key, dtype in layout.dtypes.items()
        if len(shape := layout.shapes[key]) > 1
        and prod(shape) * dtype.itemsize >= _MIN_IMAGE_BYTES
        and not dtype.is_complex
    }
    pairs = [(key, ("next", *key)) for key in forms if key[0] != "next"]
    groups: list[tuple[Key, ...]] = [pair for pair in pairs if forms[pair[0]] == forms.get(pair[1])]
    return groups + [(key,) for key in forms if not any(key in group for group in groups)]


def _side(decode: Callable[[], list[torch.Tensor]], side: int) -> torch.Tensor:
    return decode()[side]


class Contents:
    """`rows` items, each of `layout.batch` steps. One lock covers all keys, so no read sees half a write.

    :param ndim: the storage's. Its dimensions after the first tell the environments apart.
    :param groups: the keys to compress, if not those that would be chosen today
    """

    def __init__(
        self, layout: StepLayout, rows: int, ndim: int, groups: list[tuple[Key, ...]] | None = None
    ) -> None:
        self.layout = layout
        self.shape = (rows, *layout.batch)
        self._ndim = ndim
        self._size = prod(self.shape)
        self._reached = 0  # no position from here on has been written
        if self._size > MAX_TRANSITIONS:
            raise ValueError(f"The storage would hold {self._size:,} steps, over {MAX_TRANSITIONS:,}.")
        self.lock = new_lock()
        self.window = window(self.shape)
        self._images = [
            self._new_images(keys) for keys in (_image_keys(layout) if groups is None else groups)
        ]
        self._arrays = {
            key: np.zeros((self._size, *layout.shapes[key]), array_dtype(dtype))
            for key, dtype in layout.dtypes.items()
            if not any(key in images.keys for images in self._images)
        }

    def _new_images(self, keys: tuple[Key, ...]) -> Images:
        shape = self.layout.shapes[keys[0]]
        dtype = self.layout.dtypes[keys[0]]
        return Images(keys, dtype, Indexed(self._size, shape, array_dtype(dtype), len(keys), lock=self.lock))

    def widen(self, layout: StepLayout) -> None:
        """Take on a layout that has more tensors. They are zeros in the steps that are held."""
        with self.lock:
            added = {
                key: np.zeros((self._size, *layout.shapes[key]), array_dtype(dtype))
                for key, dtype in layout.dtypes.items()
                if key not in self.layout.dtypes
            }
            set_together(self, layout=layout, _arrays=self._arrays | added)

    def _tensor(self, key: Key, array: np.ndarray | torch.Tensor) -> torch.Tensor:
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        dtype = self.layout.dtypes[key]
        return tensor if tensor.dtype == dtype else tensor.view(dtype)

    def write(
        self, at: np.ndarray, tensors: Mapping[Key, torch.Tensor], is_new: bool, then: Callable[[], None]
    ) -> None:
        """Store checked tensors at a vector of positions and call `then`, or do neither.

        Steps that are not new are usually sampled ones written back, and their images are likely unchanged.
        """
        tensors = {key: plain(each) for key, each in tensors.items()}
        if not isinstance(kept := last_of_each(at), slice):
            at = at[kept]
            tensors = {key: each[torch.from_numpy(kept)] for key, each in tensors.items()}
        arrays = {key: as_array(each) for key, each in tensors.items() if key in self._arrays}
        changes: list[Callable[[], None]] = []

        def store() -> None:
            while changes:
                changes[-1]()
                changes.pop()
            for key, values in arrays.items():
                self._arrays[key][at] = values
            self._reached = max(self._reached, int(at.max(initial=-1)) + 1)
            then()

        with self.lock:
            for images in self._images if len(at) else ():
                if is_new:
                    changes.append(partial(images.write, at, self._lanes(images, at, tensors), tensors))
                elif sides := {n: tensors[key] for n, key in enumerate(images.keys) if key in tensors}:
                    changes.append(partial(images.update, at, sides))
            run_to_completion(store)

    def _lanes(self, images: Images, at: np.ndarray, tensors: Mapping[Key, torch.Tensor]) -> np.ndarray:
        if self._ndim == 1:
            return images.guess_lanes(tensors)
        return at // prod(self.shape[self._ndim :]) % prod(self.shape[1 : self._ndim]) % MAX_ENVS

    def take(self, at: np.ndarray, kept: int, defer: bool, outlet: Outlet = HOST) -> TensorDict:
        """A copy of the steps at these positions, whose last `kept` dimensions are an item's own."""
        with self.lock:
            layout = self.layout
            taken = {key: np.asarray(array.take(at, 0)) for key, array in self._arrays.items()}
            fetched = [(images, images.fetch(at, None, outlet)) for images in self._images]
        sent = outlet.finish([], None, list(taken.values()), 1)[1]
        tensors = {key: self._tensor(key, array) for key, array in zip(taken, sent, strict=True)}
        for images, decode in fetched:
            if defer:
                once = cache(decode)
                shape = at.shape + images.shape
                for side, key in enumerate(images.keys):
                    tensors[key] = Deferred(shape, images.dtype, partial(_side, once, side))
            else:
                tensors.update(zip(images.keys, decode(), strict=True))
        return layout.build(tensors, at.shape, kept, outlet.device or CPU)

    def view(self, rows: int) -> TensorDict:
        """The first items, with nothing copied or decoded."""
        layout = self.layout
        shape = (rows, *self.layout.batch)
        tensors = {
            key: self._tensor(key, array[: prod(shape)].reshape(shape + array.shape[1:]))
            for key, array in self._arrays.items()
        }
        for images in self._images:
            shown = window(self.shape + images.shape, images.dtype)[:rows]
            tensors.update({key: LazyImages(images, side, shown) for side, key in enumerate(images.keys)})
        return layout.build(tensors, shape, len(layout.batch))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._arrays.values()) + sum(x.stored.nbytes for x in self._images)

    def state(self, rows: int) -> _saved.State:
        """With `rows` items held. Some arrays are its own: hold the lock until they have been used."""
        steps = max(self._reached, rows * prod(self.layout.batch))
        order = list(self.layout.dtypes)
        return {
            "layout": self.layout.state(),
            "rows": self.shape[0],
            "steps": steps,
            "arrays": [{"bytes": x[:steps].reshape(-1).view(np.uint8)} for x in self._arrays.values()],
            "images": [
                {"tensors": [order.index(key) for key in images.keys], "stored": images.stored.state()}
                for images in self._images
            ],
        }

    @classmethod
    def from_state(cls, state: _saved.State, ndim: int) -> Contents:
        layout = StepLayout.from_state(_saved.field(state, "layout", dict))
        _saved.expect(len(layout.batch) >= ndim - 1, "its items have too few dimensions")
        unclaimed = dict(enumerate(layout.dtypes))
        groups = []
        saved_images = _saved.field(state, "images", list)
        for saved in saved_images:
            numbers = _saved.field(saved, "tensors", list)
            groups.append(tuple(unclaimed.pop(n, ()) if type(n) is int else () for n in numbers))
            forms = {(layout.shapes.get(key), layout.dtypes.get(key)) for key in groups[-1]}
            _saved.expect(all(groups[-1]) and len(forms) == 1, "its images do not match its keys")
        contents = cls(layout, _saved.integer(state, "rows", 1, MAX_TRANSITIONS), ndim, groups)
        for images, saved in zip(contents._images, saved_images, strict=True):
            empty = images.stored
            stored = Indexed.from_state(_saved.field(saved, "stored", dict), contents.lock)
            fits = all(getattr(stored, x) == getattr(empty, x) for x in ("size", "shape", "dtype", "sides"))
            _saved.expect(fits, f"the images of {label(images.keys[0])} do not match their key")
            images.stored = stored
        contents._reached = steps = _saved.integer(state, "steps", 0, contents._size)
        saved_arrays = _saved.field(state, "arrays", list)
        _saved.expect(len(saved_arrays) == len(contents._arrays), "its arrays do not match its keys")
        for array, saved in zip(contents._arrays.values(), saved_arrays, strict=True):
            target = array[:steps].reshape(-1).view(np.uint8)
            target[:] = _saved.array(saved, "bytes", np.uint8, len(target))
        return contents
