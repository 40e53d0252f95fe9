"""The command line without the packages of the `sb3` extra."""

import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium import spaces

from replaybank import Bank
from tests.cli.commands import refusal

SB3_EXTRA = ["ale_py", "cv2", "pydantic", "stable_baselines3", "torch", "yaml", "yamlcore"]
WITHOUT_THEM = f"""
import sys
sys.modules.update(dict.fromkeys({SB3_EXTRA}))
from replaybank.cli import main
sys.exit(main())
"""
RUN = Path(__file__).with_name("run-v2")


def plainly(*words):
    return subprocess.run([sys.executable, "-c", WITHOUT_THEM, *words], capture_output=True, text=True)


def test_help_needs_none_of_them():
    done = plainly("--help")
    assert (done.returncode, done.stderr) == (0, "") and "inspect" in done.stdout


def test_inspecting_a_bank_needs_none_of_them():
    with Bank(10, spaces.Discrete(9), spaces.Discrete(2), directory="folder") as bank:
        bank.add(0, 1, 1.0, 1, True, False)
        bank.save("snapshot")
    for path in ("folder", "snapshot"):
        done = plainly("inspect", path)
        assert (done.returncode, done.stderr) == (0, "") and "1 of 10" in done.stdout


@pytest.mark.parametrize(
    "words",
    [
        ("train", "CartPole-v1"),
        ("eval", RUN),
        ("play", RUN),
        ("compare", RUN),
        ("collect", "CartPole-v1", "--steps", "1", "--out", "play"),
        ("inspect", RUN),
        ("inspect", RUN / "checkpoints" / "step-000000000040" / "buffer.safetensors"),
    ],
)
def test_what_needs_them_names_the_extra(words):
    done = plainly(*words)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "replaybank[sb3]" in done.stderr


@pytest.mark.parametrize("module", SB3_EXTRA)
def test_each_one_that_is_missing_is_named(capsys, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    error = refusal(capsys, "train", "CartPole-v1")
    assert module in error and "replaybank[sb3]" in error
