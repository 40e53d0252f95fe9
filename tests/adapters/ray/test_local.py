"""The Ray that we start ourselves: it stays on loopback, and leaves nothing behind."""

import json
import ntpath
import os
import posixpath
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from replaybank import load
from replaybank.adapters.ray.connection import LOCAL_OPTIONS, loopback_settings
from replaybank.cli import main
from replaybank.runs.policies.policy_loading import from_file

ROOT = Path(__file__).parents[3]
PATIENCE = 240  # seconds, for a loaded machine

IMPORTS_RAY_FIRST = """
import json, os, signal, sys
import ray
from ray._private import ray_constants
import psutil
from replaybank.adapters.ray import Workers
from tests.adapters.ray.remote_envs import needs_home

def state():
    return dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, signal.getsignal(signal.SIGTERM)

before, home = state(), os.environ["HOME"]
with Workers(lambda: needs_home(home), 1) as workers:
    assert workers.eval_model(1, None)[0] == [5] and os.environ["HOME"] == home
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections()]
    (dashboard,) = [p for p in processes if any(word.endswith("dashboard.py") for word in p.cmdline())]
    assert "--disable-frontend" in dashboard.cmdline()
    assert os.path.exists(os.path.join(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml"))
    print(json.dumps([end.ip for each in sockets for end in (each.laddr, each.raddr) if end]))
assert state() == before and not ray.is_initialized()
"""


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


@contextmanager
def started(home, *arguments):
    """A Python process with none of Ray's variables. Whatever it starts must end with it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, for Ray's socket paths
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        variables |= {"HOME": str(home), "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        variables |= {"PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'src'}"}
        variables.pop("PYTHONBREAKPOINT", None)  # which another test's Ray may have set
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()
        wait_until(lambda: not processes_using(folder), 30)
        assert not list(Path(folder).glob("replaybank-ray-*"))
    assert not list(home.iterdir())


def processes_using(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # Ray's workers overwrite their environment with their title, but keep their logs open.
            files = [file.path for file in process.open_files()]
            if process.environ().get("TMPDIR") == folder or any(path.startswith(folder) for path in files):
                found.append(process)
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_it_stays_on_loopback_though_ray_was_imported_first_and_its_settings_are_undone(home):
    with started(home, "-c", IMPORTS_RAY_FIRST) as process:
        output, _ = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0
    addresses = json.loads(output.splitlines()[-1])
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


@pytest.mark.parametrize("paths", [posixpath, ntpath], ids=["posix", "windows"])
def test_ray_finds_the_file_that_stops_its_metadata_requests(paths):
    with loopback_settings():
        assert Path(paths.expanduser("~/ray_bootstrap_config.yaml")).read_text() == "{}\n"


def test_ray_does_not_detect_a_tpu_which_it_would_look_up(monkeypatch):
    from ray._private.accelerators import TPUAcceleratorManager
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    # This step only counts devices. Ray makes its requests later, through the manager that it returns.
    detect = ResourceAndLabelSpec._get_current_node_accelerator
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    assert detect(0, {}) == (TPUAcceleratorManager, 4)
    assert detect(LOCAL_OPTIONS["num_gpus"], LOCAL_OPTIONS["resources"]) == (None, 0)


def test_a_signal_saves_a_checkpoint_and_no_process_outlives_the_command(home, tmp_path):
    run = tmp_path / "run"
    options = "--workers", 1, "--steps", 10**7, "--checkpoint-every", 1000, "--out", run
    with started(home, "-m", "replaybank", "train", "CartPole-v1", *options) as process:
        wait_until(lambda: process.poll() is not None or any(run.glob("checkpoints/*/*.json")), PATIENCE)
        groups = [os.getpgid(child.pid) for child in psutil.Process(process.pid).children()]
        assert groups and process.pid not in groups
        os.killpg(process.pid, signal.SIGTERM)  # as `timeout` does
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    (manifest,) = run.glob("checkpoints/*/checkpoint.json")
    steps = json.loads(manifest.read_text())["counters"]["num_timesteps"]
    assert load(manifest.with_name("buffer.safetensors")).size() == steps > 1000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("collect CartPole-v1 --steps 0 --out new", "--steps must be from 1"),
        ("collect CartPole-v1 --steps 5 --out new --workers 0", "--workers must be from 1"),
        ("collect CartPole-v1 --steps 5 --out text", "exists already"),
        ("collect CartPole-v1 --steps 5 --out text/new", "is not a folder"),
        ("collect CartPole-v1 --steps 5 --out new --deterministic", "needs a --model"),
        ("collect CartPole-v1 --steps 5 --out new --model absent", "No such file"),
        ("collect CartPole-v1 --steps 5 --out new --model text", "is not a model that SB3 saved"),
        ("collect Pendulum-v1 --steps 5 --out new --model cart.zip", "that it was trained on"),
        ("collect Blackjack-v1 --steps 5 --out new --model cart.zip", "that it was trained on"),
        ("collect PongNoFrameskp-v4 --steps 5 --out new", "PongNoFrameskip"),
        ("train CartPole-v1 --algo ppo --workers 2", "cannot take --workers"),
        ("train CartPole-v1 --address 127.0.0.1:9", "Give --workers"),
    ],
)
def test_a_bad_command_is_refused_before_ray_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("text")
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save("cart.zip")
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["cart.zip", "text"]


def test_an_address_where_no_cluster_listens_is_refused(tmp_path, capsys):
    with loopback_settings(), socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        options = "--out", str(tmp_path / "new"), "--address", f"127.0.0.1:{silent.getsockname()[1]}"
        assert main(["collect", "CartPole-v1", "--steps", "5", *options]) == 1
    assert "No Ray cluster answers at 127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(SAC, {"use_sde": True}), (TD3, {}), (PPO, {"use_sde": True}), (A2C, {}), (RecurrentPPO, {})],
)
def test_any_algorithms_file_acts_as_the_model_did(algorithm, options, tmp_path):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(policy, "Pendulum-v1", policy_kwargs={"net_arch": [8]}, device="cpu", **options)
    model.save(tmp_path / "model.zip")
    saved, obs, starts = from_file(tmp_path / "model.zip"), np.ones((1, 3), np.float32), np.ones(1, bool)
    saved.check_fits(model.observation_space, model.action_space)
    assert saved.predict(obs, None, starts, True)[0] == model.predict(obs, None, starts, True)[0]
    sampled = {saved.predict(obs, None, starts, False)[0].item() for _ in range(30)}
    assert (len(sampled) > 1) == (algorithm is not TD3)


def test_a_saved_exploration_rate_is_kept(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    model.exploration_rate = 1.0
    model.save(tmp_path / "model.zip")
    saved, obs, starts = from_file(tmp_path / "model.zip"), np.ones((64, 4), np.float32), np.ones(64, bool)
    assert [len(set(saved.predict(obs, None, starts, best)[0])) for best in (True, False)] == [1, 2]


SHARES_WITHOUT_SB3 = """
import json, sys
sys.modules["torch"] = sys.modules["stable_baselines3"] = None
import psutil, pytest, ray
import replaybank.adapters.ray as adapter
from tests.adapters.ray.sharing import codes, new_bank, play

with pytest.raises(ModuleNotFoundError, match=r"replaybank\\[sb3\\]"):
    adapter.Workers
with adapter.SharedBank(new_bank(), min_size=5) as shared:
    writer, unused, shard = shared.writer(), shared.writer(), shared.shard(0)
    play(writer, codes(0, 5))
    writer.flush()
    assert len(shard.sample(3).id) == 3
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections()]
    print(json.dumps([end.ip for each in sockets for end in (each.laddr, each.raddr) if end]))
for each in (writer, unused):
    with pytest.raises(ConnectionError, match="not connected to Ray"):
        each.flush()
del writer
assert len(shard) == 5 and not ray.is_initialized()
"""


def test_a_shared_bank_needs_no_torch_stays_on_loopback_and_starts_no_ray_once_closed(home):
    with started(home, "-c", SHARES_WITHOUT_SB3) as process:
        output, _ = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0
    addresses = json.loads(output.splitlines()[-1])
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
