"""Handing a batch over as SB3's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.buffers.observations import Sb3Observations
from replaybank.device import tensors
from replaybank.schema.tree import leaves, mapped
from replaybank.storage.base import Order, Store
from replaybank.storage.outlet import HOST, Outlet

_CPU = th.device("cpu")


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


class _SharedWithTorch(Outlet):
    """Tensors on the CPU, over the arrays themselves. The core aligns observations as torch would."""

    device = _CPU

    def fetch(self, stores: Sequence[Store], places: np.ndarray, order: Order = False) -> list[Any]:
        return [store.fetch(places, order) for store in stores]

    def finish(self, fetched: list[Any], lead: Any, arrays: list[np.ndarray], threads: int) -> Any:
        sides = [list(map(th.from_numpy, decode(threads))) for decode in fetched]
        return sides, list(map(th.from_numpy, arrays))


_ON_CPU = _SharedWithTorch()


def begin(
    buffer: Any,
    stores: Sequence[Store],
    stored: Sb3Observations,
    places: np.ndarray,
    arrays: list[np.ndarray],
    env: VecNormalize | None,
    drawn: tuple[np.ndarray, np.ndarray] | None,
    threads: int,
) -> Callable[[], Any]:
    """Call it under the ring's lock. It gives the function that decodes the batch, which needs no lock.

    `arrays` are the actions, dones, rewards and any discounts. `drawn` has the weights and indices of a batch
    that was drawn by priority.
    """
    # If `env` changes observations, only NumPy's arithmetic gives SB3's bits.
    is_raw = env is None or (type(env) is VecNormalize and not env.norm_obs)
    outlet = stored.outlet or (
        _ON_CPU if is_raw and buffer.device == _CPU else tensors.default_outlet(buffer.device)
    )
    fetched = (outlet if is_raw else HOST).fetch(stores, places)
    has_discounts = len(arrays) > 3
    if drawn is not None:
        arrays.append(drawn[0])

    def finish() -> Any:
        if is_raw:
            decoded, sent = outlet.finish(fetched, None, arrays, threads)
            obs, next_obs = decoded[0] if stored.is_one_array else stored.sides(decoded)
        else:
            assert env is not None
            sides = tuple(map(env.normalize_obs, stored.sides(HOST.finish(fetched, None, [], threads)[0])))
            sent = outlet.finish([], None, [*arrays, *leaves(sides)], 1)[1]
            obs, next_obs = mapped(lambda _: sent.pop(len(arrays)), sides)
        if stored.outlet is not None and outlet.device != tensors.default_outlet(buffer.device).device:
            obs, next_obs, *sent = tensors.moved((obs, next_obs, *sent), buffer.device)
        if buffer.normalize_images or buffer.output_dtype == "float":
            obs, next_obs = tensors.as_floats((obs, next_obs), buffer.normalize_images)
        actions, dones, rewards, *others = sent
        discounts = others[0] if has_discounts else None
        if drawn is not None:
            return PrioritizedSamples(obs, actions, next_obs, dones, rewards, discounts, others[-1], drawn[1])
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return samples(obs, actions, next_obs, dones, rewards, discounts)

    return finish
