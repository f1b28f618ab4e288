"""One real run with every kind of monitoring on, whose roles share no folder."""

import importlib.util
import re
import types
import urllib.request

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrl.monitoring.metrics import read_rows
from distrl.system.machine import usable_cores
from tests.cluster import SMALL_DQN, as_flags
from tests.ports import free_port

pytestmark = pytest.mark.slow

HAS_PROMETHEUS = bool(importlib.util.find_spec("prometheus_client"))
ROLES = ("replay", "train", "collect", "eval")


def scrape(process):
    if not (match := re.search(r"Prometheus metrics at (http://127\.0\.0\.1:\S+)", process.output)):
        return ""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(match[1], timeout=10) as answer:
        return answer.read().decode()


def most_cores(rows, role):
    return max(row.get(f"resources/{role}/cpu_cores", 0) for row in rows)


@pytest.fixture(scope="module")
def run(make_cluster):
    flags = as_flags(
        *SMALL_DQN,
        "import tests.monitoring.sinks",
        "Experiment.max_env_steps = 3000",
        "Runtime.resource_seconds = 0.3",
        "Runtime.histogram_period = 1000",
        "Runtime.metrics_sinks = [@broken, @slow_copy]",
        f"Runtime.prometheus_port = {free_port() if HAS_PROMETHEUS else None}",
    )
    with make_cluster(*flags) as cluster:
        with cluster.braked():
            roles = {role: cluster.start(role) for role in ROLES}
            learner = roles["train"]
            cluster.wait_until(lambda: any("loss/q" in row for row in learner.train_rows), "a loss")
            cluster.wait_until(lambda: roles["eval"].eval_rows, "an eval")
            pages = {role: scrape(process) for role, process in roles.items()}
            # CPU time comes in ticks of 10 ms, so one short measure of a role that mostly waits is often 0.
            cluster.wait_until(
                lambda: all(most_cores(learner.train_rows, role) for role in ROLES), "CPU time of every role"
            )
        cluster.wait()
        assert [process.exit_code for process in roles.values()] == [0] * 4, cluster.logs()
        return types.SimpleNamespace(**roles, pages=pages, folder=cluster.folder)


def events(process, role):
    return EventAccumulator(str(process.root / role / "main"), {"tensors": 0}).Reload()


def test_every_card_is_in_a_group(run):
    tags = {tag for role in ("train", "eval") for tag in events(getattr(run, role), role).Tags()["scalars"]}
    groups = {"collect", "eval", "hyperparameters", "loss", "policy", "progress", "resources", "speed", "time"}
    assert {tag.partition("/")[0] for tag in tags} <= groups
    assert {"progress/generation", "progress/updates", "eval/return_mean"} <= tags


def test_the_learner_logs_the_resources_of_every_role(run):
    row = next(row for row in run.train.train_rows if "resources/eval/cpu_cores" in row)
    for role in ROLES:
        assert 20 < row[f"resources/{role}/memory_mib"] < 5000
        assert 0 < most_cores(run.train.train_rows, role) < 1.2 * usable_cores()  # A tick can add a little.


def test_histograms_come_once_a_period(run):
    reader = events(run.train, "train")
    tags = set(reader.PluginTagToContent("histograms"))
    assert {tag.partition("/")[0] for tag in tags} == {"weights", "gradients"}
    periods = [event.step // 1000 for event in reader.Tensors(min(tags))]
    assert periods[:3] == [0, 1, 2]


def test_a_sink_gets_every_row_in_spite_of_a_broken_one(run):
    assert read_rows(run.folder / "train.sink") == run.train.train_rows
    assert read_rows(run.folder / "eval.sink") == run.eval.eval_rows
    assert run.train.output.count("the metrics sink broken failed, and the run goes on: KeyError") == 1


@pytest.mark.skipif(not HAS_PROMETHEUS, reason="needs the prometheus extra")
@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("replay", ["table_fill_ratio", "table_inserts_total", "roles", "roles_env_steps_per_second", "memory_bytes"]),
        ("train", ["updates_total", "loss", "updates_per_second", "activity_seconds_total", "cpu_cores"]),
        ("collect", ["env_steps_total", "activity_seconds_total", "policy_version", "memory_bytes"]),
        ("eval", ["env_steps_total", "episode_return"]),
    ],
)
def test_each_role_serves_prometheus_on_a_port_of_its_own(run, role, names):
    from prometheus_client.parser import text_string_to_metric_families

    samples = [sample for family in text_string_to_metric_families(run.pages[role]) for sample in family.samples]
    assert {f"distrl_{name}" for name in names} <= {sample.name for sample in samples}
    assert {sample.labels["role"] for sample in samples} == {role}
