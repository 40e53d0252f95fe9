"""Reading data sets, beside their own libraries: `python -m benchmarks.datasets`.

The files are written here: random Breakout in Dopamine's format, and drawn scenes of Push-T's shape in
Diffusion Policy's and robomimic's. `--pusht FOLDER` takes the scenes from the real Push-T store.
"""

import argparse
import gzip
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import h5py
import numcodecs
import numpy as np
import zarr

from benchmarks.measure import alternate, begin, table
from replaybank import Bank
from replaybank.datasets import read

EPISODE = 125  # steps, as in Push-T
BATCH = 32
HORIZON = 16
# ru_maxrss would count the parent's memory, which a child has until it starts its own program.
CONVERT = """
import sys
from replaybank.cli import main
assert main(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
Arrays = dict[str, np.ndarray]


def breakout_rows(steps: int) -> Iterator[tuple[Any, ...]]:
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make("BreakoutNoFrameskip-v4"))
    env.action_space.seed(0)
    done = True
    for step in range(steps):
        if done:
            obs, _ = env.reset(seed=step)
            yield from [(np.zeros_like(obs), 0, 0, 0)] * 3
        action = env.action_space.sample()
        next_obs, reward, done, _, _ = env.step(action)
        yield obs, action, reward, done or step == steps - 1
        obs = next_obs


def write_dopamine(folder: Path, rows: list[tuple[Any, ...]]) -> Path:
    folder.mkdir()
    kinds = {"observation": np.uint8, "action": np.int32, "reward": np.float32, "terminal": np.uint8}
    columns = zip(kinds.items(), zip(*rows, strict=True), strict=True)
    arrays = {f"$store$_{name}": np.array(column, dtype) for (name, dtype), column in columns}
    for name, array in (arrays | {"add_count": np.array(len(rows))}).items():
        with gzip.open(folder / f"{name}_ckpt.0.gz", "wb", compresslevel=6) as file:
            np.save(file, array)
    return folder


def scenes(episodes: int, pusht: Path | None) -> Arrays:
    steps = episodes * EPISODE
    if pusht is not None:
        arrays = {
            name: zarr.open_array(str(pusht / "data" / name), mode="r") for name in ("img", "state", "action")
        }
        return {name: array[:steps] for name, array in arrays.items()}
    moves = np.random.default_rng(0).normal(0, 0.6, (episodes, EPISODE, 5))
    states = (48 + moves.cumsum(1)).reshape(steps, 5).astype(np.float32)
    images = np.full((steps, 96, 96, 3), 255, np.uint8)
    for image, (x, y, block_x, block_y, angle) in zip(images, states.tolist(), strict=True):
        for box, colour in (
            (((48, 48), (24, 8), 45), (144, 238, 144)),
            (((block_x, block_y), (24, 8), 4 * angle), (119, 136, 153)),
        ):
            cv2.fillPoly(image, [np.int32(16 * cv2.boxPoints(box))], colour, cv2.LINE_AA, 4)
        cv2.circle(image, (int(16 * x), int(16 * y)), 48, (65, 105, 225), -1, cv2.LINE_AA, 4)
    return {"img": images.astype(np.float32), "state": states, "action": states[:, :2] + 1}


def write_zarr(path: Path, arrays: Arrays) -> Path:
    """With the chunks and the compressor of the published Push-T store."""
    compressor = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)
    named = {f"data/{name}": array for name, array in arrays.items()}
    named["meta/episode_ends"] = np.arange(EPISODE, len(arrays["action"]) + 1, EPISODE)
    for name, array in named.items():
        layout = {"shape": array.shape, "chunks": (161, *array.shape[1:]), "dtype": array.dtype}
        zarr.create(store=str(path), path=name, compressor=compressor, zarr_format=2, **layout)[:] = array
    return path


def write_hdf5(path: Path, arrays: Arrays) -> Path:
    with h5py.File(path, "w") as file:
        for number, (start, stop) in enumerate(pairwise(range(0, len(arrays["action"]) + 1, EPISODE))):
            demo = file.create_group(f"data/demo_{number}")
            demo.create_dataset(
                "obs/img", data=arrays["img"][start:stop].astype(np.uint8), compression="gzip"
            )
            demo["obs/state"] = arrays["state"][start:stop]
            demo["actions"] = arrays["action"][start:stop]
    return path


def load_dopamine(folder: Path) -> None:
    for path in folder.iterdir():
        with gzip.open(path) as file:
            np.load(file)


def load_zarr(path: Path) -> None:
    for described in path.rglob(".zarray"):
        zarr.open_array(str(described.parent), mode="r")[:]


def load_hdf5(path: Path) -> None:
    def load(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            item[()]

    with h5py.File(path) as file:
        file.visititems(load)


def best_seconds(*calls: Callable[[], object]) -> list[float]:
    """They take turns, three times."""
    best = [np.inf] * len(calls)
    for _ in range(3):
        for index, call in enumerate(calls):
            start = perf_counter()
            call()
            best[index] = min(best[index], perf_counter() - start)
    return best


def peak_megabytes(source: Path) -> float:
    command = [sys.executable, "-c", CONVERT, "convert", source, f"{source}.bank", "--directory"]
    return int(subprocess.check_output(command, text=True).split()[-1]) / 1e3


def windows(store: Path, hdf5: Path, episodes: int) -> dict[str, float]:
    """Microseconds for a batch of two observations and 16 actions each, as Diffusion Policy draws them."""
    rng = np.random.default_rng(0)
    bank = read(store, threads=1)
    flat = [zarr.open_array(str(store / "data" / name), mode="r") for name in ("img", "state", "action")]

    def batch(arrays_of: Callable[[int], Any], stride: int) -> list[np.ndarray]:
        rows = []
        for episode, step in rng.integers([episodes, EPISODE - HORIZON], size=(BATCH, 2)).tolist():
            image, state, action = arrays_of(episode)
            start = episode * stride + step
            rows.append((image[start : start + 2], state[start : start + 2], action[start : start + HORIZON]))
        return [np.stack(column) for column in zip(*rows, strict=True)]

    with h5py.File(hdf5) as file:
        names = "obs/img", "obs/state", "actions"
        demos = [[file[f"data/demo_{number}/{name}"] for name in names] for number in range(episodes)]
        calls = {
            "replaybank": lambda: bank.sample_windows(BATCH, obs=(0, 1), action=range(HORIZON)),
            "zarr on disk": lambda: batch(lambda _: flat, EPISODE),
            "HDF5 with gzip": lambda: batch(demos.__getitem__, 0),
        }
        return alternate(calls, rounds=3)


def summaries(steps: int) -> list[float]:
    """Seconds for `stats`, and for `returns_to_go` of 256 transitions."""
    rng = np.random.default_rng(0)
    obs = rng.random((steps, 17), np.float32)
    bank = Bank.from_arrays(obs, obs[:, :6], obs[:, 0], episode_ends=np.arange(1000, steps, 1000))
    ids = rng.choice(bank.ids, 256)
    return [*best_seconds(bank.stats), alternate({"": lambda: bank.returns_to_go(ids)})[""] / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--pusht", type=Path, help="the folder pusht_cchi_v7_replay.zarr")
    args = parser.parse_args()
    begin()
    tenth = max(round(4 * args.scale), 1)  # of the colour episodes
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = list(breakout_rows(int(4000 * args.scale)))
        colour = scenes(10 * tenth, args.pusht)
        few = {name: array[: tenth * EPISODE] for name, array in colour.items()}
        sources = {
            "Atari, Dopamine": (
                load_dopamine,
                write_dopamine(folder / "1", rows),
                write_dopamine(folder / "10", 10 * rows),
            ),
            "colour, zarr": (
                load_zarr,
                write_zarr(folder / "1.zarr", few),
                write_zarr(folder / "10.zarr", colour),
            ),
            "colour, HDF5": (
                load_hdf5,
                write_hdf5(folder / "1.h5", few),
                write_hdf5(folder / "10.h5", colour),
            ),
        }
        del colour, few

        results = []
        for label, (load, _, large) in sources.items():
            ours, theirs = best_seconds(partial(read, large), partial(load, large))
            results.append((label, ours, theirs, ours / theirs))
        table(["file", "`read`, s", "its own library, s", "ratio"], results)

        peaks = {label: [peak_megabytes(path) for path in paths] for label, (_, *paths) in sources.items()}
        results = [(label, small, large, large / small) for label, (small, large) in peaks.items()]
        table(["`convert --directory`", "peak MB", "at ten times the file", "ratio"], results)

        times = windows(folder / "10.zarr", folder / "10.h5", 10 * tenth)
        results = [(label, each, f"{times['replaybank'] / each:.3f}") for label, each in times.items()]
        table([f"{BATCH} random windows from", "µs", "replaybank ÷ it"], results)

    steps = int(100_000 * args.scale)
    timed = zip(("`stats`", "`returns_to_go`"), summaries(steps), summaries(10 * steps), strict=True)
    results = [(label, 1e3 * small, 1e3 * large, large / small) for label, small, large in timed]
    table(["call", f"ms at {steps:,} steps", f"at {10 * steps:,}", "ratio"], results)


if __name__ == "__main__":
    main()
