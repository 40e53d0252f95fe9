"""`Bank`: a replay buffer for any training loop."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from replaybank._arguments import fraction, whole_number
from replaybank.bank import arguments, files, reading, steps
from replaybank.bank.episode import Episode, Episodes
from replaybank.bank.prefetch import batches
from replaybank.bank.reading import Batch, Sequences
from replaybank.bank.ring import Ring
from replaybank.storage import snapshot

Path = str | os.PathLike[str]


class Bank:
    """Experience in NumPy's and Gymnasium's terms, with its observations compressed and returned bit for bit.

    One thread may add while others sample.

    >>> import gymnasium as gym
    >>> env = gym.make("CartPole-v1")
    >>> bank = Bank.for_env(env, 10_000, seed=0)
    >>> obs, _ = env.reset(seed=0)
    >>> next_obs, reward, terminated, truncated, info = env.step(1)
    >>> bank.add(obs, 1, reward, next_obs, terminated, truncated)
    >>> bank.sample(32).obs.shape
    (32, 4)

    :param capacity: the most transitions to hold, over all environments; the oldest go first
    :param observation_space: of one environment: `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or a
        `Dict` or `Tuple` of them, nested too
    :param action_space: of one environment, of the same kinds
    :param n_envs: with a number, every argument of `add` has that leading axis
    :param autoreset: what the vector does when an episode ends; required with `n_envs`. With `"next_step"`,
        the following step is only a reset and is not stored. With `"same_step"`, the last observation is in
        `info["final_obs"]`. With `"disabled"`, `next_obs` is always the true one.
    :param fields: a space for each other value to keep with a step, by name
    :param prioritized: draw transitions in proportion to `priority ** alpha`
    :param alpha: the exponent of the priorities
    :param seed: seeds the bank's own generator; NumPy's global one is left alone
    :param threads: the most threads that one batch may use; by default, up to 8 of the process's cores
    :param directory: keep the bank on disk, in this new or empty folder; `Bank.open` opens it again
    :raises ValueError: if an argument is out of range, or a space is of another kind
    """

    def __init__(
        self,
        capacity: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        n_envs: int | None = None,
        autoreset: str | AutoresetMode | None = None,
        fields: Mapping[str, spaces.Space] | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        seed: int | None = None,
        threads: int | None = None,
        directory: Path | None = None,
    ) -> None:
        schema = arguments.schema(capacity, observation_space, action_space, n_envs, autoreset, fields)
        alpha, seed = fraction("alpha", alpha), None if seed is None else whole_number("seed", seed, 0)
        ring = Ring(schema, alpha if prioritized else None, seed)
        ring.set_threads(threads)
        self._hold(ring)

    def _hold(self, ring: Ring, why_read_only: str | None = None) -> None:
        self._ring, self._why_read_only = ring, why_read_only
        self._episodes: tuple[object, Episodes] | None = None

    def _writable(self) -> Ring:
        if self._why_read_only:
            raise ValueError(self._why_read_only)
        return self._ring

    @classmethod
    def for_env(cls, env: Any, capacity: int, **options: Any) -> Bank:
        """A bank with an environment's spaces, and with a vector's `num_envs` and autoreset mode.

        :param env: a Gymnasium environment or vector
        :param capacity: the most transitions to hold
        :param options: any other argument of `Bank`; it overrides what is read from `env`
        :raises ValueError: if a vector does not tell its autoreset mode and none is given
        """
        return cls(capacity, **arguments.of_env(env) | options)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        """Store one step, whole or not at all. Values may be arrays, numbers or tensors.

        An `obs` that is not that environment's previous `next_obs` starts a new episode, and the one before
        counts as truncated. Rewards are kept as float32.

        :param info: the step's info, which is read only for `final_obs` and is not stored
        :param fields: a value for each field of the bank
        :raises ValueError: for a wrong shape, a missing or unknown field, or a value that its space cannot
            hold
        """
        steps.add(self._writable(), obs, action, reward, next_obs, terminated, truncated, info, fields)

    def sample(self, batch_size: int, *, n_steps: int = 1, gamma: float = 0.99, beta: float = 0.4) -> Batch:
        """Draw transitions with replacement: uniformly, or by priority if the bank has priorities.

        :param n_steps: sum up to this many rewards, stopping at the episode's end and at the newest step
        :param gamma: the discount for each step
        :param beta: the exponent of the importance weights
        :raises ValueError: if the bank is empty
        """
        return reading.sample(self._ring, batch_size, n_steps=n_steps, gamma=gamma, beta=beta)()

    def get(self, ids: ArrayLike, *, n_steps: int = 1, gamma: float = 0.99) -> Batch:
        """The transitions with these ids, in this order, each with the weight 1.

        :raises KeyError: if one of them is not held
        """
        return reading.get(self._ring, ids, n_steps, gamma)()

    def sample_sequences(
        self, batch_size: int, length: int, *, cross_episodes: bool = False, beta: float = 0.4
    ) -> Sequences:
        """Draw runs of `length` consecutive steps of one environment.

        Every possible sequence is equally likely. With priorities, one is drawn by its first step's.

        :param cross_episodes: let a sequence run on from one episode into the next
        :param beta: the exponent of the importance weights
        :raises ValueError: if there is no sequence of that length; the message names the longest
        """
        return reading.sample_sequences(
            self._ring, batch_size, length, cross_episodes=cross_episodes, beta=beta
        )()

    def batches(
        self, batch_size: int, *, length: int | None = None, prefetch: int = 2, **options: Any
    ) -> Iterator[Any]:
        """An endless iterator of batches, which are decoded in the background.

        A batch is chosen on the caller's thread, `prefetch` calls before it is given. So a seed gives the
        same batches, and a batch knows nothing of what was added or updated since it was chosen.

        :param length: give `Sequences` of this length in place of a `Batch`
        :param prefetch: how many batches to keep ready
        :param options: the other arguments of `sample`, or of `sample_sequences`
        """
        return batches(
            lambda draw, *sizes: draw(self._ring, *sizes, **options), batch_size, length, prefetch, options
        )

    def update(self, ids: ArrayLike, **fields: Any) -> None:
        """Give new values to fields of stored transitions. Ids that are gone, and -1, are skipped.

        :param ids: of any shape, such as `sequences.id`
        :param fields: for any of the bank's fields, values of the shape of `ids` and then of the field
        :raises ValueError: for an unknown field or a wrong shape, or an id that the bank never gave
        """
        steps.update(self._writable(), ids, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give new priorities, usually absolute TD errors. Ids that are gone, and -1, are skipped.

        :raises ValueError: if the bank has no priorities, or one is negative or NaN
        """
        self._writable().update_priorities("ids", ids, priorities)

    @property
    def ids(self) -> np.ndarray:
        """The ids of all the transitions held, oldest first."""
        ring = self._ring
        with ring.lock:
            return np.arange(ring.base + ring.oldest, ring.base + ring.count)

    @property
    def episodes(self) -> Sequence[Episode]:
        """The episodes that are held from their first step to their last, in the order that they began."""
        ring = self._ring
        with ring.lock:
            key = ring.boundaries, ring.count, ring.boundaries.edits
            if self._episodes is None or self._episodes[0] != key:
                self._episodes = key, Episodes.of(ring)
            return self._episodes[1]

    def __len__(self) -> int:
        ring = self._ring
        return min(ring.count, ring.schema.held)

    @property
    def capacity(self) -> int:
        """The most transitions that the bank will hold."""
        return self._ring.schema.held

    @property
    def nbytes(self) -> int:
        """All the memory that the bank uses, spare room included. Files on disk do not count."""
        return self._ring.memory().total()

    @property
    def observation_space(self) -> spaces.Space:
        """Of one environment."""
        return self._ring.schema.observation_space

    @property
    def action_space(self) -> spaces.Space:
        """Of one environment."""
        return self._ring.schema.action_space

    @property
    def fields(self) -> dict[str, spaces.Space]:
        """The space of each field, by name."""
        return dict(self._ring.schema.fields)

    @property
    def n_envs(self) -> int | None:
        """The leading axis of the arguments of `add`, or None if they have none."""
        return self._ring.schema.n_envs if self._ring.schema.is_vector else None

    @property
    def threads(self) -> int:
        """The most threads that one batch may use. It can be set, and no result depends on it."""
        return self._ring.threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._ring.set_threads(threads)

    def __repr__(self) -> str:
        return f"<Bank of {len(self):,} transitions, with room for {self.capacity:,}>"

    def save(self, path: Path) -> None:
        """Write a snapshot: one file, still compressed. A kill or a full disk leaves the old file."""
        ring = self._ring
        with ring.lock:
            snapshot.write(path, files.bank_state(ring))

    @classmethod
    def load(cls, path: Path) -> Bank:
        """Open the snapshot of a bank, or of one of our SB3 replay buffers. No code in the file is run.

        :raises ValueError: if the file is empty, cut off, damaged, foreign or from a newer release
        """
        with files.loading(path):
            return bank_over(files.own_ring(files.read(path)), cls=cls)

    def __getstate__(self) -> dict[str, Any]:
        others = {
            name: x for name, x in vars(self).items() if name not in ("_ring", "_why_read_only", "_episodes")
        }
        with self._ring.lock:
            return files.bank_state(self._ring) | {"attributes": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(files.own_ring(state))
        vars(self).update(state["attributes"])


def bank_over(ring: Ring, why_read_only: str | None = None, cls: type[Bank] = Bank) -> Bank:
    """A bank on a ring that exists. This and `ring_of` are for the package's own use."""
    bank = cls.__new__(cls)
    bank._hold(ring, why_read_only)
    return bank


def ring_of(bank: Bank) -> Ring:
    if not isinstance(bank, Bank):
        raise TypeError(
            f"Expected a Bank, not a {type(bank).__name__}. One of our SB3 buffers has its own as .bank."
        )
    return bank._ring
