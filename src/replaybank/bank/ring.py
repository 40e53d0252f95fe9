"""The ring of transitions behind a `Bank`. Only `bank/` uses it."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank import _core, _saved
from replaybank._arguments import fraction, whole_number
from replaybank._core import as_bytes, set_together
from replaybank.bank.arguments import thread_count
from replaybank.bank.bookkeeping.episode_index import EndsAt, EpisodeIndex
from replaybank.bank.bookkeeping.metas import Metas
from replaybank.bank.chunk import spaces_digest
from replaybank.bank.reading import mixed_ids
from replaybank.bank.reading.actions import Unscaled
from replaybank.bank.reading.ahead import Ahead
from replaybank.bank.reading.constant import Constant
from replaybank.bank.writing.forms import StepForm
from replaybank.bank.writing.loop import Loop
from replaybank.bank.writing.target import Steps
from replaybank.disk.reader import Reader
from replaybank.legacy import states
from replaybank.sampling import discounted, n_step
from replaybank.sampling.chain import BROKEN, CUT, FIRST, NO_FINAL, NONE
from replaybank.sampling.draws import Draws
from replaybank.sampling.priorities import Priorities
from replaybank.sampling.returns import Returns
from replaybank.schema import action_scales, values
from replaybank.schema.remote import Remote
from replaybank.schema.schema import DISABLED, MAX_TRANSITIONS, Schema
from replaybank.schema.tree import Tree
from replaybank.storage.base import NEXT, NOWHERE, OBS, Geometry
from replaybank.storage.circular import SlotArray
from replaybank.storage.columns import Column, Rewards
from replaybank.storage.frames import FrameStore, rows_at_once
from replaybank.storage.interrupts import run_to_completion
from replaybank.storage.observations import ObservationRing
from replaybank.storage.piece import detached
from replaybank.storage.segments import Coded

GAMMA = 0.99  # the discount of a bank that was given none
_MAX_BATCH = 1 << 26
MAX_BATCH_BYTES = 32 << 30
_NEVER = 1 << 62
_REWARD = np.dtype(np.float32)
_OFFSET_BYTES = 64  # about the working memory for one offset of one window


def _newest(rows: Steps, most: int) -> Steps:
    """The last of some recorded rows. The others still count."""
    assert rows.recorded is not None
    recorded = rows.recorded
    skipped = len(rows.streams) - most
    sides = [
        replace(each, numbers=each.numbers[skipped:])
        if isinstance(each, Coded)
        else [x[skipped:] for x in each]
        for each in rows.sides
    ]
    metas = [(row - skipped, text) for row, text in recorded.metas if row >= skipped]
    if recorded.final_rewards is not None:
        recorded = recorded._replace(final_rewards=recorded.final_rewards[skipped:])
    return rows._replace(
        streams=rows.streams[skipped:],
        sides=sides,
        columns=[column[skipped:] for column in rows.columns],
        flags=rows.flags[skipped:],
        priorities=None if rows.priorities is None else rows.priorities[skipped:],
        recorded=recorded._replace(metas=metas, skipped=recorded.skipped + skipped, infers=False),
    )


class Ring(ObservationRing):
    """Adds the rest of each transition to the ring of observations: its columns, episode and priority.

    Transitions are numbered from 0, and those from `oldest` to `count` are held. Callers see the id
    `base + number`; `clear` moves `base` on, so that no id is used twice. A ring that `grows` never
    wraps round, so there a transition's slot is its number.

    :param alpha: the exponent of the priorities, or None for no priorities
    :param disk: reads the ring from a folder, or writes it there
    :param one_array: each step takes the place of the oldest step's observations, which cannot then be read
    """

    # Each step reads these, and the core finds them with no lookup.
    __slots__ = (
        "_grows_past", "base", "columns", "disk", "form", "index", "loop", "metas", "most_held", "priorities",
        "rewards", "schema",
    )  # fmt: skip

    def __init__(
        self,
        schema: Schema,
        alpha: float | None,
        seed: int | None,
        disk: Reader | None = None,
        one_array: bool = False,
    ) -> None:
        capacity = schema.capacity
        self.schema = schema
        self.base = 0
        self.draws = Draws(seed)
        self.ahead = Ahead()
        self.disk = disk
        self.gamma = GAMMA
        self.follows_gamma = False  # whether it is a reader, and has been given no gamma of its own
        self.loop = Loop()
        self.action_scale = action_scales.ENV  # that of the stored actions
        self.owner_options: dict[str, Any] = {}  # of whatever holds it through `Rows`, for that one's copies
        self.ends_at: EndsAt | None = (
            None  # if the owner keeps the episodes' ends where a program may edit them
        )
        self.observation, self.action, self.fields = schema.trees()
        most = MAX_TRANSITIONS if schema.grows else capacity
        geometries = [Geometry(most, schema.n_envs, x.shape, x.dtype) for x in self.observation.leaves]
        super().__init__(geometries, schema.compression, one_array, disk is not None, slots=capacity)
        self.set_threads(None)
        self.index = EpisodeIndex(capacity, schema.n_envs, schema.reward_shape)
        self.metas = Metas()
        self.returns = Returns()
        self.priorities = None if alpha is None else Priorities(capacity, alpha)

        # The reward, then each array of the action, then each array of each field. Those are the
        # `saved_columns`. Any discounts follow them.
        shape = schema.reward_shape
        self.rewards = Rewards(capacity, shape)
        self.discounts: Column = Constant(np.ones((1, *shape), _REWARD))
        self.columns: list[Column] = [self.rewards]
        self.saved_columns = 1
        self.action_columns = self._add_columns(self.action, None)
        self.field_columns = {name: self._add_columns(tree, disk) for name, tree in self.fields.items()}
        self._fit_to_columns()
        if schema.has_discounts:
            self._take_discounts(self._new_discounts())
        self.most_held = schema.held - schema.n_envs * one_array
        self.most_at_once = min(rows_at_once(self.observation.nbytes), most // 8)
        self._grows_past = capacity if schema.grows else _NEVER  # a count

    def _fit_to_columns(self) -> None:
        schema = self.schema
        self.form = StepForm(self.observation, self.action, self.fields, schema.reward_shape)
        self.has_plain_sums = not (schema.reward_shape or schema.has_discounts)
        self.follower = n_step.follower if self.has_plain_sums else discounted.follower
        self.reward_bytes = _REWARD.itemsize * prod(schema.reward_shape)
        self._field_bytes = sum(tree.nbytes for tree in self.fields.values())
        self._field_bytes += self.reward_bytes * schema.has_discounts
        item_bytes = 2 * self.observation.nbytes + self.action.nbytes + self._field_bytes
        item_bytes += 2 * self.reward_bytes * bool(schema.reward_shape)
        self.max_batch = min(_MAX_BATCH, MAX_BATCH_BYTES // item_bytes)

    def new_columns(self, tree: Tree, disk: Reader | None) -> list[Column]:
        """Empty ones, that are to follow the `saved_columns`."""
        capacity = self.schema.capacity
        found = []
        for position, leaf in enumerate(tree.leaves, self.saved_columns):
            on_disk = disk and disk.column(position, capacity, self.schema.n_envs, leaf.shape, leaf.dtype)
            found.append(on_disk or Column(capacity, leaf.shape, leaf.dtype, is_whole=self.disk is not None))
        return found

    def _add_columns(self, tree: Tree, disk: Reader | None) -> slice:
        start = len(self.columns)
        self.columns += self.new_columns(tree, disk)
        self.saved_columns = len(self.columns)
        return slice(start, len(self.columns))

    def take_field(self, name: str, tree: Tree, columns: list[Column]) -> None:
        """Hold both locks. A repeat does nothing more. Batches being decoded keep the old `fields`."""
        start = self.saved_columns
        span = self.field_columns.setdefault(name, slice(start, start + len(columns)))
        self.columns[span.start :] = columns + [self.discounts] * self.schema.has_discounts
        self.saved_columns = span.stop
        self.fields = self.fields | {name: tree}
        self.schema = replace(self.schema, fields={**self.schema.fields, name: tree.space})
        self._fit_to_columns()
        vars(self).pop("spaces_digest", None)
        self.ahead.drop_all()

    def keep_discounts(self) -> None:
        """As `Target` has it."""
        with self.lock:
            if self.schema.has_discounts:
                return
            if self.disk is not None:
                self.disk.note_change()
            column = self._new_discounts()
            column.fill(self.discounts, self.count)
            run_to_completion(self._take_discounts, column)

    def _new_discounts(self) -> Column:
        schema = self.schema
        return Column(schema.capacity, schema.reward_shape, _REWARD, is_whole=self.disk is not None)

    def _take_discounts(self, column: Column) -> None:
        self.discounts = column
        self.columns[self.saved_columns :] = [column]
        self.schema = replace(self.schema, has_discounts=True)
        self._fit_to_columns()
        self.ahead.drop_all()

    def given_columns(self) -> list[Column]:
        """The reward's, the action's and the fields', as a `Bank` gives their values."""
        columns = self.columns[: self.saved_columns]
        if self.action_scale == action_scales.SB3:
            columns[1] = Unscaled(columns[1], self.schema.action_space)
        return columns

    def set_threads(self, threads: int | None) -> None:
        self.threads = thread_count(threads)
        self.asked_threads = None if threads is None else self.threads
        for store in self.stores:
            store.threads = self.threads

    @property
    def rng(self) -> np.random.Generator:
        return self.draws.generator()

    def draw_anew(self, draws: Draws) -> None:
        """Do not go on where the saved bank stopped."""
        self.draws = draws
        self.ahead.drop_loaded()

    def take_settings(self, old: Ring) -> None:
        """This ring is to stand in for `old`."""
        self.draws = old.draws
        self.ahead = old.ahead
        self.follows_gamma = old.follows_gamma
        if not old.follows_gamma:
            self.gamma = old.gamma
        self.set_threads(old.asked_threads)

    @property
    def oldest(self) -> int:
        return self.count - self.most_held if self.count > self.most_held else 0

    @property
    def is_prioritized(self) -> bool:
        return self.priorities is not None

    @cached_property
    def spaces_digest(self) -> str:
        return spaces_digest(self.schema)

    def continues(self, envs: np.ndarray, obs: Sequence[np.ndarray]) -> np.ndarray:
        """As `Target` has it. Where that transition is gone, the answer is yes."""
        newest = self.index.newest[envs]
        same = np.ones(len(envs), bool)
        places = np.where(gone := newest < self.oldest, NONE, 2 * newest + 1)[:, None]
        for store, array in zip(self.stores, obs, strict=True):
            if isinstance(array, Remote) and isinstance(store, FrameStore) and store.encodes_remotely:
                same &= store.continues(self.count, envs, array, self.index.newest)
                continue
            with self.lock:
                decode = store.fetch(places)
            same &= (as_bytes(np.asarray(array)) == as_bytes(decode(1)[0])).all(axis=1)
        return same | gone

    def followed(self, envs: np.ndarray) -> np.ndarray:
        return self.index.flags[self.index.newest[envs] % self.schema.capacity] & FIRST == 0

    def last_observations(self, envs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        newest = self.index.newest[envs]
        is_held = newest >= self.oldest
        with self.lock:
            pending = self.fetch(np.where(is_held, 2 * newest + 1, NONE)[:, None])
        return [decode(1)[0] for decode in pending], is_held

    def read_ends(self, newest_only: bool = False) -> None:
        if self.ends_at is not None:
            with self.lock:
                size = self.schema.n_envs if newest_only else self.schema.capacity
                self.index.read_ends(self.ends_at, max(self.count - size, 0), self.count)

    @property
    def gap_flags(self) -> int:
        """The flags of an episode that was left with no end.

        If no `obs` has ever equalled the previous `next_obs`, as when a test adds random arrays, a difference
        between them says nothing about episodes.
        """
        return CUT | BROKEN if self.index.chained else CUT

    def places_of(self, numbers: np.ndarray) -> np.ndarray:
        """With `one_array`, a next observation is whatever the following row holds, except at a gap.

        The newest hides the row that will be written next.
        """
        if not self.one_array:
            return super().places_of(numbers)
        n_envs = self.schema.n_envs
        capacity = self.schema.capacity
        last = self.count + n_envs - 1

        def shown(numbers: np.ndarray) -> np.ndarray:
            numbers = last - (last - numbers) % capacity
            places = np.where(numbers < self.count, 2 * numbers + OBS, 2 * (numbers - n_envs) + NEXT)
            return np.maximum(places, NOWHERE)

        is_gap = (self.index.flags[numbers % capacity] & self.gap_flags != 0) & (numbers >= self.oldest)
        return np.stack([shown(numbers), np.where(is_gap, 2 * numbers + NEXT, shown(numbers + n_envs))], 1)

    def create(self, fill: Callable[[], None] = lambda: None) -> None:
        """Give a new ring its first transitions. On disk, a failure leaves no bank behind."""
        fill() if self.disk is None else self.disk.create(fill)

    # Stores all of some `Steps` or none, even if KeyboardInterrupt arrives, and gives the first one's id. It
    # takes `writing`, calls `_make_way_for` if need be, and then `_append` or `_add_others`.
    add = _core.add_steps

    def _add_others(self, rows: Steps) -> None:
        """Rows that are not a step of the environments: recorded ones, or none at all."""
        if rows.recorded is None or not len(rows.streams):
            with self.lock:
                run_to_completion(self._record, self.count, np.zeros(0, bool), rows)
        elif rows.recorded.by_environment:
            self._append(rows.streams, rows.sides, self.index.newest, rows)
        else:
            self._append_recorded(rows.sides, rows.flags & FIRST == 0, rows, rows.recorded.skipped)

    def _make_way_for(self, rows: Steps) -> Steps:
        """Grow, and write what goes to files. Gives those of the rows that will be held."""
        if self.count + len(rows.streams) > self._grows_past:
            self._grow(self.count + len(rows.streams))
        if rows.recorded is not None and len(rows.streams) > self.schema.capacity:
            rows = _newest(rows, self.schema.capacity)
        if self.disk is not None:
            recorded = rows.recorded
            size = len(rows.streams) + (recorded.skipped if recorded else 0)
            self.disk.before_add(size)
            self.disk.write_fields(size, [rows.columns])
            if recorded is not None and recorded.chunk:
                arrays = [each.array for each in self.index.slot_arrays()]
                self.disk.touch(arrays, self.index.newest[recorded.chunk[1].span])
        return rows

    def make_way(self, size: int) -> None:
        """On disk: up to so many transitions are about to be prepared in the stores. Hold `writing`."""
        assert self.disk is not None
        if self.count + size > self._grows_past:
            self._grow(self.count + size)
        self.disk.before_add(size)

    def add_prepared(self, steps: Sequence[tuple[Steps, np.ndarray]]) -> None:
        """Store all of these steps or none. Each comes with what the stores said when they prepared it."""
        assert self.disk is not None
        firsts = list(accumulate((len(rows.streams) for rows, _ in steps), initial=self.count))
        self.disk.write_fields(firsts[-1] - firsts[0], [rows.columns for rows, _ in steps])
        left = deque(zip(firsts, steps, strict=False))

        def commit() -> None:
            while left:
                first, (rows, follows) = left[0]
                if not len(follows):
                    self._record(first, follows, rows)
                elif self.count == first:
                    self._commit(first, rows.sides, follows, rows)
                left.popleft()

        with self.lock:
            run_to_completion(commit)

    def _grow(self, needed: int) -> None:
        """Hold `writing`. An interrupt leaves some parts larger than the schema says, which is harmless."""
        if needed > MAX_TRANSITIONS:
            raise ValueError(
                f"A bank holds at most {MAX_TRANSITIONS:,} transitions, and one with no capacity drops none. "
                "Go on in another bank."
            )
        capacity = min(max(2 * self.schema.capacity, needed), MAX_TRANSITIONS)
        with self.lock:
            if self.disk is not None:
                self.disk.before_growth(capacity)
            parts: list[Any] = [*self.stores, *self.columns, self.index, self.priorities]
            for part in parts:
                if part is not None:
                    part.grow(capacity, self.count)
            set_together(self, schema=replace(self.schema, capacity=capacity), _grows_past=capacity)

    # The core commits the columns, the episode index and the priorities. It calls `_with_room` if those are
    # too narrow, and the other two if the rows have more than a step's values, or the ring a disk or metas.
    _record = _core.record_steps  # type: ignore[assignment]

    def _before_commit(self, first: int, follows: np.ndarray, rows: Steps) -> tuple[np.ndarray, bool, Any]:
        """Gives `follows`, whether FIRST is to be inferred from that, and any priorities."""
        recorded = rows.recorded
        if len(rows.cuts):
            self.index.reward_cuts(first, rows.cuts, rows.cut_rewards)
        if recorded is not None:
            follows = rows.flags & FIRST == 0
            self.index.lacks_finals |= bool(rows.flags.max(initial=0) >= NO_FINAL)
        if self.priorities is not None and rows.priorities is not None:
            self.priorities.make_room(rows.priorities, recorded is None or not recorded.is_copy)
        return follows, recorded is None or bool(recorded.infers), rows.priorities

    def _after_commit(self, first: int, rows: Steps) -> None:
        index = self.index
        recorded = rows.recorded
        size = len(rows.streams)
        if self.disk is not None and size:
            self.disk.commit_fields(first, rows.columns)
        if size and (self.metas.blocks or recorded):
            self._record_metas(first, rows)
        if recorded is not None:
            index.reward_rows(first, size, recorded.final_rewards)
            if recorded.chunk:
                index.note_chunk(*recorded.chunk)
        if rows.waiting is not None:
            index.resetting, index.games = rows.waiting

    def _with_room(self, first: int, rows: Steps) -> Steps:
        """Widen the links and convert the values for these steps. Nothing that can be read changes."""
        self.index.prepare(first, rows.streams)
        pairs = zip(self.columns, rows.columns, strict=False)
        return rows._replace(columns=[column.fitted(values, self.count) for column, values in pairs])

    def _record_metas(self, first: int, rows: Steps) -> None:
        oldest = first + len(rows.streams) - self.schema.capacity
        new = rows.recorded.metas if rows.recorded else ()
        if new or (self.metas.blocks and self.metas.blocks[0].numbers.item(-1) < oldest):
            self.metas.add([(first + row, text) for row, text in new], oldest)

    def updating(self) -> threading.RLock:
        """What to hold for `update`, before `lock`. On disk, an update may have to flush."""
        return self.lock if self.disk is None else self.writing

    def update(self, numbers: np.ndarray, changes: Sequence[tuple[Column, np.ndarray]]) -> None:
        """Write new values in all the columns given or in none. Of a repeated number, the last one counts."""
        self.ahead.drop_loaded()  # They have the old values.
        if self.disk is not None:
            numbers, from_the_end = np.unique(numbers[::-1], return_index=True)
            changes = [(column, array[len(array) - 1 - from_the_end]) for column, array in changes]
            self.disk.before_update(numbers, changes)
        else:
            for column, array in changes:
                column.prepare_update(numbers, array)

        if any(column in (self.rewards, self.discounts) for column, _ in changes):
            self.returns.forget()

        def write() -> None:
            for column, array in changes:
                column.update(numbers, array)

        run_to_completion(write)

    def clear(self) -> None:
        with self.writing, self.lock:
            if self.disk is not None and self.count:
                self.disk.note_change()
            capacity = self.schema.capacity
            run_to_completion(self._clear, self.base + -(-self.count // capacity) * capacity)

    def _clear(self, base: int) -> None:
        self.base = base
        self.ahead.drop_loaded()
        super().clear()
        for part in (
            self.index,
            self.metas,
            *self.columns,
            *[self.priorities] * (self.priorities is not None),
        ):
            part.clear()  # type: ignore[union-attr]

    def batch_size(self, size: Any, name: str = "batch_size", steps: int = 1) -> int:
        """Check the size of a batch whose items each have `steps` steps."""
        if type(size) is not int or size < 0:
            size = whole_number(name, size, 0)
        if size * steps > self.max_batch:
            raise ValueError(
                f"{name} asks for {size * steps:,} steps, but a batch holds at most {self.max_batch:,} of "
                "this size. Draw several smaller batches."
            )
        return size

    def window_batch_size(self, size: Any, obs_bytes: int, widths: Sequence[int]) -> int:
        """For windows of so many observations (`obs_bytes` in all), actions, rewards and fields."""
        size = whole_number("batch_size", size, 0)
        item = obs_bytes + self.action.nbytes * widths[1] + self._field_bytes * widths[3]
        item += self.reward_bytes * widths[2]
        if size * (item + _OFFSET_BYTES * sum(widths)) > MAX_BATCH_BYTES or size > _MAX_BATCH:
            raise ValueError(
                f"{size:,} such windows would take more than {MAX_BATCH_BYTES >> 30} GiB. Draw several "
                "smaller batches, or ask for fewer offsets or keys."
            )
        return size

    def numbers(self, name: str, ids: Any, lowest: int = NONE) -> np.ndarray:
        """The numbers of ids from `lowest` to the newest. Those below `oldest` are gone."""
        array = values.numeric(name, ids)
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(
                f"{name} is {array.dtype}, but an index is an integer. Pass those of a sampled batch."
            )
        end = self.base + self.count  # argmin and argmax take a quarter of the time of min and max
        if array.size and not lowest <= array.item(array.argmin()) <= array.item(array.argmax()) < end:
            advice = mixed_ids.ADVICE if array.max() >= mixed_ids.LOWEST else "Pass those of a sampled batch."
            raise ValueError(f"{name} holds an index that names no transition. {advice}")
        return array.astype(np.int64) - self.base

    def update_priorities(self, name: str, ids: Any, priorities: Any, lowest: int = NONE) -> None:
        if self.priorities is None:
            raise ValueError("There are no priorities to update. Build this with prioritized=True.")
        new = values.numeric("priorities", priorities).astype(np.float64, copy=False).ravel()
        with self.lock:
            numbers = self.numbers(name, ids, lowest).ravel()
            if self.disk is not None:
                self.disk.touch([self.priorities.slot_array().array], numbers)
            if len(numbers) != len(new):
                raise ValueError(
                    f"update_priorities needs one priority for each of the {name}, but got {len(numbers)} "
                    f"{name} and {len(new)} priorities."
                )
            self.priorities.update(numbers, new, self.oldest)

    def memory(self) -> Counter[str]:
        """The bytes held, by part."""
        with self.lock:
            sizes = [column.nbytes for column in self.columns]
            parts = Counter(rewards=sizes[0] + self.returns.nbytes, actions=sum(sizes[self.action_columns]))
            parts["fields"] = sum(sizes[self.action_columns.stop : self.saved_columns])
            parts["episodes"] = self.index.nbytes + self.metas.nbytes
            parts["rewards" if self.schema.has_discounts else "episodes"] += sum(sizes[self.saved_columns :])
            parts["priorities"] = self.priorities.nbytes if self.priorities else 0
            return super().memory() + parts

    def slot_arrays(self) -> list[SlotArray]:
        """The arrays of `state` whose changes are known, so that a flush need not read them whole."""
        arrays = [each for store in self.stores for each in store.slot_arrays(self.count)]
        arrays += [each for part in self.columns for each in part.slot_arrays()]
        return arrays + self.index.slot_arrays() + ([self.priorities.slot_array()] if self.priorities else [])

    def state(self) -> _saved.State:
        """Its arrays are the ring's own, so hold both locks until they have been written."""
        count = self.count
        return {
            "schema": self.schema.state() | {"one_array": self.one_array, "action_scale": self.action_scale},
            "base": self.base,
            "count": count,
            **self.draws.state(),
            "prefetched": self.ahead.state(),
            "gamma": self.gamma,
            "threads": self.asked_threads,
            "observations": self.store_states(count),
            "columns": [column.state(count) for column in self.columns[: self.saved_columns]],
            "discounts": self.discounts.state(count) if self.schema.has_discounts else None,
            "episodes": self.index.state(count),
            "metas": self.metas.state(),
            "priorities": self.priorities and self.priorities.state(count),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        with self.writing, self.lock:
            return Ring.from_state, (detached(self.state()),)

    @classmethod
    def from_state(cls, state: _saved.State, disk: Reader | None = None) -> Ring:
        state = states.ring(state)
        schema = Schema.from_state(state["schema"])
        count = state["count"]
        one_array = _saved.field(state["schema"], "one_array", bool)
        action_scale = _saved.field(state["schema"], "action_scale", str)
        # This comes before any array of that size is allocated.
        _saved.array(state["episodes"], "marks", np.uint8, min(count, schema.capacity))
        scales = action_scales.SCALES if isinstance(schema.action_space, spaces.Box) else [action_scales.ENV]
        _saved.expect(action_scale in scales, "the scale of its actions is not valid")
        _saved.expect(count <= schema.capacity or not schema.grows, "it has more transitions than slots")
        if one_array:
            in_rows = schema.autoreset == DISABLED and schema.capacity % schema.n_envs == 0
            _saved.expect(in_rows and not schema.grows, "its options are not valid")
            _saved.expect(count % schema.n_envs == 0, "it ends in the middle of a step")
        priorities = state["priorities"]
        alpha = None if priorities is None else fraction("alpha", _saved.field(priorities, "alpha", float))
        ring = cls(schema, alpha, 0, disk, one_array)
        ring.action_scale = action_scale
        ring.base = _saved.integer(state, "base", 0, 1 << 61)
        ring.draws = Draws.from_state(state)
        ring.ahead.__setstate__(_saved.field(state, "prefetched", dict))
        ring.restore(state)
        ring.set_threads(state["threads"])
        ring.gamma = fraction("gamma", state["gamma"])
        if ring.priorities is not None:
            ring.priorities.restore(_saved.field(state, "priorities", dict), count)
        return ring

    def restore(self, state: _saved.State) -> None:
        """Take the transitions of a state, but not their priorities. A reader does this after each flush."""
        count = self.count = _saved.integer(state, "count", 0, 1 << 60)
        self.restore_stores(_saved.field(state, "observations", list), self.oldest, count)
        self.index.restore(_saved.field(state, "episodes", dict), count)
        self.metas.restore(_saved.field(state, "metas", list), count)
        saved = _saved.field(state, "columns", list)
        _saved.expect(len(saved) == self.saved_columns, "its actions and fields do not match their spaces")
        for column, each in zip(self.columns, saved, strict=False):
            column.restore(each, count)
        if self.schema.has_discounts:
            self.discounts.restore(_saved.field(state, "discounts", dict), count)
