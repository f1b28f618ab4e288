"""One DQN run of roles started by hand, which wait, freeze and die, while `distrl status` looks on."""

import contextlib
import json
import os
import re
import signal
import subprocess
import types

import pytest

from distrl.monitoring.explain import policy_lags
from distrl.monitoring.metrics import read_rows
from distrl.saving.checkpoints import Checkpoints
from tests.cluster import SCRIPTS, as_flags
from tests.faults.envs import set_fault
from tests.faults.helpers import board_entry, distrl_status, faulty_dqn, rises
from tests.ports import free_port

pytestmark = pytest.mark.slow

STEPS, SAVE_PERIOD = 4_000, 1_000


@pytest.fixture(scope="module")
def cluster(make_cluster):
    bindings = (f"Experiment.max_env_steps = {STEPS}", f"Experiment.save_period = {SAVE_PERIOD}")
    with make_cluster(*faulty_dqn(*bindings, "DQN.warmup_steps = 1_100", "Experiment.eval_period = 100")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def opening(cluster):
    """The server and eval, then the learner, then a slow collector."""
    seen = types.SimpleNamespace(wrong_address=f"127.0.0.1:{free_port()}")
    set_fault(cluster, "slow")
    seen.replay, seen.evaluator = cluster.start("replay"), cluster.start("eval")
    flags = (f"--server={seen.wrong_address}", *as_flags("Runtime.connect_timeout = 7"))
    seen.lost = cluster.start("collect", *flags, name="lost")
    seen.misfit = cluster.start("collect", *as_flags("DQN.sequence_length = 8"), name="misfit")
    cluster.wait_until(cluster.status, "the server")
    seen.twin = cluster.start("replay", name="twin")
    cluster.wait_until(lambda: "waiting for weights" in seen.evaluator.output, "eval to miss the weights")
    seen.learner = cluster.start("train")
    seen.nobody = cluster.wait_for_words(seen.learner, "waiting for episodes")
    seen.collector = cluster.start("collect", "--task=0")
    seen.filling = cluster.wait_for_words(seen.learner, "filling")
    set_fault(cluster, None)
    cluster.wait(seen.lost, seen.misfit, seen.twin)
    return seen


@pytest.fixture(scope="module")
def brake(cluster, opening):
    with contextlib.ExitStack() as stack:
        stack.enter_context(cluster.braked())
        yield stack


@pytest.fixture(scope="module")
def looks(cluster, opening, brake):
    """What `distrl status` says of the healthy run, and once eval is frozen and the collector's env hangs."""
    seen, address = types.SimpleNamespace(), cluster.address
    cluster.wait_until(lambda: board_entry(cluster, opening.learner).get("train_steps"), "training")
    seen.plain = distrl_status(address, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"})
    command = [SCRIPTS / "distrl", "status", f"--server={address}", "--json", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        seen.watched = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        watcher.send_signal(signal.SIGINT)
    seen.watch_code = watcher.returncode
    opening.evaluator.send(signal.SIGSTOP)
    set_fault(cluster, "hang")
    cluster.wait_until(lambda: board_entry(cluster, opening.collector).get("stalled", 0) > 6, "the env to hang")
    cluster.wait_until(lambda: not board_entry(cluster, opening.evaluator), "eval to fall silent")
    seen.sick = distrl_status(address, "--json")
    seen.probes = {name: distrl_status(address, f"--probe={name}").returncode for name in ("server", "train", "eval")}
    opening.evaluator.send(signal.SIGCONT)
    set_fault(cluster, None)
    return seen


@pytest.fixture(scope="module")
def kills(cluster, opening, brake, looks):
    """The collector is killed, then the learner, then the server."""
    seen = types.SimpleNamespace()
    opening.collector.kill()
    seen.collector = cluster.start("collect", "--task=0")
    store = Checkpoints(opening.learner.root, "main")

    def judged_beyond_checkpoint():
        opening.learner.send(signal.SIGSTOP)  # So that it cannot save between this look and its death.
        if store.latest(pytest.fail).clock.env_steps < opening.evaluator.eval_rows[-1]["env_steps"]:
            return True
        opening.learner.send(signal.SIGCONT)
        return False

    cluster.wait_until(judged_beyond_checkpoint, "an eval of steps that are not saved")
    opening.learner.kill()
    seen.reached, seen.saved = opening.learner.train_rows[-1]["env_steps"], store.latest(pytest.fail).clock
    with (opening.learner.root / "train" / "metrics.jsonl").open("a") as file:
        file.write('{"time": 17')
    seen.learner = cluster.start("train")
    cluster.wait_until(lambda: opening.evaluator.eval_rows[-1]["generation"] == 2, "eval to follow the new learner")
    cluster.wait_until(lambda: policy_lags(cluster.status())["main"] is not None, "a collector to tell its lag")
    seen.lag = json.loads(distrl_status(cluster.address, "--json").stdout)["policy_lag"]["main"]
    opening.replay.kill()
    seen.replay = cluster.start("replay")
    cluster.wait_until(lambda: board_entry(cluster, seen.collector), "the collector to come back")
    brake.close()
    cluster.wait()
    return seen


def test_a_role_without_a_server_names_the_address_and_then_gives_up(opening):
    assert f"waiting for the replay server at {opening.wrong_address}: no connection" in opening.lost.output
    assert f"Gave up on the replay server at {opening.wrong_address} after 7 s" in opening.lost.output
    assert opening.lost.exit_code == 1


def test_a_role_without_weights_names_the_table_and_the_missing_learner(opening):
    assert re.search(r"waiting for weights in \w+/main.*Start distrl-train", opening.evaluator.output)


def test_a_role_with_another_config_names_the_field(opening):
    assert re.search("another config.*sequence_length", opening.misfit.output)
    assert opening.misfit.exit_code == 2


def test_a_second_server_on_the_port_is_refused(cluster, opening):
    assert f"Cannot listen on port {cluster.port}" in opening.twin.output
    assert opening.twin.exit_code == 2


def test_a_learner_without_collectors_says_that_nobody_is_writing(opening):
    assert re.search(r"episodes/main, 0 of 1,1\d\d steps; nobody is writing. Start distrl-collect", opening.nobody)


def test_a_learner_with_a_slow_collector_gives_the_fill_the_rate_and_the_time_left(opening):
    assert re.search(r"\d+ of 1,1\d\d steps; filling: 1 collector writes [\d.]+ steps/s; about \d+ s", opening.filling)


def test_status_exits_with_one_and_names_the_address_if_no_server_answers(opening):
    result = distrl_status(opening.wrong_address)
    assert (result.returncode, result.stdout) == (1, "")
    assert opening.wrong_address in result.stderr


def test_status_shows_tables_roles_and_the_bottleneck(looks):
    assert looks.plain.returncode == 0, looks.plain.stdout
    for words in ("episodes/main", "collect-0", "eval", "train", "s ago", "is the bottleneck"):
        assert words in looks.plain.stdout


def test_status_does_not_import_tensorflow(looks):
    assert "grpc" in looks.plain.stderr
    assert not re.search(r"\| +(tensorflow|reverb)$", looks.plain.stderr, re.MULTILINE)


def test_watching_prints_a_document_a_line_until_ctrl_c(looks):
    assert [status["healthy"] for status in looks.watched] == [True, True]
    assert looks.watch_code == 130


def test_status_names_a_frozen_role_and_a_hung_env_and_exits_with_four(looks):
    problems = "; ".join(json.loads(looks.sick.stdout)["problems"])
    assert "eval has sent no heartbeat" in problems
    assert "collect-0 has been in one env step" in problems
    assert looks.sick.returncode == 4


def test_a_probe_is_about_one_role_alone(looks):
    assert looks.probes == {"server": 0, "train": 0, "eval": 4}


def test_a_collector_says_that_its_env_hangs(opening, looks):
    assert "waiting for the env" in opening.collector.output


def test_training_finishes_after_the_collector_the_learner_and_the_server_were_killed(cluster, opening, kills):
    survivors = (kills.collector, kills.learner, kills.replay, opening.evaluator)
    assert [process.exit_code for process in survivors] == [0] * 4, cluster.logs()
    assert kills.learner.summary["env_steps"] >= STEPS
    assert kills.learner.summary["return_mean"] == 10


def test_a_killed_learner_loses_less_than_a_save_period(kills):
    assert kills.reached - kills.saved.env_steps < SAVE_PERIOD + 100  # A report can overshoot the period.
    assert f"resuming main from {kills.saved.env_steps:,} steps" in kills.learner.output


def test_metrics_stay_whole_and_rising_after_a_kill(opening, kills):
    for path in (kills.learner.root / "train", opening.evaluator.root / "eval"):
        assert rises([json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()])


def test_the_others_follow_a_learner_that_resumes_from_an_older_step(opening, kills):
    abandoned = read_rows(opening.evaluator.root / "eval" / "abandoned.jsonl")
    assert min(row["env_steps"] for row in abandoned) > kills.saved.env_steps
    # A collector that compared versions across the restart would be behind by all of them, or ahead.
    assert 0 <= kills.lag < min(10, kills.saved.version)
