"""`Workers`: the public face of collection, evaluation, warm-up and training on Ray."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from replaybank._arguments import whole_number
from replaybank.adapters.ray.actor import Job
from replaybank.adapters.ray.connection import CONNECTION
from replaybank.adapters.ray.crew import Crew
from replaybank.adapters.ray.learner import ChunkLearner
from replaybank.adapters.ray.policies import Weights, pack_model, statistics_of
from replaybank.adapters.ray.wire import Run
from replaybank.collection import MAX_GAME_STEPS, GameQuota, StepBudget, list_buffers, open_sink
from replaybank.collection.actions import check_model
from replaybank.collection.goals import Goal, whole_rows
from replaybank.collection.loop import results, showing_progress, store
from replaybank.collection.sink import Sink
from replaybank.warmup import warmup_goal

RUN_LENGTH = 256
SYNC_INTERVAL = 1024

Model = TypeVar("Model", bound=OffPolicyAlgorithm)
Results = tuple[list[float], list[float]]


class Workers:
    """Ray actors that each play their own copy of an environment. Use it in a `with` block, or call `close`.

    Args:
        env_fn: Builds an SB3 vector environment or one Gymnasium environment, inside each worker. It is
            given the worker's index if it has a parameter `index_col_worker`.
        n_workers: How many actors.
        address: The Ray cluster to join. With None, this process's connection to Ray is used if it has one,
            and otherwise a local Ray runs until `close`.
        run_length: The steps that a worker takes before it sends them.
        max_restarts: How often each worker may die and be started again.
        actor_options: For Ray's `options()`, such as `{"num_cpus": 4}`.
    """

    def __init__(
        self,
        env_fn: Callable[..., Any],
        n_workers: int,
        *,
        address: str | None = None,
        run_length: int = RUN_LENGTH,
        max_restarts: int = 5,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(env_fn):
            raise TypeError(
                f"env_fn is a {type(env_fn).__name__}, but each worker builds its own environment. Pass a "
                'function, such as partial(replaybank.make_env, "PongNoFrameskip-v4", 1).'
            )
        self.n_workers = whole_number("n_workers", n_workers, 1)
        self.run_length = whole_number("run_length", run_length, 1)
        max_restarts = whole_number("max_restarts", max_restarts, 0)
        self._job_numbers = itertools.count()
        self._closed = False
        self._undo = ExitStack()
        try:
            self._undo.enter_context(CONNECTION.use(address))
            self._crew = Crew(env_fn, self.n_workers, max_restarts, actor_options or {})
            self._undo.callback(self._crew.close)
            first, *others = self._crew.describe()
            if unlike := [other for other in others if other != first]:
                raise ValueError(
                    f"env_fn must build environments of one kind and number in every worker, but it built "
                    f"{first[:3]} and {unlike[0][:3]}."
                )
        except BaseException:
            self.close()
            raise
        self.num_envs, self.observation_space, self.action_space, self._normalizes = first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers, and the local Ray if these were the last to use it."""
        self._closed = True
        self._undo.close()

    def collect(
        self,
        buffer: Any,
        steps: int,
        model: Any = None,
        *,
        deterministic: bool = True,
        seed: int | None = None,
    ) -> Results:
        """Store exactly `steps` transitions, played by `model` or at random, in one buffer or several.

        Returns the scores of the games that finished, and the seconds that each buffer spent in `add`.
        """
        goal = StepBudget(whole_rows("steps", steps, self.num_envs))
        return self._play(goal, self._sinks(buffer), model, deterministic, seed, "Collecting")

    def eval_model(
        self,
        n_eps: int,
        model: Any,
        buffer: Any = None,
        *,
        deterministic: bool = True,
        max_game_steps: int | None = MAX_GAME_STEPS,
        seed: int | None = None,
    ) -> Results:
        """As `replaybank.eval_model`. A seed gives the same scores with any number of workers."""
        goal = GameQuota(whole_number("n_eps", n_eps, 1), self.num_envs, max_game_steps)
        return self._play(goal, self._sinks(buffer), model, deterministic, seed, "Evaluating")

    def warm_up(
        self,
        buffer: Any,
        warmup_model: Any,
        warmup_episodes: int | None = None,
        mean_ep_len: float | None = None,
        *,
        warmup_steps: int | None = None,
        deterministic: bool = True,
        max_game_steps: int | None = MAX_GAME_STEPS,
        seed: int | None = None,
    ) -> Results:
        """As `replaybank.warm_up`."""
        sinks = self._sinks(buffer)
        goal = warmup_goal(sinks, self.num_envs, warmup_episodes, mean_ep_len, warmup_steps, max_game_steps)
        return self._play(goal, sinks, warmup_model, deterministic, seed, "Warming up")

    def learn(
        self,
        model: Model,
        total_timesteps: int,
        callback: MaybeCallback = None,
        *,
        log_interval: int | None = 4,
        reset_num_timesteps: bool = True,
        progress_bar: bool = True,
        sync_interval: int = SYNC_INTERVAL,
        samples_per_insert: float | None = None,
    ) -> Model:
        """As `model.learn`, with the workers playing while this process trains.

        Args:
            progress_bar: Whether to show one on a terminal.
            sync_interval: The transitions that the learner takes in before it publishes new weights.
            samples_per_insert: The transitions trained on for each one stored. By default, what the model's
                `batch_size`, `gradient_steps` and `train_freq` come to.
        """
        self._check_learner(model)
        steps = whole_number("total_timesteps", total_timesteps, 0)
        sync_interval = whole_number("sync_interval", sync_interval, 1)
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ValueError(f"samples_per_insert must be a positive number, not {samples_per_insert}.")
        sink = open_sink(model.replay_buffer, self)
        learner = ChunkLearner(model, steps, reset_num_timesteps, log_interval, sink, samples_per_insert)
        learner.callback = callback = model._init_callback(callback)
        start = published_at = model.num_timesteps
        callback.on_training_start({"self": model, "total_timesteps": start + steps}, {})
        # SB3 seeds NumPy's generator from the model's seed. A resumed run must not replay the first games.
        job = Job(next(self._job_numbers), (np.random.randint(2**31 - 1), start), explores=True)
        put, weights = self._crew.ray.put, None

        def newest_weights() -> Any:
            nonlocal weights, published_at
            has_learnt = model.num_timesteps > model.learning_starts
            if has_learnt and model.num_timesteps - published_at >= sync_interval:
                weights, published_at = put(Weights.of(model)), model.num_timesteps
            return weights

        goal = StepBudget(steps + -steps % self.num_envs)  # SB3 too finishes the last step of the vector
        firsts = range(start, start + goal.total, self.run_length * self.num_envs)
        with showing_progress(goal, "Training", progress_bar) as show:
            for worker, run in self._crew.steps(job, put(pack_model(model)), firsts, newest_weights):
                if not learner.take(worker, run):
                    break
                goal.progress = model.num_timesteps - start
                show()
        callback.on_training_end()
        return model

    def _check_learner(self, model: Any) -> None:
        if not isinstance(model, OffPolicyAlgorithm):
            raise TypeError(
                f"Workers play with weights that are a little old, so they need an off-policy SB3 algorithm "
                f"such as DQN, SAC or TD3, not a {type(model).__name__}."
            )
        if (model.n_envs, model.action_space) != (self.num_envs, self.action_space):
            raise ValueError(
                f"The model has n_envs={model.n_envs} and acts in {model.action_space}, but each worker has "
                f"n_envs={self.num_envs} and acts in {self.action_space}. Build the model on an environment "
                "from the workers' env_fn."
            )
        self._check_player(model)

    def _check_player(self, model: Any) -> None:
        if self._closed or not self._crew.ray.is_initialized():  # a call would start Ray with its defaults
            raise RuntimeError("These workers are closed, or their Ray was shut down. Start new ones.")
        check_model(model)
        if statistics_of(model) is not None and not self._normalizes:
            raise ValueError(
                "The model sees its observations through VecNormalize, and the workers' environment has "
                "none. Apply it in env_fn too; the workers will be sent the model's statistics."
            )

    def _sinks(self, buffer: Any) -> list[Sink]:
        return [open_sink(each, self) for each in list_buffers(buffer)]

    def _play(
        self, goal: Goal, sinks: list[Sink], model: Any, deterministic: bool, seed: int | None, label: str
    ) -> Results:
        self._check_player(model)
        entropy = np.random.SeedSequence().entropy if seed is None else whole_number("seed", seed, 0)
        job = Job(next(self._job_numbers), (entropy,), deterministic, sends_steps=bool(sinks))  # type: ignore[arg-type]
        with showing_progress(goal, label) as show:
            for run, size in self._runs(job, self._crew.ray.put(pack_model(model)), goal):
                store(run.steps(), sinks)
                goal.returns += run.returns
                goal.games_cut_short += run.games_cut_short
                goal.progress = min(goal.progress + size, goal.total)
                show()
        return results(goal, sinks)

    def _runs(self, job: Job, model: Any, goal: Goal) -> Iterator[tuple[Run, int]]:
        """Each run, and how much of `goal` a full one meets."""
        if isinstance(goal, GameQuota):
            firsts = range(0, goal.total, self.num_envs)
            return ((run, firsts.step) for run in self._crew.games(job, model, firsts, goal.max_game_steps))
        firsts = range(0, goal.total, self.run_length * self.num_envs)
        return ((run, firsts.step) for _, run in self._crew.steps(job, model, firsts))
