"""The ways in which `distrl run` is cut short."""

import re
import signal
import time
import types

import numpy as np
import pytest

from distrl.saving.checkpoints import Checkpoints
from tests.faults.envs import set_fault
from tests.faults.helpers import EXIT_SECONDS, faulty_dqn, seconds_to_exit

pytestmark = pytest.mark.slow


def newest_checkpoint(run):
    return Checkpoints(run.root, "main").latest(pytest.fail)


def start_training(cluster):
    run = cluster.run()
    cluster.wait_until(lambda: any(row["train_steps"] for row in run.eval_rows), "an eval of trained weights")
    return run


@pytest.fixture(scope="module")
def cluster(make_cluster):
    with make_cluster(*faulty_dqn("Experiment.eval_period = 50")) as cluster, cluster.braked():
        yield cluster


@pytest.fixture(scope="module")
def impatient(cluster):
    """Ctrl-C twice, while a hung env holds up the first, and just after the learner has died."""
    run = start_training(cluster)
    set_fault(cluster, "hang")
    cluster.wait_for_words(run, r"[1-9]\d* steps \(")
    run.role("train").kill()
    run.send(signal.SIGINT)
    time.sleep(0.3)  # Two signals that are pending at once arrive as one.
    run.send(signal.SIGINT)
    seconds = seconds_to_exit(cluster, run)
    set_fault(cluster, None)
    return types.SimpleNamespace(run=run, seconds=seconds, summary=run.summary)


@pytest.fixture(scope="module")
def orphaned(cluster, impatient):
    """The same run resumes, and its supervisor is killed while the server and the learner are frozen."""
    run = cluster.run()
    cluster.wait_until(lambda: any(r["generation"] == 2 and r["train_steps"] for r in run.train_rows), "training")
    for name in ("replay", "train"):
        run.role(name).suspend()
    run.send(signal.SIGKILL)
    cluster.wait_until(lambda: not run.survivors, "the roles to leave", EXIT_SECONDS)
    return run


def test_a_second_ctrl_c_ends_every_process(impatient):
    assert (impatient.run.exit_code, impatient.run.survivors) == (130, [])
    assert impatient.seconds < EXIT_SECONDS


def test_the_summary_has_the_progress_of_a_learner_that_could_not_write_one(impatient):
    assert impatient.summary["status"] == "interrupted"
    assert impatient.summary["env_steps"] > 0


def test_frozen_roles_save_and_leave_when_their_supervisor_is_killed(orphaned):
    assert orphaned.summary["status"] == "interrupted"
    assert newest_checkpoint(orphaned).clock.env_steps == orphaned.summary["env_steps"] > 0


def test_ctrl_c_is_a_failure_if_the_learner_cannot_save(make_cluster):
    with make_cluster(*faulty_dqn("Experiment.eval_period = 50")) as cluster, cluster.braked():
        run = start_training(cluster)
        run.role("train").suspend()  # Or it could make the folder again in between.
        (folder := run.root / "train" / "checkpoints").rename(run.root / "moved")
        folder.write_text("in the way")
        run.send(signal.SIGINT)
        cluster.wait(run)
    assert (run.exit_code, run.summary["status"]) == (1, "failed"), run.output
    assert "Could not save" in run.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("reward", "bindings", "cause"),
    [
        ("3e38", ["Experiment.max_loss = None"], "(NaN or infinite|no longer finite)"),
        # The budget runs out long before the patience does.
        (
            "1e9",
            ["Experiment.max_loss = 1e3", "Experiment.max_loss_patience = 400", "Experiment.max_env_steps = 800"],
            "above Experiment.max_loss, 1000, for 400 updates",
        ),
    ],
    ids=["not finite", "above the limit"],
)
def test_a_diverged_run_exits_with_three_and_neither_saves_nor_publishes_bad_weights(
    make_cluster, reward, bindings, cause
):
    with make_cluster(*faulty_dqn(*bindings)) as cluster:
        set_fault(cluster, reward)
        run = cluster.run()
        cluster.wait()
        assert (run.exit_code, run.summary["status"], run.survivors) == (3, "diverged", []), cluster.logs()
    assert re.search(cause, run.output)
    assert "restart" not in run.output
    saved = newest_checkpoint(run)
    assert saved.clock.train_steps == 0
    assert all(np.isfinite(array).all() for array in saved.state.values())
    assert not any(row["train_steps"] for row in run.eval_rows)
    assert not (run.root / "policies").exists()
