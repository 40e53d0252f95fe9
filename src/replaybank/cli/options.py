"""The options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from replaybank._extras import check_installed
from replaybank.cli.display import CommandError, user_errors
from replaybank.runs.config.settings import BACKENDS, RANGES, Settings

ADDRESS_HELP = "HOST:PORT of the Ray cluster to join, or auto (default: start a local Ray)"
_SB3_EXTRA = ("stable_baselines3", "torch", "ale_py", "cv2", "yaml", "yamlcore", "pydantic")


def add_environment(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("environment").add_argument
    add("env_id", nargs="?", metavar="ENV_ID", help="an Atari game or any other Gymnasium id")
    add("--env-arg", action="append", metavar="NAME=VALUE", help="an argument of gymnasium.make; repeatable")
    add(
        "--wrapper",
        action="append",
        dest="wrappers",
        metavar="MODULE:NAME",
        help="wrap the environment, before the options below; repeatable",
    )
    add("--action-repeat", type=int, metavar="N", help="take each action N times (default: 1, or 4 on Atari)")
    add("--pixels", action="store_true", default=None, help="observe the environment's rendering")
    add("--resize", type=int, metavar="N", help="resize frames to N x N (default: 84 for a large rendering)")
    add("--grayscale", action="store_true", default=None, help="make colour frames grey")
    add("--frame-stack", type=int, metavar="N", help="observe the last N frames (default: 1, or 4 on Atari)")
    add(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="what runs an Atari game (default: ale, or sb3 with --wrapper or a random frame skip)",
    )


def settings_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The value of each setting that this command has a flag for."""
    from replaybank.runs.config import parsing

    flags = {name: value for name, value in vars(arguments).items() if name in vars(Settings())}
    return flags | {"env_args": parsing.assignments("--env-arg", arguments.env_arg or ()) or None}


def add_agent(parser: argparse.ArgumentParser, episodes: int) -> None:
    """For the commands that play a run's agent."""
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a run folder, finished or not")
    add("--episodes", type=int, default=episodes, metavar="N", help=f"whole episodes (default: {episodes})")
    add("--seed", type=int, metavar="N", help="default: one derived from the run's, and new to the agent")
    add("--max-game-steps", type=int, metavar="N", help="cut an episode at this length (default: 27,000)")
    add("--best", action="store_true", help="use the best model of --eval-every, not the newest")
    add_trust(parser)
    add_json(parser)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="run the code that a run or a model names or holds"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def check_sb3_extra() -> None:
    """Nothing that is installed is imported, so that a mistyped flag is still refused at once."""
    with user_errors():
        for package in _SB3_EXTRA:
            check_installed(package, "sb3")


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise CommandError(f"{flag} must be from {low} to {high:,}, not {value}.")


def check_agent(arguments: argparse.Namespace) -> None:
    check_range("--episodes", arguments.episodes, 1, RANGES["eval_episodes"][1])
    check_range("--max-game-steps", arguments.max_game_steps, *RANGES["steps"])
    check_range("--seed", arguments.seed, *RANGES["seed"])


def check_suffix(flag: str, path: Path | None, *suffixes: str) -> None:
    """This also keeps a mistyped command from writing a picture over a snapshot or a model."""
    if path is not None and (path.suffix.lower() not in suffixes or path.is_dir()):
        raise CommandError(f"{flag} needs the name of a {' or '.join(suffixes)} file, not {path}.")
