"""Saving a model with its replay buffer, and resuming from that."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Pickles name `ResumeCallback` here. It is imported late, since reading a run folder needs no SB3."""
    if name != "ResumeCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from replaybank.runs.checkpoints.callback import ResumeCallback

    return ResumeCallback
