"""The experiment of docs/command-line.md, with shorter runs."""

import json
import re
import shutil
from glob import glob
from itertools import product
from pathlib import Path

from PIL import Image

from tests.cli.commands import command

ROOT = Path(__file__).parents[2]
SECTIONS = (ROOT / "docs" / "command-line.md").read_text("utf-8").split("\n## ")
(PAGE,) = [section for section in SECTIONS if section.startswith("An experiment")]


def test_the_page_shows_the_example_file():
    (shown,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert (ROOT / "examples" / "catch.yaml").read_text("utf-8").endswith(shown)


def test_the_commands_run(tmp_path, monkeypatch, capsys):
    for name in ("catch.py", "catch.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    train, *others = re.findall(r"^ *replaybank (.*)", PAGE, re.MULTILINE)
    for seed, rate in product(*map(str.split, re.findall(r"for \w+ in (.*); do", PAGE))):
        words = train.replace("$seed", seed).replace("$rate", rate).split()
        assert command(*words, "--steps=60", "--eval-every=60", "--eval-episodes=1") == 0
    for line in others:
        assert command(*[path for word in line.split() for path in glob(word) or [word]]) == 0

    assert Image.open("curves.png").format == "PNG" and Image.open("catch.gif").n_frames > 50
    capsys.readouterr()
    assert command("compare", *glob("runs/*"), "--json") == 0
    assert set(json.loads(capsys.readouterr().out)["differing"]) == {"seed", "learning_rate"}
