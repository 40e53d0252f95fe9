"""The learner's side of training: SB3's off-policy `learn()`, with steps that come from the workers."""

import math
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.adapters.ray.policies import normalization_of
from replaybank.adapters.ray.wire import Parcel
from replaybank.agent.learners import OffPolicyLearner
from replaybank.collection.loop import store
from replaybank.collection.sink import Sink
from replaybank.collection.step import Step


class Locals(UserDict[str, Any]):
    """The `locals` of a callback, in which `new_obs` is decoded only if it is read."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.next_obs if isinstance(value, Step) else value


class ParcelLearner(OffPolicyLearner):
    """Stores one step at a time and trains between steps, so the ratio holds however fast chunks arrive."""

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
        self._stopped = False
        self._normalize = normalization_of(self.model)
        self._discounted_returns: dict[int, np.ndarray] = {}  # `VecNormalize.returns`, for each worker

    def take(self, worker: int, chunk: Parcel) -> bool:
        """Learn from one chunk. Returns False if the callback stopped the training."""
        store(self._training_between(worker, chunk), [self._sink])
        return not self._stopped

    def _training_between(self, worker: int, chunk: Parcel) -> Iterator[Step]:
        """Yields each step at the point where SB3 would store it."""
        model = self.model
        callback = self.callback
        for step in chunk.steps():
            if self.rollout_steps == 0:
                model.policy.set_training_mode(False)
                callback.on_rollout_start()
            self._count(step)  # type: ignore[arg-type]
            names = ("actions", "rewards", "dones", "infos")
            callback.update_locals(
                {"new_obs": step, "worker": worker} | {name: getattr(step, name) for name in names}
            )
            if not callback.on_step():
                self._stopped = True
                return
            yield step
            if self._normalize is not None and self._normalize.training:
                self._update_statistics(self._normalize, worker, step)
            if self._finish_step(step.dones) or model.num_timesteps >= self.total:
                callback.on_rollout_end()
                self._train()

    def _gradient_steps(self, transitions: int) -> int:
        if self._samples_per_insert is None:
            return super()._gradient_steps(transitions)
        owed = self._owed_samples + transitions * self._samples_per_insert
        steps, self._owed_samples = divmod(owed, self.model.batch_size)
        return int(steps)

    def _update_statistics(self, normalize: VecNormalize, worker: int, step: Step) -> None:
        """What `VecNormalize.step_wait` would have done. The workers' own statistics are frozen."""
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
