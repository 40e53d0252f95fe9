"""One tensor for all the logs of a store, so that one gather can read from any of them."""

from dataclasses import dataclass

import torch as th

ROW = 4  # words in a tile or a block; regions begin at multiples of it
_WORTH_RETURNING = 8 << 20  # words


def whole_rows(words: int) -> int:
    return -(-words // ROW) * ROW


@dataclass(eq=False)
class Region:
    at: int  # changes when the pool makes room
    size: int


class Pool:
    """Regions of 32-bit words, handed out in order. Gaps are closed, on the device, when the end is reached.

    The first `zeros` words are never handed out, and stay zero.
    """

    def __init__(self, device: th.device, zeros: int) -> None:
        self.words = th.empty(0, dtype=th.int32, device=device)
        self._zeros = whole_rows(zeros)
        self._regions: list[Region] = []  # by address

    def __getitem__(self, region: Region) -> th.Tensor:
        return self.words[region.at : region.at + region.size]

    @property
    def _top(self) -> int:
        return self._regions[-1].at + self._regions[-1].size if self._regions else self._zeros

    def take(self, size: int) -> Region:
        size = whole_rows(size)
        if self._top + size > len(self.words):
            self.reserve(size)
        self._regions.append(Region(self._top, size))
        return self._regions[-1]

    def free(self, region: Region) -> None:
        self._regions.remove(region)

    def reserve(self, size: int) -> None:
        """Make room for `size` more words, and shrink if two thirds of the pool would still be idle."""
        needed, old = self._zeros + sum(region.size for region in self._regions) + size, self.words
        too_large = len(old) > 3 * needed
        if self._top + size <= len(old) and not too_large:
            return
        if too_large or len(old) < needed + needed // 8:  # with less to spare, gaps would be closed too often
            self.words = old.new_empty(whole_rows(needed + needed // 4))
            self.words[: self._zeros].zero_()
        at = self._zeros
        for region in self._regions:
            if self.words is not old or region.at != at:
                self.words[at : at + region.size] = old[region.at : region.at + region.size].clone()
            region.at, at = at, at + region.size
        if self.words is not old and old.is_cuda and len(old) >= _WORTH_RETURNING:
            del old
            th.cuda.empty_cache()  # or torch would hold on to every size that the pool has outgrown
