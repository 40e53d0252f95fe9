"""One run, from its settings to a saved and scored model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm import tqdm

from replaybank._files import leftovers, replacing
from replaybank.collection import MAX_GAME_STEPS
from replaybank.envs.games import is_atari
from replaybank.evaluation import eval_model
from replaybank.runs import building, files, recipes
from replaybank.runs.callbacks import BufferLog, ExactSteps, ProgressBar, buffer_of
from replaybank.runs.checkpoints import ResumeCallback
from replaybank.runs.folder import RunFolder
from replaybank.runs.logs import open_logger
from replaybank.runs.settings import Settings

_LEAST_LOG_ROWS, _MOST_STEPS_A_ROW = 20, 5000
_MOST_EVAL_ENVS = 8
# A short run's policy may be stuck, so its games are cut off at the run's own length, but not before this.
_LEAST_GAME_STEPS = 3000


@dataclass
class Run:
    """A run that is ready to train. `start` and `resume` make one."""

    settings: Settings
    folder: RunFolder
    model: BaseAlgorithm
    checkpoints: ResumeCallback

    @property
    def buffer(self) -> Any:
        return buffer_of(self.model)

    def train(self, learn: Callable[..., object] | None = None) -> None:
        """Take the steps that are left, the warm-up among them, and save the model.

        `learn` stands in for `model.learn`, where the steps are played elsewhere.
        """
        assert self.settings.steps
        total, done = self.settings.steps, self.model.num_timesteps
        if done < total:
            with tqdm(
                total=total, initial=done, unit="step", disable=None, leave=False, smoothing=0.02
            ) as bar:
                log = BufferLog(min(max(total // _LEAST_LOG_ROWS, 1), _MOST_STEPS_A_ROW))
                # The checkpoints come last, because they end `learn` by raising after a signal.
                callbacks = [log, ProgressBar(bar), self.checkpoints]
                if learn is None and self.settings.algo != "ppo":
                    callbacks.insert(0, ExactSteps())
                learn = learn or self.model.learn
                learn(total - done, callbacks, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
        with replacing(self.folder.model) as partial, partial.open("wb") as file:
            self.model.save(file)

    def evaluate(self) -> list[float]:
        """Score whole games in environments of their own, and record the result."""
        settings, scores = self.settings, list[float]()
        assert settings.env_id and settings.steps and settings.n_envs and settings.seed is not None
        if games := settings.eval_episodes:
            seed = settings.seed + settings.n_envs
            scores, _ = eval_model(
                games,
                building.build_env(settings, min(games, _MOST_EVAL_ENVS), seed),
                self.model,
                deterministic=not is_atari(
                    settings.env_id
                ),  # A deterministic Atari policy can loop for ever.
                max_game_steps=min(max(settings.steps, _LEAST_GAME_STEPS), MAX_GAME_STEPS),
            )
        self.folder.write_result(self.model.num_timesteps, scores)
        return scores


def _open(stack: ExitStack, settings: Settings, folder: RunFolder, model: BaseAlgorithm) -> Run:
    assert settings.checkpoint_every
    for path in leftovers(folder.path):
        path.unlink()
    checkpoints = stack.enter_context(ResumeCallback(folder.checkpoints, settings.checkpoint_every))
    model.set_logger(stack.enter_context(closing(open_logger(folder, checkpoints.restore(model)))))
    return Run(settings, folder, model, checkpoints)


@contextmanager
def start(settings: Settings, out: Path | None) -> Iterator[Run]:
    """A new run, in `out` or in a new folder of ./runs. One that is refused leaves nothing on the disk."""
    if out is not None:
        RunFolder(out).check_unused()
    settings = building.complete(settings)
    assert settings.device and settings.n_envs
    building.check_device(settings.device)
    with ExitStack() as stack:
        env = stack.enter_context(closing(building.build_env(settings, settings.n_envs, settings.seed)))
        hyperparameters = recipes.hyperparameters(settings, env.observation_space)
        model = building.build_model(settings, hyperparameters, env)
        folder = RunFolder.numbered(Path("runs"), settings) if out is None else RunFolder(out)
        stack.enter_context(files.FolderLock(folder.path))
        folder.check_unused()  # Another process may have come first.
        folder.write_record(settings, hyperparameters)
        yield _open(stack, settings, folder, model)


@contextmanager
def resume(path: Path, changes: Settings) -> Iterator[Run]:
    """The run in `path`, at its newest checkpoint, or at its beginning if it has none."""
    folder = RunFolder(path)
    folder.read_record()  # before a lock file is put in a folder that may not be ours
    with ExitStack() as stack:
        stack.enter_context(files.FolderLock(path))
        stored, hyperparameters = folder.read_record()
        settings = stored.resumed_with(changes)
        assert stored.steps and settings.steps and settings.device and settings.n_envs
        if settings.steps < min(stored.steps, done := folder.saved_steps()):
            raise ValueError(f"--steps counts the whole run, which has already taken {done:,}. Ask for more.")
        hyperparameters = recipes.for_new_length(hyperparameters, stored.steps, settings.steps)
        building.check_device(settings.device)
        env = stack.enter_context(closing(building.build_env(settings, settings.n_envs, settings.seed)))
        run = _open(stack, settings, folder, building.build_model(settings, hyperparameters, env))
        if settings != stored:
            folder.write_record(settings, hyperparameters)
        yield run
