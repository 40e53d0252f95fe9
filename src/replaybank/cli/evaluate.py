"""`replaybank eval`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING, Any

from replaybank.cli import display, options, user_code
from replaybank.cli.display import CommandError, number, user_errors
from replaybank.runs.config.settings import Settings
from replaybank.runs.folder import RunFolder

if TYPE_CHECKING:
    from replaybank.runs.policies.saved_policy import SavedPolicy


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="score a run's agent",
        description="Play whole episodes, and show their mean score with a 95% confidence interval.",
        epilog="Example: replaybank eval runs/CartPole-v1-dqn-1 --episodes 50",
    )
    parser.set_defaults(run=run)
    options.add_agent(parser, episodes=10)


@contextmanager
def open_agent(arguments: argparse.Namespace) -> Iterator[tuple[Settings, "SavedPolicy", int]]:
    """The run's settings, its agent and the seed, from the options of `options.add_agent`."""
    options.check_agent(arguments)
    folder = RunFolder(arguments.folder)
    settings, _ = folder.read_record()
    if arguments.best and not folder.best_model.exists():
        raise CommandError(f"{folder.path} has no best model. Only a run with --eval-every keeps one.")

    from replaybank.runs.policies import policy_loading
    from replaybank.runs.policies.scoring import evaluation_seed

    seed = evaluation_seed(settings, fresh=True) if arguments.seed is None else arguments.seed
    with user_code.of_run(folder, arguments.trust):
        yield settings, policy_loading.from_run(folder, folder.best_model if arguments.best else None), seed


def model_row(agent: "SavedPolicy") -> tuple[str, str]:
    return "Model", f"{agent.name}, at step {agent.steps:,}"


def figures(agent: "SavedPolicy", seed: int, scores: list[float]) -> dict[str, Any]:
    played = {"model": agent.name, "steps": agent.steps, "seed": seed}
    return played | display.scores_for_json(scores) | {"mean": fmean(scores)}


def run(arguments: argparse.Namespace) -> None:
    options.check_sb3_extra()
    with (
        display.stdout_kept_for_json(arguments.json),
        user_errors(ValueError),
        open_agent(arguments) as (settings, agent, seed),
    ):
        from replaybank.runs.policies import scoring

        scores = scoring.score(settings, agent, arguments.episodes, seed, arguments.max_game_steps)
    interval = scoring.confidence_interval(scores)
    if arguments.json:
        display.say_json(figures(agent, seed, scores) | {"confidence_interval": interval})
        return
    bounds = "needs two episodes or more" if interval is None else " to ".join(map(number, interval))
    rows = [("Score", display.scores(scores)), ("95% interval", bounds), ("Seed", str(seed))]
    display.table([model_row(agent), *rows])
