"""Columns keep the narrowest type that holds their values, and give every bit back."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaybank import Bank
from replaybank.storage import packed
from replaybank.storage.columns import Column

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdg"]
ODD = [0.0, -0.0, 1.0, np.nan, np.inf, -np.inf, 2.0**-130, 2.0**-24]
STEP = spaces.Discrete(2)


def same_bits(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if found.dtype == np.longdouble:  # which has bytes that mean nothing
        np.testing.assert_array_equal(found, wanted)
    else:
        assert found.tobytes() == wanted.tobytes()


def bfloat16(values):
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


KINDS = {
    "bits": lambda rng, shape: rng.integers(0, 2, shape),
    "uint8": lambda rng, shape: rng.integers(0, 256, shape),
    "int8": lambda rng, shape: rng.integers(-128, 128, shape),
    "int16": lambda rng, shape: rng.integers(-(2**15), 2**15, shape),
    "uint16": lambda rng, shape: rng.integers(0, 2**16, shape),
    "bfloat16": lambda rng, shape: bfloat16(rng.normal(size=shape)),
    "float16": lambda rng, shape: rng.normal(size=shape).astype(np.float16),
    "int32": lambda rng, shape: rng.integers(-(2**31), 2**31, shape),
    "float32": lambda rng, shape: rng.normal(size=shape).astype(np.float32),
    "odd": lambda rng, shape: rng.choice(ODD, shape),
}


def values_of(kind, rng, shape, dtype):
    if kind == "noise" and dtype.char not in "?g":  # with NaNs of every payload
        return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)
    with np.errstate(all="ignore"):
        return KINDS.get(kind, KINDS["float32"])(rng, shape).astype(dtype)


def put(column, slots, values):
    column.prepare_update(slots, values)
    column.update(slots, values)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(packed, "_BLOCK_BYTES", 512)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(), (3,), (2, 20), (0,)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_mix_of_values_comes_back(dtype, shape):
    rng = np.random.default_rng(0)
    for round_ in range(12):
        column = Column(70, shape, dtype, is_whole=round_ % 3 == 0)
        plain = np.zeros((70, *shape), dtype)
        for kind in rng.choice([*KINDS, "noise"], 4):
            slots = rng.permutation(70)[: rng.integers(1, 30)]
            plain[slots] = values = values_of(kind, rng, (len(slots), *shape), dtype)
            put(column, slots, values)
            order = rng.integers(0, 70, (20, 7))
            same_bits(column.take(order, order), plain[order])
            other = Column(70, shape, dtype, is_whole=round_ % 2 == 0)
            other.restore(pickle.loads(pickle.dumps(column.state(70))), 70)
            same_bits(other.take(order, order), plain[order])


@pytest.mark.parametrize(
    ("dtype", "kind", "bits"),
    [
        *[
            (np.float32, *each)
            for each in zip(["bits", "uint8", "int8", "int16"], [1, 8, 8, 16], strict=True)
        ],
        *[(np.float32, kind, 16) for kind in ("bfloat16", "float16")],
        *[(np.float64, kind, 16) for kind in ("bfloat16", "float16")],
        (np.float32, "float32", 32),
        (np.float64, "float32", 32),
        (np.float16, "bits", 1),
        (np.bool_, "bits", 1),
        (np.int64, "uint16", 16),
        (np.int64, "int32", 32),
        (np.uint64, "uint8", 8),
    ],
)
def test_the_size_is_that_of_the_narrowest_type(dtype, kind, bits):
    column = Column(100, (64,), np.dtype(dtype))
    assert column.nbytes == 0
    put(column, np.arange(100), values_of(kind, np.random.default_rng(0), (100, 64), np.dtype(dtype)))
    assert column.nbytes == 100 * 64 * bits // 8


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_16_bit_float_comes_back_even_if_subnormals_are_flushed(dtype, flush):
    patterns = np.arange(1 << 16)
    with np.errstate(invalid="ignore"):
        halves = patterns.astype(np.uint16).view(np.float16).astype(dtype)
        brains = (patterns.astype(np.uint32) << 16).view(np.float32).astype(dtype)
    for values in (halves, brains):
        column = Column(len(values), (), np.dtype(dtype))
        put(column, patterns, values)
        torch.set_flush_denormal(flush)
        try:
            found = column.take(patterns, patterns)
        finally:
            torch.set_flush_denormal(False)
        same_bits(found, values)
        assert dtype == np.float64 or column.nbytes == 2 * len(values)


LATENTS = {
    "deter": spaces.Box(-np.inf, np.inf, (8192,), np.float32),
    "stoch": spaces.Box(0, 1, (32, 64), np.float32),
}


def latents(rng, steps):
    deter = bfloat16(rng.normal(size=(steps, 8192)))
    return {"deter": deter, "stoch": np.eye(64, dtype=np.float32)[rng.integers(0, 64, (steps, 32))]}


def add_steps(bank, fields):
    steps = len(next(iter(fields.values())))
    zeros = np.zeros(steps, int)
    return bank.add_episode(np.zeros(steps + 1, int), zeros, zeros, terminated=True, **fields)


def held(bank, name):
    return bank.get(bank.ids).fields[name]


def test_a_capacity_takes_no_memory_for_fields():
    banks = [Bank(5_000_000, STEP, STEP, fields=LATENTS), Bank(5_000_000, STEP, STEP)]
    assert banks[0].nbytes == banks[1].nbytes
    add_steps(banks[0], latents(np.random.default_rng(0), 3))
    banks[1].add_episode(np.zeros(4, int), np.zeros(3, int), np.zeros(3), terminated=True)
    assert banks[0].nbytes - banks[1].nbytes < 1 << 20


def test_an_odd_value_widens_one_block_until_the_ring_has_passed():
    rng = np.random.default_rng(0)
    bank = Bank(256, STEP, STEP, fields=LATENTS)
    fields = latents(rng, 256)
    ids = add_steps(bank, fields)
    narrow = bank.nbytes
    assert narrow < 256 * 17_000
    fields["deter"][40, 5] = 0.1
    bank.update(ids[40:41], deter=fields["deter"][40:41])
    assert 0 < bank.nbytes - narrow <= 1 << 19
    same_bits(held(bank, "deter"), fields["deter"])
    for _ in range(8):
        add_steps(bank, latents(rng, 32))
    assert bank.nbytes == narrow


@pytest.mark.parametrize("capacity", [64, None])
def test_on_disk_and_in_files(tmp_path, capacity):
    rng = np.random.default_rng(0)
    folder = tmp_path / "bank"
    bank = Bank(capacity, STEP, STEP, fields=LATENTS, directory=folder)
    fields = latents(rng, 64)
    ids = add_steps(bank, fields)
    bank.flush()
    assert {path.name for path in folder.glob("*.rows")} == {"2.bfloat16.rows", "3.bits.rows"}
    bank.save(tmp_path / "snapshot")
    assert (tmp_path / "snapshot").stat().st_size < 64 * 17_000
    reader = Bank.open(folder, readonly=True)
    for kind in ["odd", "bfloat16", "noise", "bfloat16", "bits", "bits"]:
        for rows in rng.integers(0, 64, (2, 9)):
            rows = np.unique(rows)
            fields["deter"][rows] = values_of(kind, rng, (len(rows), 8192), np.dtype(np.float32))
            bank.update(ids[rows], deter=fields["deter"][rows])
            same_bits(held(bank, "deter"), fields["deter"])
        bank.flush()
        same_bits(held(reader, "deter"), fields["deter"])
    bank.save(tmp_path / "snapshot")
    bank.close()
    with Bank.open(folder) as again:
        for each in (again, Bank.load(tmp_path / "snapshot"), again.copy()):
            for name, values in fields.items():
                same_bits(held(each, name), values)


def test_a_small_field_on_disk_is_widened_under_a_reader(tmp_path):
    rng = np.random.default_rng(0)
    fields = {"x": spaces.Box(-np.inf, np.inf, (20,), np.float32)}
    with Bank(20_000, STEP, STEP, fields=fields, directory=tmp_path) as bank:
        bank.flush()
        reader = Bank.open(tmp_path, readonly=True)
        added = []
        for kind in ["bits", "bits", "int8", "bfloat16", "bfloat16", "noise"]:
            added.append(values_of(kind, rng, (12_000, 20), np.dtype(np.float32)))
            add_steps(bank, {"x": added[-1]})
            bank.flush()
            same_bits(held(reader, "x"), np.concatenate(added)[-20_000:])


def of_version_9(directory=None):
    """Under blocks of 512 bytes, this is what tests/data/version9 holds."""
    rng = np.random.default_rng(0)
    fields = {"large": spaces.Box(-np.inf, np.inf, (64,)), "small": spaces.Box(0, 1, (12,))}
    bank = Bank(20, spaces.Box(0, 99, (5,)), STEP, fields=fields, directory=directory)
    for kind in [*KINDS, "noise"]:
        obs = rng.integers(0, 99, (3, 5))
        large = values_of(kind, rng, (2, 64), np.dtype(np.float32))
        bank.add_episode(obs, [0, 1], [0, 1], terminated=True, large=large, small=rng.integers(0, 2, (2, 12)))
    return bank


@pytest.mark.parametrize("name", ["packed.snapshot", "packed"])
def test_what_version_9_saved(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "version9", tmp_path / "data")
    found, wanted = (bank.get(bank.ids) for bank in (Bank.load(folder / name), of_version_9()))
    for part in ("large", "small"):
        same_bits(found.fields[part], wanted.fields[part])
    same_bits(found.obs, wanted.obs)
    same_bits(found.next_obs, wanted.next_obs)
