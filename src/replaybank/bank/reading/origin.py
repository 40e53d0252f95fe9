"""Telling whether ids that were kept still name the same transitions in a bank on disk."""

from __future__ import annotations

from typing import NamedTuple

from replaybank.bank.ring import Ring


class Origin(NamedTuple):
    """The newest of some ids, and the session of the writer that gave it out."""

    newest: int
    session: int

    @classmethod
    def of(cls, ring: Ring, newest: int) -> Origin | None:
        """None for a bank in memory, which never uses an id twice."""
        return None if ring.disk is None else cls(newest, ring.disk.history.session_of(newest))

    def check(self, ring: Ring) -> None:
        if ring.disk is None or self.newest < ring.base + ring.oldest:
            return
        if self.newest >= ring.base + ring.count:
            raise KeyError(
                f"These transitions are not in {ring.disk.folder}: they have not been flushed yet, or the "
                "folder was restored from a backup. Flush the writer, or choose them from this bank again."
            )
        if ring.disk.history.session_of(self.newest) != self.session:
            raise KeyError(
                f"The ids of these transitions now name others: {ring.disk.folder} went back to an earlier "
                "state, as from a backup, and was added to. Choose them from this bank again."
            )
