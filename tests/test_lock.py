"""A folder has one writer, whether or not its file system has `flock`."""

import errno
import multiprocessing
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from replaybank import Bank
from replaybank._lock import Lock
from tests.bank import numbered

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def lose_flock(monkeypatch, code=errno.ENOSYS):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("without_flock", [("first", "second"), ("first",), ("second",)])
def test_a_second_writer_is_refused_without_flock(tmp_path, monkeypatch, code, without_flock):
    if "first" in without_flock:
        lose_flock(monkeypatch, code)
    first = numbered.add(numbered.new(tmp_path), 5)
    monkeypatch.undo()
    if "second" in without_flock:
        lose_flock(monkeypatch, code)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"already has a writer.* process {os.getpid()} on"):
            Bank.open(tmp_path)
    numbered.add(first, 5).close()
    with Bank.open(tmp_path) as second:
        assert len(second) == 10
    assert [path.stat().st_size for path in tmp_path.glob("writer.lock*")] == [0]


def hold(path, connection):
    (lock := Lock(path)).take()
    connection.send(lock.is_held)
    connection.recv()


def test_without_flock_a_kill_frees_the_lock_and_a_copy_is_free(tmp_path, monkeypatch):
    lose_flock(monkeypatch)
    (path := tmp_path / "folder" / "lock").parent.mkdir()
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("fork").Process(target=hold, args=(path, theirs))
    holder.start()
    try:
        assert ours.recv()
        with pytest.raises(BlockingIOError, match=f"process {holder.pid} on"):
            Lock(path).take()
        Lock(shutil.copytree(path.parent, tmp_path / "copy") / "lock").take()
    finally:
        holder.kill()
        holder.join()
    Lock(path).take()
    assert os.listdir(path.parent) == ["lock"]


def test_without_flock_another_machines_lock_stands_until_its_file_is_deleted(tmp_path, monkeypatch):
    lose_flock(monkeypatch)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "node-7")
        elsewhere.setattr(os, "getpid", lambda: 999_999_999)
        elsewhere.setattr("replaybank._lock._start_of", lambda pid: "1")
        (theirs := Lock(tmp_path / "lock")).take()
    with pytest.raises(BlockingIOError, match="on node-7") as raised:
        Lock(tmp_path / "lock").take()
    os.unlink(str(raised.value).rpartition("delete ")[2][:-1])
    Lock(tmp_path / "lock").take()
    assert theirs.is_lost()


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_forked_child_neither_holds_nor_frees_it(tmp_path, monkeypatch, has_flock):
    if not has_flock:
        lose_flock(monkeypatch)
    (lock := Lock(tmp_path / "lock")).take()

    def child():
        assert not lock.is_held
        lock.release()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    lose_flock(monkeypatch)
    with pytest.raises(BlockingIOError):
        Lock(tmp_path / "lock").take()


def test_without_flock_contenders_never_both_win(tmp_path, monkeypatch):
    lose_flock(monkeypatch)
    barrier = threading.Barrier(3)

    def contend(lock):
        barrier.wait()
        with suppress(BlockingIOError):
            lock.take()
        return lock.is_held

    with ThreadPoolExecutor(3) as threads:
        for _ in range(50):
            locks = [Lock(tmp_path / "lock") for _ in range(3)]
            assert sum(threads.map(contend, locks)) <= 1
            for lock in locks:
                lock.release()
    assert os.listdir(tmp_path) == ["lock"]
