"""`replaybank train --buffer-directory`, and the run folders of each checkpoint format."""

import json
import os
import shutil
from pathlib import Path

import pytest
from stable_baselines3 import DQN

from replaybank import Bank
from replaybank.runs.checkpoints import store
from tests.cli.commands import COUNTER, NEVER, PICTURE, command, figures, record, refusal, saved_buffer
from tests.play import assert_same


def test_a_run_on_disk_resumes_from_anywhere_and_is_inspected_in_place(tmp_path, capsys, monkeypatch):
    words = "--steps", 24, "--buffer-size", 100, "--eval-episodes", 0, "--out", "run"
    assert command("train", PICTURE, *words, "--buffer-directory", "run/buffer") == 0
    assert f"{tmp_path / 'run/buffer'}, which" in capsys.readouterr().out
    assert DQN.load("run/model.zip").replay_buffer.bank.directory is None

    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert figures(capsys, "train", "--resume", "../run", "--steps", 32)["transitions"] == 32
    assert not os.listdir()
    for path in ("../run", "../run/buffer"):
        summary = figures(capsys, "inspect", path, "--plot", "plot.png")
        assert (summary["transitions"], summary["on_disk"]) == (32, True)


@pytest.mark.parametrize(("name", "version"), [("run-v1", 1), ("run-v2", 1), ("run-v2-pieces", 2)])
def test_a_run_of_any_checkpoint_format_resumes_in_memory_and_on_disk(capsys, name, version):
    original = Path(__file__).with_name(name)
    assert store.read_manifest(store.newest(original / "checkpoints"))["version"] == version
    assert figures(capsys, "inspect", original)["transitions"] == 40
    assert len(figures(capsys, "eval", original, "--episodes", 1)["scores"]) == 1
    old = saved_buffer(original).bank
    for copy, words in [("a", ()), ("b", ("--buffer-directory", "buffer"))]:
        shutil.copytree(original, copy)
        assert figures(capsys, "train", "--resume", copy, "--steps", 48, *words)["transitions"] == 48
    assert record("b")["settings"]["buffer_directory"] == os.path.realpath("buffer")
    for bank in (saved_buffer("a").bank, saved_buffer("b").bank, Bank.open("buffer", readonly=True)):
        assert len(bank) == 48
        assert_same(bank.get(old.ids)[:4], old.get(old.ids)[:4])


def test_a_directory_that_cannot_be_used_is_refused_before_the_run_begins(capsys):
    os.mkdir("full")
    Path("full/notes.txt").touch()
    for words, cause in [
        (("--buffer-directory", "full"), "other files"),
        (("--buffer-directory", "full/notes.txt"), "is a file"),
        (("--buffer-directory", "run", "--out", "run"), "folder of its own"),
        (("--buffer-directory", ""), "is empty"),
        (("--buffer-directory", "new", "--algo", "ppo"), "cannot take --buffer-directory"),
        (("--set", "replay_buffer_kwargs.directory=new"), "Set --buffer-directory"),
    ]:
        assert cause in refusal(capsys, "train", NEVER, *words)
    assert os.listdir() == ["full"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("knows_its_place", [True, False])  # Runs from before 0.4 do not.
@pytest.mark.parametrize("directory", ["run/buffer", "scratch/buffer"])
def test_a_copy_of_a_run_gets_a_buffer_of_its_own(capsys, directory, knows_its_place):
    words = "--steps", 8, "--eval-episodes", 0, "--out", "run", "--buffer-directory", directory
    assert command("train", COUNTER, *words) == 0
    if not knows_its_place:
        old = record("run")
        del old["folder"]
        Path("run/run.json").write_text(json.dumps(old))
    shutil.copytree("run", "copy")
    before = contents(directory)
    assert figures(capsys, "train", "--resume", "copy", "--steps", 16)["transitions"] == 16
    assert contents(directory) == before and len(Bank.open("copy/buffer", readonly=True)) == 16

    named = () if knows_its_place else ("--buffer-directory", directory)
    assert command("train", "--resume", "run", "--steps", 10, *named) == 0
    assert command("train", "--resume", "run", "--steps", 12) == 0
    assert [len(Bank.open(each, readonly=True)) for each in (directory, "copy/buffer")] == [12, 16]


def test_a_copy_whose_buffer_is_a_link_to_the_originals_is_refused(capsys):
    words = "--steps", 8, "--eval-episodes", 0, "--out", "run", "--buffer-directory", "buffer"
    assert command("train", COUNTER, *words) == 0
    shutil.copytree("run", "copy")
    Path("copy/buffer").symlink_to("../buffer")
    assert "Give --buffer-directory" in refusal(capsys, "train", "--resume", "copy", "--steps", 16)


def test_a_run_never_takes_over_anothers_directory(capsys):
    for name in "ab":
        words = "--steps", 8, "--eval-episodes", 0, "--out", name, "--buffer-directory", f"{name}.buffer"
        assert command("train", COUNTER, *words) == 0
    assert "already holds a bank" in refusal(capsys, "train", COUNTER, "--buffer-directory", "a.buffer")
    assert "another bank" in refusal(capsys, "train", "--resume", "b", "--buffer-directory", "a.buffer")
    assert record("b")["settings"]["buffer_directory"] == os.path.realpath("b.buffer")
