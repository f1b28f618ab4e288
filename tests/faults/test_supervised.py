"""`distrl run` while its roles are killed and frozen, and while their envs fail."""

import re
import signal
import types

import pytest

from tests.faults.envs import set_fault
from tests.faults.helpers import faulty_dqn, rises

pytestmark = pytest.mark.slow

ROLES = ("collect-0", "eval", "train", "replay")


def wait_for_training(cluster, run):
    def updates():
        return max((row["train_steps"] for row in run.train_rows), default=0)

    before = updates()
    cluster.wait_until(lambda: updates() > before, "more updates")


@pytest.fixture(scope="module")
def battered(make_cluster):
    with make_cluster(
        *faulty_dqn("Experiment.max_env_steps = 5_000", "Runtime.heartbeat_timeout = 7", "Runtime.env_timeout = 6")
    ) as cluster:
        with cluster.braked():
            run = cluster.run()
            wait_for_training(cluster, run)
            second = cluster.run()
            for name in ROLES:
                run.role(name).kill()
            cluster.wait(second)
            cluster.wait_until(lambda: any(row["generation"] == 2 for row in run.eval_rows), "a new generation")
            wait_for_training(cluster, run)
            set_fault(cluster, "hang")
            for name in ("eval", "train"):
                run.role(name).suspend()
            cluster.wait_for_words(run, "collect-0 exited")
            set_fault(cluster, None)
        cluster.wait()
    return types.SimpleNamespace(run=run, second=second, logs=cluster.logs())


@pytest.fixture(scope="module")
def hopeless(make_cluster):
    with make_cluster(*faulty_dqn("Runtime.max_restarts = 2")) as cluster:
        set_fault(cluster, "nan")
        run = cluster.run()
        cluster.wait_for_words(run, "restart 1 of 2")
        set_fault(cluster, "raise")
        cluster.wait()
        yield run


@pytest.mark.parametrize("name", ROLES)
def test_a_killed_role_is_named_and_restarted(battered, name):
    assert f"{name} was ended by {signal.SIGKILL.name}; restart 1 of 5" in battered.run.output


@pytest.mark.parametrize("name", ["eval", "train"])
def test_a_frozen_role_is_named_and_killed(battered, name):
    assert f"{name} has been silent for 7 s" in battered.run.output


def test_a_collector_whose_env_hangs_is_named_and_restarted(battered):
    assert "collect-0 exited with 1 (The env has been in one step for 6 s" in battered.run.output


def test_training_finishes_all_the_same(battered):
    assert battered.run.exit_code == 0, battered.logs
    assert (battered.run.summary["status"], battered.run.summary["return_mean"]) == ("finished", 10)


def test_metrics_never_go_backwards(battered):
    assert rises(battered.run.train_rows)
    assert rises(battered.run.eval_rows)


def test_a_second_run_in_the_folder_is_refused(battered):
    assert "Another run is using" in battered.second.output
    assert battered.second.exit_code == 2


def test_an_env_that_returns_nan_stops_its_collector_and_never_reaches_replay(hopeless):
    assert re.search(r"collect-0 exited with 1 \(.*(?i:nan|finite).*restart 1 of 2", hopeless.output)
    assert "malformed" not in hopeless.output


def test_restarts_back_off(hopeless):
    assert re.findall(r"restart \d of 2 in ([\d.]+) s", hopeless.output) == ["0.25", "0.5"]


def test_an_env_that_keeps_raising_fails_the_run_with_its_error(hopeless):
    assert re.search("collect-0 .*the simulator broke.*after 2 restarts", hopeless.output)
    assert (hopeless.exit_code, hopeless.summary["status"], hopeless.survivors) == (1, "failed", [])
