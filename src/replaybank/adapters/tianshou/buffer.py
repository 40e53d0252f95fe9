"""Our store behind Tianshou's `VectorReplayBuffer`. Tianshou's own code keeps all but the observations."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from tianshou.data import Batch, ReplayBuffer, VectorReplayBuffer
from tianshou.highlevel.params.collector import CollectorFactoryDefault

from replaybank import _arguments
from replaybank._arguments import whole_number
from replaybank.adapters.tianshou.lanes import Lanes, Ring
from replaybank.bank.schema import MAX_ENVS, MAX_TRANSITIONS
from replaybank.bank.values import numeric
from replaybank.buffers import checks

_SIDES = ("obs", "obs_next")
Path = tuple[str, ...]  # the keys that lead to an array in a nested Batch


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Batch):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


class _Parts(UserDict[Path, Lanes]):
    """Not a plain dict, so that Tianshou's `save_hdf5` pickles it and makes no names of its keys."""


class _Column:
    """Stands in for one of Tianshou's observation arrays, and decodes only the transitions asked for."""

    def __init__(self, lanes: Lanes, side: int, indices: np.ndarray) -> None:
        self._lanes, self._side, self._indices = lanes, side, indices
        self.shape, self.dtype = (len(indices), *lanes.ring.shape), lanes.ring.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = np.index_exp[key]
        indices = np.asarray(self._indices[first])
        [observations] = self._lanes.read(indices, self._side)
        if not rest:
            return observations
        if first is Ellipsis or not all(isinstance(each, int | slice) for each in rest):
            return self[:][key]  # NumPy mixes such indices with the first
        return observations[(slice(None),) * indices.ndim + tuple(rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class CompressedVectorReplayBuffer(VectorReplayBuffer):
    """Tianshou's `VectorReplayBuffer`, with its arguments, batch for batch, in a fraction of the memory.

    `stack_num`, `ignore_obs_next` and `save_only_last_obs` work as they do there, but are not needed to save
    memory: each frame is stored once as it is.
    """

    def __init__(self, total_size: int, buffer_num: int, **kwargs: Any) -> None:
        total_size = _arguments.size("total_size", total_size, 1, MAX_TRANSITIONS)
        super().__init__(total_size, whole_number("buffer_num", buffer_num, 1, MAX_ENVS), **kwargs)
        self._sides: list[str] = []  # these two are settled by the first `add`
        self._lanes = _Parts()

    def _checked(self, batch: Any, count: int) -> tuple[list[str], dict[Path, list[np.ndarray]]]:
        """The sides that are to be stored, and their arrays for each part of the observation."""
        sides = ["obs", "obs_next"] if self._save_obs_next and "obs_next" in batch else ["obs"]
        given = [dict(_leaves(batch[side])) for side in sides]
        paths = (self._lanes or given[0]).keys()
        if sides != (self._sides or sides) or any(leaves.keys() != paths for leaves in given):
            raise ValueError("obs and obs_next must have the same parts in every batch that is added.")
        parts = {}
        for path in paths:
            names = [".".join((side, *path)) for side in sides]
            arrays = [numeric(name, leaves[path]) for name, leaves in zip(names, given, strict=True)]
            if self._save_only_last_obs:
                arrays = [array[:, -1] for array in arrays]
            like = self._lanes[path].ring if self._lanes else arrays[0][0]
            shape, dtype = (count, *like.shape), like.dtype
            parts[path] = [
                checks.observation(*named, shape, dtype) for named in zip(names, arrays, strict=True)
            ]
        return sides, parts

    def add(self, batch: Any, buffer_ids: np.ndarray | list[int] | None = None) -> Any:
        """As in Tianshou. Observations that are refused change nothing."""
        ids = range(self.buffer_num) if buffer_ids is None else buffer_ids
        if not 0 < len(set(ids)) == len(ids) or min(ids) < 0 or max(ids) >= self.buffer_num:
            raise ValueError(
                f"buffer_ids must be different numbers below {self.buffer_num}, not {buffer_ids}."
            )
        sides, parts = self._checked(batch, len(ids))
        # In an observation's place Tianshou keeps one number, which is NaN if the observation holds a NaN.
        marks = np.zeros((len(sides), len(ids), 1), np.float16)
        for arrays in parts.values():
            for mark, array in zip(marks, arrays, strict=True):
                if array.dtype.kind == "f":
                    mark[np.isnan(array).reshape(len(ids), -1).any(axis=1)] = np.nan
        stand_in: Any = Batch()
        vars(stand_in).update(vars(batch), **dict(zip(sides, marks, strict=True)))
        result = super().add(stand_in, buffer_ids)

        self._sides = sides
        for path, arrays in parts.items():
            if path not in self._lanes:
                rows, first = self.buffers[0].maxsize, arrays[0]
                self._lanes[path] = Lanes(
                    Ring(rows, self.buffer_num, first.shape[1:], first.dtype, len(sides))
                )
            self._lanes[path].add(result[0], arrays)
        return result

    def get(self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None) -> Any:
        if key not in self._sides:
            return super().get(index, key, default_value, stack_num)
        stack = [self._indices[index]]
        while len(stack) < (self.stack_num if stack_num is None else stack_num):
            stack.insert(0, self.prev(stack[0]))
        indices = np.stack(stack, axis=-1) if len(stack) > 1 else np.asarray(stack[0])
        return self._arranged(
            {p: lanes.read(indices, _SIDES.index(key))[0] for p, lanes in self._lanes.items()}
        )

    def __getitem__(self, index: Any) -> Any:
        if not (
            isinstance(index, np.ndarray) and index.ndim and self.stack_num == 1 and len(self._sides) == 2
        ):
            return super().__getitem__(index)
        # An observation and the next share most of their frames, so it pays to decode them together.
        pairs = {path: lanes.read(self._indices[index]) for path, lanes in self._lanes.items()}
        batch: Any = self._meta[index]
        for side, key in enumerate(_SIDES):
            vars(batch)[key] = self._arranged({path: pair[side] for path, pair in pairs.items()})
        for key in ("info", "policy"):
            vars(batch).setdefault(key, Batch())
        return batch

    @staticmethod
    def _arranged(parts: dict[Path, Any]) -> Any:
        if () in parts:
            return parts[()]
        whole: Any = Batch()
        for (*branches, leaf), value in parts.items():
            branch = whole
            for key in branches:
                branch = vars(branch).setdefault(key, Batch())
            vars(branch)[leaf] = value
        return whole

    def __getattr__(self, key: str) -> Any:
        if key not in _SIDES or key not in self._sides:
            return super().__getattr__(key)
        side = _SIDES.index(key)
        return self._arranged(
            {path: _Column(lanes, side, self._indices) for path, lanes in self._lanes.items()}
        )

    def hasnull(self) -> bool:
        """As in Tianshou, whose trainer asks after every collection, but without decoding anything."""
        spans = [
            slice(first, first + length) for first, length in zip(self._offset, self._lengths, strict=True)
        ]
        for _, values in _leaves(self._meta):
            if isinstance(values, np.ndarray) and values.dtype.kind in "biu":
                continue
            if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not np.isnan(values).any():
                continue
            if any(Batch(written=values[span]).hasnull() for span in spans):
                return True
        return False

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        for lanes in self._lanes.values():
            lanes.clear()

    @property
    def nbytes(self) -> int:
        """All the memory that the buffer holds. Python objects in `info` count as one pointer each."""
        theirs = [values for _, values in _leaves(self._meta)] + [
            each._indices for each in (self, *self.buffers)
        ]
        return sum(part.nbytes for part in (*self._lanes.values(), *theirs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._sides:  # pickling turned the sub-buffers' views into copies, which `add` would not reach
            self._set_batch_for_children()

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"{what} would change compressed observations in place. Add the transitions to a new buffer."
        )

    def set_array_at_key(self, seq: np.ndarray, key: str, *args: Any, **kwargs: Any) -> None:
        if key in _SIDES:
            self._refuse(f"Setting {key}")
        super().set_array_at_key(seq, key, *args, **kwargs)

    def set_batch(self, batch: Any) -> None:
        self._refuse("set_batch")

    def dropnull(self) -> None:
        self._refuse("dropnull")


class CompressedCollectorFactory(CollectorFactoryDefault):
    """For the high-level API's `with_collector_factory`: training collects into our buffer."""

    def create_collector(
        self,
        algorithm: Any,
        vector_env: Any,
        buffer: ReplayBuffer | None = None,
        exploration_noise: bool = False,
    ) -> Any:
        if buffer is not None:  # Tianshou's own, which is still empty and has allocated no observations
            buffer = CompressedVectorReplayBuffer(buffer.maxsize, len(vector_env), **buffer.options)
        return super().create_collector(algorithm, vector_env, buffer, exploration_noise)
