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
from replaybank.device.torch_backend import aligned_tensor
from replaybank.sampling.windows import Windows
from replaybank.schema.tree import leaves, mapped
from replaybank.storage.outlet import HOST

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
    drawn: tuple[np.ndarray, np.ndarray] | None = None,
) -> Callable[[], Any]:
    """Call it under the ring's lock. It gives the function that decodes the batch, which needs no lock.

    `drawn` has the weights and indices of a batch that was drawn by priority.
    """
    if (
        env is None and stored.is_one_array and stored.outlet is None and tensors.are_as_stored(buffer)
    ):  # the usual case, with the fewest calls
        pending = ring.stores[0].fetch(found.places)

        def finish_on_host() -> Any:
            obs, next_obs = pending(ring.threads)
            tensor, aligned = th.from_numpy, th.from_numpy if obs.dtype.char != "f" else aligned_tensor
            discounts = tensor(found.discounts) if buffer.n_steps > 1 else None
            parts = (
                aligned(obs),
                tensor(actions),
                aligned(next_obs),
                tensor(found.terminal),
                tensor(found.rewards),
            )
            if drawn is None:
                return ReplayBufferSamples(*parts, discounts)
            return PrioritizedSamples(*parts, discounts, tensor(drawn[0]), drawn[1])

        return finish_on_host
    outlet, is_raw = stored.outlet or tensors.default_outlet(buffer.device), leaves_observations(env)
    fetched = (outlet if is_raw else HOST).fetch(ring.stores, found.places)
    arrays = [actions, found.terminal, found.rewards]
    if buffer.n_steps > 1:
        arrays.append(found.discounts)
    if drawn is not None:
        arrays.append(drawn[0])

    def finish() -> Any:
        if is_raw:
            decoded, sent = outlet.finish(fetched, None, arrays, ring.threads)
            obs, next_obs = stored.sides(decoded)
        else:
            assert env is not None
            sides = tuple(
                map(env.normalize_obs, stored.sides(HOST.finish(fetched, None, [], ring.threads)[0]))
            )
            sent = outlet.finish([], None, [*arrays, *leaves(sides)], 1)[1]
            obs, next_obs = mapped(lambda _: sent.pop(len(arrays)), sides)
        if stored.outlet is not None and outlet.device != tensors.default_outlet(buffer.device).device:
            obs, next_obs, *sent = tensors.moved((obs, next_obs, *sent), buffer.device)
        if buffer.normalize_images or buffer.output_dtype == "float":
            obs, next_obs = (compat.as_floats(each, buffer.normalize_images) for each in (obs, next_obs))
        discounts = sent[3] if buffer.n_steps > 1 else None
        if drawn is not None:
            return PrioritizedSamples(obs, sent[0], next_obs, sent[1], sent[2], discounts, sent[-1], drawn[1])
        samples = ReplayBufferSamples if ring.observation.is_flat else DictReplayBufferSamples
        return samples(obs, sent[0], next_obs, sent[1], sent[2], discounts)

    return finish
