"""`replaybank compare`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from replaybank.cli import display, options
from replaybank.cli.display import counted, number, printable, user_errors

if TYPE_CHECKING:
    from replaybank.runs.reports.comparison import RunSummary


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="compare runs in a table and a plot",
        description="Show each run's score, speed and buffer memory, and the settings that differ.",
        epilog="Example: replaybank compare runs/* --plot curves.png",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="RUN", help="run folders, finished or not")
    add("--plot", type=Path, metavar="FILE", help="draw the learning curves in a .png, .svg or .pdf file")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    options.check_sb3_extra()
    options.check_suffix("--plot", arguments.plot, ".png", ".svg", ".pdf")

    from replaybank.runs.reports import comparison, curves

    folders = {path.resolve(): path for path in arguments.folders}.values()  # Named twice, a run counts once.
    with user_errors(ValueError):
        runs = [comparison.summarize(path) for path in tqdm(folders, unit="run", disable=None, leave=False)]
        if arguments.plot:
            title = ", ".join(dict.fromkeys(printable(run.configuration["env_id"]) for run in runs))
            groups = [(_label(differences, group), group) for differences, group in comparison.groups(runs)]
            curves.write_plot(title, groups, arguments.plot)
    names = comparison.differing(runs)
    if arguments.json:
        rows = [{"path": str(run.path), **run.figures, "configuration": run.configuration} for run in runs]
        display.say_json({"differing": names, "runs": rows})
    else:
        _table(runs, names)
    if arguments.plot:
        with display.stdout_kept_for_json(arguments.json):
            display.say(f"Wrote {printable(arguments.plot)}")


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _assignments(values: dict[str, Any]) -> str:
    """As `--set` takes them."""
    return " ".join(f"{name}={_as_typed(value)}" for name, value in values.items())


def _label(differences: dict[str, Any], group: list["RunSummary"]) -> str:
    shown = {name: "default" if value is None else value for name, value in differences.items()}
    name = _assignments(shown) or group[0].configuration["algo"]
    return printable(f"{name} ({counted(len(group), 'run')})")


def _row(run: "RunSummary", names: list[str]) -> dict[str, str]:
    figures = run.figures

    def shown(name: str, write: Any) -> str:
        return "-" if figures[name] is None else write(figures[name])

    def score(name: str, cut: str) -> str:
        mark = " (cut?)" if figures[cut] is None else " (cut)" if figures[cut] else ""
        return shown(name, lambda mean: number(mean) + mark)

    planned = "" if figures["finished"] else f" of {run.configuration['steps']:,}"
    return {
        "Run": str(run.path),
        "Steps": f"{figures['steps']:,}{planned}",
        "Score": score("score", "cut_episodes") + ("*" if figures["score_from"] == "training" else ""),
        "Best": score("best_score", "best_cut_episodes"),
        "Steps/s": shown("steps_per_second", "{:,}".format),
        "Buffer": shown("buffer_nbytes", display.size),
        "Settings that differ": _assignments(
            {n: run.configuration[n] for n in names if n in run.configuration}
        ),
    }


def _table(runs: list["RunSummary"], names: list[str]) -> None:
    rows = [_row(run, names) for run in runs]
    display.table([list(rows[0]), *(list(row.values()) for row in rows)], right=range(1, 6))
    if any(run.figures["score_from"] == "training" for run in runs):
        display.say(
            "* The mean of recent training episodes, at the newest checkpoint. `eval` scores the agent."
        )
    scores = " ".join(row["Score"] + row["Best"] for row in rows)
    if "(cut)" in scores:
        display.say("(cut) The mean includes unfinished episodes, which were cut at the step limit.")
    if "(cut?)" in scores:
        display.say("(cut?) The run did not record whether episodes were cut. `eval` scores it again.")
