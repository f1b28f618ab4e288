"""The losses against the papers' formulas, worked out in NumPy."""

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.dqn import DQN
from distrl.algorithms.sac import SAC
from distrl.core.errors import ConfigError
from distrl.core.types import MID
from distrl.envs.spaces import to_spaces
from distrl.networks.ops import NumpyOps
from tests.algorithms.bench import CONTINUOUS, DISCRETE, Bench

OPS = NumpyOps()


@pytest.mark.parametrize(("double", "dueling"), [(True, True), (False, False)])
def test_dqn_minimises_the_huber_loss_of_the_td_error(double, dueling):
    algorithm = DQN(double=double, dueling=dueling, n_step=1, batch_size=64, fused_updates=1, hidden_sizes=[8])
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    items, online = bench.collect(), bench.weights()
    items.step_type[:] = MID
    target = bench.policy.initial_weights(np.random.default_rng(5))
    bench.learner.load(bench.learner.state() | {f"target/{name}": array for name, array in target.items()})

    def q(weights, observations):
        hidden = np.maximum(observations @ weights["q/0/kernel"] + weights["q/0/bias"], 0)
        out = hidden @ weights["q/output/kernel"] + weights["q/output/bias"]
        return out[..., 2:] + out[..., :2] - out[..., :2].mean(-1, keepdims=True) if dueling else out

    best = q(online if double else target, items.observation).argmax(-1)
    following = np.take_along_axis(q(target, items.observation), best[..., None], -1)[:, 1:, 0]
    taken = np.take_along_axis(q(online, items.observation), items.action[..., None], -1)[:, :-1, 0]
    error = np.abs(items.reward[:, :-1] + 0.99 * items.discount[:, :-1] * following - taken)
    assert bench.update(items).losses[0] == pytest.approx(np.where(error < 1, error**2 / 2, error - 0.5).mean(), 1e-4)


def test_sac_log_probabilities_integrate_to_one():
    policy = SAC(hidden_sizes=[8]).policy(to_spaces(CONTINUOUS, CONTINUOUS))
    weights = policy.initial_weights(np.random.default_rng(0))
    noise = np.linspace(-5, 5, 4001)[:, None]
    action, log_prob = policy.sample(OPS, weights, np.ones_like(noise), noise)
    assert np.exp(log_prob) @ np.gradient(action[:, 0]) == pytest.approx(1, abs=1e-3)


def test_sac_steers_its_temperature_towards_the_target_entropy():
    def temperature_after_training(target_entropy):
        algorithm = SAC(hidden_sizes=[8], batch_size=16, fused_updates=8, target_entropy=target_entropy)
        bench = Bench(algorithm, lambda: gymnasium.make("Pendulum-v1"))
        return bench.update(bench.collect()).metrics["policy/temperature"]

    assert temperature_after_training(-5) < 1 < temperature_after_training(5)


@pytest.mark.parametrize(
    ("algorithm", "actions", "words"),
    [
        (DQN(), CONTINUOUS, "one Discrete action.*ppo.gin"),
        (DQN(), gymnasium.spaces.MultiDiscrete([2, 3]), "one Discrete action.*ppo.gin"),
        (SAC(), DISCRETE, "one Box action.*ppo.gin"),
        (SAC(), gymnasium.spaces.Box(-np.inf, np.inf, (1,)), "finite action bounds"),
    ],
)
def test_an_algorithm_refuses_actions_that_it_cannot_take(algorithm, actions, words):
    with pytest.raises(ConfigError, match=words):
        algorithm.policy(to_spaces(CONTINUOUS, actions))


def test_priorities_follow_the_td_errors_and_importance_weights_undo_them():
    algorithm = DQN(prioritized=True, importance_exponent=1, sequence_length=1, batch_size=4, fused_updates=1)
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    items, start = bench.collect(), bench.learner.state()
    items.reward[:, 0], items.discount[:] = [100, 200, 300, 400], 0
    chances = np.array([4.0, 1.0, 1.0, 0.5])
    update = bench.learner.update(items, bench.clock, bench.hyper, chances)
    bench.learner.load(start)
    values = bench.policy.q_values(OPS, bench.weights(), items.observation[:, 0])
    errors = items.reward[:, 0] - values[np.arange(4), items.action[:, 0]]
    np.testing.assert_allclose(update.priorities, errors, rtol=1e-4)
    assert update.losses[0] == pytest.approx(np.average(errors - 0.5, weights=1 / chances), 1e-4)
