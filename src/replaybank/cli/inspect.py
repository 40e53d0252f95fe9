"""`replaybank inspect`."""

import argparse
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from replaybank.cli import display
from replaybank.cli.display import CommandError, counted, size, user_errors
from replaybank.runs.memory import MemoryUse


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="look inside a snapshot or a run folder",
        description="Show a buffer's transitions, episodes and spaces, and where its bytes go.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a snapshot, a run folder or a folder of checkpoints")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("inspect.png"),
        metavar="FILE",
        help="draw returns, episode lengths, actions and frames in a PNG (default: inspect.png)",
    )
    add("--episode", type=int, metavar="N", help="the episode to play; 0 is the oldest")
    add("--gif", type=Path, metavar="FILE", help="where to write that episode")


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.episode is None) != (arguments.gif is None):
        raise CommandError("--episode N and --gif FILE go together. Give both.")
    # This also keeps a slip of the hand from writing a picture over a snapshot.
    for flag, path, suffix in (("--plot", arguments.plot, ".png"), ("--gif", arguments.gif, ".gif")):
        if path is not None and (path.suffix.lower() != suffix or path.is_dir()):
            raise CommandError(f"{flag} needs the name of a {suffix} file, not {path}.")
    if not arguments.path.exists():
        raise CommandError(f"There is no file or folder {arguments.path}.")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)

    from replaybank.inspection import gif, plot
    from replaybank.inspection.sources import open_source
    from replaybank.inspection.summary import summarize
    from replaybank.inspection.timeline import Timeline

    with user_errors(ValueError):
        source = open_source(arguments.path)
        timeline = None if source.buffer is None else Timeline(source.buffer)
        summary = summarize(source, timeline)
        if arguments.plot or arguments.gif:
            if timeline is None:
                raise CommandError(f"There is nothing to draw: {source.why_no_buffer}.")
            if arguments.gif:
                gif.write_gif(timeline, arguments.episode, arguments.gif)
            if arguments.plot:
                plot.write_plot(timeline, _title(summary), arguments.plot)

    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        rows = _run_rows(summary["run"]) if summary["run"] else []
        if timeline is None:
            display.table([*rows, ("Buffer", f"none: {source.why_no_buffer}")])
        else:
            display.table(
                rows + _content_rows(summary, timeline.is_record) + _memory_rows(summary, timeline.is_record)
            )
    for path in filter(None, (arguments.plot, arguments.gif)):
        print(f"Wrote {path}", file=sys.stderr if arguments.json else sys.stdout)


def _title(summary: dict[str, Any]) -> str:
    name = (summary["run"] or {}).get("settings", {}).get("env_id") or Path(summary["path"]).resolve().name
    return f"{name}: {counted(summary['transitions'], 'transition')} in {size(summary['nbytes_in_use'])}"


def _run_rows(run: dict[str, Any]) -> list[tuple[str, str]]:
    if (settings := run.get("settings")) is None:
        return [("Checkpoint", f"{run['algorithm']} at step {run['steps']:,}")]
    rows = [
        ("Run", f"{run['algorithm']} on {settings['env_id']}, seed {settings['seed']}"),
        ("Steps", f"{run['steps']:,} of {settings['steps']:,} saved"),
    ]
    if scores := [score for score in run["scores"] or () if score is not None]:
        rows.append(("Score", display.scores(scores)))
    return rows


def _content_rows(summary: dict[str, Any], is_record: bool) -> list[tuple[str, str]]:
    options = summary["options"]
    kind = [summary["kind"].replace("_", " ").replace("her", "HER") + " buffer"]
    kind += [f"{options['n_steps']}-step returns"] if options.get("n_steps", 1) > 1 else []
    kind += ["prioritized"] if options.get("prioritized") else []
    transitions = f"{summary['transitions']:,}"
    if summary["capacity"]:
        transitions += f" of {summary['capacity']:,}, from {counted(summary['n_envs'], 'environment')}"
    episodes = f"{summary['episodes']:,} finished, {summary['unfinished_episodes']:,} unfinished"
    rows = [
        ("Kind", ", ".join(kind)),
        ("Transitions", transitions),
        ("Episodes", "not marked in a record buffer" if is_record else episodes),
    ]
    for key in ("returns", "lengths"):
        if summary[key]:
            mean, low, high = ("not finite" if x is None else f"{x:,.6g}" for x in summary[key].values())
            rows.append((key.capitalize(), f"mean {mean}, from {low} to {high}"))
    spaces = {"Observations": summary["observation_space"], "Actions": summary["action_space"]}
    return rows + [(label, space) for label, space in spaces.items() if space]


def _memory_rows(summary: dict[str, Any], is_record: bool) -> list[tuple[str, str]]:
    on_disk = ("Snapshot", f"{size(summary['snapshot_bytes'])} on disk")
    if not summary["capacity"]:
        return [on_disk]
    nbytes = summary["nbytes"]
    ours, theirs = display.memory(MemoryUse(*(summary[field.name] for field in fields(MemoryUse))))
    if is_record:  # SB3 has nothing of the kind.
        theirs = ("Plain arrays", theirs[1])
    parts = sorted(summary["memory"].items(), key=lambda part: -part[1])
    shares = [(f"  {name}", f"{size(part):>9}  {part / nbytes:4.0%}") for name, part in parts if part]
    return [ours, *shares, theirs, on_disk]
