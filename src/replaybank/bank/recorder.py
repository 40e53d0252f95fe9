"""`Recorder`: compresses an actor's steps where they are played."""

import os
from collections.abc import Mapping
from typing import Any

from replaybank.bank.chunk import Chunk
from replaybank.bank.writing import episodes, handover, steps
from replaybank.bank.writing.chunk_builder import ChunkBuilder
from replaybank.legacy import states
from replaybank.schema.schema import Schema


class Recorder:
    """Compresses an actor's steps, in any thread, process or machine. `len(recorder)` is the number it holds.

    Get one from `Bank.recorder`. One that holds no steps can be pickled, and each copy, like each forked
    process, is a stream of its own.

    It takes actions as the environment took them, also for a bank that was loaded from an SB3 buffer.

    Example::

        recorder = bank.recorder()
        obs, _ = env.reset()
        next_obs, reward, terminated, truncated, info = env.step(1)
        recorder.add(obs, 1, reward, next_obs, terminated, truncated, info, value=0.5)
        assert len(bank.add_chunk(recorder.take())) == 1
    """

    _arguments: tuple[Schema, bool, bool, int]
    _handover: handover.Handover | None  # from the recorder that this is a copy of
    _builders: dict[int, ChunkBuilder]  # by process: its own, or after a fork its parent's

    @classmethod
    def _of(cls, schema: Schema, is_prioritized: bool, on_disk: bool, threads: int) -> "Recorder":
        recorder = cls()
        recorder._arguments = schema, is_prioritized, on_disk, threads
        recorder._handover = None
        recorder._builders = {}
        return recorder

    @property
    def _builder(self) -> ChunkBuilder:
        process = os.getpid()
        if process not in self._builders:
            builder = ChunkBuilder(*self._arguments)
            if (given := self._current_handover()) is not None:
                handover.give([given], builder)
            # Of two threads that come here at once, both must get the same.
            self._builders = {process: self._builders.setdefault(process, builder)}
        return self._builders[process]

    def _current_handover(self) -> handover.Handover | None:
        for builder in list(self._builders.values())[-1:]:
            with builder.writing:
                return handover.of(builder)
        return self._handover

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
        discount: Any = None,
        **fields: Any,
    ) -> None:
        """Record one step. It has the arguments and errors of `Bank.add`."""
        steps.add(
            self._builder,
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
            discount,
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
        discount: Any = None,
        **fields: Any,
    ) -> None:
        """Record many steps. It has the arguments and errors of `Bank.extend`."""
        steps.extend(
            self._builder, obs, action, reward, next_obs, terminated, truncated, final_obs, priority,
            discount, fields,
        )  # fmt: skip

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
        has_final_obs: bool = True,
        discount: Any = None,
        **fields: Any,
    ) -> None:
        """Record a whole episode. It has the arguments and errors of `Bank.add_episode`."""
        episodes.add_episode(
            self._builder, obs, action, reward, terminated, truncated, has_final_obs, priority, meta,
            discount, fields,
        )  # fmt: skip

    def end_episode(self, env_ids: Any = None) -> None:
        """Say that the loop has reset environments. It has the arguments and errors of `Bank.end_episode`.

        The bank learns of it from the next chunk, even if that has no steps.
        """
        steps.end_episode(self._builder, env_ids)

    def take(self) -> Chunk:
        """Hand over the steps held, and forget them. Episodes in progress go on in the next chunk.

        If the call is interrupted, the recorder still has them.

        :returns: a `Chunk`. One with no steps may say that episodes have ended, which the next repeats. So it
            need be sent only if it is the last.
        """
        builder = self._builder
        taken: list[Any] = []
        try:
            return Chunk._of(builder.take(taken))
        except BaseException:
            builder.put_back(taken)
            raise

    def __len__(self) -> int:
        return self._builder.count - self._builder.taken

    def __repr__(self) -> str:
        return f"<Recorder of {len(self):,} steps>"

    def __getstate__(self) -> dict[str, Any]:
        if len(self):
            raise ValueError(
                f"This recorder holds {len(self):,} steps, which each copy would send again. Pickle the "
                "chunk from take(), or a new recorder."
            )
        schema, *others = self._arguments
        state = {"schema": schema.state(), "others": others}
        if (given := self._current_handover()) is not None:
            state["handover"] = handover.state(given)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_prioritized, on_disk, threads = state["others"]
        self._arguments = (
            Schema.from_state(states.completed_schema(state["schema"])),
            is_prioritized,
            on_disk,
            threads,
        )
        self._handover = handover.restored(state["handover"]) if "handover" in state else None
        self._builders = {}
