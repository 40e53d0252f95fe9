"""Holds Ctrl-C and SIGTERM back until a run can stop cleanly."""

import signal
import threading
import time
from typing import Any

# Launchers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 1.0


class StopSignals:
    """While installed, Ctrl-C raises `KeyboardInterrupt` and SIGTERM `SystemExit`, unless they are held."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._holding = False
        self._first_at = -_ECHO_SECONDS
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():  # No other thread is sent signals.
            self._previous = {
                each: signal.signal(each, self._receive) for each in (signal.SIGINT, signal.SIGTERM)
            }

    def uninstall(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        self.pending = None
        self._holding = False

    def hold(self) -> None:
        self._holding = True

    def let_through(self) -> None:
        """Stop holding, and raise for a signal that was held."""
        number = self.pending
        self.pending = None
        self._holding = False
        if number is not None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _receive(self, number: int, frame: object) -> None:
        if time.monotonic() - self._first_at < _ECHO_SECONDS:
            return
        self._first_at = time.monotonic()
        is_second_ctrl_c = self.pending is not None and number == signal.SIGINT
        self.pending = number
        if is_second_ctrl_c or not self._holding:
            self.let_through()
