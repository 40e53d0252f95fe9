"""The steps that a recorder holds."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from replaybank import _core
from replaybank._core import as_bytes, in_c_order, set_together
from replaybank.bank import chunk
from replaybank.bank.bookkeeping import metas
from replaybank.bank.bookkeeping.streams import NOBODY, Streams
from replaybank.bank.writing.forms import StepForm
from replaybank.bank.writing.loop import Loop
from replaybank.bank.writing.target import Steps
from replaybank.sampling.chain import CUT, DONE, FIRST, NONE
from replaybank.schema.schema import MAX_TRANSITIONS, Schema
from replaybank.storage.base import Geometry
from replaybank.storage.frames import FrameStore
from replaybank.storage.interrupts import run_to_completion
from replaybank.storage.observations import ObservationRing


class _Entry(NamedTuple):
    """One call's rows. `arrays` has their streams, flags, priorities and other columns."""

    arrays: list[np.ndarray]
    discounts: np.ndarray | None
    metas: metas.Entries
    cut_rows: np.ndarray  # numbered as the recorder counts; those before this chunk stand for their streams
    cut_streams: np.ndarray
    cut_rewards: np.ndarray


class _Taken(NamedTuple):
    """A chunk on its way to the caller, and the entries that it was made from."""

    contents: chunk.ChunkContents
    entries: list[_Entry]


def _unless_zero(rewards: np.ndarray) -> np.ndarray | None:
    return rewards if rewards.any() else None


class _PlainRows:
    """Observations that are not worth compressing. It has what a recorder uses of a `FrameStore`."""

    def __init__(self) -> None:
        self._prepared: list[np.ndarray] = []
        self._parts: dict[int, list[np.ndarray]] = {}  # by their first transition

    def prepare(
        self, first: int, envs: np.ndarray, sides: Sequence[np.ndarray], newest: object
    ) -> np.ndarray:
        self.prepare_recorded(first, len(envs), sides)
        return np.ones(len(envs), bool)

    def prepare_recorded(self, first: int, size: int, sides: Sequence[np.ndarray]) -> None:
        self._prepared = [side.copy() for side in sides]

    def commit(self, first: int, sides: object) -> None:
        self._parts[first] = self._prepared

    def take(self, first: int, count: int) -> list[np.ndarray]:
        return list(map(np.concatenate, zip(*self._parts.values(), strict=True)))

    def drop(self) -> None:
        self._parts = {}

    def put_back(self, first: int, taken: list[np.ndarray]) -> None:
        self._parts = {first: taken} | self._parts


class ChunkBuilder(ObservationRing):
    """A `Target` with no capacity, and nothing to sample.

    :param on_disk: whether the bank is, which then compresses smaller observations too
    """

    stores: list[Any]
    most_at_once = 0

    def __init__(self, schema: Schema, is_prioritized: bool, on_disk: bool, threads: int) -> None:
        self.schema = schema
        self.is_prioritized = is_prioritized
        self.threads = threads
        self.observation, self.action, self.fields = schema.trees()
        geometries = [
            Geometry(schema.capacity, schema.n_envs, x.shape, x.dtype) for x in self.observation.leaves
        ]
        super().__init__(geometries, on_disk=on_disk)
        self.index = Streams(schema.n_envs)
        self.form = StepForm(self.observation, self.action, self.fields, schema.reward_shape)
        self._column_leaves = [leaf for tree in (self.action, *self.fields.values()) for leaf in tree.leaves]
        self._no_rewards = self._rewards_of(0, 0)
        self.loop = Loop()
        self.taken = 0  # transitions
        self._chunks = 0
        self._name = secrets.token_hex(16)
        self._entries: list[_Entry] = []
        self._followed = np.ones(schema.n_envs, bool)
        self._last = [np.zeros((schema.n_envs, each.obs_bytes), np.uint8) for each in geometries]
        self._nothing = np.full(schema.n_envs, NONE)  # so that no chunk refers to the frames of another

    def _new(self, geometry: Geometry, compressed: bool) -> Any:
        if not compressed:
            return _PlainRows()
        store = FrameStore(replace(geometry, capacity=MAX_TRANSITIONS))
        store.threads = self.threads
        return store

    def _rewards_of(self, value: float, count: int) -> np.ndarray:
        return np.full((count, *self.schema.reward_shape), value, np.float32)

    def keep_discounts(self) -> None:
        self.schema = replace(self.schema, has_discounts=True)

    def continues(self, envs: np.ndarray, obs: Sequence[np.ndarray]) -> np.ndarray:
        same = np.ones(len(envs), bool)
        for last, array in zip(self._last, obs, strict=True):
            same &= _core.compare_latest(last, envs, array, None)
        return same

    def followed(self, envs: np.ndarray) -> np.ndarray:
        return self._followed[envs]

    def last_observations(self, envs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        pairs = zip(self._last, self.observation.leaves, strict=True)
        arrays = [last[envs].view(leaf.dtype).reshape(len(envs), *leaf.shape) for last, leaf in pairs]
        return arrays, self.index.newest[envs] != NONE

    def add(self, rows: Steps) -> int:
        if rows.recorded is None:  # each side is read twice
            rows = rows._replace(sides=[tuple(map(in_c_order, pair)) for pair in rows.sides])
        with self.writing:
            first = self.count
            streams = self.index
            size = len(rows.streams)
            broken = self.index.broken
            flags = rows.flags.copy()
            if rows.recorded is None and size:
                running = streams.running[rows.streams]
                if len(rows.cuts):
                    running &= ~np.isin(rows.streams, rows.cuts)
                follows = self.continues(rows.streams, [obs for obs, _ in rows.sides])
                if streams.endings:  # one that was taken over, and is not cut, goes on
                    follows |= streams.newest[rows.streams] == NONE
                follows &= running
                flags[~follows] |= FIRST
                broken += int(np.count_nonzero(running != follows))
            given = np.full(size, np.nan) if rows.priorities is None else rows.priorities
            arrays = [rows.streams, flags, given, *(array.copy() for array in rows.columns)]
            discounts = arrays.pop() if len(rows.columns) > len(self.form.places_in_chunk) else None
            texts = [(first + row, text) for row, text in rows.recorded.metas] if rows.recorded else ()
            cuts = rows.cuts
            rewards = self._no_rewards
            if len(cuts):
                is_running = streams.running[cuts]
                rewards = self._rewards_of(0, len(cuts)) if rows.cut_rewards is None else rows.cut_rewards
                rewards = rewards[is_running]
                cuts = cuts[is_running]
            entry = _Entry(arrays, discounts, texts, streams.newest[cuts], cuts, rewards)
            rest = len(self._entries), rows, entry, broken
            if not size:
                run_to_completion(self._record, first, np.zeros(0, bool), rest)
            elif rows.recorded is None:
                self._append(rows.streams, rows.sides, self._nothing, rest)
            else:
                self._append_recorded(rows.sides, flags & FIRST == 0, rest, 0)
            return first

    def _record(self, first: int, follows: np.ndarray, rest: tuple[int, Steps, _Entry, int]) -> None:
        position, rows, entry, broken = rest
        streams = self.index
        size = len(follows)
        streams.running[entry.cut_streams] = False
        if rows.recorded is None and size:
            for last, (_, next_obs) in zip(self._last, rows.sides, strict=True):
                last[rows.streams] = as_bytes(next_obs)
            streams.newest[rows.streams] = np.arange(first, first + size)
            streams.running[rows.streams] = rows.flags & DONE == 0
            self._followed[rows.streams] = entry.arrays[1] & FIRST == 0
        if rows.waiting is not None:
            streams.resetting, streams.games = rows.waiting
        self._entries[position:] = [entry]
        streams.broken = broken

    @cached_property
    def _labels(self) -> tuple[str, str]:
        return chunk.spaces_digest(self.schema), chunk.describe(self.schema)

    def _contents(self) -> chunk.ChunkContents:
        first = self.taken
        count = self.count
        entries = self._entries
        narrow = np.min_scalar_type(self.schema.n_envs)
        cut_rows = np.concatenate([NOBODY, *(entry.cut_rows for entry in entries)]) - first
        cut_streams = np.concatenate([NOBODY, *(entry.cut_streams for entry in entries)])
        cut_rewards = np.concatenate([self._no_rewards, *(entry.cut_rewards for entry in entries)])
        is_inside = cut_rows >= 0
        stepless = chunk.ChunkContents(
            self._name,
            self._chunks,
            self.schema.n_envs,
            *self._labels,
            streams=np.zeros(0, narrow),
            flags=np.zeros(0, np.uint8),
            observations=[],
            columns=[],
            priorities=None,
            cuts=cut_streams[~is_inside].astype(narrow),
            metas=[],
            final_rewards=None,
            cut_rewards=_unless_zero(cut_rewards[~is_inside]),
            discounts=None,
        )
        if count == first:
            return stepless
        arrays = map(np.concatenate, zip(*(entry.arrays for entry in entries), strict=True))
        streams, flags, priorities, rewards = (next(arrays) for _ in range(4))
        narrowed = [next(arrays).astype(leaf.narrowest, copy=False) for leaf in self._column_leaves]
        columns = dict(zip(self.form.places_in_chunk, [rewards, *narrowed], strict=True))
        observations = [store.take(first, count) for store in self.stores]
        flags[cut_rows[is_inside]] |= CUT
        final_rewards = self._rewards_of(0, count - first)
        final_rewards[cut_rows[is_inside]] = cut_rewards[is_inside]
        return stepless._replace(
            streams=streams.astype(narrow),
            flags=flags,
            observations=observations,
            columns=[columns[place] for place in sorted(columns)],
            priorities=None if np.isnan(priorities).all() else priorities,
            metas=[(number - first, text) for entry in entries for number, text in entry.metas],
            final_rewards=_unless_zero(final_rewards),
            discounts=self._discounts() if self.schema.has_discounts else None,
        )

    def _discounts(self) -> np.ndarray:
        return np.concatenate(
            [
                self._rewards_of(1, len(x.arrays[0])) if x.discounts is None else x.discounts
                for x in self._entries
            ]
        )

    def take(self, taken: list[_Taken]) -> chunk.ChunkContents:
        """Give the steps held, and forget them. What `put_back` needs goes into `taken`, an empty list.

        A chunk with no steps may be left unsent, so its cuts are kept for the next one too.
        """
        with self.writing:
            contents = self._contents()
            if len(contents.flags):
                run_to_completion(self._forget, _Taken(contents, self._entries), taken)
            return contents

    def _forget(self, each: _Taken, taken: list[_Taken]) -> None:
        taken[:] = [each]
        set_together(self, _entries=[], taken=self.count, _chunks=each.contents.number + 1)
        for store in self.stores:
            store.drop()

    def put_back(self, taken: list[_Taken]) -> None:
        """Undo a `take` whose chunk did not reach the caller, unless another thread has taken a later one."""
        with self.writing:
            for contents, entries in taken:
                if self._chunks == contents.number + 1:
                    first = self.taken - len(contents.flags)
                    for store, observations in zip(self.stores, contents.observations, strict=True):
                        store.put_back(first, observations)
                    set_together(self, _entries=entries + self._entries, taken=first, _chunks=contents.number)
