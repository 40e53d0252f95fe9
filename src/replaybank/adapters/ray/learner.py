"""The learner's side of training: SB3's off-policy `learn()`, with its steps taken from workers' runs."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.adapters.ray.policies import normalization_of
from replaybank.adapters.ray.wire import Run
from replaybank.agent.learners import OffPolicyLearner
from replaybank.collection.sink import Sink
from replaybank.collection.step import Step


class RunLearner(OffPolicyLearner):
    """Stores one step at a time and trains between steps, so the ratio holds however fast runs arrive."""

    callback: BaseCallback

    def __init__(
        self,
        model: Any,
        steps: int,
        reset: bool,
        log_interval: int | None,
        sink: Sink,
        samples_per_insert: float | None,
    ) -> None:
        super().__init__(model, steps, reset, log_interval or math.inf)  # as in SB3, None never logs
        self._sink = sink
        self._samples_per_insert = samples_per_insert
        self._owed_samples = 0.0
        self._normalize = normalization_of(self.model)
        self._discounted_returns: dict[int, np.ndarray] = {}  # `VecNormalize.returns`, for each worker

    def take(self, worker: int, run: Run) -> bool:
        """Learn from one run. Returns False if the callback stopped the training."""
        try:
            return all(self._take_step(worker, step) for step in run.steps())
        finally:
            self._sink.end_run()

    def _take_step(self, worker: int, step: Step) -> bool:
        model, callback = self.model, self.callback
        if self.rollout_steps == 0:
            model.policy.set_training_mode(False)
            callback.on_rollout_start()
        self._count(step)  # type: ignore[arg-type]
        callback.update_locals(
            {
                "new_obs": step.next_obs,
                "actions": step.actions,
                "rewards": step.rewards,
                "dones": step.dones,
                "infos": step.infos,
                "worker": worker,
            }
        )
        if not callback.on_step():
            return False
        self._sink.write(step)
        if self._normalize is not None and self._normalize.training:
            self._update_statistics(self._normalize, worker, step)
        self._advance_schedules()
        model._on_step()
        self._end_episodes(step.dones)
        wants_more = should_collect_more_steps(model.train_freq, self.rollout_steps, self.rollout_episodes)
        if not wants_more or model.num_timesteps >= self.total:
            callback.on_rollout_end()
            self._train()
        return True

    def _train(self) -> None:
        model, inserts = self.model, self.rollout_steps * self.model.n_envs
        self.rollout_steps = self.rollout_episodes = 0
        if model.num_timesteps <= model.learning_starts:
            return
        if self._samples_per_insert is None:
            steps = model.gradient_steps if model.gradient_steps >= 0 else inserts
        else:
            owed = self._owed_samples + inserts * self._samples_per_insert
            steps, self._owed_samples = divmod(owed, model.batch_size)
        if steps:
            model.train(batch_size=model.batch_size, gradient_steps=int(steps))

    def _update_statistics(self, normalize: VecNormalize, worker: int, step: Step) -> None:
        """What `VecNormalize.step_wait` would have done. The workers' own statistics never move."""
        if normalize.norm_obs:
            obs = step.obs
            if isinstance(normalize.obs_rms, dict):
                for key, statistics in normalize.obs_rms.items():
                    statistics.update(obs[key])
            else:
                normalize.obs_rms.update(obs)
        returns = self._discounted_returns.get(worker, 0.0) * normalize.gamma + step.rewards
        normalize.ret_rms.update(returns)
        self._discounted_returns[worker] = np.where(step.dones, 0.0, returns)
