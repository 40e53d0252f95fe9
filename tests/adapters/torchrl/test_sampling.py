"""With the same seed, a buffer over `CompressedStorage` gives the batches of one over `LazyTensorStorage`."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)
from torchrl.envs import CatFrames, GymEnv, SerialEnv, StepCounter, TransformedEnv, UnsqueezeTransform

from replaybank.adapters.torchrl import CompressedStorage
from replaybank.storage.frames import FrameStore
from tests.adapters.torchrl.twins import Steps, Twins, assert_equal, buffer_over
from tests.play import Play

SAMPLERS = {
    "random": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "slices": partial(SliceSampler, slice_len=4),
    "slices by flags": partial(SliceSampler, num_slices=3, end_key=("next", "done"), cache_values=True),
    "slices in rows": partial(SliceSampler, slice_len=4, output_layout="batch_time"),
    "short slices": partial(SliceSampler, slice_len=12, strict_length=False, pad_output=True),
    "slices without replacement": partial(SliceSamplerWithoutReplacement, slice_len=4),
}


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("ndim", "n_envs"), [(1, 1), (1, 3), (2, 3)])
def test_batches_are_equal_before_and_after_the_ring_wraps(sampler, ndim, n_envs):
    twins = Twins(50, ndim, n_envs, sampler=SAMPLERS[sampler])
    for length in (13, 8, 15, 16, 11):
        twins.play(length).check()


@pytest.mark.parametrize("ndim", [1, 2])
def test_add_takes_one_step_at_a_time(ndim):
    """With `ndim=2`, `TensorDictReplayBuffer.add` raises over any storage."""
    twins = Twins(21, ndim, n_envs=3, cls=TensorDictReplayBuffer if ndim == 1 else ReplayBuffer)
    for step in twins.steps(12).unbind(1):
        for item in [step] if ndim == 2 else step:
            ours, theirs = twins.both(lambda buffer, item=item: buffer.add(item.clone()))
            assert_equal(torch.as_tensor(ours), torch.as_tensor(theirs))
        twins.check(1)


def test_whole_trajectories_can_be_the_items():
    twins = Twins(5, n_envs=2)
    for _ in range(4):
        twins.extend(twins.steps(6).refine_names(None, "time")).check()


def test_a_plain_buffer_takes_lists_and_lazy_stacks():
    twins = Twins(20, cls=ReplayBuffer)
    for stack in (list, lazy_stack, list):
        data = twins.steps(9)[0]
        twins.both(lambda buffer, stack=stack, data=data: buffer.extend(stack(data.clone().unbind(0))))
        twins.check()


def test_a_writer_that_keeps_the_best_steps():
    twins = Twins(16, writer=partial(TensorDictMaxValueWriter, rank_key="score"))
    for seed in range(5):
        data = twins.steps(10)[0].set("score", torch.rand(10, generator=torch.Generator().manual_seed(seed)))
        twins.extend(data).check()


@pytest.mark.parametrize("calls", ["extend add extend", "add extend add", "extend write-back extend"])
def test_that_writer_sets_the_key_index_in_only_some_calls(calls, tmp_path):
    twins = Twins(6, writer=TensorDictMaxValueWriter)

    def write_back(buffer, data):
        buffer[:1] = buffer.sample()[:1]

    writes = {"extend": lambda b, x: b.extend(x), "add": lambda b, x: b.add(x[0]), "write-back": write_back}
    for call in calls.split():
        data = twins.steps(4)[0]
        for buffer in (twins.ours, twins.theirs):
            writes[call](buffer, data.clone())
        if calls.startswith("add"):  # TorchRL leaves "index" uninitialised in the rows that `extend` writes.
            twins.theirs.storage[:]["index"][1:5] = 0
        twins.check(1)
    twins.ours.storage.dumps(tmp_path)
    (loaded := CompressedStorage(6)).loads(tmp_path)
    assert_equal(loaded[:], twins.theirs[:])


def test_a_tensordict_buffer_goes_on_with_the_storage_of_a_plain_one():
    twins = Twins(12, cls=ReplayBuffer).play(12)
    twins.ours, twins.theirs = twins.both(lambda buffer: buffer_over(buffer.storage))
    twins.play(5).check(1)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.bool], ids=str
)
def test_images_of_any_dtype(dtype):
    twins = Twins(30)
    twins.extend(Steps(dtype=dtype)(25)[0]).check()


def test_images_with_no_twin_under_next_and_nested_images():
    twins = Twins(30, sampler=SAMPLERS["slices"])
    for _ in range(3):
        data = twins.steps(14)[0]
        data["next", "small"] = data["next", "pixels"][:, 0]
        data["cameras"] = TensorDict(left=data.pop(("next", "pixels")), batch_size=[14, 4])
        twins.extend(data).check()


@pytest.mark.parametrize("sampler", ["random", "slices"])
def test_prefetched_batches_are_whole_while_steps_are_added(sampler):
    twins = Twins(sampler=SAMPLERS[sampler], prefetch=1).play(40)
    twins.check(4)
    steps = Steps()
    buffer = buffer_over(CompressedStorage(48), SAMPLERS[sampler], prefetch=3)
    for _ in range(20):
        buffer.extend(steps(10)[0])
        batch = buffer.sample()
        time = (7 * batch["next", "reward"][:, 0]).round().long()
        assert_equal(batch["pixels"], steps.pixels(time * 0, time // 9, time % 9))
        assert_equal(batch["next", "pixels"], steps.pixels(time * 0, time // 9, time % 9 + 1))


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_sample_decodes_its_own_steps_once_and_no_others(sampler, ndim, monkeypatch):
    buffer = Twins(96, ndim, 2, sampler=SAMPLERS[sampler]).play(40).ours
    decoded, fetch = [], FrameStore.fetch

    def counting_fetch(store, places, *args):
        decode = fetch(store, places, *args)  # It only finds the frames.
        return lambda *args: decoded.append(len(places)) or decode(*args)

    monkeypatch.setattr(FrameStore, "fetch", counting_fetch)
    batch = buffer.sample()
    assert decoded == [batch.numel()]


def pong():
    game = GymEnv("ALE/Pong-v5", obs_type="grayscale", categorical_action_encoding=True)
    env = TransformedEnv(game, UnsqueezeTransform(-3, in_keys=["observation"]))
    return env.append_transform(CatFrames(4, -3, in_keys=["observation"])).append_transform(StepCounter(11))


@pytest.mark.parametrize(("ndim", "n_envs"), [(1, 1), (2, 2)])
def test_a_collector_writes_real_play_into_the_buffer(ndim, n_envs):
    twins = Twins(40, ndim, sampler=SAMPLERS["slices"])
    for buffer in (twins.ours, twins.theirs):
        env = pong() if n_envs == 1 else SerialEnv(n_envs, pong)
        env.set_seed(0)
        torch.manual_seed(0)
        collector = Collector(env, frames_per_batch=16, total_frames=48, replay_buffer=buffer)
        assert len(list(collector)) == 3
        collector.shutdown()
    twins.check()
    assert twins.ours[:]["observation"].shape[-3:] == (4, 210, 160)
    assert len(twins.ours) == 40


def stored_frames(storage):
    rings = storage.state_dict()["contents"]["images"][0]["stored"]["rings"]
    return sum(int(segment["counts"].sum()) for ring in rings for segment in ring["store"]["segments"])


@pytest.mark.parametrize("order", ["one environment", "ndim=2", "in runs", "interleaved", "no next"])
def test_each_frame_is_stored_about_once(order):
    steps = Steps(1 if order == "one environment" else 4, episode=100)
    buffer = buffer_over(CompressedStorage(2000, ndim=1 + (order == "ndim=2")))
    for _ in range(40):
        data = steps(10).exclude(*[("next", "pixels")] * (order == "no next"))
        data = data.transpose(0, 1) if order in ("interleaved", "no next") else data
        buffer.extend(data if order == "ndim=2" else data.reshape(-1))
    assert len(buffer) <= stored_frames(buffer.storage) < 1.15 * len(buffer)


def test_batches_are_decoded_on_a_device(cuda, launches):
    ours, theirs = CompressedStorage(60, device=cuda), LazyTensorStorage(60)
    play, rng = Play(), np.random.default_rng(0)
    for turn in range(12):
        obs, next_obs, action, *_ = (
            np.concatenate(each) for each in zip(*(play.step() for _ in range(10)), strict=True)
        )
        data = TensorDict({"pixels": obs, "action": action, "next": {"pixels": next_obs}}, [10])
        at = torch.arange(10) + 10 * turn if turn < 6 else torch.as_tensor(rng.permutation(60)[:10])
        for storage in (ours, theirs):
            storage.set(at, data, set_cursor=turn < 6)
        index = torch.arange(len(theirs))
        assert ours.get(index).device.type == cuda and (ours.get(index).cpu() == theirs.get(index)).all()
    assert launches.count("decode") > 24
