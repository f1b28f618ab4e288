"""Records whether this process is inside the env's code and getting anywhere, and gives up on an env that is not."""

import contextlib
import faulthandler
import logging
import mmap
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from distrl.core.errors import Hung
from distrl.system.stop import start_thread
from distrl.system.waits import AwakeClock, WaitTimer

STEP = "one step"
START_FACTOR = 5  # A simulator may take this many times `env_timeout` to start.
_TICK_SECONDS = 0.25
_BACKSTOP_MARGIN_SECONDS = 10.0
_USUAL_START_SHARE = 0.1  # Of its time limit. Many simulators take that long to start, so it gets no warning.

log = logging.getLogger(__name__)

# Which part of the env has been called, in words for a message.
inside: str | None = None
# `beats[0]` changes whenever one env has done something. Worker processes share it until they have made their envs.
beats: Any = memoryview(mmap.mmap(-1, 8)).cast("Q")


@contextlib.contextmanager
def during(part: str) -> Iterator[None]:
    """Marks the block as a call of the env's code, such as `STEP` or "its constructor"."""
    global inside  # noqa: PLW0603
    before = inside
    inside = part
    beats[0] += 1
    try:
        yield
    finally:
        inside = before
        beats[0] += 1


def main_stack() -> str:
    """Returns the main thread's traceback, followed by those of any Python that native threads have called."""
    frames = sys._current_frames()
    python_threads = {one.ident for one in threading.enumerate() if not isinstance(one, threading._DummyThread)}
    main_frame = frames[threading.main_thread().ident or 0]
    native_frames = [frames[ident] for ident in frames.keys() - python_threads]
    lines = (line for frame in (main_frame, *native_frames) for line in traceback.format_stack(frame, limit=8))
    return "Stuck at (most recent call last):\n" + "".join(lines)


class EnvWatch:
    """Logs that an env keeps this process waiting, and after `timeout` calls `give_up`, from another thread."""

    def __init__(self, timeout: float, give_up: Callable[[Hung], None]) -> None:
        self.timeout = timeout
        self._give_up = give_up
        self._has_backstop = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator["EnvWatch"]:
        """Watches until the block ends."""
        closed = threading.Event()
        start_thread("env watch", self._run, closed)
        try:
            yield self
        finally:
            closed.set()

    @contextlib.contextmanager
    def with_backstop(self) -> Iterator[None]:
        """Has `faulthandler` end the process if native code hangs with the GIL, which stops this watch too.

        Use it before the role's first heartbeat. From then on, others notice that the heartbeats have stopped.
        """
        self._has_backstop = True
        self._postpone_backstop()
        try:
            yield
        finally:
            with self._lock:
                self._has_backstop = False
                faulthandler.cancel_dump_traceback_later()

    def _postpone_backstop(self) -> None:
        seconds = min(START_FACTOR * self.timeout + _BACKSTOP_MARGIN_SECONDS, 1e6)
        with self._lock:
            if self._has_backstop:
                faulthandler.dump_traceback_later(seconds, exit=True, file=2)

    def _run(self, closed: threading.Event) -> None:
        timer = WaitTimer(clock=AwakeClock())
        seen = None
        while not closed.wait(_TICK_SECONDS):
            self._postpone_backstop()
            part = inside
            if not part or beats[0] != seen:
                seen = beats[0]
                timer.restart()
                continue
            waited = timer.seconds
            limit = self.timeout * (1 if part == STEP else START_FACTOR)
            if waited > limit:
                fix = "If it is only slow, raise Runtime.env_timeout."
                self._give_up(Hung(f"The env has been in {part} for {limit:g} s. {fix}", main_stack()))
                return
            if timer.is_due():
                is_usual = part != STEP and waited < limit * _USUAL_START_SHARE
                level = logging.INFO if is_usual else logging.WARNING
                log.log(level, f"waiting for the env, in {part} for {waited:.0f} s; giving up at {limit:g} s.")
