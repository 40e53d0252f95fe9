"""The `replaybank` command. Its modules parse and display, and import the heavy packages only to work."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import replaybank
from replaybank.cli import collect, compare, convert, evaluate, inspect, play, train
from replaybank.cli.display import CommandError, printable, say, show_warning
from replaybank.runs.config.settings import abridged
from replaybank.runs.config.values import meant_as

__all__ = ["main"]

# Each has `add_parser(commands)`, which sets the default `run` to a function of the arguments.
_COMMANDS = (train, evaluate, play, compare, collect, convert, inspect)
_LONGEST_ERROR = 1500  # Other libraries quote the user's values whole.


def _whole_number(text: str) -> int:
    """Also as a config file may write it, such as `1e6`."""
    if not isinstance(number := meant_as([int], text), int):
        raise ValueError(text)
    return number


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A shell leaves the `~` of `--out=~/run` as it is.
        self.register("type", Path, lambda text: Path(os.path.expanduser(text)))
        self.register("type", int, _whole_number)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="replaybank", description="Train, score, watch and compare RL agents, and inspect their buffers."
    )
    parser.add_argument("--version", action="version", version=f"replaybank {replaybank.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    try:
        arguments = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            arguments.run(arguments)
    except CommandError as error:
        message = abridged(printable(error), _LONGEST_ERROR)
        print(f"replaybank {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        say()  # Flushes what others have printed, so that a closed pipe cannot fail at exit.
    return 0
