"""A copy holds nothing of what it left out. Its saved form is searched as docs/internals.md describes it."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank
from replaybank.codec.reader import read_lane
from replaybank.codec.registry import CODECS
from replaybank.codec.tile_ids import Widths, unpack_blocks, unpack_changes
from replaybank.disk import snapshot
from replaybank.storage import frames as frame_store
from replaybank.storage.base import Geometry
from replaybank.storage.segment import Segment
from tests.play import Play, assert_same

KINDS = {"tiles": "sprites", "matches": "scrolling", "rice": "shaded", "zstd": "speckled", "raw": "noise"}
GREY, COLOUR = (1, 24, 48), (3, 16, 24)


class Stamped(Play):
    """No two frames are equal, so one that was left out is never also one that was kept."""

    drawn = 0

    def draw(self):
        self.drawn += 1
        frame = super().draw()
        frame[0, 0, :2] = divmod(self.drawn, 256)
        return frame


def played(codec, n_envs, in_chunks=False, capacity=5000):
    shape = GREY if codec in ("tiles", "zstd") else COLOUR
    play = Stamped(shape, depth=3, n_envs=n_envs, kind=KINDS[codec], end=0.05)
    bank = Bank(capacity, play.space, spaces.Discrete(2), n_envs=n_envs, autoreset="disabled")
    intake = bank.recorder(n_envs=n_envs, autoreset="disabled") if in_chunks else bank
    for step in range(1, 900 // n_envs + 1):
        obs, next_obs, _, _, done, _ = play.step()
        intake.add(obs, done, step * n_envs + np.arange(n_envs), next_obs, done, done)
        if in_chunks and step % 75 == 0:
            bank.add_chunk(intake.take())
    return bank


def saved_tracks(bank, path):
    bank.save(path)
    geometry = Geometry(1, 1, bank.observation_space.shape, np.dtype(np.uint8))
    for state in snapshot.read(path)["bank"]["observations"][0]["segments"]:
        yield from Segment.from_state(state, geometry).tracks


def frames_in(log):
    """Every frame that can be had from a closed log, whether or not its index names it."""
    state, found = log.state(), []
    if log.NAME == "tiles":
        widths = Widths(state["change_size"], state["block_bits"], state["tile_bits"])
        blocks = {0, *log.base, *unpack_changes(log.data[:-1], widths)[0]}
        assert blocks == set(range(len(log.blocks)))
        assert {0, *unpack_blocks(log.blocks, widths).ravel()} == set(range(len(log.tiles)))
        hidden = {"index": np.uint32([[0, 0]]), "data": np.zeros(1, np.uint8)}  # the base grid
    elif log.NAME == "matches":
        hidden = {"index": np.arange(len(log.links), dtype=np.uint32)[None]}
    elif log.NAME == "rice":
        keys = np.arange(log.key_count, dtype="<u2").view(np.uint8)
        index = 2 * np.arange(log.key_count + 1, dtype=np.uint32)[None]
        hidden = {"index": index, "data": np.append(keys, np.uint8(0))}
    else:
        hidden = None
    logs = [log]
    if hidden:
        logs.append(type(log)(1, log.height, log.width))
        logs[-1].restore(state | hidden | {"counts": np.array([hidden["index"].size - 1])})
    for each in logs:
        for lane in np.flatnonzero(each.counts):
            found += map(bytes, read_lane(each, lane, each.counts[lane]))
    return found


def assert_holds_only_what_it_shows(copy, source, path):
    batch = copy.get(copy.ids)
    originals = source.get(source.ids)
    at = originals.reward.searchsorted(batch.reward)
    assert_same((batch.obs, batch.next_obs), (originals.obs[at], originals.next_obs[at]))
    size = np.prod(GREY)
    shown = {bytes(size), *map(bytes, np.concatenate([batch.obs, batch.next_obs]).reshape(-1, size))}
    held = {
        frame[start : start + size]
        for _, log in saved_tracks(copy, path)
        for frame in frames_in(log)
        for start in range(0, len(frame), size)
    }
    assert len(held - shown) == 0
    assert len(shown - held) <= 1


def test_every_codec_is_tried():
    assert list(KINDS) == [codec.NAME for codec in CODECS]


@pytest.mark.parametrize("codec", KINDS)
@pytest.mark.parametrize(("n_envs", "in_chunks"), [(1, False), (3, False), (3, True)])
def test_a_copy_has_no_frame_that_it_does_not_show(tmp_path, monkeypatch, codec, n_envs, in_chunks):
    bank, path = played(codec, n_envs, in_chunks), tmp_path / "bank"
    assert codec in {log.NAME for _, log in saved_tracks(bank, path)}
    monkeypatch.setattr(frame_store, "_WHOLE_ROWS", 200)  # so some segments stay whole, and others do not
    middle = {episode.id[0] for episode in bank.episodes[3:-3]}
    for copy in (
        bank.select(lambda episode: len(episode) % 2),
        bank.select(lambda episode: episode.id[0] in middle),
        bank.select(len, capacity=600),
        bank.view(bank.episodes[::3]).copy(),
        bank.copy(capacity=701),
        bank.copy(capacity=50),
        bank.copy(capacity=600, n_envs=2),
        Bank.concatenate(
            [bank.select(lambda episode: episode.id[0] < 500), bank.copy(capacity=99)], capacity=300
        ),
        pickle.loads(pickle.dumps(bank.copy(capacity=333))),
    ):
        assert_holds_only_what_it_shows(copy, bank, path)


@pytest.mark.parametrize("codec", KINDS)
def test_a_copy_has_nothing_of_what_its_source_had_pushed_out(tmp_path, codec):
    bank = played(codec, 3, capacity=500)
    assert_holds_only_what_it_shows(bank.copy(), bank, tmp_path / "bank")


def test_a_copy_has_no_meta_or_value_of_another_episode(tmp_path):
    words = spaces.Box(0, 255, (6,), np.uint8)
    bank = Bank(99, words, words, fields={"note": words})
    for word in (b"secret", b"public", b"secret", b"public", b"public"):
        rows = np.tile(np.frombuffer(word, np.uint8), (3, 1))
        bank.add_episode(rows, rows[1:], [0, 0], terminated=True, meta={"a": word.decode()}, note=rows[1:])
    for number, copy in enumerate(
        [
            bank.select(lambda episode: episode.meta["a"] == "public"),
            bank.copy(capacity=4),
            Bank.concatenate([bank, bank.copy(capacity=2)], capacity=6),
        ]
    ):
        copy.save(tmp_path / str(number))
        data = (tmp_path / str(number)).read_bytes()
        assert b"public" in data and b"secret" not in data


@pytest.mark.parametrize("n_envs", [None, 2])
def test_a_saved_selection_is_the_same_whatever_was_left_out(tmp_path, n_envs):
    lead = (2,) if n_envs else ()
    for secret in (5, 9):
        bank = Bank(99, spaces.Discrete(99), spaces.Discrete(99), n_envs=n_envs, autoreset="disabled", seed=0)
        for value, ends in [(secret, True), (1, True), (secret, True), (secret, False)]:
            obs, next_obs, flag = (np.full(lead, each) for each in (value, value + 1, ends))
            bank.add(obs, obs, obs, next_obs, flag, flag)
        bank.select(lambda episode: episode.total_reward == 1).save(tmp_path / str(secret))
    assert len({snapshot.pack(snapshot.read(path)).checksum for path in tmp_path.iterdir()}) == 1
