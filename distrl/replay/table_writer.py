"""Where an observer's items go: checked against the table's signature, and sent to one of the servers."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence

from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.types import Trajectory
from distrl.replay import messages, tables
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.client.writer import Writer
from distrl.replay.messages import CollectReport
from distrl.replay.signatures import PlainSignature, RunSignature, read_signature

_MAX_PENDING_ITEMS = 256
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_EXPLAIN_SECONDS = 8.0

log = logging.getLogger(__name__)


class ItemList(list[Trajectory]):
    """In place of a table, for whoever wants the items in this process."""

    table = ""
    add = list.append


class TableWriter:
    """Holds items until `send`, which gives them to the next shard that answers. Only `flush` waits.

    What a lost shard never confirmed waits for its return.
    """

    def __init__(self, shards: Sequence[Connection], table: str, first: int = 0) -> None:
        self.table = table
        self.held = 0  # Items.
        self._shards, self._current = shards, first % len(shards)
        self._held: list[Trajectory] = []
        self._unsent: list[tuple[Trajectory, float]] = []  # These wait for the signature.
        self._signature: PlainSignature | RunSignature | None = None
        self._writers: list[Writer] = []

    @property
    def pending(self) -> int:
        """How many items have been sent, and are not yet in the table."""
        return sum(len(items.step_type) for items, _ in self._unsent) + sum(x.pending for x in self._writers)

    def add(self, items: Trajectory) -> None:
        self._held.append(items)
        self.held += len(items.step_type)

    def discard(self) -> None:
        self._held, self.held = [], 0

    def send(self, priority: float = 1.0) -> None:
        if self._held:
            self._unsent.append((nests.concatenate(self._held), priority))
            self.discard()
            self._write_unsent()

    def flush(self, timeout: float, leave: int = 0) -> bool:
        """Whether the latest items are in their table, or went to a shard that the run can do without and has lost."""
        self._write_unsent()
        if not self._writers:
            has_room = self.pending <= leave
            time.sleep(0 if has_room else min(timeout, _POLL_SECONDS))
            return has_room
        lost = self._current > 0 and not self._shards[self._current].answers
        return self._writers[0 if lost else self._current].flush(timeout, leave)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _write_unsent(self) -> None:
        if self._unsent and self._signature is None:
            with contextlib.suppress(Unreachable):
                self._signature = signature = read_signature(self._shards[0].table(self.table).signature)
                self._writers = [Writer(shard, self.table, signature.other_tables) for shard in self._shards]
        while self._unsent and self._signature:
            self._write(self._signature, *self._unsent.pop(0))

    def _write(self, signature: PlainSignature | RunSignature, items: Trajectory, priority: float) -> None:
        try:
            columns = signature.columns(items)
        except ConfigError as error:
            problem = str(error).rstrip(".")
            raise ConfigError(
                f"The items do not fit the table {self.table!r} at {self._shards[0].address}: {problem}. "
                "Give the observer the table's length, and the driver the same env and wrappers."
            ) from None
        turns = [(self._current + step) % len(self._shards) for step in range(1, len(self._shards) + 1)]
        free = (index for index in turns if self._shards[index].answers and not self._writers[index].pending)
        self._current = next(free, 0)
        self._writers[self._current].write(columns, priority)


class BlockingWriter(TableWriter):
    """For a program that is not a role: it sends at once, waits while the table is full, and says why."""

    def __init__(self, address: str, table: str) -> None:
        self._connection = Connection(address)
        self._reporter: Writer | None = None
        self._checked_at = 0.0
        super().__init__([self._connection], table)

    def add(self, items: Trajectory) -> None:
        super().add(items)
        self.send()
        # A run's steps would go stale in a backlog.
        self.wait(None, 0 if self._reporter else _MAX_PENDING_ITEMS)
        self._check_still_training()

    def wait(self, timeout: float | None, leave: int = 0) -> None:
        now = time.monotonic()
        deadline, explain_at = now + (math.inf if timeout is None else timeout), now + _EXPLAIN_SECONDS
        while not self.flush(_POLL_SECONDS, leave):
            self._check_still_training()
            if time.monotonic() >= deadline:
                raise TimeoutError(self._explain())
            if time.monotonic() >= explain_at:
                explain_at += _EXPLAIN_SECONDS
                log.warning(self._explain())
        if self._reporter and not leave:
            self._reporter.flush(1.0)

    def close(self) -> None:
        super().close()
        if self._reporter:
            self._reporter.close()
        self._connection.close()

    def _write(self, signature: PlainSignature | RunSignature, items: Trajectory, priority: float) -> None:
        super()._write(signature, items, priority)
        report = signature.report(items)
        if report:
            table, env_steps = report
            self._reporter = self._reporter or Writer(self._connection, table)
            self._reporter.write_bytes(messages.encode(CollectReport(env_steps, 0, {}, {})))

    def _check_still_training(self) -> None:
        if not self._reporter or time.monotonic() < self._checked_at + _CHECK_SECONDS:  # Only a run has a reporter.
            return
        self._checked_at, ended = time.monotonic(), None
        with contextlib.suppress(Unreachable, NoSuchTable):
            ended = messages.decode_document(self._connection.newest(tables.ENDED) or b"")
        if ended and ended.get("outcome") in ("finished", "diverged"):
            raise RunError(f"Training has ended, so {self.table!r} takes no more items.")

    def _explain(self) -> str:
        waiting = f"{self.pending} items are waiting for table {self.table!r} at {self._connection.address}"
        try:
            self._connection.info(timeout=1.0)
        except Unreachable as error:
            return f"{waiting}: {error}. Check the address, and that the server is running."
        return f"{waiting}, whose rate limiter takes no more until something samples it."
