"""`replaybank convert`, `replaybank inspect` on a data set, and the example that trains from a file."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from replaybank import Bank
from replaybank.cli import main
from tests.datasets import files


@pytest.fixture
def source(tmp_path):
    return files.robomimic(tmp_path / "my demos.hdf5", has_next_obs=False)


@pytest.mark.parametrize("flags", [[], ["--directory"]])
def test_convert(source, tmp_path, capsys, flags):
    command = ["convert", str(source), str(tmp_path / "bank"), *flags]
    assert main([*command, "--keys", "eef_pos", "--json"]) == 0
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert (figures["episodes"], figures["steps"], printed.err) == (12, 45, "")
    assert figures["source_bytes"] == source.stat().st_size > figures["target_bytes"] > 0
    assert (tmp_path / "bank").is_dir() == bool(flags)
    assert main(command) == 1  # It overwrites nothing.
    obs = Bank.load(tmp_path / "bank").episodes[10].obs[:]
    assert list(obs) == ["eef_pos"]
    assert_array_equal(obs["eef_pos"], files.states(10, 7))


def test_a_terminal_gets_a_progress_bar(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["convert", str(source), str(tmp_path / "bank")]) == 0
    assert "0/12" in capsys.readouterr().err


def test_a_failed_conversion_leaves_nothing(source, tmp_path, capsys):
    source.write_bytes(source.read_bytes()[:5000])
    assert main(["convert", str(source), str(tmp_path / "bank")]) == 1
    assert "cut short" in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_inspect(source, tmp_path, capsys):
    assert main(["inspect", str(source), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["transitions"], summary["episodes"], summary["lengths"]["max"]) == (45, 12, 7)
    assert main(["inspect", str(source), "--episode", "1", "--gif", str(tmp_path / "a.gif")]) == 0
    assert "Data set" in capsys.readouterr().out and (tmp_path / "a.gif").exists()


def test_convert_needs_only_its_own_extra(source, tmp_path):
    def convert(*absent):
        script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import replaybank.cli as cli"
        command = [
            sys.executable,
            "-c",
            f"{script}; sys.exit(cli.main())",
            "convert",
            source,
            tmp_path / "bank",
        ]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    heavy = "torch", "stable_baselines3", "cv2", "yaml", "pydantic", "minari"
    assert "replaybank[datasets]" in convert(*heavy, "h5py").stderr
    assert "Steps     45" in convert(*heavy).stdout


def test_the_example_learns_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bank_from_file.py"))
    losses = example["main"](["--epochs", "4"])
    assert losses[-1] < losses[0] / 3 and (tmp_path / "policy.pt").exists()
