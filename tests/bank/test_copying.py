"""`copy`, `select`, `concatenate`, `from_bank` and `Mixture` keep episodes whole and apart."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

import replaybank
from replaybank import Bank, CompressedDictReplayBuffer, CompressedReplayBuffer, Mixture
from tests.bank import twin
from tests.bank.twin import World
from tests.play import DictPlay, Play, assert_same, assert_same_samples

RICH = {"obs": "nested", "action": "nested", "fields": ("latent", "mode")}


def clock(obs):
    """The environment and the step that each stack of frames shows."""
    row = obs[..., -1, 0, :3].astype(int)
    return row[..., 0][()], row[..., 1] * 256 + row[..., 2]


def assert_apart(bank):
    """No window or sequence joins steps that did not follow each other."""
    batch = bank.get(bank.ids, n_steps=4, gamma=0.5)
    (env, step), (last_env, last_step) = clock(batch.obs), clock(batch.next_obs)
    going = ~batch.terminated
    assert (env == last_env).all() and (batch.discount == 0.5 ** (last_step - step))[going].all()
    runs = bank.sample_sequences(300, 3, cross_episodes=True)
    env, step = clock(runs.obs)
    follows = (np.diff(env) == 0) & (np.diff(step) == 1)
    assert (follows | runs.is_last[:, :-1]).all() and (runs.is_first[:, 1:] == runs.is_last[:, :-1]).all()


def contents(bank):
    return sorted(zip(*clock(bank.get(bank.ids).obs), strict=True))


@pytest.mark.parametrize("vector", [(None, None), (3, "next_step"), (2, "same_step")], ids=str)
def test_a_copy_goes_on_as_its_source_would(vector):
    world = World(500, *vector, **RICH, end=0.4).play(30)
    world.bank = world.bank.copy(capacity=600)
    twin.assert_holds(world.play(20).bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())


@pytest.mark.parametrize("n_envs", [None, 1, 3, 7])
@pytest.mark.parametrize("capacity", [40, 500])
def test_a_copy_with_another_size_keeps_the_newest(n_envs, capacity):
    world = World(100, 3, "next_step").play(60)
    bank, world.twin.capacity = world.bank.copy(n_envs=n_envs, capacity=capacity), min(capacity, 100)
    assert (bank.n_envs, bank.capacity) == (n_envs, capacity)
    assert contents(bank) == sorted(clock(each.obs) for each in world.twin.held)
    twin.assert_episodes(bank, world.twin.episodes(), ids=False)
    assert_apart(bank)


def test_a_copy_keeps_priorities_and_leaves_its_source_as_it_was():
    source, untouched = (World(20, prioritized=True, alpha=1).play(30).bank for _ in range(2))
    for bank in (source, untouched):
        bank.update_priorities(bank.ids, np.where(bank.ids == 15, 16, 1))
    batch = source.copy(alpha=0.5).sample(2300, beta=1)
    assert ((batch.id == 5).sum(), batch.weight.min()) == (400, 0.25)
    assert source.copy(prioritized=False).sample(9).weight.tolist() == [1] * 9
    assert_same(source.sample(9), untouched.sample(9))
    with pytest.raises(TypeError, match="not 'size'"):
        source.copy(size=5)


def test_select_keeps_the_episodes_asked_for():
    world = World(150, 3, "next_step", **RICH).play(80)
    kept = [steps for steps in world.twin.episodes() if sum(each.reward for each in steps) > 20]
    bank = world.bank.select(lambda episode: episode.total_reward > 20)
    assert 0 < len(bank) == sum(map(len, kept)) < len(world.bank)
    twin.assert_episodes(bank, kept, ids=False)
    assert len(world.bank.select(lambda episode: False)) == 0


def test_concatenate_keeps_every_transition():
    worlds = [
        World(50, 3, "next_step").play(40),
        World(9),
        World(70).play(100),
        World(90, 2, "same_step").play(9),
    ]
    bank = Bank.concatenate(world.bank for world in worlds)
    assert contents(bank) == sorted(clock(each.obs) for world in worlds for each in world.twin.held)
    twin.assert_episodes(bank, [steps for world in worlds for steps in world.twin.episodes()], ids=False)
    assert_apart(bank)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"obs": "vector"}, "observation_space"),
        ({"action": "nested"}, "action_space"),
        ({"fields": ["mode"]}, "fields"),
    ],
)
def test_banks_that_differ_are_not_joined_or_mixed(options, cause):
    banks = [World(9).bank, World(9, **options).bank]
    for call in (lambda: Bank.concatenate(banks), lambda: Mixture(banks, [1, 1])):
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("n_envs", [1, 2, 5])
def test_from_bank_with_any_number_of_environments(n_envs):
    world = World(100, 3, "next_step").play(60)
    buffer = CompressedReplayBuffer.from_bank(world.bank, n_envs=n_envs, device="cpu", n_steps=3)
    assert (buffer.size() * n_envs, contents(buffer.bank)) == (100, contents(world.bank))
    assert len(world.bank.episodes) - n_envs < len(buffer.bank.episodes) <= len(world.bank.episodes)
    assert_apart(buffer.bank)
    buffer.n_steps, by_clock = 1, {clock(each.obs): each for each in world.twin.held}
    batch = buffer.sample(200)
    expected = [by_clock[clock(obs)] for obs in batch.observations.numpy()]
    assert batch.actions[:, 0].tolist() == [each.action for each in expected]
    assert batch.rewards[:, 0].tolist() == [each.reward for each in expected]
    assert batch.dones[:, 0].tolist() == [each.terminated for each in expected]


def test_from_bank_says_what_it_leaves_out():
    bank = World(11, fields=["mode"]).play(20).bank
    with pytest.warns(UserWarning) as caught:
        buffer = CompressedReplayBuffer.from_bank(bank, n_envs=2)
    assert "oldest 1 are left out" in str(caught[0].message) and "['mode']" in str(caught[1].message)
    assert contents(buffer.bank) == contents(bank)[1:]


@pytest.mark.parametrize(
    ("play", "cls", "options"),
    [
        (Play(n_envs=2), CompressedReplayBuffer, {"n_steps": 3}),
        (DictPlay(n_envs=2), CompressedDictReplayBuffer, {}),
        (
            Play((3,), n_envs=2),
            CompressedReplayBuffer,
            {"optimize_memory_usage": True, "handle_timeout_termination": False},
        ),
    ],
)
def test_an_sb3_buffer_can_be_made_larger(play, cls, options):
    small, large = play.build(cls, 40, **options), play.build(cls, 90, **options)
    play.fill(15, small, large)
    resized = cls.from_bank(small.bank, buffer_size=90, device="cpu", **options)
    play.fill(15, resized, large)
    assert_same_samples(resized, large, 200)


def test_from_bank_scales_actions_and_turns_images_as_sb3_does():
    image, rng = spaces.Box(0, 255, (8, 9, 3), np.uint8), np.random.default_rng(0)
    bank, obs = Bank(9, image, spaces.Box(-2, 2, (1,))), rng.integers(0, 256, (8, 9, 3), np.uint8)
    bank.add(obs, [-1.5], 0, obs.copy(), False, False)
    first = spaces.Box(0, 255, (3, 8, 9), np.uint8)
    buffer = CompressedReplayBuffer.from_bank(bank, observation_space=first)
    assert buffer.actions[0, 0] == SAC("MlpPolicy", "Pendulum-v1", buffer_size=1).policy.scale_action(-1.5)
    assert_same(buffer.observations[0, 0], obs.transpose(2, 0, 1))
    assert CompressedReplayBuffer.from_bank(buffer.bank).actions[0, 0] == -0.75  # and not twice
    mixture = Mixture([bank, CompressedReplayBuffer.from_bank(bank).bank], [1, 1])
    assert mixture.sample(2).action.tolist() == [[-1.5], [-1.5]]
    with pytest.raises(ValueError, match="HER"):
        replaybank.CompressedHerReplayBuffer.from_bank(bank)


def test_a_mixture_has_a_fixed_share_from_each_bank():
    worlds = [World(30, **RICH).play(40), World(9, **RICH), World(50, 2, "next_step", **RICH).play(20)]
    mixture = Mixture([world.bank for world in worlds], [1, 0, 2])
    copies = [worlds[number].bank.copy(seed=0) for number in (0, 2)]
    for batch in (mixture.sample(9, n_steps=2), next(mixture.batches(9, n_steps=2))):
        sources = mixture.source(batch.id)
        assert np.bincount(sources).tolist() == [3, 0, 6]
        for row, source in enumerate(sources):
            bank, drawn = worlds[source].bank, twin.leaves(batch._replace(id=batch.weight))
            held = bank.get(bank.ids, n_steps=2)
            rows = zip(*twin.leaves(held._replace(id=held.weight)), strict=True)
            assert any(twin.same(each, tuple(leaf[row] for leaf in drawn)) for each in rows)
    runs = Mixture(copies, [1, 2]).sample_sequences(9, 4, cross_episodes=True)
    assert (runs.obs["a"][0].shape, runs.weight.shape) == ((9, 4, 3, 24, 24), (9,))
    with pytest.raises(ValueError, match=r"bank number 1.*empty"):
        Mixture(mixture.banks, [1, 1, 1]).sample(9)
    for weights in ([1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]):
        with pytest.raises(ValueError, match="weights"):
            Mixture(mixture.banks, weights)


def test_a_new_bank_has_no_capacity_if_a_source_has_none_and_keeps_gamma():
    endless, small = (World(capacity, gamma=0.5).play(150).bank for capacity in (None, 20))
    for bank in (
        endless.copy(),
        endless.copy(n_envs=2),
        endless.select(len),
        endless.view(endless.episodes).copy(),
        Bank.concatenate([endless, small]),
        Bank.concatenate([small, endless]),
    ):
        held = len(bank)
        bank.add_episode(np.zeros((401, 3, 24, 24), np.uint8), [0] * 400, [0] * 400, terminated=False)
        assert (bank.capacity, len(bank), bank.gamma) == (None, held + 400, 0.5) and held > 100
        assert bank.get(bank.ids[-1:]).discount.tolist() == [0.5]
    assert (small.copy().capacity, endless.copy(capacity=9).capacity) == (20, 9)
    assert (small.copy(capacity=None).capacity, small.select(len, gamma=0.25).gamma) == (None, 0.25)
