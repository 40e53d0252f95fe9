"""The wheel works outside the checkout, where nothing can be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_read_only_install_of_the_wheel_trains(tmp_path):
    source, site, blocked = tmp_path / "source", tmp_path / "site", tmp_path / "a file"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, source], check=True)
    assert (site / "replaybank" / "py.typed").exists()

    # Permissions do not stop root, but nobody can make a folder where a file is.
    blocked.touch()
    for module in (site / "replaybank").rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    environment = os.environ | {"PYTHONPATH": str(site), "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    environment.pop("NUMBA_CACHE_DIR", None)

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run(sys.executable, "-c", "import replaybank; print(replaybank.__file__)").startswith(str(site))
    run(
        site / "bin" / "replaybank",
        "train",
        "PongNoFrameskip-v4",
        "--steps=40",
        "--eval-episodes=0",
        "--out=run",
    )
    assert (tmp_path / "run" / "model.zip").exists()
