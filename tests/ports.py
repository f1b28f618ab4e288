"""Ports and gateways for tests."""

import contextlib

from distrl.gateway import ports
from distrl.gateway.server import Gateway
from distrl.replay.reverb import server
from distrl.replay.reverb.client import Connection


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [ports.number_of(stack.enter_context(ports.reserve(everywhere=True))) for _ in range(count)]


def free_port():
    return free_ports(1)[0]


@contextlib.contextmanager
def serving_tables(specs, signatures, *arguments, **keywords):
    """Runs Reverb behind a gateway in this process, and yields a connection to it."""
    with (
        contextlib.closing(Gateway([ports.reserve()], "test")) as gateway,
        server.serve(specs, signatures, gateway, *arguments, **keywords),
        contextlib.closing(Connection(f"127.0.0.1:{gateway.port}")) as connection,
    ):
        yield connection
