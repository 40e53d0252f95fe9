"""Draws the learning curves of several runs, with the seeds of one configuration as one band."""

import textwrap
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._extras import require
from replaybank._files import replacing
from replaybank.runs.reports.comparison import Curve, RunSummary

_PANELS = {"training": "Training: mean score of recent episodes", "evaluations": "Evaluation: mean score"}
_STYLES = list(product(("-", "--", ":"), (f"C{index}" for index in range(10))))


def band(curves: list[Curve]) -> tuple[np.ndarray, ...]:
    """The steps, and at each the lowest, mean and highest score of the curves that reach it."""
    columns = [np.transpose(curve) for curve in curves]
    steps = np.unique(np.concatenate([x for x, _ in columns]))
    scores = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in columns])
    return steps, np.nanmin(scores, 0), np.nanmean(scores, 0), np.nanmax(scores, 0)


def draw(title: str, groups: list[tuple[str, list[RunSummary]]]) -> Any:
    """A Matplotlib figure, from each group's label and runs."""
    library = require("matplotlib.figure", "plot")
    ticker = require("matplotlib.ticker", "plot")
    panels = [name for name in _PANELS if any(getattr(run, name) for _, runs in groups for run in runs)]
    if not panels:
        raise ValueError("There is nothing to plot: none of these runs has logged a whole episode yet.")
    size = (2 + 4.5 * len(panels), 4 + 0.25 * len(groups))
    figure = library.Figure(figsize=size, dpi=120, layout="constrained")
    lines = {}
    figure.suptitle(title, parse_math=False)
    for name, axes in zip(
        panels, figure.subplots(1, len(panels), sharex=True, squeeze=False)[0], strict=True
    ):
        for index, ((_, runs), (dashes, colour)) in enumerate(zip(groups, cycle(_STYLES))):
            if curves := [getattr(run, name) for run in runs if getattr(run, name)]:
                steps, low, mean, high = band(curves)
                marker = "." if len(steps) <= 12 else ""
                (lines[index],) = axes.plot(steps, mean, color=colour, linestyle=dashes, marker=marker)
                if len(curves) > 1:
                    axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        cut = [point for _, runs in groups for run in runs for point in run.cut_evaluations]
        if name == "evaluations" and cut:
            axes.scatter(*np.transpose(cut), marker="x", color="black", zorder=3)
            axes.set_title("× has cut episodes", loc="right", fontsize=9)
        axes.set_title(_PANELS[name], loc="left", fontsize=11)
        axes.set_xlabel("environment steps")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    lines = dict(sorted(lines.items()))
    legend = figure.legend(lines.values(), ["label"] * len(lines), loc="outside lower center", frameon=False)
    for text, index in zip(legend.get_texts(), lines, strict=True):
        # Set afterwards, because a legend hides a label that starts with an underscore.
        text.set(text=textwrap.fill(groups[index][0], 70, max_lines=3), parse_math=False)
    return figure


def write_plot(title: str, groups: list[tuple[str, list[RunSummary]]], path: Path) -> None:
    figure = draw(title, groups)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
