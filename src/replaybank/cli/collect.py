"""`replaybank collect`."""

import argparse
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaybank.cli import display
from replaybank.cli.display import user_errors
from replaybank.runs.memory import MemoryUse
from replaybank.runs.settings import BACKENDS, MOST_WORKERS, Settings

if TYPE_CHECKING:
    from replaybank.adapters.ray import Workers

ADDRESS_HELP = "HOST:PORT of the Ray cluster to join, or auto (default: start a local Ray)"
_MOST_STEPS = 1 << 31  # that a buffer holds


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "collect",
        help="record play into a snapshot, with workers on Ray",
        description="Play in several processes or machines, and save every transition in one snapshot.",
        epilog="Example: replaybank collect ALE/Pong-v5 --workers 2 --steps 10000 --out pong.safetensors",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("env_id", metavar="ENV_ID", help="an Atari game or any other Gymnasium id")
    add("--workers", type=int, default=1, metavar="N", help="Ray actors that play (default: 1)")
    add("--steps", type=int, required=True, metavar="N", help="transitions in all")
    add("--out", type=Path, required=True, metavar="FILE", help="the snapshot, which must not exist yet")
    add("--model", type=Path, metavar="FILE", help="an SB3 model that you trust (default: random actions)")
    add("--deterministic", action="store_true", help="take the model's best action, with no exploration")
    add("--address", help=ADDRESS_HELP)
    add("--backend", choices=BACKENDS, help="what runs an Atari game (default: ale)")
    add("--seed", type=int, metavar="N", help="default: a random one, which is shown")


def run(arguments: argparse.Namespace) -> None:
    with user_errors(ValueError):
        _check(arguments)
        settings = Settings(arguments.env_id, backend=arguments.backend, seed=arguments.seed, n_envs=1)

    from gymnasium import spaces
    from gymnasium.error import Error as GymnasiumError

    from replaybank.adapters.ray.saved_policy import SavedPolicy
    from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
    from replaybank.runs import building

    steps, model = arguments.steps, None
    with user_errors(ValueError, GymnasiumError):
        settings = building.complete(settings)
        with closing(building.build_env(settings, 1, None)) as env:
            observed, actions = env.observation_space, env.action_space
        if arguments.model is not None:
            model = SavedPolicy(arguments.model)
            model.check_fits(observed, actions)
        cls = CompressedDictReplayBuffer if isinstance(observed, spaces.Dict) else CompressedReplayBuffer
        buffer = cls(steps, observed, actions, "cpu")
        arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with start_workers(settings, arguments.workers, arguments.address) as workers:
        print(
            f"Collecting {display.counted(steps, 'step')} of {settings.env_id} with "
            f"{display.counted(workers.n_workers, 'worker')} (seed {settings.seed})",
            flush=True,
        )
        scores, _ = workers.collect(
            buffer, steps, model, deterministic=arguments.deterministic, seed=settings.seed
        )
    with user_errors():
        buffer.save(arguments.out)
    rows = [("Score", display.scores(scores))] if scores else []
    display.table(
        [*rows, *display.memory(MemoryUse.of(buffer, steps, steps)), ("Snapshot", str(arguments.out))]
    )


def _check(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if not 1 <= arguments.workers <= MOST_WORKERS:
        raise ValueError(f"--workers must be from 1 to {MOST_WORKERS:,}, not {arguments.workers}.")
    if not 1 <= arguments.steps <= _MOST_STEPS:
        raise ValueError(f"--steps must be from 1 to {_MOST_STEPS:,}, not {arguments.steps}.")
    if arguments.deterministic and arguments.model is None:
        raise ValueError("--deterministic needs a --model. Without one the actions are random.")
    if out.exists():
        raise ValueError(f"{out} exists already. Remove it, or choose another --out.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"Cannot write {out}: {folder} is not a folder that you may write to.")


def start_workers(settings: Settings, n_workers: int, address: str | None) -> "Workers":
    """Workers that play the environment of `settings`."""
    from replaybank.adapters.ray import Workers
    from replaybank.runs.building import build_env

    assert settings.n_envs
    with user_errors(ValueError):
        return Workers(partial(build_env, settings, settings.n_envs, None), n_workers, address=address)
