"""Prioritized replay around an SB3 algorithm's own `train`, which runs unchanged.

SB3's losses are means over the batch, so weighting a transition's loss is the same as scaling the gradient
that reaches its predicted value. Hooks on the value networks do that, and see the TD errors on the way.
"""

import io
import pathlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer, PrioritizedSamples

EPSILON = 1e-6  # added to every error, so that a transition that is predicted exactly can still be drawn


class Replay:
    """Stands in for the buffer during `train`, and keeps the current gradient step's batch and errors."""

    batch: PrioritizedSamples

    def __init__(self, buffer: CompressedReplayBuffer) -> None:
        self._buffer = buffer
        self.errors: list[th.Tensor] = []  # absolute TD errors, from each network that learns values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:
        self.finish_step()
        self.batch = self._buffer.sample(batch_size, env)
        return self.batch

    def weigh(self, gradient: th.Tensor) -> th.Tensor:
        return gradient * self.batch.weights.reshape(-1, *[1] * (gradient.ndim - 1))

    def finish_step(self) -> None:
        if self.errors:
            self._buffer.update_priorities(self.batch.indices, th.stack(self.errors).mean(0) + EPSILON)
            self.errors = []


Watchers = dict[th.nn.Module, Callable[[Any], None]]


class Prioritized(OffPolicyAlgorithm):
    """A mixin that is listed before the SB3 algorithm. Subclasses implement `_watchers`."""

    def _watchers(self, replay: Replay) -> Watchers:
        """What to call with each network's output, to weigh its gradient and fill `replay.errors`."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        if self.replay_buffer_class is None:
            is_dict = isinstance(self.observation_space, spaces.Dict)
            self.replay_buffer_class = CompressedDictReplayBuffer if is_dict else CompressedReplayBuffer
        if not issubclass(self.replay_buffer_class, CompressedReplayBuffer):
            raise ValueError(
                f"{type(self).__name__} needs a buffer with priorities, which "
                f"{self.replay_buffer_class.__name__} lacks. Pass replay_buffer_class=None."
            )
        given = self.replay_buffer_kwargs
        n_steps = given.get("n_steps", 1) if self.n_steps == 1 else self.n_steps
        self.replay_buffer_kwargs = {"prioritized": True, "n_steps": n_steps} | given
        self.n_steps = 1  # or SB3 would warn, wrongly, that a custom buffer ignores n_steps
        try:
            super()._setup_model()
        finally:
            # What was filled in is not saved with the model, so `load(path, n_steps=...)` reaches the buffer.
            self.replay_buffer_kwargs = given
            self.n_steps = n_steps
        self._suitable(self.replay_buffer)

    def _suitable(self, buffer: Any) -> CompressedReplayBuffer:
        if not (isinstance(buffer, CompressedReplayBuffer) and buffer.prioritized):
            raise ValueError(
                f"{type(self).__name__} needs a buffer with priorities, and this {type(buffer).__name__} has "
                "none. Build it with prioritized=True; replaybank.from_sb3 takes that argument too."
            )
        if buffer.n_steps != self.n_steps or (self.n_steps > 1 and buffer.gamma != self.gamma):
            raise ValueError(
                f"The model has n_steps={self.n_steps} and gamma={self.gamma}, but its buffer has "
                f"n_steps={buffer.n_steps} and gamma={buffer.gamma}. Give both the same values."
            )
        return buffer

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """As in SB3. If the buffer in the file does not suit the model, the model keeps the one it has."""
        before = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self._suitable(self.replay_buffer)
        except Exception:
            self.replay_buffer = before
            raise

    def beta_schedule(self, progress_remaining: float) -> float:
        """The exponent of the importance weights at a point of training.

        :param progress_remaining: from 1 at the start to 0 at the end, as in SB3's schedules
        :returns: `beta`, which increases linearly to 1
        """
        first = self._suitable(self.replay_buffer)._initial_beta
        return first + (1 - first) * min(max(1 - progress_remaining, 0.0), 1.0)

    def train(self, *args: Any, **kwargs: Any) -> None:
        buffer = self._suitable(self.replay_buffer)
        buffer.beta = self.beta_schedule(self._current_progress_remaining)
        replay = Replay(buffer)
        with ExitStack() as undo:
            for network, watch in self._watchers(replay).items():
                undo.enter_context(network.register_forward_hook(lambda _, __, out, watch=watch: watch(out)))
            undo.callback(setattr, self, "replay_buffer", buffer)
            self.replay_buffer = replay  # type: ignore[assignment]
            super().train(*args, **kwargs)
        replay.finish_step()
        self.logger.record("train/beta", buffer.beta)


def watch_q_learning(
    replay: Replay,
    online: th.nn.Module,
    target: th.nn.Module,
    gamma: float,
    q_values: Callable[[th.Tensor], th.Tensor],
) -> Watchers:
    """For a pair of networks whose outputs `q_values` turns into one value for each action."""
    seen: dict[th.nn.Module, th.Tensor] = {}

    def see_online(output: th.Tensor) -> None:
        if output.requires_grad:
            seen[online] = output.detach()
            output.register_hook(see_gradient)

    def see_target(output: th.Tensor) -> None:
        seen[target] = output

    def see_gradient(gradient: th.Tensor) -> th.Tensor:
        batch = replay.batch
        discounts = gamma if batch.discounts is None else batch.discounts
        wanted = batch.rewards + (1 - batch.dones) * discounts * q_values(seen[target]).amax(1, keepdim=True)
        replay.errors.append((wanted - q_values(seen[online]).gather(1, batch.actions.long())).abs())
        return replay.weigh(gradient)

    return {online: see_online, target: see_target}
