"""The one way that a role is told to stop: by a signal, by its heartbeat, by a failed thread or by the run's end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from distrl.core.errors import Hung, Interrupted, RunError, as_run_error
from distrl.system.process import exit_at_once

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_caught: set[int] = set()  # The signals that any `Stop` has turned into a request.


class Ended(RunError):
    """Training is over, so this role has nothing left to do."""

    exit_code = 0


class Stop:
    """Holds the reason to stop, which any thread may give, until the main thread is at a point where it can."""

    def __init__(self) -> None:
        self.reason: RunError | None = None
        self.hung: Hung | None = None  # Set even if there was another reason before.
        self._signal_count = 0
        self._handles_signals = False

    def request(self, reason: RunError) -> None:
        """Asks for a stop, from any thread or signal handler. The first reason stands."""
        self.reason = self.reason or reason
        if isinstance(reason, Hung):
            self.hung = reason

    def check(self) -> None:
        """Raises the reason to stop, if there is one."""
        if self.reason:
            raise self.reason

    def on_signals(self) -> Callable[[], None]:
        """Makes SIGINT and SIGTERM request a stop, and a second Ctrl-C exit at once. Returns a way to undo that."""
        if threading.current_thread() is not threading.main_thread():
            return lambda: None
        previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        self._handles_signals = True

        def restore() -> None:
            self._handles_signals = False
            for number, handler in previous.items():
                signal.signal(number, handler)

        return restore

    def reclaim_signals(self) -> None:
        """Installs the handlers again, since ROS, SDL and the like replace them. Call it from the main thread."""
        if self._handles_signals:
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def exit_now(self, signal_number: int) -> None:
        """Ends the process without saving, as a second Ctrl-C asks."""
        exit_at_once(128 + signal_number)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._signal_count += 1
        _caught.add(number)
        # Supervisors repeat SIGTERM, which must not cut a save short.
        if self._signal_count > 1 and number == signal.SIGINT:
            self.exit_now(number)
        self.request(Interrupted(number))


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


class _EssentialThread(threading.Thread):
    """A thread that its role cannot do without, unlike one that an env or a library has started."""


def start_thread(name: str, target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    """Starts a daemon thread whose failure stops the role."""
    thread = _EssentialThread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def stop_if_a_thread_fails(stop: Stop) -> None:
    """Turns an error in a thread of `start_thread` into a stop. The role would otherwise wait for it for ever."""
    usual_hook = threading.excepthook

    def hook(failure: Any) -> None:
        if isinstance(failure.thread, _EssentialThread):
            stop.request(as_run_error(failure.exc_value, f"The thread {failure.thread.name!r} failed: "))
        else:
            usual_hook(failure)

    threading.excepthook = hook
