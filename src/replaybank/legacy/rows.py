"""Reading format versions 1 and 2, which hold rows, each with one transition of every environment."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from replaybank import _saved
from replaybank._core import as_bytes
from replaybank.sampling.chain import BROKEN, CUT, ENDS, FIRST, NONE, TERMINATED, TRUNCATED, Chain
from replaybank.schema import action_scales
from replaybank.schema.saved_spaces import space_from_state
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS, Schema
from replaybank.schema.tree import observation_tree
from replaybank.storage.base import NEXT, Geometry, Store
from replaybank.storage.frames import FrameStore
from replaybank.storage.observations import MAX_BYTES
from replaybank.storage.plain import NAMES
from replaybank.storage.segment import Segment

FIRST_FLAT_VERSION = 3
_DECODED_BYTES = 8 << 20


def _flat(state: _saved.State, name: str, n_envs: int, shape: tuple[int, ...]) -> np.ndarray:
    array = _saved.field(state, name, np.ndarray)
    fits = array.ndim > 1 and array.shape[1] == n_envs and np.prod(array.shape[2:]) == np.prod(shape)
    _saved.expect(fits, f"{name!r} is {array.dtype} of shape {array.shape}")
    return array.reshape(len(array) * n_envs, *shape)


def flat_store(state: _saved.State, geometry: Geometry) -> _saved.State:
    """A store of version 1 or 2 as version 3 has it."""
    n_envs = geometry.n_envs
    _saved.expect(isinstance(state, dict), "a store is not valid")
    if "segments" not in state:
        return {name: _flat(state, name, n_envs, geometry.shape) for name in NAMES if name in state}
    segments = []
    for old in _saved.field(state, "segments", list):
        first = _saved.integer(old, "first", 0, 1 << 44) * n_envs
        segments.append(old | {"first": first, "ends": _flat(old, "ends", n_envs, (geometry.sides,))})
    return {"segments": segments}


def flat_stores(state: _saved.State, geometries: Sequence[Geometry]) -> list[_saved.State]:
    """The stores of a rollout or a record buffer of any version."""
    saved = _saved.field(state, "observations", list)
    if state["version"] < FIRST_FLAT_VERSION and len(saved) == len(geometries):
        return list(map(flat_store, saved, geometries))
    return saved


def _two_sided(state: _saved.State, geometry: Geometry, count: int) -> _saved.State:
    """A store of `optimize_memory_usage`, in which each next observation was the following row's."""
    n_envs = geometry.n_envs
    if not (isinstance(state, dict) and "segments" in state):
        nothing = np.zeros((0, *geometry.shape), geometry.dtype)
        return flat_store(state, geometry) | {"aside": nothing, "aside_numbers": np.zeros(0, np.int64)}
    _saved.expect(geometry.shape and 0 < geometry.obs_bytes <= MAX_BYTES, "its observations cannot be frames")
    old = FrameStore(Geometry(geometry.capacity, n_envs, geometry.shape, geometry.dtype, 1))
    oldest = max(count - geometry.capacity + n_envs, 0)
    old.restore(flat_store(state, old.geometry), oldest, count)
    last = _saved.array(state, "newest", geometry.dtype, n_envs, *geometry.shape)
    new = FrameStore(geometry)
    envs = np.arange(n_envs)
    for first in range(oldest, count, n_envs):
        obs = old.read(2 * (first + envs))
        next_obs = old.read(2 * (first + n_envs + envs)) if first + n_envs < count else last
        new.prepare(
            first, envs, (obs, next_obs), envs + first - n_envs if first > oldest else envs * 0 + NONE
        )
        new.commit(first, ())
    return new.state(count)


def mark_resets(state: _saved.State, stores: Sequence[Store], chain: Chain) -> None:
    """Complete the flags of the ring that was made of `state`, if that is of version 1 or 2."""
    if state["version"] < FIRST_FLAT_VERSION:
        chain.index.chained |= _find_resets(stores, chain)


def _find_resets(stores: Sequence[Store], chain: Chain) -> bool:
    """Mark the episodes that were left with no flag, which these versions noted only for n-step returns.

    Gives whether any observation continues the one before it.
    """
    n_envs = chain.index.n_envs
    flags = chain.index.flags
    capacity = len(flags)
    numbers = np.arange(chain.oldest, max(chain.count - n_envs, chain.oldest))
    running = flags[numbers % capacity] & ENDS == 0
    broken = np.zeros(len(numbers), bool)
    for store in stores:
        doubtful = running & ~broken
        for segment in store.segments if isinstance(store, FrameStore) else ():
            if isinstance(segment, Segment):  # two observations that end at the same frame are equal
                rows = np.flatnonzero(segment.ends[:-n_envs, NEXT] == segment.ends[n_envs:, 0])
                rows += segment.first - chain.oldest
                doubtful[rows[rows >= 0]] = False
        at = np.flatnonzero(doubtful)
        stride = max(_DECODED_BYTES // max(store.geometry.obs_bytes, 1), 1)
        for start in range(0, len(at), stride):
            part = at[start : start + stride]
            ended = store.read(2 * numbers[part] + 1)
            began = store.read(2 * (numbers[part] + n_envs))
            broken[part] = (as_bytes(ended) != as_bytes(began)).any(axis=1)
    flags[numbers[broken] % capacity] |= BROKEN
    flags[(numbers + n_envs) % capacity] |= (flags[numbers % capacity] & ENDS != 0).astype(np.uint8) * FIRST
    if chain.count and chain.oldest == 0:
        flags[:n_envs] |= FIRST
    return bool((running & ~broken).any())


def flat_ring(state: _saved.State) -> _saved.State:
    """A replay buffer's ring as version 3 has it, but for the flags that `mark_resets` adds."""
    n_envs = _saved.integer(state, "n_envs", 1, MAX_ENVS)
    capacity = _saved.integer(state, "rows", 1, MAX_TRANSITIONS // n_envs) * n_envs
    count = _saved.integer(state, "count", 0, (1 << 60) // n_envs) * n_envs
    rows = min(count, capacity) // n_envs
    options = _saved.field(state, "options", dict)
    rewards, dones, timeouts = (
        _saved.array(state, name, np.float32, rows, n_envs).ravel()
        for name in ("rewards", "dones", "timeouts")
    )
    action_space = space_from_state(_saved.field(state, "action_space", dict))
    schema = Schema(
        capacity,
        space_from_state(_saved.field(state, "observation_space", dict)),
        action_space,
        n_envs,
        compression=_saved.field(options, "compression_method", str),
    )
    one_array = _saved.field(options, "optimize_memory_usage", bool)
    are_scaled = action_scales.is_scaled_by_sb3(action_space)
    saved_schema = schema.state() | {"one_array": one_array}
    saved_schema["action_scale"] = action_scales.SB3 if are_scaled else action_scales.ENV
    _saved.expect(not isinstance(schema.action_space, spaces.Dict | spaces.Tuple), "its actions are nested")
    leaves = observation_tree(schema.observation_space).leaves
    saved = _saved.field(state, "observations", list)
    _saved.expect(len(saved) == len(leaves), "the observations do not match their space")
    stores = []
    for leaf, each in zip(leaves, saved, strict=True):
        geometry = Geometry(capacity, n_envs, leaf.shape, leaf.dtype)
        stores.append(_two_sided(each, geometry, count) if one_array else flat_store(each, geometry))

    priorities = None
    base = 0
    if _saved.field(options, "prioritized", bool):
        priorities = _saved.field(state, "priorities", dict) | {
            "alpha": _saved.field(options, "alpha", float)
        }
        base = _saved.integer(priorities, "laps_cleared", 0, 1 << 30) * capacity
    gaps = np.signbit(timeouts) & (timeouts == 0) & (dones == 0)  # a gap was a timeout of -0.0
    ends = np.where(timeouts != 0, TRUNCATED, np.where(dones != 0, TERMINATED, 0))
    episodes = {
        "marks": (ends | gaps * CUT).astype(np.uint8),
        "newest": np.maximum(np.arange(count - n_envs, count), NONE),
        "resetting": np.zeros(0, np.int64),
        "chained": _saved.field(state, "chained", bool),
    }
    actions = _flat(state, "actions", n_envs, schema.action_space.shape or ())
    return (
        {"schema": saved_schema, "base": base, "count": count, "generator": np.random.PCG64(0).state}
        | {"observations": stores, "columns": [{"values": rewards}, {"values": actions}]}
        | {"episodes": episodes, "priorities": priorities}
    )
