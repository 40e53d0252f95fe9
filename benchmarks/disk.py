"""Banks on disk, checkpoints, copies and ten times the usual size: `python -m benchmarks.disk [PART...]`.

| part | measures |
|---|---|
| large | a bank of 4 GB: its memory, opening it, and sampling with its files in the cache and out of it |
| readers | a reader's CPU time for its first batch after each flush, beside a small bank and a large one |
| copies | `select`, `concatenate` and `copy` on a million Atari transitions |
| checkpoints | the bytes that each of a series of checkpoints writes, after 1% more steps |
| scale | `add` and `sample` at ten million Atari transitions, beside one million |

Recording that much play would take hours, so a short recording is replayed, by several environments at
once. Each lap adds another constant to every pixel, so no frame or tile is shared with the laps near it. The
bytes of a transition are thus those of the short recording, and are printed. The ten million are ten copies
of the million, whose repeats lie too far apart to share a segment.

"Cold" means that the files' pages have been dropped, from this process's mappings and then from the cache.
The bytes read from the disk are printed as proof. A virtual machine's host may still cache them. Kernels are
loaded before anything is timed. It needs Linux, 12 GB of memory, and 8 GB of disk in --folder.
"""

import argparse
import ctypes
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice, product
from pathlib import Path
from statistics import mean, median
from time import perf_counter, process_time
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import streams
from benchmarks.full_size import peak_rise
from benchmarks.measure import alternate, begin, resident, table
from replaybank import Bank, CompressedReplayBuffer
from replaybank.bank.internals import Internals
from replaybank.buffers.internals import save_folder

PARTS = "large", "readers", "copies", "checkpoints", "scale"
BATCH = 256
Steps = Iterator[tuple[Any, ...]]


def laps(stream: streams.Stream, n_envs: int, stack: int = streams.STACK, first: int = 0) -> Steps:
    """Endless arguments for an SB3 buffer's `add`."""
    for lap in count(first):
        shift = np.uint8(lap % 256)
        shifted = replace(stream, frames=stream.frames + shift, last_frames=stream.last_frames + shift)
        yield from shifted.transitions(n_envs, stack)


def new_bank(size: int, spaces: Any, n_envs: int, **options: Any) -> Bank:
    return Bank(size, *spaces, n_envs=n_envs, autoreset="disabled", seed=0, threads=1, **options)


def fill(bank: Bank, steps: Steps, transitions: int) -> float:
    """The mean microseconds of adding a transition, with the flushes, and without making the steps."""
    n_envs, seconds = bank.n_envs or 1, 0.0
    rows, never = max(transitions // n_envs, 1), np.zeros(n_envs, bool)
    for obs, next_obs, action, reward, done, _ in islice(steps, rows):
        start = perf_counter()
        bank.add(obs, action, reward, next_obs, done, never)
        seconds += perf_counter() - start
    return 1e6 * (seconds + timed(bank.flush)) / (rows * n_envs)


def timed(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def file_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in files(folder))


def anonymous() -> int:
    """The process's resident bytes that are not file cache."""
    return resident() - psutil.Process().memory_info().shared


def drop_cache(folder: Path) -> None:
    """The kernel keeps a page for as long as a process maps it, so our own mappings let go first."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {folder}/" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold(folder: Path, call: Callable[[], object], rounds: int) -> tuple[float, float]:
    """The median milliseconds of a call that finds nothing cached, and the megabytes that it reads."""
    found, process = [], psutil.Process()
    for _ in range(rounds):
        drop_cache(folder)
        before = process.io_counters().read_bytes
        found.append((1e3 * timed(call), (process.io_counters().read_bytes - before) / 1e6))
    times, sizes = zip(*found, strict=True)
    return median(times), median(sizes)


def read_through(folder: Path) -> None:
    block = bytearray(1 << 22)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def first_batch(folder: Path, size: int) -> None:
    with Bank.open(folder, readonly=True) as bank:
        bank.sample(size)


def memmap_peer(steps: Steps, transitions: int, folder: Path) -> Any:
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    buffer = ReplayBuffer(storage=LazyMemmapStorage(transitions, scratch_dir=folder))
    while len(buffer) < transitions:
        columns = map(np.concatenate, zip(*(step[:5] for step in islice(steps, 64)), strict=True))
        named = zip(
            ("obs", "next_obs", "action", "reward", "done"), map(torch.from_numpy, columns), strict=True
        )
        buffer.extend(TensorDict(dict(named)).auto_batch_size_(1)[: transitions - len(buffer)])
    return buffer


def large(args: argparse.Namespace, scratch: Path) -> None:
    stream, folder, peer_folder = (
        streams.load(args.scene, args.scene_steps),
        scratch / "large",
        scratch / "peer",
    )
    spaces, play = stream.stacked_spaces(1), partial(laps, stream, args.n_envs, 1)
    with new_bank(1 << 20, spaces, args.n_envs, directory=scratch / "trial") as trial:
        fill(trial, play(), args.scene_steps)
        trial.sample(BATCH)
    size = int(args.gigabytes * 1e9 * len(trial) / file_bytes(scratch / "trial"))

    before = anonymous()
    with new_bank(size, spaces, args.n_envs, directory=folder) as writer:
        fill(writer, play(), size)
        writing = anonymous() - before
    del writer
    nbytes, before = file_bytes(folder), anonymous()
    print(
        f"{args.scene}: {size:,} transitions of {nbytes / size:,.0f} bytes, in {len(files(folder)):,} files\n"
    )

    through = cold(folder, partial(read_through, folder), 1)[0], 1e3 * timed(partial(read_through, folder))
    rows: list[list[Any]] = [["read the files through", through[0], 1.0, through[1], 1.0]]
    calls = {n: partial(first_batch, folder, n) for n in (1, 32, BATCH)}
    warm = {n: 1e3 * median(timed(call) for _ in range(3)) for n, call in calls.items()}
    for n, call in calls.items():
        time = cold(folder, call, 3)[0]
        rows.append([f"open, then sample({n})", time, through[0] / time, warm[n], through[1] / warm[n]])
    table(["", "cold, ms", "reading through ÷ this", "cached, ms", "reading through ÷ this"], rows)

    reader = Bank.open(folder, readonly=True)
    for start in range(0, len(reader), 64 * BATCH):  # so that every segment has been checked
        reader.get(np.arange(start, min(start + 64 * BATCH, len(reader)), 64))
    memory = {"the writer": writing, "a reader that has used every segment": anonymous() - before}
    rows = [[name, nbytes / 1e6, used / 1e6, 100 * used / nbytes] for name, used in memory.items()]
    table(["", "files, MB", "memory that is not file cache, MB", "%"], rows)

    in_memory, peer_size = Bank.load(folder), int(args.peer_gigabytes * 1e9 / (2 * stream.frames[0].nbytes))
    peer = memmap_peer(play(), peer_size, peer_folder)
    sources = {"in memory": in_memory, "on disk": reader, "TorchRL's LazyMemmapStorage": peer}
    calls = {name: partial(source.sample, BATCH) for name, source in sources.items()}
    times = alternate(calls, seconds=0.1)
    rows = []
    for (name, call), place in zip(calls.items(), (None, folder, peer_folder), strict=True):
        dropped = cold(place, call, 5) if place else ("", "")
        rows.append([name, len(sources[name]), times[name] / 1e3, times[name] / times["in memory"], *dropped])
    table([f"sample({BATCH})", "transitions", "cached, ms", "÷ in memory", "cold, ms", "cold, MB read"], rows)


def _after_flushes(writer: Bank, steps: Steps, flushed: int) -> list[float]:
    """The median and the most milliseconds of CPU time in a reader's `sample(32)` after a flush."""
    assert writer.directory is not None
    reader, rng, times = Bank.open(writer.directory, readonly=True), np.random.default_rng(0), []
    reader.threads = 1
    for start in range(0, len(reader), 64 * BATCH):  # so that every segment has been checked
        reader.get(reader.ids[start : start + 64 * BATCH : 64])
    for _ in range(30):
        if Internals(writer).summary().is_prioritized:  # DQN updates 32 priorities every 4 steps.
            writer.update_priorities(rng.choice(writer.ids, 8 * flushed), rng.random(8 * flushed))
        fill(writer, steps, flushed)
        start_time = process_time()
        reader.sample(32)
        times.append(1e3 * (process_time() - start_time))
    return [median(times), max(times[1:])]


def readers(args: argparse.Namespace, scratch: Path) -> None:
    stream, rows = streams.load(args.game, args.game_steps), []
    for size, prioritized in product((args.size // 100, args.size), (False, True)):
        steps, folder = laps(stream, args.n_envs), scratch / f"{size}-{prioritized}"
        with new_bank(size, stream.spaces, args.n_envs, prioritized=prioritized, directory=folder) as writer:
            fill(writer, steps, size)
            times = [each for flushed in (16, 4096) for each in _after_flushes(writer, steps, flushed)]
        rows.append([f"{size:,}" + ", prioritized" * prioritized, *times])
    table(["transitions", "16 flushed: median, ms", "most", "4,096 flushed: median, ms", "most"], rows)


def copies(source: Bank, adding: dict[str, float]) -> None:
    rows: list[list[Any]] = [[name, time, "", ""] for name, time in adding.items()]
    calls = {
        "select, keeping all": partial(source.select, lambda episode: True),
        "concatenate": partial(Bank.concatenate, [source]),
        "copy": source.copy,
    }
    for name, call in calls.items():
        result, seconds, rise = peak_rise(call)
        rows.append([name, 1e6 * seconds / len(result), rise / source.nbytes, 1 + rise / source.nbytes])
        del result
    table(["", "µs a transition", "peak memory ÷ the source's nbytes", "counting the source"], rows)


def _written(buffer: Any, steps: Steps, folder: Path, rounds: int) -> Iterator[float]:
    """For each checkpoint, the percentage of its bytes that are not links to the previous one's files."""
    rng, more = np.random.default_rng(0), max(buffer.buffer_size // 100, 1)
    folder.mkdir()
    save_folder(buffer, folder / "0", [])
    for number in range(rounds):
        for step in islice(steps, more):
            buffer.add(*step)
        if buffer.prioritized:  # DQN updates 32 priorities every 4 steps.
            buffer.update_priorities(rng.choice(buffer.bank.ids, 8 * more), rng.random(8 * more))
        old, new = folder / str(number), folder / str(number + 1)
        save_folder(buffer, new, [old])
        kept = {path.stat().st_ino for path in files(old)}
        written = sum(status.st_size for status in map(os.stat, files(new)) if status.st_ino not in kept)
        yield 100 * written / file_bytes(new)
        shutil.rmtree(old)


def checkpoints(args: argparse.Namespace, source: Bank, play: Callable[[], Steps], scratch: Path) -> None:
    rows = []
    kinds = {
        "in memory": {},
        "prioritized": {"prioritized": True},
        "on disk": {"directory": scratch / "buffer"},
    }
    for name, options in kinds.items():
        buffer = CompressedReplayBuffer.from_bank(source, n_envs=1, device="cpu", **options)
        shares = list(_written(buffer, play(), scratch / name, args.checkpoints))
        buffer.bank.close()
        rows.append([name, file_bytes(scratch / name) / 1e6, median(shares), mean(shares), max(shares)])
    table([f"{args.checkpoints} checkpoints", "buffer, MB", "median written, %", "mean", "most"], rows)


def scale(args: argparse.Namespace, source: Bank, play: Callable[[], Steps], scratch: Path) -> None:
    on_disk = {n: Bank.concatenate([source] * n, n_envs=1, directory=scratch / f"times-{n}") for n in (1, 10)}
    rows = []
    for place, banks in [
        ("in memory", {n: Bank.load(bank.directory) for n, bank in on_disk.items()}),
        ("on disk", on_disk),
    ]:
        times = {"add": [fill(bank, play(), args.adds) for bank in banks.values()]}
        for size in (32, BATCH):
            calls = {str(n): partial(bank.sample, size) for n, bank in banks.items()}
            times[f"sample({size})"] = list(alternate(calls, seconds=0.05).values())
        rows += [[f"{call}, {place}", usual, big, big / usual] for call, (usual, big) in times.items()]
    for bank in on_disk.values():
        bank.close()
    table(["µs", *(f"at {len(bank):,}" for bank in on_disk.values()), "ratio"], rows)


def atari(args: argparse.Namespace, scratch: Path) -> None:
    stream = streams.load(args.game, args.game_steps)
    play = partial(laps, stream, 1, first=args.size // args.game_steps + 1)  # laps that are new to the source
    single = new_bank(args.size, stream.spaces, 1)
    fill(single, play(), 1000)
    single.copy().sample(1)
    adding = {"add, one environment": fill(single, play(), args.adds)}
    source = new_bank(args.size, stream.spaces, args.n_envs)
    adding[f"add, {args.n_envs} environments"] = fill(source, laps(stream, args.n_envs), args.size)
    print(f"{args.game}: {len(source):,} transitions of {source.nbytes / len(source):,.0f} bytes\n")
    if "copies" in args.parts:
        copies(source, adding)
    if "checkpoints" in args.parts:
        checkpoints(args, source, play, scratch)
    if "scale" in args.parts:
        scale(args, source, play, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=PARTS, help="default: all")
    add("--folder", type=Path, default=streams.CACHE, help="where the temporary files go")
    add("--n-envs", type=int, default=8, help="that fill a bank")
    add("--scene", default="walker-walk", help="of the large bank")
    add("--scene-steps", type=int, default=streams.SCENE_STEPS, help="in its recording")
    add("--gigabytes", type=float, default=4, help="of the large bank")
    add("--peer-gigabytes", type=float, default=2, help="of TorchRL's files, which are not compressed")
    add("--game", default="MsPacman")
    add("--game-steps", type=int, default=30_000, help="in its recording")
    add("--size", type=int, default=1_000_000, help="Atari transitions")
    add("--adds", type=int, default=150_000, help="single steps to time")
    add("--checkpoints", type=int, default=25, help="in the series")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PARTS)}.")
    begin()
    args.folder.mkdir(exist_ok=True)
    for run, parts in (large, PARTS[:1]), (readers, PARTS[1:2]), (atari, PARTS[2:]):
        if set(parts) & set(args.parts):
            with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
                run(args, Path(scratch).resolve())


if __name__ == "__main__":
    main()
