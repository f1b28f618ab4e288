"""A Reverb client whose every call can time out.

Reverb's own client blocks for ever on a dead or frozen server, keeps signal handlers from running, samples ahead of
what was asked for, crashes when it shares a PID with the server, and imports TensorFlow. This one speaks the same
protocol through grpcio and does none of that.
"""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import grpc

from distrl.core.errors import RunError
from distrl.gateway.client import DIAL_SECONDS, Dialer, NotReady
from distrl.replay.client.protocol import MESSAGES, SERVICE, decode_bytes

_CHANNEL_OPTIONS = [
    # With retries, grpcio 1.74 sometimes loses a stream that was refused, and the call outlives its timeout.
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
]
_PERMANENT = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,  # A message that is too large, or a full disk.
}

log = logging.getLogger(__name__)


class Unreachable(RunError):
    """The server did not answer. Trying again may succeed."""


class NoConnection(Unreachable):
    """Nothing listens at the address, or nothing leads there."""


class NotStarted(NoConnection):
    """The server is there, and has no tables yet. `settings` are those of the env that it expects."""

    def __init__(self, waiting: str = "it is starting", settings: dict[str, str] | None = None) -> None:
        super().__init__(waiting)
        self.settings = settings


class Refused(RunError):
    """The server answered that the request is wrong. Trying again would not help."""


class NoSuchTable(RunError):
    """The server answered, and has no table of that name."""


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's counters, in items."""

    size: int
    max_size: int
    min_size: int
    samples_per_insert: float
    inserts: int
    samples: int
    signature: bytes = b""  # A serialised `StructuredValue`.


class ServerInfo(NamedTuple):
    id: int  # New each time that the server starts.
    tables: dict[str, TableInfo]


class Sample(NamedTuple):
    key: int
    data: Any  # A buffer.
    chance: float  # Relative to uniform sampling.


class Connection:
    """A connection to one server, which any thread may use. It dials on first use, and again after each break.

    Without a `dialer`, it takes any run at that address, and a stock Reverb server too.
    """

    def __init__(self, address: str, dialer: Dialer | None = None) -> None:
        self.address, self.dialer = address, dialer or Dialer(address, takes_stock=True)
        self.answers = True  # As far as whoever watches this server knows.
        self._closed = False
        self._told: set[grpc.StatusCode] = set()
        self._channel: grpc.Channel | None = None
        self._replacing = threading.Lock()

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

    def table(self, name: str) -> TableInfo:
        tables = self.info().tables
        if name not in tables:
            raise self._no_such_table(name)
        return tables[name]

    def sample(
        self, table: str, count: int, wait: float | None, timeout: float | None = None
    ) -> Iterator[list[Sample]]:
        """Yields up to `count` items as they arrive, and ends once the table has had none to give for `wait` s.

        When `wait` runs out, Reverb drops the items that it has taken and not yet sent. So a table that gives out each
        item once must be read with None, which waits for ever, or with a `count` of 1.
        """
        for reply in self._replies(table, count, wait, timeout):
            yield [
                Sample((info := entry.info).item.key, decode_bytes(entry), info.probability * info.table_size)
                for entry in reply.entries
                if entry.last
            ]

    def entries(self, table: str, count: int, timeout: float) -> Iterator[Any]:
        """Up to `count` items as the server holds them, still compressed. For a table that is known to have them."""
        for reply in self._replies(table, count, timeout / 2, timeout) if count else ():
            yield from reply.entries

    def _replies(self, table: str, count: int, wait: float | None, timeout: float | None) -> Iterator[Any]:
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

    def newest(self, table: str, timeout: float = 2.0) -> Any | None:
        """The content of a table that keeps one item, or None while it is empty."""
        samples = [sample for part in self.sample(table, 1, wait=0.01, timeout=timeout) for sample in part]
        return samples[0].data if samples else None

    def insert_stream(self, table: str, requests: Iterator[bytes]) -> Iterator[Any]:
        """Sends `requests` to a table, and yields the server's confirmations."""
        with self._calling(table, None) as channel:
            method = channel.stream_stream(SERVICE + "InsertStream", None, MESSAGES["InsertResponse"].FromString)
            yield from method(requests)

    def prioritize(self, table: str, priorities: dict[int, float]) -> None:
        updates = [{"key": key, "priority": priority} for key, priority in priorities.items()]
        self._call("MutatePriorities", MESSAGES["PriorityRequest"](table=table, updates=updates), "Empty", timeout=10.0)

    def delete(self, table: str, keys: Sequence[int]) -> None:
        self._call("MutatePriorities", MESSAGES["PriorityRequest"](table=table, deletes=keys), "Empty", timeout=10.0)

    def checkpoint(self) -> str:
        """Makes the server write its tables to its own disk, and returns the folder."""
        return str(self._call("Checkpoint", MESSAGES["Empty"](), "CheckpointResponse", timeout=None).path)

    def reconnect(self) -> None:
        """Ends every call in progress, so that the next dials again. On a cut network nothing else would end them."""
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
                raise self._no_such_table(table) from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self._drop(channel)
                raise NoConnection("no connection") from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Unreachable("no reply in time") from None
            details = error.details() or error.code().name
            if error.code() in _PERMANENT:
                about = f" for {table}" if table else ""
                raise Refused(f"The server at {self.address} refused a request{about}: {details}") from None
            if table and error.code() != grpc.StatusCode.CANCELLED and error.code() not in self._told:
                self._told.add(error.code())
                log.warning(f"a request for {table} at {self.address} failed, and is tried again: {details}")
            raise Unreachable(details) from None
        except ValueError:  # What grpcio raises for a call on a closed channel.
            if channel is self._channel:
                raise
            raise Unreachable("the connection was closed") from None

    def _dial(self, seconds: float) -> grpc.Channel:
        if self._closed:
            raise Unreachable("the connection was closed")
        try:
            new = self.dialer.channel(_CHANNEL_OPTIONS, seconds)
        except NotReady as error:
            raise NotStarted(**error.about) from None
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
        with self._replacing:
            if channel is self._channel:
                self._channel = None
        if channel:
            channel.close()

    def _no_such_table(self, name: str) -> NoSuchTable:
        return NoSuchTable(f"The Reverb server at {self.address} has no table {name!r}.")

    def _call(self, name: str, request: Any, reply_type: str, timeout: float | None) -> Any:
        with self._calling("", timeout) as channel:
            method = channel.unary_unary(SERVICE + name, None, MESSAGES[reply_type].FromString)
            return method(request.SerializeToString(), timeout=timeout)
