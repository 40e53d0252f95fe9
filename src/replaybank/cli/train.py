"""`replaybank train`."""

import argparse
import shlex
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaybank._extras import require
from replaybank.cli import display
from replaybank.cli.collect import ADDRESS_HELP, start_workers
from replaybank.cli.display import CommandError, user_errors
from replaybank.runs.memory import MemoryUse
from replaybank.runs.settings import ALGORITHMS, BACKENDS, Settings

if TYPE_CHECKING:
    from replaybank.runs.training import Run


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train an agent, score it and save it",
        description="Warm a compressed buffer up, train with SB3, score whole games and save the model.",
        epilog="Ctrl-C saves a checkpoint. Example: replaybank train PongNoFrameskip-v4 --steps 5000",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("env_id", nargs="?", metavar="ENV_ID", help="an Atari game or any other Gymnasium id")
    add("--algo", choices=ALGORITHMS, help="default: dqn, or sac for continuous actions")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="environment steps in all (default: 10,000,000 on Atari, else 100,000)",
    )
    add("--buffer-size", type=int, metavar="N", help="transitions in the replay buffer (default: 1,000,000)")
    add("--n-steps", type=int, metavar="N", help="learn from N-step returns (default: 1)")
    add("--prioritized", action="store_true", default=None, help="use prioritized replay")
    add("--n-envs", type=int, metavar="N", help="environments that step together (default: 1, or 8 for ppo)")
    add("--backend", choices=BACKENDS, help="what runs an Atari game (default: ale)")
    add("--seed", type=int, metavar="N", help="default: a random one, which is shown and recorded")
    add("--device", help="where the networks run: auto (the default), cpu, cuda, cuda:1, mps")
    add("--storage-device", metavar="DEVICE", help="where batches are decoded: host (the default), cuda, mps")
    add("--eval-episodes", type=int, metavar="N", help="whole games to score at the end (default: 5)")
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: 100,000 on Atari, else 10,000")
    add(
        "--workers", type=int, metavar="N", help="Ray actors that play while this process trains (default: 0)"
    )
    add("--address", help=ADDRESS_HELP)
    where = parser.add_mutually_exclusive_group().add_argument
    where("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: a new one in ./runs)")
    where("--resume", type=Path, metavar="RUN_FOLDER", help="go on from this run's last checkpoint")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.env_id and arguments.resume is None:
        raise CommandError("Give an ENV_ID, such as PongNoFrameskip-v4, or --resume RUN_FOLDER.")
    with user_errors(ValueError):
        settings = Settings(**{name: getattr(arguments, name) for name in vars(Settings())})
        if settings.workers:
            require("ray", "ray")
        if arguments.resume is None:  # before a run folder is made
            _check_address(settings, arguments.address)

    from gymnasium.error import Error as GymnasiumError

    from replaybank.runs import training

    started = None
    try:
        # Once training is under way, other errors are the environment's or ours, and keep their traceback.
        with user_errors(), ExitStack() as stack:
            with user_errors(ValueError, GymnasiumError):
                if arguments.resume is None:
                    started = stack.enter_context(training.start(settings, arguments.out))
                else:
                    started = stack.enter_context(training.resume(arguments.resume, settings))
            _announce(started)
            _train(started, arguments.address)
            _report(started, started.evaluate())
    except (KeyboardInterrupt, SystemExit):
        if started is not None:
            print(
                f"Stopped, with {started.folder.saved_steps():,} steps saved. To go on: "
                f"replaybank train --resume {shlex.quote(str(started.folder.path))}"
                + (f" --address {shlex.quote(arguments.address)}" if arguments.address else ""),
                file=sys.stderr,
            )
        raise


def _check_address(settings: Settings, address: str | None) -> None:
    if address is not None and not settings.workers:
        raise CommandError("--address says where workers run. Give --workers N too, or leave it out.")


def _train(run: "Run", address: str | None) -> None:
    settings = run.settings
    _check_address(settings, address)
    if settings.workers and run.model.num_timesteps < (settings.steps or 0):
        with start_workers(settings, settings.workers, address) as workers:
            model: Any = run.model  # off-policy, or the settings would have been refused
            run.train(partial(workers.learn, model, progress_bar=False))  # The run shows its own.
    else:
        run.train()


def _announce(run: "Run") -> None:
    settings, done = run.settings, run.model.num_timesteps
    print(
        f"{f'Resuming from step {done:,}:' if done else 'Training'} {type(run.model).__name__} on "
        f"{settings.env_id} for {settings.steps:,} steps (seed {settings.seed}, {run.model.device}) "
        f"in {run.folder.path}",
        flush=True,
    )


def _report(run: "Run", scores: list[float]) -> None:
    buffer = run.buffer
    rows = [("Steps", f"{run.model.num_timesteps:,}")]
    if scores:
        rows.append(("Score", display.scores(scores)))
    if transitions := buffer.size() * buffer.n_envs:
        rows += display.memory(MemoryUse.of(buffer, transitions, buffer.buffer_size * buffer.n_envs))
    display.table([*rows, ("Model", str(run.folder.model))])
