"""A collector that is stepped by hand, in this process."""

import signal

import numpy as np
import pytest

from distrl.core.errors import Interrupted
from distrl.core.types import steps_of
from distrl.envs.make import make_envs
from distrl.monitoring.reporter import Activity, Reporter
from distrl.roles.collect.collector import Collector
from distrl.system.stop import Ended, Stop
from tests.acting.stub_tables import StubTables
from tests.population.helpers import spec_of

ENVS, LENGTH = 4, 8


@pytest.fixture
def make(tmp_path):
    def make_collector(env="toy_envs:Sign-v0", *bindings, task=0, status=None):
        run_spec = spec_of(env, *bindings)
        server, reporter, stop = StubTables(run_spec), Reporter(lambda: status), Stop()
        batches = [make_envs(run_spec.experiment, ENVS) for _ in run_spec.lineups]
        return Collector(run_spec, batches, [server], task, tmp_path, reporter, stop), server, reporter, stop

    return make_collector


def test_it_waits_for_weights_and_then_writes_an_item_for_each_env_in_a_step(make):
    collector, server, reporter, _ = make()
    assert not collector.step()
    assert reporter.activity is Activity.FOR_WEIGHTS
    server.publish(version=3)
    assert collector.step()
    assert reporter.activity is Activity.COLLECTING
    items = server.episodes()
    assert items.step_type.shape == (ENVS, LENGTH + 1)
    assert (items.policy_info["version"] == 3).all()
    assert [report.env_steps for report in server.reports()] == [collector.counters()["env_steps"]]


def test_a_full_table_holds_it_back_and_the_next_round_has_the_newest_weights(make):
    collector, server, reporter, _ = make()
    server.publish(version=1)
    collector.step()
    server.full.add("episodes/main")
    assert not collector.step()
    assert reporter.activity is Activity.FOR_ROOM
    collector.wait()
    server.publish(version=3)
    server.full.clear()
    assert collector.step()
    assert (server.episodes().policy_info["version"][ENVS:, 1:] == 3).all()
    expected = {"envs": ENVS, "agents": 1, "can_idle": 1, "version": 3, "lag": 2, "unsent": 0}
    assert collector.counters()["policies"] == {"main": expected}


def test_it_idles_on_final_weights(make):
    collector, server, reporter, _ = make()
    server.publish(final=True)
    assert not collector.step()
    assert reporter.activity is Activity.IDLE_UNTIL_END


def test_it_steps_only_as_many_envs_as_the_learner_wants(make):
    collector, server, *_ = make()
    server.publish(most_envs=1)
    collector.step()
    assert len(server.episodes().step_type) == 1


@pytest.mark.parametrize(
    ("reason", "is_requested", "is_sent"),
    [(Interrupted(signal.SIGTERM), True, True), (Ended("over"), True, False), (ValueError(), False, False)],
    ids=["interrupted", "ended", "failed"],
)
def test_an_interrupted_collector_sends_the_steps_of_its_unfinished_windows(make, reason, is_requested, is_sent):
    collector, server, _, stop = make()
    server.publish()
    collector.step()
    if is_requested:
        stop.request(reason)
    collector.close(reason)
    assert (steps_of(server.episodes()).sum() == collector.counters()["env_steps"]) == is_sent


def test_its_episodes_depend_on_its_task_and_on_how_often_it_has_started(make):
    def observations(task, starts):
        collector, server, reporter, _ = make(task=task)
        reporter.starts = starts
        server.publish()
        collector.step()
        return server.episodes().observation

    first = observations(0, 0)
    assert [np.array_equal(first, observations(*case)) for case in [(0, 0), (1, 0), (0, 1)]] == [True, False, False]


@pytest.mark.parametrize("activity", [Activity.FOR_DATA, Activity.TRAINING])
def test_it_drops_the_steps_for_a_stuck_table_only_if_another_policy_starves(make, monkeypatch, activity):
    for name in ("_STUCK_SECONDS", "_PULL_SECONDS"):
        monkeypatch.setattr(f"distrl.roles.collect.collector.{name}", 0)
    status = {"roles": [{"role": "train", "state": "alive", "activity": activity, "policies": ["right"]}]}
    collector, server, *_ = make("team_envs:team", "Policies.assignment = 'independent'", status=status)
    server.publish("left")
    server.publish("right")
    collector.step()
    server.full.add("episodes/left")
    starves = activity is Activity.FOR_DATA
    assert collector.step() == starves
    assert [len(server.episodes(name).step_type) for name in ("left", "right")] == [ENVS, ENVS + ENVS * starves]
    server.full.clear()
    collector.step()
    assert ("collect/dropped_steps" in server.reports("left")[-1].totals) == starves
