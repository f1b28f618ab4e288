"""Hands rows of metrics to the user's functions, each on a thread of its own so that none can hold up a role."""

import collections
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from distrl.monitoring.metrics import Row

_MOST_ROWS = 10_000
_SLOW_SECONDS = 30.0
_PARTING_SECONDS = 3.0  # Less than a supervisor gives a role to leave.
_NEXT_WORD_SECONDS = 60.0

log = logging.getLogger(__name__)


class Sinks:
    def __init__(self, role: str, functions: Sequence[Callable[[str, Row], Any]]) -> None:
        self._sinks = [_Sink(role, function) for function in functions]

    def offer(self, row: Row) -> None:
        for sink in self._sinks:
            sink.offer(dict(row))

    def drain(self) -> None:
        """Waits a few seconds at most for the rows that are still on their way, and for the sinks to close."""
        for sink in self._sinks:
            sink.close()
        deadline = time.monotonic() + _PARTING_SECONDS
        for sink in self._sinks:
            sink.drain(deadline)


class _Sink:
    def __init__(self, role: str, function: Any) -> None:
        self._role, self._function = role, function
        self._name = f"the metrics sink {getattr(function, '__name__', type(function).__name__)}"
        self._rows: collections.deque[Row | None] = collections.deque(maxlen=_MOST_ROWS)
        self._changed = threading.Condition()
        self._called_at: float | None = None  # None between calls.
        self._quiet_until = 0.0
        # Not before the first row: eval forks its env workers, which is safest with no other thread.
        self._thread = threading.Thread(target=self._run, name="metrics sink", daemon=True)

    def close(self) -> None:
        if hasattr(self._function, "close"):
            self.offer(None)

    def offer(self, row: Row | None) -> None:
        """None closes it."""
        with self._changed:
            if self._thread.ident is None:
                self._thread.start()
            if len(self._rows) == _MOST_ROWS:
                self._warn(f"is {_MOST_ROWS:,} rows behind, and loses the oldest. Make it faster.")
            elif self._called_at is not None and (spent := time.monotonic() - self._called_at) > _SLOW_SECONDS:
                self._warn(f"has been in one call for {spent:.0f} s, and the run goes on. Give its I/O a timeout.")
            self._rows.append(row)
            self._changed.notify_all()

    def drain(self, deadline: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._undelivered(), deadline - time.monotonic()):
                log.warning(
                    f"{self._name} did not finish within {_PARTING_SECONDS:g} s of the end. "
                    f"Its last rows ({self._undelivered():,}) are only in metrics.jsonl."
                )

    def _undelivered(self) -> int:
        return len(self._rows) + (self._called_at is not None)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._called_at = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._rows)
                row, self._called_at = self._rows.popleft(), time.monotonic()
            try:
                if row is None:
                    self._function.close()
                else:
                    self._function(self._role, row)
            except BaseException as error:  # Even sys.exit() would otherwise end this thread without a word.
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                place = traceback.extract_tb(error.__traceback__)[-1]
                self._warn(f"failed, and the run goes on: {cause} ({place.filename}:{place.lineno})")

    def _warn(self, words: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _NEXT_WORD_SECONDS
            log.warning(f"{self._name} {words}")
