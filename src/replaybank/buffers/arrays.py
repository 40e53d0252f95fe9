"""SB3's `actions`, `rewards`, `dones` and `timeouts`, over a ring.

SB3's types take 20 bytes a transition where the ring takes 3, so each wide array is made only when a program
first asks for it. From then on it holds the data: it can be written to, and samples are read from it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank import _saved
from replaybank.bank.express import REFUSED
from replaybank.bank.intake import Rows
from replaybank.bank.ring import Ring
from replaybank.buffers import checks
from replaybank.buffers.rows import gap_marks, shared_places
from replaybank.buffers.usual_batch import UsualBatches
from replaybank.sampling import windows
from replaybank.sampling.chain import DONE, TRUNCATED, sb3_marks
from replaybank.schema import values
from replaybank.storage.columns import Column

_FLOAT = np.dtype(np.float32)
FLAGS = "dones", "timeouts"


def _marks_suffice(dones: np.ndarray, timeouts: np.ndarray) -> bool:
    return bool((((dones == 1) & (timeouts == 1)) | (((dones == 0) | (dones == 1)) & (timeouts == 0))).all())


class Sb3Arrays:
    def __init__(self, ring: Ring, action_dim: int, action_dtype: np.dtype) -> None:
        self._ring, self._n_envs = ring, ring.schema.n_envs
        self._rewards, self._actions = ring.columns
        self._flags = ring.boundaries.flags  # `dones` and `timeouts`, once they exist
        self._shape = ring.schema.capacity // self._n_envs, self._n_envs
        self._action_shape, self._action_dtype = (self._n_envs, action_dim), action_dtype
        kept = self._actions.array.dtype
        if not ring.count and kept.itemsize > action_dtype.itemsize:  # SB3 rounds float64 actions to float32
            self._actions.keep_as(action_dtype, 0)
        elif not np.can_cast(kept, action_dtype):
            self._action_dtype = kept
        is_narrow = kept.kind in "iu" and kept != action_dtype
        self._room = (int(np.iinfo(kept).min), int(np.iinfo(kept).max)) if is_narrow else None
        row = (self._n_envs,)
        # The shapes and dtypes of the action, reward and done that SB3 passes, which need no conversion.
        self._usual = row + self._actions.shape, self._action_dtype, row, _FLOAT, row, np.dtype(bool)
        self._no_flags, self.no_timeouts = np.zeros(self._n_envs, np.uint8), [False] * self._n_envs
        self._none_done = bytes(self._n_envs)
        self._batches: UsualBatches | None = None

    def _widen_actions(self) -> None:
        with self._ring.lock:
            self._actions.keep_as(self._action_dtype, self._ring.count)
            self._room = None

    def _make_flags(self) -> list[Column]:
        ring = self._ring
        with ring.lock:
            if not self._flags:
                flags = [Column(ring.schema.capacity, (), _FLOAT) for _ in FLAGS]
                for column, bits in zip(flags, (DONE, TRUNCATED), strict=True):
                    column.array[: ring.count] = ring.boundaries.marks[: ring.count] & bits != 0
                ring.columns[2:] = self._flags[:] = flags
            return self._flags

    def _column(self, name: str) -> Column:
        if name == "actions":
            self._widen_actions()
            return self._actions
        if name == "rewards":
            with self._ring.lock:
                self._rewards.keep_as(_FLOAT, self._ring.count)
            return self._rewards
        return self._make_flags()[FLAGS.index(name)]

    def get(self, name: str) -> np.ndarray:
        column = self._column(name)
        column.is_lent = True
        return column.array.reshape(self._shape + self._action_shape[1:] * (name == "actions"))

    def set(self, name: str, value: Any) -> None:
        """Take over another array of the same shape."""
        array, column, shape = values.numeric(name, value), self._column(name), self.get(name).shape
        if array.shape != shape:
            raise ValueError(f"{name} must keep the shape {shape}, and cannot take one of {array.shape}.")
        array = np.require(array, None if name == "actions" else _FLOAT, ["C", "A", "W"])
        column.array = array.reshape(column.array.shape)
        if name == "actions":
            self._action_dtype = array.dtype
            self._usual = self._usual[0], array.dtype, *self._usual[2:]

    @property
    def gaps(self) -> np.ndarray:
        self.sync()
        marks = self._ring.boundaries.marks
        return ((marks & gap_marks(self._ring) != 0) & (marks & DONE == 0)).reshape(self._shape)

    @property
    def plain_bytes(self) -> int:
        row = self._action_shape[1] * self._action_dtype.itemsize + 3 * _FLOAT.itemsize
        return self._ring.schema.capacity * row

    def sync(self, newest_only: bool = False) -> None:
        """Tell the ring of whatever a program has written to `dones` and `timeouts`."""
        if self._flags:
            with self._ring.lock:
                self._ring.boundaries.read_flags(self._ring.count, newest_only)

    def add_usual(self, obs: np.ndarray, next_obs: np.ndarray, action: Any, reward: Any, done: Any) -> bool:
        """Whether `Ring.add_usual` has stored this step, whose observations are checked and contiguous."""
        return (
            type(action) is type(reward) is type(done) is np.ndarray
            and (action.shape, action.dtype, reward.shape, reward.dtype, done.shape, done.dtype)
            == self._usual
            and done.tobytes() == self._none_done
            and action.flags.carray
            and reward.flags.carray
            and not self._flags
            and (self._room is not None or self._actions.array.dtype == action.dtype != np.float16)
            and self._ring.add_usual(obs, next_obs, action, reward, self._room) != REFUSED
        )

    def step(self, sides: list[Any], action: Any, reward: Any, done: Any, timeouts: list[bool]) -> Rows:
        """Check the rest of a step, and make room for its values. What is stored stays as it is."""
        if not (
            type(action) is type(reward) is type(done) is np.ndarray
            and (action.shape, action.dtype, reward.shape, reward.dtype, done.shape, done.dtype)
            == self._usual
        ):
            row = (self._n_envs,)
            action = checks.column("action", action, self._action_shape, self._action_dtype)
            action = action.reshape(row + self._actions.shape)
            reward = checks.column("reward", reward, row, _FLOAT)
            done = checks.column("done", done, row, _FLOAT)
        return self._rows(self._ring.boundaries.everyone, sides, action, reward, done, timeouts)

    def steps(self, sides: list[Any], action: Any, reward: Any, done: Any, timeouts: np.ndarray) -> Rows:
        """The same for many steps, each array with one axis for them all and their environments."""
        row = timeouts.shape
        action = checks.column("action", action, row + self._action_shape[1:], self._action_dtype)
        reward, done = checks.column("reward", reward, row, _FLOAT), checks.column("done", done, row, _FLOAT)
        envs = np.arange(len(timeouts)) % self._n_envs
        return self._rows(
            envs, sides, action.reshape(row + self._actions.shape), reward, done, timeouts.tolist()
        )

    def _rows(
        self, envs: np.ndarray, sides: list[Any], action: Any, reward: Any, done: Any, timeouts: list[bool]
    ) -> Rows:
        if self._room is not None:
            least, greatest = values.extremes(action)
            if least < self._room[0] or greatest > self._room[1]:
                self._widen_actions()
        flags = self._no_flags if len(envs) == self._n_envs else np.zeros(len(envs), np.uint8)
        if any(done.tolist()) or any(timeouts):
            done, timed_out = done.astype(_FLOAT), np.array(timeouts)
            flags = sb3_marks(done, timed_out)
            if not _marks_suffice(done, timed_out):
                self._make_flags()
        if self._flags:
            self.sync(newest_only=True)
        return Rows(envs, sides, (reward, action, done, timeouts), flags)

    def usual_batches(self) -> UsualBatches | None:
        """None if the ring's own arrays do not give SB3's. Hold the ring's lock."""
        batches = self._batches
        if batches is None or not batches.is_current():
            batches = self._batches = UsualBatches(self._ring, self._action_shape[1], self._action_dtype)
        return batches if batches.is_usable and not self._flags else None

    def outcomes(
        self, numbers: np.ndarray, n_steps: int, gamma: float, normalize: Callable[..., np.ndarray] | None
    ) -> tuple[windows.Windows, np.ndarray]:
        """The windows that begin at these transitions, and their actions. Hold the ring's lock."""
        ring, rewards, gaps = self._ring, self._rewards.array, gap_marks(self._ring)
        if not self._flags:
            found = windows.follow(
                numbers, ring.chain, DONE | gaps, rewards, n_steps, gamma, normalize=normalize
            )
        else:
            (dones, timeouts), capacity = (column.array for column in self._flags), ring.schema.capacity
            limits = np.ones(len(numbers), np.int64)
            for part in windows.parts(len(numbers), n_steps):
                slots = (numbers[part, None] + self._n_envs * np.arange(n_steps)) % capacity
                stops = (dones[slots] != 0) | (timeouts[slots] != 0)
                stops[:, -1] = True
                limits[part] += stops.argmax(1)
            found = windows.follow(numbers, ring.chain, gaps, rewards, n_steps, gamma, limits, normalize)
            last = np.where(numbers < 0, numbers, found.places[:, 1] >> 1) % capacity
            found.terminal[:, 0] = dones[last] * (1 - timeouts[last])
        if ring.schema.one_array:
            found.places[...] = shared_places(ring, numbers)
        actions = self._actions.array.take(found.slots, 0).astype(self._action_dtype, copy=False)
        return found, actions.reshape(len(numbers), self._action_shape[1])

    def state(self) -> _saved.State:
        self.sync()
        return {
            name: column.array[: self._ring.count] for name, column in zip(FLAGS, self._flags, strict=False)
        }

    def restore(self, state: _saved.State) -> None:
        """Take the saved `dones` and `timeouts`, if they say more than the ring's marks."""
        if FLAGS[0] in state:
            written = min(self._ring.count, self._ring.schema.capacity)
            saved = [_saved.field(state, name, np.ndarray).ravel() for name in FLAGS]
            _saved.expect(
                all(x.dtype == _FLOAT and len(x) == written for x in saved), "its flags are not valid"
            )
            if not _marks_suffice(*saved):
                for column, array in zip(self._make_flags(), saved, strict=True):
                    column.array[:written] = array + np.float32(0)  # version 2 marked a gap with -0.0
