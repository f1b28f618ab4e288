"""Large runs: what each shard hears and serves, and how they are shown."""

import contextlib
import io
import time

import pytest
from rich.console import Console

from distrl.cli import status as status_command
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.envs.make import make_envs
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.reporter import Reporter
from distrl.monitoring.status import try_read_status
from distrl.replay import messages, tables
from distrl.replay.messages import Heartbeat
from distrl.replay.reverb.client import Connection
from distrl.roles.collect.collector import Collector
from distrl.roles.runner import take_turns
from distrl.roles.train.learner import Learner
from distrl.system.stop import Stop
from tests.cluster import SMALL_DQN
from tests.ports import serving_run
from tests.replay.helpers import eventually


@pytest.fixture
def run_spec():
    with own_gin_state():
        yield make_run_spec(read_config([], SMALL_DQN))


@pytest.fixture
def shards(run_spec, tmp_path):
    with serving_run(run_spec, tmp_path / "first") as first, serving_run(run_spec, tmp_path / "second") as second:
        eventually(lambda: try_read_status(first) and try_read_status(second))
        yield [first, second]


def add_collectors(shard, count):
    """Sends one heartbeat for each. Every fiftieth has a hung env."""
    with contextlib.closing(shard.writer(tables.HEARTBEATS)) as writer:
        for task in range(100, 100 + count):
            stalled = 30.0 if task % 50 == 0 else 0.0
            fields = (f"collect-{task}", "collect", str(task), 1, "collecting", stalled, {}, 10, 0, {}, None, False)
            writer.write_bytes(messages.encode(Heartbeat(*fields, period=600.0)))
        eventually(lambda: len(try_read_status(shard)["roles"]) >= count)


@pytest.mark.slow
def test_a_collector_gets_its_weights_from_its_own_shard_and_reports_there(run_spec, shards, tmp_path):
    def counts(shard):
        return shard.table(tables.variables("main")).samples, shard.table(tables.reports("main")).inserts

    (tmp_path / "train").mkdir()
    envs = make_envs(run_spec.experiment, run_spec.experiment.num_envs, run_spec.runtime, False, 0)
    learner = Learner(run_spec, ["main"], shards, tmp_path, Reporter())
    collector = Collector(run_spec, [envs], shards, 1, tmp_path, Reporter(), Stop())
    history = []

    def has_pulled_and_reported_again():
        first, home = map(counts, shards)
        if home[0]:  # Until its own shard has weights, it may look elsewhere for them.
            history.append((first, home))
        return history and all(now > then + 1 for now, then in zip(home, history[0][1], strict=True))

    with contextlib.closing(envs):
        take_turns([learner, collector], until=has_pulled_and_reported_again)
    assert history[-1][0] == history[0][0]


@pytest.mark.slow
def test_in_a_large_run_a_collector_beats_rarely_to_other_shards_and_polls_none(run_spec, shards, monkeypatch):
    add_collectors(shards[0], 1000)
    polls = []

    def period(asked):
        role = next(x for x in status_command.report(asked)["roles"] if x["name"] == "collect-3")
        assert role["state"] == "alive"  # It says that it will slow down before it does.
        return role["period"]

    with contextlib.ExitStack() as stack:
        own = [stack.enter_context(contextlib.closing(Connection(shard.address))) for shard in shards]
        heartbeat = stack.enter_context(HeartbeatSender(own, "collect", "collect-3", run_spec, Stop(), 1).beating())
        heartbeat.stops_on = {"finished"}
        heartbeat.join()
        eventually(lambda: (period(shards[:1]), period(shards)) == (20, 5))
        for shard in own:
            monkeypatch.setattr(shard, "info", lambda info=shard.info: polls.append(1) or info())
        time.sleep(6)
    assert len(polls) < 4  # A heartbeat that is confirmed late costs one.


@pytest.mark.slow
def test_the_status_of_a_thousand_collectors_fits_a_screen_and_names_those_in_trouble(shards):
    add_collectors(shards[0], 1000)
    console = Console(file=io.StringIO(), width=120)
    console.print(status_command.render(status_command.report(shards)))
    text = console.file.getvalue()
    assert len(text.splitlines()) < 30
    assert "collect-100 " in text
    assert "collect x12 " in text
