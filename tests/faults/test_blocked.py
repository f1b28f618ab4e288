"""A PPO run on an episode that never ends, whose learner and then server freeze."""

import signal
import types

import psutil
import pytest

from distrl.saving.checkpoints import Checkpoints
from tests.cluster import as_flags
from tests.faults.helpers import EXIT_SECONDS, board_entry, distrl_status, seconds_to_exit

pytestmark = pytest.mark.slow

LENGTH, ENVS = 16, 2
BINDINGS = (
    "Experiment.algorithm = @PPO()",
    "PPO.anneal = []",
    "PPO.normalize_observations = 'off'",
    "Experiment.env = 'tests.faults.envs:Endless-v0'",
    f"Experiment.num_envs = {ENVS}",
    "Experiment.max_env_steps = 100_000_000",
    "PPO.hidden_sizes = [4]",
    "PPO.batch_size = 64",
    f"PPO.sequence_length = {LENGTH}",
    "PPO.epochs = 1",
    "PPO.minibatches = 1",
)


@pytest.fixture(scope="module")
def run(make_cluster):
    seen = types.SimpleNamespace()
    with make_cluster(*as_flags(*BINDINGS)) as cluster:
        replay, learner = cluster.start("replay"), cluster.start("train")
        collector = cluster.start("collect", "--task=0")

        def train_on(steps):
            goal = board_entry(cluster, learner).get("env_steps", 0) + steps
            cluster.wait_until(lambda: board_entry(cluster, learner).get("env_steps", 0) > goal, "training")

        def memory():
            return psutil.Process(collector.pid).memory_info().rss

        train_on(1_000)
        before = memory()
        learner.send(signal.SIGSTOP)
        seen.paused = cluster.wait_for_words(collector, "waiting to write")
        cluster.wait_until(lambda: not board_entry(cluster, learner), "the learner to fall silent")
        seen.verdict = distrl_status(cluster.address)
        learner.send(signal.SIGCONT)
        train_on(6_000)
        seen.growth = memory() - before
        collector.send(signal.SIGSTOP)
        cluster.wait_until(lambda: board_entry(cluster, learner).get("stalled", 0) > 2, "the queue to drain")
        entry = board_entry(cluster, learner)
        seen.received = entry["env_steps"] + entry["policies"]["main"]["held"] * LENGTH
        seen.written = cluster.status()["tables"]["episodes/main"]["inserts"] * LENGTH
        collector.send(signal.SIGCONT)

        replay.send(signal.SIGSTOP)
        seen.no_server = distrl_status(cluster.address)
        cluster.wait_until(lambda: "no reply in time" in learner.output, "the learner to name the server")
        collector.send(signal.SIGINT)
        learner.send(signal.SIGTERM)
        seen.seconds = seconds_to_exit(cluster, collector, learner)
    seen.cluster, seen.learner, seen.collector = cluster, learner, collector
    return seen


def test_a_blocked_collector_names_the_table_and_the_learner(run):
    assert "episodes/main" in run.paused
    assert "train " in run.paused


def test_status_names_a_frozen_learner(run):
    assert "train has sent no heartbeat" in " ".join(run.verdict.stdout.split())
    assert run.verdict.returncode == 4


def test_a_collectors_memory_stays_flat_through_a_pause_and_100_mb_of_one_episode(run):
    assert run.growth < 50e6


def test_a_pause_neither_loses_nor_repeats_a_step(run):
    assert run.received == run.written


def test_a_frozen_server_is_named(run):
    assert f"waiting for the replay server at {run.cluster.address}: no reply in time" in run.learner.output
    assert run.no_server.returncode == 1
    assert "no reply in time" in run.no_server.stderr


def test_signals_end_roles_that_wait_for_a_frozen_server(run):
    assert (run.collector.exit_code, run.learner.exit_code) == (130, 143)
    assert run.seconds < EXIT_SECONDS


def test_the_learner_saves_without_its_server(run):
    saved = Checkpoints(run.learner.root, "main").latest(pytest.fail)
    assert saved.clock.env_steps == run.learner.summary["env_steps"] > 6_000
    assert run.learner.summary["status"] == "interrupted"
