"""Batches that are decoded on the host, and copied to a device."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaybank.device.backend import Backend, PagePart, too_full
from replaybank.device.pages import Page
from replaybank.schema.tree import mapped
from replaybank.storage.base import Geometry, Order, Output, Pending, Store
from replaybank.storage.outlet import HOST, Outlet, scattered

T = TypeVar("T")
Reopening = tuple[Callable[..., Outlet], tuple[Any, ...]]  # the call that stands for an outlet in a pickle


class OnHost(NamedTuple):
    pending: Pending
    geometry: Geometry
    items: int
    sides: int

    def reserve(self, page: Page, backend: Backend, lead: tuple[int, ...] | None) -> list[PagePart]:
        """Room for each side."""
        shape = (*(lead or (self.items,)), *self.geometry.shape)
        dtype = backend.dtype_for(self.geometry.dtype)
        return [PagePart(page.reserve(prod(shape) * dtype.itemsize), shape, dtype) for _ in range(self.sides)]

    def decode(self, page: np.ndarray, backend: Backend, parts: list[PagePart], threads: int) -> None:
        if parts[0].dtype == self.geometry.dtype:
            self.pending(threads, Output(page, parts[0].at, parts[-1].at - parts[0].at))
            return
        for (at, shape, dtype), side in zip(parts, self.pending(threads), strict=True):
            np.ndarray(shape, dtype, page, at)[...] = backend.fitted(side).reshape(shape)


class CopyingOutlet(Outlet):
    """On CUDA, frames are decoded straight into pinned memory, from which they are copied with no wait."""

    def __init__(self, backend: Backend, reopen: Reopening) -> None:
        self._backend = backend
        self._reopen = reopen
        self.device = backend.device
        self.may_prefetch = not backend.packs  # a copy belongs on the caller's stream

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen

    def refuse_recording(self) -> None:
        self._backend.refuse_recording()

    def remote(self, store: Store, arrays: Sequence[Any]) -> Sequence[Any]:
        self._backend.refuse_recording()
        return arrays

    def _with_memory(self, call: Callable[..., T], *arguments: Any) -> T:
        """Call it, and raise `MemoryError` in place of the framework's own error."""
        try:
            return call(*arguments)
        except Exception as error:
            if not self._backend.is_out_of_memory(error):
                raise
            cause = str(error)  # the error itself would keep the arrays alive
        raise too_full(self.device, cause)

    def merge(self, batches: Sequence[Any], rows: np.ndarray) -> Any:
        _, [order] = self.finish([], None, [rows.argsort()], 1)

        def merged(*arrays: Any) -> Any:
            if isinstance(arrays[0], np.ndarray):  # ids, which stay on the host
                return scattered(rows, *arrays)
            return self._with_memory(self._backend.gather, arrays, order)

        return mapped(merged, *batches)

    def fetch(self, stores: Sequence[Store], places: np.ndarray, order: Order = False) -> list[Any]:
        return [OnHost(store.fetch(places, order), store.geometry, *places.shape) for store in stores]

    def finish(
        self, fetched: list[Any], lead: tuple[int, ...] | None, arrays: list[np.ndarray], threads: int
    ) -> tuple[list[list[Any]], list[Any]]:
        self._backend.refuse_recording()
        return self._with_memory(self._deliver, fetched, lead, arrays, threads)

    def _deliver(
        self, fetched: list[Any], lead: tuple[int, ...] | None, arrays: list[np.ndarray], threads: int
    ) -> tuple[list[list[Any]], list[Any]]:
        backend = self._backend
        if not backend.packs:
            found, _ = HOST.finish([each.pending for each in fetched], lead, arrays, threads)
            return [list(map(backend.put, sides)) for sides in found], list(map(backend.put, arrays))
        page = Page(backend)
        small = page.add_all(arrays)
        places = [each.reserve(page, backend, lead) for each in fetched]
        memory = page.open()
        for each, parts in zip(fetched, places, strict=True):
            each.decode(memory, backend, parts, threads)
        sent = iter(page.send([*(part for parts in places for part in parts), *small])[0])
        return [[next(sent) for _ in parts] for parts in places], list(sent)
