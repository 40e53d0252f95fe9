"""`buffer.bank` is read-only, and gives actions as the environment took them."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise

import replaybank
from replaybank import Bank, CompressedReplayBuffer, Mixture
from replaybank.adapters.torch import Transitions
from tests.bank.actors import whole_episode
from tests.bank.twin import World
from tests.play import Play, assert_same, assert_same_samples

STEPS = 40
WIDE, TWO = spaces.Box(-2, 2, (1,)), spaces.Discrete(2)
SPACES = {
    "pendulum": WIDE,
    "lopsided": spaces.Box(np.float32([-0.3, 1, -1]), np.float32([0.7, 255, 1])),
    "matrix": spaces.Box(0, np.float32([[1, 2], [3, 4]])),
    "unit": spaces.Box(-1, 1, (2,)),
}


class Noting(gym.Wrapper):
    """Pendulum with any action space. Its observation begins with the number of actions taken so far."""

    def __init__(self, space):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=10))
        self.action_space, self.taken = space, []

    def numbered(self, obs, *rest):
        return np.float32([len(self.taken), *obs[1:]]), *rest

    def reset(self, **options):
        return self.numbered(*self.env.reset(**options))

    def step(self, action):
        self.taken.append(action.copy())
        return self.numbered(*self.env.step(action.ravel()[:1]))


def played(space=WIDE, cls=CompressedReplayBuffer, algorithm=SAC, **options):
    """A model that has acted at random and then by its policy, and the actions that its environment took."""
    env = Noting(space)
    options |= {"buffer_size": 99, "learning_starts": 20, "gradient_steps": 0, "seed": 0, "device": "cpu"}
    model = algorithm("MlpPolicy", env, replay_buffer_class=cls, policy_kwargs={"net_arch": [4]}, **options)
    return model.learn(STEPS), np.array(env.taken)


def assert_true_actions(steps, taken):
    is_real = np.asarray(steps.id).ravel() >= 0
    numbers = np.asarray(steps.obs).reshape(-1, 3)[is_real, 0].astype(int)
    assert_same(np.asarray(steps.action).reshape(-1, *taken.shape[1:])[is_real], taken[numbers])


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_every_reader_gives_the_environments_actions_while_the_buffer_gives_sb3s(space):
    model, taken = played(space)
    bank = model.replay_buffer.bank
    view = bank.view(bank.episodes)
    for steps in (
        bank.get(bank.ids),
        bank.sample(32, n_steps=3),
        bank.sample_windows(32),
        bank.get_windows(bank.ids),
        bank.sample_sequences(32, 1),
        next(bank.batches(32)),
        view.sample(32),
        bank.on("cpu").sample(32),
        Mixture([bank, bank.copy()], [1, 1]).sample(32),
    ):
        assert_true_actions(steps, taken)
    assert_same(np.concatenate([episode.action for episode in bank.episodes]), taken)
    assert_same(Transitions(bank)[7].action, taken[7])
    assert_same_samples(model.replay_buffer, played(space, ReplayBuffer)[0].replay_buffer)


def test_noise_is_in_them():
    model, taken = played(algorithm=TD3, action_noise=NormalActionNoise(np.zeros(1), np.ones(1)))
    assert_true_actions(model.replay_buffer.bank.get(range(STEPS)), taken)


def test_what_stands_for_no_action_is_zero_in_the_environments_scale():
    bank = played(SPACES["lopsided"])[0].replay_buffer.bank
    windows, sequences = bank.get_windows([0], action=(-1,), pad="zero"), bank.sample_sequences(50, 5)
    assert not windows.action.any()
    assert (sequences.id < 0).any() and not sequences.action[sequences.id < 0].any()


def test_copies_and_files_give_the_same(tmp_path):
    model, taken = played(SPACES["lopsided"])
    buffer, theirs = model.replay_buffer, played(SPACES["lopsided"], ReplayBuffer)[0].replay_buffer
    buffer.save(tmp_path / "buffer")
    buffer.bank.save(tmp_path / "bank")
    buffers = [
        replaybank.load(tmp_path / "buffer", "cpu"),
        pickle.loads(pickle.dumps(buffer)),
        CompressedReplayBuffer.from_bank(buffer.bank),
        replaybank.from_sb3(theirs),
    ]
    for bank in (
        *(each.bank for each in buffers),
        Bank.load(tmp_path / "buffer"),
        Bank.load(tmp_path / "bank"),
        pickle.loads(pickle.dumps(buffer.bank)),
        buffer.bank.copy().copy(),
        buffer.bank.select(len),
        Bank.concatenate([buffer.bank, buffer.bank.copy()]),
    ):
        assert_true_actions(bank.get(bank.ids), taken)
    for each in buffers:
        assert_same_samples(each, theirs)


def test_a_buffer_that_is_handed_to_a_model_learns_its_scale():
    model, _ = played()
    env = model.get_env().envs[0].env
    model.replay_buffer = CompressedReplayBuffer(99, model.observation_space, WIDE, "cpu")
    assert model.replay_buffer.scaled_actions is None
    assert_true_actions(model.learn(9).replay_buffer.bank.get(range(9)), np.array(env.taken))


def filled_by_hand(cls=CompressedReplayBuffer, **options):
    buffer = cls(4, TWO, WIDE, "cpu", **options)
    buffer.add(np.zeros(1, int), np.ones(1, int), np.float32([[0.8]]), np.zeros(1), np.ones(1), [{}])
    return buffer


@pytest.mark.parametrize(("are_scaled", "true"), [(True, 1.6), (False, 0.8)])
def test_a_buffer_that_is_filled_by_hand_is_told_its_scale(are_scaled, true):
    told_later, own = filled_by_hand(), Bank(4, TWO, WIDE)
    assert told_later.bank.get([0]).action == np.float32(0.8)
    for join in (Bank.concatenate, lambda banks: Mixture(banks, [1, 1])):
        with pytest.raises(ValueError, match="scaled_actions = True"):
            join([own, told_later.bank])
    with pytest.raises(ValueError, match="first set scaled_actions = False on that buffer"):
        CompressedReplayBuffer.from_bank(told_later.bank, scaled_actions=False)
    told_later.scaled_actions = are_scaled
    converted = replaybank.from_sb3(filled_by_hand(ReplayBuffer), scaled_actions=are_scaled)
    for buffer in (told_later, filled_by_hand(scaled_actions=are_scaled), converted):
        assert buffer.sample(1).actions == np.float32(0.8)
        assert Bank.concatenate([own, buffer.bank]).get([0]).action.item() == pytest.approx(true)
        assert CompressedReplayBuffer.from_bank(buffer.bank).actions[0].item() == pytest.approx(true / 2)


def test_nothing_changes_a_buffer_through_its_bank():
    world, play = World(9), Play((1, 24, 24), depth=3)
    play.space, play.action_space = world.space, world.action_space
    buffer = play.build(CompressedReplayBuffer, 40, prioritized=True)
    play.fill(35, buffer)
    bank, before = buffer.bank, pickle.dumps(buffer)
    step, (episode, options, _) = world.step()[0], whole_episode(world, 2)
    recorder = bank.recorder()
    recorder.add(*step)
    changes = [
        lambda each: each.update([0], reward=[5]),
        lambda each: each.update_priorities([0], [5]),
    ]
    additions = [lambda each: each.add(*step), lambda each: each.end_episode()]
    others = [
        lambda each: each.extend(*([value] for value in step)),
        lambda each: each.add_episode(*episode, **options),
        lambda each: each.add_chunk(recorder.take()),
    ]
    for target, calls in [
        (bank, changes + additions + others),
        (bank.on("cpu"), changes + additions),
        (bank.view(bank.episodes), changes),
        (Mixture([bank], [1]), [lambda each: each.update(each.sample(1).id, reward=[5])]),
    ]:
        assert pickle.dumps(buffer) == before
        for call in calls:
            with pytest.raises(ValueError, match=r"read-only.*bank\.copy\(\)"):
                call(target)
    assert 5 not in buffer.rewards
