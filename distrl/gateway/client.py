"""Connects to a gateway: checks who answers and which run it serves, and picks the way in."""

import contextlib
import json
import os
import socket
import ssl
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from distrl.core.errors import ConfigError
from distrl.gateway import keys, owners, tls, unix_socket, wire

DIAL_SECONDS = 2.0
_CHANNEL_OPTIONS = [
    # A proxy from the environment would apply even to 127.0.0.1, and look like a dead server.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel would share the dead socket of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
]
_READ_BYTES = 1 << 16
_TLS_PAUSE_SECONDS = 0.5  # Between hellos to a server that is starting, which a thousand collectors may be sending.


class Denied(ConfigError):
    """The gateway does not admit this process, or is not that of this process's run."""


class NotReady(ConnectionError):
    """The gateway answers, and the server behind it has not started. `about` is what that has to say."""

    def __init__(self, about: dict[str, Any]) -> None:
        super().__init__("it is starting")
        self.about = about


class Route(NamedTuple):
    """A checked way to a server."""

    greeting: wire.Greeting | None  # None for a stock gRPC server.
    peer: tuple[str, int]  # The address that answered, of those that its name may have.
    key: str | None = None  # If the way is TLS.
    path: str | None = None  # The private socket, if this process can use it.

    def connect(self, seconds: float = DIAL_SECONDS) -> socket.socket:
        """Connects to the TCP port, with TLS if this route has it."""
        connection = socket.create_connection(self.peer, seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tls.client_context(self.key).wrap_socket(connection) if self.key else connection


class Dialer:
    """Dials one address. Its methods raise `OSError` where trying again may help, and `Denied` where it would not.

    Attributes:
        check_run: Gets the run of each gateway that answers, and may raise `Denied`.
        registration: Sent to a gateway whose server has not started.
        takes_stock: Whether a stock gRPC server will do, as long as no gateway has answered at this address.
    """

    def __init__(self, address: str, check_run: Callable[[str], None] | None = None, takes_stock: bool = False) -> None:
        self.address, self.check_run, self.takes_stock, self.registration = address, check_run, takes_stock, b""
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 1 << 16):
            raise ConfigError(f"The server's address is {address!r}. Write HOST:PORT, such as 'localhost:8008'.")
        self._target = (host.strip("[]"), int(port))
        self.run = ""  # That of the gateway that last admitted this process.
        self._key = keys.current()
        self._starting: tuple[float, dict[str, Any]] = (0.0, {})  # Until when to repeat `NotReady`, and with what.

    def channel(self, options: Sequence[tuple[str, Any]] = (), seconds: float = DIAL_SECONDS) -> grpc.Channel:
        """Opens a gRPC channel. Replace it once a call finds it broken, since gRPC would redial without any check."""
        until, about = self._starting
        if time.monotonic() < until:
            raise NotReady(about)
        route, options = self.route(seconds), [*_CHANNEL_OPTIONS, *options]
        if route.greeting and not route.greeting.path:
            self._starting = (time.monotonic() + _TLS_PAUSE_SECONDS * bool(route.key), route.greeting.about or {})
            raise NotReady(self._starting[1])
        if route.path:
            return _private_channel(Path(route.path), options)
        host, port = route.peer
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not (route.key and route.greeting):
            return grpc.insecure_channel(target, options)
        name = ("grpc.ssl_target_name_override", tls.host_name(route.greeting.run))
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*tls.credentials(route.key)), [*options, name])

    def stream(self) -> socket.socket:
        """Opens a stream of plain bytes to a server that takes those. It has sent `wire.stream_opening()`."""
        route = self.route()
        if not (route.greeting and route.greeting.path):
            raise NotReady({})
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(unix_socket.connect(route.path) if route.path else route.connect())
            connection.sendall(wire.stream_opening())
            stack.pop_all()
        return connection

    def route(self, seconds: float = DIAL_SECONDS) -> Route:
        """Says hello in plain text, and again with TLS if both ends have a key."""
        with socket.create_connection(self._target, seconds) as connection:
            greeting, peer = self._greet(connection, seconds), connection.getpeername()[:2]
            user = owners.user_of_peer(connection)
            is_own = user == os.getuid()
            if not greeting:
                return self._stock_route(peer, user)
            if not (self._key and greeting.offers_tls):
                if greeting.is_admitted and user is None:
                    raise ConnectionError("the gateway has closed before its user was known")
                if not (is_own and greeting.is_admitted):
                    raise Denied(self._refusal(greeting, is_own))
                return self._admitted(connection, Route(greeting, peer, None, _usable(greeting.path)))
        try:
            with Route(greeting, peer, self._key).connect(seconds) as connection:
                if not (greeting := self._greet(connection, seconds)):
                    raise ConnectionError("what answers is no gateway")
                return self._admitted(connection, Route(greeting, peer, self._key, _usable(is_own and greeting.path)))
        except ssl.SSLCertVerificationError:
            fix = "Check the address, and that the key is whole and is that run's."
            raise Denied(f"The run at {self.address} has another key than this process. {fix}") from None

    def _greet(self, connection: socket.socket, seconds: float) -> wire.Greeting | None:
        """Returns None if a stock gRPC server answers."""
        connection.sendall(wire.hello(bool(self._key)))
        deadline, line = time.monotonic() + seconds, connection.recv(_READ_BYTES)
        if line.startswith(b"\0"):  # The length of an HTTP/2 frame.
            return None
        while not line.endswith(b"\n") and (more := connection.recv(_READ_BYTES)):
            line += more
            if time.monotonic() > deadline:
                raise TimeoutError("the greeting does not end")
        try:
            return wire.Greeting(**json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError("what answers is no gateway") from None

    def _stock_route(self, peer: tuple[str, int], user: int | None) -> Route:
        """Returns the route to a stock gRPC server, or raises `Denied` if that cannot be trusted."""
        fix = "Check the address."
        if self.takes_stock and not self.run:
            # With a key, whoever could answer in a gateway's place must not get plain text. Docker's ports are root's.
            if user == os.getuid() or (user in (None, 0) and not self._key):
                return Route(None, peer)
            fix = "It is another user's." if user else f"For a Reverb server of your own, unset {keys.VARIABLE}."
        raise Denied(f"The server at {self.address} is not distrl's, or is of an older release. {fix}")

    def _admitted(self, connection: socket.socket, route: Route) -> Route:
        """Checks the gateway's run, registers with it if its server has not started, and returns `route`."""
        assert route.greeting
        if self.check_run:
            self.check_run(route.greeting.run)
        self.run = route.greeting.run
        if self.registration and not route.greeting.path:
            connection.sendall(self.registration)
        return route

    def _refusal(self, greeting: wire.Greeting, is_own: bool) -> str:
        """Returns why this process was not admitted, and what to do."""
        whose = f"The run at {self.address} is another user's or on another host"
        if greeting.offers_tls:
            return f"{whose}, and this process has no key. {keys.HOW_TO_GIVE}."
        if is_own:  # Such as a tunnel, which knows more. A stranger's words are not shown.
            return greeting.refusal
        return f"{whose}, and this port admits only its owner. To share a run, start it with a key."


class SameRun:
    """A `Dialer.check_run` for a role: it takes the run that `expected` names, or else the first that it meets."""

    def __init__(self, address: str, expected: Callable[[], str | None] = lambda: None) -> None:
        self._address, self._expected = address, expected
        self._joined: str | None = None

    def __call__(self, run: str) -> None:
        self._joined = self._joined or self._expected() or run
        if run != self._joined:
            raise Denied(
                f"The port at {self._address} belongs to another run: that of {run}, not of {self._joined}. "
                "Give each run a port of its own. If you have moved this run, start its roles again."
            )


def _private_channel(path: Path, options: Sequence[tuple[str, Any]]) -> grpc.Channel:
    """Opens a channel to a Unix socket. Once its folder is gone, another user may make one of that name.

    So on Linux, where /tmp is shared, the channel names the folder by a descriptor.
    """
    if sys.platform != "linux":
        return grpc.insecure_channel(f"unix:{path}", options)
    folder = os.open(path.parent, os.O_RDONLY)
    channel = grpc.insecure_channel(f"unix:/proc/self/fd/{folder}/{path.name}", options)
    weakref.finalize(channel, os.close, folder)
    return channel


def _usable(path: Any) -> str | None:
    """Returns `path` if it is this user's. In another container, or through a tunnel, it does not exist."""
    with contextlib.suppress(OSError):
        if path and Path(path).stat().st_uid == os.getuid():
            return str(path)
    return None
