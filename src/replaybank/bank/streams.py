"""Where each stream of steps stands.

A *stream* is one source of consecutive steps. The first streams are the environments of `add`. Then comes one
for the episodes of `add_episode`, and then the same again for each recorder whose chunks have arrived.
"""

from typing import NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.sampling.chain import NONE

NOBODY = np.zeros(0, np.int64)
MAX_RECORDERS = 10_000


class Sender(NamedTuple):
    """A recorder, as a bank knows it."""

    first: int  # of its streams
    streams: int
    expected: int  # the number of its next chunk


class Streams:
    def __init__(self, n_envs: int) -> None:
        self.everyone = np.arange(n_envs)
        self.clear()

    def clear(self) -> None:
        self.newest = np.full(len(self.everyone) + 1, NONE, np.int64)  # each stream's last transition
        self.running = np.zeros(len(self.newest), bool)  # whether its episode goes on after that
        self.senders: dict[str, Sender] = {}  # by recorder, the one heard from longest ago first
        self.resetting = NOBODY  # the environments whose next step is expected to be only a reset
        self.games = NOBODY  # for ale-py, the frame at which each environment's game began
        self.broken = 0  # the episodes that were found to be broken off

    def sender(self, recorder: str, streams: int) -> Sender:
        """Give a new recorder its streams."""
        if recorder not in self.senders:
            senders = self.senders | {recorder: Sender(len(self.newest), streams, 0)}
            newest = np.append(self.newest, np.full(streams, NONE))
            vars(self).update(
                senders=senders, newest=newest, running=np.append(self.running, np.zeros(streams, bool))
            )
        return self.senders[recorder]

    def note_chunk(self, recorder: str, sender: Sender) -> None:
        self.senders.pop(recorder, None)
        self.senders[recorder] = sender

    def silent(self) -> dict[str, Sender]:
        """If there are too many recorders to take another, the half that were heard from longest ago."""
        return (
            dict(list(self.senders.items())[: MAX_RECORDERS // 2])
            if len(self.senders) >= MAX_RECORDERS
            else {}
        )

    def forget(self, recorders: dict[str, Sender]) -> None:
        kept = np.ones(len(self.newest), bool)
        kept[numbers_of(recorders)] = False
        places = (kept.cumsum() - 1).tolist()
        senders = {
            name: each._replace(first=places[each.first])
            for name, each in self.senders.items()
            if name not in recorders
        }
        vars(self).update(senders=senders, newest=self.newest[kept], running=self.running[kept])

    def streams_state(self) -> _saved.State:
        arrays = {name: getattr(self, name) for name in ("newest", "running", "resetting", "games")}
        return arrays | {"recorders": [[name, *sender] for name, sender in self.senders.items()]}

    def restore_streams(self, state: _saved.State) -> None:
        n_envs, newest = len(self.everyone), _saved.array(state, "newest", np.int64, None)
        if "running" in state:
            self.running = _saved.array(state, "running", bool, len(newest))
        else:  # before version 6
            newest = np.append(newest, NONE)
        self.newest, self.resetting = newest, _saved.array(state, "resetting", np.int64, None)
        self.games = _saved.array(state, "games", np.int64, None) if "games" in state else NOBODY
        saved = _saved.field(state, "recorders", list) if "running" in state else []
        sound = all(type(each) is list and list(map(type, each)) == [str, int, int, int] for each in saved)
        _saved.expect(sound, "its list of recorders is not valid")
        self.senders = {name: Sender(*rest) for name, *rest in saved}
        end = n_envs + 1
        for first, streams, _ in sorted(self.senders.values()):
            sound, end = sound and first == end and streams > 1, first + streams
        started = newest[newest != NONE]
        _saved.expect(
            sound
            and end == len(newest)
            and newest.min() >= NONE
            and len(np.unique(started)) == len(started)
            and np.isin(self.resetting, self.everyone).all()
            and len(self.games) in (0, n_envs),
            "its record of episodes is not valid",
        )


def numbers_of(senders: dict[str, Sender]) -> np.ndarray:
    """Those of all their streams."""
    return np.concatenate([NOBODY, *(each.first + np.arange(each.streams) for each in senders.values())])
