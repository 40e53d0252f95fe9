"""`View`: a bank, read through some of its episodes or onto a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from replaybank import _arguments
from replaybank.bank.batches import Array
from replaybank.bank.episode import Episode, Episodes, chosen, refuse_gone
from replaybank.bank.keywords import ForCopy, Path
from replaybank.bank.reading.readable import Readable
from replaybank.bank.reading.selection import numbers_of
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Lens, Picked, Subset
from replaybank.bank.writing import resets, reuse
from replaybank.device.opening import open_outlet
from replaybank.schema.schema import SAME_STEP
from replaybank.storage.outlet import HOST

if TYPE_CHECKING:
    import jax
    import torch

    from replaybank.bank.bank import Bank


class View(Readable[Array]):
    """Some of a bank's episodes or transitions, or its batches on a device. `len(view)` counts transitions.

    Get one from `Bank.view`, `Bank.split` or `Bank.on`. It has the bank's ids, generator and samplers.
    What the bank drops leaves the view.

    Example::

        view = bank.view(bank.episodes[:2])
        assert set(view.sample(32).id) <= set(view.ids)
    """

    _bank: Any

    @classmethod
    def _of(cls, bank: Readable, lens: Lens) -> View:
        view = cls()
        view._bank = bank
        view._lens = lens
        return view

    @classmethod
    def _of_episodes(
        cls, bank: Readable, ring: Ring, lens: Lens, first_ids: np.ndarray, lengths: np.ndarray
    ) -> View:
        if not len(first_ids):
            raise ValueError(
                "No episode was chosen, so the view would be empty. Choose at least one whole episode."
            )
        with ring.lock:
            refuse_gone(ring, first_ids[0])
            return cls._of(bank, lens._replace(scope=Subset(ring, first_ids, lengths)))

    @classmethod
    def _narrowed(cls, bank: Readable, ring: Ring, lens: Lens, episodes: Any, ids: Any) -> View:
        if (episodes is None) == (ids is None):
            raise TypeError("view takes either episodes or ids=. Give one of them.")
        if ids is None:
            return cls._of_episodes(bank, ring, lens, *chosen(ring, lens.scope, episodes))
        with ring.lock:
            if not len(numbers := np.unique(numbers_of(ring, lens, ids, 32))):
                raise ValueError("ids is empty, so the view would be too. Choose at least one transition.")
            return cls._of(bank, lens._replace(scope=Picked(ring, numbers)))

    @classmethod
    def _split(
        cls, bank: Readable, ring: Ring, lens: Lens, fraction: float, seed: int | None
    ) -> tuple[View, View]:
        fraction = _arguments.fraction("fraction", fraction)
        rng = ring.rng if seed is None else np.random.default_rng(_arguments.whole_number("seed", seed, 0))
        scope = lens.scope
        with ring.lock:
            if isinstance(scope, Picked):
                first_ids, lengths = scope.touched_episodes(ring)
            else:
                first_ids, lengths = Episodes.inside(ring, scope).spans()
            if not 0 < (count := round(fraction * len(lengths))) < len(lengths):
                raise ValueError(
                    f"A fraction of {fraction:g} of {len(lengths):,} whole episodes leaves one view empty. "
                    "Change the fraction, or add episodes."
                )

            def part(is_in: np.ndarray) -> View:
                if isinstance(scope, Picked):
                    return cls._of(
                        bank, lens._replace(scope=scope.within(ring, first_ids[is_in], lengths[is_in]))
                    )
                return cls._of_episodes(bank, ring, lens, first_ids[is_in], lengths[is_in])

            is_second = rng.permutation(len(lengths)) < count
            return part(~is_second), part(is_second)

    @property
    def episodes(self) -> Sequence[Episode]:
        """Those of its episodes that are still held whole, in the order that they began."""
        if not isinstance(scope := self._lens.scope, Subset):
            return self._bank.episodes
        return Episodes.inside(self._ring, scope)

    def view(
        self,
        episodes: Iterable[Episode] | Callable[[Episode], Any] | None = None,
        *,
        ids: ArrayLike | None = None,
    ) -> View[Array]:
        """Make a view of some of this one, on the same device. It has the arguments of `Bank.view`."""
        return self._read(partial(View._narrowed, self._bank), episodes, ids)

    def split(self, fraction: float, *, seed: int | None = None) -> tuple[View[Array], View[Array]]:
        """Share out its episodes between two views. It has the arguments and errors of `Bank.split`.

        A view of some ids shares out the whole episodes that they lie in, and gives views of those ids.
        """
        return self._read(partial(View._split, self._bank), fraction, seed)

    def select(self, keep: Callable[[Episode], Any], **options: Unpack[ForCopy]) -> Bank:
        """Copy those of its `episodes` that pass a test. It has the arguments and result of `Bank.select`."""
        return self._bank._select(self._lens, keep, options)

    def save(self, path: Path) -> None:
        """Write a snapshot of its transitions. It has the arguments and errors of `Bank.save`.

        A view of part of a bank is copied first, so the snapshot has new ids.
        """
        (self.copy() if isinstance(self._lens.scope, Subset) else self._bank).save(path)

    @overload
    def on(self, device: str | torch.device) -> View[torch.Tensor]: ...

    @overload
    def on(self, device: jax.Device) -> View[jax.Array]: ...

    def on(self, device: Any) -> View:
        """Make a view of the same transitions whose batches are on a device.

        :param device: as in `Bank.on`
        :returns: the new view
        """
        return View._of(self._bank, self._lens._replace(outlet=open_outlet(device)))

    def copy(self, **options: Unpack[ForCopy]) -> Bank:
        """Copy its transitions, with new ids. Where it leaves a step out, the episode is cut off.

        :param options: as in `Bank.copy`
        :returns: a new `Bank`
        """
        return self._bank._copy(self._lens, options)

    @property
    def device_nbytes(self) -> int:
        """The memory that it holds on its device, spare room included."""
        return self._lens.outlet.nbytes

    def _refuse_changes(self) -> None:
        self._bank._refuse_changes()

    def _refuse_subset(self) -> None:
        if isinstance(self._lens.scope, Subset):
            raise ValueError(
                "A view of some episodes cannot be added to. Add to the bank, or to bank.on(device)."
            )

    def _left_on_device(self, obs: Any, next_obs: Any, final_obs: Any) -> list[Any]:
        self._refuse_subset()
        if self._lens.outlet is HOST or type(obs) is np.ndarray or resets.has_one_each(final_obs):
            return [obs, next_obs, final_obs]
        ring = self._bank._held
        given = {"obs": obs, "next_obs": next_obs}
        if final_obs is not None:
            given["final_obs"] = final_obs
        tree = ring.observation
        if any(reuse.shared_leaves(tree, each, next_obs) for each in (obs, final_obs) if each is not None):
            return [obs, next_obs, final_obs]  # the bank has to see that they are the same memory
        parts = zip(*(tree.split(name, value) for name, value in given.items()), strict=True)
        kept = [self._lens.outlet.remote(store, each) for store, each in zip(ring.stores, parts, strict=True)]
        return [*map(tree.join, zip(*kept, strict=True)), None][:3]

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        """Store one step in the bank. Images that are on this view's device are compressed there.

        It has the arguments, result and errors of `Bank.add`.
        """
        schema = self._bank._held.schema
        if others.get("final_obs") is None:
            found = resets.final_in(info) if schema.autoreset == SAME_STEP else None
            obs, next_obs, final = self._left_on_device(obs, next_obs, found)
            info = {**info, "final_obs": final} if isinstance(info, Mapping) and final is not None else info
        else:
            obs, next_obs, others["final_obs"] = self._left_on_device(obs, next_obs, others["final_obs"])
        return self._bank.add(obs, action, reward, next_obs, terminated, truncated, info, **others)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        **others: Any,
    ) -> np.ndarray:
        """Store many steps, as `add` does. It has the arguments, result and errors of `Bank.extend`."""
        obs, next_obs, others["final_obs"] = self._left_on_device(obs, next_obs, others.get("final_obs"))
        return self._bank.extend(obs, action, reward, next_obs, terminated, truncated, **others)

    def end_episode(self, env_ids: Any = None) -> None:
        """Say that the loop has reset some environments. It has the arguments of `Bank.end_episode`."""
        self._refuse_subset()
        self._bank.end_episode(env_ids)

    def __repr__(self) -> str:
        return f"<View of {len(self):,} transitions>"
