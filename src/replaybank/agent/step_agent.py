"""`StepAgent`: the order of calls, and the choice between training and only acting."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import Autoreset
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from replaybank._arguments import whole_number
from replaybank.agent.batches import Outcome, read_observations, read_outcome
from replaybank.agent.episodes import EpisodeStats
from replaybank.agent.learners import Learner, learner_class
from replaybank.agent.schedules import refuse_schedules
from replaybank.collection.step import Observations
from replaybank.envs.batches import copy_row


class StepAgent:
    """Lets your loop drive an SB3 algorithm, which stores and trains exactly as it would in `learn()`.

    Call `act`, step your environment, then call `observe`. The agent never steps the model's environment.

    The schedules are DQN's exploration rate, the `beta` of prioritized replay, and a learning rate or clip
    range that changes. After `total_timesteps` they keep their final values. A recurrent policy that only
    acts needs `observe` or `end_episode` to know when to clear its state.

    :param model: An SB3 or sb3-contrib algorithm.
    :param total_timesteps: The number of steps that schedules span. Only a model that has none, or that
        only acts, can do without it.
    :param training: If False, the agent only acts and needs no `observe`. You can set it at any time.
    :param deterministic: Whether actions are deterministic while not training.
    :param reset_num_timesteps: As in `learn()`: False continues from the model's step count.
    :param log_interval: As in `learn()`: episodes (off-policy) or rollouts (on-policy) between log entries.
    :raises TypeError: If the model is to be trained but has a `collect_rollouts` of its own.
    :raises ValueError: If the model is to be trained and has a schedule, but `total_timesteps` is None.

    Example::

        agent = StepAgent(model, total_timesteps=100_000)
        cartpole = gym.make("CartPole-v1")
        obs, _ = cartpole.reset()
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        total_timesteps: int | None = None,
        *,
        training: bool = True,
        deterministic: bool = True,
        reset_num_timesteps: bool = True,
        log_interval: int | None = None,
    ) -> None:
        if not isinstance(model, BaseAlgorithm):
            raise TypeError(f"model must be an SB3 algorithm, such as DQN(...), not {type(model).__name__}.")
        if not hasattr(model, "policy"):
            raise ValueError(
                "The model has no networks yet. Build it with an environment that has its spaces."
            )
        self.model = model
        self.training = training
        self.deterministic = deterministic
        self._total = None if total_timesteps is None else whole_number("total_timesteps", total_timesteps, 1)
        self._log_interval = None if log_interval is None else whole_number("log_interval", log_interval, 1)
        if training:
            self._check_trainable()
        self._reset_num_timesteps = reset_num_timesteps
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        # Made at the first training step, so that an agent that only acts leaves the model alone.
        self._learner: Learner | None = None
        self._stats = EpisodeStats(model.n_envs)
        self._awaited: int | None = None  # the batch size of an action that has had no `observe` yet
        self._storing = False  # whether the last action was a training step
        self._last: Outcome | None = None  # the last step stored, while its episodes may go on
        self._needs_reset = np.zeros(0, dtype=int)
        vector = getattr(model.env, "unwrapped", None)
        self._has_autoreset = isinstance(vector, DummyVecEnv) and any(vector.env_is_wrapped(Autoreset))
        # A recurrent policy's memory while only acting.
        self._memory: Any = None
        self._episode_starts: np.ndarray | None = None

    @property
    def finished(self) -> bool:
        """Whether `learn(total_timesteps)` would have returned by now. The agent can still continue."""
        return self._learner is not None and self._learner.finished

    def act(self, obs: Any, *, action_masks: np.ndarray | None = None) -> Any:
        """Choose an action.

        :param obs: One observation, or a batch. While training, a batch has the model's `n_envs` rows.
        :param action_masks: The valid actions, for MaskablePPO.
        :returns: One action, or a batch of them.
        :raises ValueError: If `obs` does not fit the model's observation space.
        :raises RuntimeError: If the agent is training and the last action has had no `observe`.

        Example::

            action = agent.act(obs)
        """
        if self.training and self._storing and self._awaited is not None:
            raise RuntimeError(
                "act() was called twice in a row. Report the last action's outcome with observe(), drop it "
                "with end_episode(), or set training=False to only act."
            )
        if action_masks is not None and not self._takes_masks:
            raise ValueError(f"{type(self.model).__name__} cannot use action_masks. Use MaskablePPO.")
        batch, size = read_observations(obs, self.model.observation_space, "obs")
        n_envs = size or 1
        masks = None if action_masks is None else np.array(action_masks).reshape(n_envs, -1)
        if self.training != self._storing:
            self.end_episode()
        actions = (
            self._explore(batch, n_envs, masks) if self.training else self._predict(batch, n_envs, masks)
        )
        self._storing = self.training
        self._awaited = n_envs
        actions = np.array(actions)  # the caller may write to it
        return actions[0] if size is None else actions

    def observe(self, next_obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any = None) -> bool:
        """Report the result of the last action, and train if it is time to.

        :param next_obs: The next observation. Where an episode ended it is the last one, unless `info` holds
            that as `terminal_observation` (SB3) or `final_obs` (Gymnasium).
        :param reward: One reward for each environment.
        :param terminated: Whether each episode ended, or an SB3 `VecEnv`'s `dones`.
        :param truncated: Whether each episode timed out. With an SB3 `VecEnv`, pass False.
        :param info: One dict, a list of them, or a Gymnasium vector's info.
        :returns: Whether the model trained.
        :raises ValueError: If an argument has the wrong shape. Nothing is stored, so you can call again.
        :raises RuntimeError: If `act` was not called first.

        Example::

            trained = agent.observe(*cartpole.step(action))
        """
        if self._awaited is None:
            raise RuntimeError(
                "observe() has no action to report on. Call act() first, once for each observe()."
            )
        space = self.model.observation_space
        outcome = read_outcome(next_obs, reward, terminated, truncated, info, space, self._awaited)
        if not (self.training and self._storing):
            self._episode_starts = outcome.dones
            self._awaited = None
            self._cut()
            return False
        assert self._learner is not None
        self._check_normalization(outcome.rewards)
        self._last = outcome
        self._awaited = None
        self._needs_reset = np.flatnonzero(outcome.dones & self._resets_late(reward, info))
        self._stats.count(outcome)
        return self._learner.observe(outcome)

    def end_episode(self) -> None:
        """Call this when your loop resets without having passed `terminated` or `truncated` to `observe`.

        The episodes in progress count as timeouts, and an action that has had no `observe` is dropped.
        """
        self._awaited = self._memory = self._episode_starts = None
        self._cut()

    def _cut(self) -> None:
        last = self._last
        self._last = None
        if self._learner is not None and last is not None and not last.dones.all():
            self._learner.log_episodes(self._stats.cut())
            self._learner.cut(last)

    def _explore(self, obs: Observations, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        if n_envs != self.model.n_envs:
            raise ValueError(
                f"obs is for {n_envs} environments, but the model was built for {self.model.n_envs}, and its "
                f"buffer has a column for each. Build or load it with {n_envs}."
            )
        self._check_reset(obs)
        self._check_normalization()
        if self._learner is None:
            self._check_trainable()
            self._learner = learner_class(self.model)(
                self.model, self._total, self._reset_num_timesteps, self._log_interval
            )
        return self._learner.act(obs, masks)

    def _predict(self, obs: Observations, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        if self._memory is not None and self._memory[0].shape[1] != n_envs:
            raise ValueError("The batch size changed while the policy holds state. Call end_episode() first.")
        starts = None if self._memory is None else self._episode_starts
        options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
        actions, self._memory = self.model.predict(
            obs, state=self._memory, episode_start=starts, deterministic=self.deterministic, **options
        )
        self._episode_starts = None
        return actions

    def _check_trainable(self) -> None:
        learner_class(self.model)
        if self._total is None:
            refuse_schedules(self.model, "Pass total_timesteps, or training=False to only act.")

    def _resets_late(self, reward: Any, info: Any) -> bool:
        """Whether the loop's environment may use a step of its own to reset a finished episode."""
        if np.ndim(reward) > 0:
            return isinstance(info, Mapping) and not info.keys() & {"final_obs", "terminal_observation"}
        return self._has_autoreset

    def _check_reset(self, obs: Observations) -> None:
        last = self._last
        if last is not None and any(
            data_equivalence(copy_row(obs, env), copy_row(last.reached, env), exact=True)
            for env in self._needs_reset
        ):
            raise ValueError(
                "obs is the last observation of a finished episode, so the next step would join two "
                "episodes. Build a Gymnasium vector with AutoresetMode.SAME_STEP. Reset a single "
                "environment yourself, with no Autoreset wrapper."
            )

    def _check_normalization(self, rewards: np.ndarray | None = None) -> None:
        """The raw data for the buffer comes from the model's `VecNormalize`, so it must be the one in use."""
        normalize = self.model.get_vec_normalize_env()
        if normalize is None:
            return
        if rewards is None:
            in_use = "old_obs" in vars(normalize)
        else:
            in_use = np.array_equal(normalize.normalize_reward(normalize.get_original_reward()), rewards)
        if not in_use:
            raise ValueError(
                "The model was built on a VecNormalize, but this step did not come through it. Step "
                "model.get_env(), or build the model without VecNormalize and normalise in your own loop."
            )
