"""Running the command line in this process and in another, on small environments."""

import csv
import multiprocessing
import os
import sys
import time

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from replaybank.cli import main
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
