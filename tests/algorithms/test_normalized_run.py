"""A run of three collectors on observations far from zero, stopped and resumed."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distrl
from distrl.core.lazy import tf
from distrl.core.types import TimeStep
from distrl.saving.checkpoints import Checkpoints
from tests.cluster import as_flags

pytestmark = pytest.mark.slow

LEVELS = (998.0, 1002.0, 1003.0)


class Levels(gymnasium.Env):
    """Shows each of `LEVELS` once, and pays for telling the first from the others. Eval sees outliers first."""

    observation_space = spaces.Dict(level=spaces.Box(-np.inf, np.inf, (1,)), mission=spaces.Text(5))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        reward, self._steps = float(action == (self._steps > 0)), self._steps + 1
        return self._observe(), reward, self._steps == len(LEVELS), False, {}

    def _observe(self):
        is_outlier = self._steps == 0 and any("distrl-eval" in word for word in sys.argv)
        return {"level": [990.0 if is_outlier else (*LEVELS, 1e6)[self._steps]], "mission": "go"}


gymnasium.register("Levels-v0", Levels)
BINDINGS = [f"Experiment.env = '{__name__}:Levels-v0'", "Experiment.num_envs = 2", "Experiment.eval_period = 200"]
BINDINGS += ["PPO.batch_size = 64", "PPO.sequence_length = 8", "PPO.epochs = 2", "PPO.minibatches = 2"]
BINDINGS += ["PPO.hidden_sizes = [8]", "PPO.learning_rate = 0.02", "PPO.gamma = 0.0", "PPO.max_policy_lag = 1000"]
BINDINGS += ["PPO.anneal = []"]  # Or later steps would count less.


@pytest.fixture(scope="module")
def run(make_cluster):
    with make_cluster("--gin_file=ppo.gin", *as_flags(*BINDINGS)) as cluster:
        for steps, collectors in ((960, 3), (1200, 1)):
            cluster.wait(process := cluster.run(f"--steps={steps}", f"--num_collectors={collectors}"))
            assert process.exit_code == 0, cluster.logs()
    return process


def test_the_statistics_are_those_of_the_collected_steps_across_a_restart(run):
    checkpoint = Checkpoints(run.root, "main").latest()
    count, *moments = (checkpoint.state[f"moments/observation/level/{key}"] for key in ("count", "mean", "variance"))
    assert count == run.summary["env_steps"] >= 1200
    np.testing.assert_allclose(np.ravel(moments), [np.mean(LEVELS), np.var(LEVELS)], rtol=1e-9)


def test_later_steps_count_less_as_the_learning_rate_anneals(tmp_path):
    distrl.run("ppo.gin", [*BINDINGS[:-1], "Experiment.max_env_steps = 1200"], tmp_path)
    count = Checkpoints(tmp_path, "main").latest().state["moments/observation/level/count"]
    assert count == pytest.approx(1200 / 3, rel=0.15)  # The mean of a square that falls from 1 to 0.


def test_eval_a_loaded_policy_and_the_export_choose_the_same_actions(run):
    policy, model = distrl.load_policy(run.root), tf.saved_model.load(str(run.root / "policies" / "main" / "greedy"))
    step = TimeStep(tf.zeros(3, tf.int32), tf.zeros(3), tf.ones(3), {"level": tf.constant(LEVELS)[:, None]})
    assert [policy.act({"level": level}) for level in LEVELS] == model.action(step, ()).action.numpy().tolist()
    assert [policy.act({"level": level}) for level in LEVELS] == [0, 1, 1]
    assert run.summary["return_mean"] == 3


def test_the_user_is_told_once_that_text_is_left_out(run):
    assert run.output.count("leaving out observation/mission") == 1
