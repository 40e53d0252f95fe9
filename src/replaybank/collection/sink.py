"""The interface of everything that the collection loop writes to."""

from time import perf_counter
from typing import Any

from replaybank.collection.coded import CodedSteps
from replaybank.collection.step import Step

# The most that a sink stages in order to write each environment's steps consecutively.
STAGING_BYTES = 128 * 2**20
MAX_STAGED_STEPS = 4096


def max_staged_steps(step_bytes: int) -> int:
    """How many steps of this size may be staged."""
    return max(1, min(STAGING_BYTES // max(step_bytes, 1), MAX_STAGED_STEPS))


class Sink:
    """Writes steps to one buffer. Its constructor refuses a buffer that cannot hold them."""

    def __init__(self, buffer: Any, capacity: int | None) -> None:
        self.buffer = buffer
        self.capacity = capacity  # in transitions; None if it never fills
        self.add_seconds = 0.0
        self.transposed: frozenset[str | None] = frozenset()  # the images that it turns channel-first

    def write(self, step: Step) -> None:
        raise NotImplementedError

    def write_coded(self, steps: CodedSteps) -> None:
        for step in steps:
            self.write(step)

    def end_run(self) -> None:
        """Write the staged steps, and mark a gap: the next step will not continue from the last."""
        raise NotImplementedError

    def _add(self, *arguments: Any) -> None:
        start = perf_counter()
        self.buffer.add(*arguments)
        self.add_seconds += perf_counter() - start
