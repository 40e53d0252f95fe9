"""Buffers with a `storage_device`, against SB3's: on the CPU, and on a card or its stand-in."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaybank
from benchmarks import gpu as benchmark
from benchmarks.streams import Stream
from replaybank import (
    CompressedDictReplayBuffer,
    CompressedDictRolloutBuffer,
    CompressedMaskableRolloutBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
)
from replaybank._extras import require
from replaybank.buffers.gpu import GpuReplayBuffer, GpuRolloutBuffer
from replaybank.device import opening
from tests.play import DictPlay, Play, assert_same, assert_same_samples, box

needs_mps = pytest.mark.skipif(not th.backends.mps.is_available(), reason="needs an Apple GPU")
ABSENT = "cuda:99"


@pytest.fixture(params=["cuda", "cpu", pytest.param("mps", marks=needs_mps)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


class PlayEnv(gym.Env):
    def __init__(self):
        self.play = Play(frame=(1, 36, 36))
        self.observation_space = spaces.Box(0, 255, self.play.space.shape, np.uint8)
        self.action_space = self.play.action_space

    def reset(self, *, seed=None, options=None):
        return self.play.observation()[0], {}

    def step(self, action):
        _, obs, _, reward, done, _ = self.play.step()
        return obs[0], float(reward[0] + action), bool(done[0]), False, {}


def roll_out(play, *buffers):
    for buffer in buffers:
        buffer.reset()
    for _ in range(buffers[0].buffer_size):
        obs, _, actions, rewards, dones, _ = play.step()
        values = th.tensor(rewards, dtype=th.float32)
        for buffer in buffers:
            buffer.add(obs, actions, rewards, dones, values, -values)
    for buffer in buffers:
        buffer.compute_returns_and_advantage(values, dones)


def epoch(buffer, batch_size):
    np.random.seed(0)
    return tuple(buffer.get(batch_size))


STEPS = {"n_steps": 3, "gamma": 0.9}
REPLAY = {
    "plain": (Play, CompressedReplayBuffer, sb3.ReplayBuffer, {}),
    "dict": (DictPlay, CompressedDictReplayBuffer, sb3.DictReplayBuffer, {}),
    "n-step": (Play, CompressedReplayBuffer, sb3.NStepReplayBuffer, STEPS),
    # SB3 has none of these, so the oracle is the host path.
    "prioritized": (
        DictPlay,
        CompressedDictReplayBuffer,
        CompressedDictReplayBuffer,
        STEPS | {"prioritized": True},
    ),
    "floats": (Play, CompressedReplayBuffer, CompressedReplayBuffer, {"normalize_images": True}),
}


@pytest.mark.parametrize("method", ["auto", "zstd", "none"])
@pytest.mark.parametrize("variant", REPLAY)
def test_replay_samples(variant, method, device):
    make_play, cls, oracle, options = REPLAY[variant]
    play = make_play(n_envs=2)
    ours = play.build(cls, 50, storage_device=device, compression_method=method, **options)
    theirs = play.build(oracle, 50, **options)
    for _ in range(2):
        for seed, steps in enumerate([1, 1, 2, 9, 20, 1, 60, 5]):
            play.fill(steps, ours, theirs)
            assert_same_samples(ours, theirs, 47, seed=seed)
            if variant == "prioritized":
                indices = ours.sample(5).indices
                for buffer in (ours, theirs):
                    buffer.update_priorities(indices, np.arange(1.0, 6.0))
        assert (ours.memory_report()["device copy"] > 0) == (method != "none" and device == "cuda")
        ours.reset()
        theirs.reset()


@pytest.mark.parametrize(
    ("make_play", "cls", "oracle"),
    [
        (Play, CompressedRolloutBuffer, sb3.RolloutBuffer),
        (DictPlay, CompressedDictRolloutBuffer, sb3.DictRolloutBuffer),
        (Play, CompressedMaskableRolloutBuffer, MaskableRolloutBuffer),
    ],
)
def test_rollout_batches(make_play, cls, oracle, device):
    play = make_play(n_envs=3)
    ours, theirs = play.build(cls, 20, storage_device=device), play.build(oracle, 20)
    for play.kind in ("sprites", "noise", "sprites"):
        roll_out(play, ours, theirs)
        for batch_size in (7, None):
            assert_same(epoch(ours, batch_size), epoch(theirs, batch_size))
        assert (ours.memory_report()["device copy"] > 0) == (device == "cuda")
    copy = pickle.loads(pickle.dumps(ours))
    assert copy.storage_device.type == device
    assert_same(epoch(copy, 7), epoch(theirs, 7))


@pytest.mark.parametrize("norm_obs", [True, False])
def test_vec_normalize(norm_obs, device):
    env = VecNormalize(DummyVecEnv([PlayEnv]), norm_obs=norm_obs)
    env.reset()
    for _ in range(5):
        env.step(np.array([1]))
    play = Play(frame=(1, 36, 36))
    ours, theirs = (
        play.build(CompressedReplayBuffer, 20, storage_device=device),
        play.build(sb3.ReplayBuffer, 20),
    )
    play.fill(30, ours, theirs)
    assert_same_samples(ours, theirs, env=env)
    assert bool(ours.memory_report()["device copy"]) == (device == "cuda" and not norm_obs)


def test_batches_are_the_caller_s(device):
    play = DictPlay()
    buffer = play.build(CompressedDictReplayBuffer, 20, storage_device=device)
    play.fill(10, buffer)
    with th.inference_mode():
        buffer.sample(3)
    play.fill(1, buffer)
    batch = buffer.sample(3)
    kept = pickle.loads(pickle.dumps(batch))
    play.fill(30, buffer)
    buffer.sample(3)
    assert_same(batch, kept)
    assert batch.next_observations["vector"].data_ptr() % 64 == 0
    assert buffer.sample(0).observations["image"].shape == (0, 4, 20, 28)


@pytest.mark.parametrize("variant", ["plain", "dict"])
def test_with_no_storage_device_a_batch_is_decoded_on_the_host_and_copied(variant, cuda, launches):
    make_play, cls, oracle, _ = REPLAY[variant]
    play = make_play(n_envs=2)
    ours, theirs = (each(60, play.space, play.action_space, cuda, 2) for each in (cls, oracle))
    play.fill(50, ours, theirs)
    assert_same_samples(ours, theirs)
    assert not launches


def test_snapshots_and_pickles_cross_between_the_paths(tmp_path, device):
    play = DictPlay(n_envs=2)
    there = play.build(CompressedDictReplayBuffer, 60, storage_device=device)
    host, theirs = play.build(CompressedDictReplayBuffer, 60), play.build(sb3.DictReplayBuffer, 60)
    play.fill(70, there, host, theirs)
    there.sample(4)
    there.save(tmp_path / "there")
    host.save(tmp_path / "host")
    copies = [
        replaybank.load(tmp_path / "there", "cpu"),
        replaybank.load(tmp_path / "host", "cpu", storage_device=device),
        pickle.loads(pickle.dumps(there)),
    ]
    assert [each.storage_device for each in copies] == [None, there.storage_device, there.storage_device]
    for _ in range(3):
        for copy in copies:
            assert_same_samples(copy, theirs)
        play.fill(15, theirs, *copies)


@pytest.mark.parametrize("cls", [GpuReplayBuffer, GpuRolloutBuffer])
def test_a_pickle_opens_where_its_device_is_absent(cls):
    play = Play()
    buffer = play.build(cls, 10)
    play.fill(15, buffer) if cls is GpuReplayBuffer else roll_out(play, buffer)
    buffer._stored.outlet.device = th.device(ABSENT)
    data = pickle.dumps(buffer)
    buffer._stored.outlet.device = th.device("cpu")
    with pytest.warns(UserWarning, match=f"kept on {ABSENT}"):
        copy = pickle.loads(data)
    assert copy.storage_device is None
    if cls is GpuReplayBuffer:
        assert_same_samples(copy, buffer)
    else:
        assert_same(epoch(copy, 4), epoch(buffer, 4))


@pytest.mark.parametrize("name", [ABSENT, "gpu", "auto", "meta", 1.5])
def test_an_absent_device_is_refused(name, tmp_path):
    play = Play()
    ours, theirs = play.build(GpuReplayBuffer, 10), play.build(sb3.ReplayBuffer, 10)
    play.fill(5, ours, theirs)
    ours.save(tmp_path / "buffer")
    for attempt in (
        lambda: play.build(CompressedReplayBuffer, 10, storage_device=name),
        lambda: play.build(GpuRolloutBuffer, 10, buffer_device=name),
        lambda: replaybank.load(tmp_path / "buffer", storage_device=name),
        lambda: setattr(ours, "storage_device", name),
    ):
        with pytest.raises(ValueError, match=f"Cannot use the device {name!r}"):
            attempt()
    assert ours.storage_device == th.device("cpu")
    assert_same_samples(ours, theirs)


def test_what_cannot_be_combined_is_refused_with_the_reason(tmp_path):
    play, goals = Play(), spaces.Dict(achieved_goal=box((2,)), desired_goal=box((2,)))
    with pytest.raises(ValueError, match="HER computes"):
        replaybank.CompressedHerReplayBuffer(10, goals, play.action_space, None, storage_device="cpu")
    with pytest.raises(ValueError, match="pads its sequences"):
        replaybank.compress_rollouts(RecurrentPPO("MlpLstmPolicy", "CartPole-v1"), storage_device="cpu")
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        play.build(GpuReplayBuffer, 10, optimize_memory_usage=True, handle_timeout_termination=False)
    with pytest.raises(ValueError, match="only one"):
        play.build(GpuReplayBuffer, 10, buffer_device="cpu", storage_device="cpu")
    replaybank.DummyRecordBuffer().save(tmp_path / "record")
    with pytest.raises(ValueError, match="gives no tensors"):
        replaybank.load(tmp_path / "record", storage_device="cpu")


def test_compress_rollouts_moves_a_buffer_that_is_already_ours():
    model = PPO("MlpPolicy", "CartPole-v1", device="cpu", rollout_buffer_class=CompressedRolloutBuffer)
    assert (
        replaybank.compress_rollouts(model, storage_device="cpu").rollout_buffer.storage_device.type == "cpu"
    )


@pytest.mark.parametrize(
    ("algorithm", "kind", "cls", "options"),
    [
        (DQN, "replay", GpuReplayBuffer, {"buffer_size": 30, "learning_starts": 8, "batch_size": 8}),
        (PPO, "rollout", GpuRolloutBuffer, {"n_steps": 16, "batch_size": 8, "n_epochs": 2}),
    ],
)
def test_training_gives_the_same_weights(algorithm, kind, cls, options, device):
    ours = {f"{kind}_buffer_class": cls, f"{kind}_buffer_kwargs": {"buffer_device": device}}
    options = options | {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [4]}}
    models = [algorithm("MlpPolicy", PlayEnv(), **options, **each).learn(48) for each in (ours, {})]
    assert_same(*(dict(model.policy.state_dict()) for model in models))
    assert bool(getattr(models[0], f"{kind}_buffer").memory_report()["device copy"]) == (device == "cuda")


def test_cuda_is_never_waited_for(cuda):
    play = DictPlay(n_envs=2)
    buffer = GpuReplayBuffer(400, play.space, play.action_space, "cuda", 2, n_steps=3, prioritized=True)
    play.fill(50, buffer)
    buffer.sample(32)  # the first batch of a codec is compared with the host's
    th.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            play.fill(50, buffer)
            batch = buffer.sample(32)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert batch.observations["image"].is_cuda and batch.weights.is_cuda


def test_without_the_extra_a_card_still_gets_its_batches(monkeypatch):
    monkeypatch.setattr(opening, "kernels_for", lambda card: require("no_such_bindings", "gpu"))
    play, theirs = Play(), Play().build(sb3.ReplayBuffer, 10)
    with pytest.warns(UserWarning, match=r"decoded on the host.*replaybank\[gpu\]"):
        ours = play.build(GpuReplayBuffer, 10)
    play.fill(15, ours, theirs)
    assert_same_samples(ours, theirs)


def test_the_benchmark_runs_on_cpu_tensors(monkeypatch, capsys):
    play = Play((1, 36, 36))
    frames, nothing = np.stack([play.draw() for _ in range(61)]), np.zeros(60, np.float32)
    stream = Stream(frames, frames[:0], nothing.astype(int), nothing, nothing.astype(bool), 5)
    monkeypatch.setattr(benchmark.streams, "load", lambda game, steps: stream)
    command = (
        "--device cpu --games Pong --scenes Coinrun --steps 60 --batches 4 --envs 3 --rounds 1 --calls 2"
    )
    benchmark.main(command.split())
    printed = capsys.readouterr().out
    assert (printed.count("| Pong |"), printed.count("| Coinrun |")) == (4, 4)
    with pytest.raises(SystemExit, match="needs a GPU"):
        benchmark.main(["--device", ABSENT])
