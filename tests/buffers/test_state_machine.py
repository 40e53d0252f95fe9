"""Any sequence of calls, on any space, leaves our buffer equal to SB3's."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

import replaybank
from tests.play import DictPlay, Play, assert_same, assert_same_samples

KINDS = st.sampled_from(["sprites", "sprites", "shaded", "shaded", "photo", "palette", "noise"])
FRAMES = [
    (1, 24, 24),
    (1, 21, 30),
    (3, 17, 13),
    (1, 16, 12, 3),
    (26, 23, 1),
    (14, 15, 3),
    (33, 35),
    (1, 5, 130),
    (3,),
    (4099,),
]
VARIANTS = {
    "plain": (ReplayBuffer, {}),
    "no timeouts": (ReplayBuffer, {"handle_timeout_termination": False}),
    "optimized": (ReplayBuffer, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
    "n-step": (NStepReplayBuffer, {"n_steps": 3, "gamma": 0.9}),
    "dict": (DictReplayBuffer, {}),
}


class AgainstSB3(RuleBasedStateMachine):
    @initialize(
        frame=st.sampled_from(FRAMES),
        dtype=st.sampled_from(["uint8", "uint8", "bool", "int16", "float32", "float64"]),
        depth=st.integers(1, 5),
        axis=st.sampled_from([0, -1]),
        n_envs=st.integers(1, 3),
        kind=KINDS,
        end=st.sampled_from([0, 0.1, 0.9]),
        pad=st.sampled_from(["zeros", "repeat"]),
        rows=st.sampled_from([2, 7, 40, 150]),
        variant=st.sampled_from(list(VARIANTS)),
        method=st.sampled_from(["auto", "auto", "auto", "zstd", "none"]),
    )
    def build(self, rows, variant, method, **play):
        self.variant, (oracle, options) = variant, VARIANTS[variant]
        self.play = (DictPlay if variant == "dict" else Play)(**play)
        ours = (
            replaybank.CompressedDictReplayBuffer if variant == "dict" else replaybank.CompressedReplayBuffer
        )
        self.ours = self.play.build(ours, rows * self.play.n_envs, compression_method=method, **options)
        self.theirs = self.play.build(oracle, rows * self.play.n_envs, **options)
        self.add(3)

    @rule(steps=st.sampled_from([1, 2, 9, 45]))
    def add(self, steps):
        self.play.fill(steps, self.ours, self.theirs)

    @rule(steps=st.integers(1, 6))
    def extend(self, steps):
        columns = list(zip(*[self.play.step() for _ in range(steps)], strict=True))
        self.ours.extend(*columns)
        self.theirs.extend(*columns)

    @rule(kind=KINDS)
    def change_the_data(self, kind):
        self.play.kind = kind

    # Across such a gap, SB3 sums rewards, and with one array it takes `next_obs` from the new episode.
    @precondition(lambda self: self.variant not in ("n-step", "optimized"))
    @rule()
    def reset_the_environment(self):
        self.play.reset()

    @rule()
    def reset(self):
        self.ours.reset()
        self.theirs.reset()

    @rule()
    def pickle(self):
        self.ours = pickle.loads(pickle.dumps(self.ours))

    @precondition(lambda self: self.variant == "n-step")
    @rule(n_steps=st.sampled_from([2, 5]), gamma=st.sampled_from([0.5, 1.0]))
    def assign_n_steps_and_gamma(self, n_steps, gamma):
        for buffer in (self.ours, self.theirs):
            buffer.n_steps = n_steps
            buffer.gamma = gamma

    @precondition(lambda self: self.theirs.pos and not self.theirs.full)  # a copy begins at row 0
    @rule()
    def from_bank(self):
        self.ours = type(self.ours).from_bank(self.ours.bank)

    @rule()
    def snapshot(self):
        with tempfile.TemporaryDirectory() as folder:
            self.ours.save(Path(folder) / "buffer")
            self.ours = replaybank.load(Path(folder) / "buffer", "cpu")

    @precondition(lambda self: self.theirs.size())
    @rule(batch_size=st.sampled_from([1, 50]), seed=st.integers(0, 9))
    def sample(self, batch_size, seed):
        assert_same_samples(self.ours, self.theirs, batch_size, seed=seed)

    @invariant()
    def holds_the_same(self):
        ours, theirs, size = self.ours, self.theirs, self.theirs.size()
        assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, size)
        names = ["actions", "rewards", "dones", "timeouts", "observations", "next_observations"]
        for name in names[: -1 if self.variant == "optimized" else None]:
            a, b = getattr(ours, name), getattr(theirs, name)
            for x, y in zip(a.values(), b.values(), strict=True) if isinstance(b, dict) else [(a, b)]:
                assert_same(np.asarray(x[:size]), y[:size])


TestAgainstSB3 = AgainstSB3.TestCase
TestAgainstSB3.settings = settings(max_examples=120, stateful_step_count=20)
