import socket

import pytest

from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, TableInfo, Unreachable
from tests.replay.helpers import PATIENCE, drain, queue


def test_info_counts_what_went_in_and_out(start_server, closing):
    connection = closing(Connection(start_server(queue(9)).address))
    assert (connection.newest("items"), drain(connection)) == (None, [])
    writer = closing(connection.writer("items"))
    for data in (b"a", b"b", b"c"):
        writer.write_bytes(data)
    assert writer.flush(PATIENCE)
    assert bytes(connection.newest("items")) == b"a"
    expected = TableInfo(size=2, max_size=9, min_size=1, samples_per_insert=1, inserts=3, samples=1)
    assert connection.info().tables == {"items": expected}


def test_a_wait_of_zero_does_not_mean_for_ever(start_server, closing):
    assert list(closing(Connection(start_server(queue()).address)).sample("items", 1, 0, PATIENCE)) == []


def test_a_missing_table_is_named(start_server, closing):
    address = start_server(queue()).address
    with pytest.raises(NoSuchTable, match=f"{address} has no table 'other'"):
        closing(Connection(address)).newest("other")


def test_a_dead_server_is_unreachable(dead_address, closing):
    with pytest.raises(Unreachable, match="no connection"):
        closing(Connection(dead_address)).info()


def test_calls_to_a_frozen_server_time_out(closing):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = closing(Connection(f"127.0.0.1:{silent.getsockname()[1]}"))
        for call in (lambda: connection.info(0.05), lambda: connection.newest("items", 0.05)):
            with pytest.raises(Unreachable, match="no reply in time"):
                call()


def test_a_closed_connection_says_so(dead_address):
    connection = Connection(dead_address)
    connection.close()
    with pytest.raises(Unreachable, match="closed"):
        connection.info()
