"""The shape of the package: its layers, its imports and its public names."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import replaybank

SOURCE = Path(replaybank.__file__).parent
# A module may import from its own folder and from the rows below.
LAYERS = [
    "__init__ __main__",
    "cli",
    "datasets",
    "adapters",
    "inspection",
    "runs",
    "evaluation warmup agent algorithms migration",
    "collection loading",
    "buffers envs",
    "records",
    "bank",
    "device disk",
    "legacy",
    "sampling",
    "storage",
    "schema",
    "codec",
    "_core _lock",
    "_arguments _attributes _class_only _extras _files _saved _scores",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_downward():
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).with_suffix("").parts
        for package, *inner in imports(path):
            if package == "replaybank" and inner and inner[0] != own[0]:
                assert DEPTH[inner[0]] > DEPTH[own[0]], f"{path} imports {'.'.join(inner)}"
            elif package == "replaybank" and own[0] == "adapters":
                assert inner[1] == own[1], f"{path} imports another adapter"
            elif own[0] == "codec":
                assert package not in ("gymnasium", "stable_baselines3"), f"{path} knows of RL"


def test_the_ring_is_private_to_the_bank():
    private = {"_ring", "_held", "_lens", "_read", "_read_all", "_over", "_contents", "_changeable_ring"}
    for path in SOURCE.rglob("*.py"):
        if path.relative_to(SOURCE).parts[0] != "bank":
            for name in imports(path):
                assert name[-1] != "Ring" and name[1:3] != ["bank", "ring"], f"{path} imports the ring"
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and node.attr in private:
                    assert "bank" not in ast.unparse(node.value), f"{path}:{node.lineno} reaches into a bank"


IMPORT_ALL = """
import os, random, signal, sys, warnings
import cv2, numpy, stable_baselines3, torch
for optional in "envpool minari mlpro ray sb3_contrib tianshou".split():
    sys.modules[optional] = None

def state():
    seeds = random.getstate(), numpy.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    return seeds, dict(os.environ), list(warnings.filters), torch.get_num_threads(), signal.getsignal(2)

before = state()
from replaybank import *
assert state() == before, [i for i, (a, b) in enumerate(zip(state(), before)) if a != b]
import replaybank
for name in ("PrioritizedQRDQN", "CompressedMaskableRolloutBuffer"):
    try:
        getattr(replaybank, name)
    except ImportError as error:
        assert "replaybank[contrib]" in str(error)
    else:
        sys.exit(f"{name} needs no sb3-contrib")
"""


def test_importing_prints_nothing_changes_nothing_and_needs_no_extra():
    result = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_type_checkers_see_every_public_name():
    declared = {name[-1] for name in imports(SOURCE / "__init__.py") if name[0] == "replaybank"}
    declared.remove("_extras")
    assert declared >= set(replaybank.__all__)
    assert all(getattr(replaybank, name).__name__ == name for name in declared)
    with pytest.raises(AttributeError):
        _ = replaybank.CompressedBuffer
