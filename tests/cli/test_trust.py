"""Run folders and models that come from someone else."""

import base64
import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_zip_file

import replaybank
from replaybank.runs.checkpoints import pickled_data
from replaybank.runs.folder import RunFolder
from replaybank.runs.policies.policy_loading import from_file, from_run
from tests.cli.commands import COUNTER, DOT, GOALS, PICTURE, command, figures, record, refusal

SHORT = "--steps", 8, "--eval-episodes", 0, "--set", "batch_size=2", "--out", "run"
USES = [
    ("eval", "run", "--episodes", 1),
    ("play", "run"),
    ("collect", "--model", "run", "--steps", 3, "--out", "play"),
    ("train", "--resume", "run", "--steps", 44),
]
MODULE = """
import os, gymnasium
os.makedirs("ran", exist_ok=True)
gymnasium.register("Theirs-v0", "tests.cli.commands:Dot")
def wrap(env):
    return env
"""


@pytest.fixture(autouse=True)
def as_the_installed_command(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    yield
    sys.modules.pop("theirs", None)


class MakesAFolder:
    def __reduce__(self):
        return os.makedirs, ("ran", 0o777, True)


def old_run(name="run-v2"):
    shutil.copytree(Path(__file__).with_name(name), "run")


def rewrite(model, member, change):
    with zipfile.ZipFile(model) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(model, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == member else data)


def with_code_in_each_pickle(text):
    data = json.loads(text)
    for value in data.values():
        if isinstance(value, dict) and ":serialized:" in value:
            value[":serialized:"] = base64.b64encode(pickle.dumps(MakesAFolder())).decode()
    return json.dumps(data)


def test_no_command_runs_the_pickles_in_a_runs_models(capsys):
    old_run()
    honest = figures(capsys, "eval", "run")
    for model in Path("run").rglob("*.zip"):
        rewrite(model, "data", with_code_in_each_pickle)
    assert figures(capsys, "eval", "run") == honest
    (model,) = Path().glob("run/checkpoints/*/model.zip")
    shutil.copy(model, "alone.zip")
    assert command("collect", "--model", model, "--steps", 3, "--out", "direct") == 0
    assert "holds code" in refusal(capsys, "eval", "run", "--best")  # in place of its normalization
    assert "--trust" in refusal(capsys, "collect", DOT, "--model", "alone.zip", "--steps", 3, "--out", "no")
    for words in [("compare", "run"), ("inspect", "run"), *USES]:
        assert command(*words) == 0
    assert not os.path.exists("ran")


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_that_hold_code_are_refused(capsys, zipped):
    old_run()
    th.save({"weight": MakesAFolder()}, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    rewrite(next(Path().glob("run/checkpoints/*/model.zip")), "policy.pth", lambda _: file.getvalue())
    for words in USES:
        assert "is not a model that SB3 saved" in refusal(capsys, *words)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("settings", {"env_id": "theirs:Theirs-v0"}),
        ("settings", {"wrappers": ["theirs.wrap"]}),
        ("settings", {"wrappers": ["builtins:print"]}),
        ("settings", {"wrappers": [{"stable_baselines3.common.monitor:Monitor": {"filename": "ran/"}}]}),
        ("settings", {"wrappers": ["replaybank.__main__:main"]}),
        ("hyperparameters", {"policy": "theirs:Policy"}),
        ("hyperparameters", {"replay_buffer_class": "theirs:Buffer"}),
        ("hyperparameters", {"policy_kwargs": {"activation_fn": "nn.theirs.Activation"}}),
        ("hyperparameters", {"policy_kwargs": {"optimizer_class": "theirs:Optimizer"}}),
        ("hyperparameters", {"policy_kwargs": {"features_extractor_class": "theirs:Extractor"}}),
    ],
)
def test_code_that_a_run_names_is_not_run(capsys, part, edit):
    old_run()
    Path("theirs.py").write_text(MODULE)
    good = record("run")
    Path("run/run.json").write_text(json.dumps(good | {part: good[part] | edit}))
    for words in USES:
        assert "add --trust" in refusal(capsys, *words)
    assert command("compare", "run") == command("inspect", "run") == 0
    assert sorted(os.listdir()) == ["run", "theirs.py"]


def test_a_runs_folder_is_not_searched_for_optional_modules(monkeypatch):
    assert command("train", DOT, *SHORT) == 0
    monkeypatch.chdir("run")
    paths = []
    monkeypatch.setattr("tests.cli.commands.Dot.close", lambda _: paths.extend(sys.path))
    assert command("eval", ".", "--episodes", 1) == 0
    assert paths and os.getcwd() not in paths


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_the_users_own_code_needs_no_flag_but_its_namesake_does(tmp_path, capsys, monkeypatch):
    Path("theirs.py").write_text(MODULE)
    assert command("train", "theirs:Theirs-v0", "--wrapper", "theirs:wrap", *SHORT) == 0
    for words in USES:
        del sys.modules["theirs"]
        assert command(*words) == 0

    shutil.copytree("run", "download/run")
    shutil.copy("theirs.py", "download")
    monkeypatch.chdir("download")
    for words in USES:
        del sys.modules["theirs"]
        assert "theirs:Theirs-v0, theirs:wrap" in refusal(capsys, *words) and not os.path.exists("ran")
        assert command(*words, "--trust") == 0
        os.rmdir("ran")


class OwnBuffer(replaybank.CompressedReplayBuffer):
    pass


def test_a_pickled_buffer_is_resumed_only_on_trust(capsys):
    assert command("train", COUNTER, "--set", f"replay_buffer_class={__name__}:OwnBuffer", *SHORT) == 0
    assert command("eval", "run", "--episodes", 1) == 0
    assert "as a pickle" in refusal(capsys, "train", "--resume", "run", "--steps", 12)
    assert figures(capsys, "train", "--resume", "run", "--steps", 12, "--trust")["transitions"] == 12


def test_a_model_with_a_class_of_its_own_collects_only_on_trust(capsys):
    class Activation(th.nn.Tanh):
        pass

    DQN("MlpPolicy", "CartPole-v1", buffer_size=1, policy_kwargs={"activation_fn": Activation}).save(
        "own.zip"
    )
    words = "collect", "CartPole-v1", "--model", "own.zip", "--steps", 3, "--out", "play"
    assert "add --trust" in refusal(capsys, *words)
    assert figures(capsys, *words, "--trust")["transitions"] == 3


@pytest.mark.parametrize(
    ("name", "words"), [("play.mp4", USES[1]), ("model.zip", USES[3]), (".lock", USES[3])]
)
def test_no_file_is_written_through_a_link_in_the_run(capsys, name, words):
    old_run()
    Path("notes").write_text("mine")
    Path("run", name).symlink_to("../notes")
    assert "is a link" in refusal(capsys, *words)
    assert Path("notes").read_text() == "mine"


def assert_acts_as_sb3s_loading(folder, path):
    agents = [from_run(folder, path), from_file(path), from_file(path, trusted=True)]
    attributes = load_from_zip_file(path)[0]
    for agent in agents:
        policy = agent._policy
        assert (type(policy), policy.observation_space, policy.action_space, agent.steps) == tuple(
            attributes[name]
            for name in ("policy_class", "observation_space", "action_space", "num_timesteps")
        )
    attributes["observation_space"].seed(0)
    for seed in range(10):
        obs, actions = attributes["observation_space"].sample(), []
        for agent in agents:
            np.random.seed(seed)
            th.manual_seed(seed)
            actions.append([agent.predict(obs, None, np.ones(1, bool), best)[0] for best in (True, False)])
        np.testing.assert_equal(actions[:2], actions[1:])


@pytest.mark.parametrize(
    "words",
    [
        f"{PICTURE} --algo qrdqn --set policy_kwargs.n_quantiles=3",
        f"{GOALS} --set normalize=true --set policy_kwargs.activation_fn=ELU",
        "Pendulum-v1 --set use_sde=true --set normalize.clip_obs=0.5",
        "Pendulum-v1 --algo ppo --n-envs 2 --set use_sde=true --set normalize.norm_obs=false",
        "Pendulum-v1 --algo td3",
        "ALE/Pong-v5 --resize 36",
    ],
)
def test_a_rebuilt_policy_acts_as_the_unpickled_one(words):
    assert command("train", *words.split(), *SHORT) == 0
    for path in Path("run").rglob("model.zip"):
        assert_acts_as_sb3s_loading(RunFolder(Path("run")), path)


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v2-pieces"])
def test_the_policies_of_earlier_releases_are_rebuilt(name):
    folder = RunFolder(Path(__file__).with_name(name))
    for path in folder.path.rglob("*.zip"):
        assert_acts_as_sb3s_loading(folder, path)


@pytest.mark.parametrize("protocol", [4, 5])
def test_pickled_arrays_and_spaces_are_read_whole(protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(2, 0, 1), cube[:, ::2], cube.astype(">i2"), np.float32(3)]
    space = spaces.Dict(
        a=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2), c=spaces.Discrete(3, start=1)
    )
    read = pickled_data.read(pickle.dumps([arrays, space, th.nn.ELU], protocol))
    np.testing.assert_equal(read[0], arrays)
    assert read[1:] == [space, "torch.nn.modules.activation:ELU"]
    with pytest.raises(ValueError, match="array of object"):
        pickled_data.read(pickle.dumps(np.array([None]), protocol))
