"""A server's port: that nobody else has it, and who may reach it."""

import contextlib
import socket
from collections.abc import Iterator

import psutil

from distrl.core.errors import ConfigError, RunError


def claim_port(port: int = 0, flag: str = "--port") -> int:
    """Checks that nobody listens on `port`, or finds a free one. Two Reverb servers would share it in silence."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on port {port}: {error.strerror}. Stop its user, or change {flag}."
            ) from None
        return int(probe.getsockname()[1])


def claim_ports(count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < count:
        ports.add(claim_port())
    return list(ports)


def shut_out_other_hosts(port: int) -> None:
    """Reverb and TensorFlow can only listen on every interface, so this ties their socket to the loopback device."""
    connections = psutil.Process().net_connections("tcp")
    listeners = [c for c in connections if c.status == psutil.CONN_LISTEN and c.laddr.port == port]
    if not listeners:
        raise RunError(
            "Cannot keep other hosts out, since /proc does not show the server's socket. "
            "On a network that you trust, pass --listen=all."
        )
    for listener in listeners:
        with socket.fromfd(listener.fd, listener.family, socket.SOCK_STREAM) as copy:
            tie_to_loopback(copy)


def tie_to_loopback(listener: socket.socket) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except OSError as error:
        raise RunError(
            f"Cannot keep other hosts out ({error.strerror}); that needs Linux 5.7 or later. "
            "On a network that you trust, pass --listen=all."
        ) from None


@contextlib.contextmanager
def port_reserved(port: int) -> Iterator[None]:
    """Of two servers that start together, both would find the port free. Only one can hold this name."""
    with socket.socket(socket.AF_UNIX) as token:
        try:
            token.bind(f"\0distrl-replay-{port}")
        except OSError:
            raise ConfigError(f"Another distrl-replay has port {port}. Stop it, or change --port.") from None
        claim_port(port)
        yield
