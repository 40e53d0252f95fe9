"""Feed a bank chunks that were changed at random and given a true checksum. The argument is how many.

Each must be refused with a ValueError that changes nothing, or be taken in and read back without a crash.
"""

import copy
import resource
import sys

import numpy as np
from gymnasium import spaces

from replaybank import Bank, Chunk
from replaybank.disk import snapshot
from tests.bank import saved

ODD = (
    None,
    -1,
    0,
    1,
    2,
    3,
    65,
    1 << 16,
    1 << 31,
    1 << 62,
    1 << 70,
    0.5,
    True,
    "",
    "tiles",
    "rice",
    [],
    {},
    [1 << 40],
)


def samples():
    """Pairs of an empty bank and a chunk that it takes, with every codec that is chosen."""
    yield saved.with_actors(chunks=0).bank, saved.with_actors().chunks[0]
    rng, space = np.random.default_rng(0), spaces.Box(0, 255, (3, 16, 20), np.uint8)
    shades = rng.integers(-2, 3, (3, 16, 60)).cumsum(2)
    for draw in (
        lambda t: shades[..., t : t + 20],
        lambda t: shades[..., :20] + rng.integers(3, size=space.shape),
        lambda t: rng.integers(256, size=space.shape),
    ):
        bank = Bank(50, space, spaces.Discrete(2), prioritized=True)
        recorder = bank.recorder()
        obs = np.stack([draw(t) for t in range(40)]).astype(np.uint8)
        recorder.add_episode(obs, np.zeros(39), np.zeros(39), terminated=True, priority=2, meta={"a": 1})
        yield bank, recorder.take()
    space = spaces.Box(0, 255, (24, 48), np.uint8)
    bank = Bank(50, space, spaces.Discrete(2))
    recorder = bank.recorder()
    recorder.add_episode(77 * rng.integers(4, size=(50, 24, 48)), [0] * 49, [0] * 49, terminated=True)
    yield bank, recorder.take()


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutate(state, rng):
    node, key = (found := list(places(state)))[rng.integers(len(found))]
    value, kind = node[key], rng.integers(8)
    if not (isinstance(value, np.ndarray) and value.size and kind):
        node[key] = copy.copy(ODD[rng.integers(len(ODD))])
    elif kind < 3:
        node[key] = [value[:-1], value.astype(np.float16), value[None], value[::-1]][rng.integers(4)]
    else:
        value.reshape(-1).view(np.uint8)[rng.integers(value.nbytes)] ^= 1 << int(rng.integers(8))


def main(rounds):
    pairs, rng, taken = [(bank, chunk.to_bytes()) for bank, chunk in samples()], np.random.default_rng(0), 0
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    for turn in range(rounds):
        bank, data = pairs[turn % len(pairs)]
        state = snapshot.parse(np.frombuffer(bytearray(data), np.uint8))[0] | {"recorder": str(turn)}
        with np.errstate(all="ignore"):
            mutate(state, rng)
        changed, before = bytearray(snapshot.to_bytes(state)), bank.ids
        if turn % 10 == 0:  # the header itself
            changed[rng.integers(8 + int.from_bytes(changed[:8], "little"))] = rng.integers(32, 127)
        try:
            ids = bank.add_chunk(Chunk.from_bytes(changed))
        except ValueError:
            assert np.array_equal(bank.ids, before)
        else:
            taken += 1
            bank.get(ids, n_steps=3)
            assert len(bank.copy().episodes) == len(list(bank.episodes))
    assert rounds / 20 < taken < rounds / 2, taken


if __name__ == "__main__":
    main(int(sys.argv[1]))
