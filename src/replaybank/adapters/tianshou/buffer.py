"""Compressed observations behind Tianshou's `VectorReplayBuffer`. Tianshou's own code keeps all the rest."""

from collections import UserDict
from copy import copy
from typing import Any, NoReturn

import numpy as np
from tianshou.data import Batch, ReplayBuffer, VectorReplayBuffer
from tianshou.highlevel.params.collector import CollectorFactoryDefault

from replaybank import _arguments
from replaybank._class_only import class_only
from replaybank.adapters.tianshou import saving
from replaybank.adapters.tianshou.observations import (
    SIDES,
    Column,
    Part,
    Path,
    arranged,
    exactly,
    leaves,
    without_observations,
)
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS
from replaybank.schema.values import numeric


class _Parts(UserDict[Path, Any]):
    """Not a plain dict, so that `to_hdf5` pickles it and does not turn its keys into names."""


class _Sink:
    """Takes the place of an observation array while Tianshou's `add` runs."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


class CompressedVectorReplayBuffer(VectorReplayBuffer):
    """Tianshou's `VectorReplayBuffer`, with the same arguments and batches, in a fraction of the memory.

    >>> buffer = CompressedVectorReplayBuffer(1_000_000, buffer_num=8)

    :param total_size: the most transitions to hold, over all environments
    :param buffer_num: the number of environments
    :param kwargs: Tianshou's options. `stack_num`, `ignore_obs_next` and `save_only_last_obs` work as they do
        there, but are not needed to save memory: each frame is stored once without them.
    :raises ValueError: if `total_size` or `buffer_num` is not a positive whole number
    """

    def __init__(self, total_size: int, buffer_num: int, **kwargs: Any) -> None:
        total_size = _arguments.size("total_size", total_size, 1, MAX_TRANSITIONS)
        super().__init__(total_size, _arguments.whole_number("buffer_num", buffer_num, 1, MAX_ENVS), **kwargs)
        self._sides: list[str] = []  # these two are settled by the first `add`
        self._parts = _Parts()

    def _checked(self, batch: Any, count: int) -> tuple[list[str], dict[Path, list[np.ndarray]]]:
        """The sides that are to be stored, and their arrays for each part of the observation."""
        sides = list(SIDES) if self._save_obs_next and "obs_next" in batch else ["obs"]
        given = [dict(leaves(batch[side])) for side in sides]
        paths = (self._parts or given[0]).keys()
        if sides != (self._sides or sides) or any(each.keys() != paths for each in given):
            raise ValueError("obs and obs_next must have the same parts in every batch that is added.")
        parts: dict[Path, list[np.ndarray]] = {path: [] for path in paths}
        for side, arrays in zip(sides, given, strict=True):
            for path, checked in parts.items():
                name = ".".join((side, *path))
                array = numeric(name, arrays[path])
                array = array[:, -1] if self._save_only_last_obs else array
                like = self._parts[path].stored if self._parts else (checked or [array])[0][0]
                shape = (count, *like.shape)
                if shape not in (array.shape, (1, *array.shape), (*array.shape[:2], 1)[: 2 * array.ndim]):
                    raise ValueError(
                        f"{name} has shape {array.shape}, but needs {shape}: one observation for each of "
                        "buffer_ids, in the shape of the first that was added."
                    )
                checked.append(exactly(name, array.reshape(shape), like.dtype))
        return sides, parts

    def _new_part(self, shape: tuple[int, ...], dtype: np.dtype, sides: int) -> Part:
        return Part(self.buffers[0].maxsize, len(self.buffers), shape, dtype, sides)

    def _columns(self, indices: np.ndarray) -> dict[str, Any]:
        return {
            key: arranged({path: Column(part, side, indices) for path, part in self._parts.items()})
            for side, key in enumerate(self._sides)
        }

    def _set_batch_for_children(self) -> None:
        rest = without_observations(self._meta)
        for offset, child in zip(self._offset, self.buffers, strict=True):
            span = slice(offset, offset + child.maxsize)
            child._meta = rest[span]
            vars(child._meta).update(self._columns(self._indices[span]))

    def _attach(self) -> None:
        """Put the observations where Tianshou's code looks for them."""
        vars(self._meta).update(self._columns(self._indices))
        self._set_batch_for_children()

    def add(self, batch: Any, buffer_ids: np.ndarray | list[int] | None = None) -> Any:
        """As in Tianshou.

        :raises ValueError: if the observations do not fit those added before. The buffer is left as it was.
        """
        ids = range(self.buffer_num) if buffer_ids is None else buffer_ids
        if not 0 < len(set(ids)) == len(ids) or min(ids) < 0 or max(ids) >= self.buffer_num:
            raise ValueError(
                f"buffer_ids must be different numbers below {self.buffer_num}, not {buffer_ids}."
            )
        sides, parts = self._checked(batch, len(ids))
        # Tianshou would write the two sides one after the other, and they compress only together.
        blank: Any = Batch()
        vars(blank).update(vars(batch), **dict.fromkeys(sides, np.zeros((len(ids), 1), bool)))
        meta = vars(self._meta)
        columns = {key: meta[key] for key in self._sides}
        try:
            meta.update(dict.fromkeys(columns, _Sink()))
            result = super().add(blank, buffer_ids)
        finally:
            meta.update(columns)
        if not self._sides:
            new = {path: self._new_part(x[0].shape[1:], x[0].dtype, len(x)) for path, x in parts.items()}
            self._sides, self._parts = sides, _Parts(new)
            self._attach()
        for path, arrays in parts.items():
            self._parts[path].write(result[0], arrays)
        return result

    def get(self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None) -> Any:
        if key not in self._sides:
            return super().get(index, key, default_value, stack_num)
        stack = [self._indices[index]]
        while len(stack) < (self.stack_num if stack_num is None else stack_num):
            stack.insert(0, self.prev(stack[0]))
        indices = np.stack(stack, axis=-1) if len(stack) > 1 else np.asarray(stack[0])
        return arranged(
            {p: part.stored.read(indices, SIDES.index(key))[0] for p, part in self._parts.items()}
        )

    def __getitem__(self, index: Any) -> Any:
        if not (
            isinstance(index, np.ndarray) and index.ndim and self.stack_num == 1 and len(self._sides) == 2
        ):
            return super().__getitem__(index)
        # An observation and the next share most of their frames, so it pays to decode them together.
        pairs = {path: part.stored.read(self._indices[index]) for path, part in self._parts.items()}
        batch: Any = Batch()
        vars(batch).update(vars(self._meta), obs=None, obs_next=None)
        batch = batch[index]
        for side, key in enumerate(SIDES):
            vars(batch)[key] = arranged({path: pair[side] for path, pair in pairs.items()})
        for key in ("info", "policy"):
            vars(batch).setdefault(key, Batch())
        return batch

    def hasnull(self) -> bool:
        """As in Tianshou, whose trainer asks after every collection, but without decoding anything."""
        spans = [
            slice(first, first + length) for first, length in zip(self._offset, self._lengths, strict=True)
        ]
        for _, values in leaves(without_observations(self._meta)):
            if isinstance(values, np.ndarray) and values.dtype.kind in "biu":
                continue
            if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not np.isnan(values).any():
                continue
            if any(Batch(written=values[span]).hasnull() for span in spans):
                return True
        return any(part.has_nan[span].any() for part in self._parts.values() for span in spans)

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        for part in self._parts.values():
            part.clear()

    @property
    def nbytes(self) -> int:
        """All the memory that the buffer holds. Python objects in `info` count as one pointer each."""
        theirs = [values for _, values in leaves(without_observations(self._meta))]
        theirs += [each._indices for each in (self, *self.buffers)]
        return sum(part.nbytes for part in (*self._parts.values(), *theirs))

    def set_array_at_key(
        self, seq: np.ndarray, key: str, index: Any = None, default_value: float | None = None
    ) -> None:
        if key in self._sides and index is None:  # Tianshou would put the plain array in the column's place
            if len(seq) != self.maxsize:
                raise ValueError(
                    f"{key} needs {self.maxsize} observations, not {len(seq)}. Or give an index."
                )
            self._meta[key][:] = seq
        else:
            super().set_array_at_key(seq, key, index, default_value)

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"{what} would change compressed observations in place. Add the transitions to a new buffer."
        )

    def set_batch(self, batch: Any) -> None:
        self._refuse("set_batch")

    def dropnull(self) -> None:
        self._refuse("dropnull")

    def update(self, buffer: ReplayBuffer) -> NoReturn:
        raise NotImplementedError(
            "As with Tianshou's VectorReplayBuffer, update cannot tell which environment a transition "
            "belongs to. Call add with buffer_ids."
        )

    @classmethod
    def from_data(cls, *data: Any, **named_data: Any) -> NoReturn:
        raise NotImplementedError(
            "As with Tianshou's VectorReplayBuffer, from_data cannot build a buffer for several "
            "environments. Build an empty one, and add the transitions."
        )

    def __getstate__(self) -> dict[str, Any]:
        """Everything once: `_attach` rebuilds the columns, and the sub-buffers' views of the arrays."""
        children = np.empty(self.buffer_num, object)
        for number, child in enumerate(self.buffers):
            children[number] = copy(child)
            children[number]._meta = Batch()
        return vars(self) | {"_meta": without_observations(self._meta), "buffers": children}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_parts" not in state:  # saved by Tianshou's own buffer, or in an older format
            self._sides = [key for key in SIDES if hasattr(self._meta, key)]
            sources = vars(self).pop("_lanes", None) or saving.plain_sources(self._meta, self._sides)
            self._parts = _Parts({p: self._new_part(x.shape, x.dtype, x.sides) for p, x in sources.items()})
            for path, source in sources.items():
                for indices in saving.oldest_first(self):
                    self._parts[path].write(indices, source.read(indices))
        if self._sides:
            self._attach()

    def save_hdf5(self, path: str, compression: str | None = None) -> None:
        """Save the buffer with its observations still compressed. Only this class's `load_hdf5` opens it."""
        saving.write_hdf5(path, self.__getstate__(), compression)

    @class_only
    def load_hdf5(cls, path: str, device: str | None = None) -> Any:
        """Open a file from this class's `save_hdf5`, or from `VectorReplayBuffer`'s, which it compresses.

        :raises ValueError: if another kind of buffer saved the file
        """
        buffer = cls.__new__(cls)
        buffer.__setstate__(saving.read_hdf5(path, device))
        return buffer


class CompressedCollectorFactory(CollectorFactoryDefault):
    """Makes Tianshou's high-level API collect its training data into a `CompressedVectorReplayBuffer`.

    Example::

        factory = CompressedCollectorFactory()  # for an experiment builder's with_collector_factory
    """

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
