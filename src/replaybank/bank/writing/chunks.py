"""Taking a chunk into a ring."""

from typing import NoReturn

import numpy as np

from replaybank.bank.chunk import ChunkContents, describe
from replaybank.bank.ring import Ring
from replaybank.bank.writing import discounts
from replaybank.bank.writing.target import Recorded, Steps
from replaybank.storage.segments import Coded, Segments


def _refuse(ring: Ring, chunk: ChunkContents) -> NoReturn:
    raise ValueError(
        f"This chunk is from other spaces. It has {chunk.spaces}; the bank has {describe(ring.schema)}. "
        "Use a recorder from this bank's recorder()."
    )


def _sides(ring: Ring, chunk: ChunkContents) -> list[Coded | list[np.ndarray]]:
    """The chunk's observations, if they have the form of the ring's."""
    steps = len(chunk.flags)
    found = list[Coded | list[np.ndarray]]()
    if len(chunk.observations) != len(ring.observation.leaves):
        _refuse(ring, chunk)
    for leaf, each in zip(ring.observation.leaves, chunk.observations, strict=True):
        if not isinstance(each, Segments):
            found.append([leaf.check("The chunk's obs", side, (steps,)) for side in each])
        elif (each.geometry.shape, each.geometry.dtype) == (leaf.shape, leaf.dtype):
            found.append(Coded(Segments(each.geometry, each.each), np.arange(steps)))
        else:
            _refuse(ring, chunk)
    return found


def _columns(ring: Ring, chunk: ChunkContents) -> list[np.ndarray]:
    if len(chunk.columns) != ring.saved_columns:
        _refuse(ring, chunk)
    rewards = chunk.columns[0]
    if (rewards.dtype, rewards.shape[1:]) != (np.float32, ring.schema.reward_shape):
        _refuse(ring, chunk)
    columns = [chunk.columns[place] for place in ring.form.places_in_chunk]
    return ring.form.check_columns(columns, rewards.shape[:1])[1]


def add_chunk(ring: Ring, chunk: ChunkContents) -> np.ndarray:
    like_rewards = [
        each for each in (chunk.final_rewards, chunk.cut_rewards, chunk.discounts) if each is not None
    ]
    if chunk.digest != ring.spaces_digest or any(
        x.shape[1:] != ring.schema.reward_shape for x in like_rewards
    ):
        _refuse(ring, chunk)
    if chunk.priorities is not None and not ring.is_prioritized:
        raise ValueError("This chunk has priorities, and the bank has none. Build it with prioritized=True.")
    steps = len(chunk.flags)
    if not (steps or len(chunk.cuts)):
        return np.zeros(0, np.int64)
    observations = _sides(ring, chunk) if steps else []
    columns = _columns(ring, chunk) if steps else []
    with ring.writing:
        if ring.disk is not None:
            ring.disk.refuse_changes()
        with ring.lock:
            if chunk.recorder not in ring.index.recorders:
                ring.index.forget_gone(ring.oldest)
            known = ring.index.know(chunk.recorder, chunk.n_envs + 1)
        if known.streams != chunk.n_envs + 1:
            _refuse(ring, chunk)
        if chunk.number < known.expected:
            if not steps:  # the chunk that shares its number has made its cuts
                return np.zeros(0, np.int64)
            raise ValueError(
                f"This is chunk {chunk.number} of its recorder, and the bank has already taken its chunk "
                f"{known.expected - 1}. Add each chunk once, and a recorder's chunks in their order."
            )
        streams = known.first + chunk.streams.astype(np.int64)
        if chunk.number == known.expected:
            cuts = known.first + chunk.cuts.astype(np.int64)
            cut_rewards = chunk.cut_rewards
        else:  # one was lost
            cuts = known.first + np.arange(known.streams)
            cut_rewards = None
        # A chunk with no steps need not be sent, so it uses up no number.
        after = known._replace(
            expected=chunk.number + (steps > 0), heard=ring.count + steps if steps else known.heard
        )
        recorded = Recorded(
            metas=chunk.metas, chunk=(chunk.recorder, after), final_rewards=chunk.final_rewards
        )
        if steps:
            columns += discounts.column(ring, chunk.discounts, (steps,))
        rows = Steps(
            streams, observations, columns, chunk.flags, None, cuts, chunk.priorities, recorded, cut_rewards
        )
        return ring.add(rows) + np.arange(steps)
