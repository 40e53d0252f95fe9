"""Drawing a batch as SB3 does, and handing it over as SB3's tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.bank.arguments import Size
from replaybank.bank.ring import Ring
from replaybank.buffers import compat, tensors
from replaybank.buffers.observations import Observations, leaves_observations
from replaybank.sampling.windows import Windows

_ONE_ENV = np.zeros(0, np.int64)


class PrioritizedSamples(NamedTuple):
    """SB3's samples, with importance weights and the indices that `update_priorities` takes."""

    observations: Any
    actions: th.Tensor
    next_observations: Any
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None
    weights: th.Tensor
    indices: np.ndarray


def draw_rows(buffer: Any, batch_size: int) -> np.ndarray:
    """The same numbers as SB3 takes from NumPy's global generator."""
    rows, size, full = buffer.buffer_size, Size(batch_size), buffer.full
    if full and buffer.optimize_memory_usage:  # the observations of the row at `pos` are already overwritten
        return (np.random.randint(1, rows, size, np.int64) + buffer.pos) % rows
    return np.random.randint(0, rows if full else buffer.pos, size, np.int64)


def draw_envs(n_envs: int, batch_size: int) -> np.ndarray:
    """SB3's second draw, which takes nothing from the generator if there is one environment."""
    return _ONE_ENV if n_envs == 1 else np.random.randint(0, n_envs, Size(batch_size), np.int64)


def begin(
    buffer: Any,
    ring: Ring,
    stored: Observations,
    found: Windows,
    actions: np.ndarray,
    env: VecNormalize | None,
) -> Callable[[], Any]:
    """Call it under the ring's lock. It gives the function that decodes the batch, which needs no lock."""
    on_device = stored.mirrors is not None and leaves_observations(env)
    sides: list[Any] = stored.decode(found.places, buffer.device) if on_device else ring.fetch(found.places)

    def finish() -> Any:
        tensor = tensors.converter(buffer.device, stored.mirrors is not None)
        if on_device:
            obs, next_obs = sides
        else:
            obs, next_obs = stored.finish(sides)
            if env is not None:
                obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            obs, next_obs = tensors.inputs(obs, tensor), tensors.inputs(next_obs, tensor)
        if buffer.normalize_images or buffer.output_dtype == "float":
            obs, next_obs = (compat.as_floats(each, buffer.normalize_images) for each in (obs, next_obs))
        samples = ReplayBufferSamples if ring.observation.is_flat else DictReplayBufferSamples
        discounts = tensor(found.discounts) if buffer.n_steps > 1 else None
        return samples(
            obs, tensor(actions), next_obs, tensor(found.terminal), tensor(found.rewards), discounts
        )

    return finish
