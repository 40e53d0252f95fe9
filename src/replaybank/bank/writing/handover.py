"""What a new bank or recorder must know to take over a loop that is under way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.bank.bookkeeping.streams import LastStep, checksum
from replaybank.bank.writing.target import Steps, Target
from replaybank.sampling.chain import NONE


class Handover(NamedTuple):
    """These are as in `Streams`."""

    resetting: np.ndarray
    games: np.ndarray
    endings: dict[int, list[LastStep]]


def of(target: Target) -> Handover:
    """Hold `writing`."""
    streams = target.index
    envs = np.union1d(streams.resetting, np.flatnonzero(streams.running[streams.everyone]))
    endings = {}
    if len(envs):
        arrays, is_held = target.last_observations(envs)
        followed = target.followed(envs)
        for row, env in enumerate(envs.tolist()):
            if is_held[row]:
                obs = [array[row : row + 1].copy() for array in arrays]
                endings[env] = [LastStep(checksum(obs), bool(followed[row]), not streams.running[env], obs)]
            elif earlier := streams.endings_of(env):
                endings[env] = earlier
    return Handover(streams.resetting, streams.games, endings)


def give(handovers: Sequence[Handover], target: Target) -> None:
    """Of several, any may be the one whose loop goes on. Its next `obs` will tell."""
    streams = target.index
    for resetting, games, endings in handovers:
        if not len(streams.games):
            streams.games = games.copy()
        elif len(games):
            streams.games[resetting] = games[resetting]
        empty = [env for env in endings if streams.newest[env] == NONE]
        for env in empty:
            streams.endings.setdefault(env, []).extend(endings[env])
            streams.running[env] = not all(each.has_ended for each in streams.endings[env])
        streams.resetting = np.union1d(streams.resetting, np.append(resetting, empty).astype(np.int64))


def take_over(target: Target, rows: Steps) -> tuple[np.ndarray, np.ndarray]:
    """Among the rows' environments that have `endings`: those with no reset step due, and those to cut.

    A row whose `obs` continues an episode in progress is not that episode's first.
    """
    streams = target.index
    not_due = np.zeros(len(rows.streams), bool)
    is_new = not_due.copy()
    for row, env in enumerate(rows.streams.tolist()):
        if endings := streams.endings_of(env):
            running = [each.checksum for each in endings if not each.has_ended]
            goes_on = checksum(obs[np.array([row])] for obs, _ in rows.sides) in running
            not_due[row] = goes_on or len(running) == len(endings)
            is_new[row] = bool(running) and not goes_on
    return rows.streams[not_due], rows.streams[is_new]


def state(given: Handover) -> _saved.State:
    """For a pickle, which then names no class of ours."""
    endings = {env: [each._asdict() for each in found] for env, found in given.endings.items()}
    return given._asdict() | {"endings": endings}


def restored(saved: _saved.State) -> Handover:
    endings = {env: [LastStep(**each) for each in found] for env, found in saved["endings"].items()}
    return Handover(saved["resetting"], saved["games"], endings)
