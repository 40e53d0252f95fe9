"""The whole episodes of a bank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from gymnasium import spaces

from replaybank.bank.bookkeeping import metas
from replaybank.bank.making import copying
from replaybank.bank.reading import following
from replaybank.bank.reading.origin import Origin
from replaybank.bank.reading.selection import actions_and_fields, step_columns, with_discounts
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Scope, Subset
from replaybank.sampling import episodes
from replaybank.sampling.chain import NO_FINAL, TERMINATED
from replaybank.schema.schema import Schema
from replaybank.schema.tree import Tree


def refuse_gone(ring: Ring, first_id: int) -> None:
    if first_id < ring.base + ring.oldest:
        raise KeyError(
            "Newer transitions have pushed this episode out of the bank. Read bank.episodes again."
        )


def _refuse_others(ring: Ring, source: Ring, newest: Callable[[], int]) -> None:
    """Refuse episodes from `source` that `ring` lacks. `newest` gives the last of their ids.

    A bank on disk has several rings: its writer's, and its readers' at different flushes.
    """
    if source is ring:
        return
    places = [each.disk and (each.disk.folder, each.disk.identity) for each in (ring, source)]
    if places[0] != places[1] or (origin := Origin.of(source, newest())) is None:
        raise ValueError(
            "These episodes are of another bank, or of a copy. Take them from this bank's episodes."
        )
    origin.check(ring)


class Observations:
    """An episode's observations, decoded when they are indexed by a step, a slice or a list of steps.

    For a Dict space, a key gives that part alone, still not decoded.
    """

    _has_final = True  # for pickles of format version 4

    def __init__(
        self,
        ring: Ring,
        ids: np.ndarray,
        space: spaces.Space,
        path: tuple[Any, ...] = (),
        has_final: bool = True,
    ) -> None:
        self._has_final = has_final
        self._ring = ring
        self._ids = ids
        self._space = space
        self._path = path
        following.hold_back(ring, self)

    def __len__(self) -> int:
        return len(self._ids) + self._has_final

    def __iter__(self) -> Iterator[Any]:
        return (self[step] for step in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of this episode alone, in a ring of its own."""
        source = self._ring
        steps = len(self._ids)
        old = source.schema
        ring = Ring(
            Schema(
                steps,
                old.observation_space,
                old.action_space,
                compression=old.compression,
                reward_space=old.reward_space,
            ),
            None,
            0,
        )
        with source.lock:
            refuse_gone(source, self._ids[0])
            route = copying.end_to_end(source, self._ids[:1] - source.base, np.array([steps]))
        copying.transfer(source, route, ring)
        ring.metas.clear()
        return Observations, (ring, np.arange(steps), self._space, self._path, self._has_final)

    def __repr__(self) -> str:
        return f"<{len(self)} observations of {self._space}>"

    def refuse_unless_of(self, ring: Ring) -> None:
        _refuse_others(ring, self._ring, lambda: self._ids.item(-1))

    def _chosen(self, key: Any) -> np.ndarray:
        """`np.arange(len(self))[key]`, in time that does not grow with the episode."""
        size = len(self)
        if isinstance(key, slice):
            return np.arange(*key.indices(size))
        if type(key) is not bool and (steps := np.asarray(key)).dtype.kind == "i":
            np.broadcast_to(0, size)[steps]  # for NumPy's IndexError
            return steps.astype(np.int64) % size
        return np.arange(size)[key]

    def __getitem__(self, key: Any) -> Any:
        ring = self._ring
        depth = len(self._path)
        if isinstance(key, str):
            if not isinstance(self._space, spaces.Dict):
                raise KeyError(f"{key!r}: these observations are not a dict. Index them by step.")
            return Observations(ring, self._ids, self._space[key], (*self._path, key), self._has_final)
        steps, *rest = key if isinstance(key, tuple) else (key,)
        if steps is Ellipsis and rest:
            steps = slice(None)
            rest = [Ellipsis, *rest]
        steps = self._chosen(steps)
        with ring.lock:
            refuse_gone(ring, self._ids[0])
            closing = steps == len(self._ids)
            places = (2 * (self._ids[steps - closing] - ring.base) + closing).reshape(-1, 1)
            parts = zip(ring.observation.leaves, ring.stores, strict=True)
            pending = [store.fetch(places, True) for leaf, store in parts if leaf.path[:depth] == self._path]
        arrays = [decode(ring.threads)[0] for decode in pending]
        inside = (slice(None),) * steps.ndim + tuple(rest)
        tree = Tree(self._space, "the observation space") if depth else ring.observation
        return tree.join([array.reshape(steps.shape + array.shape[1:])[inside] for array in arrays])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self._space, spaces.Dict | spaces.Tuple):
            raise TypeError(
                "These observations are nested, so they are not one array. Use obs[:] for them all."
            )
        return np.asarray(self[:], dtype)


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of T transitions, from its first step to its last. `len(episode)` is T.

    Get one from `Bank.episodes`. Its arrays are read-only: `Bank.update` changes what is stored.

    Example::

        episode = bank.episodes[0]
        assert len(episode.obs[:]) == len(episode) + 1
    """

    obs: Observations
    """T + 1 observations, decoded when indexed: `obs[0]`, `obs[10:20]`, `obs[:]`; T without a final one."""
    action: Any
    """The T actions."""
    reward: np.ndarray
    """The T rewards."""
    id: np.ndarray
    """The ids of the T transitions."""
    fields: dict[str, Any]
    """The T values of each of the bank's fields, by name; and `"discount"`, if the bank has discounts."""
    terminated: bool
    """False if it was truncated."""
    meta: dict[str, Any] = field(default_factory=dict)
    """What `add_episode` was given, or an empty dict. It is read-only, at every depth."""
    final_reward: Any = 0.0
    """Under `"no_final_obs"`, the reward of a last step that reached a time limit, and so is not stored."""
    has_final_obs: bool = True
    """False if `add_episode` was given no observation after its last step."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, meta=metas.read_only(state.get("meta", {})))

    @property
    def total_reward(self) -> Any:
        """The undiscounted sum of the rewards, with `final_reward`: with a `reward_space`, an array."""
        total = self.reward.sum(0, np.float64) + self.final_reward
        return total if total.ndim else float(total)

    def __len__(self) -> int:
        return len(self.id)


class Episodes(Sequence[Episode]):
    """The episodes that were whole when this was made, in the order that they began."""

    def __init__(self, ring: Ring, first_ids: np.ndarray, lengths: np.ndarray) -> None:
        self._ring = ring
        self._first_ids = first_ids
        self._lengths = lengths
        following.hold_back(ring, self)

    @classmethod
    def of(cls, ring: Ring) -> Episodes:
        with ring.lock:
            spans = episodes.spans(ring)
            whole = spans.began & spans.ended
            return cls(ring, spans.firsts[whole] + ring.base, spans.lengths[whole])

    @classmethod
    def inside(cls, ring: Ring, scope: Scope) -> Episodes:
        if not isinstance(scope, Subset):
            return cls.of(ring)
        with ring.lock:
            return cls(ring, *scope.held_episodes(ring))

    def __len__(self) -> int:
        return len(self._lengths)

    def refuse_unless_of(self, ring: Ring) -> None:
        if len(self):
            _refuse_others(ring, self._ring, self._newest)

    def _newest(self) -> int:
        ring = self._ring
        with ring.lock:
            refuse_gone(ring, self._first_ids.min())
            numbers = episodes.transitions(ring, self._first_ids - ring.base, self._lengths)
            return ring.base + int(numbers.max())

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The id of each one's first transition, and its length."""
        return self._first_ids, self._lengths

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"

    def __reduce__(self) -> tuple[Any, ...]:
        """The episodes alone, so that a pickle holds nothing of the others."""
        return tuple, (list(self),)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Episodes: ...
    def __getitem__(self, index: int | slice) -> Episode | Episodes:
        ring = self._ring
        if isinstance(index, slice):
            return Episodes(ring, self._first_ids[index], self._lengths[index])
        first_id = int(self._first_ids[index])
        length = int(self._lengths[index])
        with ring.lock:
            refuse_gone(ring, first_id)
            numbers = episodes.transitions(ring, np.array([first_id - ring.base]), np.array([length]))
            slots = numbers % ring.schema.capacity
            ids = numbers + ring.base
            taken = [column.take(numbers, slots) for column in step_columns(ring)]
            action, fields = actions_and_fields(ring, ring.fields, taken)
            fields = with_discounts(fields, taken[ring.saved_columns :])
            terminated = bool(ring.index.flags[slots[-1]] & TERMINATED)
            has_final_obs = not ring.index.flags[slots[-1]] & NO_FINAL
            meta = ring.metas.of(numbers[-1:])
            final_reward = ring.index.final_rewards_of(numbers[-1:])[0]
        for array in (*taken, ids):
            array.flags.writeable = False
        return Episode(
            Observations(ring, ids, ring.observation.space, (), has_final_obs),
            action,
            taken[0],
            ids,
            fields,
            terminated,
            metas.read_only(metas.decoded(meta[0][1]) if meta else {}),
            final_reward if final_reward.ndim else final_reward.item(),
            has_final_obs,
        )


def chosen(ring: Ring, scope: Scope, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first ids and lengths of some episodes, given as such or as a test: each once, in order."""
    if callable(given):
        given = filter(given, Episodes.inside(ring, scope))
    elif isinstance(given, Episode) or not np.iterable(given):
        raise TypeError(
            f"view takes a list of episodes or a function that tests one, not a {type(given).__name__}."
        )
    if isinstance(given, Episodes):
        given.refuse_unless_of(ring)
        first_ids, lengths = given.spans()
    else:
        found = []
        for episode in given:
            if not isinstance(episode, Episode):
                raise TypeError(
                    f"view takes episodes from bank.episodes, not a {type(episode).__name__}. "
                    "For transitions, pass ids=."
                )
            found.append((episode.id[0], len(episode)))
            episode.obs.refuse_unless_of(ring)
        first_ids, lengths = np.array(found, np.int64).reshape(-1, 2).T
    first_ids, at = np.unique(first_ids, return_index=True)
    if isinstance(scope, Subset) and not np.isin(first_ids, scope.first_ids).all():
        raise KeyError("One of these episodes is outside the view. Take them from the view's episodes.")
    return first_ids, lengths[at]
