"""A call that fails or is interrupted leaves a whole bank or none, and can be repeated."""

import errno
import gc
import itertools
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from replaybank import Bank, CompressedReplayBuffer
from replaybank.disk import snapshot
from tests.bank import numbered
from tests.bank.numbered import check_bank
from tests.interrupts import first_runs, interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a __del__
resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """Thousands of flushes follow, and none has to survive a power cut."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def versions(bank, ids):
    return {float(x) for values in bank.get(ids).fields.values() for x in values.ravel() % 1}


def in_use(folder):
    """A writer and a reader with all their files open, and the descriptors that the process then has."""
    bank = numbered.add(numbered.new(folder, 20), 30)
    bank.flush()
    numbered.update(bank, bank.ids, 0)
    bank.flush()
    return bank, Bank.open(folder, readonly=True), len(os.listdir("/dev/fd"))


def assert_tidy(folder, descriptors):
    gc.collect()
    assert not list(folder.glob(".*"))
    assert len(now := os.listdir("/dev/fd")) <= descriptors, [os.path.realpath(f"/dev/fd/{n}") for n in now]


@pytest.mark.parametrize("is_flushed", [False, True])
def test_an_interrupted_update_is_whole_or_absent_and_stays_so(tmp_path, is_flushed):
    bank, reader, descriptors = in_use(tmp_path)
    for line in itertools.count():
        ids = numbered.add(bank, 3).ids[-3:]
        if is_flushed:
            bank.flush()
        if not interrupted(lambda ids=ids: numbered.update(bank, ids, 4), line):
            break
        assert (found := versions(bank, ids)) in ({0}, {0.5})
        numbered.add(bank, 1).flush()
        check_bank(reader)
        assert versions(reader, ids) == found
    numbered.add(bank, 356).close()
    check_bank(Bank.open(tmp_path))
    assert line > 50
    assert_tidy(tmp_path, descriptors)


def test_an_interrupted_flush_leaves_the_old_bank_or_the_new(tmp_path):
    bank, reader, descriptors = in_use(tmp_path)
    numbered.update(numbered.add(bank, 1), bank.ids[-2:], 0)
    for line in first_runs(bank.flush):
        bank.flush()
        before = bank.ids[-1]
        numbered.update(numbered.add(bank, 1), [before], 4)
        interrupted(bank.flush, line)
        assert (reader.ids[-1] - before, *versions(reader, [before])) in ((0, 0), (1, 0.5))
        numbered.update(bank, [before], 2)
        check_bank(reader)
    bank.close()
    assert reader.ids.tolist() == bank.ids.tolist() and versions(reader, [before]) == {0.25}
    assert_tidy(tmp_path, descriptors)


COPIES = {
    "copy": lambda bank, folder: bank.copy(directory=folder),
    "select": lambda bank, folder: bank.select(len, directory=folder),
    "concatenate": lambda bank, folder: Bank.concatenate([bank], directory=folder),
}


@pytest.mark.parametrize("name", COPIES)
def test_an_interrupted_copy_leaves_no_bank_and_can_be_repeated(tmp_path, name):
    source, folder, whole = numbered.add(numbered.new(None, 10), 10), tmp_path / "bank", []
    descriptors = len(os.listdir("/dev/fd"))
    COPIES[name](source, tmp_path / "warm").close()  # the first call runs more lines
    moments = first_runs(lambda: whole.append(COPIES[name](source, tmp_path / "first")), "bank", "disk")
    whole.pop().close()
    for line in moments:
        made = []
        interrupted(lambda made=made: made.append(COPIES[name](source, folder)), line)
        made.clear()
        if (folder / "bank.manifest").exists():  # only the return was interrupted
            whole.append(line)
            assert len(Bank.open(folder, readonly=True)) == 10
            shutil.rmtree(folder)
    assert len(whole) < 8 < len(moments)
    check_bank(COPIES[name](source, folder))
    assert_tidy(folder, descriptors)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore:An SB3 buffer has no fields")
@pytest.mark.parametrize(
    "create",
    [
        *COPIES.values(),
        lambda bank, folder: numbered.new(folder),
        lambda bank, folder: CompressedReplayBuffer.from_bank(bank, directory=folder).bank,
    ],
)
def test_a_disk_that_fills_leaves_no_new_bank(tmp_path, create):
    source, folder = numbered.add(numbered.new(), 100), tmp_path / "new" / "bank"
    with (
        files_of_at_most(1000),
        pytest.raises(OSError, match=f"Could not write to {folder}: .*File too large"),
    ):
        create(source, folder)
    assert not os.listdir(tmp_path)
    assert create(source, folder).directory == folder


def test_an_update_on_a_full_disk_changes_nothing(tmp_path):
    bank = numbered.add(numbered.new(tmp_path), 100)
    for _ in range(2):  # first over rows that are new, and then over rows that readers count on
        with files_of_at_most(20_000), pytest.raises(OSError, match=f"Could not write to {tmp_path}"):
            numbered.update(bank, np.arange(100), 4)
        assert versions(bank, bank.ids) == {0}
        bank.flush()
        assert versions(Bank.open(tmp_path, readonly=True), bank.ids) == {0}


def test_a_failed_write_has_the_systems_errno(tmp_path):
    with files_of_at_most(1000), pytest.raises(OSError, match="left it as it was") as caught:
        snapshot.write(tmp_path / "large", {"array": np.zeros(1000)})
    assert caught.value.errno == errno.EFBIG and not list(tmp_path.iterdir())
