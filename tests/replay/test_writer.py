import numpy as np
import pytest
import reverb

from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable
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


def test_large_items_arrive_in_order(start_server, closing):
    connection = closing(Connection(start_server(queue()).address))
    writer = closing(connection.writer("items"))
    items = np.random.default_rng(0).integers(256, size=(3, 5 << 20), dtype=np.uint8)
    writer.write([items])
    assert writer.flush(PATIENCE)
    assert drain(connection) == [item.tobytes() for item in items]


def test_a_full_table_holds_items_back_without_loss(start_server, closing):
    connection = closing(Connection(start_server(queue(2)).address))
    writer = closing(connection.writer("items"))
    writer.write([np.arange(5, dtype=np.uint8)])
    assert writer.flush(PATIENCE, leave=3)
    assert (writer.flush(0.05), writer.pending) == (False, 3)
    received = []
    eventually(lambda: received.extend(drain(connection)) or len(received) >= 5)
    assert b"".join(received) == bytes(range(5))
    assert writer.flush(PATIENCE)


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


def test_a_missing_table_fails_every_flush(start_server, closing):
    writer = closing(closing(Connection(start_server(queue()).address)).writer("other"))
    writer.write_bytes(b"x")
    for _ in range(2):
        with pytest.raises(NoSuchTable, match="'other'"):
            writer.flush(PATIENCE)


def test_text_is_refused(dead_address, closing):
    writer = closing(closing(Connection(dead_address)).writer("items"))
    with pytest.raises(TypeError, match="numbers and booleans"):
        writer.write([np.array(["text"])])
    assert writer.pending == 0
