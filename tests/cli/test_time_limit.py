"""`distrl run` of SAC on an env's own vector version, with a time limit and no step limit."""

import numpy as np
import pytest

import distrl
from tests.cluster import as_flags, play_saved_model

pytestmark = pytest.mark.slow

SECONDS = 3


@pytest.fixture(scope="module")
def cluster(make_cluster):
    bindings = (
        "Experiment.algorithm = @SAC()",
        "Experiment.vectorization = 'native'",
        "Experiment.num_envs = 3",
        "Experiment.max_env_steps = None",
        "SAC.hidden_sizes = [16]",
        "SAC.batch_size = 32",
        "SAC.warmup_steps = 64",
    )
    flags = ("--env=tests.toy_envs:Dial-v0", f"--gin_param=Experiment.max_seconds={SECONDS}", *as_flags(*bindings))
    with make_cluster(*flags) as cluster:
        cluster.run()
        cluster.wait()
    return cluster


@pytest.fixture(scope="module")
def run(cluster):
    return cluster.processes[0]


def test_the_time_limit_finishes_the_run(run):
    assert run.exit_code == 0, run.output
    assert run.summary["status"] == "finished"
    assert run.summary["seconds"] >= SECONDS
    assert run.eval_rows[-1]["final"]


def test_the_collector_steps_the_vector_version(cluster, run):
    assert cluster.journal("vector_size") == [3]
    assert run.summary["env_steps"] > 0  # Even if the first update has outlasted the limit.


def test_exported_continuous_actions_are_in_the_envs_own_range(run):
    observations = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
    exported = play_saved_model(run.root / "policies" / "main" / "greedy", observations.tolist())["actions"]
    policy = distrl.load_policy(run.root)
    actions = np.array([policy.act(observation) for observation in observations])
    assert (actions.shape, actions.dtype) == ((5, 1), np.float32)
    assert np.all((actions >= 10) & (actions <= 20))
    np.testing.assert_allclose(exported, actions, rtol=1e-5)


def test_a_policy_with_a_separate_critic_has_a_value(run):
    assert np.isfinite(distrl.load_policy(run.root).value([1.0]))
