"""Dreamer learns a task that needs its model, its memory and its actor, compiled as a learner's role compiles it."""

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.testing.bench import Bench
from tests.algorithms.dreamer.helpers import TINY, Cue

pytestmark = pytest.mark.slow

# Without much entropy, the actor settles on one answer before the model has learned the reward.
WIDER = TINY | {"hidden_sizes": [48], "memory_size": 48, "learning_rate": 0.004, "entropy_weight": 0.1}
ALGORITHM = distrl.Dreamer(**WIDER | {"bins": distrl.Dreamer().bins})
UPDATES = 400


def make_env():
    """Without the camera, whose convolutions would keep the learner from XLA."""
    return gymnasium.wrappers.FilterObservation(Cue(), ["cue", "time", "action_mask"])


def train():
    """Returns the trained bench, and the mean value that each update logged."""
    bench = Bench(ALGORITHM, make_env, num_envs=8)
    return bench, [bench.update(bench.collect()).metrics["policy/value"] for _ in range(UPDATES)]


def greedy_returns(bench):
    """Returns the set of returns that the greedy policy gets for each cue."""
    policy, env, returns = TrainedPolicy(bench.policy, bench.weights()), make_env(), {0: set(), 1: set()}
    for seed in range(10):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(2):
            observation, reward, *_ = env.step(policy.act(observation))
        returns[env.unwrapped.cue].add(reward)
    return returns


def prediction_errors(bench):
    """Returns the worst error one step ahead, over batches whose windows are cut at each step of an episode."""
    shown = [bench.learner.rollouts(bench.collect()) for _ in range(3)]
    names = ("observation/cue", "observation/time", "reward")
    return {name: max(each.get(f"imagined/{name}/error_01", 0) for each in shown) for name in names}


@pytest.fixture(scope="module")
def trained():
    return train()


def test_the_actor_says_back_either_cue(trained):
    assert greedy_returns(trained[0]) == {0: {1}, 1: {1}}


def test_values_never_leave_the_range_of_the_returns_and_end_near_the_policys(trained):
    _, values = trained
    assert -0.5 < min(values) <= max(values) < 2
    assert np.mean(values[-20:]) > 0.7  # Guessing gets 0.5.


def test_the_model_predicts_the_next_step(trained):
    errors = prediction_errors(trained[0])
    # A model that forgets the cue is wrong by 0.5 on it and on the reward. One that ignores the time is wrong by 500.
    assert 0 < errors["observation/cue"] < 0.2
    assert 0 < errors["reward"] < 0.2
    assert 0 < errors["observation/time"] < 350
