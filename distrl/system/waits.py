"""Timers for waits, so that no wait is silent and a suspended process blames nobody for the time that it lost."""

import time
from collections.abc import Callable


class WaitTimer:
    """Times a wait, and says when to explain it: after `first` seconds, and then `every` so many."""

    def __init__(self, first: float = 5.0, every: float = 10.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._first = first
        self._every = every
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        """Begins a new wait."""
        self._started = self._clock()
        self._due = self._first

    @property
    def seconds(self) -> float:
        """How long the wait has lasted."""
        return self._clock() - self._started

    def is_due(self) -> bool:
        """Returns whether to explain the wait now. If so, it returns False for the next `every` seconds."""
        seconds = self.seconds
        if seconds < self._due:
            return False
        self._due = seconds + self._every
        return True


class AwakeClock:
    """Counts the seconds in which this process has been running, and not suspended.

    Read it often, from one thread: a gap between two readings counts as `longest_tick` at most. After Ctrl-Z or a
    laptop's sleep, the real time would make every env look hung and every other role dead.
    """

    def __init__(self, longest_tick: float = 5.0) -> None:
        self._longest_tick = longest_tick
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        """Returns the seconds since the clock was made."""
        self.tick()
        return self._seconds

    def tick(self) -> float:
        """Returns the seconds since the last reading."""
        now = time.monotonic()
        elapsed = min(now - self._read_at, self._longest_tick)
        self._read_at = now
        self._seconds += elapsed
        return elapsed


STEADY_SECONDS = 60.0  # A process that has worked this long has its earlier failures forgiven.


class Backoff:
    """Counts failures in a row, and gives the wait before the next try: `first` seconds, doubling up to `longest`."""

    def __init__(self, first: float = 0.25, longest: float = 30.0) -> None:
        self.failures = 0
        self._first = first
        self._longest = longest

    def fail(self, is_forgiven: bool = False) -> float:
        """Counts a failure, and returns the seconds to wait. With `is_forgiven`, the earlier ones no longer count."""
        self.failures = 1 if is_forgiven else self.failures + 1
        doublings = min(self.failures - 1, 20)
        return min(self._first * 2.0**doublings, self._longest)

    def reset(self) -> None:
        self.failures = 0
