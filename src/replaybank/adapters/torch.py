"""A bank as a PyTorch `Dataset`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from replaybank._extras import require
from replaybank.bank.bank import Bank
from replaybank.bank.batches import Batch, Windows
from replaybank.bank.internals import Internals
from replaybank.bank.reading.origin import Origin
from replaybank.bank.view import View
from replaybank.schema.tree import leaves, mapped

if TYPE_CHECKING:
    from torch.utils import data
else:
    data = require("torch.utils.data", "torch")

__all__ = ["Transitions"]


class _Rows(Sequence[Any]):
    """A decoded batch that reads as a list of transitions, which is what any `collate_fn` expects."""

    def __init__(self, batch: Any, length: int) -> None:
        self.batch = batch
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return mapped(itemgetter(index), self.batch)


class Transitions(data.Dataset[Batch]):
    """The transitions that a bank holds now, oldest first, as a map-style dataset.

    An item is a `Batch` with no batch axis, so a `DataLoader` gives a `Batch` of tensors. Each batch is
    decoded in one call, unless a subclass overrides `__getitem__`. Transitions added later are not part of
    the dataset.

    A bank on disk is flushed, and its files are shared by all the workers. A bank in memory is shared by
    forked workers, and copied, still compressed, to spawned ones.

    :param bank: in memory or on disk, or a `View` of one; for one of our SB3 buffers, pass `buffer.bank`
    :param n_steps: sum up to this many rewards, as `Bank.sample` does
    :param gamma: the discount for each step; by default, the bank's
    :param windows: give `Windows` in place of a `Batch`, with these arguments of `Bank.get_windows`
    :param keys: the entries of a `Dict` observation to give; the others are not decoded
    :param transform: a function from a batch of NumPy arrays to a batch with as many rows, as for
        normalising or augmenting. It runs in the workers, and may give any nesting of dicts and tuples.
    :raises ValueError: if an argument is out of range
    :raises KeyError: on reading a transition that newer ones have since pushed out of the bank

    Example::

        dataset = Transitions(bank)
        loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, collate_fn=dataset.collate)
        assert next(iter(loader)).obs.shape == (32, 4)
    """

    _ids: np.ndarray | None = None  # for a view; a bank's are consecutive
    _windows: dict[str, Any] | None = None
    _origin: Origin | None = None
    _keys: Collection[Any] | None = None
    _transform: Callable[[Any], Any] | None = None

    def __init__(
        self,
        bank: Bank | View,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        windows: Mapping[str, Any] | None = None,
        keys: Collection[Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise ValueError(f"transform must be a function of a batch, not a {type(transform).__name__}.")
        if keys is not None and windows is not None and windows.get("keys") is not None:
            raise ValueError("keys is given twice, on its own and in windows. Leave one out.")
        self._keys = keys
        self._transform = transform
        ids = Internals(bank).summary().ids
        self._first_id = ids.start
        self._length = len(ids)
        if isinstance(bank, View):
            self._ids = bank.ids
            self._length = len(self._ids)
        newest = ids.stop - 1 if self._ids is None else int(self._ids.max(initial=-1))
        self._origin = Internals(bank).origin(newest)
        if windows is not None and n_steps != 1:
            raise ValueError(
                'n_steps does not apply to windows. Ask for the rewards: windows={"reward": range(n)}.'
            )
        self._windows = None if windows is None else dict(windows)
        if self._windows is not None and keys is not None:
            self._windows["keys"] = keys
        self._bank = Internals(bank).bank
        self._n_steps = n_steps
        self._gamma = bank.gamma if gamma is None else gamma
        self._get(np.zeros(0, np.int64))  # refuses bad options here, and not later in a worker
        if self._bank.directory is not None:
            with suppress(ValueError):  # A closed bank cannot be flushed, and has no need to be.
                self._bank.flush()
            self._bank = Internals(self._bank).reader()

    def _get(self, ids: np.ndarray) -> Batch | Windows:
        if self._windows is None:
            return self._bank.get(ids, n_steps=self._n_steps, gamma=self._gamma, keys=self._keys)
        return self._bank.get_windows(ids, **self._windows)

    def __len__(self) -> int:
        return self._length

    @property
    def _reads_singly(self) -> bool:
        """Whether a subclass changes single items, and leaves batches to this class."""
        cls = type(self)
        return cls.__getitem__ is not Transitions.__getitem__ and cls.__getitems__ is Transitions.__getitems__

    def __getitem__(self, index: int) -> Batch:
        return (self._rows if self._reads_singly else self.__getitems__)([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Batch]:
        return [self[index] for index in indices] if self._reads_singly else self._rows(indices)

    def _rows(self, indices: Sequence[int]) -> Sequence[Batch]:
        places = np.asarray(indices)
        length = self._length
        if places.ndim != 1 or (places.size and places.dtype.kind not in "iu"):
            raise TypeError("An index of Transitions is one integer. For a batch, use a DataLoader.")
        if places.size and not -length <= places.min() <= places.max() < length:
            raise IndexError(f"An index is out of range for a dataset of {length:,} transitions.")
        if data.get_worker_info() is not None:  # The bank is this worker's copy, and others share the cores.
            self._bank.threads = 1
        if (origin := self._origin) is not None:
            Internals(self._bank).check_origin(origin)
        items = places.astype(np.int64) % max(length, 1)
        try:
            batch = self._get(self._first_id + items if self._ids is None else self._ids[items])
        except KeyError as error:
            raise KeyError(
                f"Item {items.min()} has been pushed out of the bank since this dataset was "
                "made. Make a new Transitions after adding, or give it bank.copy()."
            ) from error
        if self._transform is not None:
            batch = self._transform(batch)
            if not all(hasattr(x, "shape") and x.shape[:1] == items.shape for x in leaves(batch)):
                raise ValueError(
                    f"transform must return a batch: arrays or tensors with {len(items):,} rows each, as it "
                    "was given, in any nesting of dicts and tuples."
                )
        return _Rows(batch, len(items))

    @staticmethod
    def collate(items: Sequence[Batch]) -> Batch:
        """A `collate_fn` with the default's result. It is faster, since it does not split and restack rows.

        :param items: what the `DataLoader` fetched
        :returns: a `Batch` of tensors
        """
        return (
            data.default_convert(items.batch) if isinstance(items, _Rows) else data.default_collate([*items])
        )
