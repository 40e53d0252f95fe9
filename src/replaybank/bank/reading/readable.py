"""What a `Bank` and a `View` of one have in common: reading."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from replaybank.bank import loading
from replaybank.bank.batches import Array, Batch, Sequences, Windows
from replaybank.bank.keywords import ForEpisodes, ForSequences, ForTransitions, ForWindows, Offsets
from replaybank.bank.reading import along, following, selection
from replaybank.bank.reading.prefetch import BatchSource, Prefetcher, batches
from replaybank.bank.reading.sequences import get_sequences, sample_sequences
from replaybank.bank.reading.stats import stats
from replaybank.bank.reading.whole_episodes import sample_episodes
from replaybank.bank.reading.windows import get_windows, sample_windows
from replaybank.bank.ring import Ring
from replaybank.bank.scope import PLAIN
from replaybank.bank.writing import updates
from replaybank.storage.columns import Damaged, Overwritten

T = TypeVar("T")
_BATCH_READS = 100  # the tries at reading a batch whose rows a writer keeps replacing


class Readable(Generic[Array]):
    _lens = PLAIN
    _bank: Any = None  # of a view
    _held: Ring  # of a bank
    _episodes: tuple[object, Any] | None  # a bank's last list of them, and what it was made from

    @property
    def _ring(self) -> Ring:
        """For a reader of a bank on disk, the ring as it was last flushed."""
        bank = self if self._bank is None else self._bank
        ring = bank._held
        if ring.disk is not None and ring.disk.is_outdated():
            bank._episodes = None  # They would hold it back.
            ring = bank._held = following.latest(ring)
        if ring.ends_at is not None:
            ring.read_ends()
        return ring

    def _refuse_changes(self) -> None:
        """Raise if the transitions belong to an SB3 buffer."""
        raise NotImplementedError

    def _changeable_ring(self) -> Ring:
        self._refuse_changes()
        ring = self._ring
        if ring.disk is not None:
            ring.disk.refuse_changes()
        return ring

    @staticmethod
    def _checked(given: Any) -> Readable:
        if not isinstance(given, Readable):
            raise TypeError(
                f"Expected a Bank, not a {type(given).__name__}. Our SB3 buffers have theirs as .bank."
            )
        return given

    def _read(self, read: Callable[..., T], *args: Any, **options: Any) -> T:
        """Call a function on the ring and the lens. It is called again if a writer elsewhere overtakes it."""
        if (ring := self._ring).disk is None:
            return read(ring, self._lens, *args, **options)
        return self._read_all(
            [self], lambda rings: read(rings[0], self._lens, *args, **options), _BATCH_READS, is_brief=True
        )

    @classmethod
    def _read_all(
        cls,
        banks: Sequence[Readable],
        read: Callable[[list[Ring]], T],
        tries: int = loading.WHOLE_READS,
        is_brief: bool = False,
    ) -> T:
        """If a writer replaces rows while `read` runs, it starts again from that writer's last flush.

        Unless it `is_brief`, it sees one flush throughout, whatever other threads read meanwhile.
        """
        rings = [cls._checked(bank)._ring for bank in banks]
        for ring in () if is_brief else rings:
            following.hold_back(ring, read)
        disks = [ring.disk for ring in rings]
        try:
            return read(rings)
        except (Overwritten, Damaged):
            if tries == 1 or not any(disk and disk.is_outdated() for disk in disks):
                raise
        return cls._read_all(banks, read, tries - 1, is_brief)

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
        """Draw transitions with replacement: uniformly, or by priority if the bank has priorities.

        :param batch_size: the number of transitions
        :param n_steps: sum up to this many rewards, stopping at the episode's end and at the newest step
        :param gamma: the discount for each step; by default, the bank's
        :param beta: the exponent of the importance weights
        :param normalize: scale the weights so that the largest is 1 in the `"batch"`, or in the whole
            `"buffer"`
        :param keys: the entries of a `Dict` observation to give; the others are not decoded
        :param newest: draw only among this many of the newest transitions, as if the bank held no others
        :returns: a `Batch`, whose arrays are yours to change
        :raises ValueError: if the bank is empty, or an argument is out of range

        Example::

            assert bank.sample(32, n_steps=3).obs.shape == (32, 4)
        """
        return self._read(
            selection.sample,
            batch_size,
            n_steps=n_steps,
            gamma=gamma,
            beta=beta,
            normalize=normalize,
            keys=keys,
            newest=newest,
        )()

    def get(
        self,
        ids: ArrayLike,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        keys: Collection[Any] | None = None,
    ) -> Batch[Array]:
        """Read the transitions with these ids.

        :param ids: a list of ids, from `Bank.ids` or from a batch
        :param n_steps: as in `sample`
        :param gamma: as in `sample`
        :param keys: as in `sample`
        :returns: a `Batch` in the order of `ids`. A weight is 1, or 0 for the last step of an episode that
            has no final observation and did not terminate.
        :raises KeyError: if one of them is not held

        Example::

            newest = bank.get(bank.ids[-10:])
        """
        return self._read(selection.get, ids, n_steps, gamma, keys)()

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
        """Draw sequences of consecutive steps, each from one environment.

        Every possible sequence is equally likely. With priorities, one is drawn by its first step's.

        :param batch_size: the number of sequences
        :param length: the number of steps in each
        :param cross_episodes: let a sequence continue from one episode into the next
        :param beta: the exponent of the importance weights
        :param normalize: as in `sample`
        :param keys: as in `sample`
        :param newest: as in `sample`; every step of a sequence is among them
        :returns: `Sequences`
        :raises ValueError: if there is no sequence of that length; the message names the longest

        Example::

            assert bank.sample_sequences(16, 8).obs.shape == (16, 8, 4)
        """
        return self._read(
            sample_sequences,
            batch_size,
            length,
            cross_episodes=cross_episodes,
            beta=beta,
            normalize=normalize,
            keys=keys,
            newest=newest,
        )()

    def get_sequences(
        self,
        ids: ArrayLike,
        length: int,
        *,
        cross_episodes: bool = False,
        keys: Collection[Any] | None = None,
    ) -> Sequences[Array]:
        """Read the sequences that start at the transitions with these ids.

        :param ids: as in `get`
        :param length: the number of steps in each, closing steps included
        :param cross_episodes: as in `sample_sequences`
        :param keys: as in `sample`
        :returns: `Sequences` in the order of `ids`, with every weight 1
        :raises KeyError: if one of them is not held, or its sequence is too short

        Example::

            assert bank.get_sequences(bank.episodes[0].id[:1], 4).is_first[0, 0]
        """
        return self._read(get_sequences, ids, length, cross_episodes, keys)()

    def sample_episodes(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        keys: Collection[Any] | None = None,
        pad: str = "zero",
        newest: int | None = None,
    ) -> Windows[Array]:
        """Draw whole episodes with replacement. Each is equally likely, whatever its length or priorities.

        :param batch_size: the number of episodes
        :param length: cut or pad each to this many steps, up to 2 ** 20; by default, the longest one's
        :param keys: as in `sample`
        :param pad: as in `sample_windows`
        :param newest: draw only episodes that lie wholly among this many of the newest transitions
        :returns: `Windows` from each one's first step, with T + 1 observations and T of all else. The masks
            show where each ends, and every weight is 1.
        :raises ValueError: if there is no whole episode, or the batch would take more than 32 GiB

        Example::

            episodes = bank.sample_episodes(8)
            lengths = episodes.action_mask.sum(axis=1)
            assert episodes.obs.shape == (8, lengths.max() + 1, 4)
        """
        return self._read(sample_episodes, batch_size, length=length, keys=keys, pad=pad, newest=newest)()

    def sample_windows(
        self,
        batch_size: int,
        *,
        obs: Offsets | Mapping[Any, Offsets] = (0,),
        action: Offsets = (0,),
        reward: Offsets = (0,),
        fields: Offsets = (0,),
        keys: Collection[Any] | None = None,
        pad: str = "edge",
        beta: float = 0.4,
        normalize: str = "batch",
        newest: int | None = None,
    ) -> Windows[Array]:
        """Draw transitions as `sample` does, and give the steps at some offsets from each, within its
        episode.

        :param batch_size: the number of windows
        :param obs: the offsets of the observations, in steps and in any order: `(0, 1)` gives `obs` and
            `next_obs`. A list has up to 4,096 offsets, each up to 65,536 either way. For a `Dict`
            observation, a dict gives the offsets of each key, and only those keys.
        :param action: the offsets of the actions
        :param reward: the offsets of the rewards
        :param fields: the offsets of the fields
        :param keys: as in `sample`
        :param pad: outside the episode, give the nearest value inside (`"edge"`), or `"zero"`
        :param beta: as in `sample`
        :param normalize: as in `sample`
        :param newest: as in `sample`; a negative offset may still read an older step
        :returns: `Windows`
        :raises ValueError: if the bank is empty, a key is unknown, or an argument is out of range

        Example::

            assert bank.sample_windows(32, obs=range(-3, 1)).obs.shape == (32, 4, 4)
        """
        return self._read(sample_windows, batch_size, obs=obs, action=action, reward=reward, fields=fields,
            keys=keys, pad=pad, beta=beta, normalize=normalize, newest=newest,
        )()  # fmt: skip

    def get_windows(
        self,
        ids: ArrayLike,
        *,
        obs: Offsets | Mapping[Any, Offsets] = (0,),
        action: Offsets = (0,),
        reward: Offsets = (0,),
        fields: Offsets = (0,),
        keys: Collection[Any] | None = None,
        pad: str = "edge",
    ) -> Windows[Array]:
        """Read the windows around the transitions with these ids.

        :param ids: as in `get`
        :param obs: as in `sample_windows`
        :param action: as in `sample_windows`
        :param reward: as in `sample_windows`
        :param fields: as in `sample_windows`
        :param keys: as in `sample_windows`
        :param pad: as in `sample_windows`
        :returns: `Windows` in the order of `ids`, with every weight 1
        :raises KeyError: if one of them is not held

        Example::

            assert not bank.get_windows(bank.ids[:1], action=(-1,)).action_mask.any()
        """
        return self._read(get_windows, ids, (obs, action, reward, fields), keys, pad)()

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

        A batch is chosen on the caller's thread, `prefetch` calls before it is returned. So a seed gives the
        same batches, and a batch does not reflect what was added or updated after it was chosen. Those
        that are waiting are saved with the bank, and after a load, the same call gives them first.

        :param batch_size: the number of transitions or sequences in a batch
        :param length: give `Sequences` of this length in place of a `Batch`
        :param prefetch: how many batches to keep ready
        :param windows: give `Windows`, with these arguments of `sample_windows`
        :param episodes: give the `Windows` of `sample_episodes`, which also takes any `length`
        :param options: the other arguments of `sample`, or of the sampler that was chosen in its place
        :returns: an iterator, whose `next` raises the errors of those methods

        Example::

            batches = bank.batches(256, n_steps=3)
            batch = next(batches)
        """
        source = BatchSource(self._read, self._ring.ahead, self._lens.outlet, self._lens.scope.name())
        return batches(source, batch_size, length, windows, episodes, prefetch, options)

    def locate(self, ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Find where transitions lie in their episodes.

        :param ids: of any shape
        :returns: the id of the oldest held transition of each one's episode, and the steps from that one
        :raises KeyError: if one of them is not held

        Example::

            firsts, steps = bank.locate(bank.episodes[1].id)
            assert (firsts == bank.episodes[1].id[0]).all() and steps[3] == 3
        """
        return self._read(along.locate, ids)

    def future(self, ids: ArrayLike, *, gamma: float | None = None) -> np.ndarray:
        """For each transition, draw one of its episode from itself on. Its `next_obs` is a hindsight goal.

        :param ids: of any shape. Episodes in progress count. A later step with no next observation, which
            did not terminate, is never drawn.
        :param gamma: draw with weights `gamma ** distance`; by default, uniformly
        :returns: an id for each
        :raises KeyError: if one of them is not held

        Example::

            goals = bank.get(bank.future(bank.sample(32).id)).next_obs
        """
        return self._read(along.future, ids, gamma)

    def returns_to_go(self, ids: ArrayLike, *, gamma: float | None = None) -> np.ndarray:
        """Sum the discounted rewards from each transition to its episode's end, or to its newest step.

        A bank that is asked often and does not change keeps all the sums, in 4 bytes for each reward.

        :param ids: of any shape
        :param gamma: the discount for each step, which its own discount multiplies; by default, the bank's
        :returns: a float32 for each, or for each entry of a `reward_space`, as a NumPy array
        :raises KeyError: if one of them is not held

        Example::

            episode = bank.episodes[0]
            assert bank.returns_to_go(episode.id, gamma=1)[0] == episode.total_reward
        """
        return self._read(along.returns_to_go, ids, gamma)

    def meta(self, ids: ArrayLike) -> list[dict[str, Any]]:
        """Look up the `Episode.meta` of each transition's episode, even if its start has been pushed out.

        :param ids: a list of ids
        :returns: a read-only dict for each, which is empty if its episode has no meta
        :raises KeyError: if one of them is not held

        Example::

            tasks = [meta.get("task") for meta in bank.meta(bank.sample(32).id)]
        """
        return self._read(along.meta, ids)

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """Read the priorities of some transitions, exactly as they were given: before `alpha`.

        :param ids: of any shape
        :returns: a float64 for each, as a NumPy array. One that was given none has the highest that the bank
            held when it was added, or 1.
        :raises ValueError: if the bank has no priorities
        :raises KeyError: if one of them is not held

        Example::

            bank.update_priorities(bank.ids[:2], [0.1, 3.0])
            assert bank.priorities(bank.ids[:2]).tolist() == [0.1, 3.0]
        """
        return self._read(along.priorities, ids)

    def stats(self) -> dict[str, Any]:
        """Measure every array over the transitions held, as for normalising. Other threads wait meanwhile.

        :returns: `{"obs": ..., "action": ..., "reward": ..., "fields": ...}`, nested as in a `Batch`, with
            `Stats` for each array. An image has None: a `Box` with two axes or more, if it is of uint8 or two
            of them have at least 16 entries. Final observations do not count.
        :raises ValueError: if there are no transitions

        Example::

            assert bank.stats()["obs"].mean.shape == (4,)
        """
        return self._read(stats)

    def update(self, ids: ArrayLike, **fields: Any) -> None:
        """Give new rewards, discounts or values of fields, to stored transitions.

        :param ids: of any shape, such as `sequences.id`. Ids that are no longer held, and -1, are skipped.
        :param fields: `reward`, `discount` or any of the bank's fields: values of the shape of `ids` and then
            their own
        :raises ValueError: for an unknown field or a wrong shape, a reward that is not finite, a discount
            outside 0 to 1, or an id that the bank never gave

        Example::

            bank.update(bank.sample(32).id, value=np.ones(32))
        """
        self._refuse_changes()
        updates.update(self._ring, ids, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give new priorities to stored transitions.

        :param ids: of any shape. Ids that are no longer held, and -1, are skipped.
        :param priorities: one for each id; usually the absolute TD errors
        :raises ValueError: if the bank has no priorities, or one is negative or NaN

        Example::

            bank.update_priorities(bank.sample(32).id, np.full(32, 0.5))
        """
        self._refuse_changes()
        self._ring.update_priorities("ids", ids, priorities)

    @property
    def ids(self) -> np.ndarray:
        """The ids of all the transitions held, oldest first."""
        ring = self._ring
        with ring.lock:
            return self._lens.scope.ids(ring)

    def __len__(self) -> int:
        ring = self._ring
        with ring.lock:
            return self._lens.scope.size(ring)

    @property
    def gamma(self) -> float:
        """The bank's discount, which `sample` and `get` use unless they are given another."""
        return self._ring.gamma

    @property
    def observation_space(self) -> spaces.Space:
        """The observation space of one environment."""
        return self._ring.schema.observation_space

    @property
    def action_space(self) -> spaces.Space:
        """The action space of one environment."""
        return self._ring.schema.action_space

    @property
    def reward_space(self) -> spaces.Space | None:
        """The space of one step's rewards, or None if a reward is a single number."""
        return self._ring.schema.reward_space

    @property
    def fields(self) -> dict[str, spaces.Space]:
        """The space of each field, by name."""
        return dict(self._ring.schema.fields)
