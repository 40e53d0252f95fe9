"""Seeded mutations of our own files. `make test` runs these with the kernels' bounds checked too."""

import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import replaybank
from replaybank.disk import snapshot
from tests.buffers.saved import BUILDERS, contents


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"abc", "cut off"),
        (b"step,reward\n1,2\n", "not a replaybank snapshot"),
        (pickle.dumps([0] * 99), "load_replay_buffer"),
        (b"\xff" * 8 + b"{}", "cut off or damaged"),
    ],
)
def test_foreign_files(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        replaybank.load(path)


def test_someone_elses_safetensors_and_no_file_at_all(path):
    with pytest.raises(FileNotFoundError):
        replaybank.load(path)
    save_file({"weight": np.zeros(3)}, path)
    with pytest.raises(ValueError, match="not a replaybank snapshot"):
        replaybank.load(path)


@pytest.mark.parametrize("name", ["tiles", "her", "record"])
def test_cut_off_extended_or_bit_flipped(path, name):
    BUILDERS[name]().save(path)
    good, rng = path.read_bytes(), np.random.default_rng(0)
    damaged = [good[:length] for length in rng.integers(len(good), size=30)] + [good[:-1], good + b"\0"]
    for bit in [*range(72), *rng.integers(8 * len(good), size=400)]:
        damaged.append(bytearray(good))
        damaged[-1][bit // 8] ^= 1 << (bit % 8)
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="Cannot load"):
            replaybank.load(path)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutated(value, rng):
    if isinstance(value, np.ndarray) and value.size and rng.random() < 0.8:
        flipped = value.copy()
        raw = flipped.reshape(-1).view(np.uint8)
        raw[rng.integers(raw.size)] ^= 1 << int(rng.integers(8))
        choices = [flipped] * 5 + [value[:-1], value[1:], value[::-1], value.ravel(), value.astype(np.int32)]
    elif type(value) is int and rng.random() < 0.8:
        choices = [value - 1, value + 1, value * 2, value // 2, 0, -1, 2**16, 2**40, 2**70]
    else:
        choices = [
            None,
            True,
            False,
            1,
            0.5,
            float("nan"),
            "tiles",
            "zstd",
            "rice",
            "Box",
            [],
            {},
            np.zeros(0),
            np.ones(2),
        ]
    return choices[rng.integers(len(choices))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [*BUILDERS, "version2/prioritized", "version2/lean-stacks", "version2/resets-plain"]
)
def test_a_right_checksum_over_wrong_contents_is_refused_or_safe(path, name):
    if name in BUILDERS:
        BUILDERS[name]().save(path)
    else:
        path.write_bytes((Path(__file__).parents[1] / "data" / f"{name}.snapshot").read_bytes())
    good, rng, refused = snapshot.read(path), np.random.default_rng(0), 0
    for _ in range(200):
        state = copy.deepcopy(good)
        candidates = list(places(state))
        node, key = candidates[rng.integers(len(candidates))]
        if rng.random() < 0.05:
            del node[key]
        else:
            node[key] = mutated(node[key], rng)
        snapshot.write(path, state)
        try:
            contents(replaybank.load(path, "cpu"))
        except ValueError as error:
            assert "Cannot load" in str(error) or "A stored frame is damaged" in str(error)
            refused += 1
    assert refused > 100


def segment(state):
    return state["bank"]["observations"][0]["segments"][-1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: segment(s)["blocks"].fill(60_000), "tile that does not exist"),
        (lambda s: segment(s)["base"].fill(60_000), "block that does not exist"),
        (lambda s: segment(s)["data"][2::3].fill(200), "outside its frame"),
        (lambda s: segment(s)["ends"].fill(3), "frames that do not exist"),
        (lambda s: segment(s)["ends"].fill(60_000), "frames that do not exist"),
        (lambda s: np.put(segment(s)["index"], 1, 5 << 23), "key frame"),
        (lambda s: s["bank"]["observations"][0]["segments"].pop(), "do not cover"),
        (lambda s: s["bank"]["schema"]["observation_space"].update(shape=[4, 2**20, 2**20]), "the limit is"),
        (
            lambda s: s["bank"].update(count=2**30) or s["bank"]["schema"].update(capacity=2**30),
            "'marks' is uint8 of shape",
        ),
        (lambda s: s["bank"]["schema"].update(capacity=2**40), "outside 2 to"),
    ],
)
def test_wrong_indices_and_sizes_are_named_before_any_large_allocation(path, damage, cause):
    BUILDERS["tiles"]().save(path)
    state = snapshot.read(path)
    damage(state)
    snapshot.write(path, state)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            replaybank.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: s["data"][:2].fill(255), "key that does not exist"),
        (lambda s: s["keys"][:1].fill(1), "colours that its frame cannot have"),
        (lambda s: s["keys"][:1].fill(9), "colours that its frame cannot have"),
        (lambda s: s["keys"][-9:].fill(255), "does not hold one frame"),
        (lambda s: s["keys"][1 : s["key_ends"][1] - 9].fill(255), "does not hold one frame"),
        (lambda s: s["key_ends"][1:2].fill(0), "key offsets"),
        (lambda s: s.update(key_ends=np.zeros(0, np.uint32)), "key offsets"),
    ],
)
def test_wrong_rice_codes_are_named(path, damage, cause):
    BUILDERS["rice"]().save(path)
    state = snapshot.read(path)
    damage(segment(state))
    snapshot.write(path, state)
    with pytest.raises(ValueError, match=cause):
        replaybank.load(path)
