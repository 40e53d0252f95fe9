"""`replaybank collect`."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaybank.cli import display, options, user_code
from replaybank.cli.display import CommandError, user_errors
from replaybank.runs.config import values
from replaybank.runs.config.settings import ENVIRONMENT, MOST_WORKERS, RANGES, Settings
from replaybank.runs.folder import RunFolder
from replaybank.runs.reports.memory import MemoryUse

if TYPE_CHECKING:
    from replaybank.adapters.ray import Workers
    from replaybank.runs.policies.saved_policy import SavedPolicy


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "collect",
        help="record play into a snapshot",
        description="Play at random or with a model, and save every transition in one snapshot.",
        epilog="Example: replaybank collect ALE/Pong-v5 --steps 10000 --out pong.safetensors",
    )
    parser.set_defaults(run=run)
    options.add_environment(parser)
    add = parser.add_argument
    add("--steps", type=int, required=True, metavar="N", help="transitions in all")
    add("--out", type=Path, required=True, metavar="FILE", help="the snapshot, which must not exist yet")
    add(
        "--model",
        type=Path,
        metavar="PATH",
        help="a run folder or an SB3 model; a run supplies its environment (default: random)",
    )
    add("--vec-normalize", type=Path, metavar="FILE", help="the saved VecNormalize of a model outside a run")
    add("--deterministic", action="store_true", help="take the model's best action, with no exploration")
    add("--workers", type=int, metavar="N", help="Ray actors that play (default: play in this process)")
    add("--address", help=options.ADDRESS_HELP)
    add("--seed", type=int, metavar="N", help="default: a random one, which is shown")
    options.add_trust(parser)
    options.add_json(parser)


def _check(arguments: argparse.Namespace) -> None:
    out = arguments.out
    options.check_range("--workers", arguments.workers, 1, MOST_WORKERS)
    options.check_range("--steps", arguments.steps, *RANGES["buffer_size"])
    if arguments.deterministic and arguments.model is None:
        raise CommandError("--deterministic needs a --model. Without one the actions are random.")
    if out.exists():
        raise CommandError(f"{out} exists already. Remove it, or choose another --out.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise CommandError(f"Cannot write {out}: {folder} is not a folder that you may write to.")


def _typed(arguments: argparse.Namespace) -> Settings:
    flags = options.settings_flags(arguments)
    return Settings(**{name: flags.get(name) for name in (*ENVIRONMENT, "seed")})


def _settings(typed: Settings, run: RunFolder | None) -> Settings:
    """The flags, over the environment of the model's run."""
    given = typed.given()
    if run is not None:
        recorded = run.read_record()[0].given()
        same = typed.env_id in (None, recorded["env_id"])
        kept = ENVIRONMENT if same else set(ENVIRONMENT) - {"backend", "env_args"}
        given = values.merged({name: recorded[name] for name in kept if name in recorded}, given)
    if "env_id" not in given:
        raise CommandError("Give an ENV_ID, such as PongNoFrameskip-v4, or a --model that is a run's.")
    return Settings(**given, n_envs=1)


def _prepare(arguments: argparse.Namespace, stack: ExitStack) -> tuple[Settings, "SavedPolicy | None", Any]:
    """The settings, the model and an empty buffer. The user's modules are found until `stack` closes."""
    run = arguments.model and RunFolder.around(arguments.model)
    if arguments.vec_normalize and (run or not arguments.model):
        raise CommandError("--vec-normalize is for a --model outside a run, since a run keeps its own.")
    typed = _typed(arguments)
    settings = _settings(typed, run)

    from gymnasium import spaces

    from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
    from replaybank.runs import building, environments
    from replaybank.runs.policies import policy_loading

    stack.enter_context(user_code.of_run(run, arguments.trust, typed))
    if run is None:
        path = arguments.model
        model = path and policy_loading.from_file(path, arguments.trust, arguments.vec_normalize)
    else:
        model = policy_loading.from_run(run, None if arguments.model.is_dir() else arguments.model)
    settings = building.complete(settings)
    if model is not None and model.takes_unmerged_frames:
        settings = replace(settings, channels_first=None)
    with closing(environments.build_env(settings, 1, None)) as env:
        observed = env.observation_space
        actions = env.action_space
    if model is not None:
        model.check_fits(observed, actions)
    cls = CompressedDictReplayBuffer if isinstance(observed, spaces.Dict) else CompressedReplayBuffer
    return settings, model, cls(arguments.steps, observed, actions, "cpu")


def _play(arguments: argparse.Namespace, settings: Settings, model: Any, buffer: Any) -> list[float]:
    from replaybank.collection import Collector, StepBudget, open_sink, play
    from replaybank.runs.environments import build_env
    from replaybank.runs.policies.scoring import seeded

    steps = arguments.steps
    seed = settings.seed
    deterministic = arguments.deterministic
    assert seed is not None
    n_workers = arguments.workers or int(arguments.address is not None)
    where = f" with {display.counted(n_workers, 'worker')}" if n_workers else ""
    announcement = f"Collecting {display.counted(steps, 'step')} of {settings.env_id}{where} (seed {seed})"
    if n_workers:
        with start_workers(partial(build_env, settings, 1, None), n_workers, arguments.address) as workers:
            display.say(announcement)
            return workers.collect(buffer, steps, model, deterministic=deterministic, seed=seed)[0]
    display.say(announcement)
    with seeded(seed), closing(build_env(settings, 1, seed)) as env:
        collector = Collector(env, model, deterministic=deterministic)
        sinks = [open_sink(buffer, collector)]
        return play(collector, StepBudget(steps), sinks, label="Collecting", seed=seed)[0]


def run(arguments: argparse.Namespace) -> None:
    options.check_sb3_extra()
    _check(arguments)
    with display.stdout_kept_for_json(arguments.json), user_errors(), ExitStack() as stack:
        with user_errors(ValueError):
            settings, model, buffer = _prepare(arguments, stack)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        scores = _play(arguments, settings, model, buffer)
        buffer.save(arguments.out)
    memory = MemoryUse.of(buffer, arguments.steps, arguments.steps)
    if arguments.json:
        figures = {"snapshot": str(arguments.out), "seed": settings.seed}
        display.say_json(figures | display.scores_for_json(scores) | asdict(memory))
    else:
        rows = [("Score", display.scores(scores))] if scores else []
        display.table([*rows, *display.memory(memory), ("Snapshot", str(arguments.out))])


def start_workers(env_fn: Callable[[], Any], n_workers: int, address: str | None) -> "Workers":
    with user_errors(ValueError):
        from replaybank.adapters.ray import Workers

        return Workers(env_fn, n_workers, address=address)
