"""Train SB3's PPO inside an MLPro training run, and compare its score before and after.

The task is MLPro's own grid world: walk to the far corner, paying the distance to it at every step.
"""

import argparse

from mlpro.bf import Log
from mlpro.rl import Agent, RLScenario, RLTraining
from mlpro.rl.pool.envs.gridworld import GridWorld
from stable_baselines3 import PPO

from replaybank.adapters.mlpro import DummyEnv, WrPolicySB32MLPro


class GridScenario(RLScenario):
    C_NAME = "Grid"

    def _setup(self, p_mode, p_ada, p_visualize, p_logging):
        self._env = GridWorld(
            p_grid_size=(4, 4),
            p_random_start_position=False,
            p_random_goal_position=False,
            p_start_position=(0, 0),
            p_goal_position=(3, 3),
            p_max_step=20,
            p_action_type=GridWorld.C_ACTION_TYPE_DISC_2D,
            p_visualize=p_visualize,
            p_logging=p_logging,
        )
        states, actions = self._env.get_state_space(), self._env.get_action_space()
        model = PPO(
            "MlpPolicy", DummyEnv(states, actions), n_steps=128, learning_rate=3e-3, seed=0, device="cpu"
        )
        policy = WrPolicySB32MLPro(model, self._cycle_limit, states, actions, p_ada, p_visualize, p_logging)
        return Agent(policy, p_name="Walker", p_ada=p_ada, p_visualize=p_visualize, p_logging=p_logging)


def score(scenario):
    """The return of one episode, with learning switched off."""
    agent, env = scenario.get_agent(), scenario.get_env()
    agent.switch_adaptivity(False)
    env.reset(0)
    total = 0.0
    while not env.get_state().get_terminal():
        env.process_action(agent.compute_action(env.get_state()))
        total += env.compute_reward().get_overall_reward()
    agent.switch_adaptivity(True)
    return total


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=2048)
    training = RLTraining(
        p_scenario_cls=GridScenario,
        p_cycle_limit=parser.parse_args(argv).cycles,
        p_cycles_per_epi_limit=20,
        p_visualize=False,
        p_logging=Log.C_LOG_NOTHING,
    )
    before = score(training.get_scenario())
    training.run()
    after = score(training.get_scenario())
    print(f"Score before training: {before:.1f}\nScore after training: {after:.1f}")
    return before, after


if __name__ == "__main__":
    main()
