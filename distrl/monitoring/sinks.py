"""Hands rows of metrics to the user's functions, each on a thread of its own so that none can hold up a role."""

import collections
import contextlib
import itertools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distrl.system.waits import WaitTimer

Row = dict[str, Any]  # One line of `metrics.jsonl`.
_Entry = tuple[str, Row] | None  # A role and its row, or else the call of `close`.

_SLOW_SECONDS = 30.0
_DRAIN_SECONDS = 30.0  # At the end, a sink is waited for until it has taken no row for this long.
_RETRY_SECONDS = 1.0
_FAILURES_IN_ORDER = 20  # After so many failures on one row, the next `_ROWS_TO_TRY` are tried too.
_ROWS_TO_TRY = 5
# The same row would raise these again. Any other error may be an outage.
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, SystemExit, TypeError, ValueError)

log = logging.getLogger(__name__)
_listeners: list[Callable[[str, Row], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[str, Row], None]) -> Iterator[None]:
    """Gives `listener` each row that this process writes, after its role. It runs on the thread that writes."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def tell_listeners(role: str, row: Row) -> None:
    """Passes on a row that has just been written."""
    for listener in tuple(_listeners):
        listener(role, row)


@contextlib.contextmanager
def delivering(functions: Sequence[Callable[[str, Row], Any]]) -> Iterator[None]:
    """Passes each row that this process writes to the functions, and at the end waits until they have taken all."""
    sinks = Sinks(functions)
    try:
        with listening(sinks.offer):
            yield
    finally:
        sinks.drain()


class Sinks:
    """The functions of `Runtime.metrics_sinks`, each with a queue of the rows that it has yet to take."""

    def __init__(self, functions: Sequence[Callable[[str, Row], Any]]) -> None:
        self._sinks = [_Sink(function) for function in functions]

    def offer(self, role: str, row: Row) -> None:
        """Queues a row for each sink, and returns at once."""
        for sink in self._sinks:
            sink.offer((role, row))

    def drain(self) -> None:
        """Waits until each sink has its last row and is closed, or has stopped taking rows."""
        for sink in self._sinks:
            sink.close()
        for sink in self._sinks:
            sink.drain()


def _is_mistake(error: BaseException) -> bool:
    """Returns whether an error is a bug in the sink, so that trying the row again would not help."""
    return isinstance(error, _MISTAKES) and not isinstance(error, OSError)


class _Sink:
    """Delivers rows to one function, in order, and tries again through an outage."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._name = f"the metrics sink {getattr(function, '__name__', type(function).__name__)}"
        self._rows: collections.deque[_Entry] = collections.deque()  # A row stays until the sink has taken it.
        self._changed = threading.Condition()
        self._moved_at = 0.0  # When the first of `_rows` got its turn.
        self._skipped = 0
        self._warnings = WaitTimer(first=0.0, every=60.0)
        # It starts with the first row: eval forks its env workers, which is safest with no other thread.
        self._thread = threading.Thread(target=self._run, name="metrics sink", daemon=True)

    def close(self) -> None:
        """Queues a call of the function's `close`, if it has one."""
        if hasattr(self._function, "close"):
            self.offer(None)

    def offer(self, row: _Entry) -> None:
        """Queues a call of the sink."""
        with self._changed:
            if self._thread.ident is None:
                self._thread.start()
            if not self._rows:
                self._moved_at = time.monotonic()
            elif (spent := time.monotonic() - self._moved_at) > _SLOW_SECONDS:
                self._warn(f"has been in one call for {spent:.0f} s, and its rows wait. Give its I/O a timeout.")
            self._rows.append(row)
            self._changed.notify_all()

    def drain(self) -> None:
        """Waits for the queue to empty for as long as it moves, and logs what was not delivered."""
        started = time.monotonic()
        with self._changed:
            while self._rows and (left := max(started, self._moved_at) + _DRAIN_SECONDS - time.monotonic()) > 0:
                if time.monotonic() > started + _SLOW_SECONDS / 10:
                    self._warn(f"is {len(self._rows):,} rows behind, and the end of the run waits for it.")
                self._changed.wait(min(left, _RETRY_SECONDS))
            if self._rows:
                log.warning(
                    f"{self._name} has taken no row for {_DRAIN_SECONDS:g} s. "
                    f"Its last rows ({len(self._rows):,}) are only in metrics.jsonl."
                )
            if self._skipped:
                log.warning(f"{self._name} raised on {self._skipped:,} rows, which are only in metrics.jsonl.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._rows)
            self._deliver_first()
            with self._changed:
                self._rows.popleft()
                self._moved_at = time.monotonic()
                self._changed.notify_all()

    def _deliver_first(self) -> None:
        """Tries the first row until the sink takes it, or shows by taking a later one that there is no outage."""
        for failures in itertools.count(-_FAILURES_IN_ORDER):
            if (error := self._deliver(self._rows[0])) is None or _is_mistake(error):
                break
            time.sleep(_RETRY_SECONDS)
            later = 1 + failures % _ROWS_TO_TRY
            may_try_later = failures >= 0 and later < len(self._rows) and self._rows[later]
            if may_try_later and not self._deliver(self._rows[later]):
                with self._changed:
                    del self._rows[later]
                error = self._deliver(self._rows[0])
                break
        if error is not None and self._rows[0] is not None:
            self._skipped += 1

    def _deliver(self, row: _Entry) -> BaseException | None:
        """Calls the sink once, and returns what it raised, if anything."""
        try:
            if row is None:
                self._function.close()
            else:
                self._function(row[0], dict(row[1]))
        except BaseException as error:  # Even sys.exit() would otherwise end this thread without a word.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            place = traceback.extract_tb(error.__traceback__)[-1]
            self._warn(f"failed, and the run goes on: {cause} ({place.filename}:{place.lineno})")
            return error
        return None

    def _warn(self, words: str) -> None:
        """Logs a warning about the sink, once a minute at most."""
        if self._warnings.is_due():
            log.warning(f"{self._name} {words}")
