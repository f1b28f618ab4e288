"""One wild observation or reward does no lasting harm, and a real change of scale is still followed."""

import numpy as np
import pytest
from gymnasium import spaces

from distrl.core.types import steps_of
from distrl.envs.spaces import to_spaces
from distrl.learning import RewardUnit
from distrl.networks.normalizer import Normalizer
from tests.algorithms.bench import DISCRETE
from tests.algorithms.test_units import ALGORITHMS, assert_learned, measured, normalized, steps, trading

WILD = [1e6, -1e20, 3e38]
ANY = spaces.Box(-np.inf, np.inf, (1,))


def noise(batches=4):
    return np.random.default_rng(0).normal(size=(batches, 200, 1))


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[2, 7], np.s_[:, :10]], ids=["first", "later", "replayed"])
@pytest.mark.parametrize("limit", [None, 600])
def test_a_wild_observation_leaves_the_statistics_usable(wild, where, limit):
    batches = noise()
    batches[where] = wild
    probes = [normalized(ANY, batches, [x], limit)[0] for x in (0, 1)]
    assert probes[1] - probes[0] == pytest.approx(1, abs=0.6 if batches[where].size > 1 else 0.15)


@pytest.mark.parametrize("limit", [None, 200])
def test_a_wild_observation_does_not_set_the_scale_of_an_entry_that_was_constant(limit):
    batches = noise()
    batches[:2], batches[1, 5] = 0, 1e20
    assert normalized(ANY, batches, [1], limit) > 0.05


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1e9,
        lambda x: x + 1e3,
        lambda x: x * 1e6 * (np.abs(x) > 2),
        lambda x: 200 * np.sign(x) * (x**2 > 3),
    ],
    ids=["scale", "offset", "sparse", "three values"],
)
@pytest.mark.parametrize("start", [0, 2])
def test_real_large_observations_are_measured_exactly(change, start):
    batches = noise()
    batches[start:] = change(batches[start:])
    assert normalized(ANY, batches, [batches.mean() + batches.std()]) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("wild", WILD)
def test_without_normalisation_only_the_wild_value_is_clipped(wild):
    observation = np.float32(np.concatenate([noise(), 1e5 * noise()], -1))
    observation[1, 1, 0] = wild
    spec = to_spaces(spaces.Box(-np.inf, np.inf, (2,)), DISCRETE).observation
    clipped = Normalizer(spec, False, None).without_wild_values(observation)
    assert np.argwhere(clipped != observation).tolist() == [[1, 1, 0]]
    assert 3 < clipped[1, 1, 0] * np.sign(wild) < 10


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("size", [1, 1e-6])
def test_a_wild_reward_is_clipped_however_often_it_is_replayed(wild, before, size):
    usual, glitched = steps([size] * 50), steps([size] * 49 + [wild])
    unit, _, scaled = measured(*[usual._replace(reward=usual.reward * (np.arange(51) % 2))] * before, *[glitched] * 5)
    assert unit == pytest.approx(size)
    assert abs(scaled[-1]) == pytest.approx(100, rel=0.02)


def test_the_only_reward_so_far_does_not_set_the_unit_if_it_is_wild():
    unit, _, scaled = measured(steps([0] * 20 + [1e20]), steps([1] + [0] * 19 + [1e20]))
    assert (unit, scaled[0], scaled[-1]) == (1, 1, 100)


def test_absurd_rewards_stay_clipped_though_they_recur():
    unit, _, scaled = measured(*(steps(np.roll([1e20] + [1] * 49, shift)) for shift in range(9)))
    assert (unit, scaled.max()) == (1, 100)


@pytest.mark.parametrize("usual", [0, 1])
def test_a_jackpot_counts_in_full_from_its_third_step_even_across_a_resume(usual):
    state = RewardUnit(lambda *_: None).state()
    for shift in range(3):
        unit, items = RewardUnit(lambda *_: None), steps(np.roll([1e6] + [usual] * 49, shift))
        unit.load(state)
        scaled, state = unit.scaled(items, steps_of(items), 0.9), unit.state()
    assert scaled.reward[0, 2] * state["rewards/unit"] == pytest.approx(1e6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_policy_is_learned_despite_a_wild_value_in_its_first_batch(name, field):
    bench = trading(name, 1)
    items = bench.collect()
    getattr(items, field)[0, 2] = 3e38
    bench.update(items)
    bench.train(60)
    assert_learned(bench, 1)
