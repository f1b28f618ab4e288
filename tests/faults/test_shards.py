import json
import signal
import subprocess
import types

import pytest

from tests.cluster import SCRIPTS, SMALL_DQN, as_flags
from tests.ports import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(make_cluster):
    with make_cluster(
        *as_flags(*SMALL_DQN, "DQN.prioritized = True", "DQN.warmup_steps = 100"), "--steps=5000"
    ) as cluster:
        port = free_port()
        servers = f"--server={cluster.address},127.0.0.1:{port}"

        def status():
            return json.loads(
                subprocess.run(
                    [SCRIPTS / "distrl", "status", servers, "--json"], capture_output=True, check=False
                ).stdout
            )

        def sampled_everywhere():
            tables = status().get("tables", {})
            return len(tables) == 2 and all(table["samples"] for table in tables.values())

        with cluster.braked():
            first, second = cluster.start("replay"), cluster.start("replay", f"--port={port}", name="shard")
            others = [cluster.start(role, servers) for role in ("train", "collect", "eval")]
            cluster.wait_until(sampled_everywhere, "samples from both shards")
            second.send(signal.SIGKILL)
            cluster.wait(second)
            without_it = status()
        cluster.wait()
        yield types.SimpleNamespace(survivors=[first, *others], learner=others[0], without_it=without_it, port=port)


def test_training_finishes_without_a_shard_that_held_only_experience(run):
    assert [process.exit_code for process in run.survivors] == [0, 0, 0, 0]
    assert (run.learner.summary["status"], run.learner.summary["return_mean"]) == ("finished", 10)


def test_status_names_the_lost_shard(run):
    assert run.without_it["problems"] == [f"the shard at 127.0.0.1:{run.port} does not answer"]
