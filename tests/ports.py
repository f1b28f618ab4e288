"""Ports and gateways for tests."""

import contextlib
import threading
from pathlib import Path

from distrl.gateway import ports
from distrl.gateway.server import Gateway
from distrl.monitoring.link import registration_of
from distrl.replay.registration import Registration, table_specs
from distrl.replay.reverb import server
from distrl.replay.reverb.client import Connection
from distrl.roles.replay.server import serving
from distrl.system.stop import Stop


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [ports.number_of(stack.enter_context(ports.reserve(everywhere=True))) for _ in range(count)]


def free_port():
    return free_ports(1)[0]


@contextlib.contextmanager
def gateway_and_connection():
    with (
        contextlib.closing(Gateway([ports.reserve()], "test")) as gateway,
        contextlib.closing(Connection(f"127.0.0.1:{gateway.port}")) as connection,
    ):
        yield gateway, connection


@contextlib.contextmanager
def serving_specs(specs, scratch, snapshot=None):
    """Runs Reverb with these `TableSpec`s behind a gateway in this process, and yields a connection to it."""
    with (
        gateway_and_connection() as (gateway, connection),
        server.serve(gateway, specs, scratch, snapshot),
        contextlib.closing(connection),  # First, since the server waits for its clients.
    ):
        yield connection


def serving_tables(trained, signatures, scratch, snapshot=None, **others):
    """As `serving_specs`, with the tables of a run whose policies have these `ReplaySpec`s."""
    return serving_specs(table_specs(trained, signatures, **others), scratch, snapshot)


def registered(run_spec, root=Path("/nonexistent"), flags=None):
    """Returns the run's registration as a server receives it."""
    return Registration.decode(registration_of(run_spec, root, flags or {}).encode())


@contextlib.contextmanager
def serving_run(run_spec, root):
    """Runs the whole replay role on a thread of this process, and yields a connection to it."""
    closed = threading.Event()

    def publish(publisher):
        while not (closed.is_set() or publisher.done):
            publisher.step()

    with (
        gateway_and_connection() as (gateway, connection),
        serving(registered(run_spec, root), gateway, root, Stop()) as publisher,
        contextlib.closing(connection),
    ):
        thread = threading.Thread(target=publish, args=(publisher,), daemon=True)
        thread.start()
        try:
            yield connection
        finally:
            closed.set()
            thread.join()
