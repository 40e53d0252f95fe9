"""One picture of a buffer: returns, episode lengths and actions, above a sheet of its frames."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._extras import require
from replaybank._files import replacing
from replaybank.inspection.frames import as_bytes, image_labels, read_frames, spaced
from replaybank.inspection.summary import action_counts
from replaybank.inspection.timeline import Timeline

_SHEET_ROWS = 2
_SHEET_COLUMNS = 8
_MOST_POINTS = 2000
_MOST_LINES = 8
_MOST_BARS = 64
_BLUE = "#3274b5"
_ORANGE = "#e1702a"


def _panel(figure: Any, place: Any, title: str, xlabel: str) -> Any:
    axes = figure.add_subplot(place)
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", nbins=6)
    return axes


def _say(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", color="grey", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[], xlabel="")


def _lines(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first few elements of these arrays, each over all the steps, by name."""
    elements = (
        (f"{label}[{index}]", values.astype(float))
        for label, array in arrays.items()
        for index, values in enumerate(array.reshape(len(array), -1).T)
    )
    return dict(islice(elements, _MOST_LINES))


def _legend(axes: Any, **options: Any) -> None:
    for text in axes.legend(frameon=False, **options).get_texts():
        text.set_parse_math(False)  # A key may hold dollar signs.


def _draw_returns(axes: Any, timeline: Timeline) -> None:
    numbers = np.flatnonzero(timeline.episodes.whole)
    if not len(numbers):
        return _say(axes, "no whole episode")
    returns = timeline.returns[numbers]
    shown = spaced(len(numbers), _MOST_POINTS)
    if returns.ndim > 1:
        for name, values in _lines({"reward": returns}).items():
            axes.plot(numbers[shown], values[shown], ".", alpha=0.4 if len(shown) > 50 else 1, label=name)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        return _legend(axes, fontsize=8, ncols=2)
    axes.plot(numbers[shown], returns[shown], ".", color=_BLUE, alpha=0.4 if len(shown) > 50 else 1)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    if (window := min(len(returns) // 10, 100)) > 1:
        means = np.convolve(returns, np.full(window, 1 / window), "valid")
        shown = spaced(len(means), _MOST_POINTS)
        axes.plot(numbers[window - 1 :][shown], means[shown], color=_ORANGE, label=f"mean of {window}")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False, fontsize=9)


def _draw_lengths(axes: Any, timeline: Timeline) -> None:
    lengths = timeline.episodes.lengths[timeline.episodes.whole]
    if not len(lengths):
        return _say(axes, "no whole episode")
    width = np.ptp(lengths) // 30 + 1  # a whole number of steps, or some bars would cover more than others
    axes.hist(
        lengths, np.arange(lengths.min(), lengths.max() + width + 1, width) - 0.5, color=_BLUE, rwidth=0.9
    )
    axes.locator_params(integer=True, min_n_ticks=1)


def _draw_rewards(axes: Any, timeline: Timeline) -> None:
    shown = spaced(len(timeline), _MOST_POINTS)
    axes.plot(shown, timeline.rewards.cumsum(dtype=float)[shown], color=_BLUE)


def _draw_actions(axes: Any, timeline: Timeline) -> None:
    counts = action_counts(timeline.actions)
    if counts is not None and max(counts) - min(counts) < _MOST_BARS:
        axes.bar(list(counts), list(counts.values()), color=_BLUE)
        axes.locator_params(axis="x", integer=True, nbins=10, min_n_ticks=1)
        return
    lines = _lines(timeline.actions)
    for name, values in lines.items():
        axes.hist(values[np.isfinite(values)], 30, histtype="step", label=name)
    if len(lines) > 1:
        _legend(axes, fontsize=8, ncols=2)
    if not timeline.is_scale_known:
        axes.set_xlabel("action, as it was added: perhaps scaled to [-1, 1]")


def _draw_sheet(figure: Any, timeline: Timeline, label: str) -> None:
    positions = spaced(len(timeline), _SHEET_ROWS * _SHEET_COLUMNS)
    cells = figure.add_gridspec(_SHEET_ROWS, _SHEET_COLUMNS, wspace=0.01, hspace=0.01)
    frames = as_bytes(read_frames(timeline, label, positions))
    brightest = max(frames.max(), 1)  # Many games' grey frames are dark, and a grid's codes are small.
    for index, frame in enumerate(frames):
        axes = figure.add_subplot(cells[index])
        axes.imshow(frame / brightest, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(timeline.caption(positions[index]), fontsize=8, color="dimgrey", pad=2)
        axes.set_axis_off()


def _draw_vectors(figure: Any, timeline: Timeline) -> None:
    longest = int(timeline.episodes.lengths.argmax())
    axes = _panel(figure, figure.add_gridspec()[0], f"Observations of episode {longest}, the longest", "step")
    positions = timeline.positions(longest)
    steps = spaced(len(positions), _MOST_POINTS)
    arrays = {label: timeline.observations(label, positions[steps]) for label in timeline.observation_shapes}
    for name, values in _lines(arrays).items():
        axes.plot(steps, values, label=name)
    _legend(axes, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def write_plot(timeline: Timeline, title: str, path: Path) -> None:
    figure_class = require("matplotlib.figure", "plot").Figure
    if not len(timeline):
        raise ValueError("This buffer holds no steps, so there is nothing to plot.")
    heights = [2.6, 3.2] if timeline.observation_shapes else [2.6]
    figure = figure_class(figsize=(11, sum(heights) + 0.4), dpi=100, layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", parse_math=False)
    top, *below = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).flat
    if timeline.is_record:  # It does not say where episodes end.
        panels = [(_draw_rewards, "Reward so far", "step")]
    else:
        panels = [(_draw_returns, "Returns", "episode"), (_draw_lengths, "Episode lengths", "steps")]
    panels.append((_draw_actions, "Action counts", "action"))
    places = top.add_gridspec(1, len(panels))
    for index, (draw, heading, xlabel) in enumerate(panels):
        draw(_panel(top, places[index], heading, xlabel), timeline)
    if labels := image_labels(timeline):
        _draw_sheet(below[0], timeline, labels[0])
    elif timeline.observation_shapes:
        _draw_vectors(below[0], timeline)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
