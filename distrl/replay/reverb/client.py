"""`Tables` on a Reverb server: a client whose every call can time out.

Reverb's own client blocks for ever on a dead or frozen server, keeps signal handlers from running, samples ahead of
what was asked for, crashes when it shares a PID with the server, and imports TensorFlow. This one speaks the same
protocol through grpcio and does none of that.
"""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from distrl.core.errors import RunError, as_run_error
from distrl.gateway.client import DIAL_SECONDS, Dialer, NotReady, SameRun
from distrl.replay.reverb.wire import MESSAGES, SERVICE, Parts, decode_bytes, encode_items
from distrl.replay.tables import (
    KEY_BITS,
    NoConnection,
    NoSuchTable,
    NotStarted,
    Refused,
    Sample,
    ServerInfo,
    TableInfo,
    Tables,
    Unreachable,
    Writer,
)
from distrl.system import files
from distrl.system.notices import PORT_VARIABLE
from distrl.system.stop import start_thread

_CHANNEL_OPTIONS = [
    # With retries, grpcio 1.74 sometimes loses a stream that was refused, and the call outlives its timeout.
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
]
# Trying again would not help after these.
_PERMANENT = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,  # A message that is too large, or a full disk.
}

_RETRY_SECONDS = 0.1
_REQUEST_BYTES = 4 << 20
_PORT_FILE = Path("replay", ".port")

log = logging.getLogger(__name__)


class Connection(Tables):
    """A connection to one server, which any thread may use. It dials on first use, and again after each break.

    Without a `dialer`, it takes any run at that address, and a stock Reverb server too.
    """

    is_in_memory = False

    def __init__(self, address: str, dialer: Dialer | None = None) -> None:
        self.address = address
        self.dialer = dialer or Dialer(address, takes_stock=True)
        self.answers = True
        self._check_server: Callable[[dict[str, Any]], None] = lambda _: None
        self._closed = False
        self._logged_codes: set[grpc.StatusCode] = set()
        self._channel: grpc.Channel | None = None
        self._replacing = threading.Lock()

    def register(self, registration: bytes, check_server: Callable[[dict[str, Any]], None]) -> None:
        """Sends `registration` whenever the server turns out to have no tables yet, as after each restart.

        `check_server` then gets what that server says of its own settings, and may raise `ConfigError`.
        """
        self.dialer.registration = registration
        self._check_server = check_server

    def info(self, timeout: float = 2.0) -> ServerInfo:
        try:
            reply = self._call("ServerInfo", MESSAGES["Empty"](), "ServerInfo", timeout)
        except Refused as error:  # Something else has the port, perhaps only for now.
            raise Unreachable(str(error)) from None
        tables = {
            table.name: TableInfo(
                size=table.size,
                max_size=table.max_size,
                min_size=(limiter := table.limiter).min_size,
                samples_per_insert=limiter.samples_per_insert,
                inserts=limiter.inserts.completed,
                samples=limiter.samples.completed,
                signature=table.signature,
            )
            for table in reply.tables
        }
        return ServerInfo(reply.id.low, tables)

    def writer(self, table: str, other_tables: Sequence[str] = ()) -> Writer:
        return _StreamWriter(self, table, other_tables)

    def sample(
        self, table: str, count: int, wait: float | None, timeout: float | None = None
    ) -> Iterator[list[Sample]]:
        for reply in self._replies(table, count, wait, timeout):
            yield [
                Sample((info := entry.info).item.key, decode_bytes(entry), info.probability * info.table_size)
                for entry in reply.entries
                if entry.last
            ]

    def entries(self, table: str, count: int, timeout: float) -> Iterator[Any]:
        for reply in self._replies(table, count, timeout / 2, timeout) if count else ():
            yield from reply.entries

    def _replies(self, table: str, count: int, wait: float | None, timeout: float | None) -> Iterator[Any]:
        """Yields the server's replies to a request for samples."""
        milliseconds = 0 if wait is None else int(wait * 1000) or 1  # Reverb reads 0 as "for ever".
        request = MESSAGES["SampleRequest"](table=table, count=count, timeout={"milliseconds": milliseconds})
        deadline = time.monotonic() + (timeout or math.inf)
        with self._calling(table, timeout) as channel:
            method = channel.unary_stream(SERVICE + "SampleStream", None, MESSAGES["SampleResponse"].FromString)
            try:
                yield from method(request.SerializeToString(), timeout=timeout)
            except grpc.RpcError as error:
                # The table's wait ends with the same code as the call's own timeout, only sooner.
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED or time.monotonic() >= deadline:
                    raise

    def insert_stream(self, table: str, requests: Iterator[bytes]) -> Iterator[Any]:
        """Sends `requests` to a table, and yields the server's confirmations."""
        with self._calling(table, None) as channel:
            method = channel.stream_stream(SERVICE + "InsertStream", None, MESSAGES["InsertResponse"].FromString)
            yield from method(requests)

    def update_priorities(self, table: str, priorities: dict[int, float]) -> None:
        updates = [{"key": key, "priority": priority} for key, priority in priorities.items()]
        self._call("MutatePriorities", MESSAGES["PriorityRequest"](table=table, updates=updates), "Empty", timeout=10.0)

    def delete(self, table: str, keys: Sequence[int]) -> None:
        self._call("MutatePriorities", MESSAGES["PriorityRequest"](table=table, deletes=keys), "Empty", timeout=10.0)

    def snapshot(self) -> Path:
        return Path(self._call("Checkpoint", MESSAGES["Empty"](), "CheckpointResponse", timeout=None).path)

    def reconnect(self) -> None:
        self._closed = False
        self._drop(self._channel)

    def close(self) -> None:
        self._closed = True
        self._drop(self._channel)

    @contextlib.contextmanager
    def _calling(self, table: str, timeout: float | None) -> Iterator[grpc.Channel]:
        """Yields the channel, and turns grpcio's errors into `Unreachable`, `Refused` and `NoSuchTable`."""
        channel = self._channel or self._dial(min(timeout or DIAL_SECONDS, DIAL_SECONDS))
        try:
            yield channel
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise NoSuchTable(self.address, table) from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self._drop(channel)
                raise NoConnection("no connection") from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Unreachable("no reply in time") from None
            details = error.details() or error.code().name
            if error.code() in _PERMANENT:
                about = f" for {table}" if table else ""
                raise Refused(f"The server at {self.address} refused a request{about}: {details}") from None
            if table and error.code() != grpc.StatusCode.CANCELLED and error.code() not in self._logged_codes:
                self._logged_codes.add(error.code())
                log.warning(f"a request for {table} at {self.address} failed, and is tried again: {details}")
            raise Unreachable(details) from None
        except ValueError:  # What grpcio raises for a call on a closed channel.
            if channel is self._channel:
                raise
            raise Unreachable("the connection was closed") from None

    def _dial(self, seconds: float) -> grpc.Channel:
        """Opens a channel through the gateway, and makes it the current one."""
        if self._closed:
            raise Unreachable("the connection was closed")
        try:
            new = self.dialer.channel(_CHANNEL_OPTIONS, seconds)
        except NotReady as error:
            self._check_server(error.about.get("settings", {}))
            raise NotStarted(error.about.get("waiting", str(error))) from None
        except TimeoutError:
            raise Unreachable("no reply in time") from None
        except OSError:
            raise NoConnection("no connection") from None
        with self._replacing:  # Another thread may have dialled, or closed, meanwhile.
            self._channel = channel = None if self._closed else self._channel or new
        if channel is not new:
            new.close()
        return channel or new

    def _drop(self, channel: grpc.Channel | None) -> None:
        """Closes a channel, which ends the calls on it."""
        with self._replacing:
            if channel is self._channel:
                self._channel = None
        if channel:
            channel.close()

    def _call(self, name: str, request: Any, reply_type: str, timeout: float | None) -> Any:
        with self._calling("", timeout) as channel:
            method = channel.unary_unary(SERVICE + name, None, MESSAGES[reply_type].FromString)
            return method(request.SerializeToString(), timeout=timeout)


class _StreamWriter(Writer):
    """Streams items to one table, and sends them again if the connection breaks before they are confirmed.

    A blocked table stalls its whole stream, so each writer has a stream of its own. An item keeps its key when it is
    sent again, which lets the server and the readers drop the copy.
    """

    def __init__(self, connection: Connection, table: str, other_tables: Sequence[str]) -> None:
        self.table = table
        self.streams = 0
        self._connection = connection
        self._other_tables = other_tables
        self._next_key = secrets.randbits(KEY_BITS - 1) + 1
        self._unconfirmed: dict[int, Parts] = {}
        self._outbox: queue.SimpleQueue[list[Parts] | None] = queue.SimpleQueue()  # Of one stream. None ends it.
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._error: RunError | None = None
        start_thread(f"write {table}", self._keep_stream_open)

    @property
    def pending(self) -> int:
        return len(self._unconfirmed)

    def write(self, columns: Sequence[np.ndarray], priority: float = 1.0) -> None:
        if self._error and not isinstance(self._error, NoSuchTable):  # Not every caller flushes.
            raise self._error
        with self._changed:
            items = encode_items(self.table, self._next_key, columns, priority, self._other_tables)
            self._unconfirmed.update(enumerate(items, self._next_key))
            self._next_key += len(items)
            self._outbox.put(items)

    def flush(self, timeout: float, leave: int = 0) -> bool:
        with self._changed:
            is_done = self._changed.wait_for(lambda: self.pending <= leave or self._error is not None, timeout)
        if self._error:
            raise self._error
        return is_done

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._outbox.put(None)

    def _keep_stream_open(self) -> None:
        """Opens a stream, and another after each break. Each starts with the items that are not yet confirmed."""
        while self._error is None:
            with self._changed:
                if self._closed.is_set():
                    return
                self._outbox.put(None)
                self._outbox = queue.SimpleQueue()
                self.streams += 1
                self._outbox.put(list(self._unconfirmed.values()))
            try:
                self._read_confirmations()
            except Unreachable:
                self._closed.wait(_RETRY_SECONDS)
            except Exception as error:
                with self._changed:
                    self._error = as_run_error(error, f"Writing to {self.table} failed: ")
                    self._changed.notify_all()

    def _read_confirmations(self) -> None:
        for reply in self._connection.insert_stream(self.table, _requests(iter(self._outbox.get, None))):
            with self._changed:
                for key in reply.keys:
                    self._unconfirmed.pop(key, None)
                self._changed.notify_all()


def _requests(writes: Iterator[list[Parts]]) -> Iterator[bytes]:
    """Joins the items of each write into requests, each only when the one before it has been sent."""
    for items in writes:
        largest = max((sum(map(len, parts)) for parts in items), default=1)
        per_request = max(1, _REQUEST_BYTES // largest)
        for start in range(0, len(items), per_request):
            yield b"".join(itertools.chain.from_iterable(items[start : start + per_request]))


def connect_role(addresses: Sequence[str], root: Path) -> list[Connection]:
    """Returns a role's connection to each shard. Each refuses any other run that comes to have the same port."""
    checks = [SameRun(address, functools.partial(_recorded_run, root, address)) for address in addresses]
    return [Connection(address, Dialer(address, check)) for address, check in zip(addresses, checks, strict=True)]


def name_of_run(root: Path) -> str:
    """Returns the name by which a gateway tells its run from others.

    That is the server's folder, which outlasts a restart, and which two runs on one host cannot share.
    """
    return str(root.resolve())


def record_port(root: Path, port: int) -> None:
    """Notes, for the roles that share `root`, that this port is meant to be their server's."""
    if PORT_VARIABLE not in os.environ:  # No other run can have a port that a launcher holds.
        with contextlib.suppress(OSError):  # The first save will say so.
            files.write_text(root / _PORT_FILE, json.dumps({port: name_of_run(root)}))


def _recorded_run(root: Path, address: str) -> str | None:
    """Returns the run of the server that has started in `root`, if it asked for the port of this host at `address`."""
    local = re.fullmatch(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d+)", address)
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((root / _PORT_FILE).read_bytes())).get(local and local[1])
    return None
