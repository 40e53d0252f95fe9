"""The environment flags, and `collect` in this process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

import replaybank
from replaybank.envs.pixels import ChannelsFirst, needs_channel_axis
from replaybank.runs.config.signatures import as_annotated
from tests.cli.commands import (
    COUNTER,
    DOT,
    PICTURE,
    STACK,
    Dot,
    command,
    figures,
    record,
    refusal,
    saved_buffer,
)
from tests.scripted import Counter

SHORT = "--steps", 12, "--eval-episodes", 1, "--set", "batch_size=2", "--out", "run"
gym.register("Forwarding-v0", lambda **arguments: Counter(**arguments))


def collected(*words, out="play"):
    assert command("collect", *words, "--out", out) == 0
    return replaybank.load(out)


def rendering(step):
    env = Dot()
    env.t = step
    return env.render().transpose(2, 0, 1)


def test_a_repeated_action_is_rendered_once_and_colour_frames_are_stacked_as_channels():
    buffer = collected(DOT, "--pixels", "--frame-stack", 2, "--action-repeat", 4, "--steps", 40, "--seed", 0)
    assert np.array_equal(buffer.observations[0, 0], np.concatenate([rendering(0), rendering(0)]))
    assert np.array_equal(buffer.next_observations[1, 0], np.concatenate([rendering(4), rendering(6)]))
    assert buffer.rewards.ravel().tolist() == (buffer.actions.ravel() * ([4, 2] * 20)).tolist()


def test_pendulum_trains_a_cnn_and_every_command_rebuilds_its_environment(capsys):
    flags = "--pixels --resize 36 --frame-stack 3 --action-repeat 2 --env-arg max_episode_steps=8"
    assert command("train", "Pendulum-v1", "--algo", "sac", *flags.split(), *SHORT) == 0
    assert "CnnPolicy on 9 x 36 x 36" in capsys.readouterr().out
    assert command("train", "--resume", "run", "--steps", 16) == 0
    assert saved_buffer("run").dones[:16, 0].tolist() == [0, 0, 0, 1] * 4
    assert len(figures(capsys, "eval", "run", "--episodes", 2)["scores"]) == 2
    for out, model in enumerate(["run", "run/model.zip", *Path().glob("run/checkpoints/*/model.zip")]):
        buffer = collected("--model", model, "--steps", 4, out=str(out))
        assert (buffer.observation_space.shape, buffer.dones.sum()) == ((9, 36, 36), 1)


def test_a_large_rendering_is_resized_unless_a_size_is_given():
    words = DOT, "--pixels", "--env-arg", "size=[200,300]", "--steps", 1
    assert collected(*words).observation_space.shape == (84, 84, 3)
    grey = collected(*words, "--resize", 40, "--grayscale", "--frame-stack", 4, out="grey")
    assert grey.observation_space.shape == (4, 40, 40)


def test_an_environments_own_stack_of_colour_frames_gets_a_cnn():
    assert command("train", STACK, *SHORT) == 0
    assert record("run")["hyperparameters"]["policy"] == "CnnPolicy"
    assert saved_buffer("run").next_observations[2, 0][::3, 0, 2].tolist() == [1, 2, 3]  # the step numbers


def test_a_model_that_was_trained_on_an_unmerged_stack_still_collects():
    DQN("MlpPolicy", gym.make(STACK), buffer_size=1, policy_kwargs={"net_arch": [2]}).save("old.zip")
    assert collected(STACK, "--model", "old.zip", "--steps", 2).observation_space.shape == (3, 36, 36, 3)


@pytest.mark.parametrize(
    ("shape", "merged"),
    [
        ((2, 40, 36, 3), (6, 40, 36)),
        ((2, 3, 40, 36), (6, 40, 36)),
        ((40, 36), (1, 40, 36)),
        ((40, 36, 3), None),
        ((2, 8, 8, 3), None),
    ],
)
def test_the_layouts_that_are_merged_in_a_dict_too(shape, merged):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), count=spaces.Discrete(2))
    env = ChannelsFirst(gym.wrappers.TransformObservation(Counter(), lambda _: space.sample(), space))
    assert needs_channel_axis(space) == bool(merged)
    assert (
        env.observation_space["image"].shape == (merged or shape) and env.reset()[0] in env.observation_space
    )


def test_wrappers_apply_in_order_with_their_arguments():
    Path("file.yaml").write_text(
        "env_wrapper:\n- gymnasium.wrappers.TimeLimit: {max_episode_steps: 3}\n"
        "- gymnasium.wrappers:TimeAwareObservation"
    )
    assert command("train", COUNTER, "--config", "file.yaml", "--env-arg", "reward=2", *SHORT) == 0
    assert saved_buffer("run").observations[:4, 0, 3].tolist() == [0, 1, 2, 0]
    assert record("run", "result.json")["scores"] == [6]


def test_a_wrapper_that_wants_a_tuple_gets_one_on_resuming_too():
    wrappers = "wrappers=[{gymnasium.wrappers:ResizeObservation: {shape: [40,40]}}]"
    assert command("train", PICTURE, "--env-arg", "shape=[36,36,3]", "--set", wrappers, *SHORT) == 0
    assert command("train", "--resume", "run", "--set", wrappers, "--steps", 14) == 0
    assert saved_buffer("run").observation_space.shape[1:] == (40, 40)


@pytest.mark.parametrize(
    ("annotation", "kind"),
    [
        (tuple, tuple),
        (int | tuple[int, ...], tuple),
        ("Optional[Tuple[List[int], Unknown]]", tuple),
        ("np.floating | np.ndarray", np.ndarray),
        (np.typing.NDArray[np.float32], np.ndarray),
        (list[tuple[int, int]], list),
        ("tuple[int, int] | Sequence[int]", list),
        (Any, list),
    ],
)
def test_a_list_becomes_what_its_annotation_asks_for(annotation, kind):
    class Parent:
        def __init__(self, size: annotation): ...

    class Child(Parent):
        def __init__(self, **kwargs): ...

    assert type(as_annotated(Child, {"size": [1, 2]})["size"]) is kind


def with_a_scalar(env):
    space = spaces.Dict(state=env.observation_space, height=spaces.Box(0, 1, ()))
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"state": obs, "height": np.ones((), "f")}, space
    )


def test_a_dict_with_a_scalar_is_flattened():
    assert command("train", COUNTER, "--wrapper", f"{__name__}:with_a_scalar", *SHORT) == 0
    assert saved_buffer("run").observation_space.shape == (4,)


class Dark(gym.ObservationWrapper):
    def observation(self, observation):
        return observation * 0


def test_the_flags_apply_to_atari_games():
    words = "ALE/Pong-v5", "--steps", 3, "--resize", 42, "--frame-stack", 2, "--action-repeat", 2
    plain, dark = collected(*words), collected(*words, "--wrapper", f"{__name__}:Dark", out="dark")
    assert plain.observation_space.shape == dark.observation_space.shape == (2, 42, 42)
    assert np.any(plain.observations[:]) and not np.any(dark.observations[:])
    assert collected(*words, "--env-arg", "full_action_space=true", out="full").action_space.n == 18


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{COUNTER} --pixels", "cannot render"),
        (f"{STACK} --pixels", "cannot render"),
        (f"{STACK} --pixels --env-arg max_episode_steps=3", "cannot render"),
        (f"{__name__}:Forwarding-v0 --pixels", "cannot render"),
        (f"{DOT} --pixels --env-arg size=[-1,1]", "failed to render: negative dimensions"),
        ("CartPole-v1 --resize 64", "Add --pixels"),
        (f"{STACK} --grayscale", "needs a grey or RGB image"),
        (f"{DOT} --env-arg lenght=3", "Did you mean length?"),
        ("FrozenLake-v1 --env-arg map_name=9x9", "does not take --env-arg"),
        ("FrozenLake-v1 --env-arg is_slippery=never", "must be true or false"),
        ("CartPole-v1 --wrapper gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("CartPole-v1 --wrapper builtins:str", "must return a Gymnasium environment"),
        ("CartPole-v1 --policy CnnPolicy", "Use --pixels"),
        (f"{DOT} --pixels --set normalize=true", "normalize.norm_obs=false"),
        ("ALE/Pong-v5 --env-arg mode=1", "--backend sb3 takes"),
        ("ALE/Pong-v5 --backend ale --wrapper gymnasium:Wrapper", "Use --backend sb3"),
    ],
)
def test_flags_that_do_not_fit_the_environment(capsys, words, message):
    assert message in refusal(capsys, "train", *words.split())
    assert os.listdir() == []


def test_a_module_in_the_current_folder_is_found(tmp_path, monkeypatch):
    Path("my_module.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'tests.scripted:Counter')"
    )
    monkeypatch.setattr(sys, "path", before := [path for path in sys.path if path not in ("", ".")])
    assert collected("my_module:Mine-v0", "--steps", 2).size() == 2
    assert str(tmp_path) not in before


def test_collect_needs_no_ray_and_a_seed_repeats_it(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    first, second, other = (
        figures(capsys, "collect", "CartPole-v1", "--steps", 200, "--seed", seed, "--out", name)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first["transitions"] == 200 and first["scores"] == second["scores"] != other["scores"]
    assert np.array_equal(*(replaybank.load(name).observations[:] for name in "ab"))
    assert "replaybank[ray]" in refusal(
        capsys, "collect", "CartPole-v1", "--steps", 2, "--workers", 1, "--out", "d"
    )


@pytest.mark.parametrize("words", [["compare", Path(__file__).with_name("run-v1")], ["train", "--help"]])
def test_a_closed_pipe_is_a_quiet_exit(words):
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([sys.executable, "-m", "replaybank", *words], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_ascii_terminal_gets_the_table_with_escapes():
    for name, task in [("für", "tür"), ("plain", "door")]:
        shutil.copytree(Path(__file__).with_name("run-v1"), name)
        edited = record(name)
        edited["settings"]["env_args"] = {"task": task}
        Path(name, "run.json").write_text(json.dumps(edited))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    words = sys.executable, "-m", "replaybank", "compare", "für", "plain"
    _, first, second, _ = subprocess.run(
        words, env=ascii_only, capture_output=True, check=True
    ).stdout.splitlines()
    assert first.endswith(rb"task=t\xfcr") and first.index(b"task=") == second.index(b"task=")


def test_inspect_survives_a_closed_pipe_and_names_sb3s_files(capsys, monkeypatch):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    model.save("model.zip")
    model.save_replay_buffer("buffer.pkl")
    assert (
        "is a pickle" in (line := refusal(capsys, "inspect", "buffer.pkl")) and "load_replay_buffer" in line
    )
    assert "an SB3 model" in refusal(capsys, "inspect", "model.zip")
    read, write = os.pipe()
    os.close(read)
    with open(write, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert command("inspect", Path(__file__).with_name("run-v1")) == 0
    assert capsys.readouterr().err == ""
