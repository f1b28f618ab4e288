"""The scripts of `distrl slurm` on a real Slurm."""

import re

import psutil
import pytest

from distrl.gateway import keys
from distrl.saving.checkpoints import Checkpoints
from tests import toy_envs
from tests.cluster import SMALL_DQN, Results, as_flags
from tests.slurm import daemons

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not daemons.is_available(), reason="needs root, and Debian's slurm-wlm and munge"),
]

HOSTILE = """it's "$(touch pwned)" `id` #1 \\ 100%j"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with daemons.Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.environment[toy_envs.FOLDER_VARIABLE] = str(slurm.folder)
        yield slurm


@pytest.fixture
def slurm(running):
    """The envs crawl until a test takes off their brake."""
    (running.folder / toy_envs.BRAKE).touch()
    yield running
    running.cancel_all()


def small(slurm, name, *flags):
    """Returns the script of a short run, and its results."""
    bindings = as_flags(*SMALL_DQN, "DQN.warmup_steps = 100")
    return slurm.script(*bindings, "--steps=4000", f"--name={name}", *flags), Results(slurm.folder / "runs" / name)


def wait_for_training(slurm, job, beyond=0):
    """Waits until the job's output shows more steps than `beyond`."""

    def steps():
        return [int(count.replace(",", "")) for count in re.findall(r"(?m)^([\d,]+) steps \(", slurm.output(job))]

    slurm.wait_until(lambda: max(steps(), default=0) > beyond, "training")


def process_of(results, *words):
    """Returns the process of one of this run's roles."""
    for process in psutil.process_iter(["cmdline"]):
        if {*words, f"--root_dir={results.root}"} <= set(process.info["cmdline"] or ()):
            return process
    return None


def requeued_summary(slurm, job, results, restarts):
    """Waits until the job is back in the queue, and returns what its run has saved."""
    slurm.wait_until(lambda: slurm.field(job, "Restarts") == str(restarts), "the requeue")
    slurm.wait_until(lambda: slurm.field(job, "JobState") != "COMPLETING", "the save")
    return results.summary


def test_a_run_on_two_nodes_outlives_a_crash_and_its_time_limit_and_finishes(slurm):
    script, results = small(slurm, HOSTILE, "--num_nodes=2", "--num_shards=2", "--time=10")
    job = slurm.submit(script)
    assert slurm.call("squeue", "-h", "-j", job, "-o", "%j") == HOSTILE
    wait_for_training(slurm, job)
    collector = process_of(results, "distrl-collect")
    server = process_of(results, "distrl-replay")
    assert collector.environ()["SLURMD_NODENAME"] != server.environ()["SLURMD_NODENAME"]
    assert collector.environ()[keys.VARIABLE] == server.environ()[keys.VARIABLE]
    collector.kill()
    slurm.wait_until(lambda: "collect-0 was ended by SIGKILL; restart 1" in slurm.output(job), "the restart")

    slurm.call("scontrol", "hold", job)  # Once it is back in the queue.
    slurm.call("scancel", "--signal=TERM", job)  # As the script's --signal does.
    saved = requeued_summary(slurm, job, results, restarts=1)
    assert (saved["status"], saved["env_steps"] > 0) == ("interrupted", True)

    (slurm.folder / toy_envs.BRAKE).unlink()
    slurm.call("scontrol", "release", job)
    assert slurm.wait_for_the_end(job) == ("COMPLETED", 0)
    assert (results.summary["status"], results.summary["env_steps"] >= 4000) == ("finished", True)
    assert re.search(
        f"(?s)restart 1.*Requeueing.*Resuming .* from {saved['env_steps']:,} .*Finished", slurm.output(job)
    )
    assert not [*slurm.folder.rglob("pwned"), *results.root.glob(".slurm-*")]


def test_a_preempted_run_saves_and_resumes_and_a_cancelled_one_saves_and_ends(slurm):
    script, results = small(slurm, "preempted", "--steps=1e6")
    job = slurm.submit(script, "--nodelist=a")
    wait_for_training(slurm, job)
    urgent = slurm.submit("#!/bin/sh\nsleep 300", "--partition=urgent", "--nodelist=a", "--exclusive")
    saved = requeued_summary(slurm, job, results, restarts=1)
    assert (saved["status"], saved["env_steps"] > 0) == ("interrupted", True)

    slurm.call("scancel", urgent)
    wait_for_training(slurm, job, beyond=saved["env_steps"])
    slurm.call("scancel", job)
    assert slurm.wait_for_the_end(job)[0] == "CANCELLED"
    assert (results.summary["status"], results.summary["env_steps"] > saved["env_steps"]) == ("interrupted", True)
    assert slurm.field(job, "Restarts") == "1"
    assert not process_of(results)


def test_a_job_whose_time_is_up_before_it_trains_is_not_requeued(slurm):
    script, results = small(slurm, "short")
    job = slurm.submit(script)
    slurm.wait_until((results.root / "logs" / "train.log").exists, "the start")
    slurm.call("scancel", "--signal=TERM", job)
    assert slurm.wait_for_the_end(job) == ("FAILED", 1)
    assert "Give it more --time" in slurm.output(job)


def test_a_bad_env_on_another_node_ends_the_job_with_2(slurm):
    script, _ = small(slurm, "bad", "--num_nodes=2", *as_flags("Experiment.num_eval_envs = 0"))
    job = slurm.submit(script.replace("Sign-v0", "Nothing-v0"))
    assert slurm.wait_for_the_end(job) == ("FAILED", 2)
    assert "Nothing" in slurm.output(job)


def test_a_role_that_keeps_failing_on_another_node_ends_the_job_with_1_and_a_save(slurm):
    script, results = small(slurm, "failing", "--num_nodes=2", *as_flags("Runtime.max_restarts = 0"))
    job = slurm.submit(script)
    wait_for_training(slurm, job)
    process_of(results, "distrl-collect").kill()
    assert slurm.wait_for_the_end(job) == ("FAILED", 1)
    assert results.summary["status"] == "failed"
    assert int(Checkpoints(results.root, "main").paths()[0].stem) == results.summary["env_steps"] > 0


def test_only_the_learners_node_is_given_gpus(slurm):
    script, results = small(slurm, "gpus", "--num_nodes=2", "--num_gpus=1")
    job = slurm.submit(script)
    commands = ("distrl-train", "distrl-replay", "distrl-collect")
    seen = [slurm.wait_until(lambda x=x: process_of(results, x), x).environ() for x in commands]
    assert [one.get("CUDA_VISIBLE_DEVICES") for one in seen] == ["0", "", ""]
    assert [one["SLURMD_NODENAME"] == "c" for one in seen] == [True, True, False]
    # The GPU is not real, and the learner says so.
    assert slurm.wait_for_the_end(job) == ("FAILED", 2)
    assert "Runtime.learner_gpus is 1" in slurm.output(job)
