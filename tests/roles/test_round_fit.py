"""How an on-policy learner keeps up with any number of collectors."""

import statistics

import pytest

from distrl.roles.train.batches import CollectorSize, Fit, fit
from tests.cluster import as_flags

SMALL = ("Experiment.env = 'CartPole-v1'", "Experiment.eval_episodes = 1")


@pytest.mark.parametrize(
    ("count", "can_idle", "expected"),
    [
        (1, True, Fit(0, 32)),
        (2, True, Fit(0, 32)),
        (4, True, Fit(4, 32)),
        (64, True, Fit(1, 64)),
        (4, False, Fit(0, 64)),
    ],
)
def test_rounds_shrink_before_batches_grow(count, can_idle, expected):
    assert fit([CollectorSize(16, 1, can_idle)] * count, 32, 10**6) == expected


def test_a_batch_grows_only_as_far_as_memory_allows():
    assert fit([CollectorSize(16, 1, False)] * 100, 32, 200) == Fit(0, 128)


def run_with(make_cluster, preset, *bindings):
    flags = (f"--gin_file={preset}", "--steps=60000", "--num_collectors=4", *as_flags(*SMALL, *bindings))
    with make_cluster(*flags) as cluster:
        run = cluster.run()
        cluster.wait()
        assert run.exit_code == 0, run.output
        return run


@pytest.mark.slow
def test_ppo_keeps_its_lag_near_one_and_says_how(make_cluster):
    run = run_with(make_cluster, "ppo.gin", "Experiment.num_envs = 64")
    assert "with 4 collectors, main uses 4 of each one's envs and batches of 2,048 steps" in run.output
    assert statistics.median([row["policy/lag"] for row in run.train_rows if "policy/lag" in row][-2:]) < 2


@pytest.mark.slow
def test_a_batch_size_that_was_given_holds_with_a_warning(make_cluster):
    run = run_with(make_cluster, "ppo.gin", "PPO.batch_size = 1024", "PPO.epochs = 1")
    assert "batches of 1,024 steps, main will train on steps that are about" in run.output
    assert "of each one's envs" not in run.output


@pytest.mark.slow
def test_impalas_collectors_outrun_a_slow_learner(make_cluster):
    last = run_with(make_cluster, "impala.gin", "IMPALA.hidden_sizes = [512, 512]").train_rows[-1]
    assert last["collect/env_steps"] > 1.5 * last["env_steps"]
