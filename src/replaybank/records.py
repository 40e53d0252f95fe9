"""Record buffers, which keep steps to look at afterwards."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from replaybank import _arguments, _attributes, _saved
from replaybank._arguments import whole_number
from replaybank._saved import VERSION, check_version
from replaybank.bank.owners.frame_ring import FrameRing
from replaybank.disk import snapshot
from replaybank.schema import lenient
from replaybank.schema.schema import MAX_TRANSITIONS
from replaybank.schema.tree import MAX_ELEMENTS
from replaybank.schema.values import numeric
from replaybank.storage import circular
from replaybank.storage.array_view import ObservationView, StoredArray
from replaybank.storage.interrupts import run_to_completion
from replaybank.storage.locks import new_lock
from replaybank.storage.piece import detached

_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}


class BaseRecordBuffer(_attributes.Measured):
    """The base class of the record buffers, which keep steps for you to look at, not to train on.

    Each has the arrays `frames`, `rewards`, `actions` and `features`, and those that it does not keep are
    None. `len(record)` is the number of steps held.

    Example::

        assert isinstance(RecordBuffer(size=100), BaseRecordBuffer)
    """

    KIND: ClassVar[str]
    keeps_frames: ClassVar[bool] = False
    frames: Any = None
    rewards: Any = None
    actions: Any = None
    features: Any = None
    _count = 0
    _ring: FrameRing | None = None
    _writing: AbstractContextManager[Any] = nullcontext()

    def add(self, frame: Any, reward: Any, action: Any, features: Any = None) -> None:
        """Record one step, whole or not at all.

        :param frame: of shape `(height, width, channels)`
        :param reward: a number
        :param action: a number, or an array that has the same shape in every step
        :param features: one number for each feature in `dtypes`
        :raises ValueError: for a wrong shape, or a value that its dtype cannot hold
        """
        raise NotImplementedError

    def __len__(self) -> int:
        return self._count

    def _stored_memory(self) -> dict[str, int]:
        return dict(self._ring.memory() if self._ring else {})

    def _stored_plain_bytes(self) -> int:
        return self._ring.plain_bytes if self._ring else 0

    def _state(self) -> _saved.State:
        return {"version": VERSION, "kind": self.KIND, "count": self._count}

    def _restore(self, state: _saved.State) -> None:
        self._count = _saved.integer(state, "count", 0, 1 << 60)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, which `replaybank.load` opens. A kill or a full disk leaves the old file.

        :param path: the file to write or replace
        :raises OSError: if it cannot be written
        """
        with self._writing:
            snapshot.write(path, self._state())

    def __getstate__(self) -> dict[str, Any]:
        with self._writing:
            return detached(self._state()) | {"attributes": _attributes.added(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        self._restore(state)
        vars(self).update(state["attributes"])


class DummyRecordBuffer(BaseRecordBuffer):
    """Only counts the steps. It takes no arguments.

    Example::

        record = DummyRecordBuffer()
        record.add(None, reward=1.0, action=2)
        assert len(record) == 1
    """

    KIND = "dummy_record"
    _own_attributes = frozenset({"_count"})

    def add(self, *args: Any, **kwargs: Any) -> None:
        self._count += 1


class FramelessRecordBuffer(BaseRecordBuffer):
    """Keeps the rewards, actions and features of the newest steps, and drops their frames.

    It has the arguments and errors of `RecordBuffer`.

    Example::

        record = FramelessRecordBuffer(size=100)
        record.add(None, reward=1.0, action=2)
        assert record.frames is None and record.actions[0] == 2
    """

    KIND = "frameless_record"

    def __init__(
        self,
        res: tuple[int, int] = (240, 320),
        ch_num: int = 3,
        size: int = 40000,
        dtypes: Sequence[DTypeLike] | None = None,
    ) -> None:
        added = set(vars(self))
        self.max_size = size = _arguments.size("size", size, 1, MAX_TRANSITIONS)
        self.ch_num = whole_number("ch_num", ch_num, 1, MAX_ELEMENTS)
        self.res = tuple(whole_number("each of res", length, 1, MAX_ELEMENTS) for length in res)
        if len(self.res) != 2 or self.ch_num * self.res[0] * self.res[1] > MAX_ELEMENTS:
            raise ValueError(
                f"res must be (height, width), and a frame have at most {MAX_ELEMENTS:,} elements."
            )
        self._dtypes = [
            np.dtype(dtype).name for dtype in (("uint8", "float32") if dtypes is None else dtypes)
        ]
        if len(self._dtypes) < 2 or not _DTYPES.issuperset(self._dtypes):
            raise ValueError(
                "dtypes must list the number types of the frame, the reward, and then each feature."
            )
        _, reward, *features = self._dtypes
        self.rewards = np.zeros(size, reward)
        self.actions = np.zeros(size, np.uint8)
        self.features = self._ring = None
        if len(set(features)) == 1:
            self.features = np.zeros((size, len(features)), features[0])
        elif features:
            self.features = np.zeros(size, [(str(i), dtype) for i, dtype in enumerate(features)])
        if self.keeps_frames:
            space = spaces.Box(0, 1, (self.ch_num, *self.res), np.dtype(self._dtypes[0]).type)
            self._ring = FrameRing(space, size, 1)
            self.frames = ObservationView(StoredArray(self._ring, 0), flat=True)
        self._count = 0
        self._writing = self._ring.writing if self._ring else new_lock()
        _attributes.note_own(self, added)

    def __len__(self) -> int:
        return min(self._count, self.max_size)

    @property
    def pos(self) -> int:
        """The slot that the next step goes into. Once the ring is full, it holds the oldest."""
        return self._count % self.max_size

    def _feature_columns(self) -> list[np.ndarray]:
        if self.features is None:
            return []
        names = self.features.dtype.names
        return [self.features[name] for name in names] if names else list(self.features.T)

    def _actions_for(self, action: np.ndarray) -> np.ndarray:
        """`actions`, widened if need be: they are single bytes until one does not fit."""
        if not self._count:
            return np.zeros((self.max_size, *action.shape), self._action_dtype(action))
        if action.shape != self.actions.shape[1:]:
            raise ValueError(
                f"action has shape {action.shape}, but those before had {self.actions.shape[1:]}."
            )
        return self.actions.astype(
            np.promote_types(self.actions.dtype, self._action_dtype(action)), copy=False
        )

    @staticmethod
    def _action_dtype(action: np.ndarray) -> np.dtype:
        small = action.dtype.kind != "f" and ((action >= 0) & (action <= 255)).all()
        return np.dtype(np.uint8) if small else action.dtype

    def add(self, frame: Any, reward: Any, action: ArrayLike, features: Sequence[Any] | None = None) -> None:
        """Record one step. `frame` is height-width-channel. It is stored whole or not at all."""
        columns = self._feature_columns()
        features = () if features is None else features
        if len(features) != len(columns):
            raise ValueError(
                f"Got {len(features)} features, but the record was built for {len(columns)}. "
                "List one type for each in `dtypes`, after those of the frame and the reward."
            )
        named = [
            ("reward", reward, self.rewards),
            *zip(["feature"] * len(columns), features, columns, strict=True),
        ]
        values = [
            (column, lenient.column(name, value, (1,), column.dtype)[0]) for name, value, column in named
        ]
        action = numeric("action", action)
        actions = self._actions_for(action)
        count = self._count

        def store_the_rest() -> None:
            self.actions = actions
            for column, value in (*values, (actions, action)):
                column[count % self.max_size] = value
            self._count = count + 1

        if self._ring is None:
            with self._writing:
                run_to_completion(store_the_rest)
            return
        frame = numeric("frame", frame)
        shape = (*self.res, self.ch_num)
        if frame.shape != shape:
            raise ValueError(f"frame has shape {frame.shape}, but res and ch_num ask for {shape}.")
        planes = frame.transpose(2, 0, 1)[None]
        planes = lenient.observation("frame", planes, planes.shape, np.dtype(self._dtypes[0]))
        self._ring.add([planes], store_the_rest)

    def _state(self) -> _saved.State:
        count = self._count
        (height, width) = self.res
        return super()._state() | {
            "size": self.max_size,
            "height": height,
            "width": width,
            "channels": self.ch_num,
            "dtypes": self._dtypes,
            "observations": self._ring and self._ring.state(count)["observations"],
            "rewards": self.rewards[:count],
            "actions": self.actions[:count],
            "features": {str(i): column[:count] for i, column in enumerate(self._feature_columns())},
        }

    def _restore(self, state: _saved.State) -> None:
        size, height, width, channels = (
            _saved.field(state, n, int) for n in ("size", "height", "width", "channels")
        )
        dtypes = _saved.field(state, "dtypes", list)
        _saved.expect(all(type(name) is str and name in _DTYPES for name in dtypes), "a dtype is not valid")
        FramelessRecordBuffer.__init__(self, (height, width), channels, size, dtypes)
        super()._restore(state)
        count = self._count
        if self._ring is not None:
            self._ring.restore(state, count)
        actions = _saved.field(state, "actions", np.ndarray)
        _saved.expect(actions.dtype.name in _DTYPES, "the actions are not numbers")
        self.actions = circular.restored(
            state, "actions", np.zeros((size, *actions.shape[1:]), actions.dtype), count
        )
        self.rewards = circular.restored(state, "rewards", self.rewards, count)
        for i, column in enumerate(self._feature_columns()):
            column[: len(self)] = _saved.array(
                _saved.field(state, "features", dict), str(i), column.dtype, len(self)
            )


class RecordBuffer(FramelessRecordBuffer):
    """Keeps the newest steps with their frames, which are compressed and read channel-first.

    Each action takes one byte until one needs more.

    :param res: a frame's height and width
    :param ch_num: its number of channels
    :param size: the most steps to hold
    :param dtypes: the types of the frame, the reward, and then of each feature; by default uint8 and float32
    :raises ValueError: if a size is out of range, or `dtypes` is not a list of number types

    Example::

        record = RecordBuffer(res=(84, 84), ch_num=1, size=1000)
        record.add(np.zeros((84, 84, 1), np.uint8), reward=1.0, action=2)
        assert record.frames[0].shape == (1, 84, 84)
    """

    KIND = "record"
    keeps_frames = True


def restored(cls: type[BaseRecordBuffer], state: _saved.State) -> Any:
    """The record of a snapshot's state."""
    record = cls.__new__(cls)
    record._restore(state)
    return record
