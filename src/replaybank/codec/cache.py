"""A cache of compiled kernels that cannot go stale, and whose failures only cost a compilation.

Numba's own cache watches only the file that defines a kernel, though constants and helpers from other files
are compiled into it. It also writes its index before its data, so a failed write leaves a fresh index that
points to old code. Here each entry is one file that carries a digest of its sources and its contents.
"""

import hashlib
import pickle
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, config, serialize

_IMPORT = re.compile(rb"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_SIZE = 32


@cache
def _scan(path: Path, stamp: tuple[int, int], root: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the files under `root` that it imports. `stamp` tells its versions apart."""
    source, files = path.read_bytes(), []
    for package, names in _IMPORT.findall(source):
        members = [b".".join(filter(None, (package, name))) for name in re.findall(rb"[\w.]+", names)]
        for module in (package, *members):
            place = root.parent.joinpath(*module.decode().split("."))
            if place.is_relative_to(root):
                files += [
                    file for file in (place.with_suffix(".py"), place / "__init__.py") if file.is_file()
                ]
    return hashlib.sha256(source).digest(), files


def _sources_digest(function: Callable[..., Any]) -> bytes:
    """Covers the function's module, and all that it imports from its own package, however indirectly."""
    root = Path(sys.modules[function.__module__.partition(".")[0]].__file__ or "").parent
    found: dict[Path, bytes] = {}
    waiting = [Path(function.__code__.co_filename)]
    while waiting:
        if (path := waiting.pop()) not in found:
            status = path.stat()
            found[path], imported = _scan(path, (status.st_mtime_ns, status.st_size), root)
            waiting += imported
    return b"".join(sorted(found.values()))


class _Files:
    """Stands in for Numba's index and data files."""

    def __init__(self, folder: str, function: Callable[..., Any]) -> None:
        self._folder = Path(folder)
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        # Taken on import: the files may change before the kernel is first called.
        self._sources = _sources_digest(function) + f"{numba.__version__} {llvmlite.__version__}".encode()

    def _path(self, key: Any) -> Path:
        signature, processor = key[:2]
        variant = repr((signature, processor, sys.implementation.cache_tag, bool(config.BOUNDSCHECK)))  # type: ignore[attr-defined]
        return self._folder / f"{self._name}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc"

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._sources + content).digest()

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:_DIGEST_SIZE] == self._seal(stored[_DIGEST_SIZE:]):
                return pickle.loads(stored[_DIGEST_SIZE:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        content, partial = serialize.dumps(compiled), self._folder / f"{secrets.token_hex(8)}.partial"
        try:
            partial.write_bytes(self._seal(content) + content)
            partial.replace(self._path(key))
        finally:
            partial.unlink(missing_ok=True)


@cache
def _announce() -> None:
    """Once in a process, and only to someone who is watching."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("replaybank is compiling its kernels, which later runs will find cached.", file=sys.stderr)


class NotCached(Exception):
    """See `loading_only`."""


class _Mode(threading.local):
    loads_only = False


_mode = _Mode()
_expected: list[tuple[str, Callable[[], bool]]] = []


@contextmanager
def loading_only() -> Iterator[None]:
    """In this block and on this thread, a kernel that could be cached but is not raises NotCached."""
    try:
        _mode.loads_only = True
        yield
    finally:
        _mode.loads_only = False


def expect(name: str, is_coming: Callable[[], bool]) -> None:
    """Another process is caching this package or module. While `is_coming`, wait for a kernel of it."""
    _expected.append((f"{name}.", is_coming))


class KernelCache(caching.FunctionCache):
    """Kept where Numba would keep its own. Raises RuntimeError or OSError if there is no such place."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file, self._module = _Files(self.cache_path, function), function.__module__

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        while True:
            is_coming = any(f"{self._module}.".startswith(name) and coming() for name, coming in _expected)
            if (compiled := super().load_overload(sig, target_context)) is not None:
                return compiled
            if _mode.loads_only:
                raise NotCached
            _announce()
            if not is_coming:
                return None
            time.sleep(0.05)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
