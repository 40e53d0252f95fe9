"""Cards, whose memory is the host's. Their streams run as late as they may, so a missing wait shows."""

import ctypes
import itertools
import threading
import weakref
from bisect import bisect_right, insort
from collections import deque
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np

from tests.device import on_cpu

_ALIGNMENT = 512
_MOST_QUEUED = 64
_UNWRITTEN = 0xA5  # what new memory holds
_CHECK_EVERY_ACCESS = (
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-globals=0",
    "--param=asan-stack=0",
    "-Wl,-Bsymbolic",
)
_address = attrgetter("address")

lock = threading.RLock()  # one piece of work runs at a time, on all the cards


class Fault(AssertionError):
    """What would crash a real card, or make its results wrong."""


class Full(Exception):
    """The card has too little memory."""


@cache
def checked_kernels(change=("", "")):
    """`change` is a text of the kernels' source, and what to put in its place."""
    source = on_cpu.source(change) + Path(__file__).with_name("checked.cpp").read_text()
    library = ctypes.CDLL(str(on_cpu.built(source, *_CHECK_EVERY_ACCESS)))
    pointer, whole = ctypes.c_void_p, ctypes.c_int
    library.run_checked.argtypes = pointer, whole, pointer, whole, pointer, whole, pointer, pointer
    library.run_checked.restype = ctypes.c_bool
    return library


class Stream:
    """A queue of work. None runs until something waits for it, or the queue is full."""

    def __init__(self, card, handle):
        self.card = card
        self.handle = handle
        self.is_capturing = False
        self.queued = 0
        self.finished = 0
        self._work = deque()

    def enqueue(self, work):
        with lock:
            self._work.append(work)
            self.queued += 1
            self.run(self.queued - _MOST_QUEUED)

    def run(self, until=None):
        """Finish so many pieces of work, counted from its first; by default, all."""
        with lock:
            while self.finished < (self.queued if until is None else until):
                try:
                    self._work.popleft()()
                finally:
                    self.finished += 1

    def wait_for(self, other):
        until = other.queued
        self.enqueue(lambda: other.run(until))


class Allocation:
    """Once it is freed, it lasts until its `streams` have done the work that they had by then."""

    def __init__(self, address, size, streams=(), memory=None):
        self.address = address
        self.size = size
        self.streams = set(streams)
        self._memory = memory
        self._last_work = None

    def free(self):
        self._last_work = {stream: stream.queued for stream in self.streams}

    @property
    def is_freed(self):
        return self._last_work is not None

    @property
    def is_gone(self):
        return self.is_freed and all(stream.finished >= last for stream, last in self._last_work.items())


class Card:
    """A Tesla T4, unless a test changes it."""

    _handles = itertools.count(0x1000)

    def __init__(self, ordinal):
        self.ordinal = ordinal
        self.capability = 7, 5
        self.shared_bytes = 64 << 10  # the most that a block can ask for
        self.memory_bytes = 16 << 30
        self.kernels = checked_kernels()
        self.default_stream = Stream(self, 0)
        self.streams = {0: self.default_stream}
        self._allocations = []

    def new_stream(self):
        stream = Stream(self, next(self._handles))
        self.streams[stream.handle] = stream
        return stream

    def finish(self):
        for stream in list(self.streams.values()):
            stream.run()

    @property
    def used_bytes(self):
        return sum(each.size for each in self._allocations if not each.is_freed)

    def _forget_what_is_gone(self):
        self._allocations = [each for each in self._allocations if not each.is_gone]

    def hold(self, allocation):
        """Count this memory as the card's."""
        with lock:
            self._forget_what_is_gone()
            insort(self._allocations, allocation, key=_address)

    def allocate(self, size, stream):
        """An array of bytes. As in torch's allocator, dropping it frees it in the order of its stream."""
        if self.used_bytes + size > self.memory_bytes:
            raise Full
        memory = np.full(size + 2 * _ALIGNMENT, _UNWRITTEN, np.uint8)
        array = memory[-memory.ctypes.data % _ALIGNMENT :][: max(size, 1)]
        allocation = Allocation(array.ctypes.data, size, [stream], memory)
        weakref.finalize(array, allocation.free)
        self.hold(allocation)
        return array

    def allocation_at(self, address):
        with lock:
            place = bisect_right(self._allocations, address, key=_address)
            found = self._allocations[place - 1] if place else None
            is_inside = found and address < found.address + max(found.size, 1)
            return found if is_inside and not found.is_gone else None

    def run_kernel(self, name, blocks, shared_bytes, arguments):
        self._forget_what_is_gone()
        spans = np.array([(each.address, each.address + each.size) for each in self._allocations], np.uint64)
        shared = np.full(shared_bytes, _UNWRITTEN, np.uint8)
        arguments = np.array(arguments, np.uint64)
        stopped_at = ctypes.c_uint64()
        if not self.kernels.run_checked(
            getattr(self.kernels, name),
            blocks,
            shared.ctypes.data,
            shared_bytes,
            spans.ctypes.data,
            len(spans),
            arguments.ctypes.data,
            ctypes.byref(stopped_at),
        ):
            raise Fault(f"{name} touched {stopped_at.value:#x}, an illegal address on card {self.ordinal}")
