"""Taking a chunk into a ring."""

from typing import NoReturn

import numpy as np

from replaybank.bank import streams
from replaybank.bank.chunk import Contents, describe
from replaybank.bank.intake import Foreign, Rows
from replaybank.bank.ring import Ring
from replaybank.schema.tree import Leaf
from replaybank.storage.segments import Coded, Segments


def _refuse(ring: Ring, chunk: Contents) -> NoReturn:
    raise ValueError(
        f"This chunk is from other spaces. It has {chunk.spaces}; the bank has {describe(ring.schema)}. "
        "Use a recorder from this bank's recorder()."
    )


def sides(ring: Ring, chunk: Contents) -> list[Coded | list[np.ndarray]]:
    """The chunk's observations, if they have the form of the ring's."""
    steps, found = len(chunk.marks), list[Coded | list[np.ndarray]]()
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


def _columns(ring: Ring, chunk: Contents) -> list[np.ndarray]:
    leaves: list[Leaf] = [
        *ring.action.leaves,
        *(x for name in sorted(ring.fields) for x in ring.fields[name].leaves),
    ]
    rewards, *others = chunk.columns or [np.zeros(0)]
    if len(others) != len(leaves) or (rewards.dtype, rewards.ndim) != (np.float32, 1):
        _refuse(ring, chunk)
    checked = {
        leaf: leaf.check("An array of the chunk", each, rewards.shape)
        for leaf, each in zip(leaves, others, strict=True)
    }
    return [
        rewards,
        *(checked[leaf] for tree in (ring.action, *ring.fields.values()) for leaf in tree.leaves),
    ]


def add_chunk(ring: Ring, chunk: Contents) -> np.ndarray:
    if chunk.digest != ring.spaces_digest:
        _refuse(ring, chunk)
    if chunk.priorities is not None and not ring.is_prioritized:
        raise ValueError("This chunk has priorities, and the bank has none. Build it with prioritized=True.")
    if not (steps := len(chunk.marks)):
        return np.zeros(0, np.int64)
    observations, columns, boundaries = sides(ring, chunk), _columns(ring, chunk), ring.boundaries
    with ring.writing:
        if ring.keeper is not None:
            ring.keeper.refuse_changes()
        with ring.lock:
            if chunk.recorder not in boundaries.senders and (silent := boundaries.silent()):
                boundaries.cut(ring.count, streams.numbers_of(silent))
                boundaries.forget(silent)
                boundaries.edits += 1  # those cuts are no longer among the newest transitions
            sender = boundaries.sender(chunk.recorder, chunk.n_envs + 1)
        if sender.streams != chunk.n_envs + 1:
            _refuse(ring, chunk)
        if chunk.number < sender.expected:
            raise ValueError(
                f"This is chunk {chunk.number} of its recorder, and the bank has already taken its chunk "
                f"{sender.expected - 1}. Add each chunk once, and a recorder's chunks in their order."
            )
        cuts = chunk.cuts if chunk.number == sender.expected else np.arange(sender.streams)
        foreign = Foreign(
            metas=chunk.metas, chunk=(chunk.recorder, sender._replace(expected=chunk.number + 1))
        )
        own, cut = (sender.first + each.astype(np.int64) for each in (chunk.streams, cuts))
        return ring.add(
            Rows(own, observations, columns, chunk.marks, None, cut, chunk.priorities, foreign)
        ) + np.arange(steps)
