"""`Recorder`: compresses an actor's steps where they are played."""

import os
from collections.abc import Mapping
from typing import Any

from replaybank.bank import steps
from replaybank.bank.chunk import Chunk, chunk_of
from replaybank.bank.tape import Tape
from replaybank.schema.schema import Schema


class Recorder:
    """Compresses an actor's steps, in any thread, process or machine. `len(recorder)` is the number it holds.

    Get one from `Bank.recorder`. One that holds no steps can be pickled, and each copy, like each forked
    process, is a stream of its own.

    Example::

        recorder = bank.recorder()
        obs, _ = env.reset()
        next_obs, reward, terminated, truncated, info = env.step(1)
        recorder.add(obs, 1, reward, next_obs, terminated, truncated, info, value=0.5)
        assert len(bank.add_chunk(recorder.take())) == 1
    """

    _arguments: tuple[Schema, bool, bool, int]
    _process: int | None = None

    @property
    def _tape(self) -> Tape:
        if self._process != os.getpid():
            self._own, self._process = Tape(*self._arguments), os.getpid()
        return self._own

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        env_ids: Any = None,
        final_obs: Any = None,
        priority: Any = None,
        **fields: Any,
    ) -> None:
        """Record one step. It has the arguments and errors of `Bank.add`."""
        steps.add(
            self._tape,
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            info,
            env_ids,
            final_obs,
            priority,
            fields,
        )

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        final_obs: Any = None,
        priority: Any = None,
        **fields: Any,
    ) -> None:
        """Record many steps. It has the arguments and errors of `Bank.extend`."""
        steps.extend(
            self._tape, obs, action, reward, next_obs, terminated, truncated, final_obs, priority, fields
        )

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        *,
        terminated: Any,
        priority: Any = None,
        meta: Any = None,
        truncated: Any = False,
        **fields: Any,
    ) -> None:
        """Record a whole episode. It has the arguments and errors of `Bank.add_episode`."""
        steps.add_episode(self._tape, obs, action, reward, terminated, truncated, priority, meta, fields)

    def take(self) -> Chunk:
        """Hand over the steps held, and forget them. Episodes in progress go on in the next chunk.

        :returns: a `Chunk`. An empty one need not be sent.
        """
        return chunk_of(self._tape.take())

    def __len__(self) -> int:
        return self._tape.count - self._tape.taken

    def __repr__(self) -> str:
        return f"<Recorder of {len(self):,} steps>"

    def __getstate__(self) -> dict[str, Any]:
        if len(self):
            raise ValueError(
                f"This recorder holds {len(self):,} steps, which each copy would send again. Pickle the "
                "chunk from take(), or a new recorder."
            )
        schema, *others = self._arguments
        return {"schema": schema.state(), "others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_prioritized, on_disk, threads = state["others"]
        self._arguments = Schema.from_state(state["schema"]), is_prioritized, on_disk, threads


def new_recorder(schema: Schema, is_prioritized: bool, on_disk: bool, threads: int) -> Recorder:
    recorder = Recorder()
    recorder._arguments = schema, is_prioritized, on_disk, threads
    return recorder
