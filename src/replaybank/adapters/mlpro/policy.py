"""An MLPro policy that converts states, actions and rewards, and leaves the rest to `StepAgent`."""

import io
from typing import Any

import numpy as np
from mlpro.bf.math import MSpace
from mlpro.bf.systems import Action, State
from mlpro.rl import Policy, Reward, SARSElement
from mlpro.wrappers import Wrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.her import HerReplayBuffer

from replaybank.adapters.mlpro.envs import DummyEnv
from replaybank.adapters.mlpro.fitting import fit_model, read_goal
from replaybank.adapters.mlpro.flags import with_flags
from replaybank.adapters.mlpro.spaces import action_offsets
from replaybank.agent import StepAgent
from replaybank.agent.schedules import refuse_schedules


class WrPolicySB32MLPro(Wrapper, Policy):
    """An SB3 algorithm as an MLPro policy. The attribute `sb3` holds the algorithm.

    :param p_sb3_policy: The algorithm: built on a `DummyEnv`, loaded from a file, or made with `env=None` and
        `_init_setup_model=False` to take its spaces from MLPro's.
    :param p_cycle_limit: The number of training cycles that its schedules span. It may be 0 if it has none.
    :param p_observation_space: MLPro's state space.
    :param p_action_space: MLPro's action space.
    :param p_ada: If False, the policy only acts, deterministically.
    :param p_visualize: Passed to MLPro.
    :param p_logging: MLPro's log level.
    :param p_num_envs: Must be 1, because an MLPro scenario has one environment.
    :param p_desired_goals: For HER, the state to reach. The achieved goal is the state itself.
    :raises ValueError: If a space cannot be converted, or does not match the model's, or if the model is
        to be trained and has a schedule, but `p_cycle_limit` is 0.

    Example::

        model = PPO("MlpPolicy", DummyEnv(states, actions))
        policy = WrPolicySB32MLPro(model, 10_000, states, actions)
    """

    C_TYPE = "SB3 policy"
    C_WRAPPED_PACKAGE = "stable_baselines3"

    def __init__(
        self,
        p_sb3_policy: BaseAlgorithm,
        p_cycle_limit: int | None,
        p_observation_space: MSpace,
        p_action_space: MSpace,
        p_ada: bool = True,
        p_visualize: bool = False,
        p_logging: Any = True,
        p_num_envs: int = 1,
        p_desired_goals: Any = None,
    ) -> None:
        if not isinstance(p_sb3_policy, BaseAlgorithm):
            raise TypeError(f"p_sb3_policy must be an SB3 algorithm, not {type(p_sb3_policy).__name__}.")
        if p_num_envs != 1:
            raise ValueError(
                f"p_num_envs is {p_num_envs}, but an MLPro scenario steps one environment. Pass 1, or drive "
                "a batch with replaybank.StepAgent."
            )
        self._goal = None if p_desired_goals is None else read_goal(p_desired_goals, p_observation_space)
        fit_model(p_sb3_policy, p_observation_space, p_action_space, has_goal=self._goal is not None)
        self.C_NAME = type(p_sb3_policy).__name__
        Policy.__init__(
            self,
            p_observation_space,
            p_action_space,
            p_buffer_size=0,
            p_ada=p_ada,
            p_visualize=p_visualize,
            p_logging=p_logging,
        )
        Wrapper.__init__(self, p_logging=p_logging)
        self.sb3 = p_sb3_policy
        self._offsets = action_offsets(p_action_space)
        self._cycle_limit = p_cycle_limit if p_cycle_limit and p_cycle_limit > 0 else None
        if p_ada:
            self._check_schedules()
        self._agent = StepAgent(self.sb3, self._cycle_limit, training=p_ada)
        self._trained_cycles = 0
        self._action: np.ndarray | None = None  # the last one chosen, until MLPro reports on it
        self._reached: np.ndarray | None = None  # the state that the last reported step led to

    def compute_action(self, p_obs: State) -> Action:
        values = np.array(p_obs.get_values(), dtype=float)
        if self._adaptivity and not self._agent.training:
            self._check_schedules()
        self._agent.training = bool(self._adaptivity)
        # MLPro flags nothing when it cuts an episode at p_cycles_per_epi_limit, and not every environment
        # flags its first state. So a jump in the state also starts an episode.
        reached = self._reached
        self._reached = None
        jumped = self._agent.training and (reached is None or not np.array_equal(values, reached))
        if with_flags(p_obs).get_initial() or jumped:
            self._agent.end_episode()
        self._action = np.ravel(self._agent.act(self._observation(values))) + self._offsets
        return Action(self.get_id(), self.get_action_space(), self._action.copy())

    def _adapt(self, p_sars_elem: SARSElement) -> bool:
        step = p_sars_elem.get_data()
        state = step["state_new"]
        if self._action is None or not np.array_equal(step["action"].get_sorted_values(), self._action):
            raise RuntimeError(
                "This step's action is not the one that compute_action() last returned. An SB3 policy adapts "
                "once to each of its own actions, and cannot learn from an action planner's."
            )
        # A timeout sets the terminal flag too. Success or breakage on the last cycle is still a real end.
        flags = with_flags(state)
        timeout = bool(flags.get_timeout())
        terminated = bool(flags.get_terminal() and (not timeout or flags.get_success() or flags.get_broken()))
        reached = np.array(state.get_values(), dtype=float)
        trained = self._agent.observe(
            self._observation(reached), self._reward(step["reward"]), terminated, timeout
        )
        self._action = None
        self._reached = reached
        self._trained_cycles += self._agent.training
        return trained

    def _check_schedules(self) -> None:
        if self._cycle_limit is None:
            refuse_schedules(self.sb3, "Build the policy with the cycles that you expect as p_cycle_limit.")

    def _observation(self, values: np.ndarray) -> Any:
        space: Any = self.sb3.observation_space
        if self._goal is None:
            return values.reshape(space.shape)
        parts = {"observation": values, "achieved_goal": values, "desired_goal": self._goal}
        return {key: part.reshape(space[key].shape) for key, part in parts.items()}

    def _reward(self, reward: Reward) -> float:
        if reward.get_type() == Reward.C_TYPE_EVERY_ACTION:
            raise ValueError("SB3 needs one reward a step. Use Reward.C_TYPE_OVERALL or C_TYPE_EVERY_AGENT.")
        return reward.get_agent_reward(self.get_id())

    def _reduce_state(self, p_state: dict, p_path: str, p_os_sep: str, p_filename_stub: str) -> None:
        # A model holds open log files, so it goes into MLPro's pickle in SB3's own format.
        archive = io.BytesIO()
        self.sb3.save(archive)
        model = self.sb3
        p_state["sb3"] = (
            type(model),
            archive.getvalue(),
            DummyEnv(model.observation_space, model.action_space),
            getattr(model, "replay_buffer", None),
        )
        p_state.update(_agent=None, _action=None, _reached=None)

    def _complete_state(self, p_path: str, p_os_sep: str, p_filename_stub: str) -> None:
        algorithm, archive, env, buffer = self.__dict__["sb3"]
        model = algorithm.load(io.BytesIO(archive), env=env)
        if buffer is not None:
            model.replay_buffer = buffer
            buffer.device = model.device
            if isinstance(buffer, HerReplayBuffer):
                buffer.set_env(model.get_env())
        self.sb3 = model
        remaining = self._cycle_limit and max(self._cycle_limit - self._trained_cycles, 1)
        # It starts training at its first action, so a scenario opens even if it can only act.
        self._agent = StepAgent(
            model, remaining, training=False, reset_num_timesteps=self._trained_cycles == 0
        )
