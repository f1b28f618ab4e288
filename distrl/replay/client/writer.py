"""Writes items to one table, and sends them again if the connection breaks before they are confirmed."""

import queue
import secrets
import threading
from collections.abc import Sequence

import numpy as np

from distrl.core.errors import RunError, as_run_error
from distrl.core.threads import start_thread
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.client.protocol import KEY_BITS, encode_items

_RETRY_SECONDS = 0.1
_REQUEST_BYTES = 4 << 20


class Writer:
    """`write` never blocks; callers bound their memory with `flush`.

    A blocked table stalls its whole stream, so each table needs a writer of its own. An item keeps its key when it is
    sent again, which lets the server and the readers drop the copy.
    """

    def __init__(self, connection: Connection, table: str, other_tables: Sequence[str] = ()) -> None:
        """Items go into `other_tables` too, which must never block."""
        self.table, self._other_tables = table, other_tables
        self.streams = 0  # How many it has opened.
        self._connection = connection
        self._next_key = secrets.randbits(KEY_BITS - 1) + 1
        self._unconfirmed: dict[int, bytes] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._error: RunError | None = None
        start_thread(f"write {table}", self._keep_stream_open)

    @property
    def pending(self) -> int:
        """How many items the server has not yet confirmed."""
        return len(self._unconfirmed)

    def write(self, columns: Sequence[np.ndarray], priority: float = 1.0) -> None:
        """Sends one item for each leading index of `columns`."""
        if self._error and not isinstance(self._error, NoSuchTable):  # Not every caller flushes.
            raise self._error
        with self._changed:
            items = encode_items(self.table, self._next_key, columns, priority, self._other_tables)
            self._unconfirmed.update(enumerate(items, self._next_key))
            self._next_key += len(items)
            self._send(items)

    def write_bytes(self, data: bytes) -> None:
        self.write([np.frombuffer(data, np.uint8)[None]])

    def flush(self, timeout: float, leave: int = 0) -> bool:
        """Waits until at most `leave` items are unconfirmed. Returns False if that takes more than `timeout` s."""
        with self._changed:
            done = self._changed.wait_for(lambda: self.pending <= leave or self._error is not None, timeout)
        if self._error:
            raise self._error
        return done

    def close(self) -> None:
        """Ends the stream. Unconfirmed items may be lost."""
        with self._changed:
            self._closed.set()
            self._outbox.put(None)

    def _send(self, items: list[bytes]) -> None:
        per_request = max(1, _REQUEST_BYTES // max(map(len, items), default=1))
        for start in range(0, len(items), per_request):
            self._outbox.put(b"".join(items[start : start + per_request]))

    def _keep_stream_open(self) -> None:
        while self._error is None:
            with self._changed:
                if self._closed.is_set():
                    return
                self._outbox.put(None)
                self._outbox, self.streams = queue.SimpleQueue(), self.streams + 1
                self._send(list(self._unconfirmed.values()))
            try:
                self._read_confirmations()
            except Unreachable:
                self._closed.wait(_RETRY_SECONDS)
            except Exception as error:
                with self._changed:
                    self._error = as_run_error(error, f"Writing to {self.table} failed: ")
                    self._changed.notify_all()

    def _read_confirmations(self) -> None:
        for reply in self._connection.insert_stream(self.table, iter(self._outbox.get, None)):
            with self._changed:
                for key in reply.keys:
                    self._unconfirmed.pop(key, None)
                self._changed.notify_all()
