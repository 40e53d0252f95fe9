"""Any sequence of calls leaves a bank equal to its plain-list twin."""

import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from replaybank import Bank
from tests.bank import twin
from tests.bank.actors import Actor, whole_episode
from tests.interrupts import interrupted

VECTORS = [
    (None, None),
    (1, "next_step"),
    (3, "next_step"),
    (4, "next_step"),
    (2, "same_step"),
    (3, "disabled"),
    (2, "no_final_obs"),
]
NEWEST = st.sampled_from([None, None, 1, 5, 20])
KEYS = st.sampled_from([None, ["a"], ["b"]])


class AgainstTwin(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([4, 7, 30, 101, None, None]),
        vector=st.sampled_from(VECTORS),
        actor=st.sampled_from(VECTORS),
        obs=st.sampled_from(list(twin.OBSERVATIONS)),
        action=st.sampled_from(list(twin.ACTIONS)),
        fields=st.sampled_from([(), ("latent", "mode", "narrow")]),
        rewards=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
        discounts=st.sampled_from([0, 0, 0.05, 1]),
        actors_discounts=st.sampled_from([0, 0, 0.5]),
        end=st.sampled_from([0, 0.15, 0.9]),
        prioritized=st.booleans(),
    )
    def build(self, capacity, vector, actor, actors_discounts, **options):
        self.world = twin.World(capacity, *vector, **options)
        self.prioritized = options["prioritized"]
        self.priorities = []  # by id
        self.gamma = 0.99
        self.new_actor = lambda fields, seed: Actor(
            self.world.bank, *actor, options["obs"], fields, seed, options["action"], actors_discounts
        )
        self.actor = self.new_actor(options["fields"], 1)
        while not self.world.twin.all:
            self.add(2)

    @rule(steps=st.sampled_from([1, 2, 9, 40]))
    def add(self, steps):
        self.world.play(steps)

    @rule(steps=st.sampled_from([1, 2, 9, 40]))
    def extend(self, steps):
        arguments, fields, real = self.world.many_steps(steps)
        self.world.bank.extend(*arguments, **fields)
        self.world.record(real)

    @rule(line=st.integers(0, 260))
    def interrupt_an_add(self, line):
        world, before = self.world, self.world.bank.ids.tolist()
        arguments, fields, real = world.step()
        if real:  # a step that is only resets leaves no sign of whether it was taken
            interrupted(lambda: world.bank.add(*arguments, **fields), line)
        if world.bank.ids.tolist() == before:
            twin.assert_holds(world.bank, world.twin)
            world.bank.add(*arguments, **fields)
        world.record(real)

    @rule(env=st.integers(0, 3))
    def reset_with_no_flag(self, env):
        """Where a reset step is due, only the last transition and a reward show that it did not come."""
        world = self.world
        env %= len(world.clock)
        if not world.ended[env]:
            world.reset(env)
        elif world.twin.newest[env].id >= world.twin.held[0].id:
            world.reset(env)
            world.least_reward = 1
            world.play(1)
            world.least_reward = 0

    @rule(env=st.none() | st.integers(0, 3))
    def end_episode(self, env):
        n_envs = self.world.n_envs
        self.world.end_episode(None if None in (env, n_envs) else [env % n_envs])

    @rule(steps=st.sampled_from([1, 9]))
    def add_from_one_array(self, steps):
        """Each step has overwritten its `obs`. The first may be refused, if an episode begins with it."""
        world = self.world.play(1)  # which shows any reset that had no flag
        is_known = False
        for _ in range(steps):
            lasts = [world.twin.newest.get(env) for env in range(len(world.clock))]
            are_held = all(last and last.id >= world.twin.held[0].id for last in lasts)
            is_known = is_known and world.autoreset not in (None, "disabled")
            is_known = are_held and (is_known or not any(last.is_last for last in lasts))
            arguments, fields, real = world.step()
            try:
                world.bank.add(arguments[3], *arguments[1:], **fields)
                is_known = True
            except ValueError as error:
                assert "same memory" in str(error) and not is_known
                world.bank.add(*arguments, **fields)
            world.record(real)

    @rule(steps=st.sampled_from([1, 3, 70]), terminated=st.booleans(), has_final_obs=st.booleans())
    def add_episode(self, steps, **ending):
        arguments, options, tell = whole_episode(self.world, steps, {"steps": steps}, **ending)
        self.world.bank.add_episode(*arguments, **options)
        tell(self.world.twin, "episodes")

    @rule(steps=st.sampled_from([1, 2, 40]), arrives=st.sampled_from([True, True, False]))
    def send_a_chunk(self, steps, arrives):
        self.actor.play(steps).send(self.world.bank, self.world.twin, arrives)

    @rule(terminated=st.booleans())
    def send_an_episode_with_no_final_obs(self, terminated):
        self.actor.play_episode(2, terminated=terminated, has_final_obs=False)
        self.actor.send(self.world.bank, self.world.twin)

    @precondition(lambda self: not self.world.fields)
    @rule()
    def add_fields(self):
        """The actor goes on with a new recorder, so its episodes in progress are left."""
        world = self.world
        for name, fill in (("latent", 0.5), ("mode", 2), ("narrow", 1)):
            space = world.fields[name] = twin.FIELDS[name]
            space.seed(0)
            world.bank.add_field(name, space, fill=fill)
            for each in world.twin.all:
                each.fields[name] = np.full(space.shape, fill, space.dtype)
        self.actor = self.new_actor(tuple(world.fields), 2)

    @rule(gamma=st.sampled_from([None, 1]))
    def returns_and_metas(self, gamma):
        bank = self.world.bank
        plain = self.world.twin
        ids = np.random.default_rng(0).choice(bank.ids, 12)
        expected = [plain.return_to_go(id, self.gamma if gamma is None else gamma) for id in ids]
        for _ in range(2):  # The second time, they may come from a table.
            np.testing.assert_allclose(bank.returns_to_go(ids, gamma=gamma), expected, 1e-5, 1e-37)
        assert bank.meta(ids) == [plain.window(id, np.inf)[-1].meta for id in ids]

    @rule(step=st.integers(1, 3))
    def view_some_ids(self, step):
        plain = self.world.twin
        steps = plain.held[::step]
        ids = [each.id for each in steps]
        view = self.world.bank.view(ids=ids)
        twin.assert_stats(view, steps)
        twin.assert_batch(view, view.get(ids, n_steps=3, gamma=0.5), plain, 3, 0.5)
        twin.assert_episodes(view, [x for x in plain.episodes() if {each.id for each in x} <= set(ids)])
        assert set(view.sample_windows(9).id) <= set(ids) and len(view.copy()) == len(ids)

    def keys(self, keys):
        return keys if isinstance(self.world.space, spaces.Dict) else None

    def readable(self, as_view, newest):
        """The bank or a view of every other episode, and the transitions that it may draw."""
        bank = self.world.bank
        steps = self.world.twin.held
        if as_view and (episodes := self.world.twin.episodes()[::2]):
            bank = bank.view(bank.episodes[::2])
            steps = sorted((each for episode in episodes for each in episode), key=lambda each: each.id)
        return bank, steps[-(newest or 0) :]

    @rule(
        length=st.sampled_from([1, 3]), cross=st.booleans(), as_view=st.booleans(), newest=NEWEST, keys=KEYS
    )
    def sequences(self, length, cross, as_view, newest, keys):
        plain = self.world.twin
        bank, steps = self.readable(as_view, newest)
        ids = {each.id for each in steps}
        options = {"cross_episodes": cross, "keys": self.keys(keys)}
        possible = [run for run in plain.sequences(length, cross) if {id for id, _ in run} <= ids]
        if not possible:
            with pytest.raises(ValueError, match="no sequence of length"):
                bank.sample_sequences(9, length, newest=newest, **options)
        else:
            found = bank.sample_sequences(9, length, newest=newest, **options)
            expected = {tuple(-1 if is_closing else id for id, is_closing in run) for run in possible}
            assert set(map(tuple, found.id.tolist())) <= expected
        if runs := [run for run in possible if not run[0][1]][-12:]:
            found = bank.get_sequences([run[0][0] for run in runs], length, **options)
            twin.assert_sequences(bank, found, plain, runs, options["keys"])
        for id in sorted(ids - {run[0][0] for run in possible if not run[0][1]})[:2]:
            with pytest.raises(KeyError, match=f"from the id {id}"):
                bank.get_sequences([id], length, **options)

    @rule(length=st.sampled_from([None, 1, 6]), as_view=st.booleans(), newest=NEWEST, keys=KEYS)
    def sample_episodes(self, length, as_view, newest, keys):
        bank, steps = self.readable(as_view, newest)
        ids = {each.id for each in steps}
        options = {"length": length, "keys": self.keys(keys)}
        if among := [episode for episode in self.world.twin.episodes() if episode[0].id in ids]:
            twin.assert_whole_episodes(
                bank, bank.sample_episodes(4, newest=newest, **options), among, **options
            )
        else:
            with pytest.raises(ValueError, match="no whole episode"):
                bank.sample_episodes(4, newest=newest, **options)

    @rule(env=st.integers(0, 3))
    def end_an_actors_episode(self, env):
        self.actor.end_episode(env % len(self.actor.world.clock))

    @rule(line=st.integers(0, 60))
    def interrupt_a_take(self, line):
        recorder = self.actor.recorder
        self.actor.play_episode(2)
        held = len(recorder)
        assert interrupted(recorder.take, line) and len(recorder) == held

    @precondition(lambda self: self.world.twin.held[0].id == 0)  # since a copy numbers from 0
    @rule(grows=st.booleans())
    def copy(self, grows):
        world = self.world
        world.bank = world.bank.copy(capacity=None) if grows else world.bank.copy()
        world.twin.capacity = None if grows else world.twin.capacity

    @precondition(lambda self: self.world.twin.episodes())
    @rule()
    def rebuild_from_episodes(self):
        bank = self.world.bank
        episodes = [
            {"obs": each.obs[:], "action": each.action, "reward": each.reward, **each.fields}
            | {name: getattr(each, name) for name in ("terminated", "has_final_obs", "meta")}
            for each in bank.episodes
        ]
        names = "observation_space", "action_space", "reward_space", "fields"
        rebuilt = Bank.from_episodes(episodes, **{name: getattr(bank, name) for name in names})
        expected = [[replace(x, final_reward=0) for x in steps] for steps in self.world.twin.episodes()]
        twin.assert_episodes(rebuilt, expected, ids=False)

    @precondition(lambda self: self.world.twin.episodes())
    @rule(has_next_obs=st.booleans())
    def rebuild_from_arrays(self, has_next_obs):
        world = self.world
        expected = [
            [replace(x, final_reward=0, meta={}, has_next_obs=has_next_obs or not x.is_last) for x in steps]
            for steps in world.twin.episodes()
        ]
        steps = [each for episode in expected for each in episode]
        rebuilt = Bank.from_arrays(
            twin.stack(world.space, [each.obs for each in steps]),
            twin.stack(world.action_space, [each.action for each in steps]),
            np.array([each.reward for each in steps]),
            next_obs=twin.stack(world.space, [each.next_obs for each in steps]) if has_next_obs else None,
            terminated=[each.terminated for each in steps],
            truncated=[each.truncated for each in steps],
            fields=twin.stacked([each.fields for each in steps]),
            discount=np.array([np.broadcast_to(each.discount, world.rewards) for each in steps]),
            observation_space=world.space,
            action_space=world.action_space,
            reward_space=world.bank.reward_space,
        )
        assert len(rebuilt) == len(steps)
        twin.assert_episodes(rebuilt, expected, ids=False)

    @rule(gamma=st.sampled_from([0, 0.5, 1]))
    def assign_gamma(self, gamma):
        self.world.bank.gamma = self.gamma = gamma

    @precondition(lambda self: self.prioritized)
    @rule(seed=st.integers(0, 99))
    def update_priorities(self, seed):
        rng = np.random.default_rng(seed)
        for id in rng.choice(self.world.bank.ids, 5):
            self.priorities[id] = float(rng.uniform(0.1, 9, 1).astype(np.float32 if seed % 4 else float)[0])
            self.world.bank.update_priorities([id], [self.priorities[id]])

    @precondition(lambda self: self.world.fields)
    @rule(seed=st.integers(0, 99))
    def update(self, seed):
        world = self.world
        ids = np.random.default_rng(seed).integers(-1, len(world.twin.all), (2, 3))
        latents = np.random.default_rng(seed).random((2, 3, 80), np.float32)
        narrow = np.array([world.fields["narrow"].sample() for _ in range(6)])
        world.bank.update(ids, latent=latents, narrow=narrow.reshape(2, 3, -1))
        for id, latent, row in zip(ids.ravel(), latents.reshape(6, 80), narrow, strict=True):
            if id >= 0:
                world.twin.all[id].fields.update(latent=latent, narrow=row)

    @rule(seed=st.integers(0, 99), name=st.sampled_from(["reward", "discount"]))
    def update_a_reward_or_a_discount(self, seed, name):
        world = self.world
        rng = np.random.default_rng(seed)
        ids = rng.integers(-1, len(world.twin.all), 4)
        values = rng.integers(0, 5, (4, *world.rewards)) / 4
        world.bank.update(ids, **{name: values})
        for id, value in zip(ids, values, strict=True):
            if id >= 0:
                setattr(world.twin.all[id], name, value)

    @precondition(lambda self: self.prioritized)
    @rule(at=st.integers(0, 99))
    def give_one_all_the_priority(self, at):
        bank, ids = self.world.bank, np.arange(len(self.world.twin.all))
        chosen = bank.ids[at % len(bank)]
        bank.update_priorities(ids, np.where(ids == chosen, 1e9, 0))
        assert set(bank.sample_windows(20).id) == {chosen}
        assert self.world.twin.all[chosen].is_dead_end or set(bank.sample(20).id) == {chosen}
        bank.update_priorities(ids, self.priorities)

    @rule(as_pickle=st.booleans())
    def reload(self, as_pickle):
        old = self.world.bank
        with tempfile.TemporaryDirectory() as folder:
            old.save(Path(folder) / "bank")
            self.world.bank = (
                pickle.loads(pickle.dumps(old)) if as_pickle else Bank.load(Path(folder) / "bank")
            )
        if self.can_sample():
            assert self.world.bank.sample(9).id.tolist() == old.sample(9).id.tolist()

    def can_sample(self):
        return not all(each.is_dead_end for each in self.world.twin.held)

    @rule(
        n_steps=st.sampled_from([1, 2, 50]),
        gamma=st.sampled_from([None, 0.5, 1]),
        as_view=st.booleans(),
        newest=NEWEST,
        keys=KEYS,
    )
    def sample(self, n_steps, gamma, as_view, newest, keys):
        bank, steps = self.readable(as_view, newest)
        ids = [each.id for each in steps]
        options = {"beta": 1, "normalize": "buffer", "newest": newest, "keys": self.keys(keys)}
        drawn = [bank.sample_windows(10, **options)]
        if not all(each.is_dead_end for each in steps):
            drawn.append(batch := bank.sample(10, n_steps=n_steps, gamma=gamma, **options))
            gamma = self.gamma if gamma is None else gamma
            twin.assert_batch(bank, batch, self.world.twin, n_steps, gamma, options["keys"])
        masses = np.array(self.priorities) ** 0.6
        for each in drawn:
            assert set(each.id) <= set(ids)
            np.testing.assert_allclose(each.weight, masses[ids].min() / masses[each.id], 1e-5)

    @rule()
    def episodes(self):
        twin.assert_episodes(self.world.bank, self.world.twin.episodes())

    @invariant()
    def holds_the_same(self):
        twin.assert_holds(self.world.bank, self.world.twin)
        assert (self.world.bank.capacity, self.world.bank.gamma) == (self.world.twin.capacity, self.gamma)

    @invariant()
    def has_the_same_priorities(self):
        """New transitions have the highest that was held when they came."""
        bank, plain = self.world.bank, self.world.twin
        highest = max(self.priorities[-(plain.capacity or 0) :], default=1)
        self.priorities += [highest] * (len(plain.all) - len(self.priorities))
        if self.prioritized:
            assert bank.priorities(bank.ids).tolist() == [self.priorities[id] for id in bank.ids]
        if self.prioritized and self.can_sample():
            scaled_priorities, batch = (
                np.array(self.priorities) ** 0.6,
                bank.sample(30, beta=1, normalize="buffer"),
            )
            np.testing.assert_allclose(
                batch.weight, scaled_priorities[bank.ids].min() / scaled_priorities[batch.id], 1e-5
            )


TestAgainstTwin = AgainstTwin.TestCase
TestAgainstTwin.settings = settings(max_examples=100, stateful_step_count=20)
