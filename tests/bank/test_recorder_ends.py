"""Ends of episodes, when the steps go through a recorder or the loop moves on to another bank."""

import copy
import itertools
import os
import pickle
import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank, Chunk, CompressedReplayBuffer
from tests.bank import twin
from tests.bank.twin import World
from tests.interrupts import first_runs, interrupted

NUMBER, TWO = spaces.Discrete(1000), spaces.Discrete(2)
RACING = "recorder.py", "arrivals.py", "streams.py"
on_disk = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs POSIX")


def send(recorder, bank):
    return bank.add_chunk(Chunk.from_bytes(recorder.take().to_bytes()))


def rows(bank):
    batch = bank.get(bank.ids)
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated


def cartpoles(n_envs=3, **options):
    return gym.make_vec("CartPole-v1", n_envs, "sync", vector_kwargs=options)


def test_a_recorder_has_its_banks_autoreset():
    env = gym.wrappers.Autoreset(gym.make("CartPole-v1"))
    bank = Bank.for_env(env, 999)
    direct, other = bank.copy(), bank.copy()
    recorder, own = bank.recorder(), bank.recorder(autoreset="disabled")
    obs, _ = env.reset(seed=0)
    for _ in range(100):
        next_obs, *rest = env.step(1)
        for each in (direct, recorder, own):
            each.add(obs, 1, rest[0], next_obs, *rest[1:])
        obs = next_obs
    send(recorder, bank)
    assert twin.same(rows(bank), rows(direct)) and (rows(bank)[2] == 1).all()
    assert len(bank) < len(send(own, other)) == 100


def test_only_a_vectors_recorder_has_a_vectors_autoreset():
    bank = Bank(99, NUMBER, TWO, n_envs=4, autoreset="next_step")
    vector, single = bank.recorder(n_envs=1), bank.recorder()
    for ended in (True, False):
        vector.add([0], [0], [0], [0], [ended], [False])
        single.add(0, 0, 0, 0, ended, False)
    assert (len(vector), len(single)) == (1, 2)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


MOVES = {
    "select": lambda bank: bank.select(len),
    "select nothing": lambda bank: bank.select(lambda episode: False),
    "concatenate": lambda bank: Bank.concatenate([bank, bank.select(len)]),
    "copy": lambda bank: bank.copy(),
    "small copy": lambda bank: bank.copy(capacity=3),
    "view's copy": lambda bank: bank.view(bank.episodes[:1]).copy(),
    "select twice": lambda bank: bank.select(len).select(len),
    "select and pickle": lambda bank: pickled(bank.select(len)),
    "select and copy": lambda bank: bank.select(len).copy(),
}


def play_until_an_end(env, intake, seed):
    obs, _ = env.reset(seed=seed)
    while True:
        action = np.ones(env.num_envs, int)
        next_obs, reward, terminated, truncated, info = env.step(action)
        intake.add(obs, action, reward, next_obs, terminated, truncated, info)
        obs = next_obs
        if terminated.any():
            return obs, terminated


@pytest.mark.parametrize("loop_resets", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_new_bank_leaves_out_the_reset_step_that_was_due(move, loop_resets):
    for seed in range(4):
        env = cartpoles()
        bank = Bank.for_env(env, 999)
        obs, ended = play_until_an_end(env, bank, seed)
        bank = MOVES[move](bank)
        if loop_resets:
            obs, _ = env.reset()
        next_obs, reward, *rest = env.step([0, 0, 0])
        ids = bank.add(obs, [0, 0, 0], reward, next_obs, *rest)
        assert (ids == -1).tolist() == (ended & (not loop_resets)).tolist()


@pytest.mark.parametrize("loop_resets", [False, True])
@pytest.mark.parametrize("move", [pickled, copy.deepcopy, lambda recorder: pickled(pickled(recorder))])
def test_a_recorders_copy_leaves_out_the_reset_step_that_was_due(move, loop_resets):
    env = cartpoles()
    recorder = Bank.for_env(env, 999).recorder(n_envs=3)
    obs, ended = play_until_an_end(env, recorder, 0)
    recorder.take()
    recorder = move(recorder)
    if loop_resets:
        obs, _ = env.reset()
    next_obs, reward, *rest = env.step([0, 0, 0])
    recorder.add(obs, [0, 0, 0], reward, next_obs, *rest)
    assert len(recorder) == 3 - (0 if loop_resets else ended.sum())


@pytest.mark.parametrize("loop_resets", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("move", [*(name for name in MOVES if "pickle" not in name), "recorder", "disk"])
def test_the_rest_of_an_episode_is_not_taken_for_a_whole_one(tmp_path, move, mode, loop_resets):
    env = cartpoles(copy=False, autoreset_mode=gym.vector.AutoresetMode(mode))
    bank = Bank.for_env(env, 999)
    intake = bank.recorder(n_envs=3) if move == "recorder" else bank
    obs = env.reset(seed=0)[0].copy()
    starts = list(obs.copy())
    for step in range(60):
        if step in (14, 15, 33):
            if move == "recorder":
                send(intake, bank)
                intake = pickled(intake)
            elif move == "disk" and os.name == "posix":
                intake = bank = bank.select(len, directory=tmp_path / str(step))
            else:
                intake = bank = MOVES.get(move, Bank.copy)(bank).copy(capacity=999)
            if loop_resets:
                obs = env.reset()[0].copy()
                restarts = list(obs)
                starts += restarts
        next_obs, reward, terminated, truncated, info = env.step([1, 1, 1])
        intake.add(obs, [1, 1, 1], reward, next_obs, terminated, truncated, info)
        starts += list(next_obs[terminated if mode == "SameStep" else reward == 0])
        obs = next_obs
    if move == "recorder":
        send(intake, bank)
    firsts = {episode.obs[0].tobytes() for episode in bank.episodes}
    assert len(firsts) > 3 and firsts <= {each.tobytes() for each in starts} and (rows(bank)[2] == 1).all()
    if loop_resets:
        assert {each.tobytes() for each in restarts} <= firsts


@on_disk
@pytest.mark.parametrize("loop_resets", [False, True])
def test_extend_takes_over_as_add_does(tmp_path, loop_resets):
    env = cartpoles()
    source = Bank.for_env(env, 999)
    obs, _ = play_until_an_end(env, source, 0)
    added, extended = source.select(len), source.select(len, directory=tmp_path)
    if loop_resets:
        obs, _ = env.reset()
    steps = []
    for _ in range(25):
        next_obs, reward, terminated, truncated, _ = env.step([1, 1, 1])
        steps.append((obs, [1, 1, 1], reward, next_obs, terminated, truncated))
        added.add(*steps[-1])
        obs = next_obs
    with extended:
        extended.extend(*map(np.stack, zip(*steps, strict=True)))
        assert twin.same(rows(added), rows(extended))
        assert [each.id[0] for each in added.episodes] == [each.id[0] for each in extended.episodes]


@pytest.mark.parametrize("mode", ["next_step", "same_step", "no_final_obs", "disabled"])
@pytest.mark.parametrize("obs", ["vector", "nested"])
def test_a_loop_may_move_to_a_new_bank_at_any_step(mode, obs):
    world, rng = World(9999, 3, mode, obs, end=0.4), np.random.default_rng(0)
    for _ in range(60):
        world.bank = world.bank.select(lambda episode: False)
        first = len(world.twin.all)
        for _ in range(rng.integers(6)):
            if rng.random() < 0.2:
                world.reset(rng.integers(3))
            envs = rng.permutation(3)[: rng.integers(1, 4)]
            arguments, fields, real = world.step(envs)
            world.bank.add(*arguments, env_ids=envs, **fields)
            world.record(real)
        assert rows(world.bank)[2].tolist() == [each.reward for each in world.twin.all[first:]]
        whole = [steps for steps in world.twin.episodes() if steps[0].id >= first]
        twin.assert_episodes(world.bank, whole, ids=False)


def play_to_a_time_limit(intake, start, after_each=lambda: None):
    """Its rewards are 1, 2 and 40."""
    for step, reward in enumerate([1, 2, 40], start):
        intake.add([step], [0], [reward], [0 if reward == 40 else step + 1], [False], [reward == 40])
        after_each()


def test_a_time_limit_just_after_take_comes_with_the_next_chunk():
    for unsent in (False, True):
        bank = Bank(99, NUMBER, TWO, n_envs=1, autoreset="no_final_obs")
        recorder = bank.recorder(n_envs=1)
        chunks = []
        play_to_a_time_limit(recorder, 5, lambda: chunks.append(recorder.take()))  # noqa: B023
        recorder.add([0], [0], [7], [1], [False], [False])
        chunks.append(recorder.take())
        assert list(map(len, chunks)) == [1, 1, 0, 1]
        for number, chunk in enumerate(chunks):
            if len(chunk) or not unsent:
                bank.add_chunk(pickled(chunk))
                assert [each.total_reward for each in bank.episodes] == [43] * (number >= 2)
        bank.add_chunk(chunks[2])  # late, it must not cut the next episode
        assert bank.get(bank.ids).truncated.tolist() == [False, True, False]


@pytest.mark.parametrize("capacity", [7, 99, None])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_total_reward_has_the_last_reward_before_a_time_limit(tmp_path, capacity, in_chunks):
    bank = Bank(capacity, NUMBER, TWO, n_envs=1, autoreset="no_final_obs")
    intake = bank.recorder(n_envs=1) if in_chunks else bank
    for _ in range(600 if capacity is None else 9):
        play_to_a_time_limit(intake, 5)
    intake.add([0], [0], [7], [1], [False], [False])
    intake.end_episode()  # in a slot that may have had a final reward
    if in_chunks:
        send(intake, bank)
    bank.save(tmp_path / "saved")
    expected = [43] * (len(bank) // 2) + [7]
    copies = [bank.copy(), bank.copy(n_envs=2), bank.select(len), Bank.concatenate([bank])]
    for each in (bank, pickled(bank), Bank.load(tmp_path / "saved"), *copies):
        assert [episode.total_reward for episode in each.episodes] == expected
    assert pickled(bank.episodes[0]).total_reward == 43 and bank.episodes[0].reward.tolist() == [1, 2]


@on_disk
@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_reader_sees_a_time_limit_that_follows_a_flush(tmp_path, in_chunks):
    with Bank(50_000, NUMBER, TWO, n_envs=1, autoreset="no_final_obs", directory=tmp_path) as bank:
        bank.add_episode(np.zeros(40_001, int), np.zeros(40_000, int), np.zeros(40_000), terminated=True)
        reader = Bank.open(tmp_path, readonly=True)
        intake = bank.recorder(n_envs=1) if in_chunks else bank

        def flush():
            if in_chunks:
                send(intake, bank)
            bank.flush()
            assert len(reader) == len(bank)

        for count in range(1, 4):
            play_to_a_time_limit(intake, 5, flush)
            for each in (reader, Bank.load(tmp_path)):
                assert [episode.total_reward for episode in each.episodes] == [0] + [43] * count


@pytest.mark.parametrize("takes", [False, True])
def test_end_episode_of_a_recorder(takes):
    bank = Bank(99, NUMBER, TWO, n_envs=2, autoreset="next_step")
    direct, recorder = bank.copy(), bank.recorder(n_envs=2)
    zeros = [0, 0]
    for terminated, envs in [(zeros, [1]), ([1, 0], None), (zeros, []), (zeros, [0])]:
        for each in (direct, recorder):
            each.add(zeros, zeros, zeros, zeros.copy(), terminated, zeros)
            if takes:
                send(recorder, bank)
            each.end_episode(envs)
    send(recorder, bank)
    assert [each.id.tolist() for each in bank.episodes] == [[0, 2], [1], [3], [4, 6]]
    assert twin.same(rows(bank), rows(direct))
    with pytest.raises(ValueError, match="numbered 0 to 1"):
        recorder.end_episode([2])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recorder_keeps_the_observations_of_a_vector_that_reuses_its_array(mode):
    envs = [cartpoles(copy=copies, autoreset_mode=gym.vector.AutoresetMode(mode)) for copies in (True, False)]
    banks = [Bank.for_env(env, 999) for env in envs]
    for env, bank in zip(envs, banks, strict=True):
        recorder = bank.recorder(n_envs=3)
        obs = env.reset(seed=0)[0]
        first = obs.copy()
        for step in range(60):
            next_obs, reward, *rest = env.step([1, 1, 1])
            if not step and next_obs is obs:
                with pytest.raises(ValueError, match="same memory"):
                    recorder.add(obs, [1, 1, 1], reward, next_obs, *rest)
            recorder.add(obs if step else first, [1, 1, 1], reward, next_obs, *rest)
            obs = next_obs
            if step % 7 == 0:
                send(recorder, bank)
    assert twin.same(*map(rows, banks)) and len(banks[0].episodes) > 9


@pytest.mark.parametrize("moves", [False, True])
def test_a_recorder_stores_no_reset_step_of_a_loop_with_running_statistics(moves):
    env = cartpoles()
    bank = Bank(999, spaces.Box(-np.inf, np.inf, (4,), np.float64), TWO)
    recorder = bank.recorder(n_envs=3, autoreset="next_step")
    statistics = gym.wrappers.utils.RunningMeanStd(shape=(4,))
    obs, real = env.reset(seed=0)[0], 0
    for _ in range(80):
        next_obs, reward, *rest = env.step([1, 1, 1])
        statistics.update(next_obs)
        before, after = ((each - statistics.mean) / np.sqrt(statistics.var) for each in (obs, next_obs))
        recorder.add(before, [1, 1, 1], reward, after, *rest)
        obs, real = next_obs, real + reward.sum()
        send(recorder, bank)
        if moves:
            recorder = pickled(recorder)
    assert len(bank) == real < 240 and (rows(bank)[2] == 1).all()


@pytest.mark.parametrize("way", ["load", "copy"])
def test_a_recorders_actions_keep_their_scale_beside_those_of_an_sb3_buffer(tmp_path, way):
    states, torques = spaces.Box(0, 1, (1,)), spaces.Box(-2, 2, (1,))
    buffer = CompressedReplayBuffer(9, states, torques, "cpu", scaled_actions=True)
    obs, next_obs = np.zeros((2, 1, 1), np.float32)
    buffer.add(obs, next_obs, np.float32([[0.75]]), np.zeros(1), np.ones(1), [{}])
    recorder = buffer.bank.recorder()
    recorder.add(obs[0], np.float32([0.1]), 0, next_obs[0], True, False)
    chunk = recorder.take()
    with pytest.raises(ValueError, match="read-only"):
        buffer.bank.add_chunk(chunk)
    buffer.bank.save(tmp_path / "saved")
    bank = buffer.bank.copy() if way == "copy" else Bank.load(tmp_path / "saved")
    bank.add_chunk(chunk)
    assert twin.same(rows(bank)[1], np.float32([[1.5], [0.1]]))


@pytest.mark.parametrize("move", MOVES)
def test_a_new_bank_refuses_the_chunks_that_its_source_would(move):
    bank = Bank(99, NUMBER, TWO)
    recorder = bank.recorder()
    recorder.add(0, 0, 1, 1, True, False)
    recorder.add(2, 0, 1, 3, False, False)
    bank.add_chunk(first := recorder.take())
    bank = MOVES[move](bank)
    with pytest.raises(ValueError, match="already taken its chunk 0"):
        bank.add_chunk(first)
    recorder.add(3, 0, 5, 4, True, False)
    assert bank.get(send(recorder, bank)).reward.tolist() == [5]
    assert [5] not in [episode.reward.tolist() for episode in bank.episodes]  # which did not begin there


def overtaken(call, other, line):
    """Run `call`, and before this line of those that it runs in `RACING`, let a thread run `other`.

    Gives whether it got that far.
    """
    thread, lines = threading.Thread(target=other), itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(RACING):
            return None
        if event == "line" and next(lines) == line:
            thread.start()
            thread.join(0.02)  # It may be waiting for a lock of ours.
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    if thread.ident is not None:
        thread.join()
    return thread.ident is not None


@pytest.mark.parametrize("shared", [False, True])
def test_two_threads_that_begin_at_once_keep_their_episodes(shared):
    def act(bank, recorder, reward):
        if shared:
            recorder.add_episode([0, 0, 0], [0, 0], [reward] * 2, terminated=True)
        for last in () if shared else (False, True):
            recorder.add(0, 0, reward, 0, last, False)
            bank.add_chunk(recorder.take())

    for line in itertools.count():
        bank = Bank(9, NUMBER, TWO)
        first = bank.recorder()
        second = first if shared else bank.recorder()
        if not overtaken(partial(act, bank, first, 1), partial(act, bank, second, 2), line):
            break
        send(first, bank)
        assert sorted(each.reward.tolist() for each in bank.episodes) == [[1, 1], [2, 2]]
    assert line > 2


def test_an_interrupt_in_take_leaves_the_steps_in_the_recorder():
    world = World(99, 2, "no_final_obs", "nested", fields=["mode"])
    steps = [world.step()[:2] for _ in range(8)]
    for arguments, fields in steps:
        world.bank.add(*arguments, **fields)

    def play(recorder, part):
        for arguments, fields in part:
            recorder.add(*arguments, **fields)
        return recorder

    for line in first_runs(play(world.bank.recorder(n_envs=2), steps[:5]).take):
        bank = world.bank.select(lambda episode: False)
        recorder = play(bank.recorder(n_envs=2), steps[:5])
        held = len(recorder)
        assert interrupted(recorder.take, line) and len(recorder) == held
        if line % 2:
            send(recorder, bank)
        send(play(recorder, steps[5:]), bank)
        assert twin.same(rows(bank), rows(world.bank))
