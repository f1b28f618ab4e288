import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.learning import returns

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
shares = st.sampled_from([0.0, 0.5, 0.9, 1.0])


def random_item(seed, length):
    """Rewards, discounts, values and the valid mask, with NaN wherever nothing may be read."""
    rng = np.random.default_rng(seed)
    valid = rng.random((1, length + 1)) < 0.7
    discounts = np.where(~valid[:, 1:] & (rng.random((1, length)) < 0.5), 0.0, 1.0)
    valid = valid[:, :-1]
    rewards, discounts = (np.where(valid, x, np.nan) for x in (rng.normal(size=(1, length)), discounts))
    return rewards, discounts, rng.normal(size=(1, length + 1)), valid


def look_ahead(rewards, discounts, valid, gamma, start, most):
    total, weight, row = 0.0, 1.0, start
    while row < min(len(valid), start + most) and valid[row]:
        total, weight, row = total + weight * rewards[row], weight * gamma * discounts[row], row + 1
    return total, weight, row


@seeded
@given(st.integers(0, 10**6), st.integers(1, 12), shares, st.integers(1, 14))
def test_n_step_returns_match_brute_force(seed, length, gamma, n):
    rewards, discounts, _, valid = random_item(seed, length)
    result = returns.n_step(rewards, discounts, valid, gamma, n)
    assert np.isfinite(result).all()
    for t in np.flatnonzero(valid):
        expected = look_ahead(rewards[0], discounts[0], valid[0], gamma, t, n)
        np.testing.assert_allclose([part[0, t] for part in result], expected, atol=1e-5)


@seeded
@given(st.integers(0, 10**6), st.integers(1, 12), shares, shares)
def test_advantages_are_the_lambda_weighted_mean_of_n_step_returns(seed, length, gamma, lam):
    rewards, discounts, values, valid = random_item(seed, length)
    expected = np.zeros(length)
    for t in np.flatnonzero(valid):
        for n in range(1, length + 1):
            total, weight, row = look_ahead(rewards[0], discounts[0], valid[0], gamma, t, n)
            share = lam ** (n - 1) * (1 if n == length else 1 - lam)
            expected[t] += share * (total + weight * values[0, row] - values[0, t])
    np.testing.assert_allclose(
        returns.advantages(rewards, discounts, values, valid, gamma, lam)[0], expected, atol=1e-4
    )


def test_advantages_bootstrap_from_the_last_row():
    ones = np.ones((1, 2))
    assert returns.advantages(0 * ones, ones, np.array([[1, 2, 10]]), ones > 0, 1, 1).tolist() == [[9, 8]]


def test_v_trace_by_hand_across_a_truncation_and_a_termination():
    """Two steps that are truncated, a boundary row, and two steps that terminate. Gamma is 0.5."""
    valid = np.array([[True, True, False, True, True]])
    rewards, discounts = np.array([[1, 2, np.nan, 3, 4]]), np.array([[1, 1, np.nan, 1, 0]])
    values = np.array([[2.0, 4, 10, 6, 8, 100]])
    weights, traces = np.array([[0.5, 1, np.nan, 1, 0.25]]), np.array([[0.4, 1, np.nan, 0.5, 0.25]])
    advantage, target = returns.v_trace(rewards, discounts, values, valid, 0.5, weights, traces)
    # The TD errors are 1 + 2 - 2 = 1, 2 + 5 - 4 = 3, 3 + 4 - 6 = 1 and 4 - 8 = -4.
    # v1 = 4 + 3 and v0 = 2 + 0.5 * 1 + 0.5 * 0.4 * 3. v4 = 8 + 0.25 * -4 and v3 = 6 + 1 + 0.5 * 0.5 * -1.
    np.testing.assert_allclose(target, [[3.1, 7, 0, 6.75, 7]], atol=1e-6)
    # The reward and half of the next target, less the value: 1 + 3.5 - 2, 2 + 5 - 4, 3 + 3.5 - 6 and 4 - 8.
    np.testing.assert_allclose(advantage, [[2.5, 3, 0, 0.5, -4]], atol=1e-6)


@seeded
@given(st.integers(0, 10**6), st.integers(1, 12), shares, shares)
def test_on_policy_the_v_trace_target_is_the_lambda_return(seed, length, gamma, lam):
    rewards, discounts, values, valid = random_item(seed, length)
    ones = np.ones((1, length))
    _, target = returns.v_trace(rewards, discounts, values, valid, gamma, ones, lam * ones)
    expected = returns.advantages(rewards, discounts, values, valid, gamma, lam) + values[:, :-1]
    np.testing.assert_allclose(target[valid], expected[valid], atol=1e-4)
