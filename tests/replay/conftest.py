import contextlib
import socket

import pytest
import reverb


@pytest.fixture
def start_server(tmp_path):
    """Starts a Reverb server with the given tables, and returns it with an `address`."""
    with contextlib.ExitStack() as stack:

        def start(*tables, port=None):
            server = reverb.Server(list(tables), port, reverb.checkpointers.DefaultCheckpointer(str(tmp_path)))
            stack.callback(server.stop)
            server.address = f"127.0.0.1:{server.port}"
            return server

        yield start


@pytest.fixture
def closing(start_server):
    """Closes what it is given after the test, before the servers stop, since they wait for their clients."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def dead_address():
    """A port that is reserved, and refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
