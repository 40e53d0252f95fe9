"""The `replaybank` command. Its modules parse and display, and import the heavy packages only to work."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import replaybank
from replaybank.cli import collect, inspect, train
from replaybank.cli.display import CommandError, show_warning

__all__ = ["main"]

# Each has `add_parser(commands)`, which sets the default `run` to a function of the arguments.
_COMMANDS = (train, collect, inspect)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="replaybank", description="Train from compressed buffers, and look inside them.")
    parser.add_argument("--version", action="version", version=f"replaybank {replaybank.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            arguments.run(arguments)
    except CommandError as error:
        print(f"replaybank {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
