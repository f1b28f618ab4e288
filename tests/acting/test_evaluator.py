"""An evaluator that is stepped by hand, in this process."""

import dataclasses

import pytest

from distrl.core.errors import ConfigError
from distrl.envs.make import make_envs
from distrl.monitoring.metrics import read_rows
from distrl.monitoring.reporter import Activity, Reporter
from distrl.roles.evaluate.evaluator import Evaluator
from distrl.system.stop import Stop
from tests.acting.stub_tables import StubTables
from tests.population.helpers import spec_of


@pytest.fixture
def make(tmp_path):
    def make_evaluator(env="toy_envs:Sign-v0", *bindings, **settings):
        run_spec = spec_of(env, *bindings)
        run_spec = dataclasses.replace(run_spec, experiment=dataclasses.replace(run_spec.experiment, **settings))
        server, reporter = StubTables(run_spec), Reporter()
        envs = {"": make_envs(run_spec.experiment, 2, for_eval=True)}
        return Evaluator(run_spec, envs, server, tmp_path, reporter, Stop()), server, reporter

    return make_evaluator


@pytest.fixture
def rows(tmp_path):
    return lambda: read_rows(tmp_path / "eval" / "metrics.jsonl")


def test_it_plays_only_the_newest_candidate_and_reports_before_and_after(make, rows):
    evaluator, server, reporter = make()
    assert not evaluator.step()
    assert reporter.activity is Activity.FOR_WEIGHTS
    server.publish(version=1, env_steps=100)
    server.publish(version=2, env_steps=200)
    assert [evaluator.step(), evaluator.step()] == [True, False]
    assert reporter.activity is Activity.IDLE_UNTIL_EVAL
    (row,) = rows()
    begun, ended = server.reports()
    assert (row["env_steps"], row["episodes"], begun.version, begun.result) == (200, 4, 2, None)
    assert ended.result["return_mean"] == row["return_mean"]
    assert evaluator.counters()["env_steps"] >= 40


def test_weights_that_are_published_again_get_the_same_report_without_being_played(make, rows):
    evaluator, server, _ = make()
    for _ in range(2):
        server.publish(version=1)
        evaluator.step()
    assert server.reports()[1:] == [server.reports()[1]] * 2
    assert len(rows()) == 1


def test_it_is_done_once_the_server_has_the_final_result(make, rows):
    evaluator, server, reporter = make()
    server.publish(final=True)
    server.full.add("reports/main")
    for _ in range(2):
        evaluator.step()
    assert (evaluator.done, reporter.activity) == (False, Activity.FOR_SERVER)
    server.full.clear()
    evaluator.step()
    assert evaluator.done
    assert "fresh_return_mean" in rows()[0]


def test_final_weights_wait_for_those_of_the_policies_that_they_play_with(make, rows):
    evaluator, server, _ = make("team_envs:team", "Policies.assignment = 'independent'")
    server.publish("left", final=True)
    assert not evaluator.step()
    server.publish("right")
    evaluator.step()
    server.publish("right", final=True, version=1)
    evaluator.step()
    assert [(row["policy"], row["final"]) for row in rows()] == [("right", False), ("left", True), ("right", True)]


def test_a_callback_adds_its_numbers_to_the_row(make, rows):
    evaluator, server, _ = make(eval_callback=lambda policy, row: {"twice": 2 * row["return_mean"], "text": "no"})
    server.publish()
    evaluator.step()
    (row,) = rows()
    assert row["twice"] == 2 * row["return_mean"]
    assert "text" not in row


def test_a_failing_callback_is_a_config_error_with_its_cause(make):
    evaluator, server, _ = make(eval_callback=lambda policy, row: row["retrun"])
    server.publish()
    with pytest.raises(ConfigError, match=r"Experiment\.eval_callback failed: KeyError: 'retrun'"):
        evaluator.step()
