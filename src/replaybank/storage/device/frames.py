"""The mirror of a compressed store."""

import weakref

import numpy as np
import torch as th

from replaybank.codec.tiles.log import TileLog
from replaybank.storage.device.decode import INDEX, INDEX_WIDTH, PARTS, STEP, Decoder
from replaybank.storage.device.log_copy import LANES, LogCopy, part_sizes
from replaybank.storage.device.pool import ROW, Pool, whole_rows
from replaybank.storage.device.transfer import upload
from replaybank.storage.frames import FrameStore
from replaybank.storage.layout import Layout, as_bytes
from replaybank.storage.lookup import Lookup

_HOST = -1  # in place of a decoder's number


class FrameMirror:
    """Has a copy of every tile log. Frames in the other codecs are decoded on the host, and sent as they are.

    It refers to the store's logs weakly, so a log that the store frees is gone from the host at once.
    """

    def __init__(self, store: FrameStore, device: th.device) -> None:
        self._store, self._device = store, device
        self._pool = Pool(device, zeros=store.geometry.obs_bytes // 16 + ROW)  # no frame has more places
        self._copies: dict[weakref.ref[TileLog], LogCopy] = {}
        self._decoders: dict[tuple[Layout, int, int], Decoder] = {}
        self._lookup: weakref.ref[Lookup] | None = None
        self._rows = 0

    @property
    def nbytes(self) -> int:
        return self._pool.words.nbytes + sum(decoder.nbytes for decoder in self._decoders.values())

    def _catch_up(self, lookup: Lookup) -> None:
        newest = lookup.segments[-1]
        if self._lookup is None or self._lookup() is not lookup or len(newest.tracks) > 1:
            self._copy_logs(lookup)
            self._describe(lookup)
        elif len(newest.tracks) == 1 and isinstance(log := newest.tracks[0].log, TileLog):
            if self._rows != newest.rows and self._copies[weakref.ref(log)].catch_up(log):
                self._describe(lookup)
            self._table[-1, INDEX], self._table[-1, INDEX_WIDTH] = log.index.ctypes.data, log.index.shape[1]
            self._table[-1, STEP] = log.widths.change_size
        self._lookup, self._rows = weakref.ref(lookup), newest.rows

    def _copy_logs(self, lookup: Lookup) -> None:
        logs = {weakref.ref(log): log for _, log in lookup.tracks if isinstance(log, TileLog)}
        for key in [key for key in self._copies if key not in logs]:
            self._pool.free(self._copies.pop(key).region)
        new = [log for key, log in logs.items() if key not in self._copies]
        self._pool.reserve(sum(whole_rows(int(part_sizes(log).sum())) for log in new))
        if logs and (newest := next(reversed(logs))) in self._copies:
            self._copies[newest].catch_up(logs[newest])
        self._copies.update({weakref.ref(log): LogCopy(self._pool, log) for log in new})

    def _describe(self, lookup: Lookup) -> None:
        """Note where each segment's parts lie, and which decoder reads it."""
        segments, known = lookup.tracks, self._decoders
        self._table = np.zeros(
            (len(segments), PARTS + LANES + max(len(x.log.counts) for x in segments)), np.int64
        )
        self._decoder_of = np.full(len(segments) + 1, _HOST)  # the last is for slots never written
        self._decoders = {}
        for number, segment in enumerate(segments):
            if isinstance(log := segment.log, TileLog):
                row, copy = self._table[number], self._copies[weakref.ref(log)]
                row[INDEX], row[INDEX_WIDTH] = log.index.ctypes.data, log.index.shape[1]
                row[STEP], row[PARTS : PARTS + len(copy.starts)] = (
                    log.widths.change_size,
                    copy.region.at + copy.starts,
                )
                if (form := (segment.layout, log.height, log.width)) not in self._decoders:
                    self._decoders[form] = known.get(form) or Decoder(*form, self._device)
                self._decoder_of[number] = list(self._decoders).index(form)

    def read(self, places: np.ndarray, count: int) -> th.Tensor:
        """The bytes of the observations at `places`, which are (items, sides), as (sides, items, bytes)."""
        lookup = self._store.lookup(places)
        if lookup is None or not len(places):
            return self._zeros(places)
        self._catch_up(lookup)
        runs, _, _ = lookup.locate(places)
        readers = self._decoder_of[runs[:, :, 0]]
        if (readers == readers[0, 0]).all():
            return self._read_with(readers[0, 0], runs, places)
        readers = np.where(readers[:, 0] == readers[:, -1], readers[:, 0], _HOST)
        out = self._zeros(places)
        for reader in np.unique(readers):
            items = np.flatnonzero(readers == reader)
            out.index_copy_(
                1, upload(items, self._device), self._read_with(reader, runs[items], places[items])
            )
        return out

    def _zeros(self, places: np.ndarray) -> th.Tensor:
        return th.zeros(
            (*places.T.shape, self._store.geometry.obs_bytes), dtype=th.uint8, device=self._device
        )

    def _read_with(self, reader: int, runs: np.ndarray, places: np.ndarray) -> th.Tensor:
        if reader != _HOST:
            return list(self._decoders.values())[reader].draw(self._pool.words, self._table, runs)
        return th.stack([upload(as_bytes(side), self._device) for side in self._store.fetch(places)(1)])
