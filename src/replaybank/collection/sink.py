"""What the collection loop asks of anything that it writes to."""

from time import perf_counter
from typing import Any

from replaybank.collection.step import Step

# The most that a sink holds back in order to write each environment's steps in a run.
STAGING_BYTES = 128 * 2**20
MAX_STAGED_STEPS = 4096


def run_length(step_bytes: int) -> int:
    """How many steps of this size may be staged."""
    return max(1, min(STAGING_BYTES // max(step_bytes, 1), MAX_STAGED_STEPS))


class Sink:
    """Writes steps to one buffer. Its constructor refuses a buffer that they would not fit."""

    def __init__(self, buffer: Any, capacity: int | None) -> None:
        self.buffer = buffer
        self.capacity = capacity  # in transitions; None if it never fills
        self.add_seconds = 0.0

    def write(self, step: Step) -> None:
        raise NotImplementedError

    def end_run(self) -> None:
        """Write out what is staged. The next step will not follow on from the last."""
        raise NotImplementedError

    def _add(self, *arguments: Any) -> None:
        start = perf_counter()
        self.buffer.add(*arguments)
        self.add_seconds += perf_counter() - start
