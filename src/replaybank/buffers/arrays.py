"""SB3's `actions`, `rewards`, `dones` and `timeouts`, over a ring.

SB3's types take 20 bytes a transition where the ring takes 3, so each wide array is made only when a program
first asks for it. From then on it holds the data: it can be written to, and samples are read from it.
"""

from functools import partial
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank.bank.ring import Ring
from replaybank.bank.writing.intake import Steps
from replaybank.buffers import checks
from replaybank.buffers.observations import Observations
from replaybank.buffers.rows import gap_marks, shared_places
from replaybank.sampling import n_step
from replaybank.sampling.chain import DONE, TRUNCATED, sb3_marks
from replaybank.schema import values
from replaybank.storage.columns import Column

_FLOAT = np.dtype(np.float32)
FLAGS = "dones", "timeouts"


def _marks_suffice(dones: np.ndarray, timeouts: np.ndarray) -> bool:
    return bool((((dones == 1) & (timeouts == 1)) | (((dones == 0) | (dones == 1)) & (timeouts == 0))).all())


def _floats(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    return checks.column(name, value, lead, _FLOAT)


def _actions(
    size: int, shape: tuple[int, ...], dtype: np.dtype, value: Any, lead: tuple[int, ...]
) -> np.ndarray:
    return checks.column("action", value, (*lead, size), dtype).reshape(lead + shape)


class Sb3Arrays:
    def __init__(self, ring: Ring, stored: Observations, action_dim: int, action_dtype: np.dtype) -> None:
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
        self._stored = stored
        self.no_marks = np.zeros(self._n_envs, np.uint8)
        self.no_timeouts = [False] * self._n_envs
        self.none_done = bytes(self._n_envs)
        self._make_form()

    def _make_form(self) -> None:
        """`check` takes the arrays of `obs` and `next_obs`, then the reward, the action and `done`."""
        shape = self._actions.shape
        actions = partial(_actions, self._action_shape[1], shape, self._action_dtype)
        others = [
            _core.Form(_FLOAT, (), [], [], True, partial(_floats, "reward")),
            _core.Form(self._action_dtype, shape, [], [], True, actions),
            _core.Form(np.dtype(bool), (), [], [], False, partial(_floats, "done")),
        ]
        sides = self._stored.forms("obs") + self._stored.forms("next_obs")
        self.check = _core.StepForm(len(sides) // 2, sides + others).check
        self._check_others = _core.StepForm(0, others).check

    def _widen_actions(self) -> None:
        with self._ring.lock:
            self._actions.keep_as(self._action_dtype, self._ring.count)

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
        with self._ring.lock:
            column.array = array.reshape(column.array.shape)
            if name == "actions":
                self._action_dtype = array.dtype
                self._make_form()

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

    def marks(self, done: np.ndarray, timeouts: Any) -> np.ndarray:
        """The marks for some new flags. If those say more than marks can, they stay arrays from now on."""
        done = done.astype(_FLOAT)
        timeouts = np.array(timeouts)
        if not _marks_suffice(done, timeouts):
            self._make_flags()
        self.sync(newest_only=True)
        return sb3_marks(done, timeouts)

    def steps(self, sides: list[Any], action: Any, reward: Any, done: Any, timeouts: np.ndarray) -> Steps:
        """Many steps, each array with one axis for them all and their environments."""
        _, (reward, action, done), _ = self._check_others([reward, action, done], timeouts.shape)
        envs = np.arange(len(timeouts)) % self._n_envs
        return Steps(envs, sides, (reward, action, done, timeouts), self.marks(done, timeouts))

    def _limits(self, numbers: np.ndarray, n_steps: int) -> np.ndarray:
        """The steps from each transition to the first flag that is set."""
        dones, timeouts = (column.array for column in self._flags)
        limits = np.ones(len(numbers), np.int64)
        for part in n_step.parts(len(numbers), n_steps):
            slots = (numbers[part, None] + self._n_envs * np.arange(n_steps)) % len(dones)
            stops = (dones[slots] != 0) | (timeouts[slots] != 0)
            stops[:, -1] = True
            limits[part] += stops.argmax(1)
        return limits

    def select(
        self, numbers: np.ndarray, n_steps: int, follow: n_step.Follower
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The places of these transitions' observations; and their actions, dones, rewards and any discounts.

        Hold the ring's lock.
        """
        ring = self._ring
        stops = gap_marks(ring) if n_steps > 1 else 0
        if self._flags:
            found = follow(ring, numbers, stops, self._limits(numbers, n_steps))
        else:
            found = follow(ring, numbers, stops | DONE, n_step.NO_LIMITS)
        places, slots, rewards, terminal, discounts, _ = found
        if self._flags:
            dones, timeouts = (column.array for column in self._flags)
            last = np.where(numbers < 0, numbers, places[:, 1] >> 1) % len(dones)
            terminal[:, 0] = dones[last] * (1 - timeouts[last])
        if ring.schema.one_array:
            places = shared_places(ring, numbers)
        actions = _core.take_rows(self._actions.array, slots, self._action_dtype)
        arrays = [actions.reshape(len(numbers), self._action_shape[1]), terminal, rewards]
        return places, [*arrays, discounts] if n_steps > 1 else arrays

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
