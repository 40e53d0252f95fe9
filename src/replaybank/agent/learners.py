"""SB3's `learn()` and `collect_rollouts()`, split in two at `env.step`.

This file holds `StepAgent`'s uses of SB3's private methods and attributes. Each class repeats one SB3 loop
in the same order, so that it draws the same random numbers and reaches the same weights.
"""

import inspect
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import obs_as_tensor, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from replaybank.agent.batches import Outcome
from replaybank.collection import mark_gap
from replaybank.collection.action_scale import note_scale
from replaybank.collection.step import Observations
from replaybank.schema.tree import mapped


def build_networks(model: Any, env: VecEnv) -> None:
    """Finish a model made with `_init_setup_model=False`, on `env` if it has none."""
    if model.env is None:
        model.env = env
        model.n_envs = env.num_envs
        model.observation_space = env.observation_space
        model.action_space = env.action_space
    model._setup_model()


def _default_log_interval(model: Any) -> int:
    """The default in the signature of the nearest `learn` that has a `log_interval` parameter."""
    learns = (
        inspect.signature(vars(cls)["learn"]).parameters
        for cls in type(model).__mro__
        if "learn" in vars(cls)
    )
    return next(filter(None, (each["log_interval"].default for each in learns if "log_interval" in each)))


class Learner:
    """What all algorithms share: the set-up, the count of steps, and the schedules."""

    def __init__(
        self, model: Any, total_timesteps: int | None, reset: bool, log_interval: int | None
    ) -> None:
        self.model = model
        self.log_interval = log_interval or _default_log_interval(model)
        self.rollout_steps = 0
        # `_setup_learn` resets the model's environment, which may be missing, or a robot.
        env = model.env
        normalize = model._vec_normalize_env
        model.env = SimpleNamespace(num_envs=model.n_envs, reset=lambda: None)
        model._vec_normalize_env = None
        model._last_obs = None
        try:
            total, _ = model._setup_learn(total_timesteps or 0, None, reset, type(model).__name__)
        finally:
            model.env = env
            model._vec_normalize_env = normalize
        self.total = None if total_timesteps is None else total

    @property
    def finished(self) -> bool:
        """Whether `learn()` would have returned: it only stops between rollouts."""
        return self.total is not None and self._rollout_start() >= self.total

    def act(self, obs: Observations, masks: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def observe(self, outcome: Outcome) -> bool:
        raise NotImplementedError

    def cut(self, last: Outcome) -> None:
        """Treat the step already observed as a timeout, wherever it ended no episode."""
        raise NotImplementedError

    def log_episodes(self, infos: list[dict[str, Any]]) -> None:
        self.model._update_info_buffer(infos)

    def _rollout_start(self) -> int:
        return self.model.num_timesteps - self.rollout_steps * self.model.n_envs

    def _prepare(self, explorer: Any) -> None:
        model = self.model
        model.policy.set_training_mode(False)
        if model.use_sde and self.rollout_steps == 0:
            explorer.reset_noise(model.n_envs)
        if model.use_sde and model.sde_sample_freq > 0 and self.rollout_steps % model.sde_sample_freq == 0:
            explorer.reset_noise(model.n_envs)

    def _count(self, outcome: Outcome) -> None:
        self.model.num_timesteps += self.model.n_envs
        self.rollout_steps += 1
        self.model._update_info_buffer(outcome.infos, outcome.dones)

    def _advance_schedules(self) -> None:
        if self.total is not None:
            # Where `learn()` would have stopped, schedules keep their final values.
            steps = self.total if self.finished else self.model.num_timesteps
            self.model._update_current_progress_remaining(steps, self.total)


class OffPolicyLearner(Learner):
    """`OffPolicyAlgorithm`: DQN, SAC, TD3 and similar algorithms, with or without HER."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rollout_episodes = 0
        if self.model.n_envs > 1 and self.model.train_freq.unit.value == "episode":
            raise ValueError("A train_freq in episodes needs one environment. Give it in steps.")
        note_scale(self.model.replay_buffer, True)
        mark_gap(self.model.replay_buffer)

    def act(self, obs: Observations, masks: np.ndarray | None) -> np.ndarray:
        model = self.model
        self._prepare(getattr(model, "actor", None))
        self._obs = model._last_obs = obs
        if model._vec_normalize_env is not None:
            model._last_original_obs = model._vec_normalize_env.get_original_obs()
        actions, self._stored_actions = model._sample_action(
            model.learning_starts, model.action_noise, model.n_envs
        )
        model._last_obs = None
        return actions

    def observe(self, outcome: Outcome) -> bool:
        model = self.model
        self._count(outcome)
        model._last_obs = self._obs
        model._store_transition(
            model.replay_buffer,
            self._stored_actions,
            outcome.reached,
            outcome.rewards,
            outcome.dones,
            outcome.infos,
        )
        # A later `learn()` must reset its environment, and not continue from the caller's observation.
        model._last_obs = None
        return self._finish_step(outcome.dones) and self._train()

    def _finish_step(self, dones: np.ndarray) -> bool:
        """What SB3 does after it has stored a step. Returns whether the rollout is complete."""
        self._advance_schedules()
        self.model._on_step()
        self._end_episodes(dones)
        return not should_collect_more_steps(self.model.train_freq, self.rollout_steps, self.rollout_episodes)

    def _train(self) -> bool:
        """End the rollout. Returns whether any gradient step was due."""
        model = self.model
        transitions = self.rollout_steps * self.model.n_envs
        self.rollout_steps = self.rollout_episodes = 0
        steps = self._gradient_steps(transitions) if model.num_timesteps > model.learning_starts else 0
        if steps:
            model.train(batch_size=model.batch_size, gradient_steps=steps)
        return steps > 0

    def _gradient_steps(self, transitions: int) -> int:
        return self.model.gradient_steps if self.model.gradient_steps >= 0 else transitions

    def cut(self, last: Outcome) -> None:
        mark_gap(self.model.replay_buffer)
        self._end_episodes(~last.dones)

    def _end_episodes(self, ended: np.ndarray) -> None:
        model = self.model
        for env in np.flatnonzero(ended).tolist():
            self.rollout_episodes += 1
            model._episode_num += 1
            if model.action_noise is not None:
                model.action_noise.reset(**({"indices": [env]} if model.n_envs > 1 else {}))
            if model._episode_num % self.log_interval == 0:
                model.dump_logs()


class OnPolicyLearner(Learner):
    """`OnPolicyAlgorithm`: PPO, A2C and TRPO."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.iteration = 0
        self.episode_starts = np.ones(self.model.n_envs, dtype=bool)

    def act(self, obs: Observations, masks: np.ndarray | None) -> np.ndarray:
        model = self.model
        space = self.model.action_space
        if self.rollout_steps == 0:
            model.rollout_buffer.reset()
        self._prepare(model.policy)
        with torch.no_grad():
            chosen, values, log_probs, extras = self._forward(obs_as_tensor(obs, model.device), masks)
        actions = chosen.cpu().numpy()
        stored = actions.reshape(-1, 1) if isinstance(space, spaces.Discrete) else actions
        self._pending = obs, stored, values, log_probs, extras
        return self._bound(actions) if isinstance(space, spaces.Box) else actions

    def observe(self, outcome: Outcome) -> bool:
        model = self.model
        obs, actions, values, log_probs, extras = self._pending
        self._count(outcome)
        rewards = outcome.rewards.copy()
        self._bootstrap(rewards, outcome.reached, outcome.timeouts)
        model.rollout_buffer.add(obs, actions, rewards, self.episode_starts, values, log_probs, **extras)
        self.episode_starts = outcome.dones
        if self.rollout_steps < model.n_steps:
            return False
        with torch.no_grad():
            last_values = self._values(obs_as_tensor(outcome.reached, model.device), slice(None))
        model.rollout_buffer.compute_returns_and_advantage(last_values=last_values, dones=outcome.dones)
        self._advance_schedules()
        self.rollout_steps = 0
        self.iteration += 1
        if self.iteration % self.log_interval == 0:
            model.dump_logs(self.iteration)
        model.train()
        return True

    def cut(self, last: Outcome) -> None:
        # A rollout that ended on that step has already bootstrapped from it.
        if self.rollout_steps:
            self._bootstrap(
                self.model.rollout_buffer.rewards[self.rollout_steps - 1], last.reached, ~last.dones
            )
        self.episode_starts = np.ones_like(last.dones)

    def _bootstrap(self, rewards: np.ndarray, reached: Observations, timeouts: np.ndarray) -> None:
        for env in np.flatnonzero(timeouts).tolist():
            rows = slice(env, env + 1)
            terminal = obs_as_tensor(mapped(itemgetter(rows), reached), self.model.device)
            with torch.no_grad():
                rewards[env] += (self.model.gamma * self._values(terminal, rows)).item()

    def _bound(self, actions: np.ndarray) -> np.ndarray:
        policy = self.model.policy
        space = self.model.action_space
        return (
            policy.unscale_action(actions)
            if policy.squash_output
            else np.clip(actions, space.low, space.high)
        )

    def _forward(self, obs: Any, masks: np.ndarray | None) -> tuple[Any, ...]:
        """Actions, values, log-probabilities, and any further arguments for the buffer's `add`."""
        return *self.model.policy(obs), {}

    def _values(self, obs: Any, envs: slice) -> torch.Tensor:
        return self.model.policy.predict_values(obs)


class MaskableLearner(OnPolicyLearner):
    """sb3-contrib's `MaskablePPO`."""

    def _forward(self, obs: Any, masks: np.ndarray | None) -> tuple[Any, ...]:
        return *self.model.policy(obs, action_masks=masks), {"action_masks": masks}


class RecurrentLearner(OnPolicyLearner):
    """sb3-contrib's `RecurrentPPO`."""

    def _forward(self, obs: Any, masks: np.ndarray | None) -> tuple[Any, ...]:
        model = self.model
        before = self.model._last_lstm_states
        starts = torch.tensor(self.episode_starts, dtype=torch.float32, device=model.device)
        *outputs, model._last_lstm_states = model.policy(obs, before, starts)
        return *outputs, {"lstm_states": before}

    def _values(self, obs: Any, envs: slice) -> torch.Tensor:
        state = tuple(part[:, envs].contiguous() for part in self.model._last_lstm_states.vf)
        no_starts = torch.zeros(state[0].shape[1], device=self.model.device)
        return self.model.policy.predict_values(obs, state, no_starts)

    def _bound(self, actions: np.ndarray) -> np.ndarray:
        return np.clip(actions, self.model.action_space.low, self.model.action_space.high)


# By name, so that sb3-contrib need not be installed.
_LEARNERS: dict[str, type[Learner]] = {
    "OffPolicyAlgorithm.collect_rollouts": OffPolicyLearner,
    "OnPolicyAlgorithm.collect_rollouts": OnPolicyLearner,
    "MaskablePPO.collect_rollouts": MaskableLearner,
    "RecurrentPPO.collect_rollouts": RecurrentLearner,
}


def learner_class(model: Any) -> type[Learner]:
    loop = getattr(getattr(type(model), "collect_rollouts", None), "__qualname__", "")
    if loop not in _LEARNERS:
        raise TypeError(
            f"{type(model).__name__} collects experience in its own way, which StepAgent cannot follow. "
            "Train it with learn(), and pass training=False to only act."
        )
    return _LEARNERS[loop]
