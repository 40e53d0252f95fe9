"""Selecting whole episodes, as windows from their first steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._arguments import whole_number
from replaybank.bank.batches import Windows
from replaybank.bank.reading import windows
from replaybank.bank.reading.keys import Keys
from replaybank.bank.reading.selection import Lens, numbers_of
from replaybank.bank.ring import MAX_BATCH_BYTES, Ring
from replaybank.sampling import episodes, offsets

MAX_LENGTH = 1 << 20


def _checked_size(ring: Ring, size: Any, length: int, keys: Keys | None) -> int:
    size = whole_number("batch_size", size, 0)
    if length > MAX_LENGTH:
        raise ValueError(f"An episode has {length:,} steps, over {MAX_LENGTH:,}. Cut it with length=.")
    obs_bytes = (length + 1) * windows.observation_bytes(ring, keys)
    try:
        return ring.window_batch_size(size, obs_bytes, [length + 1, length, length, length])
    except ValueError:
        raise ValueError(
            f"{size:,} episodes of {length:,} steps would take more than {MAX_BATCH_BYTES >> 30} GiB. Draw "
            "several smaller batches, cut them with length=, or ask for fewer keys."
        ) from None


def draw(ring: Ring, lens: Lens, size: int, newest: int | None) -> tuple[np.ndarray, int]:
    """The ids of their first transitions, and the length of the longest, which is at least 1."""
    scope = lens.among(newest).scope
    lens.outlet.refuse_recording()
    with ring.lock:
        ring.window_batch_size(size, 0, [1] * 4)
        scope.refuse_empty(ring)
        firsts, lengths = episodes.draw(ring, scope.episode_starts(ring, scope.oldest(ring)), size, ring.rng)
        if len(firsts) < size:
            where, other = (
                ("", "")
                if newest is None
                else (f" among the newest {newest:,} transitions", "raise newest, ")
            )
            raise ValueError(
                f"There is no whole episode{where} to sample. Add steps until one ends, {other}or use "
                "sample_sequences."
            )
        return firsts + ring.base, int(lengths.max(initial=1))


def read(
    ring: Ring, lens: Lens, ids: np.ndarray, length: int, keys: Any = None, pad: str = "zero"
) -> Callable[[], Windows]:
    chosen = None if keys is None else Keys(ring, keys)
    windows.check_pad(pad)
    _checked_size(ring, len(ids), length, chosen)
    steps = np.arange(length + 1)
    plan = offsets.new_plan([steps, *[steps[:-1]] * 3])
    with ring.lock:
        return windows.around(ring, lens, numbers_of(ring, lens, ids), None, chosen, plan, pad)


def sample_episodes(
    ring: Ring,
    lens: Lens,
    batch_size: int,
    *,
    length: int | None = None,
    keys: Any = None,
    pad: str = "zero",
    newest: int | None = None,
) -> Callable[[], Windows]:
    length = None if length is None else whole_number("length", length, 1, MAX_LENGTH)
    size = _checked_size(ring, batch_size, length or 1, None if keys is None else Keys(ring, keys))
    with ring.lock:
        before = ring.draws.bits.state
        try:
            ids, longest = draw(ring, lens, size, newest)
            return read(ring, lens, ids, length or longest, keys, pad)
        except ValueError:  # Only the draw can show that it is too large.
            ring.draws.bits.state = before
            raise
