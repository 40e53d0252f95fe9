"""`extend`, `add_episode`, and `add` with `env_ids`, `final_obs` and `priority`."""

import pickle
import threading

import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from torch.utils._pytree import tree_map

from replaybank import Bank
from replaybank.storage import frames
from tests.bank import twin
from tests.bank.actors import whole_episode
from tests.bank.twin import World

TWO = spaces.Discrete(2)


@pytest.mark.parametrize(
    ("n_envs", "mode"),
    [
        (None, None),
        (None, "next_step"),
        (3, "disabled"),
        (3, "next_step"),
        (3, "same_step"),
        (3, "no_final_obs"),
    ],
)
def test_extend_is_that_many_adds(n_envs, mode):
    options = {"fields": ["mode"], "prioritized": True}
    world, other = (World(50, n_envs, mode, "nested", **options) for _ in range(2))
    steps, ids = [], []
    for number in range(40):
        arguments, fields, real = world.step()
        fields["priority"] = np.asarray(arguments[2]) + number
        if mode == "same_step":
            fields["final_obs"] = world.final_obs(arguments)
        ids.append(other.bank.add(*arguments[:6], **fields))
        world.record(real)
        steps.append((arguments[:6], fields))
    arguments, fields = tree_map(lambda *each: torch.as_tensor(np.stack(each)), *steps)
    assert np.array_equal(world.bank.extend(*arguments, **fields), ids) and type(ids[0]) is (
        np.ndarray if n_envs else int
    )
    twin.assert_holds(world.bank, world.twin)
    assert twin.same(world.bank.sample(99), other.bank.sample(99))


def test_a_priority_on_entry_is_as_if_it_were_updated_at_once():
    given, updated = (Bank(9, TWO, TWO, prioritized=True, seed=0) for _ in range(2))
    for priority in (0.1, 7, 0):
        given.add(0, 0, 0, 0, False, False, priority=priority)
        updated.update_priorities([updated.add(0, 0, 0, 0, False, False)], [priority])
    given.add_episode([0, 0, 0], [0, 0], [0, 0], terminated=True, priority=[2, 3])
    updated.update_priorities(updated.add_episode([0, 0, 0], [0, 0], [0, 0], terminated=True), [2, 3])
    assert twin.same(given.sample(99), updated.sample(99))


def test_maniskills_final_observation_is_read():
    world = World(99, 3, "same_step")
    for _ in range(20):
        arguments, _, real = world.step()
        world.bank.add(*arguments[:6], {"final_observation": torch.as_tensor(world.final_obs(arguments))})
        world.record(real)
    twin.assert_holds(world.bank, world.twin)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"env_ids": [1, 1]}, "holds 1 twice"),
        ({"env_ids": [0, 2]}, "holds 2, but the environments are numbered 0 to 1"),
        ({"env_ids": [-1, 0]}, "holds -1"),
        ({"env_ids": [True, False]}, "list of integers"),
        ({"env_ids": [1]}, "obs has shape"),
        ({"final_obs": 0}, 'final_obs is for autoreset="same_step"'),
        ({"priority": [1, np.nan]}, "not be NaN"),
        ({"priority": [1, 2, 3]}, "priority has shape"),
        ({"meta": {"a": {1}}}, "only JSON values"),
        ({"meta": {"a": np.nan}}, "only JSON values"),
        ({"meta": {1: 2}}, "text for every key"),
        ({"meta": [1]}, "must be a dict"),
        ({"meta": {"a": "x" * 70_000}}, "over 65,536"),
        ({"reward": [1, 2]}, "An episode with 2 rewards has 3 observations"),
        ({"action": [1, 2]}, "action has shape"),
        ({"reward": []}, "at least one step"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, cause):
    world = World(20, 2, "next_step", prioritized=True).play(4)
    recorder, before = world.bank.recorder(n_envs=2, autoreset="next_step"), pickle.dumps(world.bank)
    arguments, options, _ = whole_episode(world, 3)
    for each in (world.bank, recorder):
        with pytest.raises(ValueError, match=cause):
            if change.keys() & {"meta", "reward", "action"}:
                each.add_episode(
                    **dict(zip(("obs", "action", "reward"), arguments, strict=True)) | options | change
                )
            else:
                each.add(*world.step()[0], **change)
    assert pickle.dumps(world.bank) == before and not len(recorder)


def test_extend_checks_every_step_before_it_stores_one():
    bank = Bank(9, TWO, TWO, n_envs=1, autoreset="same_step")
    zeros, last = np.zeros((3, 1)), np.array([[0], [0], [1]])
    for arguments, cause in [
        ((zeros, 2 * last, *[zeros] * 4), "outside"),
        ((*[zeros] * 5, last), "final_obs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bank.extend(*arguments)
    assert not len(bank)


def test_metas_are_kept_and_let_go_with_their_episodes():
    bank = Bank(1500, TWO, TWO)
    for number in range(4000):
        bank.add_episode([0, 0], [0], [0], terminated=True, meta={"n": number})
    assert [episode.meta["n"] for episode in pickle.loads(pickle.dumps(bank)).episodes] == list(
        range(2500, 4000)
    )
    assert bank.nbytes < 90_000  # all 4,000 would take 140,000


def asynchronous(name):
    if name == "ale-py":
        vector = AtariVectorEnv("breakout", 4, batch_size=2, num_threads=2, max_num_frames_per_episode=150)
        return vector, vector.reset(seed=0), lambda action, ids: vector.send(action)
    envpool = pytest.importorskip("envpool")
    vector = envpool.make_gymnasium("Pong-v5", num_envs=4, batch_size=2, num_threads=2, max_episode_steps=25)
    vector.async_reset()
    first = vector.recv()
    return vector, (first[0], first[-1]), vector.send


@pytest.mark.parametrize("name", ["ale-py", "envpool"])
def test_asynchronous_vectors(name):
    vector, (received, info), send = asynchronous(name)
    bank, expected, rng = Bank.for_env(vector, 999), twin.Twin(999), np.random.default_rng(0)
    obs, action, began = np.zeros((4, *received.shape[1:]), np.uint8), np.zeros(4, int), np.zeros(4, bool)
    ended = np.zeros(4, bool)
    for _ in range(200):
        ids = info["env_id"]
        obs[ids], action[ids], began[ids] = received, rng.integers(4, size=2), True
        send(action[ids], ids)
        received, reward, terminated, truncated, info = vector.recv()
        ids, real = info["env_id"], began[info["env_id"]]  # an environment's first result is its reset
        step = obs[ids], action[ids], reward, received.copy(), terminated, truncated
        bank.add(*(each[real] for each in step), env_ids=ids[real])
        for place, env in enumerate(ids):
            if real[place] and not ended[env]:
                expected.add(env, *(each[place] for each in step))
        ended[ids] = terminated | truncated
    assert len(bank.episodes) > 4
    twin.assert_holds(bank, expected)
    twin.assert_episodes(bank, expected.episodes())


@pytest.mark.parametrize("threads", [2, 5])
def test_environments_are_encoded_in_groups_with_the_same_result(monkeypatch, threads):
    monkeypatch.setattr(frames, "BYTES_PER_THREAD", 1)
    world, rng = World(150, 7, "next_step", threads=threads), np.random.default_rng(0)
    for _ in range(60):
        envs = rng.permutation(7)[:5]
        arguments, _, real = world.play(1).step(envs)
        world.bank.add(*arguments, env_ids=envs)
        world.record(real)
    encoders = {len(track.log.counts) for track in world.bank._ring.stores[0].segments[-1].tracks}
    assert 7 not in encoders and -(-7 // threads) in encoders
    for bank in (world.bank, pickle.loads(pickle.dumps(world.bank))):
        twin.assert_holds(bank, world.twin)
    twin.assert_episodes(world.bank.copy(), world.twin.episodes(), ids=False)


def test_a_sampler_does_not_wait_for_an_add_that_is_encoding(monkeypatch):
    world, results, append = World(999, 2, "next_step").play(300), [], frames.FrameStore._append

    def sample_meanwhile(*arguments):
        done = append(*arguments)
        thread = threading.Thread(target=lambda: results.append(world.bank.get(world.bank.ids)), daemon=True)
        thread.start()
        thread.join(20)
        assert len(results.pop().id) == len(world.twin.held)
        results.append(None)
        return done

    monkeypatch.setattr(frames.FrameStore, "_append", sample_meanwhile)
    assert len(world.play(5) and results) >= 4


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("step", [1, -1, 2])
@pytest.mark.parametrize("has_final_obs", [True, False])
def test_stacks_that_are_windows_over_single_frames(dtype, axis, step, has_final_obs):
    frames = np.random.default_rng(0).integers(0, 3, (600, 24, 20)).astype(dtype)
    obs = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, 0), 3, axis)[::step]
    zeros = np.zeros(len(obs) - has_final_obs)
    banks = [Bank(1000, spaces.Box(0, 9, obs.shape[1:], dtype), TWO) for _ in range(2)]
    for bank, given in zip(banks, (obs, np.ascontiguousarray(obs)), strict=True):
        batch = bank.get(bank.add_episode(given, zeros, zeros, terminated=True, has_final_obs=has_final_obs))
        assert np.array_equal(batch.obs, obs[: len(zeros)])
        assert np.array_equal(batch.next_obs, np.concatenate([obs, obs[-1:]])[1 : len(zeros) + 1])
    assert banks[0].nbytes == banks[1].nbytes
