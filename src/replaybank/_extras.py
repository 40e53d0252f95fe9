"""Late imports of optional packages."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of our extras installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {error.name or module}, which is not installed. Install the extra "
            f'replaybank[{extra}]: run `pip install ".[{extra}]"` in your clone of replaybank.',
            name=error.name,
        ) from error
