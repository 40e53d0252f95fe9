"""Views and buffers on torch's cards: whose memory, which card, which stream, and what goes wrong there."""

import gc
import pickle
from functools import partial

import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict

from replaybank import CompressedReplayBuffer, CompressedRolloutBuffer, Mixture
from replaybank.adapters.torchrl import CompressedStorage
from replaybank.device import cuda as kernels
from replaybank.device import nvrtc
from replaybank.device.backend import Card
from replaybank.schema.tree import leaves
from tests.buffers.test_gpu import epoch, roll_out
from tests.device.cases import Film, assert_same, filled, putter
from tests.interrupts import first_runs, interrupted
from tests.play import Play, assert_same_samples


def replay_buffer(device, **options):
    """A filled one, and SB3's own on the CPU."""
    play = Play()
    ours = CompressedReplayBuffer(20, play.space, play.action_space, device, **options)
    theirs = play.build(ReplayBuffer, 20)
    play.fill(15, ours, theirs)
    return ours, theirs


def torchrl_storage(device):
    """A filled one, and what it holds."""
    batch = filled().get(range(10))
    data = TensorDict({"pixels": batch.obs, "action": batch.action}, [10])
    storage = CompressedStorage(10, device=device)
    storage.set(torch.arange(10), data)
    return storage, data


@pytest.fixture(
    params=["view", "mixture", "SB3", "SB3, decoded there", "SB3, moved", "SB3, as floats", "TorchRL"]
)
def sample(request, cuda):
    """Each way to a batch on a card."""
    if request.param == "TorchRL":
        storage, _ = torchrl_storage(cuda)
        return lambda: tuple(storage.get(torch.arange(8)).values())
    if request.param == "view":
        return partial(filled().on(cuda).sample, 8)
    if request.param == "mixture":
        return partial(Mixture([filled().on(cuda), filled().on(cuda)], [1, 1]).sample, 8)
    options = {
        "SB3": {},
        "SB3, decoded there": {"storage_device": cuda},
        "SB3, moved": {"storage_device": "cpu"},
        "SB3, as floats": {"normalize_images": True},
    }
    buffer, _ = replay_buffer(cuda, **options[request.param])
    return partial(buffer.sample, 8)


def test_each_array_of_a_batch_has_an_allocation_of_its_own(stand_in, sample):
    tensors = [each for each in leaves(sample()) if torch.is_tensor(each)]
    for tensor in tensors:
        allocation = stand_in.cards[0].allocation_at(tensor.data_ptr())
        assert (allocation.address, allocation.size) == (tensor.data_ptr(), tensor.nbytes)
        tensor.record_stream(other := torch.cuda.Stream())
        assert other.queue in allocation.streams
    assert len(tensors) >= 2


def test_a_mixture_is_shuffled_on_the_card_without_a_wait(stand_in):
    mixture = Mixture([filled().on("cuda"), filled().on("cuda")], [1, 2])
    mixture.sample(30)
    stand_in.waits = 0
    mixture.sample(30)
    assert stand_in.waits == 0


def test_rewards_that_are_kept_keep_nothing_else(stand_in):
    buffer, _ = replay_buffer("cuda")
    rewards = [buffer.sample(32).rewards for _ in range(5)]
    gc.collect()
    assert stand_in.cards[0].used_bytes == sum(each.nbytes for each in rewards)


def test_cuda_means_the_current_card_each_time(stand_in):
    bank = filled()
    buffer, theirs = replay_buffer("cuda")
    first = bank.on("cuda")
    assert buffer.sample(2).observations.device.index == 0
    torch.cuda.set_device(1)
    for ordinal, view in enumerate([first, bank.on("cuda")]):
        batch = view.sample(4)
        assert batch.obs.device == batch.reward.device == torch.device("cuda", ordinal)
        assert_same(batch, bank.get(batch.id))
    assert buffer.sample(2).observations.device.index == 1  # as with SB3's own
    assert_same_samples(buffer, theirs)


def test_a_view_may_change_its_stream(cuda):
    film = Film("planes")
    bank = film.bank(40)
    view = bank.on(cuda)
    streams = torch.cuda.current_stream(), torch.cuda.Stream()
    for turn in range(30):
        batches = []
        for stream in streams[:: 1 if turn % 3 else -1]:
            for _ in range(2):
                bank.add(*film.step())
            with torch.cuda.stream(stream):
                batches.append((stream, view.get(bank.ids[-4:]), bank.get(bank.ids[-4:])))
        for stream, found, expected in reversed(batches):
            with torch.cuda.stream(stream):
                assert_same(found, expected)


def test_a_view_that_is_dropped_waits_for_every_stream_that_reads_it(cuda):
    bank = filled()
    view = bank.on(cuda)
    view.get(bank.ids)
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = view.get(bank.ids)
        del view
        gc.collect()
        assert_same(batch, bank.get(bank.ids))


def test_sampling_is_refused_while_a_graph_is_captured(cuda, sample):
    sample()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        sample()
    sample()


def test_what_is_refused_in_a_graph_changes_nothing(cuda):
    bank, twin = filled(), filled()
    view = bank.on(cuda)
    step = list(map(putter(cuda), Film("planes").step()))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for call in (lambda: view.sample(4), lambda: view.sample_sequences(2, 2), lambda: view.add(*step)):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                call()
    assert_same(view.sample(9), twin.sample(9))


@pytest.mark.filterwarnings("ignore:.*jit.trace.*deprecated")
def test_sampling_is_refused_while_torch_traces():
    view = filled().on("cpu")
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda scale: scale * view.sample(2).reward, torch.ones(1), check_trace=False)


def test_a_full_card_raises_memory_error(stand_in, sample):
    card = stand_in.cards[0]
    sample()
    gc.collect()
    held = card.used_bytes
    failures = 0
    for room in range(0, 1 << 20, 2000):
        card.memory_bytes = held + room
        try:
            sample()
            break
        except MemoryError as error:
            assert "cuda" in str(error)
            failures += 1
    assert 2 < failures < 500


@pytest.mark.parametrize("room", [0, 1000])
def test_so_does_a_card_too_full_for_a_view(stand_in, room):
    stand_in.cards[0].memory_bytes = room
    with pytest.raises(MemoryError):
        filled().on("cuda")


def test_so_does_adding_what_must_first_be_put_in_order(stand_in):
    film = Film(((1, 24, 24), 2, 0, "u1"))
    bank = film.bank(20)
    view = bank.on("cuda")
    obs, *others = map(putter("cuda"), film.step())
    obs = obs.transpose(2, 3)
    stand_in.cards[0].memory_bytes = stand_in.cards[0].used_bytes
    with pytest.raises(MemoryError, match="not stored"):
        view.add(obs, *others)
    assert not len(bank)


@pytest.mark.parametrize("context_of", [None, 0, 1])
def test_an_interrupt_leaves_the_context_as_it_was(stand_in, context_of):
    bank = filled()
    view = bank.on("cuda")
    if context_of is not None:
        stand_in.thread.contexts.append(int(kernels.kernels_on(Card(context_of, 13))._context))
    before = stand_in.thread.contexts.copy()
    for call in (lambda: view.sample(2), lambda: kernels.CudaKernels(Card(0, 13))):
        call()
        for line in first_runs(call, "device/cuda.py"):
            assert interrupted(call, line)
            assert stand_in.thread.contexts == before
            call()
    assert_same(view.get(bank.ids), bank.get(bank.ids))


def test_a_v100_under_an_older_driver_gets_the_nvrtc_of_torchs_cuda(stand_in, monkeypatch):
    """Both releases are installed, and 13 is loaded first."""
    with pytest.raises(RuntimeError, match=r"NVRTC 13 cannot compile .* 7\.0"):
        nvrtc.compiled(7, 0, 13)
    stand_in.release = 12
    stand_in.cards[0].capability = 7, 0
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    bank = filled()
    view = bank.on("cuda")
    assert_same(view.get(bank.ids), bank.get(bank.ids))
    assert view.device_nbytes


def test_an_nvrtc_that_is_absent_is_named(stand_in, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "nvidia-cuda-nvrtc==99\.\*"'):
        filled().on("cuda")


@pytest.fixture(params=["no card", "one card", "no NVRTC for it"])
def move_away(request, stand_in):
    """Unpickles on another machine, where card 1 cannot be used."""

    def moved(thing):
        data = pickle.dumps(thing)
        kernels.kernels_on.cache_clear()
        stand_in.cards[1].finish()
        if request.param == "no NVRTC for it":
            stand_in.cards[1].capability = 3, 0
        else:
            del stand_in.cards[int(request.param == "one card") :]
        with pytest.warns(UserWarning, match="on the host"):
            return pickle.loads(data)

    return moved


def test_a_pickled_replay_buffer_opens_where_its_card_is_absent(move_away):
    ours, theirs = replay_buffer("cuda:1", storage_device="cuda:1")
    ours.sample(2)
    assert_same_samples(move_away(ours), theirs)


def test_a_pickled_rollout_buffer_does(move_away):
    play = Play()
    ours = CompressedRolloutBuffer(8, play.space, play.action_space, "cuda:1", storage_device="cuda:1")
    roll_out(play, ours)
    expected = [[tensor.cpu().numpy() for tensor in batch] for batch in epoch(ours, 4)]
    for batch, arrays in zip(epoch(move_away(ours), 4), expected, strict=True):
        assert_same(batch, arrays)


def test_a_pickled_torchrl_storage_does(move_away):
    storage, data = torchrl_storage("cuda:1")
    assert (move_away(storage).get(torch.arange(10)).cpu() == data).all()


def test_a_pickled_view_does(move_away):
    bank = filled()
    assert_same(move_away(bank.on("cuda:1")).get(bank.ids), bank.get(bank.ids))


def test_a_pickle_of_an_earlier_release_names_its_card_in_the_same_way():
    call = b"creplaybank.device.opening\nopen_outlet\n(ctorch\ndevice\n(Vcuda\nI99\ntRI01\ntR."
    with pytest.warns(UserWarning, match="kept on cuda:99"):
        assert pickle.loads(call).device == torch.device("cpu")


def test_a_model_that_was_saved_with_a_storage_device_says_how_to_load_it(stand_in, tmp_path):
    options = {
        "replay_buffer_class": CompressedReplayBuffer,
        "replay_buffer_kwargs": {"storage_device": "cuda"},
    }
    DQN("MlpPolicy", "CartPole-v1", buffer_size=9, device="cpu", **options).save(tmp_path / "model")
    stand_in.cards.clear()
    with pytest.raises(ValueError, match="custom_objects"):
        DQN.load(tmp_path / "model")
    assert DQN.load(tmp_path / "model", custom_objects={"replay_buffer_kwargs": {}}).replay_buffer is not None
