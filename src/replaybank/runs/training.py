"""One run, from its settings to a saved and scored model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm import tqdm

from replaybank._files import remove_leftovers, replacing
from replaybank.disk.folder import refuse_unless_new
from replaybank.runs import building, environments, files, logs
from replaybank.runs.callbacks import BufferLog, ExactSteps, ProgressBar, buffer_of
from replaybank.runs.checkpoints import store
from replaybank.runs.checkpoints.callback import ResumeCallback
from replaybank.runs.config import arguments, presets, request, values
from replaybank.runs.config.settings import Settings, unchangeable
from replaybank.runs.folder import RunFolder, refuse_links
from replaybank.runs.policies import scoring
from replaybank.runs.policies.saved_policy import SavedPolicy

_LEAST_LOG_ROWS = 20
_MOST_STEPS_A_ROW = 5000


@dataclass
class Run:
    """A run that is ready to train. `start` and `resume` make one."""

    settings: Settings
    policy: str
    folder: RunFolder
    model: BaseAlgorithm
    checkpoints: ResumeCallback
    evaluation: scoring.PeriodicEvaluation | None

    @property
    def buffer(self) -> Any:
        return buffer_of(self.model)

    def train(self, learn: Callable[..., object] | None = None) -> None:
        """Take the steps that are left, the warm-up among them, and save the model.

        `learn` stands in for `model.learn`, where the steps are played elsewhere.
        """
        assert self.settings.steps
        total = self.settings.steps
        done = self.model.num_timesteps
        if done < total:
            with tqdm(
                total=total, initial=done, unit="step", disable=None, leave=False, smoothing=0.02
            ) as bar:
                log = BufferLog(min(max(total // _LEAST_LOG_ROWS, 1), _MOST_STEPS_A_ROW))
                # The checkpoints come last, because they end `learn` by raising after a signal.
                callbacks = [log, ProgressBar(bar), *filter(None, [self.evaluation]), self.checkpoints]
                if learn is None and self.settings.algo != "ppo":
                    callbacks.insert(0, ExactSteps())
                learn = learn or self.model.learn
                try:
                    learn(total - done, callbacks, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
                except ValueError:  # which is how PyTorch's distributions report NaN
                    self._refuse_diverged()
                    raise
        self._refuse_diverged()
        with replacing(self.folder.model) as partial, partial.open("wb") as file:
            self.model.save(file)

    def _refuse_diverged(self) -> None:
        if not all(weights.isfinite().all() for weights in self.model.policy.parameters()):
            raise FloatingPointError(
                "Training diverged: the weights are no longer finite. Try a lower learning_rate, "
                "and check the environment for NaN."
            )

    def evaluate(self) -> list[float]:
        """Score full episodes in environments of their own, and record the result."""
        settings = self.settings
        steps = self.model.num_timesteps
        scores: list[float] = []
        if settings.eval_episodes:
            agent = SavedPolicy.of(self.model)
            seed = scoring.evaluation_seed(settings)
            scores = scoring.score(settings, agent, settings.eval_episodes, seed)
            (logged,) = logs.read_curves(self.folder.evaluations, logs.EVAL_SCORE)
            if self.evaluation and steps not in dict(logged):
                self.evaluation.record(self.model, scores)
        self.folder.write_result(steps, scores)
        return scores


def _open(stack: ExitStack, settings: Settings, policy: str, folder: RunFolder, model: BaseAlgorithm) -> Run:
    assert settings.checkpoint_every
    remove_leftovers(folder.path)
    checkpoints = stack.enter_context(ResumeCallback(folder.checkpoints, settings.checkpoint_every))
    steps = checkpoints.restore(model)
    evaluation = None
    if settings.buffer_directory:
        stack.callback(buffer_of(model).bank.close)
    model.set_logger(stack.enter_context(closing(logs.open_logger(folder, steps))))
    if settings.eval_every:
        folder.read_best()  # so that a damaged file stops the run now, and not hours later
        log = logs.open_evaluation_log(folder, steps, model.logger)
        evaluation = scoring.PeriodicEvaluation(settings, folder, log, lambda: checkpoints.stopping)
        stack.callback(evaluation.close)
    return Run(settings, policy, folder, model, checkpoints, evaluation)


def _with_own_directory(settings: Settings, run: Path) -> Settings:
    """The buffer's folder is recorded in full, so that the run can be resumed from anywhere."""
    if settings.buffer_directory is None:
        return settings
    directory = Path(settings.buffer_directory).resolve()
    if run.resolve().is_relative_to(directory):
        raise ValueError(
            f"--buffer-directory {settings.buffer_directory} would hold the run's folder too. Give the "
            f"buffer a folder of its own, such as {Path(settings.buffer_directory, 'buffer')}."
        )
    return replace(settings, buffer_directory=str(directory))


def _training_env(stack: ExitStack, settings: Settings, hyperparameters: dict[str, Any]) -> Any:
    env = environments.build_training_env(
        settings, settings.seed, hyperparameters.get("gamma", presets.GAMMA)
    )
    return stack.enter_context(closing(env))


@contextmanager
def start(settings: Settings, given: dict[str, Any], out: Path | None) -> Iterator[Run]:
    """A new run, in `out` or in a new folder of ./runs. One that is refused leaves nothing on the disk.

    `given` are the arguments of the algorithm that replace the preset's.
    """
    if out is not None:
        RunFolder(out).check_unused()
    settings = _with_own_directory(settings, out or Path("runs"))
    if settings.buffer_directory:
        refuse_unless_new(Path(settings.buffer_directory))
    building.check_device(settings.device or "auto")
    settings, given = building.complete_request(settings, given)
    with ExitStack() as stack:
        env = _training_env(stack, settings, given)
        hyperparameters = presets.hyperparameters(settings, env.observation_space, given)
        model = building.build_model(settings, hyperparameters, env)
        if given.get("learning_starts", 0) >= (settings.steps or 0):
            warnings.warn("learning_starts is not below --steps, so nothing will be learned.", stacklevel=1)
        folder = RunFolder.numbered(Path("runs"), settings) if out is None else RunFolder(out)
        stack.enter_context(files.FolderLock(folder.path))
        folder.check_unused()  # Another process may have come first.
        folder.write_record(settings, hyperparameters)
        yield _open(stack, settings, hyperparameters["policy"], folder, model)


@contextmanager
def resume(path: Path, changes: Settings, given: dict[str, Any]) -> Iterator[Run]:
    """The run in `path`, at its newest checkpoint, or at its beginning if it has none."""
    folder = RunFolder(path)
    folder.read_record()  # before a lock file is put in a folder that may not be ours
    refuse_links(*folder.rewritten_files())
    with ExitStack() as stack:
        stack.enter_context(files.FolderLock(path))
        stored, hyperparameters = building.checked_record(folder)
        if folder.model.exists() and store.newest(folder.checkpoints) is None:
            raise ValueError(
                f"{path} has a trained model but no checkpoint, so it would start again and overwrite its "
                f"results. Put its checkpoints folder back, or delete {folder.model} to start again."
            )
        changes, given = request.resolve_n_steps(changes, str(stored.algo), given)
        settings = stored.resumed_with(changes)
        recorded = values.flattened(hyperparameters)
        if stored.buffer_directory and not changes.buffer_directory:
            settings = replace(
                settings, buffer_directory=folder.own_buffer_directory(stored.buffer_directory)
            )
        settings = _with_own_directory(settings, path)
        asked = arguments.checked(settings, values.merged(hyperparameters, given))
        for name, value in values.flattened(asked).items():
            if value != {} and (name not in recorded or value != recorded[name]):
                raise unchangeable(name, recorded.get(name))
        assert stored.steps and settings.steps
        done = folder.saved_steps()
        if settings.steps < min(stored.steps, done):
            raise ValueError(f"--steps counts the whole run, which has already taken {done:,}. Ask for more.")
        hyperparameters = presets.for_new_length(hyperparameters, stored.steps, settings.steps)
        building.check_device(str(settings.device))
        env = _training_env(stack, settings, hyperparameters)
        model = building.build_model(settings, hyperparameters, env)
        run = _open(stack, settings, hyperparameters["policy"], folder, model)
        if settings != stored or settings.buffer_directory:
            folder.write_record(settings, hyperparameters)
        yield run
