"""`--num_collectors=auto`."""

import os
import signal
import time

import pytest

import distrl
from distrl.launch.local.growth import Load, _is_steady, have_helped, more_collectors
from distrl.monitoring.reporter import Activity
from tests.cluster import CHECKOUT, as_flags
from tests.population.helpers import SMALL_PPO
from tests.toy_envs import Sign

SLEEPING = Load(4, 400, collecting=0.95, training=0.1, cores_each=0.05, free_cores=1.5, bytes_each=1e8, free_bytes=1e10)


@pytest.mark.parametrize(
    ("changes", "added", "reason"),
    [
        ({}, 12, "cores"),
        ({"cores_each": 1.0, "free_cores": 0.7}, 1, "cores"),
        ({"cores_each": 1.0, "free_cores": 0.3}, 0, "cores"),
        ({"free_bytes": 5e8}, 2, "memory"),
        ({"collectors": 60, "steps_per_second": 6000}, 4, "the most"),
        ({"training": 0.9}, 0, "not the bottleneck"),  # IMPALA's collectors never wait.
        ({"collecting": 0.3}, 0, "not the bottleneck"),
    ],
)
def test_collectors_are_added_only_while_they_help_and_fit(changes, added, reason):
    count, words = more_collectors(SLEEPING._replace(**changes))
    assert count == added
    assert reason in words


def test_new_collectors_must_add_a_quarter_of_their_share():
    assert have_helped(SLEEPING, SLEEPING._replace(collectors=2, steps_per_second=310))
    assert not have_helped(SLEEPING, SLEEPING._replace(collectors=2, steps_per_second=330))


@pytest.mark.parametrize("size", [9, 10])
def test_nothing_is_measured_while_replay_warms_up(size):
    activities = {"collect": Activity.COLLECTING, "train": Activity.TRAINING}
    roles = [
        {"role": role, "state": "alive", "activity": activity, "updates": 2} for role, activity in activities.items()
    ]
    status = {"roles": roles, "tables": {"episodes/main": {"queue": False, "size": size, "min_size": 10}}}
    assert _is_steady(status, 1) == (size == 10)


@pytest.mark.parametrize("setting", ["one_process", "repeatable", "env_hosts"])
def test_a_run_that_needs_a_fixed_number_refuses_auto(setting, tmp_path):
    runtime = distrl.Runtime(**{setting: 1 if setting == "env_hosts" else True})
    with pytest.raises(distrl.ConfigError, match=f"Runtime.{setting} needs a fixed number"):
        distrl.train("CartPole-v1", distrl.PPO(), root_dir=tmp_path, num_collectors="auto", runtime=runtime)


class Licensed(Sign):
    """Sleeps in each step. There are licences for eval and three collectors of four envs each."""

    def __init__(self, distrl_index, distrl_role):
        super().__init__()
        self._seconds = 0.01 if distrl_role == "collect" else 0
        if distrl_index >= 16:
            raise RuntimeError("No licence is left.")

    def step(self, action):
        time.sleep(self._seconds)
        return super().step(action)


IDLE_MACHINE = """
import time, types, psutil
psutil.cpu_times = lambda: types.SimpleNamespace(idle=2 * time.monotonic())
"""


@pytest.mark.slow
def test_sleeping_envs_get_more_collectors_until_one_cannot_be_made(make_cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IDLE_MACHINE)  # Other tests keep the real one busy.
    flags = as_flags(*SMALL_PPO, f"Experiment.env = '{__name__}:Licensed'", "Experiment.eval_period = 1_000_000")
    with make_cluster(*flags, "--num_collectors=auto") as cluster:
        run = cluster.run(variables={"PYTHONPATH": os.pathsep.join([str(tmp_path), str(CHECKOUT)])})
        cluster.wait_for_words(run, "going from 1 to 4 collectors(.|\\n)*no more collectors, since collect-3 failed")
        cluster.wait_until(lambda: len(cluster.journal("score", task=2)) > 3, "episodes of a new collector")
        run.send(signal.SIGINT)
        cluster.wait(run)
        assert (run.exit_code, run.summary["status"], run.survivors) == (130, "interrupted", [])
