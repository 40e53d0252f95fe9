"""Where a batch goes. This one gives NumPy arrays; `device` has the others."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from replaybank.schema.tree import mapped
from replaybank.storage.base import Order, Store
from replaybank.storage.tracing import refuse_jax_tracing


def scattered(rows: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """One array, which has the rows of these, in turn, at `rows`."""
    merged = np.empty((len(rows), *arrays[0].shape[1:]), arrays[0].dtype)
    start = 0
    for array in arrays:
        merged[rows[start : start + len(array)]] = array
        start += len(array)
    return merged


class Outlet:
    device: Any = None
    may_prefetch = True  # whether `finish` gains from running on a thread in the background

    def serve(self, stores: Sequence[Store]) -> None:
        """Batches will be asked of these stores."""

    def refuse_recording(self) -> None:
        """Raise if the framework is recording this call to replay it, which would repeat one batch."""
        if "jax" in sys.modules:
            refuse_jax_tracing()

    def fetch(self, stores: Sequence[Store], places: np.ndarray, order: Order = False) -> list[Any]:
        """`Store.fetch`, for each store. Hold the ring's lock."""
        return [store.fetch(places, order) for store in stores]

    def finish(
        self, fetched: list[Any], lead: tuple[int, ...] | None, arrays: list[np.ndarray], threads: int
    ) -> tuple[list[list[Any]], list[Any]]:
        """For each store, its observations at each column of places; and the batch's other arrays.

        With `lead`, the observations' first axis is split into that shape. The arrays must be new ones.
        """
        found = [decode(threads) for decode in fetched]
        if lead is not None:
            found = [[side.reshape(lead + side.shape[1:]) for side in sides] for sides in found]
        return found, arrays

    @property
    def nbytes(self) -> int:
        """What it holds on its device."""
        return 0

    def remote(self, store: Store, arrays: Sequence[Any]) -> Sequence[Any]:
        """Batches of a store's observations that are to be added: as `Remote`s, if it can compress them."""
        return arrays

    def merge(self, batches: Sequence[Any], rows: np.ndarray) -> Any:
        """One batch, which has the rows of these finished ones, in turn, at `rows`."""
        return mapped(partial(scattered, rows), *batches)


HOST = Outlet()
