"""`Workers`: collection, evaluation, warm-up and training on Ray."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from replaybank._arguments import whole_number
from replaybank.adapters.ray.actor import Job
from replaybank.adapters.ray.connection import CONNECTION
from replaybank.adapters.ray.learner import Locals, ParcelLearner
from replaybank.adapters.ray.policies import Weights, pack_model, statistics_of
from replaybank.adapters.ray.wire import Parcel
from replaybank.adapters.ray.worker_pool import WorkerPool
from replaybank.collection import MAX_GAME_STEPS, EpisodeQuota, StepBudget, list_buffers, open_sink
from replaybank.collection.actions import check_model
from replaybank.collection.goals import Goal, whole_rows
from replaybank.collection.loop import results, showing_progress, store_coded
from replaybank.collection.sink import Sink
from replaybank.warmup import warmup_goal

CHUNK_LENGTH = 256
SYNC_INTERVAL = 1024

Model = TypeVar("Model", bound=OffPolicyAlgorithm)
Results = tuple[list[float], list[float]]


class Workers:
    """Ray actors that each step their own environment. Use it in a `with` block, or call `close`.

    `num_envs`, `observation_space` and `action_space` describe one worker's environment. A buffer's `n_envs`
    must equal `num_envs`, or divide it. Longer chunks compress better, and shorter ones are collected with
    newer weights. Their frames are decoded only for HER, a buffer that is not ours, `VecNormalize`, or a
    callback that reads `new_obs`.

    :param env_fn: Builds an SB3 vector environment or one Gymnasium environment, inside each worker. If it
        has a parameter `index_col_worker`, it gets the worker's index.
    :param n_workers: The number of actors.
    :param address: The Ray cluster to join. With None, this process's connection to Ray is used if it has
        one, and otherwise a local Ray is started.
    :param run_length: The length of a chunk: the steps that a worker takes before it sends them.
    :param max_restarts: How many times each worker may be restarted after it dies.
    :param actor_options: Passed to Ray's `options()`, such as `{"num_cpus": 4}`.
    :raises ConnectionError: If no cluster answers at `address`.
    :raises WorkerError: If a worker cannot build its environment.

    Example::

        workers = Workers(env_fn, 1)
    """

    def __init__(
        self,
        env_fn: Callable[..., Any],
        n_workers: int,
        *,
        address: str | None = None,
        run_length: int = CHUNK_LENGTH,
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
            self._worker_pool = WorkerPool(env_fn, self.n_workers, max_restarts, actor_options or {})
            self._undo.callback(self._worker_pool.close)
            first, *others = self._worker_pool.describe()
            if unlike := [other for other in others if other != first]:
                raise ValueError(
                    f"env_fn must build environments of one kind and number in every worker, but it built "
                    f"{first[:3]} and {unlike[0][:3]}."
                )
        except BaseException:
            self.close()
            raise
        self.num_envs, self.observation_space, self.action_space, self._normalizes = first

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def collect(
        self,
        buffer: Any,
        steps: int,
        model: Any = None,
        *,
        deterministic: bool = True,
        seed: int | None = None,
    ) -> Results:
        """Store an exact number of transitions.

        :param buffer: A replay or record buffer, or an iterable of them.
        :param steps: The number of transitions, a multiple of `num_envs`.
        :param model: Anything with SB3's `predict`. None acts at random.
        :param deterministic: Passed to `predict`.
        :param seed: Seeds the environments and the actions.
        :returns: The scores of the full episodes, and the seconds that each buffer spent in `add`.
        :raises WorkerError: If a worker raises an exception, or dies too often.

        Example::

            workers.collect(model.replay_buffer, 100, seed=0)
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
        """Score a model, as `replaybank.eval_model` does.

        Each episode goes to an idle worker and has its own seed, so a restart changes no score, but the
        scores differ from the local function's.

        :param n_eps: The number of full episodes.
        :param model: Anything with SB3's `predict`. None acts at random.
        :param buffer: A replay or record buffer, or an iterable of them, to receive every step.
        :param deterministic: Passed to `predict`.
        :param max_game_steps: A full episode that reaches this length counts with its score so far, as a
            `CutScore`. None sets no limit.
        :param seed: The same seed gives the same scores with any number of workers.
        :returns: The scores of the full episodes, and the seconds that each buffer spent in `add`.
        :raises WorkerError: If a worker raises an exception, or dies too often.

        Example::

            scores, _ = workers.eval_model(2, model, seed=0)
        """
        goal = EpisodeQuota(whole_number("n_eps", n_eps, 1), self.num_envs, max_game_steps)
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
        """Fill buffers before training, as `replaybank.warm_up` does.

        :param buffer: A replay or record buffer, or an iterable of them.
        :param warmup_model: Anything with SB3's `predict`. None acts at random.
        :param warmup_episodes: The number of full episodes to collect.
        :param mean_ep_len: Without `warmup_episodes`, collect as many episodes of this length as would fill
            90% of the smallest buffer, and at least one.
        :param warmup_steps: Instead of either, collect exactly this many transitions, a multiple of
            `num_envs`.
        :param deterministic: Passed to `predict`.
        :param max_game_steps: A full episode that reaches this length counts with its score so far, as a
            `CutScore`. None sets no limit.
        :param seed: Seeds the environments and the actions.
        :returns: The scores of the full episodes, and the seconds that each buffer spent in `add`.
        :raises WorkerError: If a worker raises an exception, or dies too often.

        Example::

            workers.warm_up(model.replay_buffer, None, warmup_steps=100)
        """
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
        """Train as `model.learn` does. The workers collect while this process trains.

        A callback's `locals` hold `new_obs`, `actions`, `rewards`, `dones`, `infos` and `worker`, all
        unnormalised. Where an episode ends, `new_obs` is its terminal observation. A run may be resumed with
        any number of workers.

        :param model: An off-policy SB3 algorithm, built on an environment from `env_fn`.
        :param total_timesteps: As in `model.learn`.
        :param callback: As in `model.learn`.
        :param log_interval: As in `model.learn`.
        :param reset_num_timesteps: As in `model.learn`.
        :param progress_bar: Whether to show one on a terminal.
        :param sync_interval: The number of transitions stored between updates of the workers' weights.
        :param samples_per_insert: The number of transitions sampled for each one stored. By default it
            follows from the model's `batch_size`, `gradient_steps` and `train_freq`.
        :returns: The model.
        :raises TypeError: If the algorithm is on-policy.
        :raises WorkerError: If a worker raises an exception, or dies too often.

        Example::

            workers.learn(model, 100)
        """
        self._check_learner(model)
        steps = whole_number("total_timesteps", total_timesteps, 0)
        sync_interval = whole_number("sync_interval", sync_interval, 1)
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ValueError(f"samples_per_insert must be a positive number, not {samples_per_insert}.")
        sink = open_sink(model.replay_buffer, self)
        learner = ParcelLearner(model, steps, reset_num_timesteps, log_interval, sink, samples_per_insert)
        learner.callback = callback = model._init_callback(callback)
        start = published_at = model.num_timesteps
        callback.on_training_start(Locals(self=model, total_timesteps=start + steps), {})  # type: ignore[arg-type]
        # SB3 seeds NumPy's generator from the model's seed. A resumed run must not repeat its first episodes.
        job = Job(
            next(self._job_numbers),
            (np.random.randint(2**31 - 1), start),
            explores=True,
            transposed=sink.transposed,
        )
        put = self._worker_pool.ray.put
        weights = None

        def newest_weights() -> Any:
            nonlocal weights, published_at
            has_learnt = model.num_timesteps > model.learning_starts
            if has_learnt and model.num_timesteps - published_at >= sync_interval:
                weights = put(Weights.of(model))
                published_at = model.num_timesteps
            return weights

        goal = StepBudget(steps + -steps % self.num_envs)  # SB3 too finishes the last step of the vector
        firsts = range(start, start + goal.total, self.run_length * self.num_envs)
        with showing_progress(goal, "Training", progress_bar) as show:
            for worker, chunk in self._worker_pool.steps(job, put(pack_model(model)), firsts, newest_weights):
                if not learner.take(worker, chunk):
                    break
                goal.progress = model.num_timesteps - start
                show()
        callback.on_training_end()
        return model

    def close(self) -> None:
        """End the workers, and the local Ray if these were the last to use it.

        Example::

            workers.close()
        """
        self._closed = True
        self._undo.close()

    def _check_learner(self, model: Any) -> None:
        if not isinstance(model, OffPolicyAlgorithm):
            raise TypeError(
                f"Workers act with slightly outdated weights, so they need an off-policy SB3 algorithm "
                f"such as DQN, SAC or TD3, not a {type(model).__name__}."
            )
        if (model.n_envs, model.action_space) != (self.num_envs, self.action_space):
            raise ValueError(
                f"The model has n_envs={model.n_envs} and acts in {model.action_space}, but each worker has "
                f"n_envs={self.num_envs} and acts in {self.action_space}. Build the model on an environment "
                "from the workers' env_fn."
            )
        self._check_can_act(model)

    def _check_can_act(self, model: Any) -> None:
        if (
            self._closed or not self._worker_pool.ray.is_initialized()
        ):  # a call would start Ray with its defaults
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
        self._check_can_act(model)
        entropy = np.random.SeedSequence().entropy if seed is None else whole_number("seed", seed, 0)
        transposed = sinks[0].transposed if sinks else frozenset()
        job = Job(next(self._job_numbers), (entropy,), deterministic, False, bool(sinks), transposed)  # type: ignore[arg-type]
        with showing_progress(goal, label) as show:
            for chunk, size in self._chunks(job, self._worker_pool.ray.put(pack_model(model)), goal):
                store_coded(chunk.parts, sinks)
                goal.returns += chunk.returns
                goal.progress = min(goal.progress + size, goal.total)
                show()
        return results(goal, sinks)

    def _chunks(self, job: Job, model: Any, goal: Goal) -> Iterator[tuple[Parcel, int]]:
        """Each chunk, and how far a full-sized one advances `goal`."""
        if isinstance(goal, EpisodeQuota):
            firsts = range(0, goal.total, self.num_envs)
            return (
                (chunk, firsts.step)
                for chunk in self._worker_pool.episodes(job, model, firsts, goal.max_game_steps)
            )
        firsts = range(0, goal.total, self.run_length * self.num_envs)
        return ((chunk, firsts.step) for _, chunk in self._worker_pool.steps(job, model, firsts))
