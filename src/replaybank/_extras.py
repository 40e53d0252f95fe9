"""Optional packages, and errors that name the extra which installs them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def _missing(package: str, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"This feature needs {package}, which is not installed. Install the extra "
        f'replaybank[{extra}]: run `pip install ".[{extra}]"` in your clone of replaybank.',
        name=package,
    )


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of our extras installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name or module, extra) from error


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def check_installed(package: str, extra: str) -> None:
    """The same error as `require` gives, without the wait for an import."""
    if not is_installed(package):
        raise _missing(package, extra)
