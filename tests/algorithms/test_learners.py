"""The built-in learners at boundaries, under masks, and on their schedules."""

import functools

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.dqn import DQN
from distrl.algorithms.impala import IMPALA
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.types import LAST
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.bench import CONTINUOUS, DISCRETE

SMALL = {
    "gamma": 0.9,
    "hidden_sizes": (16,),
    "learning_rate": 0.01,
    "sequence_length": 16,
    "normalize_observations": "off",
}
OFF_POLICY = SMALL | {"batch_size": 32, "fused_updates": 8, "n_step": 3}
ALGORITHMS = {
    "ppo": (PPO(**SMALL, batch_size=128, epochs=4, minibatches=2), DISCRETE),
    "impala": (IMPALA(**SMALL, batch_size=128), DISCRETE),
    "dqn": (DQN(**OFF_POLICY, target_update_period=20), DISCRETE),
    "sac": (SAC(**OFF_POLICY, tau=0.2, initial_temperature=1e-4, target_entropy=-1000), CONTINUOUS),
}


@functools.cache
def traced(name):
    algorithm, actions = ALGORITHMS[name]
    bench = Bench(algorithm, lambda: Constant(actions))
    return bench, bench.learner.state()


@pytest.fixture(params=ALGORITHMS)
def make_bench(request):
    """Fresh benches that share one learner, so that each algorithm is traced once."""
    algorithm, actions = ALGORITHMS[request.param]
    first, initial_state = traced(request.param)

    def make(**env_arguments):
        bench = Bench(algorithm, lambda: Constant(actions, **env_arguments))
        bench.learner = first.learner
        bench.learner.load(initial_state)
        return bench

    return make


def test_truncation_bootstraps(make_bench):
    bench = make_bench()
    bench.train(120)
    assert bench.value(np.ones(1, np.float32)) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("truncated", [False, True])
def test_termination_does_not_bootstrap(make_bench, truncated):
    bench = make_bench(terminated=True, truncated=truncated, steps=1)
    bench.train(80)
    assert bench.value(np.ones(1, np.float32)) == pytest.approx(1, abs=0.02)


def test_a_fully_masked_batch_changes_nothing_and_one_valid_row_trains(make_bench):
    bench = make_bench()
    items, before = bench.collect(), bench.learner.state()
    items.step_type[:] = LAST
    assert len(bench.update(items).losses) == 0
    assert_same_state(bench.learner.state(), before)
    items.step_type[0, 0] = 0
    update = bench.update(items)
    assert len(update.losses) == getattr(bench.algorithm, "epochs", 1)
    assert np.isfinite([*update.losses, *update.metrics.values()]).all()
    after = bench.learner.state()
    assert all(np.isfinite(array).all() for array in after.values())
    assert any((after[name] != before[name]).any() for name in before if name.startswith("weights/"))


def test_ppo_masks_and_reports_stale_rows():
    bench, _ = traced("ppo")
    items = bench.collect()
    items.step_type[:] = 1
    items.policy_info["version"][:] = 20
    items.policy_info["version"][:2] = 20 - bench.algorithm.max_policy_lag - 1
    items.policy_info["generation"][2:4] = 7
    metrics = bench.learner.update(items, Clock(version=20), bench.hyper).metrics
    assert metrics["policy/masked_share"] == 0.5
    assert metrics["policy/lag"] == 2 * (bench.algorithm.max_policy_lag + 1) / 6


def test_ppo_learns_from_whole_episodes():
    algorithm = PPO(batch_episodes=8, max_episode_steps=100, minibatches=2, learning_rate=3e-3)
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1", max_episode_steps=100))
    bench.train(20)
    assert (bench.collect().step_type != LAST).sum(1).mean() > 70


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_updates_follow_the_steps_sampled_whatever_the_share_of_boundary_rows(name):
    bench, state = traced(name)
    bench.learner.load(state)
    batches = [bench.collect() for _ in range(7)]
    updates = sum(len(bench.update(items).losses) for items in batches)
    steps = (nests.concatenate(batches).step_type[:, :-1] != LAST).sum()
    assert updates == np.ceil(steps / bench.algorithm.batch_size)


def test_schedules_follow_the_env_steps():
    ppo = PPO(learning_rate=1e-3, entropy_weight=[(100, 0.1), (300, 0.0)], anneal=["learning_rate"])
    assert ppo.hyperparameters(200, 800)["learning_rate"] == pytest.approx(7.5e-4)
    assert [ppo.hyperparameters(step, None)["entropy_weight"] for step in (0, 200, 900)] == [0.1, 0.05, 0.0]


def test_dqn_acts_at_random_until_its_first_update_and_then_follows_the_schedule():
    bench, _ = traced("dqn")
    hyper = DQN(epsilon=[(0, 0.5), (1000, 0.1)]).hyperparameters(500, None)
    assert bench.learner.weights(Clock(env_steps=500), hyper)["epsilon"] == 1
    assert bench.learner.weights(Clock(env_steps=500, train_steps=1), hyper)["epsilon"] == pytest.approx(0.3)
