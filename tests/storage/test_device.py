"""The device mirrors, on CPU tensors: what they decode, send, hold and wait for."""

import gc
import weakref

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch.utils._python_dispatch import TorchDispatchMode

from replaybank import CompressedReplayBuffer, make_env
from replaybank.codec.tiles.log import TileLog
from replaybank.storage import choice
from replaybank.storage.device import decode, frames, log_copy, plain, transfer
from replaybank.storage.device.mirrors import Mirrors
from replaybank.storage.device.pool import Pool
from replaybank.storage.lookup import Lookup
from tests.play import DictPlay, Play, ScaledPlay, assert_same, assert_same_samples


def pair(play, size, **options):
    return play.build(CompressedReplayBuffer, size, storage_device="cpu", **options), play.build(
        ReplayBuffer, size
    )


def segments(buffer):
    return buffer._ring.stores[0].segments


def assert_all_rows(ours, theirs):
    """Every slot, written or not."""
    slots, envs = np.divmod(np.arange(ours.buffer_size * ours.n_envs), ours.n_envs)
    expected = [th.from_numpy(side[slots, envs]) for side in (theirs.observations, theirs.next_observations)]
    places = np.hstack([ours._stored.parts[0].places(slots, envs, side) for side in (0, 1)])
    assert_same(tuple(ours._stored.decode(places, ours.device)), tuple(expected))


@pytest.fixture
def sent(monkeypatch):
    """The size of each transfer of stored data, or of a plan."""
    sizes = []

    def counting(array, device):
        sizes.append(array.nbytes)
        return transfer.upload(array, device)

    for module in (decode, frames, log_copy, plain):
        monkeypatch.setattr(module, "upload", counting)
    return sizes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_envs": 3, "pad": "repeat"},
        {"frame": (1, 21, 30), "end": 0.9},  # blocks overlap, and rows are not whole words
        {"frame": (26, 23, 1), "axis": -1, "n_envs": 2},
        {"frame": (24, 25, 2), "axis": -1, "depth": 2},
        {"frame": (24, 20, 1), "axis": -1, "dtype": np.float32},
        {"frame": (1, 136, 140), "depth": 2},  # changes of four bytes
        {"frame": (33, 35), "depth": 1, "dtype": np.int16},
        {"dtype": np.float64},
        {"dtype": bool, "seed": 1},
    ],
    ids=str,
)
def test_tiles_decode_at_every_step_round_the_ring(options):
    play = Play(**options)
    ours, theirs = pair(play, 40 * play.n_envs)
    for steps in [1] * 20 + [3, 17, 1, 1, 45, 2, 9, 30]:
        play.fill(steps, ours, theirs)
        assert_all_rows(ours, theirs)
    assert any(isinstance(segment.tracks[0].log, TileLog) for segment in segments(ours))


def test_places_and_ids_use_all_sixteen_bits():
    play = Play(frame=(1, 1456, 1456), depth=1, end=0)
    ours, theirs = pair(play, 2)
    step = list(play.step())
    step[1] = step[1].copy()
    step[1][0, 0] = play.rng.integers(0, 256, (364, 364)).repeat(4, 0).repeat(4, 1)
    step[1][0, 0, -400:] = play.rng.integers(0, 256, (400, 1456))
    for buffer in (ours, theirs):
        buffer.add(*step)
    log = segments(ours)[0].tracks[0].log
    assert min(len(log.base), *log.totals[:2]) > 1 << 15
    assert_all_rows(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"frame": (21, 30, 1), "axis": -1}], ids=str)
def test_scaled_floats_are_widened_on_the_device(options):
    play = ScaledPlay(**options)
    ours, theirs = pair(play, 40)
    play.fill(30, ours, theirs)
    assert all(
        segment.tracks[0].layout.scale and isinstance(segment.tracks[0].log, TileLog)
        for segment in segments(ours)
    )
    assert_all_rows(ours, theirs)


def test_a_log_whose_ids_widen_while_the_device_has_a_copy(monkeypatch):
    monkeypatch.setattr(choice, "better_codec", lambda plan, *_: plan)
    play, widths = Play(frame=(1, 128, 128), depth=1, kind="noise", end=0), set()
    ours, theirs = pair(play, 10_000)
    for _ in range(6):
        play.fill(50, ours, theirs)
        assert_same_samples(ours, theirs, 20)
        (segment,) = segments(ours)
        widths.add(segment.tracks[0].log.widths)
    assert widths == {(3, 16, 16), (3, 16, 20), (4, 20, 20)}


def test_frames_that_are_all_blank():
    play = Play()
    ours, theirs = pair(play, 600)
    for step in range(300):  # past the farthest that a key frame may lie
        obs, next_obs, *rest = play.step()
        for buffer in (ours, theirs):
            buffer.add(obs * (step > 280), next_obs * (step > 280), *rest)
        if step in (0, 5, 270, 281, 299):
            assert_all_rows(ours, theirs)


def test_batches_that_mix_codecs_and_layouts():
    play = Play(frame=(4, 48, 48), depth=1, n_envs=2)
    ours, theirs = pair(play, 2400)
    kinds, turns = set(), ["sprites", "speckled", "noise", "shaded", "sprites", None]
    for kind, steps in zip(turns, [200, 300, 100, 400, 400, 400], strict=True):
        play = play if kind else Play(frame=(4, 48, 24), depth=2, axis=-1, n_envs=2)
        play.kind = kind or "sprites"
        for _ in range(steps // 100):
            play.fill(100, ours, theirs)
            assert_same_samples(ours, theirs, 200)
            kinds |= {
                (segment.tracks[0].log.NAME, segment.tracks[0].layout.last_axis) for segment in segments(ours)
            }
    assert_all_rows(ours, theirs)
    assert kinds >= {("tiles", False), ("tiles", True)} and {"rice", "zstd"} <= dict(kinds).keys()


def test_real_play_is_decoded_without_the_host(monkeypatch, sent):
    env = make_env("MsPacmanNoFrameskip-v4", 1, seed=0)
    spaces = env.observation_space, env.action_space
    ours = CompressedReplayBuffer(400, *spaces, "cpu", storage_device="cpu")
    theirs, obs = ReplayBuffer(400, *spaces, "cpu"), env.reset().copy()
    for step in range(500):
        action = np.array([step // 7 % 5])
        next_obs, *rest = env.step(action)
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, action, *rest)
        obs = next_obs.copy()
    env.close()
    monkeypatch.setattr(Lookup, "fetch", lambda *_: pytest.fail("decoded on the host"))
    assert_all_rows(ours, theirs)
    sent.clear()
    assert_same_samples(ours, theirs, 32)
    assert sent == [32 * 8 * 48]  # one plan, and no pixels


@pytest.mark.parametrize("method", ["auto", "none"])
def test_only_what_is_new_is_sent_and_in_one_group(method, sent):
    play = Play(frame=(1, 40, 40), n_envs=4)
    buffer = play.build(CompressedReplayBuffer, 4000, storage_device="cpu", compression_method=method)
    play.fill(300, buffer)
    buffer.sample(1)
    everything = sum(sent)
    for _ in range(40):
        sent.clear()
        play.fill(4, buffer)
        assert not sent
        buffer.sample(1)
        assert len(sent) == 2 and sent[0] < everything / 10


def test_memory_levels_off_and_is_given_back():
    play = Play(n_envs=2)
    buffer, held = play.build(CompressedReplayBuffer, 200, storage_device="cpu"), []
    for _ in range(300):
        play.fill(5, buffer)
        buffer.sample(1)
        held.append(buffer.memory_report()["device copy"])
    assert 0 < max(held[150:]) <= 1.25 * max(held[:75]) < buffer.plain_nbytes / 4
    host = play.build(CompressedReplayBuffer, 200)
    assert buffer.nbytes == sum(buffer.memory_report().values()) and "device copy" not in host.memory_report()

    oldest = weakref.ref(segments(buffer)[0].tracks[0].log)
    play.fill(200, buffer)
    gc.collect()
    assert oldest() is None
    buffer.reset()
    assert buffer.memory_report()["device copy"] == 0


def test_a_pool_keeps_its_regions_as_it_grows_packs_and_shrinks():
    rng, pool, live, sizes = np.random.default_rng(0), Pool(th.device("cpu"), zeros=5), {}, []
    for number in range(1, 400):
        region = pool.take(int(rng.integers(1, 200)))
        live[region] = pool[region].copy_(th.arange(region.size) + 1000 * number).clone()
        while len(live) > (30 if number < 300 else 2):
            pool.free(gone := list(live)[rng.integers(len(live))])
            del live[gone]
        assert all(th.equal(pool[each], words) for each, words in live.items()) and not pool.words[:5].any()
        sizes.append(len(pool.words))
    assert sizes[-1] < max(sizes) / 3


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.dtypes = set(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.add(operation)
        self.dtypes |= {each.dtype for each in (*args, result) if isinstance(each, th.Tensor)}
        return result


def test_sampling_never_needs_a_value_from_the_device():
    """Tensors on `meta` have no values, so reading one, or a shape that depends on one, raises."""
    play = DictPlay(frame=(1, 64, 64), n_envs=2)
    buffer = play.build(CompressedReplayBuffer, 1200, n_steps=3, prioritized=True)
    buffer.device = th.device("meta")
    buffer._stored.mirrors = Mirrors(buffer._ring.stores, buffer.device)
    with Recorder() as recorder:
        for play.kind in ["sprites"] * 3 + ["speckled"] * 5:
            play.fill(70, buffer)
            batch = buffer.sample(64)
    assert {segment.tracks[0].log.NAME for segment in buffer._ring.stores[0].segments} == {"tiles", "zstd"}
    assert batch.observations["image"].is_meta and batch.observations["image"].shape == (64, 4, 64, 64)
    assert th.ops.aten.scatter_reduce_.two in recorder.operations
    waits = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}
    assert not [each for each in recorder.operations if waits & set(each.tags)]
    assert recorder.dtypes <= {th.bool, th.uint8, th.int32, th.int64, th.float32}  # MPS has all of these


class Failing(TorchDispatchMode):
    """Raises at the operations whose numbers are in `at`."""

    def __init__(self, error, at):
        super().__init__()
        self.error, self.at, self.count = error, at, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        if self.count in self.at:
            raise self.error
        return operation(*args, **(kwargs or {}))


def test_a_failure_at_any_point_loses_nothing():
    play = Play(n_envs=2)
    ours, theirs = pair(play, 60)
    for point in range(1, 40):
        play.fill(3, ours, theirs)
        full = th.OutOfMemoryError("CUDA out of memory.")
        with pytest.raises(MemoryError, match="Nothing is lost"), Failing(full, range(point, 9999)):
            ours.sample(8)
        assert ours.memory_report()["device copy"] == 0
        assert_all_rows(ours, theirs)
        play.fill(3, ours, theirs)
        with pytest.raises(KeyboardInterrupt), Failing(KeyboardInterrupt(), [point]):
            ours.sample(8)
        assert_all_rows(ours, theirs)
        play.fill(3, ours, theirs)
        np.random.seed(0)
        with Failing(full, [point]) as once:  # it fits at the second attempt
            batch = ours.sample(8)
        np.random.seed(0)
        assert once.count > point
        assert_same(batch, theirs.sample(8))


def test_the_allocator_s_own_refusal_is_recognised(monkeypatch):
    play = Play()
    ours, theirs = pair(play, 20)
    play.fill(10, ours, theirs)
    reserve = Pool.reserve
    monkeypatch.setattr(Pool, "reserve", lambda pool, size: reserve(pool, 1 << 58))
    with pytest.raises(MemoryError, match="storage_device = None"):
        ours.sample(8)
    ours.storage_device = None
    assert_same_samples(ours, theirs)
