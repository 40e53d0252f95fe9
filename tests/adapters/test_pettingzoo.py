"""`ParallelBank` on real PettingZoo games, against a plain list of what they gave."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4, simple_v3
from numpy.testing import assert_allclose, assert_array_equal

from replaybank import Bank
from replaybank.adapters import jax as inside
from replaybank.adapters.pettingzoo import ParallelBank

GAMMA = 0.5


def play(env, episodes, choose):
    """The arguments of `add` for each step, in a list for each episode."""
    played = []
    for seed in range(episodes):
        rng = np.random.default_rng(seed)
        obs, _ = env.reset(seed=seed)
        played.append([])
        while env.agents:
            actions = {agent: choose(rng, agent, seed) for agent in env.agents}
            next_obs, rewards, *others = env.step(actions)
            played[-1].append((obs, actions, dict(rewards), next_obs, *others))
            obs = next_obs
    return SimpleNamespace(env=env, episodes=played, steps=[step for steps in played for step in steps])


@pytest.fixture(scope="module")
def zombies():
    """An agent dies at the wall. Two do in the first episode, which is then truncated; all in the second."""

    def choose(rng, agent, seed):
        walks_back = agent in ("archer_0", "knight_0") or seed == 1
        return 1 if walks_back and rng.random() < 0.9 else int(rng.choice([4, 5]))

    name = "butterfly/knights_archers_zombies-v11"
    env = pettingzoo.make("parallel", name, obs_method="image", line_death=True, max_cycles=12, num_archers=1)
    return play(env, 2, choose)


@pytest.fixture(scope="module")
def pong():
    env = pettingzoo.make("parallel", "butterfly/cooperative_pong-v6", max_cycles=8, render_mode="rgb_array")
    return play(env, 2, lambda rng, *_: rng.integers(3))


@pytest.fixture(scope="module")
def talk():
    """Its agents have different spaces, and are not in alphabetical order."""
    return play(simple_speaker_listener_v4.parallel_env(max_cycles=6), 3, lambda rng, *_: rng.integers(3))


def filled(game, steps=None, **options):
    bank = ParallelBank(game.env, 100, gamma=GAMMA, seed=0, **options)
    for step in game.steps if steps is None else steps:
        bank.add(*step)
    return bank


def assert_holds(bank, game, n_steps=1):
    assert [len(episode) for episode in bank.episodes] == [len(steps) for steps in game.episodes]
    for episode, steps in zip(bank.episodes, game.episodes, strict=True):
        batch = bank.get(episode.id, n_steps=n_steps)
        for t, (obs, actions, *_) in enumerate(steps):
            window = steps[t : t + n_steps]
            _, _, _, next_obs, terminations, truncations, _ = window[-1]
            is_last = window[-1] is steps[-1]
            assert batch.terminated[t] == (is_last and all(terminations.values()))
            assert batch.truncated[t] == (is_last and any(truncations.values()))
            for place, agent in enumerate(game.env.possible_agents):
                for found, given in ((batch.obs, obs), (batch.next_obs, next_obs), (batch.action, actions)):
                    assert (found[agent][t] == given.get(agent, 0)).all()
                assert batch.fields["alive"][t, place] == (agent in actions)
                reward = sum(GAMMA**k * step[2].get(agent, 0) for k, step in enumerate(window))
                assert_allclose(batch.reward[t, place], reward, 1e-6)
                goes_on = not terminations.get(agent, True)
                assert batch.discount[t, place] == goes_on * GAMMA ** len(window)


@pytest.mark.parametrize("name", ["zombies", "pong", "talk"])
def test_a_game_comes_back_as_it_was_played(name, request):
    game = request.getfixturevalue(name)
    bank = filled(game)
    assert bank.possible_agents == game.env.possible_agents
    assert_holds(bank, game)
    assert_holds(bank, game, n_steps=3)


def test_a_game_of_one_agent_keeps_the_axis_of_agents():
    game = play(simple_v3.parallel_env(max_cycles=4), 2, lambda rng, *_: rng.integers(5))
    bank = filled(game)
    assert_holds(bank, game, n_steps=2)
    assert bank.sample_episodes(3).reward.shape == (3, 4, 1)


def test_agents_die_before_both_kinds_of_end(zombies):
    first, second = filled(zombies).episodes
    assert (first.terminated, second.terminated) == (False, True)
    for episode in (first, second):
        counts = episode.fields["alive"].sum(1)
        assert counts[0] == 3 and counts[-2] < 3


def without_the_dead(game):
    return [({agent: obs[agent] for agent in actions}, actions, *rest) for obs, actions, *rest in game.steps]


def first_death(game):
    return next(t for t, step in enumerate(game.steps) if any(step[4].values()))


def test_a_loop_may_drop_the_dead_or_go_on_acting_for_them(zombies):
    assert_holds(filled(zombies, without_the_dead(zombies)), zombies)
    everyone = dict.fromkeys(zombies.env.possible_agents, 3)
    steps = [(obs, everyone | actions, *rest) for obs, actions, *rest in zombies.steps]
    assert_holds(filled(zombies, steps), zombies)


def saved(bank, folder):
    bank.save(folder / "bank")
    return ParallelBank.load(folder / "bank")


def reopened(bank, folder):
    bank.copy(directory=folder / "bank").close()
    return ParallelBank.open(folder / "bank")


WAYS = {
    "save": saved,
    "open": reopened,
    "pickle": lambda bank, _: pickle.loads(pickle.dumps(bank)),
    "deepcopy": lambda bank, _: copy.deepcopy(bank),
    "copy": lambda bank, _: bank.copy(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_restored_bank_goes_on_just_after_a_death(zombies, way, tmp_path):
    steps = without_the_dead(zombies)
    cut = first_death(zombies) + 1
    original = filled(zombies, steps[:cut])
    with WAYS[way](original, tmp_path) as bank:
        assert type(bank) is ParallelBank
        for step in steps[cut:]:
            bank.add(*step)
        assert_holds(bank, zombies)
    assert len(original) == cut


def test_derived_banks_keep_the_agents(talk):
    bank = filled(talk)
    for derived in (bank.select(len), ParallelBank.concatenate([bank]), bank.view(len).copy()):
        assert derived.possible_agents == ["speaker_0", "listener_0"]
        assert_holds(derived, talk, n_steps=2)
    assert type(ParallelBank.for_env(talk.env, None)) is ParallelBank


def test_a_bank_that_is_built_on_disk(talk, tmp_path):
    filled(talk, directory=tmp_path / "bank").close()
    reader = pickle.loads(pickle.dumps(ParallelBank.open(tmp_path / "bank", readonly=True)))
    assert reader.possible_agents == talk.env.possible_agents
    assert_holds(reader, talk)


def test_its_file_opens_without_pettingzoo(talk, tmp_path):
    filled(talk).save(tmp_path / "bank")
    assert_holds(Bank.load(tmp_path / "bank"), talk)
    script = """if True:
        import sys
        sys.modules.update(pettingzoo=None, torch=None)
        from replaybank.adapters.pettingzoo import ParallelBank
        print(*ParallelBank.load("bank").possible_agents)
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"speaker_0 listener_0\n"


def test_the_file_of_another_bank_is_refused(tmp_path):
    Bank.for_env(gym.make("CartPole-v1"), 9, directory=tmp_path / "bank").close()
    for opening in (ParallelBank.load, ParallelBank.open):
        with pytest.raises(ValueError, match="does not hold the joint steps"):
            opening(tmp_path / "bank")
    Bank.open(tmp_path / "bank").close()


def test_fields_priorities_and_jax(talk):
    bank = filled(talk, [], prioritized=True, fields={"state": spaces.Box(0, 99, ())})
    sequences = jax.jit(lambda: inside.sample_sequences(bank, 1, 2)).lower().compile()
    for t, step in enumerate(talk.steps):
        bank.add(*step, state=t, priority=1e12 if t == 4 else 1e-6)
    assert sequences().fields["discount"].tolist() == [[[1, 1], [1, 1]]]
    batch = jax.jit(lambda: inside.sample(bank, 3))()
    assert batch.fields["state"].tolist() == [4] * 3
    jax.tree.map(assert_array_equal, batch._replace(id=inside.unpack_ids(batch.id)), bank.get([4] * 3))


# No game of PettingZoo's own has an agent that joins late, or is truncated on its own.
TRIO = SimpleNamespace(
    possible_agents=[2, 0, 1],
    observation_space=lambda agent: spaces.Dict({"at": spaces.Discrete(9), "mask": spaces.MultiBinary(2)}),
    action_space=lambda agent: spaces.Discrete(2, start=1),
)


def trio_step(t, before, after, terminated=(), truncated=(), unseen=()):
    return {
        "obs": {agent: {"at": t, "mask": [1, 1]} for agent in before},
        "actions": dict.fromkeys(before, 2),
        "rewards": {agent: 10 * t + agent for agent in after},
        "next_obs": {agent: {"at": t + 1, "mask": [1, 1]} for agent in after if agent not in unseen},
        "terminations": {agent: agent in terminated for agent in after},
        "truncations": {agent: agent in truncated for agent in after},
    }


def test_agents_join_and_leave_one_by_one():
    bank = ParallelBank(TRIO, None, gamma=GAMMA)
    bank.add(**trio_step(1, [2, 0], [2, 0, 1], truncated=[2]))
    bank.add(**trio_step(2, [0, 1], [0, 1]))
    bank.add(**trio_step(3, [0, 1], [0, 1], terminated=[0], truncated=[1]))
    bank.add(**trio_step(4, [1], [1], truncated=[1], unseen=[1]))
    held = bank.get(bank.ids)
    assert [len(episode) for episode in bank.episodes] == [3, 1]
    assert held.fields["alive"].tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert (held.discount / GAMMA).tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert held.reward.tolist() == [[12, 10, 11], [0, 20, 21], [0, 30, 31], [0, 0, 41]]
    assert not held.terminated.any() and held.truncated.tolist() == [0, 0, 1, 1]
    assert held.obs[2]["at"].tolist() == [1, 2, 0, 0] and held.obs[0]["at"].tolist() == [1, 2, 3, 0]
    assert held.action[1].tolist() == [1, 2, 2, 2]  # Its space has no zero.


def test_an_environment_may_go_on_listing_the_dead():
    bank = ParallelBank(TRIO, 9)
    bank.add(**trio_step(1, [2, 0], [2, 0], terminated=[2]))
    for t in (2, 3):
        bank.add(**trio_step(t, [2, 0], [2, 0], terminated=[2]) | {"actions": {0: 1}})
    assert bank.get(bank.ids).fields["alive"][:, 0].tolist() == [1, 0, 0] and bank.locate([2])[1] == 2


def test_an_early_reset_takes_nothing_from_the_episode_before():
    bank = ParallelBank(TRIO, 9)
    bank.add(**trio_step(1, [2, 0], [2, 0], terminated=[2]))
    bank.add(**trio_step(5, [0], [0]))
    assert bank.get([1]).obs[2]["at"] == 0 and len(bank.episodes[0]) == 1


BAD_STEPS = {
    "rewards has the unknown agent 'x'": {"rewards": {2: 1, 0: 1, "x": 1}},
    "obs has the unknown agent 7": {"obs": {7: 0}},
    "terminations must be a dict by agent, not a bool": {"terminations": False},
    r"rewards\[0\] has shape \(2,\)": {"rewards": {2: 1, 0: [1, 2]}},
    r"rewards\[0\] must hold real numbers": {"rewards": {2: 1, 0: None}},
    "truncations must be true or false": {"truncations": {2: 0.5, 0: False}},
    "rewards has no entry for 0": {"rewards": {2: 1}},
    "actions has no entry for 0": {"actions": {2: 1}},
    "terminations has no entry for 0": {"terminations": {2: False}},
    "next_obs has no entry for 2": {"next_obs": {}},
    "No agent acted": trio_step(2, [], []),
    r"action\[0\] holds a value outside": {"actions": {2: 1, 0: 3}},
    "obs is the same dict as next_obs": dict.fromkeys(["obs", "next_obs"], trio_step(2, [2, 0], [])["obs"]),
    "finds discount from": {"discount": 0.5},
    "no field 'state'": {"state": 1},
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_bad_step_is_refused_and_changes_nothing(message):
    bank = ParallelBank(TRIO, 9)
    bank.add(**trio_step(1, [2, 0, 1], [2, 0, 1], terminated=[1]))
    step = trio_step(2, [2, 0], [2, 0], truncated=[0])
    with pytest.raises(ValueError, match=message):
        bank.add(**step | BAD_STEPS[message])
    assert bank.add(**step) == 1 and bank.locate([1])[1] == 1


@pytest.mark.parametrize(
    ("message", "env", "options"),
    [
        ("is an AECEnv", simple_spread_v4.env, {}),
        ("not a PettingZoo ParallelEnv", lambda: gym.make("CartPole-v1"), {}),
        ("lists no possible_agents", lambda: SimpleNamespace(observation_space=len), {}),
        (
            "different strings or ints",
            lambda: SimpleNamespace(observation_space=len, possible_agents=[()]),
            {},
        ),
        ("takes no n_envs", lambda: TRIO, {"n_envs": 4}),
        ("has the field 'alive' already", lambda: TRIO, {"fields": {"alive": spaces.Discrete(2)}}),
    ],
)
def test_a_bad_environment_or_option_is_refused(message, env, options):
    with pytest.raises(ValueError, match=message):
        ParallelBank(env(), 9, **options)
