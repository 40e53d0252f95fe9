"""The log for shaded pictures, as 3D scenes and cameras give. See `cpp/codec/rice/frames.h`."""

import numpy as np

from replaybank import _core, _saved
from replaybank._core import address_of, gather
from replaybank.codec.log import BYTES, Pixels, resized, roomy
from replaybank.codec.records import RecordLog

_MAX_KEYS = 1 << 16
_MAX_KEY_BYTES = 1 << 31


def _key_places(sizes: np.ndarray) -> np.ndarray:
    """Where the two bytes of each key number lie, in records of these sizes."""
    return (np.cumsum(sizes) - sizes)[sizes > 0, None] + np.arange(2)


class RiceLog(RecordLog):
    """Key `n` is `keys[key_ends[n] : key_ends[n + 1]]`. All lanes share the keys."""

    NAME = "rice"
    HAS_REFERENCES = True
    keys: np.ndarray
    key_ends: np.ndarray

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.usage = _core.RiceUsage()
        self._adopt(np.zeros(0, np.uint8), np.zeros(1, np.uint32))

    @staticmethod
    def suits(height: int, width: int) -> bool:
        return height * width >= _core.RICE_MIN_BYTES

    def cost(self, bytes_per_frame: float) -> float:
        return bytes_per_frame + self.frame_size / 10

    def _adopt(self, keys: np.ndarray, ends: np.ndarray) -> None:
        self._move(keys=keys, key_ends=ends)
        self.usage.keys = len(ends) - 1

    @property
    def key_count(self) -> int:
        return self.usage.keys

    def _new_view(self) -> _core.RiceView:
        return _core.rice_view(self)

    def _new_encoder(self) -> _core.Encoder:
        return _core.RiceEncoder()

    def _grow(self, waiting: np.ndarray) -> bool:
        size = self.encoder.wanted_key
        if size and not self._make_key_room(self.key_count + 1, self.key_ends.item(self.key_count) + size):
            return False
        return super()._grow(waiting)

    def merge(self, source: "RiceLog", lanes: np.ndarray, frames: np.ndarray) -> bool:  # type: ignore[override]
        data, sizes = source.records(lanes, frames)
        keys = source._renumber_keys(data, sizes, self.key_count)
        return self.add_keys(
            *np.array([[address_of(key), len(key)] for key in keys], np.int64).reshape(-1, 2).T.copy()
        ) and self.extend(np.zeros(len(sizes), np.int64), address_of(data) + sizes.cumsum() - sizes, sizes)

    def add_keys(self, addresses: np.ndarray, sizes: np.ndarray) -> bool:
        """Add keys that were made elsewhere, and that will guide no frame of `append`. False means full."""
        first = self.key_count
        stop = self.key_count + len(sizes)
        ends = int(self.key_ends[first]) + sizes.cumsum()
        if not self._make_key_room(stop, int(ends.max(initial=0))):
            return False
        gather(self.keys, ends - sizes, addresses, sizes)
        self.key_ends[first + 1 : stop + 1] = ends
        self.usage.keys = stop
        return True

    def _make_key_room(self, count: int, size: int) -> bool:
        if count > _MAX_KEYS or size > _MAX_KEY_BYTES:
            return False
        if size > len(self.keys):
            self._move(keys=resized(self.keys, roomy(size)))
        if count >= len(self.key_ends):
            self._move(key_ends=resized(self.key_ends, min(roomy(count) + 4, _MAX_KEYS + 1)))
        return True

    def memory(self) -> dict[str, int]:
        parts = super().memory()
        parts["index"] += self.key_ends.nbytes
        return parts

    @property
    def size(self) -> int:
        return super().size + len(self.keys)

    @property
    def payload(self) -> int:
        return super().payload + int(self.key_ends[self.key_count])

    def _renumber_keys(self, data: np.ndarray, sizes: np.ndarray, first: int) -> list[np.ndarray]:
        """The keys that some records of this log use. The records are changed to count them from `first`."""
        places = _key_places(sizes)
        ends = self.key_ends
        kept, numbers = np.unique(data[places].view("<u2").ravel(), return_inverse=True)
        data[places] = (first + numbers).astype("<u2")[:, None].view(np.uint8)
        return [self.keys[ends[key] : ends[key + 1]] for key in kept.tolist()]

    def closed(self, first: np.ndarray | None = None) -> tuple["RiceLog", np.ndarray]:
        result, lost = super().closed(first)
        keys = [self.keys[:0], *self._renumber_keys(result.data, result._sizes(), 0)]
        result._adopt(np.concatenate(keys), np.cumsum([len(key) for key in keys], dtype=np.uint32))
        return result, lost

    def has_hidden_frames(self) -> bool:
        sizes = self._sizes()
        keys = self.data[_key_places(sizes)].view("<u2")
        return len(np.unique(keys[sizes[sizes > 0] == 2])) < self.key_count  # such a frame equals its key

    def state(self) -> _saved.State:
        return super().state() | {"keys": self.keys, "key_ends": self.key_ends}

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        self._adopt(
            _saved.array(state, "keys", np.uint8, None, written=False),
            _saved.array(state, "key_ends", np.uint32, None),
        )
        ends = self.key_ends.astype(np.int64)
        sizes = self._sizes()
        joined = len(ends) and ends[0] == 0 and (np.diff(ends) > 0).all() and ends[-1] == len(self.keys)
        _saved.expect(joined, "key offsets do not match the key data")
        kinds = np.unique(self.keys[ends[:-1]]).tolist()
        known = all(_core.colours_fit(kind, self.height, self.width) for kind in kinds)
        _saved.expect(known, "a key has colours that its frame cannot have")
        _saved.expect((sizes != 1).all(), "a frame ends inside its key number")
        numbers = self.data[_key_places(sizes)].view("<u2")
        _saved.expect(
            (numbers < np.int64(self.key_count)).all(), "a frame refers to a key that does not exist"
        )
        _saved.expect(self._new_view().is_sound(self.counts), "a Rice code does not hold one frame")
