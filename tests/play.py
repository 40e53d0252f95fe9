"""Synthetic play for the buffer tests: stacked frames of several kinds, with episode ends and gaps."""

import numpy as np
import torch as th
from gymnasium import spaces


def box(shape, dtype=np.uint8):
    return spaces.Box(0, 1, shape, dtype)


def noise(rng, shape, dtype):
    """Any bit pattern that the dtype allows, NaNs of all kinds included."""
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


class Play:
    """Endless transitions whose observations are `depth` frames joined along `axis`.

    `kind` may be changed at any time: "sprites" suits tiles, "scrolling" the match codec, "shaded" and
    "photo" Rice codes, "speckled" zstd, "palette" zstd behind a palette, and "noise" suits nothing.
    """

    def __init__(
        self,
        frame=(1, 20, 28),
        dtype=np.uint8,
        depth=4,
        axis=0,
        n_envs=1,
        kind="sprites",
        end=0.1,
        pad="zeros",
        seed=0,
    ):
        self.frame, self.dtype, self.depth, self.axis = frame, np.dtype(dtype), depth, axis
        self.n_envs, self.kind, self.end, self.pad = n_envs, kind, end, pad
        self.rng = np.random.default_rng(seed)
        self.background = np.broadcast_to(noise(self.rng, frame[-1:], dtype), frame)
        self.sprite = noise(self.rng, (1,), dtype)
        self.reset()
        self.space = box(self.observation().shape[1:], dtype)
        self.action_space = spaces.Discrete(5)

    def draw(self):
        if self.kind == "noise":
            return noise(self.rng, self.frame, self.dtype)
        if self.kind == "scrolling":  # one picture of noise, moved sideways
            world = noise(np.random.default_rng(1), self.frame, self.dtype)
            return np.roll(world, self.rng.integers(20), -2 if self.frame[-1] == 3 else -1)
        if self.kind == "speckled":
            return (77 * self.rng.integers(0, 4, self.frame)).astype(self.dtype)
        if self.kind == "photo":
            return self.rng.integers(0, 4, self.frame).astype(self.dtype)
        if self.kind == "palette":
            colours = np.random.default_rng(0).integers(0, 256, (20, 3))[
                self.rng.integers(20, size=self.frame)
            ]
            channel = np.indices(self.frame)[0 if self.frame[0] == 3 else -1] % 3
            shared = colours[:1] if self.frame[0] == 3 else colours[..., :1, :]
            return np.take_along_axis(shared, channel[..., None], -1)[..., 0].astype(self.dtype)
        if self.kind == "shaded":  # one of a few views, with a little noise
            view = np.random.default_rng(self.rng.integers(6)).integers(-5, 6, np.prod(self.frame)).cumsum()
            return (view.reshape(self.frame) + (self.rng.random(self.frame) < 0.3)).astype(self.dtype)
        frame = self.background.copy()
        corner = [self.rng.integers(length) for length in self.frame]
        frame[tuple(slice(at, at + 3) for at in corner)] = self.sprite
        return frame

    def new_stack(self):
        first = self.draw()
        return [np.zeros_like(first) if self.pad == "zeros" else first] * (self.depth - 1) + [first]

    def reset(self):
        self.stacks = [self.new_stack() for _ in range(self.n_envs)]

    def observation(self):
        return np.stack([np.concatenate(stack, self.axis) for stack in self.stacks])

    def step(self):
        obs = self.observation()
        self.stacks = [[*stack[1:], self.draw()] for stack in self.stacks]
        next_obs, dones = self.observation(), self.rng.random(self.n_envs) < self.end
        for env in np.flatnonzero(dones):
            self.stacks[env] = self.new_stack()
        infos = [{"TimeLimit.truncated": bool(done and self.rng.random() < 0.5)} for done in dones]
        actions, rewards = self.rng.integers(5, size=self.n_envs), self.rng.normal(size=self.n_envs)
        return obs, next_obs, actions, rewards, dones, infos

    def build(self, cls, size, **options):
        return cls(size, self.space, self.action_space, device="cpu", n_envs=self.n_envs, **options)

    def fill(self, steps, *buffers):
        for _ in range(steps):
            step = self.step()
            for buffer in buffers:
                buffer.add(*step)


class ScaledPlay(Play):
    """The same frames as floats, by way of `scale`, which may be changed at any time."""

    def __init__(self, scale=lambda pixels: pixels / np.float32(255), **options):
        self.scale = scale
        super().__init__(**options)
        self.space = box(self.space.shape, self.observation().dtype)

    def observation(self):
        return self.scale(super().observation())


class DictPlay(Play):
    """The same frames under a key, beside a vector and a Discrete that are worked out from them."""

    def __init__(self, **options):
        super().__init__(**options)
        self.space = spaces.Dict(image=self.space, vector=box((3,), np.float32), mode=spaces.Discrete(7))

    @staticmethod
    def keyed(image):
        sums = image.reshape(len(image), -1).view(np.uint8).sum(1, np.int64)
        return {"image": image, "vector": (sums[:, None] / [3, 5, 7]).astype(np.float32), "mode": sums % 7}

    def step(self):
        obs, next_obs, *rest = super().step()
        return self.keyed(obs), self.keyed(next_obs), *rest


def assert_same(ours, theirs):
    """Equal bit for bit, in dtype and in shape, through tuples and dicts."""
    if theirs is None:
        assert ours is None
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(theirs, tuple):
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b)
    else:
        assert isinstance(ours, th.Tensor) == isinstance(theirs, th.Tensor)
        a, b = (x.cpu().numpy() if isinstance(x, th.Tensor) else np.asarray(x) for x in (ours, theirs))
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.tobytes() != b.tobytes():
            np.testing.assert_array_equal(a, b)
            raise AssertionError("equal values, but other bits")


def assert_same_samples(ours, theirs, batch_size=32, env=None, seed=0):
    """The same batch from one seed, and NumPy's generator left in the same state."""
    drawn = []
    for buffer in (ours, theirs):
        np.random.seed(seed)
        drawn.append((buffer.sample(batch_size, env), np.random.random()))
    assert_same(*drawn)
