"""`Mixture`: batches with a fixed share from each of several banks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaybank._arguments import whole_number
from replaybank.bank import reading
from replaybank.bank.batches import Batch, Sequences, Windows
from replaybank.bank.copying import refuse_differences
from replaybank.bank.prefetch import batches
from replaybank.bank.readable import Readable, read_from
from replaybank.schema import values
from replaybank.schema.tree import mapped
from replaybank.storage.outlet import Outlet


class Mixture:
    """Samples from several banks at once, such as demonstrations and new experience, without copying them.

    A batch holds the first bank's rows, then the second's, and so on; `shares` says how many of each. An `id`
    is that of the row's own bank, and each bank draws with its own generator and priorities.

    :param banks: banks or views with the same spaces and fields, and on the same device
    :param weights: each bank's share of every batch; they need not add up to 1
    :raises ValueError: if the banks differ, or a weight is negative

    Example::

        demonstrations = bank.select(lambda episode: episode.total_reward > 20)
        mixture = Mixture([demonstrations, bank], [0.25, 0.75])
        batch = mixture.sample(256)
        assert mixture.shares(256) == [64, 192]
    """

    def __init__(self, banks: Sequence[Readable], weights: ArrayLike) -> None:
        self.banks = tuple(banks)
        parts = [read_from(bank, lambda ring, lens: (ring, lens.outlet)) for bank in self.banks]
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

    def shares(self, batch_size: int) -> list[int]:
        """Say how a batch is divided among the banks. The largest remainders are rounded up.

        :param batch_size: the size of the batch
        :returns: the number of rows from each bank
        """
        exact = self._weights * whole_number("batch_size", batch_size, 0, 1 << 40)
        shares = exact.astype(np.int64)
        shares[np.argsort(shares - exact, kind="stable")[: batch_size - shares.sum()]] += 1
        return shares.tolist()

    def _begin(
        self, function: Callable[..., Any], size: int, *sizes: int, **options: Any
    ) -> Callable[[], Any]:
        shares = [(number, share) for number, share in enumerate(self.shares(size)) if share]
        pending = []
        for number, share in shares or [(int(self._weights.argmax()), 0)]:
            try:
                pending.append(read_from(self.banks[number], function, share, *sizes, **options))
            except ValueError as error:
                raise ValueError(
                    f"Cannot sample from bank number {number} of the mixture. {error}"
                ) from error
        outlet = self._outlet
        return lambda: mapped(lambda *arrays: outlet.concatenate(arrays), *[finish() for finish in pending])

    @property
    def _outlet(self) -> Outlet:
        return read_from(self.banks[0], lambda ring, lens: lens.outlet)

    def sample(
        self,
        batch_size: int,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        beta: float = 0.4,
        normalize: str = "batch",
    ) -> Batch:
        """Draw each bank's share of a batch of transitions.

        :param batch_size: the number of transitions in all
        :param n_steps: as in `Bank.sample`
        :param gamma: as in `Bank.sample`
        :param beta: as in `Bank.sample`
        :param normalize: as in `Bank.sample`, for each bank's share on its own
        :returns: a `Batch`
        :raises ValueError: if a bank that has a share is empty
        """
        return self._begin(
            reading.sample, batch_size, n_steps=n_steps, gamma=gamma, beta=beta, normalize=normalize
        )()

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        cross_episodes: bool = False,
        beta: float = 0.4,
        normalize: str = "batch",
    ) -> Sequences:
        """Draw each bank's share of a batch of sequences. A sequence comes from one bank.

        :param batch_size: the number of sequences in all
        :param length: as in `Bank.sample_sequences`
        :param cross_episodes: as in `Bank.sample_sequences`
        :param beta: as in `Bank.sample_sequences`
        :param normalize: as in `sample`
        :returns: `Sequences`
        :raises ValueError: if a bank that has a share has no sequence of that length
        """
        options: dict[str, Any] = {"cross_episodes": cross_episodes, "beta": beta, "normalize": normalize}
        return self._begin(reading.sample_sequences, batch_size, length, **options)()

    def sample_windows(self, batch_size: int, **options: Any) -> Windows:
        """Draw each bank's share of a batch of windows.

        :param batch_size: the number of windows in all
        :param options: as in `Bank.sample_windows`
        :returns: `Windows`
        :raises ValueError: if a bank that has a share is empty
        """
        return self._begin(reading.sample_windows, batch_size, **options)()

    def batches(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        prefetch: int = 2,
        windows: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Iterate over batches without end, decoding them in the background.

        :param batch_size: the number of transitions or sequences in a batch
        :param length: as in `Bank.batches`
        :param prefetch: as in `Bank.batches`
        :param windows: as in `Bank.batches`
        :param options: as in `Bank.batches`
        :returns: an iterator
        """
        return batches(self._begin, batch_size, length, windows, prefetch, options, self._outlet.may_prefetch)
