"""Change snapshots, chunks and banks on disk at random, give them true checksums, and open them.

Each must be refused with a ValueError that changes nothing, or be read and added to without a crash.
`make fuzz` runs this under AddressSanitizer. `--first` repeats a run from one of its rounds.
"""

import argparse
import faulthandler
import os
import resource
import shutil
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from replaybank import Bank, Chunk, _saved
from replaybank.codec.registry import CODECS
from replaybank.disk import snapshot
from replaybank.storage.columns import Overwritten
from tests.bank.actors import Actor
from tests.bank.mutations import mutate, places
from tests.bank.twin import World
from tests.pictures import KINDS, film, slopes

DATA = Path(__file__).parents[1] / "data"
MOST_BYTES = 3 << 30
MOST_SECONDS = 60  # for one round


def episodes():
    """Observations that lead to every codec and layout."""
    shapes = {"sprites": (24, 48), "scrolling": (3, 32, 48), "levels": (24, 48)}
    for kind in KINDS:
        yield film(kind, 40, shapes.get(kind, (3, 16, 20)))
    sprites = film("sprites", 43, (24, 24))
    yield np.stack([sprites[step : step + 40] for step in range(4)], axis=-1)
    yield film("shaded", 40, (3, 16, 20)) / np.float32(255)
    yield slopes(40, (16, 60), np.uint16)


def write_originals(folder):
    """Write snapshots and banks on disk. Give each chunk, with a function that makes a bank for it."""
    chunks = []
    for number, obs in enumerate(episodes()):
        space = spaces.Box(0, 255, obs.shape[1:], obs.dtype)

        def new_bank(space=space, **options):
            return Bank(70, space, spaces.Discrete(2), prioritized=True, **options)

        with new_bank(directory=folder / f"{number}") as bank:
            recorder = bank.recorder()
            for each in (bank, recorder):
                each.add_episode(obs, np.zeros(39), np.zeros(39), terminated=True, priority=2, meta={"a": 1})
            chunk = recorder.take()
            bank.add_chunk(chunk)
            bank.save(folder / f"{number}.snapshot")
        chunks.append((chunk.to_bytes(), new_bank))

    def new_world(**options):
        return World(90, 2, "next_step", "nested", fields=["latent", "mode"], **options)

    world = new_world(directory=folder / "actors").play(30)
    chunk = Actor(world.bank, 2, "no_final_obs", "nested", ["latent", "mode"], 1).play(20).recorder.take()
    world.bank.add_chunk(chunk)
    world.bank.save(folder / "actors.snapshot")
    world.bank.close()
    chunks.append((chunk.to_bytes(), lambda: new_world().bank))

    states = [parsed(data) for data, _ in chunks]
    codecs = {node[key] for node, key in places(states) if key == "codec"}
    assert codecs == {codec.NAME for codec in CODECS}, f"The originals have only {codecs}."
    return chunks


def parsed(data):
    return snapshot.parse(np.frombuffer(bytearray(data), np.uint8))[0]


def changed(data, rng):
    state = parsed(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        mutate(state, rng)
    result = bytearray(snapshot.to_bytes(state))
    if rng.random() < 0.03:  # the header itself
        result[rng.integers(8 + int.from_bytes(result[:8], "little"))] = rng.integers(32, 127)
    return result


def add_steps(bank):
    def steps(space, count):
        batch = batch_space(space, count)
        batch.seed(0)
        return batch.sample()

    fields = {name: steps(space, 2) for name, space in bank.fields.items()}
    obs = steps(bank.observation_space, 3)
    bank.add_episode(obs, steps(bank.action_space, 2), np.zeros(2), terminated=True, **fields)


def use(bank):
    """Reach every part of the core that reads what was saved. A refusal is no fault."""
    for call in (
        lambda: bank.get(bank.ids[-300:], n_steps=3),
        lambda: bank.sample(8),
        lambda: bank.sample_sequences(4, 3, cross_episodes=True),
        lambda: bank.sample_windows(4, obs=(-2, 0, 3)),
        lambda: bank.locate(bank.future(bank.ids[-20:])),
        lambda: [episode.obs[:2] for episode in bank.episodes[:3]],
        lambda: bank.copy().sample(8),
        lambda: bank.select(lambda episode: len(episode) % 2).sample(8),
        lambda: add_steps(bank),
        lambda: bank.sample(8, n_steps=2),
    ):
        with suppress(ValueError, Overwritten):
            call()


def try_chunk(original, scratch, rng):
    data, new_bank = original
    bank = new_bank()
    try:
        ids = bank.add_chunk(Chunk.from_bytes(changed(data, rng)))
    except ValueError:
        assert len(bank) == 0
        return False
    bank.get(ids[ids >= 0], n_steps=3)  # What has been taken in must be readable.
    assert len(bank.copy().episodes) == len(bank.episodes)
    use(bank)
    return True


def try_snapshot(original, scratch, rng):
    scratch.write_bytes(changed(original.read_bytes(), rng))
    try:
        bank = Bank.load(scratch)
    except ValueError:
        return False
    use(bank)
    return True


def change_folder(folder, rng):
    manifest = folder / "bank.manifest"
    others = sorted(path for path in folder.iterdir() if path.stat().st_size and path.suffix != ".lock")
    path = manifest if rng.random() < 0.3 else others[rng.integers(len(others))]
    if path == manifest:
        path.write_bytes(changed(path.read_bytes(), rng))
    elif path.suffix == ".piece":  # It is named after its checksum.
        piece = parsed(path.read_bytes())
        mutate(piece, rng)
        checksum = snapshot.pack(piece).checksum
        path.with_stem(checksum).write_bytes(snapshot.to_bytes(piece))
        state = parsed(manifest.read_bytes())
        for node, key in places(state):
            if isinstance(node[key], str) and node[key] == path.stem:
                node[key] = checksum
        manifest.write_bytes(snapshot.to_bytes(state))
    else:  # the rows of a field
        data = bytearray(path.read_bytes())
        at = rng.integers(len(data))
        data[at] ^= 1 << rng.integers(8)
        path.write_bytes(data if rng.random() < 0.7 else data[:at])


def try_folder(original, scratch, rng):
    shutil.copytree(original, scratch)
    change_folder(scratch, rng)
    try:
        bank = Bank.open(scratch, readonly=bool(rng.random() < 0.7))
    except ValueError:
        return False
    use(bank)
    with suppress(ValueError):
        bank.close()
    return True


def set_limits():
    if "ASAN_OPTIONS" not in os.environ:  # AddressSanitizer has its own cap, and reserves terabytes.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    # The arrays of a file lie side by side. Only when they are apart is a read past the end of one seen.
    checked_array = _saved.array
    _saved.array = lambda *arguments, **options: checked_array(*arguments, **options).copy()
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=1000)
    arguments = parser.parse_args()
    set_limits()
    opened = Counter()
    faults = {}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        chunks = write_originals(folder)
        snapshots = sorted(folder.glob("*.snapshot"))
        folders = sorted(path.parent for path in folder.glob("*/bank.manifest"))
        readers = [
            (try_chunk, chunks),
            (try_snapshot, snapshots),
            (try_folder, folders),
            (try_snapshot, sorted(DATA.glob("*/*.snapshot"))),
            (try_folder, sorted(path.parent for path in DATA.glob("*/*/bank.manifest"))),
        ]
        for turn in range(arguments.first, arguments.first + arguments.rounds):
            print(f"round {turn}", end="\r", file=sys.stderr)  # which a crash leaves on the screen
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            rng = np.random.default_rng([arguments.seed, turn])
            reader, originals = readers[turn % len(readers)]
            with TemporaryDirectory(dir=folder) as scratch:
                try:
                    original = originals[rng.integers(len(originals))]
                    opened[reader.__name__] += reader(original, Path(scratch, "changed"), rng)
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    faults.setdefault(str(place), f"round {turn}: {traceback.format_exc(-4)}")
    print(f"Of {arguments.rounds} changed files, these opened: {dict(opened)}", *faults.values(), sep="\n")
    assert not faults
    assert min(opened.values()) >= arguments.rounds // 100, "Too few changes get as far as the core."


if __name__ == "__main__":
    main()
