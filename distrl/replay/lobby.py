"""What answers on a server's port until it knows the env's spaces, without which Reverb's tables cannot be made.

It speaks HTTP/1, so that to every gRPC client the server is simply not up yet.
"""

import contextlib
import http.client
import http.server
import json
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from distrl.core.threads import start_thread
from distrl.replay import messages
from distrl.replay.ports import port_reserved, tie_to_loopback

_PATH = "/distrl/lobby"
_MOST_BYTES = 64 << 20
_SECONDS = 5.0
NO_SPACES = (
    "it needs the env's spaces, and no collector or eval has brought them. "
    "Start distrl-collect with the same --server and gin flags"
)


class Answer(NamedTuple):
    settings: dict[str, Any]  # Those of the env that the server expects.
    has_spaces: bool

    def __str__(self) -> str:
        return "it is starting" if self.has_spaces else NO_SPACES


def knock(address: str, offer: bytes = b"") -> Answer | None:
    """None unless a lobby answers."""
    host, _, port = address.rpartition(":")
    with (
        contextlib.suppress(OSError, ValueError, TypeError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection(host.strip("[]"), int(port), timeout=_SECONDS)) as connection,
    ):
        connection.request("POST", _PATH, offer)
        answer = Answer(**messages.decode_document(connection.getresponse().read(_MOST_BYTES)) or {})
        return answer if isinstance(answer.settings, dict) else None
    return None


@contextlib.contextmanager
def serving(port: int, loopback: bool, receive: Callable[[bytes], Answer]) -> Iterator[None]:
    """`receive` gets each offer, on a thread of its own."""

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _SECONDS

        def do_POST(self) -> None:
            size = int(self.headers.get("Content-Length", 0))
            if self.path != _PATH or not 0 <= size <= _MOST_BYTES:
                self.send_error(http.HTTPStatus.BAD_REQUEST)
                return
            answer = receive(self.rfile.read(size))
            self.send_response(http.HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(json.dumps(answer._asdict()).encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        request_queue_size = 1024

        def server_bind(self) -> None:  # The base class's would look up this host's name.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if self.address_family == socket.AF_INET6:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            if loopback:
                tie_to_loopback(self.socket)
            self.socket.bind(self.server_address)

        def handle_error(self, *_: Any) -> None:
            pass  # A gRPC client has hung up.

    with port_reserved(port), Server(("", port), Handler) as server:
        start_thread("lobby", server.serve_forever, 0.02)
        try:
            yield
        finally:
            server.shutdown()
