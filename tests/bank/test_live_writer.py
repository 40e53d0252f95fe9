"""Whoever reads a bank on disk gets values that the transition really had, or an error that says why not."""

import inspect
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank, Mixture
from replaybank.adapters.torch import Transitions
from replaybank.schema.tree import mapped
from tests.bank import numbered
from tests.bank.numbered import check, check_bank, check_episode

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


def saved_and_loaded(bank, scratch):
    bank.save(scratch / "snapshot")
    return Bank.load(scratch / "snapshot")


def check_windows(windows):
    check(windows._replace(id=windows.id[:, None]))


def check_first_steps(episodes):
    check_windows(episodes._replace(obs=episodes.obs[:, :1]))


def check_stats(stats):
    """Each field of a transition is its reward, plus a fraction."""
    for field in stats["fields"].values():
        assert (field.min.astype(int) == stats["reward"].min).all()
        assert (field.max.astype(int) == stats["reward"].max).all()


READS = {
    "stats": lambda bank, _: check_stats(bank.stats()),
    "sample": lambda bank, _: check(bank.sample(32)),
    "get": lambda bank, _: check(bank.get(bank.ids[-200:])),
    "sample_sequences": lambda bank, _: check(bank.sample_sequences(4, 12, cross_episodes=True)),
    "get_sequences": lambda bank, _: check(bank.get_sequences(bank.ids[-200:], 1)),
    "sample_episodes": lambda bank, _: check_first_steps(bank.sample_episodes(16, length=1)),
    "sample_windows": lambda bank, _: check_windows(bank.sample_windows(16)),
    "get_windows": lambda bank, _: check_windows(bank.get_windows(bank.ids[-200:])),
    "view": lambda bank, _: check(bank.view(bank.episodes[-9:]).sample(16)),
    "split": lambda bank, _: check(bank.split(0.5)[0].sample(16)),
    "on": lambda bank, _: check(mapped(np.asarray, bank.on("cpu").sample(16))),
    "batches": lambda bank, _: check(next(bank.batches(16))),
    "episodes": lambda bank, _: [check_episode(episode) for episode in bank.episodes[::5]],
    "select": lambda bank, _: check_bank(bank.select(lambda episode: episode.id[0] % 30 == 0)),
    "copy": lambda bank, _: check_bank(bank.copy()),
    "concatenate": lambda bank, _: check_bank(Bank.concatenate([bank, bank])),
    "save": lambda bank, scratch: check_bank(saved_and_loaded(bank, scratch)),
    "load": lambda bank, _: check_bank(Bank.load(bank.directory)),
    "open": lambda bank, _: check(Bank.open(bank.directory, readonly=True).sample(32)),
    "__getstate__": lambda bank, _: check(pickle.loads(pickle.dumps(bank)).sample(32)),
    "a mixture": lambda bank, _: check(Mixture([bank, bank], [1, 1]).sample(32)),
    "a pickled episode": lambda bank, _: check_episode(pickle.loads(pickle.dumps(bank.episodes[-1]))),
}
GIVE_NO_VALUES = [
    "add",
    "locate",
    "future",
    "extend",
    "add_episode",
    "add_chunk",
    "end_episode",
    "gamma",
    "add_field",
    "from_arrays",
    "from_episodes",
    "meta",
    "returns_to_go",
    "priorities",
    "reward_space",
    "recorder",
    "update",
    "update_priorities",
    "flush",
    "close",
    "for_env",
    "ids",
    "capacity",
    "nbytes",
    "observation_space",
    "action_space",
    "fields",
    "n_envs",
    "threads",
    "directory",
]


def test_every_member_is_covered():
    members = {name for name, _ in inspect.getmembers(Bank) if not name.startswith("_")}
    assert members - READS.keys() == set(GIVE_NO_VALUES)


def attempt(read, *args):
    """Whether it gave values. They have then been checked."""
    try:
        read(*args)
    except KeyError as error:
        assert "has since replaced" in str(error) or "has no transition with the id" in str(error)
        return False
    return True


@contextmanager
def live_writer(folder, width):
    command = [sys.executable, "-m", numbered.__name__, folder, str(width)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            yield
            assert writer.poll() is None
        finally:
            writer.kill()


@pytest.mark.parametrize("width", [80, 8000])
def test_every_way_to_read_beside_a_writer_in_another_process(tmp_path, width):
    with live_writer(tmp_path / "bank", width):
        reader, worked = Bank.open(tmp_path / "bank", readonly=True), Counter()
        first, kept = reader.ids[0], reader.episodes
        for _ in range(4):
            worked.update(name for name, read in READS.items() if attempt(read, reader, tmp_path))
            attempt(lambda: check_episode(kept[0]))
        assert worked.keys() == READS.keys()
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda _: check(reader.sample(32)), range(150)))
        child = multiprocessing.get_context("fork").Process(
            target=lambda: [check(reader.sample(32)) for _ in range(30)]
        )
        child.start()
        child.join()
        assert child.exitcode == 0 and reader.ids[0] > first


def test_what_was_kept_from_earlier_is_never_another_transitions(tmp_path):
    closed = numbered.add(numbered.new(tmp_path / "bank"), 600)  # so that later rows go to the same file
    closed.close()
    kept = Bank.open(tmp_path / "bank", readonly=True).episodes
    check_episode(kept[0])
    numbered.add(Bank.open(tmp_path / "bank"), 600).close()
    with pytest.raises(KeyError, match="has since replaced"):
        kept[0]
    opens_anew = {"load", "open"}
    assert {name for name, read in READS.items() if attempt(read, closed, tmp_path)} == opens_anew


def test_an_update_shows_whole_at_the_next_flush(tmp_path):
    writer = numbered.add(numbered.new(tmp_path), 20)
    writer.flush()
    reader = Bank.open(tmp_path, readonly=True)
    for version in range(1, 4):
        numbered.update(writer, [3, 4], 7)
        numbered.update(writer, [4, 3, 4], version)
        for expected in (version - 1, version):
            for values in reader.get([3, 4]).fields.values():
                assert (values == numbered.rows([3, 4], 1, expected)).all()
            writer.flush()


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))])
def test_an_old_writer_leaves_a_new_bank_alone_and_a_reader_does_not_turn_into_it(tmp_path, remove):
    folder = tmp_path / "bank"
    old = numbered.add(numbered.new(folder), 5)
    reader = Bank.open(folder, readonly=True)
    pickled = pickle.dumps(reader)
    remove(folder)
    numbered.add(numbered.new(folder, 1000), 500).close()
    for change in (old.flush, old.close, lambda: numbered.add(old, 1), lambda: numbered.update(old, [0], 1)):
        with pytest.raises(ValueError, match="deleted, moved or replaced"):
            change()
    for read in (lambda: len(reader), lambda: pickle.loads(pickled), lambda: Transitions(old)):
        with pytest.raises(ValueError, match="replaced by another"):
            read()
    check_bank(old.copy())
    old = change = None
    assert len(Bank.open(folder)) == 500
    check_bank(Bank.open(folder))


def test_a_reader_sees_flushes_that_have_the_same_time_and_size(tmp_path):
    writer = numbered.add(numbered.new(tmp_path, width=2), 20)
    reader = Bank.open(tmp_path, readonly=True)
    for version in range(1, 8):
        for _ in range(2):  # so that the file system is free to use the first manifest's inode again
            numbered.update(writer, [0], version)
            writer.flush()
        os.utime(tmp_path / "bank.manifest", (0, 0))
        assert reader.get([0]).fields["small"] == version / numbered.VERSIONS


def test_a_flipped_byte_in_a_field_names_its_file(tmp_path):
    numbered.add(numbered.new(tmp_path), 3).close()
    path = tmp_path / "2.bits.rows"
    good = path.read_bytes()
    for at in (0, 9, 17, 24, 33):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(ValueError, match=f"{path.name} is damaged at transition 0"):
            Bank.open(tmp_path, readonly=True).get([0, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux charges mappings against this limit")
def test_files_larger_than_memory_open(tmp_path):
    numbered.add(numbered.new(tmp_path, 2_000_000, width=2000), 10).close()
    code = """if True:
        import resource, sys
        from tests.bank.numbered import Bank, check_bank
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        check_bank(Bank.open(sys.argv[1], readonly=True))
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_flush_writes_about_as_much_as_has_changed(tmp_path):
    space, rng = spaces.Box(0, 1, (60,)), np.random.default_rng(0)
    options = {"n_envs": 1000, "autoreset": "disabled", "prioritized": True, "directory": tmp_path}
    bank, zeros = Bank(60_000, space, spaces.Discrete(2), **options), np.zeros(1000)
    obs, seen, total = rng.random((1000, 60), np.float32), set(), 0

    def written():
        bank.flush()
        new = set(tmp_path.glob("*.piece")) - seen
        seen.update(new)
        return sum(path.stat().st_size for path in (*new, tmp_path / "bank.manifest"))

    for step in range(75):
        last, obs = obs, rng.random((1000, 60), np.float32)
        bank.add(last, zeros, zeros + step, obs, zeros, zeros)
        bank.update_priorities(bank.sample(64).id, rng.random(64))
        total += written()
    assert total / 75 < 2.5e6 and written() < 2e5  # of 29 MB, of which a step changes 0.5
    bank.close()
    again = Bank.open(tmp_path)
    for ours, theirs in zip(bank.sample(5000)[:-1], again.sample(5000)[:-1], strict=True):
        assert (ours == theirs).all()
