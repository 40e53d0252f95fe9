"""Compare `add`, `sample` and bytes with an earlier commit: `python -m benchmarks.against COMMIT`.

Each version runs in a process of its own, and the two take turns on the same recorded play. A figure is this
checkout's divided by the commit's, so under 1 is better. The commit's core is compiled first, if it has one.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.measure import begin, table

ROOT = Path(__file__).parents[1]
OWN_SOURCE = (ROOT / "src").resolve()
VECTORS = "4 floats"
TURNS = 12


class Subject:
    """One buffer of the version that this process has imported."""

    def __init__(self, kind: str, name: str, steps: int) -> None:
        import numpy as np
        from gymnasium import spaces

        import replaybank
        from benchmarks import streams

        if name == VECTORS:
            shapes = spaces.Box(0, 1, (4,)), spaces.Discrete(2)
            obs = np.random.rand(steps + 1, 1, 4).astype("f4")
            rest = np.zeros(1, int), np.ones(1, np.float32), np.zeros(1, bool), [{}]
            self.steps = ((obs[t], obs[t + 1], *rest) for t in range(steps))
        else:
            stream = streams.load(name, steps)
            stack = 1 if name in streams.SCENES else streams.STACK
            shapes = stream.stacked_spaces(stack)
            self.steps = stream.transitions(stack=stack)
        self.turn = steps // TURNS
        self.is_bank = kind == "Bank"
        if self.is_bank:
            self.buffer: Any = replaybank.Bank(steps, *shapes, n_envs=1, autoreset="disabled", threads=1)
        else:
            self.buffer = replaybank.CompressedReplayBuffer(steps, *shapes, "cpu")
            self.buffer.threads = 1

    def add(self) -> float:
        seconds = 0.0
        for obs, next_obs, action, reward, done, infos in islice(self.steps, self.turn):
            start = perf_counter()
            if self.is_bank:
                self.buffer.add(obs, action, reward, next_obs, done, done)
            else:
                self.buffer.add(obs, next_obs, action, reward, done, infos)
            seconds += perf_counter() - start
        return seconds / self.turn

    def sample(self, size: int) -> float:
        times = []
        while len(times) < 5 or sum(times) < 0.02:
            start = perf_counter()
            self.buffer.sample(size)
            times.append(perf_counter() - start)
        return median(times)

    def nbytes(self) -> float:
        return self.buffer.nbytes


def serve(source: Path, pipe: Any) -> None:
    sys.path.insert(0, str(source))
    if source != OWN_SOURCE:  # An editable install has a finder of its own, which comes before sys.path.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "replaybank" not in type(finder).__module__]
    import torch

    import replaybank

    assert Path(replaybank.__file__).is_relative_to(source)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # On a shared machine, cores differ in speed.
    pipe.send(hasattr(replaybank, "Bank"))
    while request := pipe.recv():
        if request[0] == "new":
            subject = Subject(*request[1:])
        pipe.send(None if request[0] == "new" else getattr(subject, request[0])(*request[1:]))


def ask(pipes: list[Any], *request: Any) -> list[Any]:
    return [pipe.send(request) or pipe.recv() for pipe in pipes]


def ratio(pipes: list[Any], *request: Any) -> float:
    """The first turn, in which a release before 0.4 compiles its kernels, is left out."""
    turns = [ask(pipes[::order], *request)[::order] for order in [1, -1] * (TURNS // 2)][1:]
    return median(ours / theirs for ours, theirs in turns)


def compare(pipes: list[Any], kind: str, names: list[str], steps: int) -> list[list[Any]]:
    rows = []
    for name in names:
        ask(pipes, "new", kind, name, steps)
        times = ratio(pipes, "add"), ratio(pipes, "sample", 32), ratio(pipes, "sample", 256)
        ours, theirs = ask(pipes, "nbytes")
        rows.append([name, *times, ours / theirs])
    return rows + [["geometric mean", *map(geometric_mean, list(zip(*rows, strict=True))[1:])]] * (
        len(rows) > 1
    )


def installed(commit: str, folder: Path) -> Path:
    """The folder that the commit's package can be imported from."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    if not (folder / "cpp").exists():
        return folder / "src"
    options = ["--quiet", "--no-deps", "--target", str(folder / "site")]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, folder], check=True)
    return folder / "site"


def main() -> None:
    from benchmarks import streams

    groups = {
        "games": (streams.TEN_GAMES, 30_000),
        "vectors": ([VECTORS], 30_000),
        "scenes": (streams.SCENES, streams.SCENE_STEPS),
        "doom": (streams.DOOM, 5000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--data", nargs="+", choices=groups, default=["games", "vectors", "scenes"])
    parser.add_argument("--only", nargs="+", help="the names of some games or scenes")
    args = parser.parse_args()
    begin()
    with TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        pipes = []
        for source in (OWN_SOURCE, installed(args.commit, Path(folder))):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(source.resolve(), theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        has_banks = [pipe.recv() for pipe in pipes]
        for kind in ["CompressedReplayBuffer", "Bank"][: 1 + all(has_banks)]:
            for names, steps in map(groups.get, args.data):
                rows = compare(pipes, kind, [x for x in names if x in (args.only or names)], steps)
                table((kind, "add", "sample(32)", "sample(256)", "bytes"), rows)
        for pipe in pipes:
            pipe.send(None)


if __name__ == "__main__":
    main()
