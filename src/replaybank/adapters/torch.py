"""A bank as a PyTorch `Dataset`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils import data

from replaybank.bank.bank import Bank, reader_of
from replaybank.bank.outline import facts
from replaybank.bank.reading import Batch

__all__ = ["Transitions"]


def _row(values: Any, index: int) -> Any:
    if isinstance(values, dict):
        return {key: _row(each, index) for key, each in values.items()}
    return tuple([_row(each, index) for each in values]) if isinstance(values, tuple) else values[index]


class _Rows(Sequence[Batch]):
    """A decoded batch that reads as a list of transitions, which is what any `collate_fn` expects."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch.id)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return Batch(*_row(self.batch, index))


class Transitions(data.Dataset[Batch]):
    """The transitions that a bank holds now, oldest first, as a map-style dataset.

    An item is a `Batch` with no batch axis, so a `DataLoader` gives a `Batch` of tensors. Each batch is
    decoded in one call. Transitions added later are not part of the dataset.

    A bank on disk is flushed, and its files are shared by all the workers. A bank in memory is shared by
    forked workers, and copied, still compressed, to spawned ones.

    :param bank: in memory or on disk; for one of our SB3 buffers, pass `buffer.bank`
    :param n_steps: sum up to this many rewards, as `Bank.sample` does
    :param gamma: the discount for each step
    :raises ValueError: if `n_steps` or `gamma` is out of range
    :raises KeyError: on reading a transition that newer ones have since pushed out of the bank

    Example::

        dataset = Transitions(bank)
        loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, collate_fn=dataset.collate)
        assert next(iter(loader)).obs.shape == (32, 4)
    """

    def __init__(self, bank: Bank, *, n_steps: int = 1, gamma: float = 0.99) -> None:
        ids = facts(bank).ids
        bank.get([], n_steps=n_steps, gamma=gamma)  # refuses bad options here, and not later in a worker
        self._first_id, self._length = ids.start, len(ids)
        if bank.directory is not None:
            with suppress(ValueError):  # A closed bank cannot be flushed, and has no need to be.
                bank.flush()
            bank = reader_of(bank)
        self._bank, self._n_steps, self._gamma = bank, n_steps, gamma

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Batch]:
        places, length = np.asarray(indices), self._length
        if places.ndim != 1 or (places.size and places.dtype.kind not in "iu"):
            raise TypeError("An index of Transitions is one integer. For a batch, use a DataLoader.")
        if places.size and not -length <= places.min() <= places.max() < length:
            raise IndexError(f"An index is out of range for a dataset of {length:,} transitions.")
        if data.get_worker_info() is not None:  # The bank is this worker's copy, and others share the cores.
            self._bank.threads = 1
        ids = self._first_id + places.astype(np.int64) % max(length, 1)
        try:
            return _Rows(self._bank.get(ids, n_steps=self._n_steps, gamma=self._gamma))
        except KeyError as error:
            raise KeyError(
                f"Item {ids.min() - self._first_id} has been pushed out of the bank since this dataset was "
                "made. Make a new Transitions after adding, or give it bank.copy()."
            ) from error

    @staticmethod
    def collate(items: Sequence[Batch]) -> Batch:
        """A `collate_fn` with the default's result. It is faster, since it does not split and restack rows.

        :param items: what the `DataLoader` fetched
        :returns: a `Batch` of tensors
        """
        return (
            data.default_convert(items.batch) if isinstance(items, _Rows) else data.default_collate([*items])
        )
