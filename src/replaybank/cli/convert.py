"""`replaybank convert`."""

import argparse
from pathlib import Path
from typing import Any

from replaybank.cli import display, options
from replaybank.cli.display import CommandError, size, user_errors


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="turn a data set into a snapshot or a bank on disk",
        description="Read a data set of Dopamine, robomimic, ManiSkill, Diffusion Policy, D4RL, OGBench, "
        "DrQ-v2, DreamerV2 or Minari into a bank.",
        epilog="Example: replaybank convert pusht_cchi_v7_replay.zarr pusht.bank",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="the data set's file or folder")
    add("target", type=Path, metavar="TARGET", help="the new snapshot, or with --directory the new folder")
    add("--directory", action="store_true", help="write a bank on disk, which need not fit in memory")
    add_reading_options(parser)
    options.add_json(parser)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", help="a data set's format, where two would fit")
    add("--keys", nargs="+", metavar="KEY", help="keep only these entries of a data set's observation")
    add("--time-limit", type=int, metavar="N", help="the length of episodes, for D4RL files with no timeouts")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("format", "keys", "time_limit")}


def run(arguments: argparse.Namespace) -> None:
    source = arguments.source
    target = arguments.target
    if not source.exists():
        raise CommandError(f"There is no file or folder {source}.")
    if not arguments.directory:
        if target.exists():
            raise CommandError(f"{target} already exists. Delete it, or give another name.")
        if not target.parent.is_dir():
            raise CommandError(f"There is no folder {target.parent}. Make it first.")

    from replaybank.datasets import read
    from replaybank.datasets.reading import bytes_on_disk

    with user_errors(ValueError), display.stdout_kept_for_json(arguments.json):
        source_bytes = bytes_on_disk(source)
        with read(
            source, directory=target if arguments.directory else None, **reading_options(arguments)
        ) as bank:
            if not arguments.directory:
                bank.save(target)
            figures = {"episodes": len(bank.episodes), "steps": len(bank), "source_bytes": source_bytes}
        figures["target_bytes"] = bytes_on_disk(target)

    if arguments.json:
        display.say_json(figures)
    else:
        display.table(
            [
                ("Episodes", f"{figures['episodes']:,}"),
                ("Steps", f"{figures['steps']:,}"),
                ("Source", f"{size(source_bytes)} in {source}"),
                ("Target", f"{size(figures['target_bytes'])} in {target}"),
            ]
        )
