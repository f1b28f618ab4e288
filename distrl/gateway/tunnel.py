"""A local port that leads to a gateway, for programs that can neither speak TLS nor dial a Unix socket."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence

from distrl.gateway import unix_socket, wire
from distrl.gateway.acceptor import Acceptor, Caller
from distrl.gateway.client import Denied, Dialer


@contextlib.contextmanager
def tunnel(
    listeners: Sequence[socket.socket], address: Callable[[], str], check_run: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Passes this user's connections on to the gateway at `address()`, which may raise `OSError` while that is down."""
    acceptor = Acceptor(listeners)

    def serve(caller: Caller) -> None:
        opening = wire.read_opening(caller.connection)
        try:
            if not caller.is_owner:
                raise Denied("This tunnel to a distrl run admits only the user who started it.")
            route = Dialer(address(), check_run).route()
        except Denied as error:
            acceptor.log_refusal(caller, str(error).rstrip("."))
            acceptor.refuse(caller, opening, str(error))
            return
        upstream = unix_socket.connect(route.path) if route.path and not wire.is_hello(opening) else route.connect()
        acceptor.relay(caller, opening, upstream)

    acceptor.start(serve)
    with contextlib.closing(acceptor):
        yield
