"""What a new bank or recorder must know to take over a loop between an episode's end and its reset step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.bank.intake import Intake
from replaybank.bank.streams import Ending, checksum


class Handover(NamedTuple):
    """These are as in `Streams`."""

    resetting: np.ndarray
    games: np.ndarray
    endings: dict[int, list[Ending]]


def of(intake: Intake) -> Handover:
    """Hold `writing`."""
    streams = intake.boundaries
    envs = streams.resetting
    endings = {}
    if len(envs):
        arrays, is_held = intake.last_observations(envs)
        followed = intake.followed(envs)
        for row, env in enumerate(envs.tolist()):
            if is_held[row]:
                obs = [array[row : row + 1].copy() for array in arrays]
                endings[env] = [Ending(checksum(obs), bool(followed[row]), obs)]
            else:
                endings[env] = streams.endings_of(env)
    return Handover(envs, streams.games, endings)


def give(handovers: Sequence[Handover], intake: Intake) -> None:
    """Of several, any may be the one whose loop goes on. Its next `obs` will tell."""
    streams = intake.boundaries
    for resetting, games, endings in handovers:
        streams.resetting = np.union1d(streams.resetting, resetting)
        if not len(streams.games):
            streams.games = games.copy()
        elif len(games):
            streams.games[resetting] = games[resetting]
        for env, each in endings.items():
            streams.endings.setdefault(env, []).extend(each)


def state(given: Handover) -> _saved.State:
    """For a pickle, which then names no class of ours."""
    endings = {env: [each._asdict() for each in found] for env, found in given.endings.items()}
    return given._asdict() | {"endings": endings}


def restored(saved: _saved.State) -> Handover:
    endings = {env: [Ending(**each) for each in found] for env, found in saved["endings"].items()}
    return Handover(saved["resetting"], saved["games"], endings)
