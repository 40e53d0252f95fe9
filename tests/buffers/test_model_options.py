"""A buffer takes `n_steps` and `gamma` from the model that builds it."""

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback

import replaybank
from replaybank import Bank, CompressedReplayBuffer
from tests.test_same_weights import FRUGAL, WRAPS, assert_same_weights, off_policy, resumed

# SB3 says this of every buffer class but its own.
pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, SAC, TD3, TQC])
def test_training_ends_as_with_sb3s_own_choice_of_buffer(algorithm):
    assert_same_weights(
        lambda ours: off_policy(algorithm, ours, n_envs=2, n_steps=3, gamma=0.9),
        lambda model: model.learn(72),
    )


@pytest.mark.parametrize("is_assigned", [False, True])
def test_n_steps_that_the_buffer_is_given_sums_with_the_models_gamma(is_assigned):
    def make(ours):
        if not ours:
            return off_policy(DQN, False, n_steps=3, gamma=0.9)
        model = off_policy(DQN, True, gamma=0.9, replay_buffer_kwargs={} if is_assigned else {"n_steps": 3})
        if is_assigned:
            model.replay_buffer.n_steps = 3
        return model

    assert_same_weights(make, lambda model: model.learn(WRAPS))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"gamma": 0.5}, (3, 0.5)),
        ({"gamma": 0}, (3, 0)),
        ({"n_steps": 1}, (1, 0.9)),
        ({"n_steps": None, "gamma": None}, (3, 0.9)),
    ],
)
def test_the_buffers_own_values_come_first(own, expected):
    buffer = off_policy(DQN, True, n_steps=3, gamma=0.9, replay_buffer_kwargs=own).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == expected


class Subclass(CompressedReplayBuffer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)


def test_subclasses_dict_buffers_and_our_own_algorithms_take_them_too():
    for model in (
        off_policy(DQN, True, n_steps=3, replay_buffer_class=Subclass),
        off_policy(DQN, True, n_steps=3, keyed=True),
        off_policy(replaybank.PrioritizedDQN, False, n_steps=3),
    ):
        batch = model.learn(24).replay_buffer.sample(50)
        assert batch.discounts.min().item() == pytest.approx(0.9**3)


def test_a_loaded_model_builds_its_buffer_with_the_values_that_it_is_given(tmp_path):
    off_policy(DQN, True, n_steps=3).save(tmp_path / "model")
    for given, expected in [({}, (3, 0.9)), ({"n_steps": 1, "gamma": 0.5}, (1, 0.5))]:
        buffer = DQN.load(tmp_path / "model", **given).replay_buffer
        assert (buffer.n_steps, buffer.gamma) == expected


def test_they_outlast_saving_and_loading(tmp_path):
    loaded = resumed(off_policy(DQN, True, n_steps=3), tmp_path).replay_buffer
    assert (loaded.n_steps, loaded.gamma, loaded.bank.gamma) == (3, 0.9, 0.9)


def test_a_buffer_that_no_model_builds_has_the_defaults():
    class Building(BaseCallback):
        def _on_step(self):
            built.append(CompressedReplayBuffer(4, spaces.Discrete(2), spaces.Discrete(2)))
            return False

    built = []
    off_policy(DQN, True, n_steps=3).learn(1, Building())
    assert (built[0].n_steps, built[0].gamma, built[0].bank.gamma) == (1, 0.99, 0.99)


def test_what_cannot_sum_rewards_refuses_the_models_n_steps():
    with pytest.raises(ValueError, match="n_steps above 1"):
        off_policy(DQN, True, n_steps=3, **FRUGAL)
    with pytest.raises(ValueError, match="Leave out n_steps"):
        off_policy(DQN, True, n_steps=3, keyed=True, replay_buffer_class=replaybank.CompressedHerReplayBuffer)


@pytest.mark.parametrize("way", ["built", "from_sb3", "from_bank", "resized"])
def test_a_buffer_that_is_handed_to_a_model_sums_with_its_gamma(way):
    def make(ours):
        model = off_policy(DQN, False, n_steps=1 if ours else 3, gamma=0.9)
        both = model.observation_space, model.action_space
        if ours:
            model.replay_buffer = {
                "built": lambda: CompressedReplayBuffer(36, *both, "cpu", n_steps=3),
                "from_sb3": lambda: replaybank.from_sb3(model.replay_buffer, n_steps=3),
                "from_bank": lambda: CompressedReplayBuffer.from_bank(
                    Bank(36, *both), device="cpu", n_steps=3
                ),
                "resized": lambda: CompressedReplayBuffer.from_bank(
                    CompressedReplayBuffer(9, *both, "cpu", n_steps=3).bank, buffer_size=36
                ),
            }[way]()
        return model

    assert_same_weights(make, lambda model: model.learn(48))


def test_one_that_was_given_a_gamma_keeps_it():
    model = off_policy(DQN, False, gamma=0.9)
    given, assigned = (replaybank.from_sb3(model.replay_buffer, n_steps=3, gamma=x) for x in (0.99, None))
    assigned.gamma = 0.99
    for model.replay_buffer in (given, assigned, CompressedReplayBuffer.from_bank(given.bank)):
        assert model.learn(24).replay_buffer.gamma == 0.99


@pytest.mark.parametrize(("name", "value"), [("n_steps", 3), ("handle_timeout_termination", True)])
def test_optimize_memory_usage_refuses_what_is_assigned_as_what_is_given(name, value):
    buffer = off_policy(DQN, True, **FRUGAL).replay_buffer
    with pytest.raises(ValueError, match=f"cannot be combined with {name}"):
        setattr(buffer, name, value)
    assert (buffer.n_steps, buffer.handle_timeout_termination) == (1, False)


def test_her_refuses_n_steps_that_is_assigned():
    model = off_policy(DQN, True, keyed=True, replay_buffer_class=replaybank.CompressedHerReplayBuffer)
    with pytest.raises(ValueError, match="Leave out n_steps"):
        model.replay_buffer.n_steps = 3
    assert model.replay_buffer.n_steps == 1


def test_the_bank_has_the_buffers_gamma(tmp_path):
    buffer = off_policy(DQN, True, gamma=0.9).learn(24).replay_buffer
    assert buffer.bank.sample(32).discount.max() == np.float32(0.9)
    buffer.gamma = 0.5
    with pytest.raises(ValueError, match=r"Set buffer\.gamma"):
        buffer.bank.gamma = 0.25
    buffer.save(tmp_path / "saved")
    loaded = replaybank.load(tmp_path / "saved")
    for bank in (buffer.bank, buffer.bank.copy(), loaded.bank, Bank.load(tmp_path / "saved")):
        assert bank.sample(32).discount.max() == 0.5
