"""A reader follows each flush with work in proportion to it, and then holds what a new reader would."""

import itertools
import os
import shutil
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank
from replaybank.disk import patches, state_folder
from replaybank.sampling import priorities
from tests.bank import numbered
from tests.bank.numbered import check_bank, check_episode
from tests.bank.test_disk_failures import quick_disk  # noqa: F401
from tests.interrupts import interrupted
from tests.play import assert_same

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
SPACE = spaces.Box(0, 1, (3,))


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a small bank has chunks and patches."""
    monkeypatch.setattr(patches, "_CHUNK_BYTES", 400)
    for module in (patches, state_folder):
        monkeypatch.setattr(module, "INLINE_BYTES", 100)


def assert_as_new(reader):
    new = Bank.open(reader.directory, readonly=True)
    assert reader.ids.tolist() == new.ids.tolist()
    assert_same(tuple(reader.get(new.ids, n_steps=3)), tuple(new.get(new.ids, n_steps=3)))
    assert_same(reader.locate(new.ids), new.locate(new.ids))
    assert_same(*(each.get_windows(new.ids, action=(-2, -1)).action for each in (reader, new)))
    new._ring.rng.bit_generator.state = reader._ring.rng.bit_generator.state
    assert_same(*(tuple(each.sample(2000, normalize="buffer")) for each in (reader, new)))


@pytest.mark.parametrize("seed", range(4))
def test_it_holds_what_a_new_reader_does(tmp_path, small_pieces, seed):
    rng, fields = np.random.default_rng(seed), {"small": SPACE, "large": spaces.Box(0, 1, (70,))}
    options = {"n_envs": 4, "autoreset": "disabled", "prioritized": True, "directory": tmp_path}
    writer = Bank(700, SPACE, spaces.Discrete(9), fields=fields, **options)
    reader, obs = Bank.open(tmp_path, readonly=True), np.zeros((4, 3), np.float32)
    ring = reader._ring

    def values(size):
        """Often the same as before, so that a chunk is written again with its old name."""
        return {name: np.full((size, *each.shape), rng.integers(2), "f4") for name, each in fields.items()}

    for turn in range(70):
        for _ in range(rng.choice([0, 1, 3, 30]) if turn else 1):
            envs = rng.permutation(4)[: rng.integers(1, 5)] if turn > 10 * seed else np.arange(4)
            size, last = len(envs), obs[envs]
            obs[envs] = rng.random((size, 3))
            step = rng.integers(9, size=size), np.full(size, 0.5 if turn > 30 else 1), obs[envs]
            writer.add(last, *step, rng.random(size) < 0.1, np.zeros(size), env_ids=envs, **values(size))
        for _ in range(rng.integers(3)):
            ids = rng.choice(writer.ids, rng.choice([1, 10, 60, 500]))
            writer.update(ids, **values(len(ids)))
            writer.update_priorities(ids, rng.integers(1, 3, len(ids)))
            writer.flush()
        writer.flush()
        assert_as_new(reader)
    assert reader._ring is ring and writer.ids[0] > 0


def test_it_follows_a_backup_from_before_some_updates(tmp_path, small_pieces):
    folder = tmp_path / "bank"
    writer = numbered.add(numbered.new(folder, prioritized=True), 200)
    for version in range(4):
        numbered.update(writer, writer.ids[version :: 5 + 20 * version], version)
        writer.update_priorities(writer.ids[version::40], np.full(5, version + 2))
        writer.flush()
        shutil.copytree(folder, tmp_path / str(version))
    writer.close()
    reader = Bank.open(folder, readonly=True)
    for version in (2, 0, 3, 1):
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / str(version), folder)
        assert_as_new(reader)


def test_a_view_samples_by_the_priorities_of_the_last_flush(tmp_path, small_pieces):
    writer = numbered.add(numbered.new(tmp_path, prioritized=True, alpha=1), 200)
    writer.flush()
    view = Bank.open(tmp_path, readonly=True).view(lambda episode: episode.id[0] < 50)
    for power, id in enumerate([3, 44, 17], 1):
        writer.update_priorities([id, 100], [1e9**power] * 2)
        writer.flush()
        assert set(view.sample(20).id) == {id}


def test_what_is_kept_or_being_copied_stays_at_its_flush(tmp_path):
    writer = numbered.add(numbered.new(tmp_path, width=2), 300)
    reader = Bank.open(tmp_path, readonly=True)

    def overtake(episode=None):
        numbered.add(writer, 30).flush()
        return reader.ids[-1] == writer.ids[-1]

    assert overtake()
    for keep in (lambda: reader.episodes[:1], lambda: [reader.episodes[0]]):
        kept = keep()
        assert overtake()
        check_episode(kept[0])
        del kept
    check_bank(copy := reader.select(overtake))
    assert len(copy) == 300


def test_an_interrupt_leaves_a_reader_whole(tmp_path, small_pieces):
    writer = numbered.add(numbered.new(tmp_path, 40, prioritized=True), 50)
    reader = Bank.open(tmp_path, readonly=True)
    for line in itertools.count(0, 23):
        numbered.update(numbered.add(writer, 2), writer.ids[::7], line)
        writer.flush()
        if not interrupted(lambda: len(reader), line):
            break
        assert_as_new(reader)
    assert line > 500


def test_its_work_does_not_grow_with_the_bank(tmp_path, monkeypatch):
    writer = Bank(1_000_000, SPACE, spaces.Discrete(2), prioritized=True, directory=tmp_path)
    rng, zeros = np.random.default_rng(0), np.zeros(1_000_000)
    obs = rng.random((1_000_001, 3), np.float32)
    writer.add_episode(obs, zeros, zeros + 0.5, terminated=True)
    writer.flush()
    reader = Bank.open(tmp_path, readonly=True)
    reader.sample(32)
    mapped = Mock(wraps=state_folder.map_file)
    refreshed = Mock()
    for step in range(3):
        writer.add(obs[step], 0, 1, obs[step + 1], False, False)
        writer.update_priorities(writer.sample(32).id, rng.random(32, np.float32))
        writer.flush()
        with monkeypatch.context() as spies:
            spies.setattr(state_folder, "map_file", mapped)
            spies.setattr(priorities.Priorities, "restore", refreshed)
            tracemalloc.start()
            reader.sample(32)
            allocated = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert mapped.call_count == refreshed.call_count == 0
        assert allocated < writer.nbytes / 6 and reader.ids[-1] == writer.ids[-1]
