"""`Runtime.realtime`: clients get actions while the learner and the server cannot answer."""

import contextlib
import signal

import pytest

import distrl
from distrl.core.errors import ConfigError
from tests.cluster import SMALL_DQN, TIMEOUT, as_flags
from tests.ports import free_port


def test_roles_that_wait_for_each_other_cannot_be_realtime():
    with pytest.raises(ConfigError, match="roles wait for each other"):
        distrl.Runtime(realtime=True, one_process=True)


@pytest.mark.slow
def test_acting_goes_on_while_others_are_frozen_and_what_is_dropped_is_counted(make_cluster):
    port, played = free_port(), []
    settings = (f"Runtime.client_port = {port}", "Runtime.realtime = True", "Runtime.realtime_buffer = 500")
    more = ("Experiment.max_env_steps = 1e6", "Experiment.record = ['collect']", "Experiment.info_metrics = ['wear']")
    flags = as_flags(*SMALL_DQN, *settings, *more)
    client = distrl.Client(f"localhost:{port}", timeout=TIMEOUT)

    def play(episodes):
        for _ in range(episodes):
            client.start([0.5])
            for _ in range(9):
                client.step([0.5], 0.0)
            client.end([0.5], 1.0, info={"wear": 3, "note": "text"})
            played.append(10)

    with make_cluster(*flags, "--env=tests.outside.spaces:SIGN") as cluster, contextlib.closing(client):
        run = cluster.run()
        play(10)
        for name in ("train", "replay"):
            run.role(name).send_signal(signal.SIGSTOP)
            play(200)
            run.role(name).send_signal(signal.SIGCONT)

        def accounted():
            rows = [row for row in run.train_rows if "collect/dropped_steps" in row]
            return rows and rows[-1]["env_steps"] + rows[-1]["collect/dropped_steps"] == sum(played)

        cluster.wait_until(accounted, "every step to be trained on or counted as dropped")
    rows = run.train_rows
    assert max(row.get("collect/dropped_steps", 0) for row in rows) > 1000
    assert 0 < max(row.get("collect/buffered_steps", 0) for row in rows) <= 500
    assert any(row.get("collect/latency_max_ms", 0) >= row.get("collect/latency_mean_ms", 1e9) for row in rows)
    assert {row["collect/info/wear"] for row in rows if "collect/info/wear" in row} == {3}
    assert "dropping the oldest steps" in run.output
    assert list(run.root.glob("recordings/main/*.tfrecord"))
