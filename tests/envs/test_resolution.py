"""Values that float32 cannot tell apart."""

import numpy as np
import pytest
from gymnasium import spaces

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.core.resolution import ResolutionCheck
from distrl.envs.spaces import REWARD, conform, stack, to_spaces

NOISE = np.random.default_rng(0).uniform(0, 1, 1000)


def feed(column, dtype=np.float64, low=0, high=2**62):
    """Beside an ordinary entry, as eight envs would."""
    spec = to_spaces(spaces.Box(low, high, (2,), dtype), spaces.Discrete(2)).observation
    rows = np.stack([(9 * np.resize(NOISE, len(column))).astype(column.dtype), column], 1)
    return np.concatenate([stack(spec, list(rows[at : at + 8]), "observation") for at in range(0, len(rows), 8)])


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (1.7e9 + 60 * NOISE, np.float64),
        (1.7e9 + 60 * NOISE, np.float32),
        ((1.7e9 + 60 * NOISE) * (NOISE > 0.1), np.float64),
        (1e6 + 0.01 * (NOISE > 0.5), np.float64),
        (10**9 + np.int64(60 * NOISE), np.int32),
        (10**18 + np.int64(60 * NOISE), np.int64),
    ],
)
def test_a_variation_that_float32_loses_is_refused(column, dtype):
    with pytest.raises(distrl.ConfigError, match=r"observation has an entry that varies by only .* float32"):
        feed(np.tile(column, 2), dtype, high=2**31 - 1 if dtype == np.int32 else 2**62)


def test_a_constant_that_starts_to_vary_too_little_is_refused_then():
    with pytest.raises(distrl.ConfigError, match="float32"):
        feed(1.7e9 + np.concatenate([np.zeros(2000), np.tile(NOISE, 4)]))


@pytest.mark.parametrize(
    "column",
    [
        1e6 + 60 * NOISE,
        np.full(1000, 1.7e9 + 0.1),
        1e9 * (1 + 1e-15 * NOISE),
        0.42 + 1e-9 * NOISE,
        1.7e9 + 3e7 * NOISE,
        10**7 + np.int64(3 * NOISE),
    ],
    ids=["offset", "constant", "rounding", "at rest", "wide", "exact"],
)
def test_other_values_pass(column):
    column = np.tile(column, 5)
    np.testing.assert_array_equal(feed(column)[:, 1], np.float32(column))


def test_rewards_that_float32_merges_are_refused(monkeypatch):
    monkeypatch.setitem(vars(REWARD), "watch", ResolutionCheck(REWARD.span))  # Other tests have used the process's.
    with pytest.raises(distrl.ConfigError, match="The reward varies by only 1 around 1000000000"):
        [conform(REWARD, [1e9 + (x > 0.5)], 1, "reward") for x in NOISE]


def test_an_action_space_that_float32_cannot_resolve_is_refused():
    to_spaces(spaces.Discrete(2), spaces.Box(1e6, 1e6 + 60, (), np.float64))
    with pytest.raises(distrl.ConfigError, match="action space varies by only 60"):
        to_spaces(spaces.Discrete(2), spaces.Box(1.7e9, 1.7e9 + 60, (), np.float64))


def test_a_loaded_policy_refuses_them_too_and_its_errors_speak_of_no_storing():
    policy = distrl.BC(hidden_sizes=(4,)).policy(to_spaces(spaces.Box(0, np.inf, (1,), np.float64), spaces.Discrete(2)))
    loaded = TrainedPolicy(policy, policy.initial_weights(np.random.default_rng(0)))
    with pytest.raises(ValueError, match=r"observation holds NaN or infinity, but must be finite\. Pass"):
        loaded.act([np.nan])
    with pytest.raises(ValueError, match="float32"):
        [loaded.act_batch(1 + 1e-9 * rows[:, None]) for rows in NOISE.reshape(-1, 4)]
