"""Batches that were drawn ahead of their turn, and how they are saved.

The generator has moved past them, and the bank may have changed since. So they are saved as they are, and
after a load, the same call of `batches` gives them first.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from math import prod
from typing import Any

import numpy as np
import zstandard

from replaybank import _saved
from replaybank._core import set_together
from replaybank.schema import values
from replaybank.schema.tree import leaves
from replaybank.storage.piece import Live


class Waiting:
    """A batch that has been drawn. With a `pool`, it is decoded in the background."""

    def __init__(self, decode: Callable[[], Any], pool: Executor | None) -> None:
        self._decode = decode if pool is None else pool.submit(decode).result
        self._batch: Any = None
        self.packed: np.ndarray | None = None

    def batch(self) -> Any:
        if self._batch is None:
            self._batch = self._decode()
        return self._batch

    def pack(self) -> None:
        if self.packed is None:
            data = b"".join(values.numeric("batch", array).tobytes() for array in leaves(self.batch()))
            self.packed = np.frombuffer(zstandard.compress(data, 1), np.uint8)


def unpacked(packed: np.ndarray, empty: Any, size: int, most_steps: int = 0) -> list[np.ndarray]:
    """The arrays of a batch of `size` rows. `empty` is one of the same kind with none.

    Each second axis may be up to `most_steps` longer than there, and all by as much.
    """
    forms = [values.numeric("batch", array) for array in leaves(empty)]
    least = sum(size * prod(form.shape[1:]) * form.itemsize for form in forms)
    step_bytes = sum(size * prod(form.shape[2:]) * form.itemsize for form in forms if form.ndim > 1)
    try:
        steps, rest = divmod(zstandard.frame_content_size(packed.data) - least, max(step_bytes, 1))
        _saved.expect(0 <= steps <= most_steps and not rest, "a prefetched batch has the wrong size")
        data = np.frombuffer(zstandard.decompress(packed.data), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"The saved data is damaged: a batch is not valid ({error}).") from error
    arrays = []
    for form in forms:
        shape = (size, form.shape[1] + steps, *form.shape[2:]) if form.ndim > 1 else (size,)
        part, data = np.split(data, [prod(shape) * form.itemsize])
        arrays.append(part.copy().view(form.dtype).reshape(shape))
    return arrays


class Queue:
    """What one iterator has drawn ahead. `call` stands for the arguments of `batches`."""

    def __init__(self, call: str) -> None:
        self.call = call
        self.loaded: list[np.ndarray] = []  # packed, and to come before the others
        self.waiting: deque[Waiting] = deque()
        self.process = os.getpid()  # They belong to this one alone.

    def packed(self) -> list[np.ndarray]:
        """All of them, or none if one has not been packed."""
        found = [each.packed for each in list(self.waiting)]
        packed = [each for each in found if each is not None]
        return self.loaded + packed if len(packed) == len(found) else []


class Ahead:
    """The queues of all the iterators over a bank or a mixture."""

    def __init__(self) -> None:
        self._in_use: list[weakref.ref[Queue]] = []
        self._loaded: list[Queue] = []  # that no iterator has taken yet

    def queue_for(self, call: str) -> Queue:
        queue = next((each for each in self._loaded if each.call == call), None) or Queue(call)
        self._loaded = [each for each in self._loaded if each is not queue]
        self._in_use = [*(ref for ref in self._in_use if ref() is not None), weakref.ref(queue)]
        return queue

    def drop_loaded(self) -> None:
        self._loaded = []

    def drop_all(self) -> None:
        """Batches have another form from now on."""
        self.drop_loaded()
        for queue in self._queues():
            set_together(queue, loaded=[], waiting=deque())

    def _queues(self) -> list[Queue]:
        """What was loaded and not taken is saved again, until the program has an iterator of another kind."""
        in_use = [queue for ref in self._in_use if (queue := ref()) is not None]
        return [queue for queue in in_use or self._loaded if queue.process == os.getpid()]

    def pack(self) -> None:
        for queue in self._queues():
            for each in list(queue.waiting):
                each.pack()

    def _listing(self) -> _saved.State:
        found = [(queue.call, queue.packed()) for queue in self._queues()]
        return {"queues": [{"call": call, "batches": packed} for call, packed in found if packed]}

    def _contents(self, scratch: object = None) -> _saved.State:
        self.pack()
        return self._listing()

    def state(self) -> Live:
        """A flush keeps only what `pack` has seen, so that those which nobody asked for stay quick."""
        return Live(self._listing(), self._contents)

    def __getstate__(self) -> _saved.State:
        return self._contents()

    def __setstate__(self, state: _saved.State) -> None:
        self._in_use = []
        self._loaded = []
        for saved in _saved.field(state, "queues", list):
            queue = Queue(_saved.field(saved, "call", str))
            for packed in _saved.field(saved, "batches", list):
                queue.loaded.append(_saved.array({"batch": packed}, "batch", np.uint8, None))
            self._loaded.append(queue)
