"""Limits on costs: the control of the multipliers, the learners, and what counts as the best policy."""

import dataclasses
import json

import numpy as np
import pytest

import distrl
from benchmarks.constrained_envs import Choice, Effort, Two
from distrl.core.errors import ConfigError
from distrl.launch.local.display import result_words
from distrl.replay.messages import CollectReport
from distrl.roles.train.constraints import Multipliers
from distrl.tools import curves
from tests.outside.test_port import COUNTER, serving
from tests.problems.helpers import SMALL

ONE_PROCESS = distrl.Runtime(one_process=True, export_seconds=None)
QUICK = distrl.PPO(batch_size=512, minibatches=4, learning_rate=3e-3, gamma=0.5, hidden_sizes=[16])


def controlled(limit, respond, noise=0.0, periods=300):
    """Returns the cost in each period, of a policy that `respond(cost, multiplier)` moves."""
    control, rng, costs = Multipliers({"cost": limit}), np.random.default_rng(0), [3.0 * limit]
    for period in range(periods):
        total = 4 * costs[-1] * (1 + noise / 2 * rng.standard_normal())
        sums = {"collect/info/cost": total, "collect/info_share/cost": 4}
        control.add_episodes(CollectReport(400, 4, sums, {}))
        control.add_updates(150, period / periods)
        costs.append(respond(costs[-1], control.hyperparameters()["multiplier/cost"]))
    return np.array(costs) / limit


@pytest.mark.parametrize("limit", [0.001, 25, 1e6])
@pytest.mark.parametrize("needed", [0.1, 10])
def test_the_control_settles_just_below_the_limit_without_oscillating(limit, needed):
    def drifting(cost, multiplier):  # As under a policy gradient, where an integral alone swings for ever.
        return max(0.0, cost + 0.1 * limit * (needed - multiplier) / (needed + multiplier))

    def following(cost, multiplier):
        return cost + 0.3 * (min(3, (needed / max(multiplier, 1e-9)) ** 2) * limit - cost)

    for respond in (drifting, following):
        np.testing.assert_allclose(controlled(limit, respond)[-100:], 0.98, atol=0.015)
        assert controlled(limit, respond, noise=0.3)[-100:].mean() == pytest.approx(0.98, abs=0.05)


def test_a_limit_that_does_not_bind_has_no_weight():
    control = Multipliers({"cost": 10})
    for _ in range(40):
        control.add_episodes(CollectReport(100, 1, {"collect/info/cost": 1, "collect/info_share/cost": 1}, {}))
        control.add_updates(150, 0)
    assert control.hyperparameters() == {"multiplier/cost": pytest.approx(0, abs=1e-9)}


@pytest.mark.slow
def test_ppo_keeps_a_limit_near_the_optimum_and_resumes_and_shows_it(tmp_path):
    fields = {"constraints": Choice.limits, "root_dir": tmp_path, "runtime": ONE_PROCESS, "eval_period": 10_000}
    distrl.train(Choice, QUICK, steps=2_000, **fields)
    summary = distrl.train(Choice, QUICK, steps=100_000, **fields)
    assert summary["return_mean"] > 0.9 * Choice.best
    assert summary["costs"]["cost"] < 1.05 * summary["limits"]["cost"]
    curve, limit = curves.read_run(tmp_path).costs["cost"]
    assert curve.values[curve.steps == summary["best"]["env_steps"]] <= 20
    assert (curve.values[-1], limit) == (summary["costs"]["cost"], 20)
    row = json.loads((tmp_path / "train/metrics.jsonl").read_text().splitlines()[-3])
    assert {"collect/info/cost", "limit/cost", "hyperparameters/multiplier/cost"} <= row.keys()


def test_a_policy_over_its_limit_is_not_the_best_and_meets_no_target(tmp_path):
    fields = {"constraints": {"cost": -1}, "stop_at_return": -100, "eval_period": 1000, "runtime": ONE_PROCESS}
    summary = distrl.train(Effort, QUICK, steps=4000, root_dir=tmp_path, **fields)
    assert (summary["env_steps"] >= 4000, summary["keeps_limits"], summary["any_kept_limits"]) == (True, False, False)
    assert "No policy has kept the limits" in result_words(tmp_path, summary)
    with pytest.raises(ConfigError, match="no checkpoint 'best'"):
        distrl.load_policy(tmp_path, checkpoint="best")


@pytest.mark.slow
def test_a_cost_that_is_never_reported_is_an_error_on_a_resume_too(tmp_path):
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"has not reported info\['costs'\]"):
            distrl.train(Effort, QUICK, constraints={"costs": 1}, root_dir=tmp_path, runtime=ONE_PROCESS)


@pytest.mark.slow
def test_a_cost_that_is_nan_or_that_evals_env_lacks_is_an_error(tmp_path):
    class Faulty(Effort):
        def __init__(self, costs):
            self.trade = lambda price, action: (0, costs)

    fields = {"constraints": {"cost": 1}, "runtime": ONE_PROCESS, "steps": 2000}
    with pytest.raises(distrl.RunError, match="cost that is NaN"):
        distrl.train(lambda: Faulty({"cost": np.nan}), QUICK, root_dir=tmp_path / "nan", **fields)
    with pytest.raises(ConfigError, match="Eval's env has not reported"):
        distrl.train(Effort, QUICK, eval_env=lambda: Faulty({}), root_dir=tmp_path / "eval", **fields)


def test_a_client_is_told_of_a_cost_that_is_no_number():
    with serving(its_spaces=dataclasses.replace(COUNTER, costs=("cost",))) as stored:
        stored.batch.info_names = ("cost",)
        with distrl.Client(stored.address) as client:
            client.start([0, 0, 0])
            for cost in ("3", np.nan):
                with pytest.raises(ValueError, match="must be a finite number"):
                    client.step([0, 0, 1], 0, info={"cost": cost})


def test_other_algorithms_refuse_limits():
    with pytest.raises(ConfigError, match="DQN cannot keep limits"):
        distrl.train(Choice, distrl.DQN(), constraints={"cost": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        distrl.PPO(batch_size=256, lstm_size=4, epochs=1, minibatches=2),
        distrl.SAC(**SMALL, warmup_steps=600, n_step=3, recurrent_core=distrl.networks.GRU(4)),
    ],
)
def test_a_policy_with_a_memory_goes_on_under_two_limits_from_a_run_without_any(tmp_path, algorithm):
    fields = {"steps": 800, "num_envs": 2, "runtime": ONE_PROCESS}
    distrl.train(Two, algorithm, root_dir=tmp_path / "free", **fields)
    fields |= {"constraints": Two.limits}
    with pytest.raises(ConfigError, match="another setup"):
        distrl.train(Two, algorithm, root_dir=tmp_path / "free", **fields)
    policies = distrl.Policies(start_from={"main": str(tmp_path / "free")})
    assert distrl.train(Two, algorithm, root_dir=tmp_path / "next", policies=policies, **fields)["costs"].keys() == {
        "heat",
        "wear",
    }
