"""Refusing a call that a framework records in order to replay it, since every replay would give one batch."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module


def recorded(where: str, other_way: str = "") -> RuntimeError:
    return RuntimeError(
        f"A bank cannot be used {where}: the call would run only once, and every replay would repeat that "
        f"batch. Sample and add outside it, and pass the batch in.{other_way}"
    )


@cache
def _test_for_transformations() -> Callable[[], bool]:
    """What tells whether this thread is inside any of JAX's transformations. It starts no back end."""
    for home in ("jax.extend.core", "jax.core"):  # which depends on its version; the oldest have none
        with suppress(ImportError, AttributeError):
            core = import_module(home)
            state = core.get_opaque_trace_state
            with core.take_current_trace():
                outside = state(None)
            break
    else:
        return lambda: False
    return lambda: state(None) != outside


def refuse_jax_tracing() -> None:
    """A transformation that compiles nothing, such as a bare `jax.grad`, runs the call every time."""
    jax = sys.modules.get("jax")
    if jax is not None and _test_for_transformations()() and isinstance(jax.device_put(0), jax.core.Tracer):
        where = "while JAX traces a function, as in jax.jit or jax.lax.scan"
        raise recorded(where, " Or call it through replaybank.adapters.jax.")
