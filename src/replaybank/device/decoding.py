"""Batches that are decoded on the device, from a compressed copy of the frames that is kept there."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank._core import address_of, as_bytes
from replaybank.codec.log import FrameLog
from replaybank.codec.packed import PackedLog
from replaybank.device import logs
from replaybank.device.backend import Backend, Launch, working
from replaybank.device.copying import CopyingOutlet, OnHost, Reopening
from replaybank.device.encoding import Encoder
from replaybank.device.logs import LogCopy
from replaybank.device.pages import Moves, Page
from replaybank.storage.base import Order, Output, Store
from replaybank.storage.frames import FrameStore
from replaybank.storage.locks import new_lock
from replaybank.storage.lookup import Lookup
from replaybank.storage.segment import Shown

_IN_PAGE = -2
_RUN = np.dtype(np.int32)
_TILE_THREADS = 128
_THREADS = 256
_MOST_BLOCKS = 1 << 20


class _OnDevice(NamedTuple):
    lookup: Lookup
    newest: Shown  # its last segment, as it was when the batch was chosen
    runs: np.ndarray


class _Table:
    """A lookup's logs on the device. It must not keep them alive on the host."""

    def __init__(self, backend: Backend, lookup: Lookup, checked: set[object]) -> None:
        self.rows = np.zeros((len(lookup.tracks), logs.COLUMNS), np.int64)
        self.block = backend.allocate(self.rows.nbytes)
        self.sent: list[list[int] | None] = [None] * len(self.rows)  # the rows that the device has
        self.blocks: list[object] = [None] * len(self.rows)  # that those point into
        self.is_filled = False
        ours = [track for track in lookup.tracks if track.log.NAME in logs.CODECS]
        self.depth = max((track.layout.depth for track in ours), default=1)
        self.work_bytes = max(map(logs.work_bytes, ours), default=0)
        self.threads = _TILE_THREADS if all(track.log.NAME == "tiles" for track in ours) else _THREADS
        # These have an entry for each log, and one for places that are nowhere.
        self.is_for_host = np.array([track.log.NAME not in logs.CODECS for track in lookup.tracks] + [False])
        self.has_host_logs = bool(self.is_for_host.any())
        self.kinds = [(track.log.kind, track.layout, self.work_bytes) for track in lookup.tracks]
        self.unchecked = {
            n for n, kind in enumerate(self.kinds) if kind not in checked and not self.is_for_host[n]
        }


class DecodingOutlet(CopyingOutlet):
    """A log's copy is freed when the log is. The first frames of each kind are compared with the host's."""

    def __init__(self, backend: Backend, reopen: Reopening) -> None:
        super().__init__(backend, reopen)
        self.may_prefetch = False
        self._lock = new_lock()
        self._checked = set[object]()
        self._encoders: weakref.WeakKeyDictionary[Store, Encoder] = weakref.WeakKeyDictionary()
        self._forget()

    def _forget(self) -> None:
        self._copies: weakref.WeakKeyDictionary[FrameLog, LogCopy] = weakref.WeakKeyDictionary()
        self._tables: weakref.WeakKeyDictionary[Lookup, _Table] = weakref.WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        with self._lock:
            owners: list[Any] = [*self._copies.values(), *self._tables.values()]
            return sum(each.block.size for each in owners) + sum(
                each.nbytes for each in self._encoders.values()
            )

    def serve(self, stores: Sequence[Store]) -> None:
        for store in stores:
            if isinstance(store, FrameStore):
                store.avoid(PackedLog)  # which only the host can decode

    def remote(self, store: Store, arrays: Sequence[Any]) -> Sequence[Any]:
        self._backend.refuse_recording()
        if not isinstance(store, FrameStore):
            return arrays
        if store not in self._encoders:
            self._encoders[store] = Encoder(self._backend, store.geometry, self._lock)
        return self._encoders[store].remotes(arrays)

    def fetch(self, stores: Sequence[Store], places: np.ndarray, order: Order = False) -> list[Any]:
        fetched: list[Any] = []
        self.serve(stores)
        for store in stores:
            dtype = store.geometry.dtype
            is_usable = (
                isinstance(store, FrameStore) and len(places) and self._backend.dtype_for(dtype) == dtype
            )
            if is_usable and (found := store.locate(places)):  # type: ignore[attr-defined]
                lookup, runs = found
                fetched.append(_OnDevice(lookup, lookup.segments[-1], runs))
            else:
                fetched += super().fetch([store], places, order)
        return fetched

    def _deliver(
        self, fetched: list[Any], lead: tuple[int, ...] | None, arrays: list[np.ndarray], threads: int
    ) -> tuple[list[list[Any]], list[Any]]:
        with self._lock:
            try:
                return self._send_or_forget(fetched, lead, arrays, threads)
            except Exception as error:
                if not self._backend.is_out_of_memory(error):
                    raise
            # A copy that grows needs its old and its new size at once. Sent afresh, it may still fit.
            return self._send_or_forget(fetched, lead, arrays, threads)

    def _send_or_forget(self, *arguments: Any) -> tuple[list[list[Any]], list[Any]]:
        try:
            return self._send(*arguments)
        except BaseException:
            self._forget()  # it may have stopped halfway through catching up
            raise

    def _catch_up(self, wanted: _OnDevice, moves: list[Moves], kept: list[object]) -> _Table:
        if (table := self._tables.get(wanted.lookup)) is None:
            table = self._tables[wanted.lookup] = _Table(self._backend, wanted.lookup, self._checked)
        segments = [wanted.newest] if table.is_filled else [*wanted.lookup.segments[:-1], wanted.newest]
        number = len(table.rows) - sum([len(each.tracks) for each in segments])
        changed = []
        for segment in segments:
            for track, view, extent in zip(segment.tracks, segment.views, segment.extents, strict=True):
                if not table.is_for_host[number]:
                    if (copy := self._copies.get(track.log)) is None:
                        copy = self._copies[track.log] = LogCopy(self._backend, track, segment.is_open)
                    copy.catch_up(track.log, view, extent, moves, kept)
                    if copy.row is not table.sent[number]:
                        table.rows[number] = table.sent[number] = copy.row
                        table.blocks[number] = copy.block
                        changed.append(number)
                number += 1
        if changed:
            rows = table.rows[changed[0] : changed[-1] + 1]
            target = table.block.address + changed[0] * rows[0].nbytes
            moves.append((address_of(rows), target, rows.nbytes, 1))
        table.is_filled = True
        kept += table.block, table.blocks.copy()
        return table

    def _send(
        self, fetched: list[Any], lead: tuple[int, ...] | None, arrays: list[np.ndarray], threads: int
    ) -> tuple[list[list[Any]], list[Any]]:
        backend = self._backend
        page = Page(self._backend)
        assert backend.kernels is not None
        # What has the same size in every batch comes first, so that JAX compiles once.
        moves_at = page.reserve(16)
        parts = page.add_all(list(map(backend.fitted, arrays)))
        on_host = [(each, each.reserve(page, backend, lead)) for each in fetched if isinstance(each, OnHost)]
        moves: list[Moves] = []
        kept: list[object] = []
        jobs = []
        for wanted in fetched:
            if isinstance(wanted, _OnDevice):
                table = self._catch_up(wanted, moves, kept)
                runs = wanted.runs
                geometry = wanted.lookup.geometry
                job = np.array(
                    [
                        table.block.address,
                        0,
                        *runs.shape[:2],
                        table.depth,
                        geometry.obs_bytes,
                        0,
                        table.work_bytes,
                    ]
                )
                job_at = page.add(job).at
                runs_part = page.add_as(runs, _RUN)
                job[1] = runs_part.at
                form = ((*(lead or runs.shape[:1]), *geometry.shape), geometry.dtype)
                blocks = min(runs.size // 3 * table.depth, _MOST_BLOCKS)
                launch = Launch("decode", blocks, table.threads, 0, job_at, (form,) * runs.shape[1])
                page.launches.append(working(backend.kernels, launch, table.work_bytes))
                jobs.append((wanted, table, job, runs_part))
        left = [self._leave_to_host(page, *each) for each in jobs if each[1].has_host_logs]
        wanted_parts = parts + [part for _, places in on_host for part in places]
        page.move(moves, kept, moves_at, parts=wanted_parts)
        memory = page.open()
        for each, places in on_host:
            each.decode(memory, backend, places, threads)
        for decode in left:
            decode(memory, threads)
        sent, outs = page.send(wanted_parts, kept)

        decoded = iter(outs[len(outs) - len(jobs) :])
        plain = iter(sent[len(parts) :])
        found = []
        for each in fetched:
            if isinstance(each, OnHost):
                found.append([next(plain) for _ in range(each.sides)])
            else:
                found.append(next(decoded)[: each.runs.shape[1]])
                if (table := self._tables[each.lookup]).unchecked:
                    self._check(each, table, found[-1])
        return found, sent[: len(parts)]

    @staticmethod
    def _leave_to_host(
        page: Page, wanted: _OnDevice, table: _Table, job: np.ndarray, runs_part: Any
    ) -> Callable[[np.ndarray, int], None]:
        """Reserve room for the observations in zstd, and give what decodes them into the open page."""
        runs = wanted.runs
        theirs = table.is_for_host[runs[:, :, 0]]
        count = int(theirs.sum())
        job[6] = at = page.reserve(count * wanted.lookup.geometry.obs_bytes)

        def decode(memory: np.ndarray, threads: int) -> None:
            if count:
                sent = np.ndarray(runs_part.shape, runs_part.dtype, memory, runs_part.at)
                sent[theirs, 0] = _IN_PAGE
                sent[theirs, 2] = np.arange(count)
                wanted.lookup.read(runs[theirs][:, None], None, threads, Output(memory, at, 0))

        return decode

    def _check(self, wanted: _OnDevice, table: _Table, sides: list[Any]) -> None:
        new = table.unchecked.intersection(wanted.runs[:, :, 0].ravel().tolist())
        if not new:
            return
        for side, expected in zip(sides, wanted.lookup.read(wanted.runs, None, 1), strict=True):
            if not np.array_equal(
                as_bytes(self._backend.download(side).reshape(expected.shape)), as_bytes(expected)
            ):
                names = sorted({wanted.lookup.tracks[number].log.NAME for number in new})
                raise RuntimeError(
                    f"Frames in {names} were decoded wrongly on {self.device}. This is a bug in replaybank: "
                    "please report it with the card's name. Nothing stored is affected; sample on the host "
                    "meanwhile."
                )
        self._checked.update(table.kinds[number] for number in new)
        table.unchecked = {number for number in table.unchecked if table.kinds[number] not in self._checked}
