"""What each codec earns: `python -m benchmarks.leave_out`.

The same play is stored with every codec to choose from, and again without each codec that it came to use. A
figure is the buffer's without the codec, divided by that with it, so over 1 means that the codec helps.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import islice
from statistics import geometric_mean
from typing import Any

from benchmarks import scenes, streams
from benchmarks.measure import alternate, begin, table
from replaybank.codec.registry import CODECS

GAME_STEPS, DOOM_STEPS = 10_000, 2000


def filled(name: str, without: Any = None) -> Any:
    is_game = name in streams.TEN_GAMES
    stream = streams.load(name, 30_000) if is_game else scenes.load(name)
    stack = streams.STACK if is_game or name in streams.DOOM else 1
    steps = GAME_STEPS if is_game else DOOM_STEPS if name in streams.DOOM else len(stream.dones)
    buffer = scenes.ours(steps, stream.stacked_spaces(stack))
    if without:
        store_of(buffer).avoid(without)
    scenes.fill(buffer, islice(stream.transitions(stack=stack), steps))
    return buffer


def store_of(buffer: Any) -> Any:
    return buffer.bank._ring.stores[0]


def main() -> None:
    names = (*streams.TEN_GAMES, *streams.SCENES, *streams.DOOM, *streams.SENSORS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--codecs", nargs="+", default=[codec.NAME for codec in CODECS[:-1]])
    args = parser.parse_args()
    begin()
    rows = defaultdict(list)
    for name in args.only:
        whole = filled(name)
        segments = store_of(whole).segments
        held = {codec: sum(x.rows for x in segments if type(x.tracks[0].log) is codec) for codec in CODECS}
        for codec in CODECS:
            if codec.NAME in args.codecs and 10 * held[codec] > sum(held.values()):
                less = filled(name, codec)
                times = alternate({"with": partial(whole.sample, 32), "without": partial(less.sample, 32)}, 5)
                rows[codec.NAME].append([name, less.nbytes / whole.nbytes, times["without"] / times["with"]])
    for codec, found in rows.items():
        means = map(geometric_mean, list(zip(*found, strict=True))[1:])
        table([f"without {codec}", "bytes", "sample(32)"], [*found, ["geometric mean", *means]])


if __name__ == "__main__":
    main()
