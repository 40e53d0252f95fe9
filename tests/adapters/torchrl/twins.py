"""The same replay buffer over TorchRL's `LazyTensorStorage` and over ours."""

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, TensorDictReplayBuffer

from replaybank.adapters.torchrl import CompressedStorage

STACK = 4


class Steps:
    """Steps as a collector gives them. A frame holds its environment, its episode and its step."""

    def __init__(self, n_envs=1, episode=9, dtype=torch.uint8):
        self.n_envs, self.episode, self.dtype, self.time = n_envs, episode, dtype, 0

    def pixels(self, env, episode, step):
        stacks = torch.zeros(*step.shape, STACK, 24, 24, dtype=torch.uint8)
        stacks[..., 0, 0], stacks[..., 9, 0] = env[..., None] + 1, episode[..., None]
        stacks[..., 9, 9] = (step[..., None] + torch.arange(1 - STACK, 1)).clamp(min=0)
        return (stacks / 255 if self.dtype.is_floating_point else stacks).to(self.dtype)

    def __call__(self, length):
        """Batch size `(n_envs, length)`."""
        env, time = torch.meshgrid(torch.arange(self.n_envs), self.time + torch.arange(length), indexing="ij")
        self.time += length
        episode, step = (time + env) // self.episode, (time + env) % self.episode
        done = (step == self.episode - 1)[..., None]
        following = {"pixels": self.pixels(env, episode, step + 1), "reward": time[..., None] / 7}
        return TensorDict(
            pixels=self.pixels(env, episode, step),
            action=time % 3,
            latent=torch.zeros(*time.shape, 5),
            collector={"traj_ids": episode * self.n_envs + env},
            next=following | {"done": done, "terminated": done.clone()},
            batch_size=time.shape,
        )


def assert_equal(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours, theirs)
        return
    assert (ours.shape, ours.names, ours.device) == (theirs.shape, theirs.names, theirs.device)
    assert set(ours.keys()) == set(theirs.keys())
    for key, value in theirs.items():
        assert_equal(ours.get(key), value)


def buffer_over(storage, sampler=RandomSampler, cls=TensorDictReplayBuffer, **options):
    generator = torch.Generator().manual_seed(0)
    return cls(storage=storage, sampler=sampler(), batch_size=12, generator=generator, **options)


class Twins:
    def __init__(self, size=48, ndim=1, n_envs=1, **options):
        self.theirs = buffer_over(LazyTensorStorage(size, ndim=ndim), **options)
        self.ours = buffer_over(CompressedStorage(size, ndim=ndim), **options)
        self.steps, self.ndim = Steps(n_envs), ndim

    def both(self, action):
        return action(self.ours), action(self.theirs)

    def extend(self, data):
        assert_equal(*self.both(lambda buffer: buffer.extend(data.clone())))
        return self

    def play(self, length):
        data = self.steps(length)
        return self.extend(data if self.ndim == 2 else data.flatten())

    def check(self, samples=2):
        assert len(self.ours) == len(self.theirs)
        assert_equal(self.ours[:], self.theirs[:])
        for _ in range(samples):
            ours, theirs = self.both(lambda buffer: buffer.sample())
            assert_equal(ours, theirs)
            assert all(type(value) is torch.Tensor for value in ours.values(True, True))
