"""Recorders and chunks, beside every other way in, against the plain-list twin."""

import multiprocessing
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank, Chunk, _core
from replaybank.disk import snapshot
from tests.bank import saved, twin
from tests.bank.actors import Actor, whole_episode
from tests.bank.twin import World
from tests.interrupts import first_runs, interrupted
from tests.play import Play

FIELDS, TWO = ("latent", "mode"), spaces.Discrete(2)
MODES = (None, None), (3, "next_step"), (2, "same_step"), (2, "no_final_obs")


def assert_agree(world):
    twin.assert_holds(world.bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())


@pytest.mark.parametrize(
    ("capacity", "obs", "mode", "on_disk"),
    [
        (400, "stack", "next_step", False),
        (150, "nested", "no_final_obs", True),
        (25, "stack", "same_step", False),
        (25, "vector", "next_step", True),
    ],
)
def test_every_way_in_at_once(tmp_path, capacity, obs, mode, on_disk):
    options = {"directory": tmp_path / "bank"} if on_disk and os.name == "posix" else {}
    world, rng = (
        World(capacity, 3, mode, obs, fields=FIELDS, prioritized=True, **options),
        np.random.default_rng(1),
    )
    actors = [Actor(world.bank, *each, obs, FIELDS, seed) for seed, each in enumerate(MODES, 1)]
    for turn in range(150):
        actor, kind = actors[rng.integers(len(actors))], rng.integers(10)
        if kind < 4:
            actor.play(rng.integers(15)).send(world.bank, world.twin, arrives=rng.random() < 0.8)
        elif kind == 4:
            actor.play_episode(rng.integers(1, 6), {"turn": turn})
        elif kind == 5:
            meta = {"task": "déjà vu", "n": [turn, None]} if turn % 2 else None
            arguments, given, tell = whole_episode(world, rng.integers(1, 40), meta, bool(turn % 3))
            first = len(world.twin.all)
            tell(world.twin, "episodes")
            assert world.bank.add_episode(*arguments, **given).tolist() == list(
                range(first, len(world.twin.all))
            )
        elif kind < 9:
            envs, first = rng.permutation(3)[: rng.integers(1, 4)], len(world.twin.all)
            arguments, fields, real = world.step(envs)
            ids = world.bank.add(*arguments, env_ids=envs, **fields)
            world.record(real)
            stored = {each.env: each.id for each in world.twin.all[first:]}
            assert ids.tolist() == [stored.get(env, -1) for env in envs]
        elif options:
            world.bank.close()
            world.bank = Bank.open(tmp_path / "bank")
        else:
            world.bank = pickle.loads(pickle.dumps(world.bank))
        if turn % 6 == 0:
            assert_agree(world)
    assert_agree(world)
    for copy in (world.bank.copy(), world.bank.select(len), world.bank.copy(n_envs=1)):
        twin.assert_episodes(copy, world.twin.episodes(), ids=False)
    possible = set(world.twin.sequences(3, False))
    for ids in world.bank.sample_sequences(200, 3).id.tolist():
        assert tuple((id, False) if id >= 0 else (ids[1], True) for id in ids) in possible


def test_a_copy_goes_on_taking_a_recorders_chunks():
    world = World(500)
    actor = Actor(world.bank, 3, "next_step", "stack", (), 1)
    for _ in range(3):
        actor.play(20).send(world.bank, world.twin)
        world.bank = world.bank.copy()
    assert_agree(world)


@pytest.mark.parametrize("kind", ["sprites", "scrolling", "photo", "noise"])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_frames_of_every_kind_move_without_being_decoded(monkeypatch, kind, n_envs):
    play = Play((3, 24, 28), n_envs=n_envs, kind=kind, depth=2)
    bank, roomy = Bank(900, play.space, TWO), Bank(9000, play.space, TWO)
    recorder, played, chunks = bank.recorder(n_envs=n_envs, autoreset="disabled"), [], []
    for step in range(1, 401):
        obs, next_obs, _, reward, done, _ = play.step()
        recorder.add(obs, done, reward, next_obs, done, done)
        played.append((obs, next_obs))
        if step % 50 == 0:
            chunks.append(recorder.take())
    with monkeypatch.context() as patch:
        patch.setattr(_core.Reader, "read", None)
        for chunk in chunks:
            bank.add_chunk(pickle.loads(pickle.dumps(chunk)))
            roomy.add_chunk(chunk)
        whole_copy = roomy.copy()
    expected = [np.concatenate(side)[-900:] for side in zip(*played, strict=True)]
    for each in (bank, bank.copy(), whole_copy, pickle.loads(pickle.dumps(bank))):
        batch = each.get(each.ids[-900:])
        assert twin.same((batch.obs, batch.next_obs), tuple(expected))
    for ours, theirs in zip(Bank.concatenate([bank]).episodes, bank.episodes, strict=True):
        assert twin.same(ours.obs[:], theirs.obs[:])


def test_priorities_travel_in_chunks():
    banks = [Bank(9, TWO, TWO, prioritized=True, seed=0) for _ in range(2)]
    recorder = banks[1].recorder()
    for each in (banks[0], recorder):
        for priority in (None, 0.5, 4, None, 0):
            each.add(0, 0, 0, 0, False, False, priority=priority)
    chunk = recorder.take()
    banks[1].add_chunk(chunk)
    assert twin.same(*(bank.sample(99) for bank in banks))
    with pytest.raises(ValueError, match="has priorities, and the bank has none"):
        Bank(9, TWO, TWO).add_chunk(chunk)


def test_a_chunk_that_comes_again_or_late_or_from_other_spaces_changes_nothing():
    world = World(99)
    actor = Actor(world.bank, None, None, "stack", (), 1)
    first, second = (actor.play(5).recorder.take() for _ in range(2))
    world.bank.add_chunk(second)
    before = pickle.dumps(world.bank)
    for chunk, error, cause in [
        (second, ValueError, "already taken its chunk 1"),
        (first, ValueError, "This is chunk 0"),
        (
            Actor(World(9, obs="vector").bank, None, None, "vector", (), 1).play(1).recorder.take(),
            ValueError,
            r"other spaces. It has observations Box\(0.0, inf",
        ),
        (second.to_bytes(), TypeError, "Chunk.from_bytes"),
    ]:
        with pytest.raises(error, match=cause):
            world.bank.add_chunk(chunk)
    assert pickle.dumps(world.bank) == before
    with pytest.raises(ValueError, match="holds 1 steps"):
        pickle.dumps(actor.play(1).recorder)


def test_a_chunk_whose_action_is_outside_its_space_changes_nothing():
    bank = Bank(9, TWO, TWO)
    recorder = bank.recorder()
    recorder.add(0, 1, 0.0, 1, False, False)
    state = snapshot.parse(np.frombuffer(recorder.take().to_bytes(), np.uint8))[0]
    rewards, actions = state["columns"]
    before = pickle.dumps(bank)
    with pytest.raises(ValueError, match=r"action holds a value outside Discrete\(2\)"):
        bank.add_chunk(Chunk.from_bytes(snapshot.to_bytes(state | {"columns": [rewards, actions + 1]})))
    assert pickle.dumps(bank) == before


def test_bytes_that_are_not_a_chunk_are_named(tmp_path):
    data = saved.with_actors().chunks[0].to_bytes()
    state = snapshot.parse(np.frombuffer(data, np.uint8))[0]
    for given, cause in [
        (b"", "not a whole chunk"),
        (data[:-1], "cut off"),
        (data + b"0", "cut off or damaged"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (b"\xff" * 99, "header is too large"),
        (snapshot.to_bytes(state | {"version": 99}), "Upgrade replaybank"),
        (snapshot.to_bytes(state | {"kind": "bank"}), "a snapshot, and not a chunk"),
        (
            snapshot.to_bytes(
                state | {"observations": [state["observations"][0] | {"shape": [1 << 20] * 2}]}
            ),
            "claims observations of over",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            Chunk.from_bytes(given)
    with pytest.raises(ValueError, match="raise max_bytes"):
        Chunk.from_bytes(data, max_bytes=len(data) - 1)


@pytest.mark.parametrize("version", [1, 2])
def test_chunks_of_every_version_open(version):
    world, bank = saved.with_actors(), saved.with_actors(chunks=0).bank
    for number in range(2):
        data = (Path(__file__).parents[1] / f"data/chunks{version}/{number}.chunk").read_bytes()
        bank.add_chunk(Chunk.from_bytes(data))
    assert any(each.final_reward for each in world.twin.all)
    for each in world.twin.all if version == 1 else ():
        each.final_reward = 0
    twin.assert_holds(bank, world.twin)
    twin.assert_episodes(bank, world.twin.episodes())


def test_an_interrupt_leaves_all_of_a_chunk_or_none():
    world = World(60, 2, "next_step", fields=["mode"], prioritized=True).play(9)
    actor = Actor(world.bank, 2, "no_final_obs", "stack", ["mode"], 1)
    actor.play(9).send(world.bank, world.twin)

    def add_chunk(chunk):
        count = world.bank.ids[-1]
        if line is None:
            lines.extend(first_runs(lambda: world.bank.add_chunk(chunk)))
        elif interrupted(lambda: world.bank.add_chunk(chunk), line) and world.bank.ids[-1] == count:
            world.bank.add_chunk(chunk)
        return np.arange(count, world.bank.ids[-1]) + 1

    for line in (lines := [None]):  # noqa: B007 (`add_chunk` reads it, and its first call lists the others)
        actor.play(2).play_episode(1, {"a": 1})
        actor.send(SimpleNamespace(add_chunk=add_chunk), world.twin)
        twin.assert_holds(world.bank, world.twin)
    assert_agree(world.play(3))


@pytest.mark.skipif(os.name != "posix", reason="it forks")
def test_a_forked_recorder_is_a_stream_of_its_own():
    bank, context = Bank(99, TWO, TWO), multiprocessing.get_context("fork")
    recorder, queue = bank.recorder(), context.Queue()

    def act():
        recorder.add(0, 0, 1, 0, False, False)
        queue.put(recorder.take())

    act()
    bank.add_chunk(queue.get(timeout=20))
    for _ in range(2):
        context.Process(target=act).start()
        bank.add_chunk(queue.get(timeout=20))
    assert bank.get(bank.ids, n_steps=3, gamma=1).reward.tolist() == [1, 1, 1]


def test_a_damaged_record_under_a_good_checksum_is_refused_on_entry():
    play = Play((1, 24, 48), depth=1, kind="speckled")
    recorder = Bank(99, play.space, TWO).recorder()
    recorder.add_episode([play.draw() for _ in range(99)], [0] * 98, [0] * 98, terminated=True)
    data, refused = recorder.take().to_bytes(), 0
    for place in range(2, 300, 3):
        state = snapshot.parse(np.frombuffer(bytearray(data), np.uint8))[0]
        segment = state["observations"][0]["segments"][-1]
        assert segment["codec"] == "zstd"
        segment["data"][-place] ^= 0x55
        try:
            chunk = Chunk.from_bytes(snapshot.to_bytes(state))
        except ValueError as error:
            refused += "zstd record cannot be read" in str(error)
        else:
            bank = Bank(99, play.space, TWO)
            bank.get(bank.add_chunk(chunk))
    assert refused > 10


@pytest.mark.parametrize(("kind", "capacity"), [("noise", 300), ("photo", 300), ("sprites", 90)])
@pytest.mark.parametrize("length", [7, 70, 400])
def test_chunks_make_segments_no_larger_than_add_does(kind, capacity, length):
    play = Play((1, 84, 84), depth=1, kind=kind)
    direct, fed = (Bank(capacity, play.space, TWO) for _ in range(2))
    recorder, largest = fed.recorder(), {direct: (0, 0), fed: (0, 0)}
    for step in range(1, 801):
        obs, next_obs, _, _, done, _ = play.step()
        for each in (direct, recorder):
            each.add(obs[0], 0, 0.0, next_obs[0], done[0], False)
        if step % length == 0:
            fed.add_chunk(recorder.take())
        for bank in largest:
            for segment in bank._ring.stores[0].segments:
                payload = sum(track.log.payload for track in segment.tracks)
                largest[bank] = np.maximum(largest[bank], (payload, segment.rows))
    assert largest[fed][0] <= 1.1 * largest[direct][0] and largest[fed][1] <= capacity


def test_a_few_tiles_do_not_raise_the_limit_of_another_codec():
    noise, sprites = (Play((1, 84, 84), depth=1, kind=kind) for kind in ("noise", "sprites"))
    bank = Bank(100_000, noise.space, TWO)
    for play in [sprites] + [noise] * 12:
        recorder = bank.recorder()
        recorder.add_episode([play.draw() for _ in range(101)], [0] * 100, [0] * 100, terminated=True)
        bank.add_chunk(recorder.take())
    assert max(segment.size for segment in bank._ring.stores[0].segments) < 4.2 * 2**20
