import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import PrioritizedDQN, StepAgent
from tests.scripted import Counter, Goals, Picture, vector

OBS = np.zeros(3, np.float32)


def dqn(env=None, policy="MlpPolicy", **options):
    options = {"buffer_size": 50, "learning_starts": 4, "batch_size": 2, "train_freq": 3} | options
    return DQN(policy, env or Counter(), policy_kwargs={"net_arch": [4]}, seed=0, **options)


def step(agent, obs=OBS):
    agent.act(obs)
    return agent.observe(obs, 1.0, False, False)


def test_observe_says_when_it_trained_and_the_models_environment_is_untouched():
    game = Counter()
    agent = StepAgent(dqn(game), 100)
    assert [t for t in range(1, 13) if step(agent)] == [6, 9, 12]
    assert game.episode == -1


def test_calls_out_of_order():
    agent = StepAgent(dqn(), 100)
    with pytest.raises(RuntimeError, match=r"Call act\(\) first"):
        agent.observe(OBS, 0, False, False)
    agent.act(OBS)
    with pytest.raises(RuntimeError, match="twice"):
        agent.act(OBS)
    agent.end_episode()
    step(agent)
    with pytest.raises(RuntimeError, match=r"Call act\(\) first"):
        agent.observe(OBS, 0, False, False)
    assert agent.model.replay_buffer.pos == 1


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ((np.zeros(4), 0, False, False), r"shape \(4,\)"),
        ((np.zeros((2, 3)), 0, False, False), "for 2 environments"),
        (((OBS, {}), 0, False, False), "Unpack it"),
        ((OBS, [1, 2], False, False), "reward must hold"),
        ((OBS, np.nan, False, False), "finite"),
        ((OBS, 0, False, {}), "truncated must hold"),
        ((OBS, 0, False, False, [{}, {}]), "info must hold"),
    ],
)
def test_a_bad_outcome_changes_nothing_and_can_be_corrected(outcome, message):
    agent = StepAgent(dqn(), 100)
    agent.act(OBS)
    with pytest.raises(ValueError, match=message):
        agent.observe(*outcome)
    agent.observe(OBS, 0, False, False)
    assert agent.model.num_timesteps == agent.model.replay_buffer.pos == 1


def test_bad_observations():
    with pytest.raises(ValueError, match="lose data"):
        StepAgent(dqn(Picture()), 9).act(np.full((6, 8, 1), 0.5))
    with pytest.raises(ValueError, match="dict with the keys"):
        StepAgent(dqn(Goals(), "MultiInputPolicy"), 9).act({"observation": OBS})
    with pytest.raises(ValueError, match="built for 1"):
        StepAgent(dqn(), 9).act(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="cannot use action_masks"):
        StepAgent(dqn(), 9).act(OBS, action_masks=np.ones(3))


def test_the_caller_may_reuse_its_arrays():
    agent = StepAgent(dqn(), 100)
    obs, info = np.ones((1, 3), np.float32), {}
    action = agent.act(obs)
    taken = action.item()
    obs[:], action[:] = 2, 99
    agent.observe(obs, 0, True, False, info)
    buffer = agent.model.replay_buffer
    assert (buffer.observations[0, 0, 0], buffer.next_observations[0, 0, 0]) == (1, 2)
    assert buffer.actions[0].item() == taken and info == {}


def test_only_acting_takes_any_batch_and_leaves_the_model_alone(tmp_path):
    dqn().learn(9).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model")
    agent = StepAgent(model, training=False)
    batch = np.random.default_rng(0).uniform(0, 9, (20, 3))
    np.testing.assert_array_equal(agent.act(batch), model.predict(batch, deterministic=True)[0])
    assert not any(step(agent) for _ in range(10))
    assert (model.num_timesteps, model.replay_buffer.pos) == (9, 0)


def test_only_acting_carries_recurrent_state_through_an_episode():
    game = Counter(action_space=spaces.Box(-5, 5, (1,)))
    model = RecurrentPPO("MlpLstmPolicy", game, seed=0, policy_kwargs={"lstm_hidden_size": 4, "net_arch": []})
    agent = StepAgent(model, training=False)
    first, second = agent.act(OBS + 1), agent.act(OBS + 1)
    agent.observe(OBS, 0, True, False)
    assert second != first == agent.act(OBS + 1)


def test_a_pause_in_training_is_a_gap_in_the_buffer():
    agent = StepAgent(dqn(n_steps=3), 100)
    for agent.training in (True, True, False, False, True):
        step(agent)
    buffer = agent.model.replay_buffer
    assert buffer.timeouts[: buffer.pos, 0].tolist() == [0, 1, 0]


def test_a_loaded_model_carries_on_and_learn_works_afterwards(tmp_path):
    dqn().learn(9).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model")
    agent = StepAgent(model, 3, reset_num_timesteps=False)
    assert [step(agent) for _ in range(3)] == [False, False, True]
    assert agent.finished and model.num_timesteps == 12
    model.set_env(Counter(name=5), force_reset=False)
    model.learn(3, reset_num_timesteps=False)
    assert model.replay_buffer.observations[3, 0].tolist() == [5, 0, 0]


def test_schedules_stop_at_their_end():
    model = A2C("MlpPolicy", Counter(), learning_rate=lambda progress: 0.1 * progress + 0.01)
    agent = StepAgent(model, 10)
    for _ in range(30):
        step(agent)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.01


def warm_up_and_decay(progress):
    return 1e-3 * progress * (1 - progress)


@pytest.mark.parametrize(
    ("algorithm", "options", "name"),
    [
        (DQN, {"buffer_size": 9}, "exploration rate"),
        (A2C, {"learning_rate": warm_up_and_decay}, "learning_rate"),
        (PPO, {"clip_range": lambda progress: progress}, "clip_range"),
        (PPO, {"clip_range_vf": lambda progress: progress}, "clip_range_vf"),
        (PrioritizedDQN, {"buffer_size": 9, "exploration_final_eps": 1.0}, "beta"),
    ],
)
def test_a_schedule_without_a_total_is_refused(algorithm, options, name):
    model = algorithm("MlpPolicy", Counter(), **options)
    with pytest.raises(ValueError, match=f"schedule for its {name},.*total_timesteps"):
        StepAgent(model)
    agent = StepAgent(model, training=False)
    step(agent)
    agent.training = True
    with pytest.raises(ValueError, match=f"schedule for its {name},"):
        agent.act(OBS)
    assert model.num_timesteps == 0


def test_a_model_without_schedules_needs_no_total():
    constant = dqn(exploration_initial_eps=0.1, exploration_final_eps=0.1)
    for model in (A2C("MlpPolicy", Counter()), constant):
        agent = StepAgent(model)
        assert any(step(agent) for _ in range(6)) and not agent.finished


def test_a_vector_environment_that_resets_late_is_refused():
    agent = StepAgent(dqn(vector(Counter(), Counter())), 100)
    env = gym.vector.SyncVectorEnv([Counter] * 2)
    obs, _ = env.reset()
    for _ in range(5):
        obs, *results = env.step(agent.act(obs))
        agent.observe(obs, *results)
    with pytest.raises(ValueError, match="SAME_STEP"):
        agent.act(obs)


def test_the_reset_step_of_an_autoreset_wrapper_is_refused():
    env = gym.wrappers.Autoreset(Counter())
    agent = StepAgent(dqn(env), 100)
    obs, _ = env.reset()
    for _ in range(5):
        obs, *results = env.step(agent.act(obs))
        agent.observe(obs, *results)
    with pytest.raises(ValueError, match="no Autoreset wrapper"):
        agent.act(obs)
    agent.act(env.reset()[0])


def test_steps_that_bypass_the_models_vecnormalize_are_refused():
    env = VecNormalize(vector(Counter()))
    env.reset()
    with pytest.raises(ValueError, match="did not come through it"):
        step(StepAgent(dqn(env), 100))
    with pytest.raises(ValueError, match="did not come through it"):
        step(StepAgent(dqn(VecNormalize(vector(Counter()))), 100))


def test_models_that_cannot_be_driven():
    with pytest.raises(TypeError, match="ARS collects experience in its own way"):
        StepAgent(ARS("LinearPolicy", Counter()))
    with pytest.raises(ValueError, match="no networks"):
        StepAgent(DQN("MlpPolicy", None, _init_setup_model=False))
    with pytest.raises(ValueError, match="total_timesteps"):
        StepAgent(dqn(), 0)


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/step_agent.py"))["main"](["--steps", "256"])
    assert "after 256 steps" in capsys.readouterr().out
