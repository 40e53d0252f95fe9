"""Native vectors that end an episode at a lost life and play on. Their `reset` would restart the game."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode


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


def refuse_life_loss_info(vector: Any, mode: AutoresetMode) -> None:
    """ale-py's vector does not tell its options, so this sees only those that `make_vec` was given."""
    if mode is AutoresetMode.NEXT_STEP and getattr(vector.spec, "kwargs", {}).get("life_loss_info"):
        raise ValueError(
            "With life_loss_info, a lost life looks like the end of a game, so only first lives would be "
            "played. Build the vector with autoreset_mode='SameStep', or use replaybank.make_env."
        )
