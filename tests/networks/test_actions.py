import numpy as np
import pytest
from gymnasium import spaces

from distrl.algorithms.ppo import PPO
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core import nests
from distrl.core.algorithm import to_env
from distrl.envs.spaces import stack, to_spaces, unstack
from distrl.networks.normalizer import RunningMoments

OBSERVATIONS = spaces.Dict(a=spaces.Box(-1, 1, (2, 2)), b=spaces.Tuple([spaces.Discrete(3, start=2)]))
ACTIONS = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 5], [3, 1]]),
    spaces.MultiBinary(3),
    spaces.Box(np.array([100.0, -0.1]), np.array([200.0, 0.3]), dtype=np.float64),
    spaces.Box(0, 5, (2,), np.int32),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Dict(x=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))])),
]


@pytest.mark.parametrize("action_space", ACTIONS, ids=str)
def test_actions_are_legal_and_both_backends_agree_on_them(action_space):
    specs = to_spaces(OBSERVATIONS, action_space)
    policy = PPO(initial_std=2.0).policy(specs)
    weights = policy.initial_weights(np.random.default_rng(0))
    observation = stack(specs.observation, [OBSERVATIONS.sample() for _ in range(200)], "observation")
    step = policy.act(NumpyOps(0), weights, observation, (), greedy=False)
    ours = to_env(NumpyOps(), specs.action, step.action)
    assert all(action_space.contains(action) for action in unstack(ours))
    theirs = to_env(TensorFlowOps(), specs.action, step.action)
    nests.map_leaves(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), ours, theirs)
    features = policy.features(TensorFlowOps(), weights, {"observation": observation})
    log_prob = policy.distribution(TensorFlowOps(), weights, features, observation).log_prob(step.action)
    np.testing.assert_allclose(log_prob, step.info["log_prob"], atol=1e-4)


def test_sampled_numbers_span_the_bounds_from_minus_one_to_one():
    spec = to_spaces(OBSERVATIONS, spaces.Box(100, 200, (1,))).action
    assert to_env(NumpyOps(), spec, np.float32([[-3], [-1], [0], [1]])).ravel().tolist() == [100, 100, 150, 200]


def test_choices_are_sampled_at_their_probabilities():
    specs = to_spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(3))
    policy = PPO().policy(specs)
    weights = policy.initial_weights(np.random.default_rng(0)) | {
        "actor/output/bias": np.log(np.float32([0.1, 0.3, 0.6]))
    }
    action = policy.act(NumpyOps(0), weights, specs.zero_observation(20_000), (), greedy=False).action
    np.testing.assert_allclose(np.bincount(action) / 20_000, [0.1, 0.3, 0.6], atol=0.01)


def test_running_moments_match_numpy_and_ignore_an_empty_update():
    rows, moments = np.random.default_rng(0).normal(1000, 3, (100, 2)), RunningMoments("x", (2,))
    for part in (rows[:1], rows[:0], rows[1:40], rows[40:]):
        moments.update(part)
    np.testing.assert_allclose(list(moments.weights().values()), [rows.mean(0), rows.std(0)], rtol=1e-6)
