"""Which writer gave out each id.

After a crash, or when a folder is restored from a backup, the next writer gives ids that were used before to
other transitions. One writer never does. So two states of a bank that credit an id to the same writer agree
on every transition up to it.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from replaybank import _saved

UNKNOWN = 0  # the session of a writer that kept no history


class History(NamedTuple):
    """The session `sessions[i]` gave out the ids from `firsts[i]` on."""

    firsts: tuple[int, ...] = ()
    sessions: tuple[int, ...] = ()

    def session_of(self, id_: int) -> int:
        at = bisect_right(self.firsts, id_)
        return self.sessions[at - 1] if at else UNKNOWN

    def continued(self, first: int, session: int) -> History:
        kept = bisect_right(self.firsts, first - 1)
        return History((*self.firsts[:kept], first), (*self.sessions[:kept], session))

    def state(self, oldest: int) -> list[list[int]]:
        """For the ids from `oldest` on."""
        start = max(bisect_right(self.firsts, oldest) - 1, 0)
        return [list(each) for each in zip(self.firsts[start:], self.sessions[start:], strict=True)]

    @classmethod
    def of(cls, manifest: _saved.State) -> History:
        saved = _saved.field(manifest, "history", list) if "history" in manifest else []
        is_sound = all(type(each) is list and list(map(type, each)) == [int, int] for each in saved)
        _saved.expect(is_sound and saved == sorted(saved), "its list of writers is not valid")
        return cls(tuple(first for first, _ in saved), tuple(session for _, session in saved))
