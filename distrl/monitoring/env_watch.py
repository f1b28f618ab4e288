"""Tells when an env keeps a process waiting, and gives up on it: in its import, its constructor or a step."""

import contextlib
import faulthandler
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from distrl.config.gin.statements import Binding, Statement
from distrl.core import pulse
from distrl.core.errors import Hung
from distrl.core.experiment import Runtime
from distrl.core.pulse import START_FACTOR
from distrl.core.threads import start_thread

_TICK_SECONDS, _LONGEST_TICK, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 0.25, 5.0, 5.0, 10.0
_USUAL_START_SHARE = 0.1  # Of its time limit. Many a simulator takes that long to start.

log = logging.getLogger(__name__)


def bound_timeout(statements: Sequence[Statement]) -> float:
    """`Runtime.env_timeout`, before the imports that reading a config takes."""
    given = [s.value for s in statements if isinstance(s, Binding) and s.key.endswith("Runtime.env_timeout")]
    return given[-1] if given and isinstance(given[-1], int | float) and given[-1] > 0 else Runtime.env_timeout


def main_stack() -> str:
    """Where the main thread stands, as a traceback, and then any Python that native threads have called for it."""
    frames = sys._current_frames()
    ours = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    shown = [frames[threading.main_thread().ident or 0], *(frames[ident] for ident in frames.keys() - ours)]
    lines = (line for frame in shown for line in traceback.format_stack(frame, limit=8))
    return "Stuck at (most recent call last):\n" + "".join(lines)


class EnvWatch:
    """`give_up` is called from another thread."""

    def __init__(self, timeout: float, give_up: Callable[[Hung], None]) -> None:
        self.timeout, self._give_up = timeout, give_up
        self._has_backstop, self._lock = False, threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator["EnvWatch"]:
        closed = threading.Event()
        start_thread("env watch", self._run, closed)
        try:
            yield self
        finally:
            closed.set()

    @contextlib.contextmanager
    def with_backstop(self) -> Iterator[None]:
        """Native code that hangs with the GIL stops this watch too. Before the first heartbeat, nobody sees it."""
        self._has_backstop = True
        self._wind_backstop()
        try:
            yield
        finally:
            with self._lock:
                self._has_backstop = False
                faulthandler.cancel_dump_traceback_later()

    def _wind_backstop(self) -> None:
        seconds = min(START_FACTOR * self.timeout + _NEXT_WORD_SECONDS, 1e6)
        with self._lock:
            if self._has_backstop:
                faulthandler.dump_traceback_later(seconds, exit=True, file=2)

    def _run(self, closed: threading.Event) -> None:
        beats, waited, word_due, before = -1, 0.0, _FIRST_WORD_SECONDS, time.monotonic()
        while not closed.wait(_TICK_SECONDS):
            # If this process was frozen, that time is no sign of a hung env.
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            self._wind_backstop()
            part = pulse.inside
            if not part or pulse.beats[0] != beats:
                beats, waited, word_due = pulse.beats[0], 0.0, _FIRST_WORD_SECONDS
                continue
            waited += elapsed
            limit = self.timeout * (1 if part == pulse.STEP else START_FACTOR)
            if waited > limit:
                fix = "If it is only slow, raise Runtime.env_timeout."
                self._give_up(Hung(f"The env has been in {part} for {limit:g} s. {fix}", main_stack()))
                return
            if waited > word_due:
                word_due += _NEXT_WORD_SECONDS
                words = f"waiting for the env, in {part} for {waited:.0f} s; giving up at {limit:g} s."
                is_usual = part != pulse.STEP and waited < limit * _USUAL_START_SHARE
                log.log(logging.INFO if is_usual else logging.WARNING, words)
