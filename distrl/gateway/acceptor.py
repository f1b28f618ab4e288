"""Accepts connections, serves each on a thread of its own, and bounds what they can hold."""

import collections
import contextlib
import dataclasses
import logging
import os
import resource
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence

from distrl.gateway import owners, wire
from distrl.system.stop import start_thread

UNKNOWN_USER = "an unknown user of this host"

_SILENT_SECONDS, _PARTING_SECONDS = 10.0, 1.0
_WANTED_DESCRIPTORS, _MOST_PENDING, _MOST_THREADS_EACH = 1 << 16, 128, 32
_LOG_SECONDS, _MOST_LOGGED = 60.0, 5
_TLS_RECORD_BYTES, _READ_BYTES, _READS_AT_ONCE = 1 << 14, 1 << 16, 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Caller:
    """One accepted connection."""

    connection: socket.socket
    name: str  # Its user if it is on this host, or else its host.
    is_owner: bool
    active_at: float = dataclasses.field(default_factory=time.monotonic)
    has_thread: bool = False
    is_cut_off: bool = False

    def cut_off(self) -> None:
        """Ends whatever its thread is waiting for."""
        self.is_cut_off = True
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.connection, socket.SHUT_RDWR)  # A TLS socket's own is not for other threads.


class Acceptor:
    """The connections of one port.

    A caller is pending until its bytes are relayed. The two kinds have separate limits, so no pending caller displaces
    a relayed one.
    """

    def __init__(self, listeners: Sequence[socket.socket]) -> None:
        self.port = listeners[0].getsockname()[1]
        descriptors = _raise_descriptor_limit()
        # A relayed caller takes three descriptors, and the role needs some of its own.
        self._most_pending, self._most_relayed = min(_MOST_PENDING, descriptors // 8), descriptors // 5
        self._pending, self._relayed = set[Caller](), set[Caller]()
        self._changed = threading.Condition()
        self._logged, self._logged_since, self._unlogged = set[str](), time.monotonic(), 0
        self._listeners = listeners
        self._closing, self._closed = socket.socketpair()

    def start(self, serve: Callable[[Caller], None]) -> None:
        """Calls `serve` with each caller from now on. That may refuse it, answer it or relay its bytes."""
        self._serve = serve
        for listener in self._listeners:
            listener.setblocking(False)
            listener.listen(socket.SOMAXCONN)
        self._thread = start_thread("gateway", self._accept_all)

    def close(self) -> None:
        """Stops listening, and gives relays a moment to pass on their last bytes."""
        self._closing.close()
        self._thread.join()
        for one in (*self._listeners, self._closed):
            one.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._relayed, _PARTING_SECONDS)
            for caller in self._pending | self._relayed:
                caller.cut_off()

    def relay(self, caller: Caller, opening: bytes, upstream: socket.socket) -> None:
        """Passes bytes both ways, starting with the caller's `opening`, until either end closes."""
        self._add(caller, self._relayed, self._most_relayed)
        with upstream:
            upstream.sendall(opening)
            _pump(caller, upstream)

    def refuse(self, caller: Caller, opening: bytes, message: str, offers_tls: bool = False) -> None:
        """Tells a caller that it is not admitted, in the protocol that it has opened with."""
        if wire.is_hello(opening):
            caller.connection.sendall(wire.Greeting(False, offers_tls, message).encode())
            caller.connection.recv(1)  # It looks up this end's user before it closes.
        else:
            wire.refuse_call(caller.connection, message)

    def log_refusal(self, caller: Caller, reason: str) -> None:
        """Names a refused caller in the log: each once a minute, and five in a minute at most."""
        with self._changed:
            if time.monotonic() > self._logged_since + _LOG_SECONDS:
                self._logged, self._logged_since = set(), time.monotonic()
            words = f"refused {caller.name} at port {self.port}: {reason}."
            if words in self._logged or len(self._logged) >= _MOST_LOGGED:
                self._unlogged += 1
                return
            self._logged.add(words)
            others, self._unlogged = self._unlogged, 0
        log.warning(words + f" Other refusals since the last such line: {others:,}." * bool(others))

    def _accept_all(self) -> None:
        """Accepts callers, and gives each a thread once it has sent something. Silent ones so cost almost nothing."""
        poller, listeners, silent = select.poll(), {one.fileno(): one for one in self._listeners}, dict[int, Caller]()
        for one in (*self._listeners, self._closed):
            poller.register(one, select.POLLIN)
        while self._closed.fileno() not in (ready := dict(poller.poll(1000 if silent else None))):
            for descriptor in ready:
                if descriptor in silent:
                    poller.unregister(descriptor)
                    self._start_serving(silent.pop(descriptor))
                elif caller := self._accept(listeners[descriptor]):
                    silent[caller.connection.fileno()] = caller
                    poller.register(caller.connection, select.POLLIN)
            oldest = next(iter(silent.values()), None)
            if oldest and time.monotonic() > oldest.active_at + _SILENT_SECONDS:
                oldest.cut_off()
        for caller in silent.values():
            self._close(caller)

    def _accept(self, listener: socket.socket) -> Caller | None:
        """Accepts one connection as a pending caller, or returns None if it has gone."""
        try:
            connection, address = listener.accept()
        except OSError:  # The caller has left already, or something else has used up the descriptors.
            time.sleep(0.001)
            return None
        try:
            connection.settimeout(_SILENT_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            user = owners.user_of_peer(connection)
        except OSError:
            connection.close()
            return None
        host, _ = owners.as_end(address)
        # One user may call from many loopback addresses.
        unknown = UNKNOWN_USER if host.is_loopback else f"a caller from {host}"
        caller = Caller(connection, unknown if user is None else f"user {user} of this host", user == os.getuid())
        self._add(caller, self._pending, self._most_pending)
        return caller

    def _add(self, caller: Caller, group: set[Caller], limit: int) -> None:
        """Adds a caller to a group. If that is full, whoever has the most in it loses their longest idle connection."""
        with self._changed:
            self._pending.discard(caller)
            group.add(caller)
            if len(group) <= limit:
                return
            counts = collections.Counter(one.name for one in group)
            displaced = max(group, key=lambda one: (counts[one.name], -one.active_at))
            group.remove(displaced)
            displaced.cut_off()
        self.log_refusal(displaced, "it has too many idle connections")

    def _start_serving(self, caller: Caller) -> None:
        """Starting a thread is slow, so a user or host with many unanswered calls gets no more for now."""
        with self._changed:
            busy = sum(one.has_thread for one in self._pending if one.name == caller.name)
        if not caller.is_cut_off and (caller.is_owner or busy < _MOST_THREADS_EACH):
            with contextlib.suppress(RuntimeError):  # The system allows no more threads.
                caller.has_thread = True
                start_thread("gateway's caller", self._serve_and_close, caller)
                return
        self._close(caller)

    def _serve_and_close(self, caller: Caller) -> None:
        try:
            with contextlib.suppress(OSError):
                self._serve(caller)
        finally:
            self._close(caller)

    def _close(self, caller: Caller) -> None:
        with self._changed:
            self._pending.discard(caller)
            self._relayed.discard(caller)
            caller.connection.close()
            self._changed.notify_all()


def _raise_descriptor_limit() -> int:
    """Returns how many descriptors to plan for. The usual soft limit of 1,024 would allow 200 collectors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _WANTED_DESCRIPTORS)


def _pump(caller: Caller, upstream: socket.socket) -> None:
    """Copies both ways on one thread, since two may not share a TLS socket. A slow reader holds back its writer."""
    other = {caller.connection: upstream, upstream: caller.connection}
    unsent = dict.fromkeys(other, memoryview(b""))  # By the end that it is for.
    for end in other:
        end.setblocking(False)
    while True:
        poller = select.poll()
        for end in other:
            if events := (0 if unsent[other[end]] else select.POLLIN) | (select.POLLOUT if unsent[end] else 0):
                poller.register(end, events)
        ready = dict(poller.poll())
        caller.active_at = time.monotonic()
        for source, target in other.items():
            if not unsent[target] and source.fileno() in ready:
                unsent[target] = memoryview(_receive(source))
            with contextlib.suppress(*_WOULD_BLOCK):
                while unsent[target]:
                    unsent[target] = unsent[target][target.send(unsent[target]) :]


def _receive(source: socket.socket) -> bytes:
    """Returns what has arrived, which may be nothing. Raises `OSError` once the other end has closed."""
    parts: list[bytes] = []
    with contextlib.suppress(*_WOULD_BLOCK):
        parts.append(source.recv(_READ_BYTES))
        while len(parts[-1]) >= _TLS_RECORD_BYTES and len(parts) < _READS_AT_ONCE:
            parts.append(source.recv(_READ_BYTES))
    if parts == [b""]:
        raise ConnectionError("the other end has closed")
    return b"".join(parts)
