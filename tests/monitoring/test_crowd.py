"""Large runs: what each shard hears and serves, and how they are shown."""

import contextlib
import io
import time

import pytest
from rich.console import Console

from distrl.cli import status as status_command
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.replay import messages, tables
from distrl.replay.messages import Heartbeat
from distrl.replay.reverb.client import Connection
from distrl.system.stop import Stop
from tests.cluster import SMALL_DQN, as_flags
from tests.ports import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN)) as cluster, cluster.braked(), contextlib.ExitStack() as stack:
        port = free_port()
        addresses = [cluster.address, f"127.0.0.1:{port}"]
        servers = f"--server={','.join(addresses)}"
        cluster.start("replay"), cluster.start("replay", f"--port={port}", name="shard")
        learner, _ = cluster.start("train", servers), cluster.start("collect", servers, "--task=1")
        cluster.wait_until(lambda: any(row["train_steps"] for row in learner.train_rows), "an update")
        yield cluster, [stack.enter_context(contextlib.closing(Connection(address))) for address in addresses]


def fill(cluster, shard, count):
    with contextlib.closing(shard.writer(tables.HEARTBEATS)) as writer:
        for task in range(100, 100 + count):
            stalled = 30.0 if task % 50 == 0 else 0.0
            fields = (f"collect-{task}", "collect", str(task), 1, "collecting", stalled, {}, 10, 0, {}, None, False)
            writer.write_bytes(messages.encode(Heartbeat(*fields, period=600.0)))
        cluster.wait_until(lambda: len(cluster.status()["roles"]) > count, "the crowd")


def test_a_collector_gets_its_weights_from_its_own_shard_and_reports_there(run):
    cluster, shards = run

    def counts():
        names = (tables.variables("main"), tables.reports("main"))
        return [(shard.table(names[0]).samples, shard.table(names[1]).inserts) for shard in shards]

    first, home = counts()
    cluster.wait_until(lambda: all(now > then + 1 for now, then in zip(counts()[1], home, strict=True)), "more rounds")
    assert counts()[0] == first


def test_in_a_crowd_a_collector_beats_rarely_to_other_shards_and_polls_none(run, monkeypatch):
    cluster, shards = run
    fill(cluster, shards[0], 1000)
    with own_gin_state():
        run_spec = make_run_spec(read_config([], SMALL_DQN))
    own, polls = [Connection(shard.address) for shard in shards], []
    with HeartbeatSender(own, "collect", "collect-3", run_spec, Stop(), home=1).beating() as heartbeat:
        heartbeat.stops_on = {"finished"}
        heartbeat.join()

        def period(shard):
            role = next(x for x in status_command.report(shard)["roles"] if x["name"] == "collect-3")
            assert role["state"] == "alive"  # It says that it will slow down before it does.
            return role["period"]

        cluster.wait_until(lambda: (period(shards[:1]), period(shards)) == (20, 5), "slower heartbeats")
        for shard in own:
            monkeypatch.setattr(shard, "info", lambda info=shard.info: polls.append(1) or info())
        time.sleep(6)
    assert len(polls) < 4  # A heartbeat that is confirmed late costs one.


def test_the_status_of_a_thousand_collectors_fits_a_screen_and_names_those_in_trouble(run):
    cluster, shards = run
    fill(cluster, shards[0], 1000)
    console = Console(file=io.StringIO(), width=120)
    console.print(status_command.render(status_command.report(shards)))
    text = console.file.getvalue()
    assert len(text.splitlines()) < 30
    assert "collect-100 " in text
    assert "collect x12 " in text
