"""Batches of transitions and of sequences.

Each is made in two stages. The first, under the ring's lock, chooses the transitions and copies everything
but their compressed frames. It gives a function that decodes those with no lock, at any later time, on any
thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaybank._arguments import fraction, whole_number
from replaybank.bank.arguments import Size
from replaybank.bank.ring import Ring
from replaybank.codec.machine import kernel
from replaybank.sampling import sequences, windows
from replaybank.sampling.chain import BROKEN, CUT, ENDS, FIRST, NONE, TERMINATED, TRUNCATED
from replaybank.schema import values


class Batch(NamedTuple):
    """Transitions, as a named tuple of NumPy arrays whose first axis is the batch.

    Observations, actions and fields have the structure and dtype of their spaces.

    Example::

        batch = bank.sample(32, n_steps=3)
        next_value = np.zeros(32)  # your network's value of batch.next_obs
        target = batch.reward + batch.discount * next_value
    """

    obs: Any
    """The observation that the action was chosen for."""
    action: Any
    """The action taken."""
    reward: np.ndarray
    """The discounted sum over the window of `n_steps`."""
    next_obs: Any
    """The observation after the window's last step."""
    terminated: np.ndarray
    """Whether the window's last step reached a terminal state."""
    truncated: np.ndarray
    """Whether the episode was cut short there, by a time limit or a reset."""
    discount: np.ndarray
    """`gamma ** steps_taken`, or 0 if the episode terminated."""
    id: np.ndarray
    """Names each transition for `get`, `update` and `update_priorities`. No id is used twice."""
    weight: np.ndarray
    """The importance weight; 1 without priorities."""
    fields: dict[str, Any]
    """The values of the bank's fields, by name."""


class Sequences(NamedTuple):
    """Consecutive steps, as a named tuple of NumPy arrays of shape `(batch_size, length, ...)`.

    The layout is that of RLDS. A step holds an observation, the action taken there and the reward that it
    earned. An episode ends with a closing step, which holds its last observation, zeros for the action,
    reward and fields, and the id -1.

    Example::

        sequences = bank.sample_sequences(16, 64, cross_episodes=True)
        rewards = sequences.reward[~sequences.is_last]  # without the closing steps
    """

    obs: Any
    """The observation of each step."""
    action: Any
    """The action taken there."""
    reward: np.ndarray
    """The reward that the action earned."""
    is_first: np.ndarray
    """Set on the first step of an episode."""
    is_last: np.ndarray
    """Set on closing steps."""
    is_terminal: np.ndarray
    """Set on the closing step of an episode that terminated."""
    id: np.ndarray
    """The id of each step's transition, for `update` and `update_priorities`."""
    weight: np.ndarray
    """The importance weight of each sequence, of shape `(batch_size,)`; 1 without priorities."""
    fields: dict[str, Any]
    """The values of the bank's fields, by name."""


def actions_and_fields(ring: Ring, arrays: list[np.ndarray]) -> tuple[Any, dict[str, Any]]:
    """Put together an array for each of the ring's columns."""
    fields = {}
    for name, tree in ring.fields.items():
        fields[name] = tree.join(arrays[ring.field_columns[name]])
    return ring.action.join(arrays[ring.action_columns]), fields


def _refuse_empty(ring: Ring) -> None:
    if ring.count == ring.oldest:
        raise ValueError("The bank is empty, so there is nothing to sample. Add transitions first.")


@kernel
def _read_endings(
    marks: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, discount: np.ndarray, ones: np.ndarray
) -> None:
    for item, mark in enumerate(marks):
        terminated[item], truncated[item] = mark & TERMINATED != 0, mark & (TRUNCATED | CUT | BROKEN) != 0
        discount[item], ones[item] = 0 if terminated[item] else discount[item], 1


def _transitions(
    ring: Ring, numbers: np.ndarray, weights: np.ndarray | None, n_steps: int, gamma: float
) -> Callable[[], Batch]:
    found = windows.follow(numbers, ring.chain, ENDS, ring.rewards.array, n_steps, gamma)
    pending = ring.fetch(found.places)
    taken = [found.rewards]
    for column in ring.columns[1:]:
        taken.append(column.take(numbers, found.slots))
    ids, size, discount = numbers + ring.base if ring.base else numbers, len(numbers), found.discounts.ravel()
    terminated, truncated, weight = np.empty(size, bool), np.empty(size, bool), np.empty(size, np.float32)
    _read_endings(found.endings, terminated, truncated, discount, weight)
    weight = weight if weights is None else weights

    def finish() -> Batch:
        obs, next_obs = ring.observation.decoded(pending, ring.threads)
        action, fields = actions_and_fields(ring, taken)
        reward = found.rewards.ravel()
        return Batch(obs, action, reward, next_obs, terminated, truncated, discount, ids, weight, fields)

    return finish


def _window(n_steps: Any, gamma: Any) -> tuple[int, float]:
    return whole_number("n_steps", n_steps, 1, windows.MAX_STEPS), fraction("gamma", gamma)


def _is_within_batch(normalize: Any) -> bool:
    if type(normalize) is not str or normalize not in ("buffer", "batch"):
        raise ValueError(f'normalize must be "buffer" or "batch", not {normalize!r}.')
    return normalize == "batch"


def sample(
    ring: Ring,
    batch_size: int,
    *,
    n_steps: int = 1,
    gamma: float = 0.99,
    beta: float = 0.4,
    normalize: str = "buffer",
) -> Callable[[], Batch]:
    (n_steps, gamma), beta = _window(n_steps, gamma), fraction("beta", beta)
    size, within_batch = ring.batch_size(batch_size), _is_within_batch(normalize)
    with ring.lock:
        _refuse_empty(ring)
        if ring.priorities is None:
            return _transitions(
                ring, ring.rng.integers(ring.oldest, ring.count, Size(size)), None, n_steps, gamma
            )
        ring.priorities.note_batch()
        numbers, weights = ring.priorities.draw(ring.rng.random(size), beta, ring.count)
        if within_batch:
            weights = ring.priorities.weights(numbers, beta, within_batch)
        return _transitions(ring, numbers, weights, n_steps, gamma)


def get(ring: Ring, ids: Any, n_steps: int, gamma: float) -> Callable[[], Batch]:
    array = values.numeric("ids", ids)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"ids must be a list of integers, not {array.dtype} of shape {array.shape}.")
    ring.batch_size(array.size, "ids")
    with ring.lock:
        low, high = ring.base + ring.oldest, ring.base + ring.count
        if array.size and not low <= array.min() <= array.max() < high:
            absent = array.min() if array.min() < low else array.max()
            held = f"It holds the ids from {low} to {high - 1}" if low < high else "It is empty"
            raise KeyError(f"The bank has no transition with the id {absent}. {held}.")
        return _transitions(ring, array.astype(np.int64).ravel() - ring.base, None, *_window(n_steps, gamma))


def sample_sequences(
    ring: Ring,
    batch_size: int,
    length: int,
    *,
    cross_episodes: bool = False,
    beta: float = 0.4,
    normalize: str = "buffer",
) -> Callable[[], Sequences]:
    length, beta = whole_number("length", length), fraction("beta", beta)
    within_batch = _is_within_batch(normalize)
    shape = ring.batch_size(batch_size, steps=min(length, 2 * ring.schema.capacity)), length
    with ring.lock:
        _refuse_empty(ring)
        priorities = ring.priorities
        by_priority: list[Any] = []
        if priorities is not None:
            priorities.note_batch()
            by_priority = [
                lambda n: priorities.draw(ring.rng.random(int(n)), 0, ring.count)[0],
                priorities.masses,
            ]
        places = sequences.draw(ring.chain, *shape, bool(cross_episodes), ring.rng, *by_priority)
        numbers, closing = places >> 1, places & 1 != 0
        slots = numbers % ring.schema.capacity
        pending = ring.fetch(places.reshape(-1, 1), in_order=True)
        taken = [column.take(numbers, slots) for column in ring.columns]
        marks, ids = ring.boundaries.marks[slots], np.where(closing, NONE, numbers + ring.base)
        weights = (
            np.ones(shape[0], np.float32)
            if priorities is None
            else priorities.weights(numbers[:, 0], beta, within_batch)
        )

    def finish() -> Sequences:
        obs = [decode(ring.threads)[0] for decode in pending]
        for array in taken:
            array[closing] = 0
        action, fields = actions_and_fields(ring, taken)
        return Sequences(
            ring.observation.join([array.reshape(shape + array.shape[1:]) for array in obs]),
            action,
            taken[0],
            (marks & FIRST != 0) & ~closing,
            closing,
            (marks & TERMINATED != 0) & closing,
            ids,
            weights,
            fields,
        )

    return finish
