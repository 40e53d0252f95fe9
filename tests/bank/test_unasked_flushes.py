"""A bank on disk keeps its steps though nobody calls `flush` or `close`."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaybank import Bank, CompressedReplayBuffer
from replaybank.disk import flushing, snapshot
from tests.bank import numbered
from tests.bank.numbered import check_bank
from tests.bank.test_disk_failures import files_of_at_most, versions
from tests.play import Play

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(flushing, "DELAY", 0.02)


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


def test_an_idle_writer_flushes_each_kind_of_change_and_its_thread_ends(tmp_path, soon):
    threads = set(threading.enumerate())
    bank = numbered.new(tmp_path, prioritized=True, alpha=1)
    reader = Bank.open(tmp_path, readonly=True)
    numbered.add(bank, 5)
    wait_until(lambda: len(reader) == 5)
    numbered.update(bank, [2], 4)
    wait_until(lambda: versions(reader, [2]) == {0.5})
    bank.update_priorities([3], [1e9])
    wait_until(lambda: set(reader.sample(20).id) == {3})
    bank.end_episode()
    wait_until(lambda: len(reader.episodes) == 1)
    bank.gamma = 0.5
    wait_until(lambda: reader.gamma == 0.5)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_an_idle_sb3_buffer_flushes_its_steps_and_its_reset(tmp_path, soon):
    play = Play()
    buffer = play.build(CompressedReplayBuffer, 400, directory=tmp_path)
    play.fill(5, buffer)
    reader = Bank.open(tmp_path, readonly=True)
    wait_until(lambda: len(reader) == len(buffer.bank))
    buffer.gamma = 0.5
    wait_until(lambda: reader.gamma == 0.5)
    buffer.reset()
    wait_until(lambda: len(reader) == 0)


def test_a_background_flush_that_fails_is_logged_raised_and_tried_again(tmp_path, soon, caplog):
    bank = numbered.new(tmp_path, width=2)
    reader = Bank.open(tmp_path, readonly=True)
    with files_of_at_most(100):
        numbered.add(bank, 1)
        wait_until(lambda: caplog.messages)
        for call in (lambda: numbered.add(bank, 1), lambda: numbered.update(bank, [0], 1), bank.close):
            with pytest.raises(OSError, match="free some space"):
                call()
    (message,) = caplog.messages
    assert f"{tmp_path} are not on disk" in message and "File too large" in message
    wait_until(lambda: len(reader) == len(bank) == 1)


def test_it_is_safe_beside_other_threads_and_forks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(flushing, "DELAY", 0.001)
    bank = numbered.add(numbered.new(tmp_path, 100_000, prioritized=True), 10)

    def until_closed(change):
        with pytest.raises(ValueError, match="was closed"):
            while True:
                change()
                time.sleep(0.002)

    def child():
        check_bank(bank)
        with pytest.raises(ValueError, match="forked"):
            numbered.add(bank, 1)

    changes = [
        lambda: numbered.add(bank, 1),
        lambda: numbered.update(bank, bank.ids[-5:], len(bank)),
        lambda: bank.update_priorities([1], [len(bank)]),
    ]
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(until_closed, change) for change in changes]
        try:
            for _ in range(5):
                (process := multiprocessing.get_context("fork").Process(target=child)).start()
                process.join()
                assert process.exitcode == 0
            wait_until(lambda: len(bank) > 50)
        finally:
            bank.close()
        for each in running:
            each.result()
    check_bank(again := Bank.open(tmp_path))
    assert (again.get(bank.ids).fields["large"] == bank.get(bank.ids).fields["large"]).all()
    assert len(again) == len(bank) and not caplog.messages


def test_a_bank_that_is_dropped_during_a_background_flush_opens_at_once(tmp_path, soon, monkeypatch):
    bank, begun, write = numbered.new(tmp_path), threading.Event(), snapshot.write_packed

    def slowly(*args, **options):
        if threading.current_thread() is not threading.main_thread():
            begun.set()
            time.sleep(0.05)
        write(*args, **options)

    monkeypatch.setattr(snapshot, "write_packed", slowly)
    numbered.add(bank, 1)
    assert begun.wait(30)
    del bank
    assert len(Bank.open(tmp_path)) == 1


def test_an_array_that_a_program_writes_during_a_flush_damages_nothing(tmp_path, monkeypatch):
    play, write = Play(), snapshot.write_packed
    buffer = play.build(CompressedReplayBuffer, 400, directory=tmp_path)
    play.fill(5, buffer)
    rewards = buffer.rewards

    def overtaken(*args, **options):
        rewards[0] += 1
        write(*args, **options)

    monkeypatch.setattr(snapshot, "write_packed", overtaken)
    buffer.bank.flush()
    assert len(Bank.open(tmp_path, readonly=True)) == len(buffer.bank)


def test_a_bank_in_a_cycle_is_flushed_when_it_is_collected(tmp_path):
    bank = numbered.add(numbered.new(tmp_path), 7)
    bank.owner = bank
    del bank
    gc.collect()
    assert len(Bank.open(tmp_path)) == 7


CHILDREN = """
import multiprocessing, sys, threading
from pathlib import Path
from tests.bank import numbered

kept = []

def add_late():
    threading.main_thread().join()
    numbered.add(kept[-1], 3)

def work(folder):
    kept.extend(numbered.add(numbered.new(folder / name), 7) for name in ("idle", "busy"))
    threading.Thread(target=add_late).start()

if __name__ == "__main__":
    work(Path(sys.argv[1], "main"))
    for method in sys.argv[2:]:
        process = multiprocessing.get_context(method).Process(target=work, args=(Path(sys.argv[1], method),))
        process.start()
        process.join()
"""


def test_it_is_flushed_at_the_end_of_any_process(tmp_path):
    (script := tmp_path / "script.py").write_text(CHILDREN)
    methods = "fork", "forkserver", "spawn"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script, tmp_path, *methods]
    result = subprocess.run(command, capture_output=True, env=environment, timeout=300)
    assert (result.returncode, result.stderr) == (0, b"")
    for process in ("main", *methods):
        assert [len(Bank.open(tmp_path / process / name)) for name in ("idle", "busy")] == [7, 10], process
