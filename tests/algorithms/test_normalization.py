import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.backends.numpy_ops import NumpyOps
from distrl.core.errors import ConfigError
from distrl.core.types import LAST, steps_of
from distrl.envs.spaces import stack, to_spaces
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.bench import CONTINUOUS, DISCRETE

pytestmark = pytest.mark.usefixtures("without_xla")

SMALL_PPO = PPO(hidden_sizes=[8], batch_size=32, sequence_length=8, epochs=1, minibatches=1)
OFF_POLICY = {"hidden_sizes": [8], "batch_size": 16, "sequence_length": 8, "fused_updates": 2}


class Far(Constant):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return super().reset()[0] * self.np_random.normal(1000, 3, 2), {}

    def step(self, action):
        return self.np_random.normal(1000, 3, 2), *super().step(action)[1:]


def statistics(bench):
    return [bench.weights()[f"observation/{name}"] for name in ("mean", "std")]


def moments_of(*batches):
    rows = np.concatenate([items.observation[:, :-1][steps_of(items)] for items in batches]).astype(float)
    return [rows.mean(0), rows.std(0)]


def test_running_statistics_take_valid_rows_only_and_are_part_of_the_saved_state():
    algorithm = dataclasses.replace(SMALL_PPO, normalize_observations="running", normalize_returns=False)
    bench, other = (Bench(algorithm, lambda: Far(DISCRETE)) for _ in range(2))
    batches = [bench.collect(), bench.collect()]
    for items in batches:
        items.observation[items.step_type == LAST] = 1e6
        bench.update(items)
    np.testing.assert_allclose(statistics(bench), moments_of(*batches), rtol=1e-6)
    bench.update(items._replace(step_type=np.full_like(items.step_type, LAST)))
    other.learner.load(bench.learner.state())
    np.testing.assert_allclose(statistics(other), moments_of(*batches), rtol=1e-6)
    assert (bench.weights()["critic_returns/mean"], bench.weights()["critic_returns/std"]) == (0, 1)


@pytest.mark.parametrize(
    ("algorithm", "actions"), [(SMALL_PPO, DISCRETE), (DQN(**OFF_POLICY), DISCRETE), (SAC(**OFF_POLICY), CONTINUOUS)]
)
def test_a_warm_up_measures_before_any_training_and_then_stops(algorithm, actions):
    algorithm = dataclasses.replace(algorithm, normalize_observations="warmup", normalization_steps=40)
    bench = Bench(algorithm, lambda: Far(actions))
    batches = [bench.collect() for _ in range(3)]
    assert [len(bench.update(items).losses) > 0 for items in batches] == [False, True, True]
    np.testing.assert_allclose(statistics(bench), moments_of(*batches[:2]), rtol=1e-6)
    if isinstance(algorithm, PPO):
        assert bench.weights()["critic_returns/mean"] > 1


def test_given_statistics_stay_fixed_and_masks_choices_and_pixels_do_not_change():
    box = spaces.Box(0, 9, (2,))
    observation = spaces.Dict(
        given=box,
        action_mask=box,
        action_mask_age=box,
        cell=spaces.Discrete(9),
        pixels=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    )
    algorithm = PPO(normalize_observations="running", observation_statistics={"observation/given": (1, [2, 4])})
    policy = algorithm.policy(to_spaces(observation, DISCRETE))
    assert list(policy.normalizer.measured) == ["observation/action_mask_age"]
    others = {"cell": 5, "pixels": np.full((2, 2, 3), 5)}
    raw = stack(policy.spaces.observation, [dict.fromkeys(observation, (5, 5)) | others], "observation")
    weights = policy.initial_weights(np.random.default_rng(0))
    assert_same_state(policy.normalizer(NumpyOps(), weights, raw), raw | {"given": [[2, 1]]})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"observations": (0, 1)}, "no float field"),
        ({"observation": (0, 0)}, "above 0"),
        ({"observation": ([0, 0], 1)}, "1 numbers"),
    ],
)
def test_statistics_that_do_not_fit_are_refused(given, words):
    with pytest.raises(ConfigError, match=words):
        PPO(observation_statistics=given).policy(to_spaces(CONTINUOUS, DISCRETE))
