"""Several steps that a bank on disk stores all or none of.

Any step may need a file written, which a full disk refuses. So every step is encoded and written before the
first is committed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaybank import _core
from replaybank._core import as_bytes
from replaybank.bank.bookkeeping.episode_index import EpisodeIndex
from replaybank.bank.ring import Ring
from replaybank.bank.writing.target import Steps, Target
from replaybank.sampling.chain import FIRST, NONE


class _Stage:
    """A `Target` that answers as the ring will once it has the steps that were added here.

    Its `index` begin with each environment's last transition in the ring, and go on with these steps.
    """

    def __init__(self, ring: Ring, size: int) -> None:
        self._ring = ring
        self.count = ring.count
        self.steps: list[tuple[Steps, np.ndarray]] = []  # each with whether its rows follow those before
        real = ring.index
        envs = ring.index.everyone
        self._newest = real.newest.copy()
        self._offset = ring.count - len(envs)  # from a number in `index` to one in the ring
        self._latest = np.full((len(envs), 2), NONE)  # for each environment: a step here, and a row of it
        self.index = own = EpisodeIndex(len(envs) + size, len(envs), ())
        own.flags[envs] = real.flags[real.newest[envs] % len(real.flags)]
        own.newest[envs] = np.where(real.newest[envs] >= ring.oldest, envs, NONE)
        own.running[envs] = real.running[envs]
        own.resetting = real.resetting
        own.games = real.games
        own.endings = {env: real.endings_of(env) for env in real.endings}
        own.broken = real.broken

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ring, name)

    def continues(self, envs: np.ndarray, obs: Sequence[np.ndarray]) -> np.ndarray:
        lasts, is_held = self.last_observations(envs)
        same = np.ones(len(envs), bool)
        for last, array in zip(lasts, obs, strict=True):
            same &= (as_bytes(np.asarray(array)) == as_bytes(last)).all(axis=1)
        return same | ~is_held

    def followed(self, envs: np.ndarray) -> np.ndarray:
        return self.index.flags[self.index.newest[envs]] & FIRST == 0

    def last_observations(self, envs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        lasts, is_held = self._ring.last_observations(envs)
        for at, (step, row) in enumerate(self._latest[envs].tolist()):
            if step != NONE:
                is_held[at] = True
                for last, (_, next_obs) in zip(lasts, self.steps[step][0].sides, strict=True):
                    last[at] = np.asarray(next_obs[np.array([row])])[0]
        return lasts, is_held

    def add(self, rows: Steps) -> int:
        first = self.count
        envs = rows.streams
        own = self.index
        follows = np.ones(len(envs), bool)
        for store, sides in zip(self._ring.stores, rows.sides, strict=True) if len(envs) else ():
            follows &= store.prepare(first, envs, sides, self._newest)
        _core.join_steps(own, first - self._offset, envs, rows.flags, follows, rows.cuts)
        if rows.waiting is not None:
            own.resetting, own.games = rows.waiting
        places = np.arange(len(envs))
        self._newest[envs] = first + places
        self._latest[envs, 0] = len(self.steps)
        self._latest[envs, 1] = places
        self.steps.append((rows, follows))
        self.count = first + len(envs)
        return self._ring.base + first


@contextmanager
def all_or_none(target: Target, size: int) -> Iterator[Target]:
    """Gives what to add steps to, with at most `size` transitions in all. Hold `writing`."""
    if not isinstance(target, Ring) or target.disk is None or size <= target.schema.n_envs:
        yield target
        return
    target.make_way(size)
    stage = _Stage(target, size)
    loop = target.loop
    count = target.count
    resets = loop.resets.copy()
    last_ending = loop.last_ending
    try:
        yield stage
        target.add_prepared(stage.steps)
    except BaseException:
        if target.count == count:
            loop.resets = resets
            loop.last_ending = last_ending
        raise
