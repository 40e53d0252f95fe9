"""The collection loop: takes steps until a goal is met, and writes them to sinks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from replaybank.collection.coded import CodedSteps
from replaybank.collection.collector import Collector
from replaybank.collection.goals import Goal
from replaybank.collection.sink import Sink
from replaybank.collection.step import Step


def store(steps: Iterable[Step], sinks: Sequence[Sink]) -> None:
    """Write consecutive steps to every sink, and mark a gap after the last."""
    try:
        for step in steps:
            for sink in sinks:
                sink.write(step)
    finally:
        # After Ctrl-C too, the buffers hold what was collected and can be trained on.
        for sink in sinks:
            sink.end_run()


def store_coded(parts: Iterable[CodedSteps], sinks: Sequence[Sink]) -> None:
    """The same for steps that arrive compressed."""
    try:
        for part in parts:
            for sink in sinks:
                sink.write_coded(part)
    finally:
        for sink in sinks:
            sink.end_run()


def collect_until(
    collector: Collector, goal: Goal, sinks: Sequence[Sink], show: Callable[[], object] = lambda: None
) -> None:
    """Continue from the collector's current state until `goal` is met."""

    def steps_before_reset() -> Iterator[Step]:
        must_reset = False
        while goal.progress < goal.total and not must_reset:
            yield (step := collector.step())
            must_reset = goal.count(step, collector.scoreboard)
            show()

    store(steps_before_reset(), sinks)
    while goal.progress < goal.total:
        collector.reset()
        store(steps_before_reset(), sinks)


def play(
    collector: Collector, goal: Goal, sinks: Sequence[Sink], *, label: str, seed: int | None = None
) -> tuple[list[float], list[float]]:
    """Reset, and collect until `goal` is met. Returns its scores, and each sink's seconds in `add`."""
    collector.reset(seed)
    with showing_progress(goal, label) as show:
        collect_until(collector, goal, sinks, show)
    return results(goal, sinks)


@contextmanager
def showing_progress(goal: Goal, label: str, wanted: bool = True) -> Iterator[Callable[[], object]]:
    """Yields a function that updates a progress bar from `goal`."""
    disable = None if wanted else True  # None: a bar on a terminal, and nothing in a log or a pipe
    with tqdm(total=goal.total, desc=label, unit=goal.unit, disable=disable, leave=False, miniters=0) as bar:
        yield lambda: bar.update(goal.progress - bar.n)


def results(goal: Goal, sinks: Sequence[Sink]) -> tuple[list[float], list[float]]:
    return goal.returns, [sink.add_seconds for sink in sinks]
