"""Any sequence of calls leaves a bank equal to its plain-list twin."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from replaybank import Bank
from tests.bank import twin
from tests.interrupts import interrupted

VECTORS = [
    (None, None),
    (1, "next_step"),
    (3, "next_step"),
    (4, "next_step"),
    (2, "same_step"),
    (3, "disabled"),
]


class AgainstTwin(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([4, 7, 30, 101]),
        vector=st.sampled_from(VECTORS),
        obs=st.sampled_from(list(twin.OBSERVATIONS)),
        action=st.sampled_from(list(twin.ACTIONS)),
        fields=st.sampled_from([(), ("latent", "mode")]),
        end=st.sampled_from([0, 0.15, 0.9]),
        prioritized=st.booleans(),
    )
    def build(self, capacity, vector, **options):
        self.world = twin.World(capacity, *vector, **options)
        self.prioritized, self.priorities = options["prioritized"], {}
        self.add(2)

    @rule(steps=st.sampled_from([1, 2, 9, 40]))
    def add(self, steps):
        self.world.play(steps)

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
        self.world.reset(env % len(self.world.clock))

    @precondition(lambda self: self.world.fields)
    @rule(seed=st.integers(0, 99))
    def update(self, seed):
        world = self.world
        ids = np.random.default_rng(seed).integers(-1, len(world.twin.all), (2, 3))
        latents = np.random.default_rng(seed).random((2, 3, 80), np.float32)
        world.bank.update(ids, latent=latents)
        for id, latent in zip(ids.ravel(), latents.reshape(6, 80), strict=True):
            if id >= 0:
                world.twin.all[id].fields["latent"] = latent

    @precondition(lambda self: self.prioritized)
    @rule(at=st.integers(0, 99))
    def give_one_all_the_priority(self, at):
        bank, ids = self.world.bank, np.arange(len(self.world.twin.all))
        chosen = bank.ids[at % len(bank)]
        bank.update_priorities(ids, np.where(ids == chosen, 1e9, 0))
        assert set(bank.sample(20).id) == {chosen}

    @rule(as_pickle=st.booleans())
    def reload(self, as_pickle):
        old = self.world.bank
        with tempfile.TemporaryDirectory() as folder:
            old.save(Path(folder) / "bank")
            self.world.bank = (
                pickle.loads(pickle.dumps(old)) if as_pickle else Bank.load(Path(folder) / "bank")
            )
        assert self.world.bank.sample(9).id.tolist() == old.sample(9).id.tolist()

    @rule(n_steps=st.sampled_from([1, 2, 50]), gamma=st.sampled_from([0.5, 1]))
    def sample(self, n_steps, gamma):
        bank = self.world.bank
        twin.assert_batch(
            bank, bank.sample(10, n_steps=n_steps, gamma=gamma), self.world.twin, n_steps, gamma
        )

    @rule()
    def episodes(self):
        twin.assert_episodes(self.world.bank, self.world.twin.episodes())

    @invariant()
    def holds_the_same(self):
        twin.assert_holds(self.world.bank, self.world.twin)


TestAgainstTwin = AgainstTwin.TestCase
TestAgainstTwin.settings = settings(max_examples=100, stateful_step_count=20)
