"""Banks in every codec and layout, and a NumPy stand-in for a framework. As a script, it runs them all.

python -m tests.device.cases LIBRARY THREADS [CASE ...]
"""

import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from gymnasium import spaces

from replaybank import Bank
from replaybank.codec.registry import CODECS
from replaybank.device import opening
from replaybank.device.backend import Backend, Block
from replaybank.storage import choice
from tests.device.on_cpu import CpuKernels

# A frame's shape, the depth and axis of the stack, and the dtype.
FORMS = {
    "grey stack": ((1, 24, 28), 4, 0, "u1"),
    "odd sizes": ((1, 21, 30), 2, 0, "u1"),
    "planes": ((3, 16, 20), 2, 0, "u1"),
    "last axis": ((26, 23, 1), 3, -1, "u1"),
    "pixels": ((16, 14, 3), 2, -1, "u1"),
    "two-byte pixels": ((20, 17), 1, 0, "u2"),
    "four-byte pixels": ((18, 16), 1, 0, "f4"),
    "scaled": ((3, 16, 20), 2, 0, "scaled f4"),
    "scaled last axis": ((24, 25, 1), 2, -1, "scaled f8"),
}
NAMES = [codec.NAME for codec in CODECS]


@contextmanager
def only(*names):
    """Make new segments take these codecs in turn, whatever would be best."""
    codecs, turn = [codec for name in names for codec in CODECS if name == codec.NAME], iter(range(1 << 30))
    with (
        mock.patch.object(choice, "first_plan", lambda layout, barred: choice.Plan(layout, codecs[0])),
        mock.patch.object(
            choice, "better_codec", lambda plan, *_: replace(plan, codec=codecs[next(turn) % len(codecs)])
        ),
    ):
        yield


class Film:
    """Environments that scroll over a shaded picture with patches, and begin with blank frames."""

    def __init__(self, form, n_envs=2, seed=0):
        self.shape, self.depth, self.axis, kind = FORMS.get(form, form)
        self.rng, self.n_envs, self.is_scaled = np.random.default_rng(seed), n_envs, kind.startswith("scaled")
        self.dtype, size = np.dtype(kind[-2:]), int(np.prod(self.shape))
        self.world = self.rng.integers(-2, 3, 3 * size).cumsum().astype(np.uint8)
        self.world[size // 3 : size // 2] = 7
        self.stacks = [self._begin() for _ in range(n_envs)]
        self.space = spaces.Box(0, 255, self._observe().shape[1:], self.dtype.type)

    def _frame(self):
        size, kind = len(self.world) // 3, self.rng.integers(12)
        frame = self.world[3 * (kind % 4) :][:size].copy()
        frame[self.rng.integers(size) :][:40] = self.rng.integers(256)
        frame = (
            (self.rng.integers(256, size=size) if kind == 0 else frame).reshape(self.shape).astype(self.dtype)
        )
        return (
            frame / self.dtype.type(255)
            if self.is_scaled
            else frame * {"u": 257 if self.dtype.itemsize > 1 else 1, "f": -0.3}[self.dtype.kind]
        )

    def _begin(self):
        return [np.zeros(self.shape, self.dtype)] * (self.depth - 1) + [self._frame()]

    def _observe(self):
        return np.stack([np.concatenate(frames, self.axis) for frames in self.stacks])

    def step(self):
        obs, ended = self._observe(), self.rng.random(self.n_envs) < 0.1
        self.stacks = [
            [*frames[1:], self._frame()] if self.rng.random() < 0.9 else frames for frames in self.stacks
        ]
        next_obs = self._observe()
        self.stacks = [
            self._begin() if end else frames for end, frames in zip(ended, self.stacks, strict=True)
        ]
        return (
            obs,
            self.rng.integers(2, size=self.n_envs),
            self.rng.random(self.n_envs),
            next_obs,
            ended,
            ended & False,
        )

    def bank(self, capacity, **options):
        return Bank(
            capacity,
            self.space,
            spaces.Discrete(2),
            n_envs=self.n_envs,
            autoreset="disabled",
            seed=0,
            **options,
        )


def filled(form="planes", seed=0):
    """A small bank, which draws the same batches each time that it is made."""
    film = Film(form, seed=seed)
    bank = film.bank(40)
    for _ in range(12):
        bank.add(*film.step())
    return bank


def putter(device):
    """What copies an array to a device of torch's or JAX's."""
    if isinstance(device, str):
        return lambda array: sys.modules["torch"].as_tensor(np.array(array), device=device)
    return lambda array: sys.modules["jax"].device_put(np.array(array), device)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, dict | tuple):
            assert_same(*((each.values() if isinstance(each, dict) else each) for each in (ours, theirs)))
        else:
            ours = np.asarray(ours.cpu() if hasattr(ours, "cpu") else ours)
            assert ours.shape == theirs.shape and ours.astype(theirs.dtype).tobytes() == theirs.tobytes()


def decode_round_the_ring(form, codecs, device, turns=(1, 1, 1, 2, 5, 1, 17, 1, 30, 3), items=slice(None)):
    film = Film(form)
    bank = film.bank(60)
    view = bank.on(device)
    with only(*codecs):
        for steps in turns:
            for _ in range(steps):
                bank.add(*film.step())
            assert_same(view.get(bank.ids[items], n_steps=2), bank.get(bank.ids[items], n_steps=2))
    return view


def encode_round_the_ring(form, device, put, steps=45):
    film = Film(form, n_envs=3)
    bank, expected = film.bank(90), film.bank(90)
    view = bank.on(device)
    for _ in range(steps):
        expected.add(*(step := film.step()))
        view.add(*map(put, step))
    assert_same(bank.get(bank.ids, n_steps=3), expected.get(bank.ids, n_steps=3))
    return bank, view


class NumpyBackend(Backend):
    """Every array is an allocation of its own, so that a sanitizer knows where it ends."""

    device = "numpy"

    def put(self, array):
        return array

    def gather(self, arrays, rows):
        return np.concatenate(arrays)[rows]

    def page(self, size):
        return (page := np.empty(size, np.uint8)), page

    def send(self, page, parts, launches, kept=None):
        results = [[np.empty(*form) for form in launch.outs] for launch in launches]
        for launch, outs in zip(launches, results, strict=True):
            self.kernels.launch(launch, 0, page.ctypes.data, [out.ctypes.data for out in outs])
        return [np.ndarray(shape, dtype, page, at) for at, shape, dtype in parts], results

    def allocate(self, size):
        return Block(memory := np.empty(size, np.uint8), memory.ctypes.data, size)

    def download(self, array, length=None):
        return array[:length].copy()

    def find(self, array):
        return Block(array, array.ctypes.data, array.nbytes), (array.shape, array.dtype)

    def is_out_of_memory(self, error):
        return False

    def refuse_recording(self):
        pass


def main(path, threads, *forms):
    for form in forms or FORMS:
        for shared_bytes in (47 << 10, 0)[: 1 + (form == "planes")]:
            kernels = CpuKernels(path, int(threads), shared_bytes, most_blocks=2)
            with mock.patch.multiple(
                opening, _backend=lambda _: NumpyBackend(), kernels_for=lambda _, x=kernels: x
            ):
                for codec in ("tiles", "matches", "rice", "raw"):
                    decode_round_the_ring(form, [codec], None, (3, 9), slice(-2, None))
                encode_round_the_ring(form, None, np.ascontiguousarray, 3)


if __name__ == "__main__":
    main(*sys.argv[1:])
