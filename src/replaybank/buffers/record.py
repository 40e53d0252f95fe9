"""Pickles from before 0.4 name this module."""

from replaybank.records import BaseRecordBuffer, DummyRecordBuffer, FramelessRecordBuffer, RecordBuffer

__all__ = ["BaseRecordBuffer", "DummyRecordBuffer", "FramelessRecordBuffer", "RecordBuffer"]
