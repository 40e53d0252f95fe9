"""A bank that has heard from very many recorders: their episodes stay apart, and nothing costs more."""

import os
import pickle

import pytest
from gymnasium import spaces

from replaybank import Bank
from replaybank.bank.bookkeeping import streams
from replaybank.bank.chunk import Chunk
from replaybank.storage.piece import detached
from tests.bank import twin
from tests.bank.actors import Actor
from tests.bank.twin import World
from tests.interrupts import count_lines

NUMBER, TWO = spaces.Discrete(1 << 20), spaces.Discrete(2)
on_disk = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs POSIX")


def send_one_step_each(bank, recorders):
    """So many new recorders each send a step, and leave its episode in progress."""
    recorder = bank.recorder()
    recorder.add(1, 0, 1.0, 1, False, False)
    contents = recorder.take()._contents
    for number in range(recorders):
        bank.add_chunk(Chunk._of(contents._replace(recorder=f"{contents.recorder}{number}")))


def test_a_copy_keeps_the_episodes_of_over_10_000_recorders_apart():
    bank = Bank(20_000, NUMBER, TWO)
    first = bank.recorder()
    first.add(1, 0, 1.0, 1, False, False)
    bank.add_chunk(first.take())
    send_one_step_each(bank, 10_050)
    first.add(1, 0, 2.0, 1, True, False)
    chunk = first.take()
    for each in (bank.copy(), pickle.loads(pickle.dumps(bank)), bank):
        each.add_chunk(chunk)
        batch = each.get(each.ids, n_steps=3, gamma=1)
        assert batch.reward.tolist() == [3] + [1] * 10_050 + [2]
        assert not batch.truncated.any()
        assert [episode.reward.tolist() for episode in each.episodes] == [[1, 2]]


@pytest.mark.parametrize("where", ["memory", pytest.param("disk", marks=on_disk)])
def test_only_recorders_with_nothing_held_are_forgotten(tmp_path, monkeypatch, where):
    monkeypatch.setattr(streams, "REMEMBERED", 3)
    monkeypatch.setattr(streams, "_MOST_RECENT", 5)
    folder = tmp_path / "bank" if where == "disk" else None
    world = World(45, obs="vector", directory=folder)
    reader = folder and Bank.open(folder, readonly=True)
    steady = Actor(world.bank, 2, "next_step", "vector", (), 1)
    for seed in range(2, 70):
        Actor(world.bank, None, None, "vector", (), seed).play(2).send(world.bank, world.twin)
        if seed % 5 == 0:
            steady.play(3).send(world.bank, world.twin)
        if seed % 23 == 0 and folder:
            world.bank.close()
            world.bank = Bank.open(folder)
        elif seed % 23 == 0:
            world.bank = pickle.loads(pickle.dumps(world.bank))
        world.bank.flush()
        for bank in [world.bank, reader] if folder else [world.bank]:
            twin.assert_holds(bank, world.twin)
            twin.assert_episodes(bank.copy(), world.twin.episodes(), ids=False)
            assert len(bank._ring.index.recorders) <= 45
    world.bank.close()


@pytest.mark.parametrize("move", [Bank.copy, lambda bank: bank.select(len)])
def test_recorders_do_not_pile_up_in_a_bank_that_is_often_copied(monkeypatch, move):
    monkeypatch.setattr(streams, "REMEMBERED", 5)
    bank = Bank(9, NUMBER, TWO)
    for _ in range(30):
        recorder = bank.recorder()
        recorder.add(0, 0, 1, 0, True, False)
        bank.add_chunk(chunk := recorder.take())
        send_one_step_each(bank := move(bank), 3)
        with pytest.raises(ValueError, match="already taken"):
            bank.add_chunk(chunk)
    assert len(bank._ring.index.recorders) < 20


def test_a_copy_keeps_apart_the_recorders_that_version_6_had_forgotten():
    bank = Bank(99, NUMBER, TWO)
    recorders = [bank.recorder() for _ in range(4)]
    for step in range(2):
        for number, recorder in enumerate(recorders):
            recorder.add(number, 0, number + 1, number, False, False)
            if step and number < 3:
                recorder.end_episode()
            bank.add_chunk(recorder.take())
    ring = bank._ring
    state = detached(ring.state())
    name, last = list(ring.index.recorders.items())[-1]
    kept = [0, 1, last.first, last.first + 1]
    state["episodes"] |= {
        "newest": ring.index.newest[kept],
        "running": ring.index.running[kept],
        "recorders": [[name, 2, 2, 2]],
    }
    bank._hold(type(ring).from_state(state))
    for each in (bank.copy(), pickle.loads(pickle.dumps(bank.copy())).copy()):
        assert [episode.reward.tolist() for episode in each.episodes] == [[1, 1], [2, 2], [3, 3]]
        assert each.get(each.ids, n_steps=3, gamma=1).reward.tolist() == [2, 4, 6, 8, 1, 2, 3, 4]


@on_disk
def test_a_new_recorder_and_its_flush_cost_the_same_after_thousands(tmp_path):
    folder = tmp_path / "bank"
    with Bank(100, TWO, TWO, directory=folder) as bank:
        reader = Bank.open(folder, readonly=True)

        def turns():
            for _ in range(20):
                send_one_step_each(bank, 1)
                bank.flush()
                assert len(reader) == len(bank)

        lines, sizes = [], []
        for others in (100, 3000):
            send_one_step_each(bank, others)
            bank.flush()
            assert len(reader) == len(bank)
            before = {path.name for path in folder.iterdir()} - {"bank.manifest"}
            lines.append(count_lines(turns))
            sizes.append(sum(path.stat().st_size for path in folder.iterdir() if path.name not in before))
    assert lines[1] < 1.3 * lines[0]
    assert sizes[1] < 1.5 * sizes[0]
