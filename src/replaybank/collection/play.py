"""Runs the collection loop until a goal is met, feeding sinks as it goes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from replaybank.collection.goals import Goal
from replaybank.collection.loop import Collector
from replaybank.collection.sink import Sink


def play(
    collector: Collector, goal: Goal, sinks: Sequence[Sink], *, label: str, seed: int | None = None
) -> tuple[list[float], list[float]]:
    """Play from new games to `goal`. Returns its scores, and the seconds that each sink spent in `add`."""
    collector.reset(seed)
    with showing_progress(goal, label) as show:
        pursue(collector, goal, sinks, show)
    return results(goal, sinks)


def pursue(
    collector: Collector, goal: Goal, sinks: Sequence[Sink], show: Callable[[], object] = lambda: None
) -> None:
    """Play on from where `collector` stands to `goal`, as one run."""
    try:
        while goal.progress < goal.total:
            step = collector.step()
            for sink in sinks:
                sink.write(step)
            if goal.count(step, collector.scoreboard):
                end_runs(sinks)
                collector.reset()
            show()
    finally:
        # After Ctrl-C too, the buffers hold what was played and are fit to train on.
        end_runs(sinks)


@contextmanager
def showing_progress(goal: Goal, label: str, wanted: bool = True) -> Iterator[Callable[[], object]]:
    """Gives a function that shows how far `goal` has come."""
    disable = None if wanted else True  # None: a bar on a terminal, and nothing in a log or a pipe
    with tqdm(total=goal.total, desc=label, unit=goal.unit, disable=disable, leave=False, miniters=0) as bar:
        yield lambda: bar.update(goal.progress - bar.n)


def results(goal: Goal, sinks: Sequence[Sink]) -> tuple[list[float], list[float]]:
    if goal.games_cut_short:
        warnings.warn(
            f"{goal.games_cut_short} of {goal.total} games reached the step limit and were scored as they "
            "stood. The policy may be stuck, for example never firing: try deterministic=False. If the "
            "games really are that long, raise max_game_steps and the environment's own limit.",
            stacklevel=4,  # past this, the function that played, and the public one that called it
        )
    return goal.returns, [sink.add_seconds for sink in sinks]


def end_runs(sinks: Sequence[Sink]) -> None:
    for sink in sinks:
        sink.end_run()
