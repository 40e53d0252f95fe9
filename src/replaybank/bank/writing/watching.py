"""Seeing the resets of the environment that a bank was made for.

The environment's `reset` and `step` get a stand-in on the instance. It holds its banks weakly, and is left
out of the environment's pickles and copies.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.bank.writing import resets, steps
from replaybank.bank.writing.loop import Reset


class _Hook:
    def __init__(self, method: Callable[..., Any], was_on_instance: bool = False) -> None:
        self.__wrapped__ = method
        self.was_on_instance = was_on_instance
        self.watchers: list[Watcher] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)


class _StepHook(_Hook):
    def __call__(self, *args: Any, **options: Any) -> Any:
        result = self.__wrapped__(*args, **options)
        for watcher in self.watchers:
            watcher.note_step(result)
        return result


class _ResetHook(_Hook):
    def __call__(self, *args: Any, **options: Any) -> Any:
        given = options.get("options")  # a vector takes the mask out of it
        mask = given.get("reset_mask") if isinstance(given, Mapping) else None
        result = self.__wrapped__(*args, **options)
        # Other arguments may choose some of the environments, in a way of the simulator's own.
        if not args and options.keys() <= {"seed", "options"}:
            for watcher in self.watchers:
                watcher.note_reset(mask, result)
        else:
            for watcher in self.watchers:
                watcher.note_step()  # so the steps on either side of it do not count as consecutive
        return result


class _StateHook(_Hook):
    """Stands in for `__getstate__`. With the other hooks, a shallow copy would step the original."""

    def __call__(self) -> Any:
        state = self.__wrapped__()
        if type(state) is not dict:
            return state
        # A copy's class gives it the methods. What a user had set on the instance has to be kept.
        return {name: x for name, x in state.items() if not isinstance(x, _Hook) or x.was_on_instance}


class Watcher:
    def __init__(self, ring: Ring, is_of_same_space: bool) -> None:
        self.ring = weakref.ref(ring)
        self._is_of_same_space = is_of_same_space
        self._count = -1 << 62  # the ring's, at the environment's last step

    def note_step(self, result: Any = None) -> None:
        if (ring := self.ring()) is not None:
            ring.loop.steps += 1
            self._count = ring.count
            if type(result) is tuple and len(result) == 5 and resets.is_from_ale(result[4]):
                ring.loop.ale_step = result[2], result[4]

    def _copied(self, ring: Ring, obs: Any) -> list[np.ndarray]:
        lead = (ring.schema.n_envs,) if ring.schema.is_vector else ()
        with suppress(ValueError):
            if self._is_of_same_space:
                return [array.copy() for array in ring.observation.check("obs", obs, lead)]
        return []

    def note_reset(self, mask: Any, result: Any) -> None:
        if (ring := self.ring()) is None:
            return
        n_envs = ring.schema.n_envs
        envs = np.ones(n_envs, bool) if mask is None else np.array(mask, bool)
        if envs.shape != (n_envs,):
            return
        obs = result[0] if isinstance(result, tuple) and len(result) == 2 else result
        with ring.writing:
            # If the last step has been added, the episodes end now. Otherwise the next `add` ends them.
            if 0 < ring.count - self._count <= n_envs:
                with suppress(ValueError, OSError):  # a closed bank or a full disk is for `add` to report
                    steps.end_episodes(ring, np.flatnonzero(envs))
            ring.loop.note_reset(Reset(ring.loop.steps, envs, obs, self._copied(ring, obs)))


def _own_arrays(env: "weakref.ref[Any]") -> Any:
    return getattr(getattr(env(), "unwrapped", None), "_env_obs", ())  # of Gymnasium's SyncVectorEnv


def watch(env: Any, ring: Ring, is_of_same_space: bool) -> None:
    """An object that takes no new attributes cannot be watched. Its loop has to call `end_episode`."""
    step = "step_wait" if hasattr(type(env), "step_wait") else "step"  # which `step` then calls
    if not (hasattr(env, "__dict__") and hasattr(env, "reset") and hasattr(env, step)):
        return
    watcher = Watcher(ring, is_of_same_space)
    for name, kind in ((step, _StepHook), ("reset", _ResetHook)):
        if not isinstance(hook := vars(env).get(name), kind):
            hook = vars(env)[name] = kind(getattr(env, name), name in vars(env))
        hook.watchers = [each for each in hook.watchers if each.ring() is not None] + [watcher]
    vars(env).setdefault("__getstate__", _StateHook(getattr(env, "__getstate__", partial(vars, env))))
    ring.loop.own_arrays = partial(_own_arrays, weakref.ref(env))
