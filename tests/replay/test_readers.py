import itertools
import threading
import time

import numpy as np
import pytest

from distrl.core import nests
from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.types import steps_of
from distrl.replay import messages, tables
from distrl.replay.items import Layout
from distrl.replay.readers import BatchReader, Mailbox
from distrl.replay.reverb.client import Connection
from distrl.replay.reverb.wire import encode_items
from tests.ports import serving_tables
from tests.replay.helpers import PATIENCE, eventually, numbered, queue

LAYOUT = Layout(nests.take(numbered(1), 0))
REPLAY_PLANS = {
    f"batch {batch}, ratio {ratio}, slack {slack}": ReplaySpec(
        "pack", 1, batch, 50, Limiter("ratio", ratio, min_size=10, slack=slack)
    )
    for batch, ratio, slack in itertools.product([1, 7, 256], [0.25, 1.0, 2.5, 128.0], [1, 64])
}


@pytest.fixture
def connection(start_server, closing):
    return closing(Connection(start_server(queue()).address))


@pytest.fixture
def writer(connection, closing):
    return closing(connection.writer("items"))


def read_queue(connection, batch, arrived=None):
    return BatchReader(
        [connection], ["items"], ReplaySpec("pack", 1, batch, 1000), LAYOUT, arrived or threading.Event()
    )


def test_a_queue_gives_each_item_once_and_only_when_asked(connection, writer, closing):
    writer.write([LAYOUT.pack(numbered(64))])
    assert writer.flush(PATIENCE)
    arrived = threading.Event()
    reader = closing(read_queue(connection, 32, arrived))
    for taken in (0, 32):
        time.sleep(0.05)  # Room for a reader to sample ahead, which it must not.
        assert connection.info().tables["items"].samples == taken
        arrived.clear()
        assert reader.poll() is None
        assert arrived.wait(PATIENCE)
        assert reader.poll().items.action[:, 0].tolist() == list(range(taken, taken + 32))
    writer.write([LAYOUT.pack(numbered(5))])
    eventually(lambda: reader.poll() or reader.held == 5)
    assert reader.poll() is None


def test_malformed_items_are_skipped_with_a_message(connection, writer, closing, caplog):
    items = numbered(3)
    items.reward[1] = np.nan
    writer.write_bytes(b"short")
    writer.write([LAYOUT.pack(items)[:1]] * 2)
    writer.write([LAYOUT.pack(items)])
    reader = closing(read_queue(connection, 3))
    batch = eventually(reader.poll).items
    assert batch.action[:, :-1][steps_of(batch)].tolist() == [0, 2]
    assert reader.malformed == 3
    assert "skipped a malformed item in items" in caplog.text
    assert f"does not hold {LAYOUT.item_bytes} bytes" in caplog.text


def test_a_learner_stops_if_most_of_its_items_are_malformed(connection, writer, closing, monkeypatch):
    failures, items = [], numbered(8)
    monkeypatch.setattr("distrl.replay.readers._STRAY_ITEMS", 4)
    monkeypatch.setattr(threading, "excepthook", failures.append)
    items.reward[1:] = np.nan
    writer.write([LAYOUT.pack(items)])
    closing(read_queue(connection, 8)).poll()
    assert eventually(lambda: failures)[0].exc_type is ConfigError


def test_an_item_that_is_sent_again_is_read_once(connection, closing):
    first, second = map(b"".join, encode_items("items", 1, [LAYOUT.pack(numbered(2))]))
    reader = closing(read_queue(connection, 1))
    for requests, expected in [([first], 0), ([first, second], 1)]:
        list(connection.insert_stream("items", iter(requests)))
        assert eventually(reader.poll).items.action[0, 0] == expected


def test_a_mailbox_delivers_messages_in_order_and_skips_the_rest(connection, writer, closing, caplog):
    mailbox = closing(Mailbox(connection, "items", messages.decode))
    assert mailbox.take() == []
    sent, received = [messages.EvalReport(0, version, None) for version in range(3)], []
    for data in [b"noise", *map(messages.encode, sent)]:
        writer.write_bytes(data)
    eventually(lambda: received.extend(mailbox.take(0.1)) or len(received) >= 3)
    assert received == sent
    assert "not a message from a distrl role" in caplog.text


@pytest.fixture(scope="module")
def replay_address(tmp_path_factory):
    with serving_tables(REPLAY_PLANS, {}, tmp_path_factory.mktemp("scratch")) as connection:
        yield connection.address


@pytest.mark.parametrize("name", REPLAY_PLANS)
def test_a_replay_table_holds_its_ratio_and_never_deadlocks(name, replay_address, closing):
    plan, table = REPLAY_PLANS[name], tables.episodes(name)
    ratio, connection = plan.limiter.samples_per_insert, closing(Connection(replay_address))
    writer = closing(connection.writer(table))
    reader = closing(BatchReader([connection], [table], plan, LAYOUT, threading.Event()))
    writer.write([LAYOUT.pack(numbered(plan.limiter.min_size + int(3 * plan.batch / ratio) + 200))])
    for _ in range(2):
        assert len(eventually(reader.poll).items.action) == plan.batch
    # The reader fetches one batch ahead, and no more.
    eventually(lambda: connection.info().tables[table].samples == 3 * plan.batch)
    assert not writer.flush(0.01)
    lead = (connection.info().tables[table].inserts - plan.limiter.min_size) * ratio - 3 * plan.batch
    assert 0 <= lead <= max(plan.limiter.slack * ratio, ratio + 2)


def test_a_mailbox_gets_every_message_that_was_confirmed_though_an_earlier_reader_has_gone(connection, writer, closing):
    earlier = Connection(connection.address)
    gone = Mailbox(earlier, "items", bytes)
    writer.write_bytes(b"first")
    assert gone.take(PATIENCE) == [b"first"]
    gone.close()
    earlier.close()
    mailbox, received = closing(Mailbox(connection, "items", bytes)), []
    eventually(lambda: connection.info().tables["items"].samples >= 3)
    for number in range(50):
        writer.write_bytes(bytes([number]))
        time.sleep(0.011)
    eventually(lambda: received.extend(mailbox.take(0.1)) or len(received) >= 50)
    assert received == [bytes([number]) for number in range(50)]
