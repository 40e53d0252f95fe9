"""`Bank`: a replay buffer for any training loop."""

from __future__ import annotations

import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from replaybank import _saved
from replaybank._arguments import fraction, whole_number
from replaybank._class_only import class_only
from replaybank.bank import arguments, loading
from replaybank.bank.chunk import Chunk
from replaybank.bank.episode import Episode, Episodes
from replaybank.bank.keywords import ForCopy, ForEnv, Path
from replaybank.bank.making import adopting, building, derived, flat
from replaybank.bank.reading.readable import Readable
from replaybank.bank.recorder import Recorder
from replaybank.bank.ring import GAMMA, Ring
from replaybank.bank.scope import PLAIN, Lens
from replaybank.bank.view import View
from replaybank.bank.writing import chunks, new_field, watching
from replaybank.bank.writing.steps import Writable
from replaybank.device.opening import open_outlet
from replaybank.disk import snapshot
from replaybank.disk.reader import Reader
from replaybank.disk.writer import Writer
from replaybank.sampling.draws import CopySeed, Draws
from replaybank.schema.schema import MAX_ENVS, Schema
from replaybank.storage.piece import detached

if TYPE_CHECKING:
    import jax
    import torch


class Bank(Writable, Readable[np.ndarray]):
    """A replay buffer for any training loop. It compresses observations, and returns them bit for bit.

    It takes what Gymnasium returns, and gives NumPy arrays. `len(bank)` is the number of transitions held.
    Threads may add and sample at once.

    :param capacity: the most transitions to hold, over all environments; the oldest go first. With None,
        the bank grows and drops nothing.
    :param observation_space: of one environment: `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or a
        `Dict` or `Tuple` of them, nested too
    :param action_space: of one environment, of the same kinds
    :param n_envs: with a number, every argument of `add` has that leading axis
    :param autoreset: what the vector does when an episode ends; required with `n_envs`. With `"next_step"`,
        the following step is only a reset and is not stored. With `"same_step"`, the last observation is in
        `info["final_obs"]`. With `"disabled"`, `next_obs` is always the true one. With
        `"no_final_obs"`, the vector resets at once and gives no last observation.
    :param fields: a space for each other value to keep with a step, by name
    :param prioritized: draw transitions in proportion to `priority ** alpha`
    :param alpha: the exponent of the priorities, from 0 to 1
    :param gamma: the discount for each step, in a batch's `discount` and in its sums of rewards
    :param seed: seeds the bank's own generator; NumPy's global one is not used
    :param threads: the most threads that one batch or one `add` may use; by default, up to 8 of the process's
        cores
    :param directory: keep the bank on disk, in this new or empty folder; `Bank.open` opens it again
    :param reward_space: a `Box`, for several objectives or agents. Each step's reward is then an array of its
        shape, and sums are taken for each entry.
    :raises ValueError: if an argument is out of range, or a space is of another kind

    Example::

        frames = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        empty = Bank(1_000_000, frames, gym.spaces.Discrete(6), n_envs=8, autoreset="next_step")
    """

    def __init__(
        self,
        capacity: int | None,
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
        gamma: float = GAMMA,
        reward_space: spaces.Box | None = None,
    ) -> None:
        schema = arguments.schema(
            capacity, observation_space, action_space, n_envs, autoreset, fields, reward_space
        )
        self._build(schema, lambda ring: None, prioritized, alpha, seed, threads, directory, gamma)

    def _build(
        self,
        schema: Schema,
        fill: Callable[[Ring], None],
        prioritized: bool = False,
        alpha: float = 0.6,
        seed: int | None = None,
        threads: int | None = None,
        directory: Path | None = None,
        gamma: float = GAMMA,
    ) -> Bank:
        alpha = fraction("alpha", alpha)
        seed = None if seed is None else whole_number("seed", seed, 0)
        writer = None if directory is None else Writer(directory)
        ring = Ring(schema, alpha if prioritized else None, seed, writer)
        ring.set_threads(threads)
        ring.gamma = fraction("gamma", gamma)
        self._hold(ring)
        if writer is not None:
            writer.keep(ring, self._state)
        ring.create(partial(fill, ring))
        return self

    def _hold(self, ring: Ring, owner: str | None = None) -> None:
        self._held = ring
        self._owner = owner
        self._episodes = None

    @classmethod
    def _over(cls, ring: Ring, owner: str | None = None) -> Bank:
        """A bank on a ring that exists. If the ring has an `owner`, the bank cannot be added to."""
        bank = cls.__new__(cls)
        bank._hold(ring, owner)
        return bank

    def _reader(self) -> Bank:
        disk = self._held.disk
        assert disk is not None
        reader = Bank._over(_read_only(disk.folder, Draws(None), disk.identity))
        reader.threads = self.threads
        return reader

    @classmethod
    def for_env(cls, env: Any, capacity: int | None, **options: Unpack[ForEnv]) -> Bank:
        """Make a bank with an environment's spaces, and with a vector's `num_envs` and autoreset mode.

        The bank sees each later `env.reset()`, so a loop on `env` need not call `end_episode`. It also reads
        MO-Gymnasium's `reward_space`.

        :param env: a Gymnasium environment or vector
        :param capacity: the most transitions to hold, or None to drop none
        :param options: any other argument of `Bank`; it overrides what is read from `env`
        :returns: an empty bank
        :raises ValueError: if a vector does not report its autoreset mode and none is given

        Example::

            empty = Bank.for_env(gym.make_vec("CartPole-v1", 4, "sync"), 100_000)
        """
        found = arguments.of_env(env)
        given: dict[str, Any] = {**found, **options}
        bank = cls(capacity, **given)
        if bank.n_envs == found.get("n_envs"):
            watching.watch(env, bank._held, bank.observation_space == found["observation_space"])
        return bank

    @class_only
    def from_episodes(
        cls,
        episodes: Iterable[Mapping[str, Any]],
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        **options: Any,
    ) -> Bank:
        """Make a bank of whole episodes, taken one at a time. If that fails, no bank is left on disk.

        :param episodes: for each, a dict of the arguments of `add_episode`. The first one's other keys become
            the fields.
        :param observation_space: by default, a `Box` with the first episode's shape, dtype and nesting
        :param action_space: by default, found in the same way
        :param options: any other argument of `Bank`. By default there is no `capacity`, and a
            `reward_space` only if a step of the first episode has several rewards.
        :returns: a new bank
        :raises ValueError: if there is no episode, one does not fit the spaces, or they exceed `capacity`

        Example::

            episode = {"obs": np.zeros((3, 4)), "action": [0, 1], "reward": [0, 1], "terminated": True}
            assert len(Bank.from_episodes([episode, episode])) == 4
        """
        schema, fill = building.plan(episodes, observation_space, action_space, options)
        bank = cls.__new__(cls)
        return bank._build(schema, lambda ring: fill(bank), **options)

    @class_only
    def from_arrays(
        cls,
        obs: Any,
        action: Any,
        reward: Any = None,
        *,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        episode_ends: Any = None,
        fields: Mapping[str, Any] | None = None,
        discount: Any = None,
        **options: Any,
    ) -> Bank:
        """Make a bank of flat arrays with a row for each step. They are read an episode at a time.

        An episode ends at a flag, at an entry of `episode_ends`, where `next_obs` is not the next row's
        `obs`, and at the last row.

        :param obs: an array or a dict of them: NumPy's, memory-mapped, h5py's or zarr's
        :param action: the same
        :param reward: a number in each row, or an array for several objectives; by default, zeros
        :param next_obs: without it, episodes have no final observation
        :param terminated: 0 or 1 for each step, of any dtype
        :param truncated: the same
        :param episode_ends: for each episode, one past its last row
        :param fields: the array of each field, by name
        :param discount: each step's own, as in `add`
        :param options: as in `from_episodes`
        :returns: a new bank
        :raises ValueError: if the arrays differ in length, a flag is not 0 or 1, or an end is out of order

        Example::

            demos = Bank.from_arrays(np.zeros((10, 4)), np.zeros((10, 2)), episode_ends=[4, 10])
            assert [len(episode) for episode in demos.episodes] == [4, 6]
        """
        episodes = flat.episodes(
            obs,
            action,
            reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            episode_ends=episode_ends,
            fields=fields,
            discount=discount,
            reward_space=options.get("reward_space"),
        )
        return cls.from_episodes(episodes, **options)

    def recorder(
        self, *, n_envs: int | None = None, autoreset: str | AutoresetMode | None = None
    ) -> Recorder:
        """Make a `Recorder` with this bank's spaces and fields, for an actor elsewhere.

        :param n_envs: as in `Bank`, for the actor's own environments; by default it has a single one
        :param autoreset: as in `Bank`. By default it is the bank's, if both are of vectors or neither is.
        :returns: an empty recorder
        :raises ValueError: if an argument is out of range

        Example::

            recorder = bank.recorder(n_envs=8, autoreset="next_step")
        """
        ring = self._ring
        own = ring.schema
        spaces = own.observation_space, own.action_space
        if autoreset is None and (n_envs is not None) == own.is_vector:
            autoreset = own.autoreset
        schema = arguments.schema(
            max(own.held, MAX_ENVS), *spaces, n_envs, autoreset, own.fields, own.reward_space
        )
        return Recorder._of(schema, ring.is_prioritized, ring.disk is not None, ring.threads)

    def add_chunk(self, chunk: Chunk) -> np.ndarray:
        """Take in a recorder's steps, all or none, without decoding them.

        A recorder's chunks join up, whatever comes between them. After a missing one, the episodes that were
        in progress count as truncated.

        :param chunk: from `Recorder.take` or `Chunk.from_bytes`
        :returns: the ids of its steps
        :raises ValueError: if it is from other spaces, or the bank has taken it or a later one of its
            recorder

        Example::

            assert len(bank.add_chunk(bank.recorder().take())) == 0
        """
        if not isinstance(chunk, Chunk):
            raise TypeError(
                f"Expected a Chunk, not a {type(chunk).__name__}. "
                "Recorder.take and Chunk.from_bytes give one."
            )
        if self._owner:
            self._refuse_changes()
        return chunks.add_chunk(self._held, chunk._contents)

    def add_field(self, name: str, space: spaces.Space, *, fill: Any = 0) -> None:
        """Give the bank one more field, such as labels or embeddings. `update` then fills it.

        Every later `add` needs a value for it, so make recorders anew: chunks without it are refused.

        :param name: as in `Bank`'s `fields`
        :param space: the space of one step's value
        :param fill: the value for the transitions held: one number for every entry, or a value of the space
        :raises ValueError: if the name is taken or reserved, the space cannot hold `fill`, or the bank is
            read-only
        :raises OSError: if the disk is full; the bank is then as it was

        Example::

            labelled = bank.copy()
            labelled.add_field("to_go", gym.spaces.Box(-np.inf, np.inf, ()))
            labelled.update(labelled.ids, to_go=labelled.returns_to_go(labelled.ids))
        """
        new_field.add_field(self._changeable_ring(), name, space, fill)

    @property
    def episodes(self) -> Sequence[Episode]:
        """The episodes that are held from their first step to their last, in the order that they began."""
        ring = self._ring
        with ring.lock:
            key = ring, ring.base + ring.count, ring.index.edits, ring.index.cuts
            if self._episodes is None or self._episodes[0] != key:
                self._episodes = key, Episodes.of(ring)
            return self._episodes[1]

    def view(
        self,
        episodes: Iterable[Episode] | Callable[[Episode], Any] | None = None,
        *,
        ids: ArrayLike | None = None,
    ) -> View[np.ndarray]:
        """Make a `View` of some episodes, or of some transitions. It copies none.

        :param episodes: some of `Bank.episodes`, or a function that tests one
        :param ids: in place of `episodes`, the transitions to draw. Their windows, sequences and n-step sums
            still read their neighbours.
        :returns: the view
        :raises ValueError: if there are none, or they are another bank's
        :raises KeyError: if one is no longer held

        Example::

            good = bank.view(lambda episode: episode.total_reward > 20)
        """
        return self._read(partial(View._narrowed, self), episodes, ids)

    def split(self, fraction: float, *, seed: int | None = None) -> tuple[View[np.ndarray], View[np.ndarray]]:
        """Share out the whole episodes at random between two views.

        :param fraction: the share of the episodes that the second gets
        :param seed: by default, the bank's generator is used
        :returns: the two views
        :raises ValueError: if either would be empty

        Example::

            training, validation = bank.split(0.25, seed=0)
        """
        return self._read(partial(View._split, self), fraction, seed)

    @overload
    def on(self, device: str | torch.device) -> View[torch.Tensor]: ...

    @overload
    def on(self, device: jax.Device) -> View[jax.Array]: ...

    def on(self, device: Any) -> View:
        """Make a `View` of the whole bank whose batches are on a device. It sees every later change.

        On an NVIDIA GPU, it keeps a compressed copy of the frames there, and decodes them there.

        :param device: a `torch.device` or its name, or a `jax.Device`
        :returns: a view that gives that framework's arrays, with `id` left as NumPy's
        :raises ValueError: if there is no such device
        :raises ModuleNotFoundError: for an NVIDIA GPU, if the `gpu` extra is not installed

        Example::

            batch = bank.on("cpu").sample(32)
        """
        (outlet := open_outlet(device)).serve(self._ring.stores)
        return View._of(self, Lens(outlet=outlet))

    @property
    def capacity(self) -> int | None:
        """The most transitions that the bank will hold, or None if it grows and drops none."""
        ring = self._ring
        return None if ring.schema.grows else ring.most_held

    @property
    def gamma(self) -> float:
        """The discount that `sample` and `get` use unless they are given another. It can be set."""
        return self._ring.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        if self._owner:
            raise ValueError(f"This bank has the gamma of its {self._owner}. Set buffer.gamma.")
        self._ring.gamma = fraction("gamma", gamma)
        self._held.follows_gamma = False
        if self._held.disk is not None:
            self._held.disk.note_option()

    @property
    def nbytes(self) -> int:
        """All the memory that the bank uses, spare room included. Files on disk do not count."""
        return self._ring.memory().total()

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
        room = "no capacity" if self.capacity is None else f"room for {self.capacity:,}"
        return f"<Bank of {len(self):,} transitions, with {room}>"

    def select(self, keep: Callable[[Episode], Any], **options: Unpack[ForCopy]) -> Bank:
        """Copy the whole episodes that pass a test, in their order.

        :param keep: takes an `Episode`, and returns whether to keep it
        :param options: as in `copy`
        :returns: a new bank

        Example::

            best = bank.select(lambda episode: episode.total_reward > 20)
        """
        return self._select(PLAIN, keep, options)

    def _select(self, lens: Lens, keep: Callable[[Episode], Any], options: Mapping[str, Any]) -> Bank:
        return self._derived([self], lambda rings: derived.select(rings[0], lens.scope, keep, options))

    @class_only
    def concatenate(cls, banks: Iterable[Bank | View], **options: Unpack[ForCopy]) -> Bank:
        """Copy the transitions of several banks into one.

        An episode that was still in progress is cut off. Its steps are sampled, but it is not in `episodes`.

        :param banks: banks with the same spaces and fields
        :param options: as in `copy`; what is not given is as in the first bank
        :returns: a new bank, by default with the sum of their capacities, or with none if one has none
        :raises ValueError: if their spaces or fields differ

        Example::

            assert len(Bank.concatenate([bank, bank])) == 2 * len(bank)
        """
        banks = [each.copy() if isinstance(each, View) else each for each in banks]
        return cls._derived(banks, lambda rings: derived.concatenate(rings, options))

    def copy(self, **options: Unpack[ForCopy]) -> Bank:
        """Copy the transitions, with new ids. A smaller copy keeps the newest.

        With another `n_envs`, episodes that are still in progress are cut off, as in `concatenate`.

        :param options: any of `capacity`, `n_envs`, `autoreset`, `prioritized`, `alpha`, `gamma`, `seed`,
            `threads` and `directory`
        :returns: a new bank, which is in memory unless it is given a directory
        :raises ValueError: if an option is out of range

        Example::

            assert len(bank.copy(capacity=50)) == 50
        """
        return self._copy(PLAIN, options)

    def _copy(self, lens: Lens, options: Mapping[str, Any]) -> Bank:
        return self._derived([self], lambda rings: derived.copy(rings[0], lens.scope, options))

    @classmethod
    def _derived(cls, sources: Sequence[Readable], plan: Callable[[list[Ring]], derived.Recipe]) -> Bank:
        def build(rings: list[Ring]) -> Bank:
            schema, options, fill = plan(rings)
            return cls.__new__(cls)._build(schema, fill, **options)

        return cls._read_all(sources, build)

    def _state(self) -> _saved.State:
        return loading.bank_state(self._held)

    def save(self, path: Path) -> None:
        """Write a snapshot: one file, still compressed. A kill or a full disk leaves the old file.

        :param path: the file to write or replace
        :raises OSError: if it cannot be written

        Example::

            bank.save("cartpole.bank")
        """

        def write(rings: list[Ring]) -> None:
            with rings[0].writing, rings[0].lock:
                snapshot.write(path, loading.bank_state(rings[0]))

        self._read_all([self], write)

    @class_only
    def load(cls, path: Path, *, seed: int | None = None) -> Bank:
        """Read a bank, or one of our SB3 replay buffers, into memory. No code in the file is run.

        :param path: a snapshot, or the folder of a bank on disk, which is left as it is
        :param seed: draw afresh from this seed. Without it, the draws go on where the saved bank's stopped.
        :returns: a new bank
        :raises ValueError: if the file is empty, cut off, damaged, of another format or from a newer release

        Example::

            assert len(Bank.load("cartpole.bank")) == len(bank)
        """
        draws = None if seed is None else Draws(whole_number("seed", seed, 0))
        with loading.naming(path):
            ring = adopting.own_ring(loading.read(path))
        if draws is not None:
            ring.draw_anew(draws)
        return cls._over(ring)

    @class_only
    def open(cls, directory: Path, *, readonly: bool = False, seed: int | None = None) -> Bank:
        """Open a bank on disk, to add to it or to read it. No code in the folder is run.

        :param directory: the folder of a bank that was built with `directory=`
        :param readonly: see the bank as it was last flushed, and follow each later flush. A bank has at most
            one writer, and any number of readers.
        :param seed: seeds the generator. Without it, a writer continues the saved one, and a reader gets a
            new one.
        :returns: the bank
        :raises ValueError: if the folder holds no bank, is damaged, or already has a writer

        Example::

            bank.copy(directory="replay").close()
            with Bank.open("replay", readonly=True) as reader:
                batch = reader.sample(32)
        """
        draws = Draws(None if seed is None else whole_number("seed", seed, 0))
        if readonly:
            return cls._over(_read_only(directory, draws))
        writer = Writer(directory)
        try:
            with loading.naming(directory):
                state, ring = writer.open(Ring.from_state)
            if state["kind"] != loading.KIND:
                raise ValueError(
                    f"{directory} holds an SB3 buffer. Go on with it through CompressedReplayBuffer.open, or "
                    "read it with readonly=True."
                )
            adopting.unscale_actions(ring)
            if seed is not None:
                ring.draw_anew(draws)
            bank = cls._over(ring)
            writer.keep(ring, bank._state)
            return bank
        except BaseException:
            writer.abandon()
            raise

    @property
    def directory(self) -> pathlib.Path | None:
        """The folder of a bank on disk, or None for one in memory."""
        disk = self._held.disk
        return None if disk is None else disk.folder

    def flush(self) -> None:
        """For a bank on disk, make everything added so far survive a crash, and show it to readers.

        :raises OSError: if the disk is full; nothing is lost, and the call can be repeated
        """
        if isinstance(writer := self._held.disk, Writer):
            self._held.ahead.pack()
            writer.flush()

    def close(self) -> None:
        """For a bank on disk, flush it and let another writer open it. It can still be read.

        A `with` block calls this at its end.
        """
        if isinstance(writer := self._held.disk, Writer):
            self._held.ahead.pack()
            writer.close()

    def __enter__(self) -> Bank:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if "_held" in vars(self) and not self._owner and self._held.disk:
            self._held.disk.drop(self._state)

    def __getstate__(self) -> dict[str, Any]:
        others = {name: x for name, x in vars(self).items() if name not in ("_held", "_owner", "_episodes")}
        held = self._held
        common = {"attributes": others, "seed": CopySeed(held.draws)}
        if held.disk is not None and not held.disk.is_writer:
            return common | {
                "directory": str(held.disk.folder),
                "identity": held.disk.identity,
                "threads": held.asked_threads,
                "gamma": None if held.follows_gamma else held.gamma,
            }
        ring = self._ring
        with ring.writing, ring.lock:
            return detached(self._state()) | common

    def __setstate__(self, state: dict[str, Any]) -> None:
        seed = state.get("seed")
        draws = Draws(None if seed is None else int(seed), is_inherited=True)
        if "directory" in state:
            self._hold(_read_only(state["directory"], draws, state.get("identity")))
            self.threads = state["threads"]
            if state.get("gamma") is not None:
                self.gamma = state["gamma"]
        else:
            self._hold(adopting.own_ring(state))
            if seed is not None:
                self._held.draw_anew(draws)
        vars(self).update(state["attributes"])


def _read_only(directory: Path, draws: Draws, identity: str | None = None) -> Ring:
    with loading.naming(directory):
        _, ring = Reader(directory).load(Ring.from_state, identity)
    ring.draw_anew(draws)
    ring.follows_gamma = True
    return ring
