"""The mark on the score of an episode that did not reach its end. It imports nothing heavy."""

from collections.abc import Iterable


class CutScore(float):
    """The score so far of an episode that was stopped by `max_game_steps`, or by an Atari emulator's limit.

    It is a `float`, and a list of scores shows it as `220.0 (cut)`.

    Example::

        whole = [score for score in [7.0, CutScore(220.0)] if not isinstance(score, CutScore)]
    """

    __slots__ = ()
    __str__ = float.__repr__  # so that a CSV file or a log still gets a number

    def __repr__(self) -> str:
        return f"{self} (cut)"


def cut_flags(scores: Iterable[float]) -> list[bool]:
    """The marks, for JSON, which holds a `CutScore` as a plain number."""
    return [isinstance(score, CutScore) for score in scores]
