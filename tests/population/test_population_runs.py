"""Population-based training. Runs with several learners have real processes."""

import json
import math
import signal
import types

import numpy as np
import pytest

import distrl
from distrl.saving.checkpoints import Checkpoints, default_policy
from tests.cluster import as_flags
from tests.in_process import run_in_process
from tests.population.helpers import SMALL_PPO

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]  # The stress run starts its roles three times.

MEMBERS = [f"main_{index}" for index in range(4)]
POPULATION = (*SMALL_PPO, "Policies.population = @PBT()", "PBT.min_episodes = 1", "Experiment.eval_period = 2000")


def lineage(run, name):
    path = run.root / "train" / "lineage" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture(scope="module")
def stressed(make_cluster):
    """Half of the members are replaced every three batches, while a learner and the server are killed."""
    stress = (
        "PBT.period = 192",
        "PBT.replaced_share = 0.5",
        "PBT.ranges = {'learning_rate': (1e-4, 0.1), 'gamma': (0, 1)}",
    )
    flags = as_flags(*POPULATION, *stress, "Experiment.env = 'tests.toy_envs:Dial-v0'")
    with make_cluster(*flags, "--num_learners=2") as cluster:
        run = cluster.run()
        cluster.wait_until(lambda: len(lineage(run, "main_0")) > 3, "a few clones")
        early = lineage(run, "main_0")
        for role in ("train", "replay"):
            run.role(role).kill()
        cluster.wait_until(lambda: sum(len(lineage(run, name)) - 1 for name in MEMBERS) >= 100, "100 clones", 300)
        run.send(signal.SIGINT)
        cluster.wait()
        ending = cluster.run("--steps=1")
        cluster.wait()
    return types.SimpleNamespace(run=run, ending=ending, early=early, logs=cluster.logs())


def test_a_hundred_swaps_cause_no_crash_and_no_nan(stressed):
    run = stressed.run
    assert (run.exit_code, stressed.ending.exit_code) == (130, 0), stressed.logs
    assert run.output.count("; restart ") == 2
    assert sum(event["event"] == "clone" for name in MEMBERS for event in lineage(run, name)) >= 100
    for name in MEMBERS:
        assert all(np.isfinite(array).all() for array in Checkpoints(run.root, name).latest().state.values())
        rows = [row for row in run.train_rows if row["policy"] == name]
        assert all(math.isfinite(value) for row in rows for value in row.values() if not isinstance(value, str))
    assert max(row.get("train/empty_batches", 0) for row in run.train_rows) > 0
    assert all(event["event"] != "diverged" for name in MEMBERS for event in lineage(run, name))


def test_the_lineage_survives_restarts_and_matches_the_metrics(stressed):
    assert lineage(stressed.run, "main_0")[: len(stressed.early)] == stressed.early
    for name in MEMBERS:
        events, row = lineage(stressed.run, name), [r for r in stressed.run.train_rows if r["policy"] == name][-1]
        assert [event["generation"] for event in events] == sorted({event["generation"] for event in events})
        assert row["hyperparameters/learning_rate"] == events[-1]["hyperparameters"]["learning_rate"]


def test_the_summary_has_every_learners_members_and_the_best_is_the_default(stressed):
    summary = stressed.run.summary
    returns = {name: summary["policies"][name]["return_mean"] for name in MEMBERS}
    assert (summary["status"], summary["return_mean"]) == ("finished", max(returns.values()))
    best = default_policy(stressed.run.root)
    assert returns[best] == summary["return_mean"]
    default, named = distrl.load_policy(stressed.run.root), distrl.load_policy(stressed.run.root, best)
    assert default.value(np.float32([1])) == named.value(np.float32([1]))


def test_one_member_that_reaches_the_return_ends_the_run_and_other_policies_are_refused_its_folder(tmp_path):
    rates = ("PBT.ranges = {'learning_rate': (0, 0.01)}", "PBT.initial = {'learning_rate': [0, 0.01]}")
    target = ("PBT.size = 2", "PBT.replaced_share = 0", "Experiment.stop_at_return = -3")
    bindings = (*POPULATION, *rates, *target, "Experiment.env = 'tests.toy_envs:Dial-v0'")
    run = run_in_process(tmp_path, *bindings)
    assert run.summary["policies"]["main_0"]["return_mean"] < -3 <= run.summary["return_mean"]
    assert default_policy(run.root) == "main_1"
    with pytest.raises(distrl.ConfigError, match="holds checkpoints of main_0, main_1"):
        run_in_process(tmp_path, *bindings, "Policies.population = None")


def test_a_population_in_which_every_member_diverges_ends_as_diverged(make_cluster):
    hopeless = ("Experiment.max_loss = 1e-9", "Experiment.max_loss_patience = 1", "PBT.ranges = {'gamma': (0, 1)}")
    flags = as_flags(*POPULATION, *hopeless, "PBT.size = 2", "Experiment.env = 'tests.toy_envs:Dial-v0'")
    with make_cluster(*flags, "--num_learners=2") as cluster:
        run = cluster.run()
        cluster.wait()
    assert (run.exit_code, run.summary["status"]) == (3, "diverged"), cluster.logs()
