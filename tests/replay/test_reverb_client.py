"""What the Reverb client does beyond the `Tables` protocol: stock servers, and servers that die or freeze."""

import socket

import numpy as np
import pytest
import reverb

from distrl.replay.reverb.client import Connection
from distrl.replay.tables import Unreachable
from tests.replay.helpers import PATIENCE, drain, eventually, queue


def test_reverbs_own_client_reads_every_dtype(start_server, closing):
    address = start_server(queue()).address
    dtypes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
    columns = [np.arange(12).reshape(2, 3, 2).astype(dtype).swapaxes(1, 2) for dtype in dtypes]
    writer = closing(closing(Connection(address)).writer("items"))
    writer.write(columns)
    assert writer.flush(PATIENCE)
    for index, sample in enumerate(reverb.Client(address).sample("items", 2, emit_timesteps=False)):
        for found, column in zip(sample.data, columns, strict=True):
            np.testing.assert_array_equal(found, column[index], strict=True)


def test_unconfirmed_items_go_to_a_restarted_server(start_server, closing):
    server = start_server(queue(2))
    connection = closing(Connection(server.address))
    first_id, port = connection.info().id, server.port
    writer = closing(connection.writer("items"))
    writer.write([np.arange(2, dtype=np.uint8)])
    assert writer.flush(PATIENCE)
    # Without a stream to wait for, the server stops at once.
    connection.close()
    writer.write([np.arange(2, 5, dtype=np.uint8)])
    server.stop()
    connection.reconnect()
    writer.write_bytes(b"\5")
    assert not writer.flush(0.15)
    start_server(queue(), port=port)
    assert eventually(connection.info).id != first_id
    assert writer.flush(PATIENCE)
    assert b"".join(drain(connection)) == bytes(range(2, 6))


def test_a_dead_server_is_unreachable(dead_address, closing):
    with pytest.raises(Unreachable, match="no connection"):
        closing(Connection(dead_address)).info()


def test_calls_to_a_frozen_server_time_out(closing):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = closing(Connection(f"127.0.0.1:{silent.getsockname()[1]}"))
        for call in (lambda: connection.info(0.05), lambda: connection.newest("items", 0.05)):
            with pytest.raises(Unreachable, match="no reply in time"):
                call()
