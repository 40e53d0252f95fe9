"""Telling transitions from resets, and finding an episode's last observation, in each autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaybank._core import as_bytes
from replaybank.bank.bookkeeping.streams import NOBODY, checksum
from replaybank.bank.writing import handover
from replaybank.bank.writing.target import Steps, Target
from replaybank.sampling.chain import TERMINATED, TRUNCATED
from replaybank.schema import values
from replaybank.schema.remote import Remote
from replaybank.schema.schema import NEXT_STEP, NO_FINAL_OBS

_ENOUGH_STEPS = 2  # of each environment, to judge a loop by


def is_from_ale(info: Any) -> bool:
    return type(info) is dict and "frame_number" in info and "env_id" in info and "_env_id" not in info


def games(target: Target, envs: np.ndarray, info: Any) -> np.ndarray:
    """`Streams.games` after this step of ale-py's own vector.

    With `life_loss_info` it sets `terminated` at a lost life and plays on. Only the frame at which the game
    began shows that.
    """
    if not is_from_ale(info):
        return NOBODY
    began = np.subtract(info["frame_number"], info.get("episode_frame_number", 0), dtype=np.int64)
    if began.shape != envs.shape or envs is target.index.everyone:
        return began if began.shape == envs.shape else NOBODY
    before = target.index.games
    after = before.copy() if len(before) else np.full(target.schema.n_envs, -1)
    after[envs] = began
    return after


def seen_info(target: Target, terminated: Any) -> Any:
    """For a loop that passes none: the info that ale-py's next-step vector gave with this `terminated`."""
    seen, info = target.loop.ale_step
    return info if seen is terminated and target.schema.autoreset == NEXT_STEP else None


def played_on(target: Target, envs: np.ndarray, games: np.ndarray) -> np.ndarray:
    before = target.index.games
    return games[envs] == before[envs] if len(games) and len(before) else np.zeros(len(envs), bool)


def final_in(info: Any) -> Any:
    if isinstance(info, list | tuple):  # as under DictInfoToList
        return [final_in(each) if isinstance(each, Mapping) else None for each in info]
    return info.get("final_obs", info.get("final_observation")) if isinstance(info, Mapping) else None


def has_one_each(final: Any) -> bool:
    """Gymnasium gives an array of objects, one for each environment. Others give a whole batch."""
    return isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)


def last_observations(
    target: Target, name: str, final: Any, lead: tuple[int, ...], ended: np.ndarray
) -> list[np.ndarray]:
    """Each array of `final`, whose observations have the shape `lead`, at the flat positions `ended`."""
    one_each = len(lead) == 1 and has_one_each(final)
    if final is None or (one_each and (len(final) != lead[0] or any(final[at] is None for at in ended))):
        raise ValueError(
            'An episode ended, and with autoreset="same_step" its last observation must be in '
            'info["final_obs"] or final_obs. If next_obs already holds it, use autoreset="disabled"; '
            'if the simulator gives none, "no_final_obs".'
        )
    tree = target.observation
    found = []
    if one_each:
        checked = [tree.check(f"{name}[{at}]", final[at], ()) for at in ended.tolist()]
        return list(map(np.concatenate, zip(*checked, strict=True)))
    for leaf, part in zip(tree.leaves, tree.split(name, final), strict=True):
        batch = part if isinstance(part, Remote) else values.numeric(name, part)
        if batch.shape[: len(lead)] != lead:
            raise ValueError(f"{name} has shape {batch.shape}, but needs an entry for each environment.")
        found.append(
            leaf.check(name, batch[np.unravel_index(ended, lead)], (len(ended),))
        )  # the rest may be anything
    return found


def patched(arrays: Sequence[np.ndarray], at: np.ndarray, new: Sequence[np.ndarray]) -> list[np.ndarray]:
    copies = [array.copy() for array in arrays]
    for array, entries in zip(copies, new, strict=True):
        array[at] = entries
    return copies


def seen_resets(target: Target, rows: Steps, step: int) -> np.ndarray:
    """The environments that the bank saw being reset before these rows, which are of this step of theirs.

    The loop may be stepping another environment than the one that was seen. So a reset does not count where
    `obs` is not what it returned, but is the previous `next_obs`.
    """
    envs = rows.streams
    arrays = [obs for obs, _ in rows.sides]
    is_reset = np.zeros(target.schema.n_envs, bool)
    differs = np.zeros(len(envs), bool)
    for reset in target.loop.resets_before(step):
        is_reset |= reset.envs
        at = np.flatnonzero(reset.envs[envs])
        differs[at] = False
        for kept, given in zip(reset.obs, arrays, strict=False) if len(at) else ():
            differs[at] |= (as_bytes(kept[envs[at]]) != as_bytes(np.asarray(given[at]))).any(axis=1)
    if len(at := np.flatnonzero(differs)):
        is_reset[envs[at]] = ~target.continues(envs[at], [array[at] for array in arrays])
    return np.flatnonzero(is_reset)


def _have_rewards(rows: Steps, at: np.ndarray) -> np.ndarray:
    rewards = rows.columns[0][at]
    return (rewards != 0).any(axis=tuple(range(1, rewards.ndim)))


def _after_unseen_reset(target: Target, rows: Steps, at: np.ndarray) -> np.ndarray:
    """Of the rows `at` which a reset step is due: whether the loop has reset the environment itself.

    An `obs` that is not the episode's last shows that, unless the loop rewrites its observations, as with
    running statistics. It does not if the step before continued its own. A reset step earns no reward.
    """
    envs = rows.streams[at]
    streams = target.index
    is_new = ~target.continues(envs, [obs[at] for obs, _ in rows.sides])
    followed = target.followed(envs)
    for place, env in enumerate(envs.tolist()) if streams.endings else ():
        if endings := [each for each in streams.endings_of(env) if each.has_ended]:
            given = checksum(obs[at[place : place + 1]] for obs, _ in rows.sides)
            is_new[place] = all(given != each.checksum for each in endings)
            followed[place] = all(each.followed for each in endings)
    if is_new.any():
        rewrites = streams.broken >= max(_ENOUGH_STEPS * target.schema.n_envs, target.count / 2)
        is_new &= followed | (_have_rewards(rows, at) & (not rewrites))
    return is_new


def _cut_before(target: Target, rows: Steps, at: np.ndarray) -> Steps:
    """End the episodes before the rows `at`, which will be left out. Their rewards still count."""
    cuts = np.union1d(rows.cuts, rows.streams[at])
    at = at[_have_rewards(rows, at)]
    if len(at):  # after a reset, such a row is a whole episode, and not the end of the one before
        at = at[target.continues(rows.streams[at], [obs[at] for obs, _ in rows.sides])]
    if not len(at):
        return rows._replace(cuts=cuts)
    rewards = np.zeros((target.schema.n_envs, *target.schema.reward_shape), np.float32)
    rewards[rows.streams[at]] = rows.columns[0][at]
    rewards[rows.cuts] = 0
    return rows._replace(cuts=cuts, cut_rewards=rewards[cuts])


def _with_cuts(rows: Steps, envs: np.ndarray) -> Steps:
    """Also end the episodes of these environments before the rows."""
    new = np.setdiff1d(envs, rows.cuts)
    rewards = rows.cut_rewards
    if rewards is not None:
        rewards = np.concatenate([rewards, np.zeros((len(new), *rewards.shape[1:]), np.float32)])
    return rows._replace(cuts=np.append(rows.cuts, new), cut_rewards=rewards)


def transitions(
    target: Target, rows: Steps, games: np.ndarray, is_seen: bool
) -> tuple[Steps, np.ndarray | None]:
    """The rows of one step that are transitions, and a mask of them unless that is all.

    :param is_seen: whether every reset since the step before is in `rows.cuts`
    """
    envs = rows.streams
    flags = rows.flags
    mode = target.schema.autoreset
    resetting = target.index.resetting
    real = None
    begun = NOBODY  # the environments that do not go on with the episode that they were taken over in
    if target.index.endings and len(resetting):
        not_due, begun = handover.take_over(target, rows)
        resetting = np.setdiff1d(resetting, np.union1d(not_due, rows.cuts))
    if mode == NEXT_STEP:
        is_due = np.zeros(target.schema.n_envs, bool)
        is_due[resetting] = True
        is_due[rows.cuts] = False
        if len(at := np.flatnonzero(is_due[envs] & (flags == 0))):
            at = at[~played_on(target, envs[at], games)]
        if len(at):
            real = np.ones(len(envs), bool)
            real[at] = False if is_seen else _after_unseen_reset(target, rows, at)
        is_due[envs] = flags != 0
        resetting = np.flatnonzero(is_due)
    elif mode == NO_FINAL_OBS:
        real = flags != TRUNCATED
        if len(at := np.flatnonzero(flags & TERMINATED)):
            sides = [(obs, *patched([next_obs], at, [obs[at]])) for obs, next_obs in rows.sides]
            rows = rows._replace(sides=sides)
        if not real.all():
            rows = _cut_before(target, rows, np.flatnonzero(~real))
    if len(begun):
        rows = _with_cuts(rows, begun)
    if real is None or real.all():
        return rows._replace(waiting=(resetting, games)), None
    sides = [(obs[real], next_obs[real]) for obs, next_obs in rows.sides]
    columns = [column[real] for column in rows.columns]
    priorities = rows.priorities
    kept = None if priorities is None else priorities[real]
    return Steps(
        envs[real], sides, columns, flags[real], (resetting, games), rows.cuts, kept, None, rows.cut_rewards
    ), real
