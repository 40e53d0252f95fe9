"""The compiled core as a whole: its stubs, its random draws, its depth, and the GIL."""

import ast
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import replaybank
from replaybank import Bank, _core

SOURCE = Path(replaybank.__file__).parent
VECTOR, STACK = spaces.Box(0, 255, (4,), np.float32), spaces.Box(0, 255, (4, 40, 40), np.uint8)


def names_in(body):
    return {
        getattr(node, "name", None) or node.target.id
        for node in body
        if hasattr(node, "name") or hasattr(node, "target")
    }


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stubs_name_what_the_module_has():
    stubs = ast.parse((SOURCE / "_core" / "__init__.pyi").read_text()).body
    module = sys.modules[f"{_core.__name__}.{_core.BUILD}"]
    assert names_in(stubs) == public(vars(module)) | {"BUILD"}
    classes = {node.name: names_in(node.body) for node in stubs if isinstance(node, ast.ClassDef)}
    for name in classes:
        cls = getattr(_core, name)
        assert public(vars(cls)) <= {each for base in cls.__mro__ for each in classes.get(base.__name__, ())}


@pytest.mark.parametrize("high", [1, 2, 3, 1000, 2**30 + 1, 2**31 - 1, 2**31])
def test_it_draws_the_numbers_that_numpy_does(high):
    ours, theirs = np.random.PCG64(high), np.random.default_rng(high)
    old, theirs_old = np.random.MT19937(high), np.random.RandomState(np.random.MT19937(high))
    for size in (0, 1, 7, 500):
        assert _core.integers(ours, 5, 5 + high, size).tolist() == theirs.integers(5, 5 + high, size).tolist()
        assert (
            _core.randint(old, 0, high, size).tolist() == theirs_old.randint(0, high, size, np.int64).tolist()
        )
    assert np.random.Generator(ours).random() == theirs.random()


def files_run_by(call):
    found = set()
    sys.setprofile(lambda frame, event, _: event == "call" and found.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {name for name in found if name.startswith(str(SOURCE))}


def stacks(space, count):
    frames = np.zeros((count + 4, *space.shape[1:]), space.dtype)
    frames.reshape(count + 4, -1)[:, 0] = np.arange(count + 4) % 7
    return [frames[None, step : step + 4].copy() for step in range(count)]


@pytest.mark.parametrize("space", [VECTOR, STACK])
@pytest.mark.parametrize("is_sb3", [False, True])
def test_most_steps_and_batches_run_through_four_files_at_most(space, is_sb3):
    obs, zero, no = stacks(space, 2001), np.zeros(1, np.int64), np.zeros(1, bool)
    if is_sb3:
        store = replaybank.CompressedReplayBuffer(100_000, space, spaces.Discrete(2), "cpu")
    else:
        store = Bank(100_000, space, spaces.Discrete(2), n_envs=1, autoreset="disabled")

    def add(step):
        if is_sb3:
            store.add(obs[step], obs[step + 1], zero, zero, no, [{}])
        else:
            store.add(obs[step], zero, zero, obs[step + 1], no, no)

    adds, samples = [], []
    for step in range(2000):
        adds.append(files_run_by(lambda: add(step)))  # noqa: B023
        samples.append(files_run_by(lambda: store.sample(32)) - {str(SOURCE / "storage" / "tracing.py")})
    for found in (adds, samples):
        assert len(sorted(found, key=len)[1800]) <= 4, sorted(found, key=len)[1800]


@pytest.mark.parametrize("space", [VECTOR, STACK])
@pytest.mark.parametrize("way", ["at an end", "view", "recorder"])
def test_the_other_adds_run_through_one_file_more(space, way):
    obs = stacks(space, 201)
    zero = np.zeros(1, np.int64)
    bank = Bank(100_000, space, spaces.Discrete(2), n_envs=1, autoreset="disabled")
    target = bank.on("cpu") if way == "view" else bank.recorder(n_envs=1) if way == "recorder" else bank
    ends = np.array([way == "at an end"])
    adds = [partial(target.add, obs[step], zero, zero, obs[step + 1], ends, ends) for step in range(200)]
    typical = sorted(map(files_run_by, adds), key=len)[100]
    assert len(typical) <= 5, typical


def test_a_chunk_runs_through_thirteen_files_at_most():
    obs = stacks(STACK, 1001)
    bank = Bank(100_000, STACK, spaces.Discrete(2), autoreset="disabled")
    recorder = bank.recorder()
    found = []
    for first in range(0, 1000, 50):
        for step in range(first, first + 50):
            recorder.add(obs[step][0], 0, 0, obs[step + 1][0], False, False)
        found.append(files_run_by(partial(bank.add_chunk, recorder.take())))
    typical = sorted(found, key=len)[10]
    assert len(typical) <= 13, typical


def test_a_merge_lists_no_more_frames_than_a_lane_can_hold():
    lanes, most = np.array([1, 0]), _core.MAX_LANE_FRAMES
    ends = np.array([[6, 7], [4, 4]])
    assert _core.needed_frames(lanes, 4, ends.copy(), most - 8) is None
    found = _core.needed_frames(lanes, 4, ends, most - 9)
    assert [each.tolist() for each in found] == [[1] * 5 + [0] * 4, [2, 3, 4, 5, 6, 0, 1, 2, 3]]
    assert ends.tolist() == [[most - 5, most - 4], [most, most]]


def test_other_threads_run_while_it_decodes():
    frames = np.random.default_rng(0).integers(0, 3, (9, 256, 256), np.uint8)
    bank = Bank(8, spaces.Box(0, 255, frames.shape[1:], np.uint8), spaces.Discrete(2), threads=1)
    bank.add_episode(frames, np.zeros(8), np.zeros(8), terminated=True)
    decode = bank._ring.stores[0].fetch(np.arange(2000)[:, None] % 16)
    has_begun, seen, stages = threading.Event(), [], ["before"]
    thread = threading.Thread(target=lambda: has_begun.wait() and seen.append(stages[-1]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that the other thread runs only where this one lets go
    try:
        thread.start()
        has_begun.set()
        stages.append("decoding")
        decode(1)
        stages.append("after")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["decoding"]
