"""The gateway: it holds a server's TCP port, checks who calls, and passes their bytes to the server's Unix socket."""

import re
import socket
import ssl
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from distrl.gateway import keys, tls, unix_socket, wire
from distrl.gateway.acceptor import UNKNOWN_USER, Acceptor, Caller

_REFUSAL = (
    "This port of a distrl run admits only the run's owner, on the run's host. From anywhere else, "
    "connect through `distrl tunnel`, with the run's key."
)


class Gateway:
    """Admits this user's connections from this host, and TLS connections that have this process's key.

    The server must listen at `path`, and then set `is_ready`. Until then, callers are told `about()`, and what they
    register goes to `register`, on their own threads. `run` tells this run from others of the same user or key.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        run: str,
        about: Callable[[], dict[str, Any]] = dict,
        register: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        key = keys.current()
        self._tls = tls.server_context(key, run) if key else None
        # A socket's path has at most 107 bytes, and gRPC reads it as a URL.
        is_usable = re.fullmatch(r"[\w./-]{1,70}", tempfile.gettempdir(), re.ASCII)
        self._folder = tempfile.TemporaryDirectory(prefix="distrl-", dir=None if is_usable else "/tmp")
        self.path, self.is_ready = f"{self._folder.name}/socket", False
        self._run, self._about, self._register = run, about, register
        self._acceptor = Acceptor(listeners)
        self.port = self._acceptor.port
        self._acceptor.start(self._serve)

    def close(self) -> None:
        self._acceptor.close()
        self._folder.cleanup()

    def _serve(self, caller: Caller) -> None:
        """Refuses one caller, answers its hello, or relays it to the server."""
        is_tls = caller.connection.recv(1, socket.MSG_PEEK) == wire.TLS_START
        if is_tls:
            self._start_tls(caller)
        opening = wire.read_opening(caller.connection)
        offers_tls = bool(self._tls) and not is_tls
        if not (is_tls or caller.is_owner):
            has_key = opening == wire.hello(has_key=True)
            has_left = wire.is_hello(opening) and caller.name == UNKNOWN_USER  # It may be the owner, tired of waiting.
            if not (has_key and offers_tls) and not has_left:  # A caller with a key comes back with TLS.
                reason = "this run has no key" if has_key else "it has given no key"
                self._acceptor.log_refusal(caller, f"it is not the run's owner on this host, and {reason}")
            self._acceptor.refuse(caller, opening, _REFUSAL, offers_tls)
        elif wire.is_hello(opening):
            self._greet(caller.connection, offers_tls)
        elif self.is_ready:  # Until then, a gRPC client finds the connection closed, and tries again.
            self._acceptor.relay(caller, opening, unix_socket.connect(self.path))

    def _start_tls(self, caller: Caller) -> None:
        """Replaces the caller's connection with a TLS one. Raises `OSError` unless it has the key."""
        if not self._tls:
            self._acceptor.log_refusal(caller, "it speaks TLS, and this run has no key")
            raise ConnectionError("this run has no key")
        caller.connection = secured = self._tls.wrap_socket(caller.connection, True, do_handshake_on_connect=False)
        if caller.is_cut_off:  # That has missed the new socket.
            raise ConnectionError("the caller has been displaced")
        try:
            secured.do_handshake()
        except ssl.SSLEOFError:
            raise
        except ssl.SSLError:
            self._acceptor.log_refusal(caller, "it does not have this run's key")
            raise

    def _greet(self, connection: socket.socket, offers_tls: bool) -> None:
        """Answers an admitted caller's hello, and takes its registration if it sends one."""
        greeting = wire.Greeting(True, offers_tls, run=self._run)
        greeting = greeting._replace(path=self.path) if self.is_ready else greeting._replace(about=self._about())
        connection.sendall(greeting.encode())
        with connection.makefile("rb") as file:
            registration = file.read(wire.MOST_BYTES) if file.peek(1) else b""
        if registration:
            self._register(registration)
