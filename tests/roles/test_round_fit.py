"""How an on-policy learner keeps up with any number of collectors."""

import pytest

from distrl.roles.train.batches import CollectorSize, Fit, fit
from tests.in_process import run_in_process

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


def run_ppo(root, steps, *bindings):
    length = f"Experiment.max_env_steps = {steps}"
    return run_in_process(root, *SMALL, length, "PPO.epochs = 1", *bindings, gin_file="ppo.gin", num_collectors=4)


@pytest.mark.slow
def test_ppo_keeps_its_lag_near_one_and_says_how(tmp_path):
    run = run_ppo(tmp_path, 20_000, "Experiment.num_envs = 64")
    assert "with 4 collectors, main uses 4 of each one's envs and batches of 2,048 steps" in run.output
    assert run.learner.trainers["main"].log.lag < 2


@pytest.mark.slow
def test_a_batch_size_that_was_given_holds_with_a_warning(tmp_path):
    run = run_ppo(tmp_path, 1024, "PPO.batch_size = 1024")
    assert "batches of 1,024 steps, main will train on steps that are about" in run.output
    assert "or set it to None" in run.output
    assert "of each one's envs" not in run.output


@pytest.mark.slow
def test_impalas_collectors_outrun_a_slow_learner(tmp_path):
    """The learner gets one turn for each round of four collectors."""
    run = run_in_process(tmp_path, *SMALL, "Experiment.max_env_steps = 3000", gin_file="impala.gin", num_collectors=4)
    last = run.train_rows[-1]
    assert last["collect/env_steps"] > 1.5 * last["env_steps"]
