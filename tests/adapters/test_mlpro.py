"""Real MLPro training runs."""

import runpy
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from mlpro.bf import Log
from mlpro.rl import Agent, RLScenario, RLTraining
from mlpro.rl.pool.envs.gridworld import GridWorld
from mlpro_int_gymnasium.wrappers import WrEnvGYM2MLPro
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer

import replaybank
from replaybank.adapters.mlpro import WrPolicySB32MLPro

QUIET = {"p_visualize": False, "p_logging": Log.C_LOG_NOTHING}
CYCLES = 48


def grid(discrete):
    return GridWorld(p_grid_size=(4, 4), p_max_step=8, p_action_type=int(discrete), **QUIET)


def pendulum(limit=200):
    return WrEnvGYM2MLPro(gym.make("Pendulum-v1", max_episode_steps=limit), **QUIET)


def unbuilt(algorithm, policy="MlpPolicy", env=None, **options):
    small = {
        PPO: {"n_steps": 16, "batch_size": 8, "n_epochs": 1},
        A2C: {"n_steps": 4},
    }.get(algorithm, {"buffer_size": 100, "learning_starts": 16, "batch_size": 8, "train_freq": 4})
    options = small | {"policy_kwargs": {"net_arch": [8]}, "seed": 0} | options
    return algorithm(policy, env, _init_setup_model=env is not None, **options)


class Scenario(RLScenario):
    C_NAME = "Test"
    parts = None

    def _setup(self, p_mode, p_ada, p_visualize, p_logging):
        self._env, policy = self.parts
        return Agent(policy, p_ada=policy._adaptivity, **QUIET)


def train(model, env, episode_limit=100, copy_space=False, run=None, **options):
    states = env.get_state_space().copy() if copy_space else env.get_state_space()
    policy = WrPolicySB32MLPro(model, CYCLES, states, env.get_action_space(), **QUIET, **options)
    Scenario.parts = env, policy
    training = RLTraining(
        p_scenario_cls=Scenario,
        p_cycle_limit=CYCLES,
        p_cycles_per_epi_limit=episode_limit,
        **QUIET,
        **run or {},
    )
    return training.run()


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "discrete", "updates"),
    [(PPO, True, 3), (PPO, False, 3), (A2C, True, 12), (A2C, False, 12), (DQN, True, 8), (SAC, False, 8)],
)
def test_training_runs(algorithm, discrete, updates, ours):
    kind = "replay" if algorithm in (DQN, SAC) else "rollout"
    options = {f"{kind}_buffer_class": getattr(replaybank, f"Compressed{kind.title()}Buffer")} if ours else {}
    model = unbuilt(algorithm, **options)
    assert train(model, grid(discrete)).num_adaptations == updates
    assert (model.num_timesteps, model._n_updates) == (CYCLES, updates)


@pytest.mark.parametrize("ours", [False, True])
def test_her_relabels_within_episodes_that_carry_no_flag(ours):
    cls = replaybank.CompressedHerReplayBuffer if ours else HerReplayBuffer
    model = unbuilt(SAC, "MultiInputPolicy", replay_buffer_class=cls)
    assert train(model, pendulum(), episode_limit=5, p_desired_goals=[1, 0, 0]).num_adaptations == 8
    buffer = model.replay_buffer
    assert set(buffer.ep_length[:45, 0]) == {5}
    assert buffer.observations["desired_goal"][7, 0].tolist() == [1, 0, 0]
    batch = buffer.sample(200)
    reached = (batch.next_observations["achieved_goal"] == batch.observations["desired_goal"]).all(dim=1)
    assert reached.any() and not batch.rewards[reached].any() and not batch.dones.any()


class EpisodeSeeds(gym.Wrapper):
    """Seeds each episode with its number, as MLPro's training does."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return self.env.reset(seed=self.episodes - 1)


@pytest.mark.parametrize("ending", ["timeout", "no flag", "no flag, copied space"])
@pytest.mark.parametrize(("algorithm", "options"), [(A2C, {}), (SAC, {"n_steps": 3})])
def test_the_weights_are_those_of_learn_however_episodes_are_cut(algorithm, options, ending):
    env = EpisodeSeeds(gym.make("Pendulum-v1", max_episode_steps=7))
    oracle = unbuilt(algorithm, env=env, **options).learn(CYCLES)
    model = unbuilt(algorithm, **options)
    if ending == "timeout":
        train(model, pendulum(7))
    else:
        train(model, pendulum(), episode_limit=7, copy_space="copied" in ending)
    torch.testing.assert_close(model.policy.state_dict(), oracle.policy.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("copy_space", [False, True])
def test_a_real_end_is_no_timeout(copy_space):
    model = unbuilt(DQN)
    episodes = train(model, grid(True), copy_space=copy_space).num_episodes
    assert model.replay_buffer.dones.sum() == episodes > 0
    assert not model.replay_buffer.timeouts.any()


def test_without_adaptivity_it_only_acts():
    model = unbuilt(DQN)
    assert train(model, grid(True), p_ada=False).num_adaptations == 0
    assert model.replay_buffer.pos == model.num_timesteps == 0


def test_a_schedule_needs_a_cycle_limit_only_to_train():
    env = grid(True)
    both = env.get_state_space(), env.get_action_space()
    with pytest.raises(ValueError, match=r"exploration rate.*p_cycle_limit"):
        WrPolicySB32MLPro(unbuilt(DQN), 0, *both, **QUIET)
    policy = WrPolicySB32MLPro(unbuilt(DQN), 0, *both, p_ada=False, **QUIET)
    env.reset(0)
    policy.compute_action(env.get_state())
    policy.switch_adaptivity(True)
    with pytest.raises(ValueError, match=r"exploration rate.*p_cycle_limit"):
        policy.compute_action(env.get_state())


def test_evaluation_periods_are_not_stored():
    model = unbuilt(DQN)
    results = train(model, grid(True), episode_limit=5, run={"p_eval_frequency": 2, "p_eval_grp_size": 1})
    assert results.num_cycles_eval > 0
    assert model.replay_buffer.pos == CYCLES


def test_a_saved_scenario_loads_and_trains_on(tmp_path):
    model = unbuilt(SAC, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    train(model, grid(False), run={"p_path": str(tmp_path)}, p_desired_goals=0)
    (file,) = tmp_path.glob("*/scenario/*.pkl")
    scenario = Scenario.load(str(file.parent), file.name)
    loaded = scenario.get_agent()._policy.sb3
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    scenario.reset(0)
    for _ in range(4):
        scenario.run_cycle()
    assert (loaded.num_timesteps, loaded.replay_buffer.pos) == (CYCLES + 4, CYCLES + 4)
    assert loaded._n_updates == model._n_updates + 1


def test_the_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/mlpro_training.py"))
    before, after = example["main"](["--cycles", "1024"])
    # The shortest walks score between -10 and -12.
    assert before < -40 and after > -13
