"""Every codec. To add one, write a subclass of `FrameLog` and list it here."""

from replaybank.codec.log import FrameLog
from replaybank.codec.matches import MatchLog
from replaybank.codec.packed import PackedLog
from replaybank.codec.raw import RawLog
from replaybank.codec.rice import RiceLog
from replaybank.codec.tiles import TileLog

# The last must take any frames, and never be full.
CODECS: tuple[type[FrameLog], ...] = (TileLog, MatchLog, RiceLog, PackedLog, RawLog)
