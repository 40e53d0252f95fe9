"""Where each stream of steps stands.

A *stream* is one source of consecutive steps. The first streams are the environments of `add`. Then comes one
for the episodes of `add_episode`, and then the same again for each recorder whose chunks have arrived.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank import _saved
from replaybank._core import set_together
from replaybank.bank.bookkeeping import known_recorders
from replaybank.bank.bookkeeping.known_recorders import KnownRecorder, RecorderBlock
from replaybank.sampling.chain import NONE

NOBODY = np.zeros(0, np.int64)
REMEMBERED = 10_000  # so many of the latest recorders are known even when all their steps are gone
_MOST_RECENT = 64  # streams of recorders that a state holds outside its blocks


class LastStep(NamedTuple):
    """An environment's last step in the bank or the recorder that this one took the loop over from."""

    checksum: int  # of its `next_obs`
    followed: bool  # as `Target.followed`
    has_ended: bool = True
    obs: Sequence[np.ndarray] = ()  # that `next_obs`, which a bank never saves


def checksum(obs: Iterable[Any]) -> int:
    """Of the arrays of one observation."""
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in obs))


class Streams:
    # As in `Ring`.
    __slots__ = "__dict__", "broken", "everyone", "games", "n_envs", "newest", "resetting", "running"

    def __init__(self, n_envs: int) -> None:
        self.n_envs = n_envs
        self.everyone = np.arange(n_envs)
        self.clear()

    def clear(self) -> None:
        self.newest = np.full(len(self.everyone) + 1, NONE, np.int64)  # each stream's last transition
        self.running = np.zeros(len(self.newest), bool)  # whether its episode goes on after that
        self._drop_recorders()
        # The environments whose next step is expected to be only a reset, and those that have `endings`.
        self.resetting = NOBODY
        self.games = NOBODY  # for ale-py, the frame at which each environment's game began
        self.broken = 0  # the episodes that were found to be broken off
        self.endings: dict[int, list[LastStep]] = {}  # by environment; read them through `endings_of`

    def endings_of(self, env: int) -> list[LastStep]:
        """Until the environment's first step here: each step that it may follow."""
        is_waiting = env in self.endings and self.newest[env] == NONE and env in self.resetting
        return self.endings[env] if is_waiting else []

    def _drop_recorders(self) -> None:
        own = len(self.everyone) + 1
        self.newest = self.newest[:own].copy()
        self.running = self.running[:own].copy()
        self._room = self.newest, self.running  # the arrays that those two are the start of
        self.recorders: dict[str, KnownRecorder] = {}  # by recorder
        # What is saved of them: blocks, where a later one overrides an earlier, and those heard from since.
        self._blocks: list[RecorderBlock] = []
        self._recent: dict[str, None] = {}
        self._crowded_at = 2 * REMEMBERED

    def add_streams(self, count: int) -> int:
        """Make so many empty streams, and give the number of the first."""
        first = len(self.newest)
        stop = first + count
        newest, running = self._room
        if stop > len(newest):
            newest = np.append(self.newest, np.full(stop // 2 + count, NONE))
            running = np.append(self.running, np.zeros(stop // 2 + count, bool))
        set_together(self, _room=(newest, running), newest=newest[:stop], running=running[:stop])
        return first

    def know(self, recorder: str, streams: int) -> KnownRecorder:
        """Give a new recorder its streams."""
        if recorder not in self.recorders:
            self.recorders[recorder] = KnownRecorder(self.add_streams(streams), streams, 0, 0)
        return self.recorders[recorder]

    def note_chunk(self, recorder: str, known: KnownRecorder) -> None:
        self.recorders[recorder] = known
        self._recent[recorder] = None

    def learn_of(self, recorders: Mapping[str, KnownRecorder], skipped: int) -> None:
        """Refuse the chunks that another bank, whose recorders these are, would refuse.

        Their streams here will hold none of its first `skipped` transitions.
        """
        for name, theirs in sorted(recorders.items(), key=lambda pair: pair[1].heard):
            ours = self.know(name, theirs.streams)
            expected = max(ours.expected, theirs.expected)
            self.note_chunk(name, ours._replace(expected=expected, heard=max(theirs.heard - skipped, 0)))

    def forget_gone(self, oldest: int) -> None:
        """Whenever the recorders have doubled, forget those with no transition from `oldest` on."""
        if len(self.recorders) < self._crowded_at:
            return
        by_age = sorted(self.recorders.items(), key=lambda pair: pair[1].heard)
        kept = [pair for pair in by_age[:-REMEMBERED] if pair[1].heard > oldest] + by_age[-REMEMBERED:]
        streams = list(range(len(self.everyone) + 1))
        recorders = {}
        for name, known in kept:
            recorders[name] = known._replace(first=len(streams))
            streams += range(known.first, known.first + known.streams)
        newest = self.newest[streams]
        running = self.running[streams]
        set_together(
            self,
            newest=newest,
            running=running,
            _room=(newest, running),
            recorders=recorders,
            _blocks=[],
            _recent=dict.fromkeys(recorders),
            _crowded_at=2 * len(recorders),
        )

    def _records(self, names: Mapping[str, None]) -> _saved.State:
        return known_recorders.state(
            {name: self.recorders[name] for name in names}, self.newest, self.running
        )

    def _close_recent(self) -> None:
        """Make them a block, merged with those before it that are not much larger. So blocks stay few."""
        names = self._recent
        blocks = self._blocks.copy()
        while blocks and len(blocks[-1].names) <= 2 * len(names):
            names = dict.fromkeys(blocks.pop().names) | names
        set_together(self, _blocks=[*blocks, RecorderBlock.of(self._records(names))], _recent={})

    def streams_state(self) -> _saved.State:
        """A flush writes only the blocks that are new, so silent recorders cost it nothing."""
        if sum(self.recorders[name].streams for name in self._recent) > _MOST_RECENT:
            self._close_recent()
        own = len(self.everyone) + 1
        running = self.running[:own].copy()
        # Nothing is saved of another bank's episode in progress.
        waiting = [env for env in self.endings if self.endings_of(env)]
        ended = [[env, *each[:2]] for env in waiting for each in self.endings[env] if each.has_ended]
        running[waiting] = False
        only_running = np.setdiff1d(waiting, [env for env, *_ in ended]) if waiting else NOBODY
        return {
            "newest": self.newest[:own],
            "running": running,
            "resetting": np.setdiff1d(self.resetting, only_running) if waiting else self.resetting,
            "games": self.games,
            "endings": ended,
            "recorder_blocks": [block.piece for block in self._blocks],
            "recent_recorders": self._records(self._recent) if self._recent else None,
        }

    def restore_streams(self, state: _saved.State, count: int) -> None:
        """It may be called again with a later state of the same bank, and then reads only the new blocks."""
        n_envs = len(self.everyone)
        newest = _saved.array(state, "newest", np.int64, n_envs + 1)
        running = _saved.array(state, "running", bool, n_envs + 1)
        self._restore_recorders(_saved.field(state, "recorder_blocks", list), state["recent_recorders"])
        self.newest[: n_envs + 1] = newest
        self.running[: n_envs + 1] = running
        self.resetting = _saved.array(state, "resetting", np.int64, None)
        self.games = _saved.array(state, "games", np.int64, None)
        self._restore_endings(_saved.field(state, "endings", list))
        started = self.newest[self.newest != NONE]
        _saved.expect(
            self.newest.min() >= NONE
            and np.diff(np.sort(started)).all()
            and np.isin(self.resetting, self.everyone).all()
            and len(self.games) in (0, n_envs),
            "its record of episodes is not valid",
        )

    def _restore_endings(self, saved: list[Any]) -> None:
        self.endings = {}
        for each in saved:
            is_sound = type(each) is list and list(map(type, each)) == [int, int, bool]
            _saved.expect(is_sound and 0 <= each[0] < len(self.everyone), "an episode's end is not valid")
            self.endings.setdefault(each[0], []).append(LastStep(*each[1:]))

    def _restore_recorders(self, blocks: list[Any], recent: Any) -> None:
        kept = 0
        while kept < min(len(blocks), len(self._blocks)) and blocks[kept] is self._blocks[kept].piece:
            kept += 1
        if not kept:
            self._drop_recorders()
        del self._blocks[kept:]
        for saved in blocks[kept:]:
            block, records = RecorderBlock.restored(saved)
            self._take_records(records)
            self._blocks.append(block)
        self._recent = {} if recent is None else self._take_records(recent)

    def _take_records(self, records: Any) -> dict[str, None]:
        names: dict[str, None] = {}
        for name, saved, newest, running in known_recorders.restored(records):
            own = self.know(name, saved.streams)
            _saved.expect(own.streams == saved.streams, "its list of recorders is not valid")
            self.recorders[name] = saved._replace(first=own.first)
            self.newest[own.span] = newest
            self.running[own.span] = running
            names[name] = None
        return names
