"""Running the command line in this process and in another, on small environments."""

import csv
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import replaybank
from replaybank.cli import main
from replaybank.runs.checkpoints import store
from tests.scripted import Counter, Goals, Picture

# Gymnasium imports the module before the colon, so these ids work in any process.
COUNTER, GOALS, PICTURE, KEYPAD = (
    f"{__name__}:{name}-v0" for name in ("Counter", "Goals", "Picture", "Keypad")
)
gym.register("Counter-v0", Counter)
gym.register(
    "Thumbnail-v0", lambda: gym.wrappers.TimeAwareObservation(TimeLimit(Picture(), 9), flatten=False)
)
gym.register("Goals-v0", Goals)
gym.register("Picture-v0", Picture, kwargs={"shape": (36, 36, 1)})
gym.register("Keypad-v0", Counter, kwargs={"action_space": spaces.MultiDiscrete([2, 3])})
THUMBNAIL = f"{__name__}:Thumbnail-v0"  # a Dict with an image that is too small for a CNN


def command(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code


def progress(folder):
    with (folder / "progress.csv").open() as file:
        return list(csv.DictReader(file))


def _child(words, log):
    os.setsid()  # a group of its own, as in a terminal
    torch.set_num_threads(1)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    sys.exit(main(words))


def launch(log, *words):
    """The fork server imports torch once for all the processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["replaybank.runs.training", "torch._dynamo", "torch.utils.tensorboard"])
    process = context.Process(target=_child, args=([str(word) for word in words], log))
    process.start()
    return process


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.002)


class Dot(gym.Env):
    """Renders a red column that moves right at each step, on blue. Action 1 earns `reward`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self, render_mode=None, length=6, reward=1.0, size=(45, 51)):
        self.render_mode, self.length, self.reward, self.size = render_mode, length, reward, size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.reward * action, self.t == self.length, False, {}

    def render(self):
        frame = np.full((*self.size, 3), (0, 0, 200), np.uint8)
        frame[:, 6 * self.t : 6 * self.t + 6] = 200, 0, 0
        return frame


def never_starts(**arguments):
    raise SystemError("The environment was started.")


gym.register("Dot-v0", Dot)
gym.register("Never-v0", never_starts)
gym.register("Stack-v0", lambda: gym.wrappers.FrameStackObservation(Picture(shape=(36, 36, 3)), 3))
DOT, NEVER, STACK = (f"{__name__}:{name}-v0" for name in ("Dot", "Never", "Stack"))


def figures(capsys, *words):
    """What a command prints with --json."""
    capsys.readouterr()
    assert command(*words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    """The one line with which a command is refused."""
    capsys.readouterr()
    assert command(*words) in (1, 2)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def record(folder, name="run.json"):
    return json.loads((Path(folder) / name).read_text())


def saved_buffer(folder):
    return replaybank.load(store.newest(Path(folder) / "checkpoints") / store.SNAPSHOT)


def assert_holds_pendulums_torques(bank):
    """Pendulum's physics tells which torque the environment took at each step."""
    steps = bank.get(bank.ids)
    (_, sine, speed), next_speed = steps.obs.T, steps.next_obs[:, 2]
    torque = ((next_speed - speed) / 0.05 - 15 * sine) / 3
    free = np.abs(next_speed) < 8  # of the speed limit
    assert np.abs(torque[free]).max() > 1
    np.testing.assert_allclose(steps.action[free, 0], torque[free], atol=1e-4)
