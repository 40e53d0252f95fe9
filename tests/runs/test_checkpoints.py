"""`ResumeCallback` in an SB3 script."""

import json
import os
import pickle
import signal
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import replaybank
from replaybank.disk import snapshot, state_folder
from replaybank.runs.checkpoints import store
from replaybank.runs.checkpoints.callback import ResumeCallback
from tests.scripted import Counter, Goals, vector

TINY = {"seed": 0, "device": "cpu", "batch_size": 8}


def dqn(env=None, width=8, **kwargs):
    options = {"replay_buffer_class": replaybank.CompressedReplayBuffer, "buffer_size": 400} | TINY | kwargs
    env = env or vector(Counter(7), Counter(7, name=1))
    policy = "MultiInputPolicy" if "Her" in str(options["replay_buffer_class"]) else "MlpPolicy"
    return DQN(
        policy,
        env,
        learning_starts=20,
        exploration_fraction=1,
        policy_kwargs={"net_arch": [width]},
        **options,
    )


def sac():
    return SAC(
        "MlpPolicy",
        VecNormalize(make_vec_env("Pendulum-v1", 2)),
        buffer_size=400,
        learning_starts=50,
        replay_buffer_class=replaybank.CompressedReplayBuffer,
        policy_kwargs={"net_arch": [8]},
        **TINY,
    )


def ppo():
    env = VecNormalize(vector(Goals(7), Goals(7)), norm_obs_keys=["observation"])
    return PPO("MultiInputPolicy", env, n_steps=8, n_epochs=1, policy_kwargs={"net_arch": [8]}, **TINY)


MODELS = {
    "dqn": dqn,
    "sac": sac,
    "ppo": ppo,
    "sb3-buffer": lambda: dqn(replay_buffer_class=None),
    "her": lambda: dqn(vector(Goals(7), Goals(7)), replay_buffer_class=replaybank.CompressedHerReplayBuffer),
    "sb3-her": lambda: dqn(vector(Goals(7), Goals(7)), replay_buffer_class=HerReplayBuffer),
}


class At(BaseCallback):
    """Calls `action` at one step, and stops training if that returns False."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        return self.num_timesteps != self.step or self.action() is not False


def same(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    return th.equal(first, second) if isinstance(first, th.Tensor) else np.array_equal(first, second)


def state(model):
    found = {
        "parameters": {
            k: v.get("state", v) for k, v in model.get_parameters().items() if k == "policy" or "optim" in k
        }
    }
    for name in (
        "num_timesteps",
        "_n_updates",
        "_n_calls",
        "_episode_num",
        "exploration_rate",
        "log_ent_coef",
    ):
        found[name] = getattr(model, name, None)
    found["scores"] = [game["r"] for game in model.ep_info_buffer or ()]
    if buffer := getattr(model, "replay_buffer", None):
        found |= {"pos": buffer.pos, "actions": buffer.actions, "rewards": buffer.rewards}
    if env := model.get_vec_normalize_env():
        statistics = env.obs_rms["observation"] if isinstance(env.obs_rms, dict) else env.obs_rms
        found |= {"obs": vars(statistics), "ret": vars(env.ret_rms)}
    return deepcopy(found)


@pytest.mark.parametrize("name", MODELS)
def test_a_restored_model_is_the_saved_one_and_trains_on(tmp_path, name):
    first = MODELS[name]().learn(64, ResumeCallback(tmp_path, 16))
    assert first._n_updates > 0
    assert [path.name for path in tmp_path.glob("*step*")] == ["step-000000000064"]

    second, checkpoints = MODELS[name](), ResumeCallback(tmp_path)
    assert not same(state(first), state(second))
    assert checkpoints.restore(second) == 64
    assert same(state(first), state(second))
    second.learn(32, checkpoints, reset_num_timesteps=False)
    assert second._n_updates > first._n_updates
    assert store.steps_of(store.newest(tmp_path)) == 96


def test_checkpoints_change_no_result(tmp_path):
    assert same(state(dqn().learn(96)), state(dqn().learn(96, ResumeCallback(tmp_path, 8))))


def test_a_checkpoint_is_the_model_as_it_would_be_had_it_stopped_there(tmp_path):
    with pytest.raises(ZeroDivisionError):
        dqn().learn(96, [ResumeCallback(tmp_path, 30), At(70, lambda: 1 / 0)])
    restored = dqn()
    assert ResumeCallback(tmp_path).restore(restored) == 64  # the first whole rollout after step 60
    assert (restored.replay_buffer.size(), restored._n_calls, restored._n_updates) == (32, 32, 6)
    assert restored.exploration_rate == pytest.approx(1 - 0.95 * 64 / 96)


@pytest.mark.parametrize(("name", "kept"), [("dqn", 42), ("ppo", 32)])
def test_a_stop_in_mid_rollout_counts_only_what_was_stored(tmp_path, name, kept):
    MODELS[name]().learn(96, [At(44, lambda: False), ResumeCallback(tmp_path)])
    restored = MODELS[name]()
    assert ResumeCallback(tmp_path).restore(restored) == kept
    assert name == "ppo" or restored.replay_buffer.size() * 2 == kept


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_then_ends_learn(tmp_path, number, raised):
    def twice():  # as `timeout` sends it
        os.kill(os.getpid(), number)
        os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(raised), ResumeCallback(tmp_path) as checkpoints:
        dqn().learn(96, [At(44, twice), checkpoints])
    assert store.steps_of(store.newest(tmp_path)) == 42
    assert signal.getsignal(number) is before


def test_no_n_step_return_crosses_a_resume_and_play_does_not_repeat(tmp_path):
    def build():
        return dqn(vector(Counter(None)), gamma=0.5, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5})

    build().learn(8, ResumeCallback(tmp_path))
    model, checkpoints = build(), ResumeCallback(tmp_path)
    checkpoints.restore(model)
    buffer = model.learn(8, checkpoints, reset_num_timesteps=False).replay_buffer
    assert buffer._get_samples(np.array([5, 6, 7, 8])).rewards.ravel().tolist() == [1.75, 1.5, 1, 1.75]
    assert not np.array_equal(buffer.actions[:8], buffer.actions[8:16])


def test_the_storage_device_is_the_new_scripts(tmp_path):
    dqn().learn(32, ResumeCallback(tmp_path))
    model = dqn(replay_buffer_kwargs={"storage_device": "cpu"})
    ResumeCallback(tmp_path).restore(model)
    assert str(model.replay_buffer.storage_device) == "cpu"


def test_an_old_checkpoint_is_never_overwritten_by_mistake(tmp_path):
    dqn().learn(32, ResumeCallback(tmp_path))
    with pytest.raises(FileExistsError, match="restore"):
        dqn().learn(64, ResumeCallback(tmp_path))
    model, checkpoints = dqn(), ResumeCallback(tmp_path)
    checkpoints.restore(model)
    with pytest.raises(ValueError, match="reset_num_timesteps=False"):
        model.learn(64, checkpoints)
    assert store.steps_of(store.newest(tmp_path)) == 32


def test_a_failed_write_leaves_the_last_checkpoint_and_no_litter(tmp_path, monkeypatch):
    checkpoints = ResumeCallback(tmp_path)
    model = dqn().learn(32, checkpoints)
    model.learn(8, reset_num_timesteps=False)

    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(snapshot, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(model)
    assert [path.name for path in tmp_path.glob("*step*")] == ["step-000000000032"]


def test_what_a_kill_left_is_cleared_and_other_files_stay(tmp_path):
    dqn().learn(32, ResumeCallback(tmp_path))
    for name in (".step-000000000040.partial", "step-000000000008", "step-notes"):
        (tmp_path / name).mkdir()
    (unfinished := tmp_path / ".0123456789abcdef.partial").touch()
    assert ResumeCallback(tmp_path).restore(dqn()) == 32
    assert not unfinished.exists()
    assert sorted(path.name for path in tmp_path.glob("*step*")) == ["step-000000000032", "step-notes"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ppo, "algorithm was DQN"),
        (lambda: dqn(width=9), "shape of"),
        (lambda: dqn(buffer_size=800), "buffer_size"),
        (lambda: dqn(vector(Counter())), "n_envs was 2"),
        (lambda: dqn(VecNormalize(vector(Counter(), Counter()))), "VecNormalize"),
        (lambda: dqn(replay_buffer_class=None), "buffer's file"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_untouched(tmp_path, build, message):
    dqn().learn(32, ResumeCallback(tmp_path))
    model = build()
    before = state(model)
    with pytest.raises(ValueError, match=message):
        ResumeCallback(tmp_path).restore(model)
    assert same(before, state(model))


@pytest.mark.parametrize("name", [store.MANIFEST, store.MODEL, f"{store.SNAPSHOT}/{state_folder.MANIFEST}"])
def test_a_damaged_file_is_named(tmp_path, name):
    dqn().learn(32, ResumeCallback(tmp_path))
    path = store.newest(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    model = dqn()
    with pytest.raises(ValueError, match=name.partition("/")[0]):
        ResumeCallback(tmp_path).restore(model)
    assert same(state(model), state(dqn()))


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    dqn().learn(32, ResumeCallback(tmp_path))
    (store.newest(tmp_path) / store.MANIFEST).write_text(json.dumps({"version": store.VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade"):
        ResumeCallback(tmp_path).restore(dqn())


def test_a_pickle_may_name_the_callback_by_its_package():
    assert pickle.loads(b"creplaybank.runs.checkpoints\nResumeCallback\n.") is ResumeCallback
