"""`ResumeCallback`: checkpoints for any SB3 script, and resuming from them."""

import os
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from replaybank._arguments import whole_number
from replaybank._files import remove_leftovers
from replaybank.envs.supervised import WorkerError
from replaybank.runs.checkpoints import model_state, saved_buffer, store
from replaybank.runs.files import FolderLock
from replaybank.runs.signals import StopSignals

__all__ = ["ResumeCallback"]


class ResumeCallback(BaseCallback):
    """Saves an SB3 or SBX model, its replay buffer and `VecNormalize` as one checkpoint, and restores them.

    Inside a `with` block, Ctrl-C and SIGTERM also save a checkpoint before they end `learn`.

    :param folder: holds the newest checkpoint
    :param every: environment steps between checkpoints. One more is saved when `learn` ends.
    :raises ValueError: if `every` is not a whole number above 0

    Example::

        with ResumeCallback("checkpoints", every=50) as checkpoints:
            done = checkpoints.restore(model)
            model.learn(100 - done, checkpoints, reset_num_timesteps=False)
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 100_000) -> None:
        super().__init__()
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.every = whole_number("every", every, 1)
        self._lock = FolderLock(self.folder)
        self._signals = StopSignals()
        self._own: Path | None = None  # the checkpoint that the model descends from
        self._training = False
        self._checked_at = 0
        self._rollout_began: int | None = None  # None between rollouts

    @property
    def stopping(self) -> bool:
        """Whether Ctrl-C or SIGTERM has arrived, so that a slow callback can let the checkpoint be saved."""
        return self._signals.pending is not None

    def restore(self, model: BaseAlgorithm) -> int:
        """Put the newest checkpoint, if there is one, into a model that was built as the saved one was.

        :param model: a new model, whose weights, counters and replay buffer are replaced. If the buffer has a
            `directory`, that folder is rolled back to the checkpoint.
        :returns: the steps that the model has taken
        :raises ValueError: if the checkpoint is damaged or does not fit. The model is left as it was.
        """
        with self._lock:
            newest = store.newest(self.folder)
            if newest is not None:
                model_state.restore(model, newest)
            else:
                saved_buffer.begin(model, self.folder)
            store.tidy(self.folder)
            remove_leftovers(self.folder)
            self._own = newest
        return model.num_timesteps

    def save(self, model: BaseAlgorithm) -> Path:
        """Save a checkpoint now, from outside `learn`. A step is saved only once.

        :param model: the model to save
        :returns: the checkpoint's folder
        :raises FileExistsError: if the folder holds a checkpoint that was not restored into this model
        """
        with self._lock:
            self._refuse_to_overwrite(model)
            if self._own is None or store.steps_of(self._own) < model.num_timesteps:
                with store.writing(self.folder, model.num_timesteps) as partial:
                    model_state.write(model, partial)
                self._own = store.newest(self.folder)
        assert self._own is not None
        return self._own

    def _refuse_to_overwrite(self, model: BaseAlgorithm) -> None:
        newest = store.newest(self.folder)
        if newest is not None and newest != self._own:
            raise FileExistsError(
                f"{self.folder} holds a checkpoint that this model did not come from. Call restore(model) "
                "to go on from it, or use another folder."
            )
        if newest is not None and model.num_timesteps < store.steps_of(newest):
            raise ValueError(
                f"The checkpoint is at step {store.steps_of(newest):,}, but the model is back at "
                f"{model.num_timesteps:,}. Pass reset_num_timesteps=False to learn()."
            )

    def __enter__(self) -> "ResumeCallback":
        self._lock.acquire()
        self._signals.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # A terminal or a scheduler signals the environments' processes too, so the step fails.
            if self._signals.pending and isinstance(error, WorkerError | EOFError | ConnectionError):
                self._finish(uncounted=0)
        finally:
            self._end_training()
            self._signals.uninstall()
            self._lock.release()

    def _on_training_start(self) -> None:
        self._end_training()
        with self._lock:
            self._refuse_to_overwrite(self.model)
            self._lock.acquire()
        self._training = True
        self._checked_at = self.model.num_timesteps
        self._rollout_began = None
        self._signals.hold()

    def _on_rollout_start(self) -> None:
        # SB3 calls `on_step` before it stores the step, and `on_rollout_end` before it trains. Only here has
        # every step that was counted also been stored and learnt from.
        steps = self.model.num_timesteps
        self._rollout_began = steps
        if steps // self.every > self._checked_at // self.every:
            self.save(self.model)
        self._checked_at = steps

    def _on_step(self) -> bool:
        return not self.stopping

    def _on_rollout_end(self) -> None:
        self._rollout_began = None

    def _on_training_end(self) -> None:
        self._finish(uncounted=self.model.n_envs)

    def _finish(self, uncounted: int) -> None:
        """Save, leaving out what a stop in mid-rollout has lost: its last step, or an on-policy rollout."""
        counted = self.model.num_timesteps
        if self._rollout_began is not None:
            on_policy = isinstance(self.model, OnPolicyAlgorithm)
            self.model.num_timesteps = self._rollout_began if on_policy else counted - uncounted
        try:
            self.save(self.model)
        finally:
            self.model.num_timesteps = counted
            self._end_training()
        self._signals.let_through()

    def _end_training(self) -> None:
        if self._training:
            self._training = False
            self._lock.release()
