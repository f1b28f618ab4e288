"""The one way that a role is told to stop: by a signal, by its heartbeat, or by the end of the run."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from distrl.core.errors import Hung, Interrupted, RunError
from distrl.core.process import exit_at_once

_caught: set[int] = set()  # The signals that any `Stop` has turned into a request.


@contextlib.contextmanager
def passing_on_sigterm() -> Iterator[None]:
    """Raises a SIGTERM that came during the block again, however the block ends. It was meant for the whole program."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        _caught.clear()
    try:
        yield
    finally:
        if is_main and signal.SIGTERM in _caught:
            signal.raise_signal(signal.SIGTERM)


class Ended(RunError):
    """Training is over, so this role has nothing left to do."""

    exit_code = 0


class Stop:
    def __init__(self) -> None:
        self.reason: RunError | None = None
        self.hung: Hung | None = None  # Set even if there was a reason before.
        self._signals = 0
        self._has_signals = False

    def request(self, reason: RunError) -> None:
        """Safe in any thread and in a signal handler. The first reason stands."""
        self.reason = self.reason or reason
        if isinstance(reason, Hung):
            self.hung = reason

    def check(self) -> None:
        if self.reason:
            raise self.reason

    def on_signals(self) -> Callable[[], None]:
        """Makes SIGINT and SIGTERM request a stop, and a second Ctrl-C exit at once. Returns a way to undo that."""
        if threading.current_thread() is not threading.main_thread():
            return lambda: None
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        self._has_signals = True

        def restore() -> None:
            self._has_signals = False
            for number, handler in previous.items():
                signal.signal(number, handler)

        return restore

    def reclaim_signals(self) -> None:
        """For the main thread, after code that may have put in handlers of its own, as ROS and SDL do."""
        if self._has_signals:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._handle)

    def exit_now(self, signal_number: int) -> None:
        exit_at_once(128 + signal_number)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._signals += 1
        _caught.add(number)
        # Supervisors repeat SIGTERM, which must not cut a save short.
        if self._signals > 1 and number == signal.SIGINT:
            self.exit_now(number)
        self.request(Interrupted(number))
