"""PPO and DQN with an LSTM."""

import functools

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.lazy import tf
from distrl.core.types import FIRST, LAST, STATE
from distrl.learning.minibatches import Sequences
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.bench import DISCRETE, assert_log_probs_follow_the_stored_state

SMALL = {"lstm_size": 4, "hidden_sizes": [8], "gamma": 0.5, "learning_rate": 0.01, "sequence_length": 4}
SMALL |= {"normalize_observations": "off"}
ALGORITHMS = {
    "ppo": PPO(**SMALL, batch_size=32, epochs=4, minibatches=2),
    "dqn": DQN(**SMALL, burn_in=2, n_step=2, batch_size=8, fused_updates=8, target_update_period=40, prioritized=True),
}


class Counter(Constant):
    observation_space = gymnasium.spaces.Box(0, 99, (1,))

    def reset(self, **arguments):
        return super().reset(**arguments)[0] * 0, {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * self._time, *rest


@functools.cache
def traced(name):
    learner = Bench(ALGORITHMS[name], lambda: Constant(DISCRETE)).learner
    return learner, learner.state()


def fresh(name, make_env):
    """A bench whose learner is as new, and already traced."""
    bench = Bench(ALGORITHMS[name], make_env)
    bench.learner, start = traced(name)
    bench.learner.load(start)
    return bench


def test_log_probs_recomputed_from_the_stored_state_equal_the_collected_ones():
    bench = fresh("ppo", lambda: Constant(DISCRETE, steps=6))
    assert_log_probs_follow_the_stored_state(bench)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_state_is_zero_at_episode_starts_and_nowhere_else(name):
    items = fresh(name, lambda: Constant(DISCRETE)).collect()
    np.testing.assert_equal(~items.policy_info[STATE].any(-1), items.step_type == FIRST)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(("terminated", "values"), [(False, [2, 2, 2]), (True, [1.75, 1.5, 1])])
def test_values_bootstrap_at_truncation_and_count_down_to_termination(name, terminated, values):
    bench = fresh(name, lambda: Constant(DISCRETE, terminated=terminated, steps=3))
    bench.train(100)
    actor, state, observation = bench.greedy(), bench.policy.initial_state(1), np.ones((1, 1), np.float32)
    for value in values:
        assert actor.value(observation, state)[0] == pytest.approx(value, abs=0.15)
        state = actor.act(observation, state, 1).state


@pytest.mark.parametrize("name", ALGORITHMS)
def test_training_goes_on_exactly_from_a_saved_state(name):
    bench = fresh(name, lambda: Counter(DISCRETE, steps=7))
    items, start = bench.collect(), bench.learner.state()
    bench.update(items)
    saved, clock = bench.learner.state(), Clock(**vars(bench.clock))
    bench.update(items)
    expected, bench.clock = bench.learner.state(), clock
    bench.learner.load(start)
    bench.learner.load(saved)
    bench.update(items)
    assert_same_state(bench.learner.state(), expected)
    assert all((expected[key] != start[key]).any() for key in start if key.startswith("weights") and "lstm" in key)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 8, 9])
def test_each_step_is_trained_on_in_exactly_one_window(steps):
    bench = Bench(ALGORITHMS["dqn"], lambda: Counter(DISCRETE, steps=steps), num_envs=1)
    bench.actor.load(bench.weights())
    bench.driver.run(max_episodes=1)
    items = nests.concatenate(bench.cut)
    _, draws, _ = Sequences(bench.algorithm, 2).cut(items, bench.hyper, None, np.random.default_rng(0))
    masks = dict(zip(draws["item"].ravel(), draws["mask"].reshape(-1, 4), strict=True))
    assert sorted(t for item, mask in masks.items() for t in items.observation[item, :-1, 0][mask]) == [*range(steps)]


def test_no_gradient_flows_into_the_burn_in_unless_it_opens_the_episode():
    bench = fresh("dqn", lambda: Counter(DISCRETE, steps=9))
    items = bench.collect()
    rows = Sequences(bench.algorithm, 2).cut(items, bench.hyper, None, np.random.default_rng(0))[0]
    observation = tf.constant(items.observation)
    with tf.GradientTape() as tape:
        tape.watch(observation)
        features = bench.policy.features(TensorFlowOps(), bench.weights(), rows | {"observation": observation})
        after_burn_in = tf.reshape(features, (*items.step_type.shape, -1))[:, 2:]
    reached = tape.gradient(after_burn_in, observation).numpy()[:, :2].any((1, 2))
    np.testing.assert_equal(reached, items.step_type[:, 0] == FIRST)


def test_a_window_that_is_all_burn_in_gets_the_lowest_priority():
    bench = fresh("dqn", lambda: Counter(DISCRETE, steps=5))
    items = bench.collect()
    idle = items.step_type[:, 2] == LAST
    priorities = bench.update(items).priorities
    assert 0 < priorities[idle].max() < np.nanmin(priorities[~idle])
