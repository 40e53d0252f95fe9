import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import (
    Batch,
    CachedReplayBuffer,
    Collector,
    PrioritizedReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)
from tianshou.env import DummyVectorEnv
from tianshou.highlevel.algorithm import DQNAlgorithmFactory
from tianshou.highlevel.config import OffPolicyTrainingConfig
from tianshou.highlevel.env import DiscreteEnvironments
from tianshou.highlevel.module.actor import ActorFactoryDiscreteNet, IntermediateModuleFactoryFromActorFactory
from tianshou.highlevel.params.algorithm_params import DQNParams
from tianshou.highlevel.params.optim import OptimizerFactoryFactory
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from replaybank.adapters.tianshou import CompressedCollectorFactory, CompressedVectorReplayBuffer
from replaybank.adapters.tianshou.observations import leaves
from replaybank.bank.indexed import Indexed
from replaybank.storage.frames import FrameStore
from tests.algorithms.pixels import Chase
from tests.buffers import saved_others

FRUGAL = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}
OPTIONS = [
    {},
    {"ignore_obs_next": True},
    {"stack_num": 2, "sample_avail": True},
    {"stack_num": 4, "save_only_last_obs": True},
    FRUGAL,
]


class Feed:
    """Adds the same steps to Tianshou's buffer and to ours. A frame holds its environment and its step."""

    def __init__(self, rows=6, n_envs=3, nested=False, dtype=np.uint8, **options):
        self.theirs = VectorReplayBuffer(rows * n_envs, n_envs, **options)
        self.ours = CompressedVectorReplayBuffer(rows * n_envs, n_envs, **options)
        self.steps, self.nested, self.dtype = np.zeros(n_envs, int), nested, dtype

    def observe(self, envs):
        stacks = np.zeros((len(envs), 4, 24, 24), self.dtype)
        stacks[:, :, 0, 0] = np.array(envs)[:, None] + 1
        stacks[:, :, 9, 9] = self.steps[envs, None] + np.arange(4)
        return Batch(screen=stacks, arm=Batch(angle=stacks[:, :, 9, 9] / 7)) if self.nested else stacks

    def batch(self, envs):
        obs = self.observe(envs)
        self.steps[envs] += 1
        t = self.steps[envs]
        flags = {"terminated": t % 5 == 0, "truncated": t % 7 == 0}
        return Batch(obs=obs, obs_next=self.observe(envs), act=t % 3, rew=t / 2, info=Batch(t=t), **flags)

    def add(self, envs, times=1):
        for _ in range(times):
            batch = self.batch(envs)
            np.testing.assert_equal(self.ours.add(batch, envs), self.theirs.add(batch, envs))
        return self

    def check(self):
        assert len(self.ours) == len(self.theirs)
        for index in (slice(None), self.theirs.sample_indices(0)):
            assert_equal(self.ours[index], self.theirs[index])


def assert_equal(ours, theirs):
    if isinstance(theirs, Batch):
        assert set(ours.keys()) == set(theirs.keys())
        for key, value in theirs.items():
            assert_equal(ours[key], value)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("nested", [False, True])
def test_batches_equal_tianshous(options, nested):
    feed = Feed(nested=nested, **options)
    for steps in (3, 3, 11):
        feed.add([0, 1, 2], steps).check()
        (ours, our_indices), (theirs, indices) = feed.ours.sample(16), feed.theirs.sample(16)
        assert_equal(our_indices, indices)
        assert_equal(ours, theirs)
    for index in (7, np.int64(17), [1, 13], slice(2, 9), np.array([[0, 6], [12, 3]])):
        if options.get("stack_num", 1) == 1 and not (options and np.ndim(index) == 2):
            assert_equal(feed.ours[index], feed.theirs[index])
    for index in (7, [1, 13]):
        assert_equal(feed.ours.get(index, "obs", stack_num=3), feed.theirs.get(index, "obs", stack_num=3))


SOME_ENVS = st.lists(st.integers(0, 2), min_size=1, unique=True)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(SOME_ENVS, st.integers(1, 7)) | st.sampled_from(["pickle", "reset"]), max_size=12),
    st.sampled_from([{}, FRUGAL]),
    st.sampled_from([1, 2, 5]),
)
def test_environments_that_do_not_keep_in_step(moves, options, rows):
    feed = Feed(rows, **options).add([0, 1, 2])
    for move in moves:
        if move == "pickle":
            feed.ours = pickle.loads(pickle.dumps(feed.ours))
        elif move == "reset":
            feed.ours.reset()
            feed.theirs.reset()
            feed.add([1])
        else:
            feed.add(*move)
        feed.check()
        assert_equal(feed.ours.unfinished_index(), feed.theirs.unfinished_index())


def test_a_batch_takes_one_read_again_a_lap_after_environments_fell_out_of_step(monkeypatch):
    feed = Feed().add([0, 1, 2], 6).add([1], 4).add([0, 1, 2], 6)
    reads, read = [], FrameStore.fetch
    monkeypatch.setattr(FrameStore, "fetch", lambda *args: reads.append(args) or read(*args))
    feed.ours.sample(0)
    assert len(reads) == 1
    feed.check()


def test_the_observation_attributes_index_like_arrays():
    feed = Feed().add([0, 2], 4)
    for name in ("obs", "obs_next"):
        ours, theirs = getattr(feed.ours, name), getattr(feed.theirs, name)
        assert (ours.shape, ours.dtype, len(ours)) == (theirs.shape, theirs.dtype, 18)
        for key in (-4, [0, 7], np.s_[1:14, -1], np.s_[..., 9], np.s_[[0, 1], [2, 3]], feed.ours.rew > 1):
            assert_equal(ours[key], theirs[key])
        assert_equal(np.asarray(ours), theirs)
    nested = Feed(nested=True).add([0, 1, 2])
    assert_equal(nested.ours.obs.arm.angle[:], nested.theirs.obs.arm.angle)
    assert_equal(nested.ours.obs[[0, 6]], nested.theirs.obs[[0, 6]])
    assert not hasattr(Feed(**FRUGAL).add([0]).ours, "obs_next")


def test_memory_is_small_counted_and_pickled_small(tmp_path):
    feed = Feed(rows=300).add([0, 1, 2], 400)
    assert 900 * 40 < feed.ours.nbytes < feed.theirs.obs.nbytes / 10
    assert len(pickle.dumps(feed.ours)) < 2 * feed.ours.nbytes
    feed.ours.save_hdf5(tmp_path / "buffer.hdf5")
    feed.ours = CompressedVectorReplayBuffer.load_hdf5(tmp_path / "buffer.hdf5")
    feed.add([0, 1, 2], 3).check()


@pytest.mark.parametrize("key", ["obs", "obs_next", "rew"])
def test_hasnull_sees_a_nan_until_it_is_overwritten_without_decoding(key, monkeypatch):
    feed = Feed(dtype=np.float32).add([0, 1, 2])
    monkeypatch.setattr(Indexed, "fetch", lambda *_: pytest.fail("decoded"))
    assert not feed.ours.hasnull()
    batch = feed.batch([0, 1, 2])
    batch[key].flat[-1] = np.nan
    feed.ours.add(batch)
    for _ in range(6):
        assert feed.ours.hasnull()
        feed.ours.add(feed.batch([0, 1, 2]))
    assert not feed.ours.hasnull()


def test_hasnull_looks_at_added_keys_only_where_they_are_written():
    buffer = Feed().add([0, 1, 2]).ours
    buffer.set_array_at_key(np.ones(2), "bonus", np.array([0, 6]), np.nan)
    assert buffer.hasnull()
    buffer.set_array_at_key(np.ones(1), "bonus", np.array([12]))
    assert not buffer.hasnull()


def test_refusals_change_nothing():
    feed = Feed().add([0, 1, 2], 2)
    good = feed.batch([0, 1])
    for change, message in [
        ({"obs": good.obs + 0.5}, "would lose data"),
        ({"obs_next": good.obs[:, 1:]}, "has shape"),
        ({"obs": np.array(["left", "right"])}, "real numbers"),
        ({"obs": Batch(screen=good.obs)}, "same parts"),
    ]:
        with pytest.raises(ValueError, match=message):
            feed.ours.add(Batch(dict(good.items()) | change), [0, 1])
    for ids in ([0, 0], [0, 3], [-1, 0], []):
        with pytest.raises(ValueError, match="buffer_ids"):
            feed.ours.add(good, ids)
    for edit, error, message in [
        (feed.ours.dropnull, NotImplementedError, "in place"),
        (lambda: feed.ours.set_batch(good), NotImplementedError, "in place"),
        (lambda: feed.ours.update(feed.theirs), NotImplementedError, "buffer_ids"),
        (lambda: feed.ours.from_data(*[good.obs] * 7), NotImplementedError, "add the transitions"),
        (lambda: feed.ours.set_array_at_key(good.obs + 0.5, "obs", [0, 1]), ValueError, "would lose data"),
        (lambda: feed.ours.set_array_at_key(good.obs, "obs"), ValueError, "needs 18 observations"),
        (lambda: np.add(feed.ours.obs, 1, out=feed.ours.obs), TypeError, "in place"),
        (lambda: feed.ours.obs.fill(1), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=message):
            edit()
    feed.check()


def trained(cls, options, collection):
    th.manual_seed(0)
    np.random.seed(0)
    envs = DummyVectorEnv([Chase] * 3)
    envs.seed(0)
    game = Chase()
    game.action_space.seed(0)
    network = Net(state_shape=game.observation_space.shape, action_shape=3, hidden_sizes=[8])
    before = th.nn.utils.parameters_to_vector(network.parameters())
    policy = DiscreteQLearningPolicy(model=network, action_space=game.action_space, eps_training=0.5)
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(), n_step_return_horizon=3, target_update_freq=4
    )
    collector = Collector(algorithm, envs, cls(60, 3, **options), exploration_noise=True)
    quiet = {"verbose": False, "show_progress": False}
    sizes = {"max_epochs": 1, "epoch_num_steps": 150, "batch_size": 8}
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            update_step_num_gradient_steps_per_sample=0.2,
            **collection,
            **sizes,
            **quiet,
        )
    )
    after = th.nn.utils.parameters_to_vector(network.parameters())
    assert not th.equal(after, before)
    return after


@pytest.mark.parametrize("options", [{}, FRUGAL], ids=["plain", "frugal"])
@pytest.mark.parametrize(
    "collection",
    [
        {"collection_step_num_env_steps": 6},
        {"collection_step_num_env_steps": None, "collection_step_num_episodes": 4},
    ],
    ids=["steps", "episodes"],
)
def test_dqn_ends_with_the_same_weights(options, collection):
    ours = trained(CompressedVectorReplayBuffer, options, collection)
    assert th.equal(ours, trained(VectorReplayBuffer, options, collection))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_collector_factory_gives_training_our_buffer(n_envs):
    config = OffPolicyTrainingConfig(
        num_training_envs=n_envs, buffer_size=60, replay_buffer_ignore_obs_next=True
    )
    network = IntermediateModuleFactoryFromActorFactory(ActorFactoryDiscreteNet([8], softmax_output=False))
    factory = DQNAlgorithmFactory(DQNParams(), config, network, OptimizerFactoryFactory.default())
    factory.set_collector_factory(CompressedCollectorFactory())
    envs = DiscreteEnvironments(Chase(), DummyVectorEnv([Chase] * n_envs), DummyVectorEnv([Chase]))
    training, test = factory.create_train_test_collectors(factory.create_algorithm(envs, "cpu"), envs)
    training.collect(n_step=90)
    assert (type(training.buffer), type(test.buffer)) == (CompressedVectorReplayBuffer, VectorReplayBuffer)
    assert (len(training.buffer), training.buffer.options["ignore_obs_next"]) == (60, True)


@pytest.mark.parametrize("name", ["tianshou_procedural", "tianshou_high_level"])
def test_the_examples_run(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py"))["main"](["--steps", "20"])
    assert "; 20 transitions in" in capsys.readouterr().out


@pytest.mark.parametrize("version", [2, 4])
def test_a_saved_pickle_opens_whole_and_goes_on(version):
    ours = pickle.loads((Path(__file__).parents[1] / f"data/version{version}/tianshou.pkl").read_bytes())
    theirs = saved_others.tianshou(VectorReplayBuffer)
    for _ in range(8):
        assert_equal(ours[:], theirs[:])
        batch = theirs[np.array([1, 2, 3])]
        np.testing.assert_equal(ours.add(batch), theirs.add(batch))


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_every_public_member_of_tianshous_buffer_is_tested_here():
    assert public(VectorReplayBuffer) == {
        *("add", "dropnull", "from_data", "get", "get_buffer_indices", "hasnull", "isnull", "load_hdf5"),
        *("next", "prev", "reset", "sample", "sample_indices", "save_hdf5", "set_array_at_key", "set_batch"),
        *("subbuffer_edges", "unfinished_index", "update"),
    }


def uneven(**options):
    return Feed(**options).add([0, 1, 2], 8).add([1], 3).add([0, 2])


@pytest.mark.parametrize("options", [{}, {"nested": True}, FRUGAL], ids=str)
def test_every_way_of_reading_gives_what_tianshou_gives(options):
    feed, some = uneven(**options), np.array([0, 5, 7, 17])
    for read in [
        lambda b: b[b.get_buffer_indices(10, 8)],
        lambda b: b[b.next(some)],
        lambda b: b[b.prev(some)],
        lambda b: b[b.unfinished_index()],
        lambda b: b[b.sample_indices(5)],
        lambda b: b.sample(None)[0],
        lambda b: b.isnull(),
        lambda b: b.subbuffer_edges,
        lambda b: b.buffers[1][:],
        lambda b: b.buffers[2].sample(4)[0],
        lambda b: b.buffers[2].get(some % 6, "obs"),
        lambda b: b.buffers[1].obs[:],
        lambda b: b._meta[some],
        lambda b: Batch(**vars(b._meta), more=np.ones(18))[some],  # as calibrated CQL does
        lambda b: copy.deepcopy(b)[:],
        lambda b: copy.copy(b)[:],
        lambda b: pickle.loads(pickle.dumps(b.buffers[1]))[:],
    ]:
        assert_equal(read(feed.ours), read(feed.theirs))
    assert "<compressed uint8 array of shape (18," in repr(feed.ours)


def test_array_methods_and_operators_see_the_true_observations():
    feed = uneven()
    for use in (lambda x: x.max(axis=0), lambda x: x / 2, np.sum, lambda x: x[x > 3], lambda x: x[None, 2]):
        assert_equal(use(feed.ours.obs), use(feed.theirs.obs))


@pytest.mark.parametrize("options", [{}, {"nested": True}, FRUGAL], ids=str)
@pytest.mark.parametrize("make", [ReplayBuffer, lambda size: PrioritizedReplayBuffer(size, 0.5, 0.5)])
def test_tianshous_buffers_copy_the_true_observations_from_ours(options, make):
    feed, copies = uneven(**options), [make(30), make(30)]
    for _ in range(2):  # into an empty buffer, and into one that has its arrays
        for target, source in zip(copies, (feed.ours, feed.theirs), strict=True):
            target.update(source)
            target.update(source.buffers[1])
        assert_equal(copies[0][:], copies[1][:])
    assert all(type(array) is np.ndarray for _, array in leaves(copies[0].obs))


def test_writes_reach_the_observations():
    feed = uneven(dtype=np.float32)
    new, donor = feed.batch([0, 1]).obs + 0.25, ReplayBuffer(2)
    donor.update(feed.theirs.buffers[0])
    for write in [
        lambda b: b.set_array_at_key(new, "obs", [3, 9]),
        lambda b: b.obs.__setitem__(np.s_[4:9, -1, 2], 7.0),
        lambda b: b.obs_next.__setitem__(16, np.nan),
        lambda b: b.buffers[2].obs_next.__setitem__(4, new[0]),
        lambda b: b.buffers[0].update(donor),
        lambda b: b.set_array_at_key(b.obs[::-1].copy(), "obs_next"),
    ]:
        write(feed.ours)
        write(feed.theirs)
        feed.check()
        assert feed.ours.hasnull() == feed.theirs.hasnull()


@pytest.mark.parametrize("options", [{}, {"nested": True}, FRUGAL], ids=str)
@pytest.mark.parametrize("saver", ["ours", "theirs"])
def test_load_hdf5_opens_our_files_and_tianshous(saver, options, tmp_path):
    feed = uneven(**options)
    getattr(feed, saver).save_hdf5(tmp_path / "buffer.hdf5")
    feed.ours = CompressedVectorReplayBuffer.load_hdf5(tmp_path / "buffer.hdf5")
    feed.check()
    feed.add([0, 1, 2], 3).check()
    assert all(type(array) is not np.ndarray for _, array in leaves(feed.ours.obs))


def test_an_empty_buffer_and_added_keys_are_saved(tmp_path):
    feed = Feed()
    for saver in (feed.ours, feed.theirs):
        saver.save_hdf5(tmp_path / "buffer.hdf5")
        feed.ours = CompressedVectorReplayBuffer.load_hdf5(tmp_path / "buffer.hdf5")
    feed.add([0, 1, 2])
    for buffer in (feed.ours, feed.theirs):
        buffer.set_array_at_key(np.arange(18), "bonus")
    feed.ours = pickle.loads(pickle.dumps(feed.ours))
    feed.check()


def test_load_hdf5_refuses_a_file_that_the_class_cannot_read(tmp_path):
    path = tmp_path / "buffer.hdf5"
    uneven().ours.save_hdf5(path)
    for cls in (ReplayBuffer, VectorReplayBuffer):
        with pytest.raises(ValueError, match=r"CompressedVectorReplayBuffer\.load_hdf5"):
            cls.load_hdf5(path)
    others = PrioritizedVectorReplayBuffer(6, 2, alpha=1, beta=1), CachedReplayBuffer(ReplayBuffer(3), 2, 3)
    for other in (ReplayBuffer(6), *others):
        other.save_hdf5(path)
        with pytest.raises(ValueError, match="does not hold a VectorReplayBuffer"):
            CompressedVectorReplayBuffer.load_hdf5(path)
