"""`replaybank inspect`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from replaybank.cli import convert, display, options
from replaybank.cli.display import CommandError, counted, size, user_errors
from replaybank.runs.reports.memory import MemoryUse

_MOST_ENTRIES = 16  # of a reward, that get a row each


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="look inside a snapshot, a bank on disk, a run folder or a data set",
        description="Show a buffer's transitions, episodes and spaces, and where its bytes go.",
        epilog="Example: replaybank inspect runs/PongNoFrameskip-v4-dqn-1 --plot",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "path",
        type=Path,
        metavar="PATH",
        help="a snapshot, a bank on disk, a run, its checkpoints or a data set",
    )
    options.add_json(parser)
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
    convert.add_reading_options(parser)


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.episode is None) != (arguments.gif is None):
        raise CommandError("--episode N and --gif FILE go together. Give both.")
    options.check_suffix("--plot", arguments.plot, ".png")
    options.check_suffix("--gif", arguments.gif, ".gif")
    if not arguments.path.exists():
        raise CommandError(f"There is no file or folder {arguments.path}.")


def _open(arguments: argparse.Namespace) -> Any:
    from replaybank.datasets.reading import bytes_on_disk, formats_of, read
    from replaybank.inspection.sources import Source, open_source

    path = arguments.path
    reading = convert.reading_options(arguments)
    if any(value is not None for value in reading.values()) or formats_of(path):
        with display.stdout_kept_for_json(arguments.json):
            return Source(path, read(path, **reading), bytes_on_disk(path), is_dataset=True)
    if path.is_file():
        with path.open("rb") as file:
            _refuse_other_files(path, file.read(10))
    try:
        return open_source(path)
    except ModuleNotFoundError:  # A bank needs no SB3, but one of SB3's buffers does.
        options.check_sb3_extra()
        raise


def _refuse_other_files(path: Path, opening: bytes) -> None:
    """Name the two files that SB3 saves."""
    if opening[8:] == b'{"':  # A snapshot starts with a length, which may look like anything.
        return
    if opening[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise CommandError(
            f"{path} is a pickle, such as SB3's save_replay_buffer writes, and opening one runs code. If you "
            "trust it, open it with model.load_replay_buffer. Then model.replay_buffer.save writes a "
            "snapshot that inspect reads (for SB3's own buffer, call replaybank.from_sb3 first)."
        )
    if opening.startswith(b"PK\x03\x04"):
        raise CommandError(
            f"{path} is a zip file, such as an SB3 model, which holds no buffer and opens with the "
            "algorithm's load(). Give a run folder, a snapshot or a data set."
        )


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)

    from replaybank.inspection import gif, plot
    from replaybank.inspection.summary import summarize
    from replaybank.inspection.timeline import timeline_of

    with user_errors(ValueError):
        source = _open(arguments)
        timeline = None if source.buffer is None else timeline_of(source.buffer)
        summary = summarize(source, timeline)
        if arguments.plot or arguments.gif:
            if timeline is None:
                raise CommandError(f"There is nothing to draw: {source.why_no_buffer}.")
            if arguments.gif:
                gif.write_gif(timeline, arguments.episode, arguments.gif)
            if arguments.plot:
                plot.write_plot(timeline, _title(summary), arguments.plot)

    if arguments.json:
        display.say_json(summary)
    else:
        rows = _run_rows(summary["run"]) if summary["run"] else []
        if timeline is None:
            display.table([*rows, ("Buffer", f"none: {source.why_no_buffer}")])
        else:
            rows += _content_rows(summary, timeline.is_record)
            display.table(rows + _memory_rows(summary, timeline.is_record, source.is_dataset))
    with display.stdout_kept_for_json(arguments.json):
        for path in filter(None, (arguments.plot, arguments.gif)):
            display.say(f"Wrote {display.printable(path)}")


def _title(summary: dict[str, Any]) -> str:
    name = (summary["run"] or {}).get("settings", {}).get("env_id") or Path(summary["path"]).resolve().name
    nbytes = summary["snapshot_bytes" if summary["on_disk"] else "nbytes_in_use"]
    return f"{name}: {counted(summary['transitions'], 'transition')} in {size(nbytes)}"


def _run_rows(run: dict[str, Any]) -> list[tuple[str, str]]:
    if (settings := run.get("settings")) is None:
        return [("Checkpoint", f"{run['algorithm']} at step {run['steps']:,}")]
    rows = [
        ("Run", f"{run['algorithm']} on {settings['env_id']}, seed {settings['seed']}"),
        ("Steps", f"{run['steps']:,} of {settings['steps']:,} saved"),
    ]
    if scores := [score for score in run["scores"] or () if score is not None]:
        rows.append(("Score", display.scores(scores, are_marked=run["cut"] is not None)))
    return rows


def _content_rows(summary: dict[str, Any], is_record: bool) -> list[tuple[str, str]]:
    kept = summary["options"]
    name = summary["kind"].replace("_", " ").replace("her", "HER")
    kind = [name if name == "bank" else f"{name} buffer"]
    kind += [f"{kept['n_steps']}-step returns"] if kept.get("n_steps", 1) > 1 else []
    kind += ["prioritized"] if kept.get("prioritized") else []
    kind += ["with a discount for each step"] if summary["has_discounts"] else []
    transitions = f"{summary['transitions']:,}"
    if summary["capacity"]:
        transitions += f" of {summary['capacity']:,}, from {counted(summary['n_envs'], 'environment')}"
    episodes = f"{summary['episodes']:,} finished, {summary['unfinished_episodes']:,} unfinished"
    rows = [
        ("Kind", ", ".join(kind)),
        ("Transitions", transitions),
        ("Episodes", "not marked in a record buffer" if is_record else episodes),
    ]
    spreads = {"Returns": summary["returns"]}
    for entry, spread in enumerate((summary["returns_by_entry"] or [])[:_MOST_ENTRIES]):
        spreads[f"  of reward {entry}"] = spread
    for label, spread in (spreads | {"Lengths": summary["lengths"]}).items():
        if spread:
            mean, low, high = ("not finite" if x is None else f"{x:,.6g}" for x in spread.values())
            rows.append((label, f"mean {mean}, from {low} to {high}"))
    spaces = {
        "Observations": summary["observation_space"],
        "Actions": summary["action_space"],
        "Rewards": summary["reward_space"],
    }
    spaces |= {f"Field {name}": space for name, space in summary["fields"].items()}
    return rows + [(label, space) for label, space in spaces.items() if space]


def _memory_rows(summary: dict[str, Any], is_record: bool, is_dataset: bool) -> list[tuple[str, str]]:
    on_disk = ("Data set" if is_dataset else "Snapshot", f"{size(summary['snapshot_bytes'])} on disk")
    if is_dataset:
        return [on_disk, ("As a bank", f"{size(summary['nbytes_in_use'])} in memory")]
    if is_record and not summary["capacity"]:
        return [on_disk]
    nbytes = summary["nbytes"]
    if summary["on_disk"]:
        plain = f"{size(summary['sb3_nbytes_in_use'])} for the same transitions"
        return [("Files", on_disk[1]), ("Memory", size(nbytes)), ("Plain arrays", plain)]
    if summary["capacity"]:
        ours, theirs = display.memory(MemoryUse(*(summary[field.name] for field in fields(MemoryUse))))
    else:
        ours = "Memory", size(nbytes)
        theirs = "", f"{size(summary['sb3_nbytes_in_use'])} for the same transitions"
    if is_record or summary["kind"] == "bank":  # SB3 has nothing of the kind.
        theirs = ("Plain arrays", theirs[1])
    parts = sorted(summary["memory"].items(), key=lambda part: -part[1])
    shares = [(f"  {name}", f"{size(part):>9}  {part / nbytes:4.0%}") for name, part in parts if part]
    return [ours, *shares, theirs, on_disk]
