import copy
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import replaybank
from replaybank import CompressedDictReplayBuffer, CompressedReplayBuffer
from tests.play import DictPlay, Play, assert_same, assert_same_samples, box

ACTIONS = spaces.Discrete(3)


def both(space, action_space=ACTIONS, size=20, n_envs=1):
    return [cls(size, space, action_space, "cpu", n_envs) for cls in (CompressedReplayBuffer, ReplayBuffer)]


@pytest.mark.parametrize("shape", [(8,), (4, 16, 16)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int64", "bool"])
def test_special_values_come_back_bit_for_bit(shape, dtype):
    values = [0.25, np.nan, -0.0, 0.0, np.inf, -1, 1e-7, 3] if "float" in dtype else [0, 1, -1, -32768]
    obs = np.resize(np.array(values).astype(dtype), (1, *shape))
    buffer = both(box(shape, dtype))[0]
    buffer.add(obs, obs[..., ::-1], [0], [0], [False], [{}])
    batch = buffer.sample(1)
    assert_same((batch.observations.numpy(), batch.next_observations.numpy()), (obs, obs[..., ::-1]))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("space", "action_space"),
    [
        (spaces.Discrete(9, start=-4), spaces.Box(-1, 1, (2, 3), np.float64)),
        (spaces.MultiDiscrete([3, 500]), spaces.MultiBinary(4)),
        (spaces.MultiBinary([30, 30]), spaces.MultiDiscrete([2, 5])),
        (spaces.MultiBinary(5), spaces.Discrete(4, start=7)),
        (spaces.Box(np.float32([-1, -np.inf]), np.float32([2, 5])), spaces.Box(-2, 2, (1,))),
    ],
    ids=str,
)
def test_every_kind_of_space(space, action_space, n_envs, tmp_path):
    space.seed(0), action_space.seed(0)
    ours, theirs = both(space, action_space, n_envs=n_envs)
    for step in range(30):
        obs, next_obs, action = (
            np.array([s.sample() for _ in range(n_envs)]) for s in (space, space, action_space)
        )
        for buffer in (ours, theirs):
            buffer.add(
                obs,
                next_obs,
                action,
                np.full(n_envs, step / 3),
                np.full(n_envs, step % 4 == 0),
                [{}] * n_envs,
            )
    ours.save(tmp_path / "saved")
    loaded = replaybank.load(tmp_path / "saved", "cpu")
    assert (loaded.observation_space, loaded.action_space) == (space, action_space)
    assert_same_samples(ours, theirs)
    assert_same_samples(loaded, theirs)


@pytest.mark.parametrize("channel_first", [True, False])
def test_a_real_game_is_exact_and_small(channel_first):
    env = VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", 2, seed=0), 4)
    env = VecTransposeImage(env) if channel_first else env
    ours, theirs = both(env.observation_space, env.action_space, size=600, n_envs=2)
    replaybank.warm_up([ours, theirs], 2, env, None, warmup_steps=800, seed=0)
    assert theirs.dones.any()
    assert_same(np.asarray(ours.observations), theirs.observations)
    assert_same_samples(ours, theirs, 256)
    assert ours.nbytes < ours.plain_nbytes / 100
    assert len(pickle.dumps(ours)) < ours.nbytes


def test_a_ring_of_seven_filled_a_hundred_times():
    play = Play()
    ours, theirs = both(play.space, play.action_space, size=7)
    for _ in range(700):
        play.fill(1, ours, theirs)
        assert_same(ours.observations[ours.pos], theirs.observations[theirs.pos])


def test_a_timeout_keeps_its_terminal_frame_and_is_not_done():
    buffer = both(box((2, 16, 16)))[0]

    def stack(*numbers):
        return np.broadcast_to(np.array(numbers, np.uint8)[None, :, None, None], (1, 2, 16, 16))

    for step in range(1, 6):
        buffer.add(
            stack(step - 1, step),
            stack(step, step + 1),
            [0],
            [0],
            [step == 5],
            [{"TimeLimit.truncated": step == 5}],
        )
    buffer.add(stack(0, 50), stack(50, 51), [0], [0], [False], [{}])
    batch = buffer._get_samples(np.array([4, 5]))
    assert batch.next_observations[0, :, 3, 3].tolist() == [5, 6]
    assert batch.observations[1, :, 3, 3].tolist() == [0, 50]
    assert not batch.dones.any()


@pytest.mark.parametrize("frame", [(3,), (1, 20, 28)])
def test_neither_the_callers_arrays_nor_earlier_batches_are_shared(frame):
    play = Play(frame)
    ours, theirs = both(play.space, play.action_space)
    for _ in range(10):
        step = play.step()
        theirs.add(*step), ours.add(*step)
        for array in step[:5]:
            array[...] = 1
    batch = ours.sample(8)
    kept = copy.deepcopy(batch)
    for tensor in ours.sample(8)[:5]:
        tensor.fill_(9)
    assert_same(batch, kept)
    assert_same_samples(ours, theirs)


GOOD = np.ones((2, 4, 20, 28), np.uint8)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        (0, GOOD[..., :27], r"obs has shape \(2, 4, 20, 27\)"),
        (1, GOOD.transpose(0, 2, 3, 1), "next_obs has shape"),
        (0, GOOD[:1], "holds 1 environments.*n_envs=2"),
        (0, GOOD[0], "obs has shape"),
        (1, GOOD.astype(np.float32), "next_obs has dtype float32, but the observation space is uint8"),
        (0, GOOD.astype(np.int64) * 256, "would lose data"),
        (0, -GOOD.astype(np.int8), "would lose data"),
        (0, {"image": GOOD}, "real numbers"),
        (2, [1, 2, 3], "action has shape"),
        (2, [0.5, 1], "would lose data"),
        (3, 1.0, "reward has shape"),
        (3, [None, 1], "real numbers"),
        (4, [True], "done has shape"),
        (5, [{}], "one dict for each environment"),
        (5, None, "one dict for each environment"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(argument, value, message):
    play = Play(n_envs=2)
    ours, theirs = both(play.space, play.action_space, size=8, n_envs=2)
    play.fill(6, ours, theirs)
    step = list(play.step())
    step[argument] = value
    with pytest.raises(ValueError, match=message):
        ours.add(*step)
    assert_same_samples(ours, theirs, 100)
    play.fill(2, ours, theirs)
    assert_same_samples(ours, theirs, 100)


def test_other_dtypes_are_taken_only_when_nothing_is_lost():
    buffer = both(box((2,), np.float32))[0]
    buffer.add(np.array([[0.25, np.nan]]), th.tensor([[1, 2]]), [0], [0], [0], [{}])
    assert_same(buffer.observations[0], np.float32([[0.25, np.nan]]))
    assert_same(buffer.next_observations[0], np.float32([[1, 2]]))
    for lossy in (np.array([[1e300, 0]]), np.array([[2**24 + 1, 0]])):
        with pytest.raises(ValueError, match="would lose data"):
            buffer.add(lossy, lossy, [0], [0], [0], [{}])


def test_a_dict_with_one_bad_key_changes_no_key():
    play = DictPlay()
    ours, theirs = (play.build(cls, 4) for cls in (CompressedDictReplayBuffer, DictReplayBuffer))
    play.fill(5, ours, theirs)
    obs, next_obs, *rest = play.step()
    for bad, message in [
        (next_obs | {"vector": [[1]]}, r"next_obs\['vector'\]"),
        (next_obs | {"x": 1}, "has the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.add(obs, bad, *rest)
    assert_same_samples(ours, theirs)


def test_misuse_says_what_is_wrong():
    play = Play()
    buffer = play.build(CompressedReplayBuffer, 5)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    play.fill(2, buffer)
    with pytest.raises(ValueError, match="prioritized=True"):
        buffer.update_priorities([0], [1])
    with pytest.raises(IndexError):
        buffer._get_samples(np.array([5]))
    buffer.pos = 0
    with pytest.raises(ValueError, match="reset"):
        play.fill(1, buffer)


LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize_memory_usage": True}, "handle_timeout_termination"),
        (LEAN | {"n_steps": 2}, "n_steps"),
        (LEAN | {"prioritized": True}, "prioritized"),
        (LEAN | {"observation_space": spaces.Dict(a=ACTIONS)}, "Dict"),
        ({"observation_space": spaces.Tuple([ACTIONS])}, "Cannot store"),
        ({"observation_space": spaces.Dict(a=spaces.Dict(b=ACTIONS))}, "Cannot store"),
        ({"buffer_size": 0}, "buffer_size"),
        ({"buffer_size": 10**12}, "buffer_size"),
        ({"n_envs": 0}, "n_envs"),
        ({"n_steps": 1.5}, "n_steps"),
        ({"gamma": 2}, "gamma"),
        ({"alpha": float("nan")}, "alpha"),
        ({"compression_method": "jpeg"}, "Unknown compression_method"),
        ({"compression_method": "zstd99"}, "no level 99"),
        ({"output_dtype": "half"}, "output_dtype"),
    ],
)
def test_bad_options_are_refused_when_it_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        CompressedReplayBuffer(
            **{"buffer_size": 9, "observation_space": ACTIONS, "action_space": ACTIONS} | options
        )


@pytest.mark.parametrize(
    ("play", "oracle", "options", "normalized"),
    [
        (DictPlay(), DictReplayBuffer, {}, {"norm_obs_keys": ["vector"]}),
        (Play(), ReplayBuffer, {}, {}),
        (Play(), NStepReplayBuffer, {"n_steps": 3}, {}),
    ],
)
def test_normalised_as_sb3_does(play, oracle, options, normalized):
    env = gym.Env()
    env.observation_space, env.action_space = copy.deepcopy(play.space), play.action_space
    env = VecNormalize(DummyVecEnv([lambda: env]), **normalized)
    for statistics in (env.ret_rms, env.obs_rms["vector"] if normalized else env.obs_rms):
        statistics.mean, statistics.var = statistics.mean + 3, statistics.var * 7
    ours, theirs = (play.build(cls, 20, **options) for cls in (CompressedReplayBuffer, oracle))
    play.fill(30, ours, theirs)
    assert_same_samples(ours, theirs, env=env)


@pytest.mark.parametrize("options", [{}, LEAN])
def test_small_vectors_take_less_than_in_sb3(options):
    ours, theirs = (Play((3,)).build(cls, 1000, **options) for cls in (CompressedReplayBuffer, ReplayBuffer))
    arrays = [x for x in vars(theirs).values() if isinstance(x, np.ndarray)]
    assert ours.nbytes < ours.plain_nbytes == sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("kind", ["sprites", "photo"])
def test_nbytes_is_what_the_buffer_has_allocated(kind, monkeypatch):
    monkeypatch.setattr("replaybank.codec.log._LEAST_MAPPED", 1 << 40)  # tracemalloc sees no mappings
    play = Play((1, 84, 84), kind=kind)
    play.fill(600, play.build(CompressedReplayBuffer, 100, prioritized=True))  # fills any caches
    tracemalloc.start()
    buffer = play.build(CompressedReplayBuffer, 1500, prioritized=True)
    play.fill(2000, buffer)
    held = tracemalloc.get_traced_memory()[0]
    claimed = buffer.nbytes - buffer.memory_report()["working memory"]  # nor what the core allocates
    del buffer
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert claimed == pytest.approx(freed, rel=0.1, abs=25_000)  # for the objects of an empty buffer


def test_an_empty_buffer_of_a_million_is_small():
    buffer = Play((1, 84, 84)).build(CompressedReplayBuffer, 1_000_000)
    assert buffer.nbytes < 21e6
    assert buffer.plain_nbytes == 56_468e6
    assert len(pickle.dumps(buffer)) < 5000
