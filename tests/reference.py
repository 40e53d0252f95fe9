"""Reading the pages of the API reference, and running the examples of the docstrings that they show."""

import doctest
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from replaybank._attributes import Measured
from replaybank.bank.reading.readable import Readable

PAGES = sorted((Path(__file__).parents[1] / "docs" / "api").glob("*.rst"))
MIXINS = Readable, Measured  # their members are shown under each subclass
_INDENTED = r"\n\n((?: {2,}.*\n|\n)+)"


class Entry(NamedTuple):
    page: Path
    module: str
    name: str

    def __str__(self):
        return f"{self.module}.{self.name}"

    @property
    def value(self) -> Any:
        return getattr(import_module(self.module), self.name)


def _entries(page):
    directives = r"^\.\. (currentmodule|auto\w+):: (\S+)"
    for kind, name in re.findall(directives, page.read_text("utf-8"), re.MULTILINE):
        if kind == "currentmodule":
            module = name
        else:
            yield Entry(page, module, name)


ENTRIES = [entry for page in PAGES for entry in _entries(page)]


def members(cls):
    """The public methods and properties that a class defines itself, in their order."""
    classes = [cls, *(base for base in MIXINS if base in cls.__bases__)] if inspect.isclass(cls) else []
    own = [name for each in classes for name in vars(each) if not name.startswith("_")]
    found = {name: getattr(cls, name, None) for name in own}
    return {name: x for name, x in found.items() if inspect.isroutine(x) or isinstance(x, property)}


def run_examples(entry):
    """Run the page's opening code, the entry's example and those of its members, in one namespace."""
    module = import_module(entry.module)
    namespace = {name: getattr(module, name) for name in [*getattr(module, "__all__", ()), entry.name]}
    opening = re.search(f"code-block:: python{_INDENTED}", entry.page.read_text("utf-8"))
    exec(textwrap.dedent(opening[1]), namespace)
    for each in [entry.value, *members(entry.value).values()]:
        text = inspect.cleandoc(each.__doc__ or "") + "\n"
        for block in re.findall(f"Example::{_INDENTED}", text):
            exec(compile(textwrap.dedent(block), str(entry), "exec"), namespace)
        session = doctest.DocTestParser().get_doctest(text, namespace, str(entry), None, None)
        assert not doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed
        namespace = session.globs
    return namespace
