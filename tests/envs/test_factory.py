import multiprocessing
import subprocess
import sys
from contextlib import closing

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecTransposeImage

from replaybank import make_env
from replaybank.envs import workers
from replaybank.envs.factory import is_atari
from replaybank.envs.vector import GymnasiumVecEnv

gym.register_envs(ale_py)

BREAKOUT = "BreakoutNoFrameskip-v4"


def test_the_default_stream_is_sb3s_byte_for_byte():
    theirs = VecTransposeImage(VecFrameStack(make_atari_env(BREAKOUT, 2, seed=5), 4))
    with closing(make_env(BREAKOUT, 2, seed=5)) as ours:
        assert isinstance(ours.unwrapped, SubprocVecEnv)
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        assert np.array_equal(ours.reset(), theirs.reset())
        games = 0
        for actions in np.random.default_rng(0).integers(4, size=(230, 2)):
            (*arrays, infos), (*expected, expected_infos) = ours.step(actions), theirs.step(actions)
            for info in (*infos, *expected_infos):
                games += bool(info.get("episode", {}).pop("t", None))
            np.testing.assert_equal([arrays, list(infos)], [expected, expected_infos])
        assert games


def test_every_wrapper_setting_gives_sb3s_frames():
    settings = {"noop_max": 5, "frame_skip": 3, "screen_size": 40, "action_repeat_probability": 0.5}
    theirs = VecTransposeImage(make_atari_env(BREAKOUT, 1, seed=1, wrapper_kwargs=settings))
    ours = make_env(BREAKOUT, 1, framestack=1, seed=1, wrapper_kwargs=settings)
    assert ours.env_is_wrapped(AtariWrapper) == [True]
    assert np.array_equal(ours.reset(), theirs.reset())
    for actions in np.random.default_rng(0).integers(4, size=(60, 1)):
        np.testing.assert_equal(ours.step(actions)[:3], theirs.step(actions)[:3])


@pytest.mark.parametrize(("framestack", "depth"), [(0, 1), (1, 1), (2, 2)])
def test_one_game_runs_in_this_process(framestack, depth):
    env = make_env(BREAKOUT, 1, framestack=framestack)
    assert isinstance(env.unwrapped, DummyVecEnv)
    assert env.reset().shape == (1, depth, 84, 84)
    assert env.render().shape == (210, 160, 3)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "allowed"),
    [
        ("ALE/Breakout-v5", {}, {4}),
        ("ALE/Breakout-v5", {"wrapper_kwargs": {"frame_skip": 1}}, {4}),
        ("ALE/Breakout-v5", {"env_kwargs": {"frameskip": 1}}, {4}),
        ("ALE/Breakout-v5", {"env_kwargs": {"frameskip": 3}}, {3}),
        ("Breakout-v4", {}, {2, 3, 4}),
    ],
)
def test_frames_are_skipped_once(env_id, kwargs, allowed):
    env = make_env(env_id, 1, seed=0, **kwargs)
    env.reset()
    numbers = [env.step(np.array([0]))[3][0]["episode_frame_number"] for _ in range(15)]
    assert set(np.diff(numbers)) == allowed


def test_workers_find_the_game_in_a_script_that_never_imported_ale_py(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import replaybank\n"
        "if __name__ == '__main__':\n"
        "    env = replaybank.make_env('ALE/Pong-v5', 2)\n"
        "    print(env.reset().shape)\n"
        "    env.close()\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr) == ("(2, 4, 84, 84)\n", "")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("BrekoutNoFrameskip-v4", BREAKOUT), ("ALE/Pnog-v5", "ALE/Pong-v5"), ("seaquest", "ALE/Seaquest-v5")],
)
def test_a_misspelt_game_gets_the_nearest(typed, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        make_env(typed, 2)


def test_is_atari():
    assert all(map(is_atari, [BREAKOUT, "ALE/Pong-v5", "ALE/Pong", "ale_py:ALE/Pong-v5"]))
    assert not any(map(is_atari, ["CartPole-v1", "CartPole", "HalfCheetah-v5"]))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"n_envs": 0}, "n_envs must be at least 1"),
        ({"n_envs": 1.5}, "n_envs must be a whole number"),
        ({"framestack": "4"}, "framestack must be a whole number"),
        ({"wrapper_kwargs": {"screen_size": 4}}, "larger than framestack=4"),
        ({"env_kwargs": {"max_num_frames_per_episode": 1e3}}, "must be a whole number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"env_id": "CartPole-v1"}, "not an Atari game"),
        ({"env_id": "CartPole-v1", "backend": "ale"}, "not an Atari game"),
        ({"backend": "gym"}, "backend must be one of"),
        ({"monitor_directory": "x"}, "does not take 'monitor_directory'"),
        ({"monitor_kwargs": {"keywords": ()}}, "does not take 'keywords'"),
        ({"wrapper_kwargs": {"clip_rewards": False}}, "does not take 'clip_rewards'"),
        ({"wrapper_kwargs": {"action_repeat_probability": 2}}, "from 0 to 1"),
        ({"env_kwargs": {"sticky": True}}, "does not take 'sticky'"),
        ({"env_kwargs": {"obs_type": "ram"}}, "needs obs_type='rgb'"),
        ({"env_kwargs": {"sound_obs": True}}, "Drop sound_obs"),
        ({"env_kwargs": {"mode": 5}}, "has no mode 5"),
        ({"env_kwargs": {"difficulty": 9}}, "has no difficulty 9"),
        ({"env_kwargs": {"game": "MsPacman"}}, "no game 'MsPacman'"),
        ({"env_kwargs": {"frameskip": 0}}, "frameskip must be at least 1"),
        ({"env_kwargs": {"repeat_action_probability": 25}}, "from 0 to 1"),
        ({"env_id": "ALE/Backgammon-v5", "wrapper_kwargs": {"noop_max": 5}}, "has no NOOP action"),
        ({"env_id": lambda: gym.make("CartPole-v1"), "n_envs": 1}, "not an Atari game"),
        ({"env_id": lambda: gym.make(BREAKOUT, obs_type="ram"), "n_envs": 1}, "needs RGB frames"),
        ({"backend": "ale", "env_kwargs": {"continuous": True}}, "does not take 'continuous'"),
        ({"env_id": "ALE/Pong-v5", "wrapper_kwargs": {"frame_skip": 4}}, "already skips 4"),
        ({"env_id": "Pong-v4", "backend": "ale"}, "random number of frames"),
        ({"backend": "ale", "vec_env_cls": DummyVecEnv}, "Drop vec_env_cls"),
        ({"backend": "ale", "env_kwargs": {"mode": 4}}, "backend='ale' does not take 'mode'"),
        ({"backend": "ale", "monitor_kwargs": {}}, "does not take 'monitor_kwargs'"),
        ({"backend": "envpool", "env_kwargs": {"mode": 5}}, "has no mode 5"),
        ({"backend": "envpool", "vec_env_kwargs": {"start_method": "fork"}}, "does not take 'start_method'"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_worker_starts(kwargs, message):
    before = set(multiprocessing.active_children())
    with pytest.raises((TypeError, ValueError), match=message):
        make_env(**{"env_id": BREAKOUT, "n_envs": 2} | kwargs)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("kwargs", [{"backend": "ale"}, {"env_kwargs": {"continuous": True}}])
def test_features_that_need_a_recent_ale_py_say_so(kwargs, monkeypatch):
    monkeypatch.setattr("ale_py.__version__", "0.12.0")
    with pytest.raises(ImportError, match=r"needs ale-py 0\.12\.1 or later, but 0\.12\.0 is"):
        make_env(BREAKOUT, 2, **kwargs)


@pytest.mark.parametrize(
    ("game", "wrapper_kwargs"), [("Adventure", {}), ("Carnival", {}), ("Asteroids", {"frame_skip": 1})]
)
def test_envpool_neither_crops_a_tall_screen_nor_pools_unasked(game, wrapper_kwargs):
    def frames(backend, **options):
        env = make_env(f"ALE/{game}-v5", 1, seed=0, backend=backend, wrapper_kwargs=wrapper_kwargs, **options)
        with closing(env):
            return [env.reset(), *(env.step(np.array([3]))[0] for _ in range(20))]

    assert np.array_equal(frames("envpool"), frames("ale"))
    with pytest.raises(ValueError, match=r"EnvPool .* backend='sb3'"):
        frames("envpool", env_kwargs={"difficulty": 0})


def test_envpool_names_its_extra_when_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ModuleNotFoundError, match=r"replaybank\[envpool\]"):
        make_env(BREAKOUT, 1, backend="envpool")


def test_a_tilde_in_a_folder_of_logs_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    make_env(BREAKOUT, 1, monitor_dir="~/atari").close()
    GymnasiumVecEnv(gym.make_vec("CartPole-v1", 1, "sync"), monitor_dir="~/vector").close()
    workers.make_env(gym.make, {"id": "CartPole-v1"}, 1, 1, 0, "~/worker")().close()
    assert sorted(path.parent.name for path in tmp_path.glob("*/*.csv")) == ["atari", "vector", "worker"]
