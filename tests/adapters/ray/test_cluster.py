"""Workers on a real Ray cluster of two nodes, both on loopback. The whole file shares one cluster."""

import copy
import os
import re
import runpy
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback

from replaybank import Bank, CompressedHerReplayBuffer, CompressedReplayBuffer, FramelessRecordBuffer, load
from replaybank.adapters.ray import WorkerError, Workers
from replaybank.cli import main
from tests.adapters.ray.remote_envs import Breaks, Traced, normalized_goals
from tests.adapters.ray.sharing import NODE
from tests.cli.commands import assert_holds_pendulums_torques
from tests.reference import ENTRIES, run_examples
from tests.scripted import Constant, buffer_for

ROOT = Path(__file__).parents[3]
RUN = 40
pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def traced(cluster):
    with Workers(Traced, 2, address=cluster.address, run_length=RUN) as workers:
        yield workers


def tiny():
    return {"batch_size": 8, "policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


def test_recorders_work_in_actors_of_the_users_own():
    def look(actor, step):
        return np.full((1, 24, 24), 50 * actor + step, np.uint8)

    @ray.remote(num_cpus=0)
    class Player:
        def __init__(self, number, recorder):
            self.number, self.recorder = number, recorder

        def play(self, steps):
            for step in steps:
                obs, next_obs = look(self.number, step), look(self.number, step + 1)
                self.recorder.add(obs, self.number, 1.0, next_obs, step == 19, False)
            return self.recorder.take()

    bank = Bank(100, gym.spaces.Box(0, 255, (1, 24, 24), np.uint8), gym.spaces.Discrete(2))
    recorder = ray.put(bank.recorder())
    players = [Player.remote(number, recorder) for number in range(2)]
    for steps in (range(12), range(12, 20)):
        for chunk in ray.get([player.play.remote(steps) for player in players]):
            bank.add_chunk(chunk)
    assert len(bank.episodes) == 2
    for number, episode in enumerate(bank.episodes):
        np.testing.assert_array_equal(episode.obs[:], [look(number, step) for step in range(21)])


class Every(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


class Tripwire(CompressedReplayBuffer):
    """Calls `fault` with each step's info, until it returns True."""

    fault = None

    def add(self, *arguments):
        super().add(*arguments)
        if self.fault and self.fault(arguments[-1][0]):
            self.fault = None


def assert_whole_runs(buffer, steps):
    """Every run is there once and in full, and ends in a gap. Returns the processes that played."""
    assert buffer.size() == steps
    obs, next_obs = buffer.observations[:steps, 0], buffer.next_observations[:steps, 0]
    for turn, first in enumerate(range(0, steps, RUN)):
        run = obs[first : first + RUN]
        assert (run[:, :2] == [turn % 2, run[0, 1]]).all()
        assert (np.diff(run[:, 2]) == 1).all()
    assert (next_obs[:, 2] == obs[:, 2] + 1).all()
    assert len(np.unique(obs[:, 3:], axis=0)) == steps
    seams = (np.arange(1, steps + 1) % RUN == 0) | (np.arange(steps) == steps - 1)
    assert (buffer.gaps[:steps, 0] == seams & (buffer.dones[:steps, 0] == 0)).all()
    return set(obs[:, 1].astype(int).tolist())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_collection_is_exact_and_games_go_on_from_run_to_run(traced):
    buffer, record = buffer_for(traced, CompressedReplayBuffer), FramelessRecordBuffer()
    scores, seconds = traced.collect([buffer, record], 413, seed=0)
    pids = assert_whole_runs(buffer, 413)
    assert len({psutil.Process(pid).ppid() for pid in pids}) == 2  # one on each node
    assert (len(record), len(seconds)) == (413, 2)
    assert set(scores) == {2, 50}  # 50 steps are more than one run
    assert len(scores) == buffer.dones.sum()


@pytest.mark.parametrize("cls", [CompressedReplayBuffer, NStepReplayBuffer])
def test_no_n_step_return_joins_two_runs(traced, cls):
    buffer = buffer_for(traced, cls, n_steps=5, gamma=1.0)
    traced.collect(buffer, 4 * RUN, seed=0)
    batch = buffer._get_samples(np.arange(4 * RUN))
    start, end = batch.observations, batch.next_observations
    assert th.equal(start[:, :2], end[:, :2])
    assert th.equal(end[:, 2] - start[:, 2], batch.rewards[:, 0])
    assert (batch.rewards.max(), batch.rewards[RUN - 1]) == (5, 1)


def test_a_seed_fixes_what_is_collected(traced):
    def noise(seed):
        buffer = buffer_for(traced)
        traced.collect(buffer, 100, seed=seed)
        return np.append(buffer.observations[:100, 0, 3], buffer.actions[:100]).tolist()

    assert noise(1) == noise(1) != noise(2)
    assert noise(None) != noise(None)


def test_evaluation_does_not_lean_toward_short_games(traced):
    scores, seconds = traced.eval_model(101, None, seed=0)
    assert (len(scores), set(scores), seconds) == (101, {2, 50}, [])
    assert 20 < np.mean(scores) < 32
    # Game i is the same game however many follow it, so finishing early cannot get a game counted.
    assert traced.eval_model(9, None, seed=0)[0] == scores[:9]
    assert traced.eval_model(30, None, seed=1)[0] != scores[:30]


def test_a_game_at_the_step_limit_is_reported(traced):
    scores, _ = traced.eval_model(10, None, max_game_steps=20, seed=0)
    assert set(map(repr, scores)) == {"2.0", "20.0 (cut)"}


def test_warm_up_stores_whole_games_or_exact_steps(traced):
    buffer = buffer_for(traced, ReplayBuffer, size=500)
    scores, _ = traced.warm_up(buffer, Constant(2), mean_ep_len=50, seed=0)
    assert (len(scores), buffer.dones.sum(), buffer.size()) == (9, 9, sum(scores))
    assert (buffer.actions[: buffer.size()] == 2).all()
    buffer.reset()
    traced.warm_up(buffer, None, warmup_steps=77)
    assert buffer.size() == 77


def test_bad_calls_are_refused_and_store_nothing(traced):
    buffer, model = buffer_for(traced), DQN("MlpPolicy", "CartPole-v1", buffer_size=10)
    fitting = DQN("MlpPolicy", Traced(), buffer_size=10)
    for call, message in [
        (lambda: traced.collect(buffer, 5, "model.zip"), "has no predict"),
        (lambda: traced.collect(buffer, 5, seed=-1), "seed must be at least 0"),
        (lambda: traced.collect([buffer, buffer_for(traced, RolloutBuffer)], 5), "is a rollout buffer"),
        (lambda: traced.collect(buffer_for(traced, n_envs=2), 4), "cannot fill a buffer with n_envs=2"),
        (lambda: traced.collect(model.replay_buffer, 5), "action space"),
        (lambda: traced.warm_up(buffer, None), "Say how long"),
        (lambda: traced.learn(PPO("MlpPolicy", Traced()), 5), "off-policy"),
        (lambda: traced.learn(model, 5), "Build the model on an environment from"),
        (lambda: traced.learn(fitting, 5, samples_per_insert=0), "must be a positive number"),
        (lambda: Workers(Traced, 1, address="127.0.0.1:9"), "already connected"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert buffer.size() == model.replay_buffer.size() == fitting.replay_buffer.size() == 0


@pytest.mark.parametrize(
    ("options", "samples_per_insert", "updates"),
    [
        ({"train_freq": 4, "gradient_steps": 2}, None, 100),
        ({"train_freq": 4, "gradient_steps": -1}, None, 200),
        ({"train_freq": 4}, 0.5, 12),
    ],
)
def test_the_ratio_of_samples_to_inserts_holds(traced, options, samples_per_insert, updates):
    model = DQN("MlpPolicy", Traced(), buffer_size=300, learning_starts=100, **options, **tiny())
    traced.learn(model, 300, samples_per_insert=samples_per_insert)
    assert (model.num_timesteps, model.replay_buffer.size(), model._n_updates) == (300, 300, updates)
    assert model.exploration_rate == model.exploration_final_eps
    assert {episode["r"] for episode in model.ep_info_buffer} <= {2, 50}
    assert len(model.ep_info_buffer) == model.replay_buffer.dones.sum()


def test_workers_wait_for_a_slow_learner(traced):
    def counts():
        buffer = buffer_for(traced)
        traced.collect(buffer, 2 * RUN)
        return buffer.observations[[0, RUN], 0, 2]

    before = counts() + RUN
    model = DQN("MlpPolicy", Traced(), buffer_size=10, **tiny())
    traced.learn(model, 1_000_000, Every(lambda _: time.sleep(1) or False))
    assert model.num_timesteps == 1
    assert (counts() - before).tolist() == [2 * RUN, 2 * RUN]


def test_workers_get_new_weights_at_the_interval(traced):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = DQN("MlpPolicy", Traced(), buffer_size=600, gradient_steps=0, **greedy, **tiny())
    *_, weight, bias = model.q_net.parameters()
    weight.data[:], bias.data[:] = 0, th.eye(3)[0]
    favour = Every(lambda callback: bias.data.copy_(th.eye(3)[min(callback.num_timesteps // 200, 2)]))
    traced.learn(model, 600, favour, sync_interval=200)
    # Weights published at step 200 go with the next request, behind the three runs still in flight.
    assert model.replay_buffer.actions.ravel().tolist() == [0] * 320 + [1] * 200 + [2] * 80


def test_a_checkpoint_resumes_with_new_games(traced, tmp_path):
    options = {"buffer_size": 400, "learning_starts": 0, "replay_buffer_class": CompressedReplayBuffer}
    checkpoints = CheckpointCallback(161, tmp_path, save_replay_buffer=True)
    traced.learn(DQN("MlpPolicy", Traced(), **options, **tiny()), 200, checkpoints)
    model = DQN.load(tmp_path / "rl_model_161_steps.zip", Traced())
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_161_steps.pkl")
    traced.learn(model, 160, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates) == (321, 80)
    assert_whole_runs(model.replay_buffer, 320)


def test_a_seed_fixes_the_trained_weights(traced):
    def weights(seed):
        model = DQN("MlpPolicy", Traced(), buffer_size=400, **tiny() | {"seed": seed})
        # The first three inputs name the process and count its steps, which no seed fixes.
        first_layer = model.q_net.q_net[0]
        for layer in (first_layer, model.q_net_target.q_net[0]):
            layer.weight.data[:, :3] = 0
        first_layer.weight.register_hook(lambda gradient: gradient * (th.arange(1024) > 2))
        return traced.learn(model, 400, sync_interval=RUN).q_net.parameters_to_vector().tolist()

    assert weights(0) == weights(0) != weights(1)


def test_the_example_learns_cartpole(capsys):
    runpy.run_path(ROOT / "examples" / "ray_training.py")["main"]([])
    before, after, steps = map(
        int, re.findall(r"\d+", capsys.readouterr().out.partition("Mean score")[2])[:3]
    )
    assert (before < 40, after > 100, steps) == (True, True, 6000)


def test_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs" / "actors.md").read_text("utf-8"), re.S | re.M
    ):
        exec(block, namespace)
    assert (namespace["model"].replay_buffer.size(), len(namespace["scores"])) == (616, 2)


def test_the_examples_of_the_reference_run():
    found = {entry.name: run_examples(entry) for entry in ENTRIES if entry.page.stem == "ray"}
    assert (found["Workers"]["model"].replay_buffer.size(), len(found["Workers"]["scores"])) == (300, 2)
    assert len(found["SharedBank"]["batch"].id) == len(found["Shard"]["batch"].id) == 32


def test_the_command_trains_resumes_and_collects_with_the_result(cluster, tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "new" / "play.safetensors"
    options = ["--n-envs", "2", "--prioritized", "--eval-episodes", "0", "--seed", "0", "--out", str(run)]
    assert main(["train", "CartPole-v1", "--steps", "99", "--workers", "1", *options]) == 0
    assert main(["train", "--resume", str(run), "--steps", "150", "--address", cluster.address]) == 0
    assert "Resuming from step 100" in capsys.readouterr().out
    (snapshot,) = run.glob("checkpoints/*/buffer.safetensors")
    buffer, model = load(snapshot), DQN.load(run / "model.zip")
    assert (buffer.size(), model.num_timesteps) == (75, 150)
    assert len(np.unique(buffer.observations[:75].reshape(150, 4), axis=0)) == 150
    assert (buffer.gaps | (buffer.dones == 1))[49].all()

    options = ["--model", str(run / "model.zip"), "--deterministic", "--address", cluster.address]
    assert main(["collect", "CartPole-v1", "--steps", "300", "--out", str(out), *options]) == 0
    played = load(out)
    assert played.size() == 300
    assert (played.actions.ravel() == model.predict(played.observations[:, 0], deterministic=True)[0]).all()


def test_the_banks_that_workers_fill_give_the_environments_actions(cluster, tmp_path):
    common = ["Pendulum-v1", "--steps", "40", "--seed", "0", "--workers", "1", "--address", cluster.address]
    assert main(["collect", *common, "--out", str(tmp_path / "play")]) == 0
    assert main(["train", *common, "--eval-episodes", "0", "--out", str(tmp_path / "run")]) == 0
    for path in [tmp_path / "play", *tmp_path.glob("run/checkpoints/*/buffer.safetensors")]:
        assert_holds_pendulums_torques(Bank.load(path))


def test_sac_with_her_and_vecnormalize_on_two_environments_a_worker(traced):
    env = normalized_goals()
    her = {"replay_buffer_class": CompressedHerReplayBuffer, "buffer_size": 200, "learning_starts": 40}
    model = SAC("MultiInputPolicy", env, **her, **tiny())
    with Workers(normalized_goals, 1, run_length=10) as workers:
        with pytest.raises(ValueError, match="Use steps=100 or 102"):
            workers.collect(model.replay_buffer, 101)
        workers.learn(model, 99, sync_interval=20)
        statistics = copy.deepcopy(env.obs_rms["observation"])
        played = buffer_for(workers, partial(CompressedHerReplayBuffer, env=env))
        assert workers.eval_model(3, model, played)[0] == [21, 21, 21]
    buffer = model.replay_buffer
    stored = buffer.observations["observation"][:50]
    assert (model._n_updates, buffer.size()) == (30, 50)
    assert (np.arange(50) % 7 == stored[:, :, 2].T).all()
    assert (buffer.rewards[:50] == 3).all()
    assert buffer.ep_length[:20, 0].tolist() == [7] * 7 + [3] * 3 + [4] * 4 + [6] * 6
    np.testing.assert_allclose(statistics.mean, stored.mean((0, 1)), rtol=1e-4)
    assert round(env.ret_rms.count) == 100
    # The worker saw what the model would have seen, and the buffer holds actions scaled to [-1, 1].
    seen = env.normalize_obs({key: view[0] for key, view in played.observations.items()})
    np.testing.assert_allclose(played.actions[0], model.predict(seen, deterministic=True)[0] / 2, atol=1e-5)
    with pytest.raises(ValueError, match="Apply it in env_fn too"):
        traced.eval_model(1, model)


def test_an_error_ends_the_job_with_its_traceback_and_a_crash_after_max_restarts():
    with Workers(Breaks, 1, max_restarts=1) as workers:
        buffer = buffer_for(workers)
        with pytest.raises(WorkerError, match=r"(?s)remote_envs\.py.*in step.*the joystick fell off"):
            workers.collect(buffer, 1000, Constant(1))
        assert workers.eval_model(1, Constant(0))[0] == [5]
        with pytest.raises(WorkerError, match="max_restarts=1"):
            workers.collect(buffer, 1000, Constant(2))
    assert buffer.size() == 0
    with pytest.raises(RuntimeError, match="closed"):
        workers.eval_model(1, None)


def test_training_outlasts_a_lost_node(cluster, traced):
    # Before any other fault, while each node still has one worker.
    (node,) = cluster.worker_nodes
    raylet = node.all_processes["raylet"][0].process.pid
    model = DQN("MlpPolicy", Traced(), buffer_size=1000, replay_buffer_class=CompressedReplayBuffer, **tiny())

    def lose_node(callback):
        if (
            cluster.worker_nodes
            and callback.n_calls > 130
            and callback.locals["infos"][0]["parent"] == raylet
        ):
            cluster.remove_node(node, allow_graceful=False)

    try:
        traced.learn(model, 900, Every(lose_node), sync_interval=50)
        assert not cluster.worker_nodes
    finally:
        cluster.add_node(**NODE)
    pids = assert_whole_runs(model.replay_buffer, 900)
    assert (len(pids), model._n_updates) == (3, 200)


def test_a_killed_actor_changes_no_score(traced):
    expected, _ = traced.eval_model(20, None, seed=3)
    buffer = buffer_for(traced, Tripwire)
    buffer.fault = lambda info: os.kill(info["pid"], signal.SIGKILL) or True
    assert traced.eval_model(20, None, buffer, seed=3)[0] == expected
    assert (buffer.size(), buffer.fault) == (sum(expected), None)


def test_a_killed_actor_loses_no_transition(traced):
    buffer = buffer_for(traced, Tripwire)
    buffer.fault = lambda info: buffer.size() == 100 and not os.kill(info["pid"], signal.SIGKILL)
    traced.collect(buffer, 900, seed=0)
    assert len(assert_whole_runs(buffer, 900)) == 3


def test_closing_ends_the_actors(traced):
    buffer = buffer_for(traced, CompressedReplayBuffer)
    traced.collect(buffer, 2 * RUN)
    pids = assert_whole_runs(buffer, 2 * RUN)
    traced.close()
    deadline = time.monotonic() + 30
    while not all(map(has_ended, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
