"""`replaybank train`."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaybank._extras import require
from replaybank.cli import display, options, user_code
from replaybank.cli.collect import start_workers
from replaybank.cli.display import CommandError, user_errors
from replaybank.runs.config.settings import ALGORITHMS, Settings
from replaybank.runs.folder import RunFolder
from replaybank.runs.reports.memory import MemoryUse

if TYPE_CHECKING:
    from replaybank.runs.training import Run


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train an agent, score it and save it",
        description="Train an SB3 agent on a compressed buffer, score it and save it. Ctrl-C saves too.",
        epilog="Example: replaybank train Pendulum-v1 --pixels --resize 64 --frame-stack 3 --set gamma=0.98",
    )
    parser.set_defaults(run=run)
    options.add_environment(parser)

    add = parser.add_argument_group("algorithm").add_argument
    add("--algo", type=str.lower, choices=ALGORITHMS, help="default: the first that fits of dqn, sac and ppo")
    add(
        "--policy",
        help="MlpPolicy, CnnPolicy, MultiInputPolicy or MODULE:NAME (default: by the observations)",
    )
    add(
        "--set",
        action="append",
        metavar="NAME=VALUE",
        help="an argument of the algorithm, such as gamma=0.9 or policy_kwargs.net_arch=[64]; repeatable",
    )
    add("--config", type=Path, metavar="FILE", help="the same in a YAML file, which may be rl-zoo3's")
    add("--steps", type=int, metavar="N", help="steps in all (default: 10,000,000 on Atari, else 100,000)")
    add("--buffer-size", type=int, metavar="N", help="transitions in the replay buffer (default: 1,000,000)")
    add("--n-steps", type=int, metavar="N", help="learn from N-step returns (default: 1)")
    add("--prioritized", action="store_true", default=None, help="use prioritized replay")
    add("--n-envs", type=int, metavar="N", help="environments that step together (default: 1, or 8 for ppo)")
    add("--seed", type=int, metavar="N", help="default: a random one, which is shown and recorded")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="where the networks run: auto (the default), cpu, cuda, cuda:1, mps")
    add("--storage-device", metavar="DEVICE", help="where batches are decoded: host (the default), cuda, mps")
    add(
        "--buffer-directory",
        type=os.path.expanduser,
        metavar="DIR",
        help="keep the replay buffer on disk, in a new or empty folder",
    )
    add("--workers", type=int, metavar="N", help="Ray actors that play during training (default: 0)")
    add("--address", help=options.ADDRESS_HELP)

    results = parser.add_argument_group("results")
    add = results.add_argument
    add("--eval-episodes", type=int, metavar="N", help="whole episodes in each evaluation (default: 5)")
    add(
        "--eval-every",
        type=int,
        metavar="STEPS",
        help="also evaluate this often, and keep the best model (default: never)",
    )
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: 100,000 on Atari, else 10,000")
    where = results.add_mutually_exclusive_group().add_argument
    where("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: a new one in ./runs)")
    where("--resume", type=Path, metavar="RUN_FOLDER", help="continue from this run's last checkpoint")
    options.add_trust(parser)
    options.add_json(parser)


def _request(arguments: argparse.Namespace) -> tuple[Settings, dict[str, Any]]:
    """The settings and the algorithm's arguments that were asked for."""
    from replaybank.runs.config import request

    recorded = RunFolder(arguments.resume).read_record()[0] if arguments.resume else Settings()
    flags = options.settings_flags(arguments) | {"policy": arguments.policy}
    settings, given = request.combine(flags, arguments.set or (), arguments.config, recorded.env_id)
    if not (settings.env_id or recorded.env_id):
        raise CommandError("Give an ENV_ID, such as PongNoFrameskip-v4, or --resume RUN_FOLDER.")
    if recorded.workers if settings.workers is None else settings.workers:
        require("ray", "ray")
    elif arguments.address is not None:
        raise CommandError("--address says where workers run. Give --workers N too, or leave it out.")
    return settings, given


def run(arguments: argparse.Namespace) -> None:
    options.check_sb3_extra()
    started = None
    try:
        # Once training is under way, other errors are the environment's or ours, and keep their traceback.
        with user_errors(FloatingPointError), ExitStack() as stack:
            with display.stdout_kept_for_json(arguments.json):
                with user_errors(ValueError):
                    started = stack.enter_context(_open(arguments))
                _announce(started)
                _train(started, arguments.address)
                scores = started.evaluate()
            _report(started, scores, arguments.json)
    except (KeyboardInterrupt, SystemExit):
        if started is not None:
            print(
                f"Stopped, with {started.folder.saved_steps():,} steps saved. To go on: "
                f"replaybank train --resume {shlex.quote(str(started.folder.path))}"
                + (f" --address {shlex.quote(arguments.address)}" if arguments.address else "")
                + (" --trust" if arguments.trust or started.folder.has_pickled_buffer() else ""),
                file=sys.stderr,
            )
        raise


@contextmanager
def _open(arguments: argparse.Namespace) -> Iterator["Run"]:
    settings, given = _request(arguments)

    from replaybank.runs import training
    from replaybank.runs.config import trust

    if arguments.resume is None:
        with user_code.importing_from_here(), training.start(settings, given, arguments.out) as started:
            trust.remember(trust.named_in(*started.folder.read_record()))
            yield started
        return
    folder = RunFolder(arguments.resume)
    if not arguments.trust and folder.has_pickled_buffer():
        raise CommandError(
            f"{folder.path} holds its buffer as a pickle, and opening one runs code. If you trust the run, "
            "add --trust."
        )
    with (
        user_code.of_run(folder, arguments.trust, settings, given),
        training.resume(folder.path, settings, given) as resumed,
    ):
        yield resumed


def _train(run: "Run", address: str | None) -> None:
    from replaybank.runs.environments import build_training_env

    settings = run.settings
    if settings.workers and run.model.num_timesteps < (settings.steps or 0):
        model: Any = run.model  # off-policy, or the settings would have been refused
        env_fn = partial(build_training_env, settings, None, model.gamma)
        with start_workers(env_fn, settings.workers, address) as workers:
            run.train(partial(workers.learn, model, progress_bar=False))  # The run shows its own.
    else:
        run.train()


def _announce(run: "Run") -> None:
    settings = run.settings
    model = run.model
    done = run.model.num_timesteps
    shape = model.observation_space.shape
    observed = f" on {' x '.join(map(str, shape))}" if shape else ""
    display.say(
        display.printable(
            f"{f'Resuming from step {done:,}:' if done else 'Training'} {type(model).__name__} on "
            f"{settings.env_id} for {settings.steps:,} steps (seed {settings.seed}, {model.device}, "
            f"{run.policy}{observed}) in {run.folder.path}"
        )
    )


def _report(run: "Run", scores: list[float], as_json: bool) -> None:
    buffer = run.buffer
    folder = run.folder
    steps = run.model.num_timesteps
    best = run.folder.read_best()
    memory = MemoryUse.of(buffer, buffer.size() * buffer.n_envs, buffer.buffer_size * buffer.n_envs)
    if as_json:
        figures: dict[str, Any] = {
            "run": str(folder.path),
            "model": str(folder.model),
            "seed": run.settings.seed,
        }
        figures |= {"steps": steps} | display.scores_for_json(scores)
        figures["best"] = best and {"score": best.score, "steps": best.steps}
        figures["best_cut_episodes"] = best and best.cut_episodes
        display.say_json(figures | asdict(memory))
        return
    rows = [("Steps", f"{steps:,}")]
    if scores:
        rows.append(("Score", display.scores(scores)))
    if best:
        score = f"{display.number(best.score)} at step {best.steps:,}{display.cut_note(best.cut_episodes)}"
        rows.append(("Best", f"{score}, in {folder.best_model}"))
    if memory.transitions:
        rows += display.memory(memory)
    if directory := run.settings.buffer_directory:
        rows.append(("On disk", f"{directory}, which the bytes above leave out"))
    display.table([*rows, ("Model", str(folder.model))])
