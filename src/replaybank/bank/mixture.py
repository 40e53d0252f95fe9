"""`Mixture`: batches with a fixed share from each of several banks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from replaybank._arguments import whole_number
from replaybank.bank.batches import Array, Batch, Sequences, Windows
from replaybank.bank.keywords import ForEpisodes, ForSequences, ForTransitions, ForWindows
from replaybank.bank.making.copying import refuse_differences
from replaybank.bank.reading import mixed_ids, selection, whole_episodes
from replaybank.bank.reading.ahead import Ahead
from replaybank.bank.reading.prefetch import BatchSource, Prefetcher, batches
from replaybank.bank.reading.readable import Readable
from replaybank.bank.reading.sequences import sample_sequences
from replaybank.bank.reading.windows import sample_windows
from replaybank.bank.ring import Ring
from replaybank.bank.writing import updates
from replaybank.sampling.chain import NONE
from replaybank.sampling.draws import CopySeed
from replaybank.sampling.shares import divide
from replaybank.schema import values
from replaybank.storage.outlet import Outlet

T = TypeVar("T")
_TRIES = 100  # at reading episodes that another thread keeps pushing out


def _shuffled(pending: Mapping[int, Callable[[], Any]], rows: np.ndarray, outlet: Outlet) -> Any:
    """Decode each bank's part, and put the parts' rows, in turn, at `rows`."""
    parts = {place: finish() for place, finish in pending.items()}
    batches = [part._replace(id=mixed_ids.mixed(place, part.id)) for place, part in parts.items()]
    for part in batches:
        if part.fields.keys() != batches[0].fields.keys():
            raise ValueError(
                f"The banks of the mixture now have different fields: {list(batches[0].fields)} and "
                f"{list(part.fields)}. Call add_field on each."
            )
    return outlet.merge(batches, rows)


def _showing_discounts(function: Callable[..., T]) -> Callable[..., T]:
    @wraps(function)
    def read(ring: Ring, lens: selection.Lens, *args: Any, **options: Any) -> T:
        return function(ring, lens._replace(shows_discounts=True), *args, **options)

    return read


class Mixture(Generic[Array]):
    """Samples from several banks at once, such as demonstrations and new experience, without copying them.

    Each batch holds each bank's share, rounded up or down so that the shares are exact over time, in shuffled
    rows. Each bank draws with its own generator and priorities. A batch's ids are the mixture's own: pass
    them to its `source`, `update` and `update_priorities`, and not to a bank.

    :param banks: banks or views with the same spaces and fields, and on the same device
    :param weights: each bank's share of every batch; they need not add up to 1
    :raises ValueError: if the banks differ, or a weight is negative

    Example::

        demonstrations = bank.select(lambda episode: episode.total_reward > 20)
        mixture = Mixture([demonstrations, bank], [0.25, 0.75])
        batch = mixture.sample(256)
        assert (mixture.source(batch.id) == 0).sum() == 64
    """

    def __init__(self, banks: Sequence[Readable[Array]], weights: ArrayLike) -> None:
        self.banks = tuple(banks)
        if len(self.banks) > mixed_ids.MAX_BANKS:
            raise ValueError(
                f"A mixture has at most {mixed_ids.MAX_BANKS:,} banks. Concatenate some of them."
            )
        parts = [(bank._ring, bank._lens.outlet) for bank in map(Readable._checked, self.banks)]
        refuse_differences([ring for ring, _ in parts], "mix")
        if len({outlet.device for _, outlet in parts}) > 1:
            raise ValueError(
                "Cannot mix these banks: their batches are on different devices. Call on(device) on all."
            )
        given = values.numeric("weights", weights).astype(np.float64)
        if given.shape != (len(self.banks),) or not ((given >= 0).all() and 0 < given.sum() < np.inf):
            raise ValueError(
                f"weights must be {len(self.banks)} numbers, one for each bank, that are not negative and "
                f"not all zero. Got {given.tolist()}."
            )
        self._weights = given / given.sum()
        self._owed: np.ndarray | None = None  # the rows that each bank has had too few
        self._ahead = Ahead()

    def __getstate__(self) -> dict[str, Any]:
        draws = self.banks[0]._ring.draws
        return vars(self) | {"_seed": CopySeed(draws)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_owed": None, "_ahead": Ahead()} | state)
        if vars(self).pop("_seed", None) is not None:  # A copy draws its own batches.
            self._ahead = Ahead()

    def _refuse_other_gammas(self) -> None:
        gammas = {bank.gamma for bank, weight in zip(self.banks, self._weights, strict=True) if weight}
        if len(gammas) > 1:
            raise ValueError(
                f"The banks of the mixture have different discounts: {sorted(gammas)}. Set each bank's gamma "
                "to the same, or pass gamma."
            )

    def _read_each(
        self, function: Callable[..., T], parts: Mapping[int, Any], *args: Any, **options: Any
    ) -> dict[int, T]:
        """`parts` has the first argument for each of some banks."""
        if function is not selection.sample and any(bank._ring.schema.has_discounts for bank in self.banks):
            function = _showing_discounts(function)
        found = {}
        for place, part in parts.items():
            try:
                found[place] = self.banks[place]._read(function, part, *args, **options)
            except ValueError as error:
                raise ValueError(f"Cannot sample from bank number {place} of the mixture. {error}") from error
        return found

    def _longest_episodes(
        self, shares: Mapping[int, int], length: None, newest: int | None = None, **options: Any
    ) -> dict[int, Callable[[], Any]]:
        """All the banks draw before any reads, since the longest episode of all sets the length."""

        def attempt() -> dict[int, Callable[[], Any]]:
            drawn = self._read_each(whole_episodes.draw, shares, newest)
            ids = {place: firsts for place, (firsts, _) in drawn.items()}
            longest = max(steps for _, steps in drawn.values())
            return self._read_each(whole_episodes.read, ids, longest, **options)

        for _ in range(_TRIES - 1):
            with suppress(KeyError):
                return attempt()
        return attempt()

    def _begin(
        self, function: Callable[..., Any], size: int, *sizes: int, **options: Any
    ) -> Callable[[], Any]:
        size = whole_number("batch_size", size, 0, 1 << 40)
        if function is selection.sample and options.get("gamma") is None:
            self._refuse_other_gammas()
        largest = int(self._weights.argmax())
        ring = self.banks[largest]._ring
        with ring.lock:
            counts, owed = divide(self._weights * size, self._owed, ring.rng)
        shares = {place: counts[place] for place in np.flatnonzero(counts).tolist() or [largest]}
        if function is whole_episodes.sample_episodes and options["length"] is None:
            pending = self._longest_episodes(shares, **options)
        else:
            pending = self._read_each(function, shares, *sizes, **options)
        self._owed = owed
        with ring.lock:
            rows = ring.rng.permutation(size)
        return partial(_shuffled, pending, rows, self._outlet)

    @property
    def _outlet(self) -> Outlet:
        return self.banks[0]._lens.outlet

    def sample(
        self,
        batch_size: int,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        beta: float = 0.4,
        normalize: str = "batch",
        keys: Collection[Any] | None = None,
        newest: int | None = None,
    ) -> Batch[Array]:
        """Draw each bank's share of a batch of transitions.

        :param batch_size: the number of transitions in all
        :param n_steps: as in `Bank.sample`
        :param gamma: by default the banks', which must then be the same
        :param beta: as in `Bank.sample`
        :param normalize: as in `Bank.sample`, for each bank's share on its own
        :param keys: as in `Bank.sample`
        :param newest: draw each bank's share among this many of its own newest transitions
        :returns: a `Batch`
        :raises ValueError: if a bank that has a share is empty
        """
        return self._begin(
            selection.sample,
            batch_size,
            n_steps=n_steps,
            gamma=gamma,
            beta=beta,
            normalize=normalize,
            keys=keys,
            newest=newest,
        )()

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        cross_episodes: bool = False,
        beta: float = 0.4,
        normalize: str = "batch",
        keys: Collection[Any] | None = None,
        newest: int | None = None,
    ) -> Sequences[Array]:
        """Draw each bank's share of a batch of sequences. A sequence comes from one bank.

        :param batch_size: the number of sequences in all
        :param length: as in `Bank.sample_sequences`
        :param cross_episodes: as in `Bank.sample_sequences`
        :param beta: as in `Bank.sample_sequences`
        :param normalize: as in `sample`
        :param keys: as in `sample`
        :param newest: as in `sample`
        :returns: `Sequences`
        :raises ValueError: if a bank that has a share has no sequence of that length
        """
        options: dict[str, Any] = {"cross_episodes": cross_episodes, "beta": beta, "normalize": normalize}
        return self._begin(sample_sequences, batch_size, length, keys=keys, newest=newest, **options)()

    def sample_episodes(
        self, batch_size: int, *, length: int | None = None, **options: Unpack[ForEpisodes]
    ) -> Windows[Array]:
        """Draw each bank's share of a batch of whole episodes.

        :param batch_size: the number of episodes in all
        :param length: as in `Bank.sample_episodes`
        :param options: as in `Bank.sample_episodes`
        :returns: `Windows`
        :raises ValueError: if a bank that has a share has no whole episode
        """
        return self._begin(whole_episodes.sample_episodes, batch_size, length=length, **options)()

    def sample_windows(self, batch_size: int, **options: Unpack[ForWindows]) -> Windows[Array]:
        """Draw each bank's share of a batch of windows.

        :param batch_size: the number of windows in all
        :param options: as in `Bank.sample_windows`
        :returns: `Windows`
        :raises ValueError: if a bank that has a share is empty
        """
        return self._begin(sample_windows, batch_size, **options)()

    @overload
    def batches(
        self,
        batch_size: int,
        *,
        length: None = None,
        prefetch: int = 2,
        windows: None = None,
        **options: Unpack[ForTransitions],
    ) -> Prefetcher[Batch[Array]]: ...

    @overload
    def batches(
        self, batch_size: int, *, length: int, prefetch: int = 2, **options: Unpack[ForSequences]
    ) -> Prefetcher[Sequences[Array]]: ...

    @overload
    def batches(
        self, batch_size: int, *, windows: Mapping[str, Any], prefetch: int = 2, **options: Unpack[ForWindows]
    ) -> Prefetcher[Windows[Array]]: ...

    @overload
    def batches(
        self,
        batch_size: int,
        *,
        episodes: Literal[True],
        length: int | None = None,
        prefetch: int = 2,
        **options: Unpack[ForEpisodes],
    ) -> Prefetcher[Windows[Array]]: ...

    def batches(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        prefetch: int = 2,
        windows: Mapping[str, Any] | None = None,
        episodes: bool = False,
        **options: Any,
    ) -> Prefetcher[Any]:
        """Iterate over batches without end, decoding them in the background.

        :param batch_size: the number of transitions or sequences in a batch
        :param length: as in `Bank.batches`
        :param prefetch: as in `Bank.batches`
        :param windows: as in `Bank.batches`
        :param episodes: as in `Bank.batches`
        :param options: as in `Bank.batches`
        :returns: an iterator
        """
        source = BatchSource(self._begin, self._ahead, self._outlet)
        return batches(source, batch_size, length, windows, episodes, prefetch, options)

    def _checked(self, ids: ArrayLike) -> np.ndarray:
        array = values.numeric("ids", ids)
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"ids is {array.dtype}, but an id is an integer. Pass those of a sampled batch.")
        array = array.astype(np.int64)
        places = mixed_ids.places(array[array != NONE])
        if ((places < 0) | (places >= len(self.banks))).any():
            raise ValueError(
                "ids holds one that this mixture never gave. Pass those of one of its batches; a bank's own "
                "ids go to that bank."
            )
        return array

    def source(self, ids: ArrayLike) -> np.ndarray:
        """Tell which bank each row came from.

        :param ids: from its batches, of any shape
        :returns: for each, its bank's place in `banks`; -1 for the id -1
        :raises ValueError: if the mixture never gave one of them
        """
        return mixed_ids.places(self._checked(ids))

    def _shared_out(self, ids: ArrayLike) -> list[tuple[Readable, np.ndarray]]:
        """Each bank that has rows among these ids, with its own ids for them and -1 for the rest."""
        array = self._checked(ids)
        places = np.unique(mixed_ids.places(array[array != NONE])).tolist()
        return [(self.banks[place], mixed_ids.own(place, array)) for place in places]

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """Read the priorities of transitions in their banks, as they were given.

        :param ids: from its batches, of any shape
        :returns: a float64 for each; NaN for the id -1, and for a row from a bank that has none
        :raises ValueError: if none of the banks has priorities, or the mixture never gave one of the ids
        :raises KeyError: if one of them is no longer held
        """
        found = np.full(self._checked(ids).shape, np.nan)
        for bank, own in self._prioritized_parts(ids):
            found[own != NONE] = bank.priorities(own[own != NONE])
        return found

    def _prioritized_parts(self, ids: ArrayLike) -> list[tuple[Readable, np.ndarray]]:
        if not any(map(_is_prioritized, self.banks)):
            raise ValueError("There are no priorities in this mixture. Build a bank with prioritized=True.")
        return [(bank, own) for bank, own in self._shared_out(ids) if _is_prioritized(bank)]

    def update(self, ids: ArrayLike, **fields: Any) -> None:
        """Give new rewards, or new values of fields, to transitions in their banks: to all, or to none.

        :param ids: from its batches, of any shape
        :param fields: as in `Bank.update`
        :raises ValueError: as `Bank.update` does, or if one of the rows is from a bank that is read-only
        """
        parts = self._shared_out(ids)
        for bank, own in parts:
            updates.check(bank._changeable_ring(), own, fields)
        for bank, own in parts:
            bank.update(own, **fields)
        self._ahead.drop_loaded()

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give new priorities to transitions in their banks. Rows from a bank that has none are skipped.

        :param ids: from its batches, of any shape
        :param priorities: one for each id
        :raises ValueError: as `Bank.update_priorities` does, or if none of the banks has priorities
        """
        parts = self._prioritized_parts(ids)
        for bank, own in parts:
            updates.check_priorities(bank._changeable_ring(), own, priorities)
        for bank, own in parts:
            bank.update_priorities(own, priorities)


def _is_prioritized(bank: Readable) -> bool:
    return bank._ring.is_prioritized
