"""SB3's `actions`, `rewards`, `dones` and `timeouts`, over a bank.

SB3's types take 20 bytes a transition where the bank takes 3, so each wide array is made only when a program
first asks for it. From then on it holds the data: it can be written to, and samples are read from it.
"""

from functools import partial
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank.bank.owners.rows import Rows
from replaybank.bank.writing.target import Steps
from replaybank.buffers.observations import Sb3Observations
from replaybank.sampling import n_step
from replaybank.sampling.chain import DONE, TERMINATED, TRUNCATED
from replaybank.schema import lenient, values
from replaybank.storage.columns import Column
from replaybank.storage.interrupts import run_to_completion

_FLOAT = np.dtype(np.float32)
_NAMES = "dones", "timeouts"


def _ends(dones: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
    return (timeouts != 0) * np.uint8(TRUNCATED) | ((dones != 0) & (timeouts == 0)) * np.uint8(TERMINATED)


def _ends_at(columns: list[Column], slots: slice | np.ndarray) -> np.ndarray:
    return _ends(*(column.array[slots] for column in columns))


def _ends_suffice(dones: np.ndarray, timeouts: np.ndarray) -> bool:
    return bool((((dones == 1) & (timeouts == 1)) | (((dones == 0) | (dones == 1)) & (timeouts == 0))).all())


def _actions(size: int, shape: tuple[int, ...], dtype: np.dtype, value: Any, lead: tuple[int, ...]) -> Any:
    return lenient.column("action", value, (*lead, size), dtype).reshape(lead + shape)


class Sb3Arrays:
    def __init__(self, rows: Rows, stored: Sb3Observations, action_dim: int, action_dtype: np.dtype) -> None:
        self._rows = rows
        self._stored = stored
        self._action_dim = action_dim
        self._n_envs = n_envs = rows.schema.n_envs
        self.action_dtype = action_dtype
        self.wide: list[Column] = []  # `dones` and `timeouts`, once they exist
        if rows.count and not rows.actions.fits(action_dtype):  # A program gave it an array of another type.
            self.action_dtype = rows.actions.kept
        self.no_ends = np.zeros(n_envs, np.uint8)
        self.no_timeouts = [False] * n_envs
        self.none_done = bytes(n_envs)
        self._make_form()

    def _make_form(self) -> None:
        """`check` takes the arrays of `obs` and `next_obs`, then the reward, the action and `done`."""
        shape = self._rows.actions.shape
        actions = partial(_actions, self._action_dim, shape, self.action_dtype)
        others = [
            _core.Form(_FLOAT, (), [], [], True, partial(lenient.column, "reward", dtype=_FLOAT)),
            _core.Form(self.action_dtype, shape, [], [], True, actions),
            _core.Form(np.dtype(bool), (), [], [], False, partial(lenient.column, "done", dtype=_FLOAT)),
        ]
        sides = self._stored.forms("obs") + self._stored.forms("next_obs")
        self.check = _core.StepForm(len(sides) // 2, sides + others).check
        self._check_others = _core.StepForm(0, others).check

    def _widen_ends(self) -> list[Column]:
        rows = self._rows
        with rows.lock:
            if not self.wide:
                columns = [
                    Column(rows.schema.capacity, (), _FLOAT, is_whole=True, packings=0) for _ in _NAMES
                ]
                for column, flag in zip(columns, (DONE, TRUNCATED), strict=True):
                    column.array[: rows.count] = rows.has_flag(flag)[: rows.count]
                run_to_completion(self._use_wide, columns)
            return self.wide

    def _use_wide(self, columns: list[Column]) -> None:
        self._rows.keep_ends_in(columns, partial(_ends_at, columns))
        self.wide = columns

    def _column(self, name: str) -> Column:
        if name in _NAMES:
            return self._widen_ends()[_NAMES.index(name)]
        column: Column = getattr(self._rows, name)
        with self._rows.lock:
            column.as_array(self.action_dtype if name == "actions" else _FLOAT, self._rows.count)
        return column

    def get(self, name: str) -> np.ndarray:
        column = self._column(name)
        column.is_lent = True
        rows = self._rows.schema.capacity // self._n_envs
        return column.array.reshape(rows, self._n_envs, *[self._action_dim] * (name == "actions"))

    def set(self, name: str, value: Any) -> None:
        """Take over another array of the same shape."""
        array = values.numeric(name, value)
        if array.shape != (shape := self.get(name).shape):
            raise ValueError(f"{name} must keep the shape {shape}, and cannot take one of {array.shape}.")
        array = np.require(array, None if name == "actions" else _FLOAT, ["C", "A", "W"])
        column = self._column(name)
        with self._rows.lock:
            column.hold(array.reshape(column.array.shape))
            if name == "actions":
                self.action_dtype = array.dtype
                self._make_form()

    @property
    def plain_bytes(self) -> int:
        row = self._action_dim * self.action_dtype.itemsize + 3 * _FLOAT.itemsize
        return self._rows.schema.capacity * row

    def ends(self, done: np.ndarray, timeouts: Any) -> np.ndarray:
        """The episode flags of new steps. If SB3's say more than those can, they stay arrays from now on."""
        done = done.astype(_FLOAT)
        timeouts = np.array(timeouts)
        if not _ends_suffice(done, timeouts):
            self._widen_ends()
        self._rows.read_ends(newest_only=True)
        return _ends(done, timeouts)

    def steps(self, sides: list[Any], action: Any, reward: Any, done: Any, timeouts: np.ndarray) -> Steps:
        """Many steps, each array with one axis for them all and their environments."""
        _, (reward, action, done), _ = self._check_others([reward, action, done], timeouts.shape)
        envs = np.arange(len(timeouts)) % self._n_envs
        return Steps(envs, sides, (reward, action, done, timeouts), self.ends(done, timeouts))

    def select(
        self, numbers: np.ndarray, n_steps: int, follow: n_step.Follower
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """`Rows.select`, as the `wide` arrays have it. Hold the lock."""
        dones, timeouts = (column.array for column in self.wide)
        limits = n_step.limits_at_flags(dones, timeouts, numbers, n_steps, self._n_envs)
        places, arrays = self._rows.select(numbers, n_steps, follow, limits, self.action_dtype)
        last = np.where((numbers < 0) | (n_steps == 1), numbers, places[:, 1] >> 1) % len(dones)
        arrays[1][:, 0] = dones[last] * (1 - timeouts[last])
        return places, arrays

    def state(self) -> _saved.State:
        self._rows.read_ends()
        return {name: x.array[: self._rows.count] for name, x in zip(_NAMES, self.wide, strict=False)}

    def restore(self, state: _saved.State) -> None:
        """Take the saved `dones` and `timeouts`, if they say more than the episode flags."""
        if _NAMES[0] in state:
            written = min(self._rows.count, self._rows.schema.capacity)
            saved = [_saved.field(state, name, np.ndarray).ravel() for name in _NAMES]
            is_valid = all(each.dtype == _FLOAT and len(each) == written for each in saved)
            _saved.expect(is_valid, "its flags are not valid")
            if not _ends_suffice(*saved):
                for column, array in zip(self._widen_ends(), saved, strict=True):
                    column.array[:written] = array
