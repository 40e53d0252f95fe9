"""The API reference holds every public name, each is documented in full, and its examples run."""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module

import pytest

import replaybank.adapters
from tests.reference import ENTRIES, MIXINS, members, run_examples
from tests.test_package import SOURCE, imports

PUBLIC_MODULES = [
    "replaybank.datasets",
    *(f"replaybank.envs.{name}" for name in ("atari", "factory", "supervised", "vector", "workers")),
    *(each.name for each in pkgutil.iter_modules(replaybank.adapters.__path__, "replaybank.adapters.")),
]


def test_the_reference_holds_each_public_class_and_function_once():
    declared = [name[-1] for name in imports(SOURCE / "__init__.py") if name[0] == "replaybank"]
    public = [getattr(replaybank, name) for name in declared]
    for module in map(import_module, PUBLIC_MODULES):
        public += [getattr(module, name) for name in module.__all__]
    shown = [entry.value for entry in ENTRIES]
    assert set(shown) == set(filter(callable, public))
    assert len(shown) == len(set(shown))


def omissions(text, function):
    """What a docstring leaves out about a function, or says of an argument that it does not have."""
    signature = inspect.signature(function)
    arguments = set(signature.parameters) - {"self"}
    yield from arguments ^ set(re.findall(r":param (\w+):", text))
    if signature.return_annotation not in (None, "None", signature.empty) and ":returns:" not in text:
        yield "its result"
    if re.search(r"^ +raise \w", inspect.getsource(function), re.MULTILINE) and ":raises " not in text:
        yield "its errors"


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_arguments_results_errors_and_an_example_are_documented(entry):
    value = entry.value
    text, missing = value.__doc__ or "", {}
    assert "Example::" in text or ">>>" in text
    assert "+SKIP" not in text
    refers_to_another = "has the arguments" in text and ":param " not in text
    if not inspect.isclass(value):
        missing[entry.name] = list(omissions(text, value))
    elif "__init__" in vars(value) and not dataclasses.is_dataclass(value) and not refers_to_another:
        missing["__init__"] = list(omissions(text, value.__init__))
    for name, member in members(value).items():
        if any(hasattr(parent, name) for parent in value.__bases__ if parent not in MIXINS):
            continue  # the parent's documentation holds
        if not member.__doc__:
            missing[name] = ["a docstring"]
        elif not isinstance(member, property) and "has the arguments" not in member.__doc__:
            missing[name] = list(omissions(member.__doc__, member))
    assert {name: each for name, each in missing.items() if each} == {}


# Ray's example runs on the cluster of the Ray tests.
@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.page.stem != "ray"], ids=str)
def test_examples_run(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run_examples(entry)
