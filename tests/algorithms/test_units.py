"""What is learned does not depend on the units of rewards or of observations."""

import functools
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.backends.numpy_ops import NumpyOps
from distrl.core.errors import Diverged
from distrl.core.types import MID, Trajectory, steps_of
from distrl.envs.spaces import to_spaces
from distrl.learning import RewardUnit
from distrl.networks.encoders import Flatten, OneHot
from distrl.networks.normalizer import Normalizer, ObservationStatistics
from distrl.roles.train.trainer import LossGuard
from distrl.testing.bench import Bench
from tests.algorithms.bench import CONTINUOUS, DISCRETE

SMALL = {"gamma": 0.5, "hidden_sizes": (16,), "learning_rate": 0.01, "sequence_length": 16}
OFF_POLICY = SMALL | {"batch_size": 32, "fused_updates": 8}
ALGORITHMS = {
    "ppo": PPO(**SMALL, batch_size=128, epochs=4, minibatches=2),
    "dqn": DQN(**OFF_POLICY, target_update_period=40),
    "sac": SAC(**OFF_POLICY, tau=0.2, initial_temperature=0.1),
}
SIGNS = np.float32([[-1], [1]])


class Trade(gymnasium.Env):
    """Pays `offset + scale` for matching a random sign, and `offset - scale` for the opposite."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, scale, offset):
        self.action_space, self.scale, self.offset = action_space, scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        bet = 2 * int(action) - 1 if self.action_space == DISCRETE else float(action[0]) / 2
        reward = self.offset + self.scale * self._sign * bet
        return self._observe(), reward, False, self._steps == 10, {}

    def _observe(self):
        self._sign = int(self.np_random.choice([-1, 1]))
        return np.float32([self._sign])


@functools.cache
def traced(name):
    learner = Bench(ALGORITHMS[name], lambda: Trade(CONTINUOUS if name == "sac" else DISCRETE, 1, 0)).learner
    return learner, learner.state()


def trading(name, scale, offset=0.0, state=None):
    """A bench whose learner is already traced, and is as new unless it gets a `state`."""
    bench = Bench(ALGORITHMS[name], lambda: Trade(CONTINUOUS if name == "sac" else DISCRETE, scale, offset))
    bench.learner, start = traced(name)
    bench.learner.load(state or start)
    return bench


def assert_learned(bench, scale, offset=0.0):
    actor = bench.greedy()
    bets = actor.act(SIGNS, (), 2).action.ravel()
    np.testing.assert_allclose(2 * bets - 1 if bets.dtype.kind == "i" else bets, [-1, 1], atol=0.25)
    np.testing.assert_allclose((actor.value(SIGNS, ()) - 2 * offset) / scale, 2, atol=0.5)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(("scale", "offset"), [(1e7, 0), (1e-7, 0), (1, 1e5), (1e-7, -1e-3)])
def test_rewards_of_any_size_are_learned_and_valued_in_the_envs_units(name, scale, offset):
    bench = trading(name, scale, offset)
    bench.train(30)
    assert_learned(bench, scale, offset)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(("before", "after"), [(0, 1e7), (0, 1e-7), (1, 1e7), (1e7, 1)])
def test_rewards_that_show_late_or_are_rescaled_are_learned(name, before, after):
    early = trading(name, before)
    early.train(3)
    bench = trading(name, after, state=early.learner.state())
    bench.train(60)
    assert_learned(bench, after)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_unit_that_grows_does_not_inflate_the_values(name):
    bench = trading(name, 1)
    bench.train(5)
    items, before = bench.collect(), bench.value(SIGNS[0])
    bench.learner.reward_unit.scaled(items._replace(reward=items.reward * 1e6), steps_of(items), 0.5)
    assert bench.weights()["critic_rewards/unit"] > 1e4
    assert bench.value(SIGNS[0]) == pytest.approx(before, abs=1e-3 * 1e6)


def steps(rewards, discounts=1.0):
    rewards = np.float32([[*rewards, np.nan]])
    kind = np.full(rewards.shape, MID)
    return Trajectory(kind, (), (), {}, kind, rewards, np.resize(np.float32(discounts), rewards.shape))


def measured(*batches, outliers=0.0):
    """The unit, the offset, and the last batch's rewards."""
    unit = RewardUnit(lambda factor, shift: None, outliers)
    for items in batches:
        scaled = unit.scaled(items, steps_of(items), 0.9)
    return *unit.weights().values(), scaled.reward[0, :-1]


@pytest.mark.parametrize("rewards", [[1, 1], [-1, -1], [0, 0.01], [-16, -3], [0.5, -100], [0, 200], [50, 90]])
def test_ordinary_rewards_are_left_exactly_as_they_are(rewards):
    unit, offset, scaled = measured(steps(rewards), steps([1000, 0]), steps(rewards))
    assert (unit, offset, scaled.tolist()) == (1, 0, np.float32(rewards).tolist())


def test_an_offset_still_rewards_survival():
    unit, offset, scaled = measured(steps([999, 1001]), steps([1000, 1000], discounts=[1, 0]))
    assert (unit, offset) == (1, 10_000)
    # An ending forgoes 0.9 of a value of 10,000.
    np.testing.assert_allclose(scaled, [0, -9000], atol=1e-6)


def test_a_constant_reward_leaves_the_unit_open():
    np.testing.assert_allclose(measured(steps([1e5, 1e5]), steps([1e5 - 1, 1e5 + 1]))[2], [-1, 1], atol=1e-6)
    np.testing.assert_allclose(measured(steps([-1e7, -1e7]), steps([-1e7, -1e7], [1, 0]))[2], [-1, -1])


def test_a_rare_large_reward_sets_the_unit_once_it_has_recurred_unless_it_is_overlooked():
    batches = [steps([1] * 200), *(steps(np.roll([1] * 199 + [1e9], shift)) for shift in range(3))]
    assert measured(*batches[:3])[0] == 1
    assert measured(*batches)[0] == pytest.approx(1e8)
    assert measured(*batches, outliers=0.01)[0] == 1


def test_absurd_rewards_count_as_diverging_although_their_loss_is_small():
    experiment = types.SimpleNamespace(max_loss=1e12, max_loss_patience=10)
    guard = LossGuard(types.SimpleNamespace(run_spec=types.SimpleNamespace(experiment=experiment), diverged=Diverged))

    def check(bench):
        update = bench.update(bench.collect())
        guard.check(update.losses, update.metrics["policy/reward_unit"])

    check(trading("dqn", 1e11))
    assert not guard.high_losses
    bench = trading("dqn", 1e14)
    check(bench)
    assert guard.high_losses  # So no checkpoint gets this unit.
    with pytest.raises(Diverged, match=r"rewards, 1e\+14, was above Experiment.max_loss"):
        check(bench)


def normalized(space, batches, probe, limit=None):
    """What a policy's `Flatten` makes of `probe`, once the `[rows, ...]` batches have been measured."""
    spec = to_spaces(space, DISCRETE).observation
    normalizer = Normalizer(spec, True, None)
    statistics = ObservationStatistics(normalizer, limit)
    for rows in batches:
        statistics.update(np.array([[*rows, rows[0]]], spec.stored_dtype), np.ones((1, len(rows)), bool))
    restarted = ObservationStatistics(normalizer, limit)
    restarted.load(statistics.state())
    leaf = normalizer(NumpyOps(), restarted.weights(), np.array([probe], spec.stored_dtype))
    return Flatten().build("", spec)(NumpyOps(), {}, leaf)[0]


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("unit", [1e-9, 1e-6, 1, 1e9])
def test_observations_of_any_size_get_a_deviation_of_one(unit, limit):
    space = spaces.Box(-np.inf, np.inf, (1,))
    assert normalized(space, [[[unit], [3 * unit]]], [4 * unit], limit) == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(), (2,), (4, 8)])
def test_a_box_of_any_dtype_is_normalised(dtype, shape):
    low, high, probe = (np.full(shape, value) for value in (10, 30, 40))
    np.testing.assert_allclose(normalized(spaces.Box(0, 255, shape, dtype), [[low, high]], probe, limit=2), 2)


def test_pixels_and_whole_numbers_with_an_encoder_of_their_own_are_not():
    observation = spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        gray=spaces.Box(0, 255, (8, 8), np.uint8),
        kinds=spaces.Box(0, 5, (3,), np.int32),
        counts=spaces.Box(0, 5, (3,), np.int32),
    )
    policy = PPO(encoders={"observation/kinds": OneHot()}).policy(to_spaces(observation, DISCRETE))
    assert list(policy.normalizer.measured) == ["observation/counts"]


@pytest.mark.parametrize("move", [1e-6, 1, 1e6])
def test_a_feature_that_was_constant_in_the_warm_up_takes_its_scale_when_it_moves(move):
    space, warm_up = spaces.Box(-np.inf, np.inf, (2,)), [[1, 0], [3, 0]]
    np.testing.assert_allclose(normalized(space, [warm_up], [4, 0.5], limit=2), [2, 0.5])
    later = [[[9, move / 100]], [[9, -move]], [[9, 0]]]
    np.testing.assert_allclose(normalized(space, [warm_up, *later], [4, move / 2], limit=2), [2, 0.5], rtol=1e-6)
