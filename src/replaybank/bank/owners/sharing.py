"""A bank that is one part of a larger replay: its sums, its snapshots, and a view whose draws pass a gate."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from replaybank import _saved
from replaybank.bank import loading
from replaybank.bank.bank import Bank
from replaybank.bank.batches import Array
from replaybank.bank.chunk import Chunk, describe, spaces_digest
from replaybank.bank.keywords import Path
from replaybank.bank.making import adopting
from replaybank.bank.view import View
from replaybank.disk import snapshot
from replaybank.sampling.chain import ENDS, FIRST
from replaybank.schema.schema import Schema

T = TypeVar("T")
G = TypeVar("G", bound="GatedView")


class Totals(NamedTuple):
    """A mass is `priority ** alpha`, or 1 without priorities."""

    size: int
    mass: float
    least_mass: float


class Part:
    """What the owner of a part asks of its bank, which is in memory."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank
        self.lock = bank._held.lock  # no chunk is committed and no priority changes while it is held
        self.is_prioritized = bank._held.is_prioritized

    @property
    def inserted(self) -> int:
        return self.bank._held.count

    def totals(self, newest: int = 0) -> Totals:
        """Of its transitions, or of so many of the newest."""
        ring = self.bank._held
        with ring.lock:
            size = min(ring.count, ring.most_held, newest or ring.count)
            if ring.priorities is None or not size:
                return Totals(size, size, 1.0)
            return Totals(size, *ring.priorities.tree.totals(ring.count, size if newest else 0))

    def episode_totals(self, newest: int = 0) -> Totals:
        """The same for the episodes that began there and have ended. It reads a byte for each transition."""
        ring = self.bank._held
        with ring.lock:
            size = min(ring.count, ring.most_held, newest or ring.count)
            flags = ring.index.flags
            stop = ring.count % len(flags)
            parts = flags[max(stop - size, 0) : stop], flags[len(flags) - max(size - stop, 0) :]
            lasts = ring.index.newest[ring.index.newest >= ring.count - size]
            running = np.count_nonzero(flags[lasts % len(flags)] & ENDS == 0)
        count = max(int(sum(np.count_nonzero(part & FIRST) for part in parts) - running), 1)
        return Totals(count, count, 1.0)

    def add_once(self, chunk: Chunk) -> None:
        """Skip it if the bank has taken it before."""
        known = self.bank._held.index.recorders.get(chunk._contents.recorder)
        if known is None or chunk._contents.number >= known.expected:
            self.bank.add_chunk(chunk)

    def end_recorder(self, name: str) -> None:
        """It will send no more, so its episodes in progress count as truncated."""
        index = self.bank._held.index
        known = index.recorders.get(name)
        if known is not None:
            stepless = self.bank.recorder().take()._contents
            ending = stepless._replace(
                recorder=name, number=known.expected, n_envs=known.streams - 1, cuts=np.arange(known.streams)
            )
            self.bank.add_chunk(Chunk._of(ending))

    def save(self, path: Path, note: Callable[[], _saved.State]) -> None:
        """An ordinary snapshot, with the owner's note in it."""
        ring = self.bank._held
        with ring.writing, ring.lock:
            snapshot.write(path, loading.bank_state(ring) | {"shard": note()})


def _refuse_other_spaces(schema: Schema, like: Bank) -> None:
    if spaces_digest(schema) != like._held.spaces_digest:
        raise ValueError(
            f"It is a snapshot of other spaces. It has {describe(schema)}; the shared bank has "
            f"{describe(like._held.schema)}. Give a file from this shard's save()."
        )


def check_header(path: Path, like: Bank) -> None:
    """Refuse a snapshot of other spaces, without reading its transitions."""
    with loading.naming(path):
        data = np.asarray(np.memmap(os.path.expanduser(path), np.uint8, "r"))
        state, _ = snapshot.parse(data, is_verified=True)
        _saved.check_version(state)
        if state["version"] == _saved.VERSION and state.get("kind") == loading.KIND:
            saved = _saved.field(_saved.field(state, "bank", dict), "schema", dict)
            _refuse_other_spaces(Schema.from_state(saved), like)


def load(path: Path, like: Bank) -> tuple[Part, _saved.State | None]:
    """The part in a snapshot, which must be of the same kind as `like`, and its note if it has one."""

    def options(bank: Bank) -> dict[str, Any]:
        priorities = bank._held.priorities
        return {"capacity": bank.capacity, "alpha": priorities and priorities.alpha}

    with loading.naming(path):
        state = loading.read(path)
        bank = Bank._over(adopting.own_ring(state))
        _refuse_other_spaces(bank._held.schema, like)
        if options(bank) != options(like):
            raise ValueError(
                f"It has {options(bank)}, but this shard has {options(like)}. Build the shared bank as it "
                "was built when the shard was saved."
            )
    return Part(bank), state.get("shard")


class Gate(Protocol):
    part: Part

    def draw(
        self,
        read: Callable[..., Any],
        sampler: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        timeout: float | None,
    ) -> Any:
        """Give what `read(sampler, *args, **options)` does: a function that decodes a batch."""


class GatedView(View[Array]):
    """A view of a whole part, which is opened at its first use. Every sampler draws through the gate."""

    _timeout: float | None = None

    @cached_property
    def _gate(self) -> Gate:
        raise NotImplementedError

    @cached_property
    def _bank(self) -> Bank:
        return self._gate.part.bank

    def _read(self, read: Callable[..., T], *args: Any, **options: Any) -> T:
        # Each function in `reading` that draws a batch is named after its method.
        if getattr(read, "__name__", "").startswith("sample"):
            return self._gate.draw(super()._read, read, args, options, self._timeout)
        return super()._read(read, *args, **options)

    def _changed(self: G, **attributes: Any) -> G:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _gate=self._gate, **attributes)
        return view

    def _moved_to(self: G, device: Any) -> G:
        return self._changed(_lens=self._bank.on(device)._lens)
