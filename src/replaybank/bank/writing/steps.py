"""`add` and `extend`: each turns its arguments into `Steps`, for a bank or a recorder."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaybank import _core
from replaybank.bank.bookkeeping.streams import NOBODY
from replaybank.bank.writing import discounts, forms, resets, reuse
from replaybank.bank.writing.episodes import add_episode
from replaybank.bank.writing.staging import all_or_none
from replaybank.bank.writing.target import Steps, Target, new_steps
from replaybank.sampling.chain import NONE
from replaybank.schema import values
from replaybank.schema.remote import Remote
from replaybank.schema.schema import DISABLED, SAME_STEP


def _env_ids(target: Target, env_ids: Any) -> np.ndarray:
    n_envs = target.schema.n_envs
    envs = values.numeric("env_ids", env_ids)
    if not target.schema.is_vector:
        raise ValueError("env_ids is for a vector of environments. Build this with n_envs.")
    if envs.ndim != 1 or (envs.size and envs.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a list of integers, not {envs.dtype} of shape {envs.shape}.")
    if envs.size and not 0 <= envs.min() <= envs.max() < n_envs:
        unknown = envs.min() if envs.min() < 0 else envs.max()
        raise ValueError(f"env_ids holds {unknown}, but the environments are numbered 0 to {n_envs - 1}.")
    envs = envs.astype(np.int64)
    if envs.size and (counts := np.bincount(envs)).max() > 1:
        raise ValueError(
            f"env_ids holds {counts.argmax()} twice. Add each of its steps in a call of its own."
        )
    return envs


def _refuse_final_obs(target: Target) -> None:
    if (mode := target.schema.autoreset) != SAME_STEP:
        raise ValueError(
            f'final_obs is for autoreset="same_step", but this has {mode!r}. Change one of them.'
        )


def _store(target: Target, rows: Steps, has_ends: bool, games: np.ndarray, later: int = 0) -> Any:
    """Store steps, and give their ids. The environment has since taken `later` more. Hold `writing`."""
    envs = rows.streams
    size = len(envs)
    real = None
    streams = target.index
    loop = target.loop
    step = loop.steps - 1 - later
    if loop.resets:
        rows = rows._replace(cuts=resets.seen_resets(target, rows, step))
    if has_ends or len(streams.resetting):
        rows, real = resets.transitions(target, rows, games, step == loop.last_ending + 1)
    elif games is not streams.games:
        rows = rows._replace(waiting=(NOBODY, games))
    if real is not None and loop.firsts:
        loop.forget_firsts(envs[~real])  # A step that is not stored leaves no other sign that they are old.
    first = target.add(rows)
    if loop.resets:
        loop.forget_resets(step)
    if has_ends and step >= 0:
        loop.last_ending = step
    if size == 1 and not target.schema.is_vector:
        return first if real is None else NONE
    return _core.count_from(first, size) if real is None else np.where(real, first - 1 + real.cumsum(), NONE)


def _with_last_observations(
    target: Target, envs: np.ndarray, ended: np.ndarray, next_obs: Any, after: list[np.ndarray], info: Any,
    final_obs: Any,
) -> list[np.ndarray]:  # fmt: skip
    """`after`, the arrays of a same-step vector's `next_obs`, with the last observation where one `ended`."""
    name = 'info["final_obs"]' if final_obs is None else "final_obs"
    final = resets.final_in(info) if final_obs is None else final_obs
    lasts = resets.last_observations(target, name, final, (len(envs),), ended)
    if resets.has_one_each(final):
        reuse.refuse_overwritten_entries(target, name, final, next_obs, envs, ended, lasts, after)
    else:
        reuse.refuse_overwritten_batch(target, name, final, next_obs)
    return resets.patched(after, ended, lasts)


def add(
    target: Target, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
    info: Any, env_ids: Any, final_obs: Any, priority: Any, discount: Any, fields: dict[str, Any],
) -> Any:  # fmt: skip
    form = target.form
    streams = target.index
    envs = streams.everyone if env_ids is None else _env_ids(target, env_ids)
    if final_obs is not None:
        _refuse_final_obs(target)
    lead = (len(envs),) if target.schema.is_vector else ()
    if form.is_flat and not fields:
        given = [obs, next_obs, reward, action, terminated, truncated]
    else:
        given = form.split(obs, next_obs, reward, action, fields, terminated, truncated)
    sides, columns, may_share, flags, has_ends = form.check(given, lead)
    rows = new_steps(envs, sides, columns, flags)
    if priority is not None:
        rows = rows._replace(priorities=forms.given_priorities(target.is_prioritized, priority, lead))
    shared = may_share and reuse.shared_leaves(target.observation, obs, next_obs)
    with target.writing:
        if discount is not None or target.schema.has_discounts:
            columns += discounts.column(target, discount, lead)  # which is the list that `rows` has
        has_games = streams.games is not NOBODY or (type(info) is dict and "frame_number" in info)
        if has_ends or shared or has_games or target.loop.resets or len(streams.resetting):
            return _add_with_resets(
                target, rows, has_ends, shared, obs, next_obs, terminated, info, final_obs
            )
        first = target.add(rows)
    return _core.count_from(first, lead[0]) if lead else first


def _add_with_resets(
    target: Target, rows: Steps, has_ends: bool, shared: Any, obs: Any, next_obs: Any, terminated: Any,
    info: Any, final_obs: Any,
) -> Any:  # fmt: skip
    """The rest of `add`, where an episode may end or begin, or the step has overwritten `shared` arrays."""
    envs = rows.streams
    if info is None and (has_ends or len(target.index.resetting)):
        info = resets.seen_info(target, terminated)
    games = resets.games(target, envs, info)
    if shared or target.loop.resets or (has_ends and target.schema.autoreset == SAME_STEP):
        before, after = map(list, zip(*rows.sides, strict=True))
        if shared:
            before = reuse.true_obs(target, envs, obs, before, shared)
        elif target.loop.resets:
            reuse.refuse_converted(target, envs, before, after)
        following = after
        if has_ends and target.schema.autoreset == SAME_STEP:
            ended = np.flatnonzero(rows.flags)
            if len(ended := ended[~resets.played_on(target, envs[ended], games)]):
                following = _with_last_observations(target, envs, ended, next_obs, after, info, final_obs)
        rows = rows._replace(sides=list(zip(before, following, strict=True)))
    ids = _store(target, rows, has_ends, games)
    if shared:
        reuse.note_firsts(target, envs, rows.flags, ids, after)
    return ids


def end_episodes(target: Target, envs: np.ndarray) -> None:
    """These environments have been reset."""
    observations = [np.zeros((0, *leaf.shape), leaf.dtype) for leaf in target.observation.leaves]
    trees = target.action, *target.fields.values()
    others = [np.zeros((0, *leaf.shape), leaf.dtype) for tree in trees for leaf in tree.leaves]
    sides = [(array, array) for array in observations]
    columns = [np.zeros((0, *target.schema.reward_shape), np.float32), *others]
    with target.writing:
        streams = target.index
        if streams.running[envs].any() or len(streams.resetting):
            waiting = np.setdiff1d(streams.resetting, envs), streams.games
            target.add(Steps(NOBODY, sides, columns, np.zeros(0, np.uint8), waiting, envs))
        target.loop.forget_firsts(envs)


def end_episode(target: Target, env_ids: Any) -> None:
    end_episodes(target, target.index.everyone if env_ids is None else _env_ids(target, env_ids))


def extend(
    target: Target, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
    final_obs: Any, priority: Any, discount: Any, fields: dict[str, Any],
) -> np.ndarray:  # fmt: skip
    schema = target.schema
    envs = target.index.everyone
    lead = (forms.length(reward), *[schema.n_envs] * schema.is_vector)
    form = target.form
    arrays = form.split(obs, next_obs, reward, action, fields, terminated, truncated)
    pairs, columns, _, flags, _ = form.check(arrays, lead)
    before, after = zip(*pairs, strict=True)
    reuse.refuse_overwritten_steps(target.observation, obs, next_obs, pairs)
    given = forms.given_priorities(target.is_prioritized, priority, lead)
    # With no autoreset, the steps at and after an episode's end are like any others.
    ended = NOBODY if schema.autoreset == DISABLED else np.flatnonzero(flags)
    lasts = []
    if final_obs is not None:
        _refuse_final_obs(target)
    if len(ended) and schema.autoreset == SAME_STEP:
        lasts = resets.last_observations(target, "final_obs", final_obs, lead, ended)
        if not resets.has_one_each(final_obs):
            reuse.refuse_overwritten_batch(target, "final_obs", final_obs, next_obs)
    n_envs = len(envs)
    ids = np.empty(prod(lead), np.int64)
    is_remote = any(type(array) is Remote for array in before)
    most = 1 if is_remote else max(target.most_at_once // n_envs, 1)
    streams = np.tile(envs, most)
    ending_steps = [*(ended // n_envs).tolist(), lead[0]]  # for each of `ended`, and then a bound
    with target.writing, all_or_none(target, len(ids)) as stage:
        columns += discounts.column(target, discount, lead)
        step = 0
        while step < lead[0]:
            ends = slice(bisect_left(ending_steps, step), bisect_right(ending_steps, step))
            has_ends = ends.stop > ends.start
            # Steps go in together while there is no reset to look for.
            is_single = has_ends or stage.loop.resets or len(stage.index.resetting)
            stop = step + 1 if is_single else min(step + most, ending_steps[ends.start])
            at = slice(step * n_envs, stop * n_envs)
            following = [array[at] for array in after]
            if has_ends and lasts:
                following = resets.patched(following, ended[ends] - at.start, [last[ends] for last in lasts])
            rows = Steps(
                streams[: at.stop - at.start],
                [(array[at], next_array) for array, next_array in zip(before, following, strict=True)],
                [column[at] for column in columns],
                flags[at],
                priorities=None if given is None else given[at],
            )
            ids[at] = _store(stage, rows, has_ends, NOBODY, lead[0] - stop)
            step = stop
    return ids.reshape(lead)


class Writable:
    """A bank's ways in."""

    _held: Any  # its ring
    _owner: str | None  # the class of the SB3 buffer that it belongs to

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        env_ids: ArrayLike | None = None,
        final_obs: Any = None,
        priority: ArrayLike | None = None,
        discount: Any = None,
        **fields: Any,
    ) -> Any:
        """Store one step, whole or not at all. Values may be arrays, numbers or tensors.

        An `obs` that is not that environment's previous `next_obs` starts a new episode, and the one before
        counts as truncated. An `obs` that is the same memory as `next_obs` has been overwritten by the step.
        It gets its true values if the bank has them, and is refused if not.

        :param obs: the observation that the action was chosen for
        :param action: the action taken
        :param reward: the reward that it earned, in the shape of any `reward_space`; it is stored as float32
        :param next_obs: the observation that `step` returned
        :param terminated: whether the episode reached a terminal state
        :param truncated: whether the episode was cut short, as by a time limit
        :param info: the step's info, which is read for an episode's last observation and is not stored
        :param env_ids: the step is of these environments only, in this order
        :param final_obs: for `"same_step"`, a batch of last observations, read only where an episode ended
        :param priority: that of each new transition, in place of the highest that the bank holds
        :param discount: the step's own, from 0 to 1, as dm_env gives it; by default 1. It multiplies `gamma`
            for all that follows the step. With a `reward_space`, it may have the reward's shape.
        :param fields: a value for each field of the bank
        :returns: the id, or for a vector an array of them; -1 for a step that is left out
        :raises ValueError: for a wrong shape, a missing or unknown field, a discount outside 0 to 1, or a
            value that its space cannot hold; or if the bank is read-only

        Example::

            obs, _ = env.reset()
            next_obs, reward, terminated, truncated, info = env.step(1)
            bank.add(obs, 1, reward, next_obs, terminated, truncated, info, value=0.5)
        """
        if self._owner:
            self._refuse_changes()
        return add(
            self._held, obs, action, reward, next_obs, terminated, truncated, info, env_ids, final_obs,
            priority, discount, fields,
        )  # fmt: skip

    @property
    def _target(self) -> Any:
        if self._owner:
            self._refuse_changes()
        return self._held

    def _refuse_changes(self) -> None:
        if self._owner:
            raise ValueError(
                f"This bank belongs to a {self._owner}, and is read-only. Change that buffer, or make a "
                "bank of your own with bank.copy()."
            )

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        final_obs: Any = None,
        priority: ArrayLike | None = None,
        discount: Any = None,
        **fields: Any,
    ) -> np.ndarray:
        """Store many steps, as that many calls of `add` would. All are checked before any is stored.

        It has the arguments and errors of `add`, each with a new first axis for the steps.

        :returns: the ids, of the shape of `terminated`

        Example::

            states, zeros = np.ones((3, 4), np.float32), np.zeros(3)
            ids = bank.extend(states, zeros, zeros, states, zeros, zeros, value=zeros)
        """
        return extend(
            self._target, obs, action, reward, next_obs, terminated, truncated, final_obs, priority,
            discount, fields,
        )  # fmt: skip

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        *,
        terminated: Any,
        priority: ArrayLike | None = None,
        meta: dict[str, Any] | None = None,
        truncated: Any = False,
        has_final_obs: bool = True,
        discount: Any = None,
        **fields: Any,
    ) -> np.ndarray:
        """Store one whole episode of T steps, or none of it. Episodes in progress are not disturbed.

        :param obs: T + 1 observations, with no axis for environments
        :param action: T actions
        :param reward: T rewards
        :param terminated: whether it reached a terminal state; if not, it counts as truncated
        :param priority: one for each step, or one for all
        :param meta: a dict of JSON values, of up to 64 kB as text. It comes back as `Episode.meta`.
        :param truncated: for an episode that terminated, whether it also reached a time limit
        :param has_final_obs: with False, there are only T observations. Unless the last step terminated,
            `sample` then never draws it, an n-step sum stops before it, and `get` gives it the weight 0.
        :param discount: as in `add`: one for each step, or one for all
        :param fields: T values for each field of the bank
        :returns: the T ids
        :raises ValueError: as `add` does, if the lengths disagree, or if `meta` is not JSON or is too large

        Example::

            states = np.zeros((3, 4), np.float32)
            bank.add_episode(states, [0, 1], [1.0, 1.0], terminated=True, meta={"seed": 7}, value=[0, 0])
            assert bank.episodes[-1].meta == {"seed": 7}
        """
        return add_episode(
            self._target, obs, action, reward, terminated, truncated, has_final_obs, priority, meta,
            discount, fields,
        )  # fmt: skip

    def end_episode(self, env_ids: ArrayLike | None = None) -> None:
        """Say that the loop has reset some environments itself.

        An episode in progress counts as truncated, and the next step is a first step.

        :param env_ids: for a vector, those that were reset; by default, all
        :raises ValueError: if there is no such environment, or the bank is read-only

        Example::

            obs, _ = env.reset()
            bank.end_episode()
        """
        end_episode(self._target, env_ids)
