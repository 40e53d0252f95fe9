"""An sdist becomes a wheel, which works outside the checkout, where nothing can be written."""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.bank import test_light

ROOT = Path(__file__).parents[1]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-compile"]
# The tools in this environment, and a build that takes a quarter of the usual time.
BUILDING = os.environ | {
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    "SKBUILD_CMAKE_BUILD_TYPE": "None",
    "SKBUILD_CMAKE_DEFINE": "CMAKE_UNITY_BUILD=ON",
}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, env=BUILDING, check=True)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def site(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([*PIP_INSTALL, "--no-deps", "--target", folder, sdist], env=BUILDING, check=True)
    # Permissions do not stop root, but nobody can make a folder where a file is.
    for module in folder.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    return folder


@pytest.fixture
def python(site, tmp_path):
    """It skips `site`, through which an editable install would take the place of the wheel."""
    blocked = tmp_path / "a file"
    blocked.touch()
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": path, "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}

    def run(*words):
        command = [sys.executable, "-S", *words]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run("-c", "from replaybank._core import processor; print(processor.__file__)").startswith(
        str(site)
    )
    return run


def test_it_has_its_types_and_needs_only_the_light_packages(site):
    assert (site / "replaybank" / "py.typed").exists()
    assert (site / "replaybank" / "_core" / "__init__.pyi").exists()
    (installed,) = distributions(path=[str(site)])
    needs = [Requirement(each) for each in installed.requires]
    assert {need.name.replace("-", "_") for need in needs if not need.marker} == test_light.DEPENDENCIES


def test_a_bank_works(python):
    python(test_light.__file__)


def test_the_command_trains(python, site, tmp_path):
    words = "train", "PongNoFrameskip-v4", "--steps=40", "--eval-episodes=0", "--out=run"
    python(site / "bin" / "replaybank", *words)
    assert (tmp_path / "run" / "model.zip").exists()


def test_with_no_compiler_it_stops_before_it_looks_for_dependencies(sdist, tmp_path):
    command = [*PIP_INSTALL, "--target", tmp_path, f"{sdist}[sb3]"]
    environment = BUILDING | {"CXX": "no-such-compiler"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "metadata-generation-failed" in result.stderr
    assert "sudo apt install g++" in result.stderr
