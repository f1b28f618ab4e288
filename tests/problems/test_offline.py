"""BC and IQL, and the runs that start from them or from demonstrations."""

import json
import sys
import threading

import numpy as np
import pytest

import distrl
from distrl import testing
from distrl.acting.trained import TrainedPolicy, find_checkpoint
from distrl.algorithms.iql import advantage_weights, expectile_loss
from distrl.networks import TensorFlowOps
from distrl.roles.train.demonstrations import DatasetReader
from distrl.roles.train.policy_state import PolicyState
from distrl.testing.bench import Bench
from tests.library.helpers import command
from tests.population.helpers import spec_of
from tests.problems.helpers import SMALL, Steer, as_minari, play

pytestmark = pytest.mark.slow

ENV = "problems.helpers:Steer"
POSITIONS = np.float32([[-0.5], [0.0], [0.7]])


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    return as_minari(tmp_path_factory.mktemp("data") / "expert-v0", Steer, play(Steer(), lambda x: 2 * x, 300))


def rows_in(root, role):
    return [json.loads(line) for line in (root / role / "metrics.jsonl").read_text().splitlines()]


def test_iqls_maths():
    np.testing.assert_allclose(expectile_loss(TensorFlowOps(), np.float32([2, -2]), 0.7), [2.8, 1.2], rtol=1e-6)
    weights = np.exp([-1, 1]) / np.cosh(1)
    for scale in (1e-3, 1e3):
        np.testing.assert_allclose(
            advantage_weights(TensorFlowOps(), np.float32([3, 7]) * scale, 1.0), weights, rtol=1e-4
        )


@pytest.mark.parametrize("kind", [distrl.BC, distrl.IQL])
def test_they_mask_and_resume(kind):
    testing.check_masks(kind(**SMALL))
    testing.check_resumption(kind(**SMALL))


def test_iql_bootstraps_as_it_should():
    testing.check_boundaries(
        distrl.IQL(hidden_sizes=(16,), batch_size=32, fused_updates=8, learning_rate=0.01, tau=0.2)
    )


def test_iql_finds_the_best_action_in_random_data():
    bench = Bench(distrl.IQL(hidden_sizes=(32, 32), gamma=0.5, learning_rate=3e-3, fused_updates=20), Steer, 64)
    items = bench.collect()
    for _ in range(40):
        bench.update(items)
    assert np.abs(TrainedPolicy(bench.policy, bench.weights()).act_batch(POSITIONS) - 2 * POSITIONS).mean() < 0.3


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Experiment.algorithm = @BC()"], "Experiment.dataset is not set, and BC learns from nothing else"),
        (["Experiment.algorithm = @PPO()", "Experiment.dataset = 'x'"], "PPO would not read it"),
        (["Experiment.algorithm = @SAC()", "SAC.demonstrations = 1"], "leaves no part of a batch"),
        (["Experiment.algorithm = @IQL()", "Experiment.dataset = 'x'", "Experiment.prefill = 'x'"], "IQL is offline"),
    ],
)
def test_settings_that_cannot_work_are_refused(bindings, words):
    with pytest.raises(distrl.ConfigError, match=words):
        spec_of(ENV, *bindings)


def state_of(root, *bindings):
    run_spec = spec_of(ENV, *bindings)
    return PolicyState(run_spec, run_spec.policies["main"], root)


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        (
            "PPO",
            "PPO.activation = 'relu'; PPO.normalize_observations = 'running'; PPO.bounded_mean = True",
        ),
        ("SAC", "SAC.normalize_observations = 'running'; SAC.hidden_sizes = [16]"),
    ],
)
def test_a_cloned_actor_starts_another_algorithm_and_waits_for_its_critic(name, needed, expert, tmp_path):
    cloned = state_of(
        tmp_path / "bc", "Experiment.algorithm = @BC()", "BC.hidden_sizes = [16]", f"Experiment.dataset = {expert!r}"
    )
    reader = DatasetReader(cloned, cloned.dataset, threading.Event())
    while not (batch := reader.poll()):
        pass
    cloned.learner.update(batch.items, cloned.clock, cloned.hyperparameters())
    cloned.save()
    expected = TrainedPolicy(cloned.spec.policy, cloned.weights()).act_batch(POSITIONS)
    start = [f"Experiment.algorithm = @{name}()", f"Policies.start_from = {{'main': {str(tmp_path / 'bc')!r}}}"]
    with pytest.raises(distrl.ConfigError) as refusal:
        state_of(tmp_path / "next", *start)
    assert str(refusal.value).splitlines()[1:] == needed.split("; ")
    state = state_of(
        tmp_path / "next", *start, *needed.split("; "), f"{name}.actor_delay = 10", f"{name}.batch_size = 64"
    )
    np.testing.assert_allclose(
        TrainedPolicy(state.spec.policy, state.weights()).act_batch(POSITIONS), expected, atol=1e-6
    )
    bench = Bench(state.algorithm, Steer)
    bench.learner = state.learner
    for bench.clock.env_steps, moved in ((0, {"critic"}), (10, {"actor", "critic"})):
        before = bench.weights()
        bench.train(1)
        assert {
            x.partition("/")[0] for x in before if "kernel" in x and (before[x] != bench.weights()[x]).any()
        } == moved


def test_a_run_without_an_env_counts_updates_picks_its_best_and_can_go_on_with_one(expert, tmp_path):
    flags = [
        "--gin_file=bc",
        f"--dataset={expert}",
        "--gin_param=BC.hidden_sizes=[32]",
        "--gin_param=Experiment.eval_period=200",
    ]
    run = [sys.executable, "-c", "from distrl.cli.main import main; main()", "run", "--root_dir=run", *flags]
    command(tmp_path, *run, "--steps=1000", "--gin_param=BC.capacity=400")
    root = tmp_path / "run"
    assert sorted(path.stem for path in (root / "logs").glob("*.log")) == ["replay", "train"]
    assert "streams" in (root / "logs" / "train.log").read_text()
    rows = [row for row in rows_in(root, "train") if "held_out/loss" in row]
    assert all(row["env_steps"] == row["train_steps"] for row in rows)
    assert (
        find_checkpoint(root, None, "best")[1].clock.train_steps
        == min(rows, key=lambda row: row["held_out/loss"])["train_steps"]
    )
    np.testing.assert_allclose(
        distrl.load_policy(root, checkpoint="best").act_batch(POSITIONS), 2 * POSITIONS, atol=0.25
    )
    command(tmp_path, *run, "--steps=1500", "--env=tests.problems.helpers:Steer")
    assert rows_in(root, "eval")[0]["env_steps"] >= 1000
    assert rows_in(root, "eval")[-1]["return_mean"] > -1


def test_demonstrations_are_a_fixed_share_of_each_batch(expert, tmp_path):
    class Counting(distrl.SAC):
        def learner(self, policy, seed):
            learner = super().learner(policy, seed)
            update = learner.update

            def counting(items, *rest):
                is_expert = np.isclose(items.action, items.observation)[..., 0] | (items.step_type == 2)
                result = update(items, *rest)
                return result._replace(metrics=result.metrics | {"share": is_expert[:, :-1].all(1).mean()})

            learner.update = counting
            return learner

    algorithm = Counting(**SMALL, sequence_length=8, warmup_steps=100, demonstrations=0.25, prioritized=0.25)
    summary = distrl.train(Steer, algorithm, dataset=expert, steps=1000, root_dir=tmp_path)
    assert {row["share"] for row in rows_in(tmp_path, "train") if "share" in row} == {0.25}
    assert summary["train_steps"] == pytest.approx(900, rel=0.1)
