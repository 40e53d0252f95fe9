"""`Bank`'s arguments and errors. The state machine checks what it holds."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import replaybank
from replaybank import Bank
from replaybank.bank.making import copying
from tests.bank import twin
from tests.bank.twin import IMAGE, World
from tests.interrupts import line_by_line
from tests.play import Play, assert_same

ACTIONS = spaces.Discrete(3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"capacity": 1 << 40}, "capacity"),
        ({"n_envs": 4}, "autoreset must say"),
        ({"n_envs": 40, "autoreset": "disabled"}, "cannot hold one step"),
        ({"n_envs": 2, "autoreset": "next"}, "one of"),
        ({"autoreset": "same_step"}, "for a vector"),
        ({"observation_space": spaces.Text(5)}, "the observation space"),
        ({"observation_space": spaces.Dict()}, "has none"),
        ({"action_space": spaces.Tuple([spaces.Sequence(ACTIONS)])}, "the action space"),
        ({"fields": {"reward": ACTIONS}}, "cannot be called 'reward'"),
        ({"fields": {"latent": (3,)}}, "the space of latent"),
        ({"fields": ["latent"]}, "map each name"),
        ({"alpha": 2}, "alpha"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_folder(options, cause, tmp_path):
    arguments = {"capacity": 10, "observation_space": IMAGE, "action_space": ACTIONS} | options
    with pytest.raises(ValueError, match=cause):
        Bank(**arguments, directory=tmp_path / "bank")
    assert not list(tmp_path.iterdir())


def test_sizes_and_modes_in_their_other_spellings():
    bank = Bank(1e6, IMAGE, ACTIONS, n_envs=np.int64(2), autoreset=AutoresetMode.SAME_STEP)
    assert (bank.capacity, bank.n_envs, len(bank), len(bank.episodes), len(bank.ids)) == (10**6, 2, 0, 0, 0)


@pytest.mark.parametrize(
    ("position", "spoil", "cause"),
    [
        (0, lambda obs: obs[0], r"obs has shape \(3, 24, 24\), but needs \(2, 3, 24, 24\)"),
        (0, lambda obs: obs / 255, "obs has dtype float64.*would lose data"),
        (3, lambda obs: obs.astype(int) + 300, "next_obs has dtype int64"),
        (3, lambda obs: {"image": obs}, "next_obs must hold real numbers"),
        (1, lambda action: action + 300, "action holds a value outside Discrete"),
        (1, lambda action: action + 0.5, "action has dtype float64"),
        (2, lambda reward: reward[:1], "reward has shape"),
        (2, lambda reward: reward + 1e300, "reward has dtype"),
        (4, lambda flags: flags + 2, "terminated must be true or false"),
        (5, lambda flags: None, "truncated must hold real numbers"),
        (6, lambda info: {}, r'must be in info\["final_obs"\]'),
        (6, lambda info: {"final_obs": np.array([None, None])}, r'must be in info\["final_obs"\]'),
        (7, lambda fields: {}, "'mode' is missing"),
        (7, lambda fields: fields | {"mood": 1}, "no field 'mood'"),
        (7, lambda fields: {"mode": [0, 0]}, "mode holds a value outside"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(position, spoil, cause):
    world = World(6, 2, "same_step", fields=["mode"], end=1.9).play(5)
    arguments, fields, real = world.step()
    bad = [*arguments, fields]
    bad[position] = spoil(bad[position])
    with pytest.raises(ValueError, match=cause):
        world.bank.add(*bad[:7], **bad[7])
    twin.assert_holds(world.bank, world.twin)
    world.bank.add(*arguments, **fields)
    world.record(real)
    twin.assert_holds(world.bank, world.twin)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda bank: bank.sample(10**8), ValueError, "batch_size"),
        (lambda bank: bank.sample(-1), ValueError, "batch_size"),
        (lambda bank: bank.sample(2.0), ValueError, "batch_size"),
        (lambda bank: bank.sample(2, n_steps=0), ValueError, "n_steps"),
        (lambda bank: bank.sample(2, gamma=1.5), ValueError, "gamma"),
        (lambda bank: bank.sample_sequences(10**8, 2), ValueError, "batch_size"),
        (lambda bank: bank.sample_sequences(2, 0), ValueError, "length"),
        (lambda bank: bank.batches(2, cross_episodes=True), TypeError, "without a length"),
        (lambda bank: bank.batches(2, prefetch=-1), ValueError, "prefetch"),
        (lambda bank: bank.get([9, 3]), KeyError, "id 3. It holds the ids from 4 to 9"),
        (lambda bank: bank.get([10]), KeyError, "id 10"),
        (lambda bank: bank.get([4.0]), ValueError, "integers"),
        (lambda bank: bank.update([4, 10], mode=[1, 1]), ValueError, "names no transition"),
        (lambda bank: bank.update([4, 5], mode=[1]), ValueError, "mode has shape"),
        (lambda bank: bank.update([4], mode=[1], latent=[0]), ValueError, "latent has shape"),
        (lambda bank: bank.update([4], action=[1]), ValueError, "action cannot be changed"),
        (lambda bank: bank.update_priorities([4], [1]), ValueError, "prioritized=True"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, error, cause):
    world = World(6, fields=["mode", "latent"]).play(10)
    with pytest.raises(error, match=cause):
        call(world.bank)
    twin.assert_holds(world.bank, world.twin)


def test_an_empty_bank_says_so():
    bank = World(6).bank
    for call in (lambda: bank.sample(1), lambda: bank.sample_sequences(1, 1), lambda: next(bank.batches(1))):
        with pytest.raises(ValueError, match="empty"):
            call()


def test_tensors_lists_and_wider_floats_are_taken():
    bank = Bank(4, spaces.Box(0, 1, (2,)), ACTIONS, fields={"value": spaces.Box(0, 1, ())})
    value = th.tensor(0.5, requires_grad=True).bfloat16()
    bank.add(np.array([0.1, 7]), th.tensor(2), 1, [0, 1], 0, np.True_, value=value)
    batch = bank.get([0])
    assert_same((batch.obs, batch.action), (np.float32([[0.1, 7]]), np.int64([2])))
    assert (batch.fields["value"][0], batch.terminated[0], batch.truncated[0]) == (0.5, False, True)


@pytest.mark.parametrize("obs", ["stack", "vector"])
def test_an_interrupt_at_every_line_of_an_add(obs):
    world = World(12, 3, "next_step", obs, fields=["mode"], prioritized=True).play(5)
    for line, interrupt in line_by_line():
        before, (arguments, fields, real) = world.bank.ids[-1], world.step()
        if real:
            interrupt(lambda: world.bank.add(*arguments, **fields))  # noqa: B023
        if world.bank.ids[-1] == before:
            twin.assert_holds(
                pickle.loads(pickle.dumps(world.bank)) if line % 9 == 0 else world.bank, world.twin
            )
            world.bank.add(*arguments, **fields)
        world.record(real)
        twin.assert_holds(world.bank, world.twin)


def test_a_seed_gives_the_same_batches_and_numpys_own_generator_is_left_alone():
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    banks = [World(50, seed=seed, prioritized=True).play(40).bank for seed in (1, 1, 2)]
    drawn = [bank.sample(9).id.tolist() + bank.sample_sequences(3, 2).id.ravel().tolist() for bank in banks]
    assert drawn[0] == drawn[1] != drawn[2]
    assert_same(np.random.get_state()[1:3], before)


def test_an_episodes_observations_index_like_an_array_until_it_is_pushed_out():
    nested, world = max(World(60, obs="nested").play(50).bank.episodes, key=len), World(60).play(50)
    assert_same(np.asarray(nested.obs["b"]), nested.obs[:]["b"])
    assert_same(nested.obs["a"][2][0], nested.obs[:]["a"][0][2])
    episode = max(world.bank.episodes, key=len)
    whole = np.asarray(episode.obs)
    assert len(episode.obs) == len(whole) == len(episode) + 1
    for key in (0, -1, np.s_[1:4], np.s_[::-2], [2, 0], np.s_[1:3, 0], np.s_[..., 0]):
        assert_same(episode.obs[key], whole[key])
    with pytest.raises(IndexError):
        episode.obs[len(episode) + 1]
    world.play(60)
    with pytest.raises(KeyError, match="pushed this episode out"):
        episode.obs[0]


def test_load_gives_the_class_that_was_saved_and_bank_load_opens_an_sb3_buffer(tmp_path):
    world, play = World(9).play(12), Play(n_envs=2)
    world.bank.save(tmp_path / "bank")
    for bank in (replaybank.load(tmp_path / "bank"), copy.deepcopy(world.bank)):
        twin.assert_holds(bank, world.twin)

    buffer = play.build(replaybank.CompressedReplayBuffer, 20)
    play.fill(13, buffer)
    buffer.save(tmp_path / "buffer")
    bank = Bank.load(tmp_path / "buffer")
    assert_same(bank.get(bank.ids), buffer.bank.get(np.arange(6, 26)))
    obs, next_obs, action, reward, done, _ = play.step()
    bank.add(obs, action, reward, next_obs, done, done & False)
    assert_same(bank.get([26, 27]).next_obs, next_obs)

    replaybank.DummyRecordBuffer().save(tmp_path / "record")
    with pytest.raises(ValueError, match=r"replaybank\.load opens it"):
        Bank.load(tmp_path / "record")


def test_a_far_link_is_kept():
    """One environment may fall more than 65,535 transitions behind, as after `select`."""
    bank = Bank(200_000, spaces.Discrete(9), ACTIONS, n_envs=2, autoreset="disabled")
    zeros, ends = np.zeros(2, int), np.ones(2, bool)
    bank.add(zeros, zeros, zeros, zeros.copy(), ends, ~ends)
    for _ in range(16):
        bank = Bank.concatenate([bank, bank], capacity=200_000)
    bank.add(zeros, zeros, zeros + 1, zeros.copy(), ~ends, ~ends)
    first = bank.ids[-1]
    ring = bank._ring
    route = copying.end_to_end(ring, np.arange(66_000), np.ones(66_000, int))
    copying.transfer(ring, route, ring)
    bank.add(zeros, zeros, zeros + 1, zeros.copy(), ~ends, ~ends)
    assert bank.get([first], n_steps=5, gamma=1).reward == 2


@pytest.mark.parametrize("odd", [0.5, 128, -129, -0.0, np.nan, np.inf, 1e-45])
def test_small_whole_rewards_take_one_byte_and_any_other_keeps_its_bits(odd):
    space = spaces.Box(0, 1, (1,))
    bank, obs = Bank(1000, space, ACTIONS), np.zeros(1, np.float32)
    rewards = np.array([0, 1, -1, 127, -128, odd, 3], np.float32)
    sizes = []
    for count, reward in enumerate(rewards, 1):
        bank.add(obs, 0, reward, obs.copy(), False, False)
        sizes.append(bank.nbytes)
        bank = pickle.loads(pickle.dumps(bank))
        assert bank.get(bank.ids).reward.tobytes() == rewards[:count].tobytes()
    assert np.diff(sizes).tolist() == [0, 0, 0, 0, 3000, 0]
