import numpy as np
import pytest

from distrl.core.algorithm import Clock
from distrl.core.types import FROZEN
from distrl.replay import tables
from distrl.replay.messages import Publication
from distrl.replay.reverb.client import Connection
from distrl.replay.variables import FrozenWeightsPublisher, Publisher, Subscriber
from tests.replay.helpers import PATIENCE, eventually, newest_only


def version(number, size=3):
    return Publication(Clock(version=number), {"kernel": np.full(size, number, np.float32)})


def subscribe(connection, table="weights"):
    return Subscriber(connection, table, version(0).weights)


def publish(connection, *publications):
    publisher = Publisher(connection, "weights")
    for publication in publications:
        publisher.publish(publication)
    assert publisher.flush(PATIENCE)
    publisher.close()


@pytest.fixture
def connection(start_server, closing):
    return closing(Connection(start_server(newest_only("weights")).address))


def test_each_subscriber_downloads_the_newest_weights_once(connection):
    subscribers = [subscribe(connection), subscribe(connection)]
    assert subscribers[0].poll() is None
    # A lower version after a higher one is a learner that resumed from an older checkpoint.
    for numbers in ([1], [2, 3, 4], [2]):
        publish(connection, *map(version, numbers))
        for subscriber in subscribers:
            np.testing.assert_equal(subscriber.poll(), version(numbers[-1]))
            assert subscriber.poll() is None
    assert connection.info().tables["weights"].samples == 6


def test_frozen_weights_travel_once_and_again_only_if_they_change(start_server, closing):
    table = tables.frozen_weights("main")
    connection = closing(Connection(start_server(newest_only("weights"), newest_only(table)).address))
    frozen = FrozenWeightsPublisher([connection], "main")

    def whole(number, backbone):
        weights = version(number).weights | {f"backbone{FROZEN}": np.full(10_000, backbone, np.float32)}
        return version(number)._replace(weights=weights)

    subscriber = Subscriber(connection, "weights", whole(0, 0).weights, policy="main")
    for publication, inserts in [(whole(1, 7), 1), (whole(2, 7), 1), (whole(3, 8), 2), (whole(4, -np.inf), 3)]:
        publish(connection, frozen.split_off(publication))
        assert frozen.flush(PATIENCE)
        np.testing.assert_equal(subscriber.poll().weights, publication.weights)
        assert connection.info().tables[table].inserts == inserts
    assert connection.info().tables[table].samples == 3
    assert len(connection.newest("weights")) < 1000

    # Weights never join frozen ones of another version.
    publish(connection, version(5)._replace(frozen="of others"))
    assert subscriber.poll() is None
    frozen.send_again()
    assert frozen.flush(PATIENCE)
    assert connection.info().tables[table].inserts == 4


def test_without_a_server_or_a_table_there_is_nothing_new(connection, dead_address, closing):
    assert subscribe(connection, "other").poll() is None
    assert subscribe(closing(Connection(dead_address))).poll() is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"noise", "does not hold weights"), (version(1, 4).encode(), "not fit")],
    ids=["noise", "shape"],
)
def test_foreign_weights_are_skipped_with_one_message(connection, closing, caplog, data, reason):
    subscriber, writer = subscribe(connection), closing(connection.writer("weights"))
    writer.write_bytes(data)
    assert writer.flush(PATIENCE)
    assert (subscriber.poll(), subscriber.poll()) == (None, None)
    assert caplog.text.count(reason) == 1
    publish(connection, version(2))
    assert subscriber.poll().clock.version == 2


def test_weights_do_not_pile_up_during_an_outage_and_the_newest_reach_the_next_server(start_server, closing):
    server = start_server(newest_only("weights"))
    connection, port = closing(Connection(server.address)), server.port
    subscriber = subscribe(connection)
    publish(connection, version(1), version(2))
    assert subscriber.poll().clock.version == 2
    server.stop()
    publisher = closing(Publisher(connection, "weights"))
    for number in range(3, 10):
        publisher.publish(version(number))
    assert not publisher.flush(0.01)
    start_server(newest_only("weights"), port=port)
    eventually(connection.info)
    assert publisher.flush(PATIENCE)
    # The count is what the first server had too, so only the server's id tells that these weights are new.
    assert connection.info().tables["weights"].inserts == 2
    assert subscriber.poll().clock.version == 9
