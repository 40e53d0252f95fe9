"""The replay buffers under comparison, each at its most frugal exact settings, behind SB3's calls.

`sample` ends in channel-first tensors of observations, actions, next observations, dones and rewards.
"""

import warnings
from typing import Any

import numpy as np
import torch
import zstandard
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.streams import STACK
from replaybank import Bank, CompressedReplayBuffer


def ours(size: int, spaces: Any, n_envs: int = 1, **options: Any) -> Any:
    return CompressedReplayBuffer(size, *spaces, "cpu", n_envs, threads=1, **options)


class OurBank:
    def __init__(self, size: int, spaces: Any, n_envs: int = 1, n_steps: int = 1, **options: Any) -> None:
        self.bank = Bank(size, *spaces, n_envs=n_envs, autoreset="disabled", threads=1, **options)
        self.n_steps = n_steps
        self.truncated = np.zeros(n_envs, bool)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        self.bank.add(obs, action, reward, next_obs, done, self.truncated)

    def sample(self, batch_size: int) -> Any:
        return [torch.from_numpy(array) for array in self.bank.sample(batch_size, n_steps=self.n_steps)[:5]]


def sb3(size: int, spaces: Any, n_envs: int = 1) -> Any:
    return ReplayBuffer(size, *spaces, "cpu", n_envs)


def extra_buffers(size: int, spaces: Any, n_envs: int = 1) -> Any:
    from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

    dtypes = find_buffer_dtypes(spaces[0].shape, spaces[0].dtype.type, "zstd3")
    with warnings.catch_warnings(action="ignore"):
        return CompressedReplayBuffer(size, *spaces, "cpu", n_envs, dtypes=dtypes, compression_method="zstd3")


class Cpprb:
    """One frame a step. It wants the stack on the last axis; the tensors are views with the axes put back."""

    def __init__(self, size: int, spaces: Any) -> None:
        import cpprb

        _, height, width = spaces[0].shape
        obs = {"shape": (spaces[0].shape[0] // STACK * height, width, STACK), "dtype": spaces[0].dtype}
        fields = {"obs": obs, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
        self.buffer = cpprb.ReplayBuffer(size, fields, next_of="obs", stack_compress="obs")
        self.stacked = (STACK, -1, width)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        obs, next_obs = (x.reshape(self.stacked).transpose(1, 2, 0) for x in (obs, next_obs))
        self.buffer.add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=done)
        if done[0]:
            self.buffer.on_episode_end()

    def sample(self, batch_size: int) -> Any:
        tensors = map(torch.from_numpy, self.buffer.sample(batch_size).values())
        return [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in tensors]


class Tianshou:
    """One frame a step. This setting is not exact: it loses terminal frames, and pads by repeating."""

    def __init__(self, size: int, spaces: Any) -> None:
        from tianshou.data import Batch, ReplayBuffer

        self.batch = Batch
        self.buffer = ReplayBuffer(size, stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        obs, next_obs = (x.reshape(STACK, -1, x.shape[-1]) for x in (obs, next_obs))
        flags = {"terminated": done[0], "truncated": False}
        self.buffer.add(self.batch(obs=obs, obs_next=next_obs, act=action[0], rew=reward[0], **flags))

    def sample(self, batch_size: int) -> Any:
        batch, _ = self.buffer.sample(batch_size)
        return [torch.from_numpy(batch[key]) for key in ("obs", "act", "obs_next", "terminated", "rew")]


class TorchRL:
    """Its compressed storage under zstd level 3, with both observations in one item so that they share."""

    def __init__(self, size: int, spaces: Any) -> None:
        from torchrl.data import CompressedListStorage, ReplayBuffer

        compress, decompress = zstandard.ZstdCompressor(3).compress, zstandard.ZstdDecompressor().decompress
        storage = CompressedListStorage(
            size,
            compression_fn=lambda tensor: bytes(memoryview(compress(tensor.numpy().data))),  # no spare room
            decompression_fn=lambda data, about: np.frombuffer(decompress(data), spaces[0].dtype).reshape(
                about["shape"]
            ),
        )
        self.buffer = ReplayBuffer(storage=storage, collate_fn=np.stack)
        self.columns = np.zeros((size, spaces[1].sample().size + 2), np.float32)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        slot = self.buffer.add(torch.from_numpy(np.concatenate([obs, next_obs])))
        self.columns[int(slot)] = *action.flat, reward[0], done[0]

    def sample(self, batch_size: int) -> Any:
        pairs, info = self.buffer.sample(batch_size, return_info=True)
        return *torch.as_tensor(pairs).unbind(1), *torch.from_numpy(self.columns[info["index"]]).unbind(1)


PEERS: dict[str, Any] = {
    "replaybank": ours,
    "Bank": OurBank,
    "SB3": sb3,
    "sb3-extra-buffers": extra_buffers,
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "TorchRL": TorchRL,
}
