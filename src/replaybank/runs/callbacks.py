"""What a run does while SB3 learns: it logs, shows progress, and stops at exactly the last step."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from time import perf_counter
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import safe_mean
from tqdm import tqdm


def buffer_of(model: BaseAlgorithm) -> Any:
    return model.replay_buffer if hasattr(model, "replay_buffer") else model.rollout_buffer  # type: ignore[attr-defined]


class BufferLog(BaseCallback):
    """Writes a row of the log every `every` steps, with the buffer's size and sampling time in it.

    It times the batches that training draws and draws none of its own, so it changes no result.
    """

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every = every

    def _on_training_start(self) -> None:
        self._logged_at = self.model.num_timesteps
        buffer = buffer_of(self.model)
        self._method = "get" if hasattr(buffer, "get") else "sample"
        timed = self._timed_get if self._method == "get" else self._timed_sample
        setattr(buffer, self._method, partial(timed, getattr(buffer, self._method)))

    def _timed_sample(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        batch = sample(*args, **kwargs)
        self.logger.record_mean("buffer/sample_ms", 1000 * (perf_counter() - start))
        return batch

    def _timed_get(self, get: Callable[..., Iterator[Any]], *args: Any, **kwargs: Any) -> Iterator[Any]:
        start = perf_counter()
        for batch in get(*args, **kwargs):
            self.logger.record_mean("buffer/sample_ms", 1000 * (perf_counter() - start))
            yield batch
            start = perf_counter()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        steps = self.model.num_timesteps
        if steps // self._every > self._logged_at // self._every and steps < self.model._total_timesteps:
            self._write_row()

    def _on_training_end(self) -> None:
        delattr(buffer_of(self.model), self._method)
        if self.model.num_timesteps >= self.model._total_timesteps:
            self._write_row()

    def _write_row(self) -> None:
        buffer = buffer_of(self.model)
        transitions = buffer.size() * buffer.n_envs
        nbytes = buffer.nbytes
        self.logger.record("buffer/transitions", transitions)
        self.logger.record("buffer/nbytes", nbytes)
        self.logger.record("buffer/bytes_per_transition", nbytes / max(transitions, 1))
        self.model.dump_logs()
        self._logged_at = self.model.num_timesteps


class ProgressBar(BaseCallback):
    """Shows on a terminal only."""

    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self._bar = bar

    def _on_step(self) -> bool:
        steps = self.model.num_timesteps
        if self._bar.update(min(steps, self._bar.total) - self._bar.n):  # true when it has been drawn
            warming_up = steps < getattr(self.model, "learning_starts", 0)
            self._bar.set_description_str("Warming up" if warming_up else "Training", refresh=False)
            if episodes := self.model.ep_info_buffer:
                self._bar.set_postfix_str(
                    f"score {safe_mean([each['r'] for each in episodes]):.1f}", refresh=False
                )
        return True


class ExactSteps(BaseCallback):
    """Shortens an off-policy model's last rollout, which SB3 would play out past the end of the run."""

    model: Any

    def _on_training_start(self) -> None:
        self._usual = self.model.train_freq
        self._on_rollout_end()

    def _on_rollout_start(self) -> None:
        self.model.train_freq = self._usual  # The rollout has its copy, and a saved model gets the usual one.

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        left = ceil((self.model._total_timesteps - self.model.num_timesteps) / self.model.n_envs)
        if 0 < left < self._usual.frequency and self._usual.unit == TrainFrequencyUnit.STEP:
            self.model.train_freq = TrainFreq(left, self._usual.unit)
