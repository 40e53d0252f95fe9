"""What every codec promises, through the interface that they share."""

import gc
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

from replaybank.codec import log as log_module
from replaybank.codec import threads as threads_module
from replaybank.codec.reader import new_reader, read_lane
from replaybank.codec.registry import CODECS

SHAPE, SIZE = (24, 30), 720
every_codec = pytest.mark.parametrize("codec", CODECS)


def film(count, seed=0):
    """A shaded picture that gains a patch in each frame, with a few frames of zeros and of noise."""
    rng, frames = np.random.default_rng(seed), []
    picture = rng.integers(-2, 3, SHAPE).cumsum(1).astype(np.uint8)
    for kind in rng.integers(20, size=count):
        picture[rng.integers(22) :, rng.integers(28) :][:3, :3] = rng.integers(256)
        frames.append(rng.integers(0, 256, SHAPE, np.uint8) if kind == 0 else picture * (kind > 1))
    return np.array(frames).reshape(count, SIZE)


def written(codec, frames, lanes=1):
    log = codec(lanes, *SHAPE)
    assert log.append(frames, np.arange(len(frames)) % lanes)
    return log


def read(reader, runs, depth=1, order=None, threads=1):
    """As (side, item, frame, byte)."""
    return np.array(reader.read((depth, SIZE), np.dtype(np.uint8), np.array(runs), order, threads))


@every_codec
def test_an_interrupt_at_any_instruction_leaves_the_earlier_frames(codec):
    frames, lanes = film(90), np.arange(90) % 2
    for moment in itertools.count(0, 41):
        log, steps = written(codec, frames[:30], 2), itertools.count()
        reader = new_reader([log.view])

        def trace(frame, event, arg, steps=steps, moment=moment):
            frame.f_trace_opcodes = True
            if next(steps) == moment:
                raise KeyboardInterrupt
            return trace if "replaybank" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            log.append(frames[30:], lanes[30:])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        loaded = codec(2, *SHAPE)
        loaded.restore(log.closed()[0].state())
        for source in (reader, new_reader([log.view]), new_reader([loaded.view])):
            np.testing.assert_array_equal(read(source, [[[0, 1, 15]]], 15)[0, 0], frames[1:30:2])
    assert moment > 20


@every_codec
def test_the_bytes_copied_grow_in_proportion_to_the_lanes(codec, monkeypatch):
    copied, move = [], log_module.FrameLog._move

    def counting(log, **arrays):
        copied[-1] += sum(new.nbytes for name, new in arrays.items() if name in ("data", "index"))
        move(log, **arrays)

    monkeypatch.setattr(log_module.FrameLog, "_move", counting)
    for lanes in (64, 512):
        copied.append(0)
        log = codec(lanes, *SHAPE)
        for seed in range(3):
            assert log.append(film(4 * lanes, seed), np.arange(lanes).repeat(4))
    assert 0 < copied[1] < 12 * copied[0]


@every_codec
def test_a_reader_keeps_its_frames_while_the_log_grows_and_after_it_is_gone(codec):
    frames = film(400)
    log = written(codec, frames[:10])
    early = new_reader([log.view])
    assert log.append(frames[10:], np.zeros(390, np.int64))
    late = new_reader([log.view])
    del log
    gc.collect()
    litter = [np.full(size, 255, np.uint8) for size in range(100, 20_000, 100)]
    np.testing.assert_array_equal(read(early, [[[0, 0, 10]]], 10)[0, 0], frames[:10])
    np.testing.assert_array_equal(read(late, [[[0, 0, 400]]], 400)[0, 0], frames)
    assert all(each.min() == 255 for each in litter)


@every_codec
def test_threads_read_while_another_appends(codec, monkeypatch):
    monkeypatch.setattr(threads_module, "BYTES_PER_THREAD", 1)
    frames, lock, wrong = film(600), threading.Lock(), []
    log = written(codec, frames[:8], 2)

    def check(rng):
        end = 0
        while end < 300:
            with lock:
                current, end = new_reader([log.view]), int(log.counts[1])
            ends = rng.integers(1, end + 1, 30)
            found = read(current, [[[0, 1, each]] for each in ends], threads=2)[0, :, 0]
            wrong.append(not np.array_equal(found, frames[2 * ends - 1]))

    readers = [
        threading.Thread(target=check, args=(np.random.default_rng(n),), daemon=True) for n in range(2)
    ]
    for thread in readers:
        thread.start()
    for at in range(8, 600, 2):
        with lock:
            assert log.append(frames[at : at + 2], np.arange(2))
    for thread in readers:
        thread.join()
    assert len(wrong) >= 2
    assert not any(wrong)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("sides", [1, 2])
def test_one_batch_from_every_codec_in_any_order_on_any_threads(monkeypatch, threads, sides):
    monkeypatch.setattr(threads_module, "BYTES_PER_THREAD", 1)
    films = [film(60, seed) for seed in range(len(CODECS))]
    logs = [written(codec, frames, 2) for codec, frames in zip(CODECS, films, strict=True)]
    reader = new_reader([log.closed()[0].view for log in logs[:-1]] + [logs[-1].view])
    runs = [
        [[number, lane, end + side] for side in range(sides)]
        for number, lane, end in itertools.product(range(len(logs)), range(2), range(3, 30))
    ]
    expected = [[films[n][lane::2][end - 3 : end] for n, lane, end in item] for item in runs]
    for order in (None, np.random.default_rng(0).permutation(len(runs))):
        found = read(reader, runs, 3, order=order, threads=threads)
        np.testing.assert_array_equal(found.swapaxes(0, 1), expected)


@every_codec
@pytest.mark.parametrize("count", [0, 5])
def test_lanes_may_be_empty(codec, count):
    frames, log, loaded = film(5), codec(3, *SHAPE), codec(3, *SHAPE)
    assert log.append(frames[:count], np.ones(count, np.int64))
    loaded.restore(log.closed(np.zeros(3, np.int64))[0].state())
    assert loaded.counts.tolist() == [0, count, 0]
    np.testing.assert_array_equal(read_lane(loaded, 1, 9), frames[:count])


@every_codec
def test_a_closed_log_is_read_and_trimmed_from_files_mapped_read_only(codec, tmp_path):
    frames = film(80)
    state = written(codec, frames, 2).closed()[0].state()
    for name, value in state.items():
        if isinstance(value, np.ndarray):
            np.save(tmp_path / name, value)
            state[name] = np.asarray(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))
    log = codec(2, *SHAPE)
    log.restore(state)
    assert np.shares_memory(log.data, state["data"])
    np.testing.assert_array_equal(read_lane(log, 1, 40), frames[1::2])
    np.testing.assert_array_equal(read_lane(log.closed(np.array([5, 30]))[0], 1, 10), frames[61::2])


FORK_AND_EXIT = """
import atexit, os, threading, time, warnings
import numpy as np
from replaybank.codec import threads
from replaybank.codec.reader import new_reader
from replaybank.codec.registry import CODECS

threads.BYTES_PER_THREAD = 1
frames = np.random.default_rng(0).integers(0, 4, (400, 64 * 64), np.uint8)
logs = [codec(1, 64, 64) for codec in CODECS]
assert all(log.append(frames[:80], np.zeros(80, np.int64)) for log in logs)
runs = np.array([[[log, 0, end]] for log in range(len(logs)) for end in range(1, 81)])
reader = new_reader([log.view for log in logs])

def check(word=None):
    (found,) = reader.read((64 * 64,), np.dtype(np.uint8), runs, None, 3)
    assert np.array_equal(found, np.tile(frames[:80], (len(logs), 1)))
    if word:
        print(word, flush=True)

def for_ever():
    while True:
        check()

daemon = threading.Thread(target=for_ever, daemon=True)
# AddressSanitizer's allocator stays locked in the child if another thread was in it at the fork.
is_sanitized = "SANITIZED_CORE" in os.environ
check() if is_sanitized else daemon.start()
warnings.simplefilter("ignore")
for _ in range(5):
    time.sleep(0.01)
    if os.fork() == 0:
        check("child")
        os._exit(len(os.listdir("/proc/self/task")) < 3 if os.path.exists("/proc/self/task") else 0)
    assert os.wait()[1] == 0
if is_sanitized:
    daemon.start()
atexit.register(check, "at exit")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_the_pool_works_after_a_fork_and_python_exits_while_a_daemon_reads():
    result = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "child\n" * 5 + "at exit\n", "")


@every_codec
def test_runs_of_other_logs_are_merged_whole(codec):
    rng, target, expected = np.random.default_rng(0), None, []
    for seed in range(6):
        frames = film(600, seed) * (np.arange(600) < 20 + 580 * (seed != 3))[:, None].astype(np.uint8)
        source = written(codec, frames, 2).closed()[0]
        target = target or source.empty()
        runs = np.array(
            [
                [lane, start, rng.integers(start, 300) + 1]
                for lane, start in rng.integers([2, 300], size=(4, 2))
            ]
            + [[1, 0, 300]]
        )
        wanted = np.array([(lane, frame) for lane, start, stop in runs for frame in range(start, stop)])
        assert target.merge(source, *wanted.T.copy())
        expected += [frames[lane::2][start:stop] for lane, start, stop in runs]
    loaded = codec(1, *SHAPE)
    loaded.restore(target.closed()[0].state())
    for log in (target, loaded):
        np.testing.assert_array_equal(read_lane(log, 0, 1 << 20), np.concatenate(expected))
