"""The TCP sockets that gateways listen on. A port is held from the moment that it is chosen."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from distrl.core.errors import ConfigError
from distrl.system.notices import PORT_VARIABLE


def reserve(everywhere: bool = False) -> socket.socket:
    """Binds a free port, on 127.0.0.1 or on every interface."""
    is_dual = everywhere and socket.has_dualstack_ipv6()
    held = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
    if is_dual:
        held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    held.bind(("" if everywhere else "127.0.0.1", 0))
    return held


@contextlib.contextmanager
def holding(everywhere: bool = False) -> Iterator[socket.socket]:
    """Reserves a port, which a launcher lends to each start of a role. It also keeps others from that port of ::1."""
    with contextlib.ExitStack() as stack:
        while True:
            held = stack.enter_context(reserve(everywhere))
            try:
                stack.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", number_of(held)))
            except OSError as error:
                if error.errno == errno.EADDRINUSE and not everywhere:
                    continue
            break
        yield held


def number_of(held: socket.socket) -> int:
    """Returns the port that a socket is bound to."""
    return int(held.getsockname()[1])


def take(port: int, everywhere: bool, setting: str) -> list[socket.socket]:
    """Returns the socket that the launcher holds for this role, or else binds `port`, which `setting` has given."""
    if descriptor := os.environ.pop(PORT_VARIABLE, None):
        os.set_inheritable(int(descriptor), False)
        return [socket.socket(fileno=int(descriptor))]
    try:
        return _bind_everywhere(port) if everywhere else _bind_loopback(port)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop its user, or change {setting}."
        ) from None


def _bind_everywhere(port: int) -> list[socket.socket]:
    if socket.has_dualstack_ipv6():
        return [socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)]
    return [socket.create_server(("", port))]


def _bind_loopback(port: int) -> list[socket.socket]:
    """Binds both addresses of `localhost`, or another program could take the one that clients try first."""
    first = socket.create_server(("127.0.0.1", port))
    try:
        return [first, socket.create_server(("::1", port), family=socket.AF_INET6)]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:  # This host has no IPv6.
            return [first]
        first.close()
        raise
