"""Native vectors that end an episode at a lost life and play on. Their `reset` would restart the game."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

_ADVICE = "Build the vector with autoreset_mode='SameStep', or use replaybank.make_env."


def begin_next_episodes(pool: Any, env_ids: np.ndarray) -> tuple[Any, dict[str, Any]]:
    """`reset` for an EnvPool pool's finished environments. The pool ignores the action of such a step."""
    observations, *_, info = pool.step(np.zeros(len(env_ids), np.int32), env_ids)
    return observations, info


@contextmanager
def playing_on(vector: Any) -> Iterator[None]:
    """While finished environments are reset: keep a pool's games going, also from under its wrappers."""
    config = getattr(vector, "config", None)
    if not (isinstance(config, dict) and config.get("episodic_life")):
        yield
        return
    vector.reset = lambda options, **_: begin_next_episodes(vector, np.flatnonzero(options["reset_mask"]))
    try:
        yield
    finally:
        del vector.reset


class LostLives:
    """Refuses a next-step vector of ale-py's that may have `life_loss_info`.

    The vector does not tell its options. Unless `make_vec` has noted them, the first lost life shows whether
    it has that one or `episodic_life`, but only a further step of every environment could show which.
    """

    def __init__(self, vector: Any, mode: AutoresetMode) -> None:
        is_ale = isinstance(vector, getattr(sys.modules.get("ale_py"), "AtariVectorEnv", ()))
        may_play_on = is_ale and mode is AutoresetMode.NEXT_STEP
        if may_play_on and vector.spec is not None and vector.spec.kwargs.get("life_loss_info"):
            raise ValueError(
                "With life_loss_info, a lost life looks like the end of a game, so only first lives would be "
                f"played. {_ADVICE}"
            )
        self._is_unknown = may_play_on and vector.spec is None
        self._lives = np.zeros(vector.num_envs, np.int64)

    def note_reset(self, info: dict[str, Any]) -> None:
        if self._is_unknown:
            self._lives = np.array(info["lives"])

    def note_step(self, info: dict[str, Any], terminated: np.ndarray) -> None:
        if not self._is_unknown:
            return
        lost = (info["lives"] > 0) & (info["lives"] < self._lives)
        if lost.any() and terminated[lost].all():
            raise RuntimeError(
                "This AtariVectorEnv ended an episode at a lost life, and does not tell whether its game is "
                f"to go on (life_loss_info) or to restart (episodic_life). {_ADVICE}"
            )
        self._is_unknown = not lost.any()
        self._lives = np.array(info["lives"])
