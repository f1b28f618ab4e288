"""One learner as several processes, of which some die."""

import json
import signal
import types

import pytest

from tests.cluster import SMALL_DQN, as_flags
from tests.faults.helpers import board_entry, distrl_status, rises
from tests.ports import free_ports

BINDINGS = ("DQN.prioritized = 0.5", "Experiment.save_period = 250", "Experiment.held_out_steps = 100")


@pytest.fixture(scope="module")
def run(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN, *BINDINGS, "Runtime.histogram_period = 1000"), "--steps=3000") as cluster:
        listed = f"--workers={','.join(f'127.0.0.1:{port}' for port in free_ports(2))}"

        def worker(index):
            return cluster.start("train", listed, f"--worker={index}", name=f"worker-{index}")

        with cluster.braked():
            others, first = [cluster.start(role) for role in ("replay", "collect", "eval")], worker(0)
            waiting = cluster.wait_for_words(first, "waiting for worker 1")
            second = worker(1)
            cluster.wait_until(lambda: board_entry(cluster, second).get("train_steps"), "shared updates")
            status = json.loads(distrl_status(cluster.address, "--json").stdout)
            second.send(signal.SIGKILL)
            lost = cluster.wait_for_words(first, "starts over")
            replacement = worker(1)
            cluster.wait_for_words(first, "resuming main")
        cluster.wait()
        yield types.SimpleNamespace(**locals())


@pytest.mark.slow
class TestByHand:
    def test_the_wait_for_a_worker_and_its_loss_name_it(self, run):
        assert "waiting for worker 1 at 127.0.0.1:" in run.waiting
        assert "worker 1 at 127.0.0.1:" in run.lost

    def test_the_status_has_each_worker_with_its_device(self, run):
        devices = {role["name"]: role["device"] for role in run.status["roles"] if role["role"] == "train"}
        assert devices == {"train": "CPU", "train-worker-1": "CPU"}

    def test_all_go_back_to_the_last_checkpoint_and_the_run_finishes(self, run):
        assert [process.exit_code for process in (run.first, run.replacement, *run.others)] == [0] * 5
        assert (run.first.summary["status"], run.first.summary["return_mean"]) == ("finished", 10)
        assert rises(run.first.train_rows)

    def test_only_the_first_saves(self, run):
        assert not run.replacement.root.exists()


@pytest.mark.slow
def test_a_local_run_outlives_its_first_worker_stops_saved_and_resumes_with_another_number(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN, "Experiment.save_period = 100_000"), "--steps=3000") as cluster:
        with cluster.braked():
            run = cluster.run(*as_flags("Runtime.learner_workers = 2"))

            def has_trained_in(generation):
                return any(row["train_steps"] and row["generation"] >= generation for row in run.train_rows)

            cluster.wait_until(lambda: has_trained_in(1), "an update")
            run.role("train").kill()
            cluster.wait_until(lambda: has_trained_in(2), "an update after the restart")
            run.send(signal.SIGINT)
            cluster.wait()
        stopped = run.summary
        assert "train-worker-1 exited" not in run.output  # It has started over by itself.
        assert (run.exit_code, stopped["status"]) == (130, "interrupted")
        resumed = cluster.run()
        cluster.wait()
        assert f"from {stopped['env_steps']:,} steps" in resumed.output
        assert (resumed.exit_code, resumed.summary["return_mean"]) == (0, 10)


@pytest.mark.slow
def test_workers_that_each_list_themselves_first_say_so_and_can_be_stopped(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN)) as cluster:
        a, b = (f"127.0.0.1:{port}" for port in free_ports(2))
        cluster.start("replay"), cluster.start("collect")
        workers = [
            cluster.start("train", f"--workers={listed}", "--worker=0", name=f"worker-{index}")
            for index, listed in enumerate([f"{a},{b}", f"{b},{a}"])
        ]
        assert "the same --workers in the same order" in cluster.wait_for_words(workers[0], "have not joined")
        workers[0].send(signal.SIGTERM)
        cluster.wait_until(lambda: workers[0].exit_code is not None, "its exit")
        assert workers[0].exit_code == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--worker=1"], "--workers is missing"),
        (["--workers=a:1,a:2"], "--worker is missing"),
        (["--workers=a:1,a:2", "--worker=2"], "from 0 to 1"),
        (["--workers=a:1,a:1", "--worker=0"], "names a:1 twice"),
    ],
)
def test_flags_that_name_no_worker_are_refused(make_cluster, flags, words):
    with make_cluster(*as_flags(*SMALL_DQN)) as cluster:
        process = cluster.start("train", *flags)
        cluster.wait()
        assert (process.exit_code, words in process.output) == (2, True)


def test_a_gpu_that_was_asked_for_and_is_missing_ends_the_run(make_cluster):
    with make_cluster(*as_flags(*SMALL_DQN, "Runtime.learner_gpus = 1")) as cluster:
        run = cluster.run(variables={"CUDA_VISIBLE_DEVICES": ""})
        cluster.wait()
        assert run.exit_code == 2
        assert "Runtime.learner_gpus is 1, but TensorFlow finds none" in run.output
