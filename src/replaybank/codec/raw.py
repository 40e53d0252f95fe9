"""The log for frames that do not compress: each record is the frame itself."""

from replaybank import _core, _saved
from replaybank.codec.records import RecordLog


class RawLog(RecordLog):
    NAME = "raw"
    SHARES = False

    def cost(self, bytes_per_frame: float) -> float:
        return self.frame_size

    def _new_view(self) -> _core.LogView:
        return _core.raw_view(self)

    def _new_encoder(self) -> _core.Encoder:
        return _core.RawEncoder()

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        _saved.expect((self._sizes() == self.frame_size).all(), "a record is not as long as its frame")
