"""A bank whose environments all step together, for an owner that addresses it by row and environment.

The owner alone adds to it. Transition `n` is in slot `n % capacity`. Batches are drawn from NumPy's global
generator, number for number as SB3 draws them.
"""

from __future__ import annotations

import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from replaybank import _core, _saved
from replaybank.bank import loading
from replaybank.bank.bank import Bank
from replaybank.bank.bookkeeping.episode_index import EndsAt
from replaybank.bank.ring import GAMMA, Ring
from replaybank.disk import snapshot
from replaybank.disk.reader import Reader
from replaybank.disk.state_folder import StateFolder
from replaybank.disk.writer import Writer
from replaybank.sampling import n_step
from replaybank.sampling.chain import DONE, FIRST
from replaybank.schema.schema import Schema
from replaybank.storage.columns import Column
from replaybank.storage.observations import ObservationRing

__all__ = ["GAMMA", "Rows"]

T = TypeVar("T")
_ONE_ENV = np.zeros(0, np.int64)
Directory = str | os.PathLike[str]


def _of_ring(name: str) -> Any:
    """Reading it takes no Python call, as `add` and `sample` need."""
    return property(attrgetter(f"_ring.{name}"), lambda rows, value: setattr(rows._ring, name, value))


def _randint(low: int, high: int, size: int) -> np.ndarray:
    """The numbers that `np.random.randint` gives, in a tenth of its time."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    with bits.lock:
        return _core.randint(bits, low, high, size)


class Rows:
    count: int = _of_ring("count")
    base: int = _of_ring("base")
    gamma: float = _of_ring("gamma")
    action_scale: str = _of_ring("action_scale")

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.frames: ObservationRing = ring
        self.schema = ring.schema
        self.writing = ring.writing
        self.lock = ring.lock
        self.priorities = ring.priorities
        self.options = ring.owner_options
        self.max_batch = ring.max_batch
        self.everyone = ring.index.everyone
        self.rewards, self.actions = ring.columns[:2]
        self._action_size = prod(self.actions.shape)
        self.writer = ring.disk if isinstance(ring.disk, Writer) else None
        self.add = ring.add
        self.create = ring.create
        self.read_ends = ring.read_ends
        self.batch_size = ring.batch_size
        self.update_priorities = ring.update_priorities
        self.state = ring.state

    @classmethod
    def new(cls, schema: Schema, alpha: float | None, directory: Directory | None, one_array: bool) -> Rows:
        """The `directory` is claimed only at the first add."""
        # The bank's generator follows from the global one's state, and takes nothing from it.
        seed = zlib.crc32(pickle.dumps(np.random.get_state(legacy=False), 4))
        return cls(Ring(schema, alpha, seed, None if directory is None else Writer(directory), one_array))

    @classmethod
    def restored(cls, state: _saved.State) -> Rows:
        return cls._of_saved(loading.saved_ring(state))

    @classmethod
    def _of_saved(cls, ring: Ring) -> Rows:
        schema = ring.schema
        in_rows = schema.capacity % schema.n_envs == ring.count % schema.n_envs == 0
        is_sound = in_rows and not (
            len(ring.index.links) or schema.fields or not ring.has_plain_sums or len(ring.columns) != 2
        )
        _saved.expect(is_sound, "its transitions are not in rows")
        return cls(ring)

    @classmethod
    def open(
        cls,
        directory: Directory,
        checkpoint: Path | None,
        owners: dict[str, Callable[[_saved.State, Rows], T]],
    ) -> T:
        """Go on with a folder, rolled back to any `checkpoint`. `owners` makes one for each kind of state."""
        writer = Writer(directory)
        with loading.naming(checkpoint or directory):
            try:
                state, ring = writer.open(Ring.from_state, Reader(checkpoint) if checkpoint else None)
                if state["kind"] not in owners:
                    raise ValueError(f"It holds a {state['kind']!r}. Open it with the class that wrote it.")
                return owners[state["kind"]](state, cls._of_saved(ring))
            except BaseException:
                writer.abandon()
                raise

    @classmethod
    def mapped(cls, folder: Path, owners: dict[str, Callable[[_saved.State, Rows], T]]) -> T:
        """The same for reading only."""
        with loading.naming(folder):
            state, ring = Reader(folder).load(Ring.from_state)
            if state["kind"] not in owners:
                raise ValueError(f"It holds a {state['kind']!r}, and not a replay buffer.")
            return owners[state["kind"]](state, cls._of_saved(ring))

    def own(self, owner: str, describe: Callable[[], _saved.State]) -> Bank:
        """Gives the bank, which is read-only. `describe` is a method of the owner that gives its state."""
        if self.writer is not None:
            self.writer.keep(self._ring, describe)
        return Bank._over(self._ring, owner)

    def set_alpha(self, alpha: float) -> None:
        if self.priorities is not None:
            with self.lock:
                self.priorities.set_alpha(alpha)

    def save(self, describe: Callable[[], _saved.State], path: str | os.PathLike[str]) -> None:
        with self.writing, self.lock:
            snapshot.write(path, describe())

    def save_folder(
        self, describe: Callable[[], _saved.State], folder: Path, earlier: Sequence[Path]
    ) -> None:
        """Pieces that an `earlier` folder has are linked, not written."""
        folder.mkdir()
        with self.writing, self.lock:
            provenance = self.writer.provenance(self._ring) if self.writer else {"identity": ""}
            StateFolder(folder, earlier).write(describe() | provenance, split_growing=True)

    def has_flag(self, flag: int) -> np.ndarray:
        """By slot."""
        return self._ring.index.flags & flag != 0

    def gaps(self) -> np.ndarray:
        """By slot: where an episode was left with no end."""
        self.read_ends()
        return self.has_flag(self._ring.gap_flags) & ~self.has_flag(DONE)

    def keep_ends_in(self, columns: list[Column], ends_at: EndsAt) -> None:
        """From now on each step ends with a value for these columns, which decide where episodes end."""
        self._ring.columns[2:] = columns
        self._ring.ends_at = ends_at

    def cut(self) -> None:
        """End the episodes in progress."""
        with self.writing, self.lock:
            self.read_ends(newest_only=True)
            self._ring.index.cut(self.count, self.everyone)

    def forget_starts(self, row: int) -> None:
        """Nothing shows whether this row began any episode."""
        index = self._ring.index
        slots = slice(row * self.schema.n_envs, (row + 1) * self.schema.n_envs)
        index.overwrite(slots, index.flags[slots] & ~np.uint8(FIRST))

    def draw_rows(self, owner: Any, size: int) -> np.ndarray:
        """By the `owner`'s `pos` and `full`, which a program may have set."""
        if not owner.full:
            return _randint(0, owner.pos, size)
        rows = owner.buffer_size
        if self._ring.one_array:  # the observations of the row at `pos` are already overwritten
            return (_randint(1, rows, size) + owner.pos) % rows
        return _randint(0, rows, size)

    def numbers_in(self, rows: np.ndarray, envs: np.ndarray | None = None) -> np.ndarray:
        """The transitions in these rows: of `envs`, or else of environments that are drawn."""
        n_envs = self.schema.n_envs
        if envs is None:
            envs = _ONE_ENV if n_envs == 1 else _randint(0, n_envs, len(rows))
        return _core.numbers_at(rows, envs, n_envs, self.schema.capacity, self._ring.count)

    def draw_by_priority(self, size: int, beta: float, within_batch: bool) -> tuple[np.ndarray, np.ndarray]:
        """Transitions, and their importance weights."""
        assert self.priorities is not None
        self.priorities.note_batch()
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        with bits.lock:
            return self.priorities.tree.draw(bits, size, beta, within_batch, self._ring.count, 0)

    def select(
        self, numbers: np.ndarray, n_steps: int, follow: n_step.Follower, limits: np.ndarray, dtype: np.dtype
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The places of these transitions' observations, and their other arrays. Hold `lock`.

        Those are the actions as rows of `dtype`, 1.0 where terminal, the rewards, and after a sum the
        discounts. With `limits`, those end a sum in place of the episodes' ends.
        """
        ring = self._ring
        stops = (ring.gap_flags if n_steps > 1 else 0) | (DONE if limits is n_step.NO_LIMITS else 0)
        places, slots, rewards, terminal, discounts, _ = follow(ring, numbers, stops, limits)
        if ring.one_array:
            places = ring.places_of(numbers)
        actions = self.actions.blocks.take(slots).reshape(len(numbers), self._action_size)
        if actions.dtype != dtype:
            actions = actions.astype(dtype)
        arrays = [actions, terminal, rewards]
        return places, [*arrays, discounts] if n_steps > 1 else arrays
