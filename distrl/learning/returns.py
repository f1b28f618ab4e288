"""Which steps of a batch count, and their advantages and n-step returns. An item has L steps and one more row.

The row after a valid row is its true successor, and `discounts` is 0 on termination only. So truncation, padding and
episode ends need no special case. Rewards and discounts in rows that are not valid may hold anything.
"""

from typing import NamedTuple

import numpy as np

from distrl.core.algorithm import Clock
from distrl.core.types import OVERRIDDEN, UNKNOWN, Trajectory, overridden_steps, steps_of

SLOW_METRIC = "policy/slow_env_share"  # Of the steps: those that went stale while their env filled its window.


def usable_steps(
    items: Trajectory, clock: Clock, max_lag: int, whole_items: bool = False, with_overridden: bool = False
) -> tuple[np.ndarray, dict[str, float]]:
    """Returns the `[B, L]` mask of the steps of `items` that are recent enough to train on, and metrics on their lag.
    Those are of `clock`'s generation, and at most `max_lag` versions old. With `whole_items`, one stale step masks its
    whole item. Overridden steps are masked too, unless they are asked for `with_overridden`.
    """
    valid = steps_of(items)
    generation, version = (steps_of(items, items.policy_info[name]) for name in ("generation", "version"))
    current = valid & ((generation == clock.generation) | (generation == UNKNOWN))
    lag = np.where((version == UNKNOWN) | (version == OVERRIDDEN), 0, clock.version - version)
    usable = current & (lag <= max_lag)
    if whole_items:
        usable &= (usable == valid).all(1, keepdims=True)
    metrics = {"policy/masked_share": float((valid & ~usable).sum() / max(valid.sum(), 1))}
    if not with_overridden:
        overridden = overridden_steps(items)
        usable &= ~(overridden.any(1, keepdims=True) if whole_items else overridden)
    if (stale := current & (lag > max_lag)).any():
        # In lockstep, a window takes two rounds at most, and so has steps of two versions at most.
        filled_slowly = np.count_nonzero(np.diff(version), axis=1) > 1
        metrics[SLOW_METRIC] = float(stale[filled_slowly].sum() / valid.sum())
    if current.any():
        metrics["policy/lag"] = float(lag[current].mean())
    return usable, metrics


def _td_errors(
    rewards: np.ndarray, discounts: np.ndarray, values: np.ndarray, valid: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each step's TD error, and its discount with gamma in it. Both are `[B, L]`, and 0 where not valid."""
    discounts = gamma * np.where(valid, discounts, 0)
    errors = np.where(valid, rewards, 0) + discounts * values[:, 1:] - values[:, :-1]
    return np.where(valid, errors, 0), discounts


def advantages(
    rewards: np.ndarray, discounts: np.ndarray, values: np.ndarray, valid: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """Returns generalised advantage estimates `[B, L]` (Schulman et al., 2016), which are right at every boundary.
    `rewards`, `discounts` and the mask `valid` are `[B, L]`, and `values` is `[B, L+1]`. `lam` is the paper's lambda.
    The result is 0 where a row is not valid.
    """
    errors, discounts = _td_errors(rewards, discounts, values, valid, gamma)
    result = errors.T.astype(np.float32, order="C")
    carried = (lam * discounts).T
    for t in reversed(range(len(result) - 1)):
        result[t] += carried[t] * result[t + 1]
    return result.T


def v_trace(
    rewards: np.ndarray,
    discounts: np.ndarray,
    values: np.ndarray,
    valid: np.ndarray,
    gamma: float,
    weights: np.ndarray,
    traces: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns V-trace's advantages, yet to be weighted, and its value targets (Espeholt et al., 2018), both `[B, L]`.
    `weights [B, L]` is each step's clipped importance weight, the paper's rho, and `traces [B, L]` its c, times lambda.
    The other arguments are those of `advantages`. Both results are 0 where a row is not valid.
    """
    errors, discounts = _td_errors(rewards, discounts, values, valid, gamma)
    carried = discounts * np.where(valid, traces, 0)
    corrections = np.zeros(values.shape, np.float32)
    corrections[:, :-1] = np.where(valid, weights, 0) * errors
    for t in reversed(range(valid.shape[1])):
        corrections[:, t] += carried[:, t] * corrections[:, t + 1]
    advantage = (errors + discounts * corrections[:, 1:]).astype(np.float32)
    return advantage, np.where(valid, (values + corrections)[:, :-1], 0).astype(np.float32)


class NStep(NamedTuple):
    """The target of step t is `reward + discount * value[row]`."""

    reward: np.ndarray
    discount: np.ndarray
    row: np.ndarray


def n_step(rewards: np.ndarray, discounts: np.ndarray, valid: np.ndarray, gamma: float, n: int) -> NStep:
    """Sums up to `n` rewards from each step, and fewer where the episode or the item ends sooner. `rewards`,
    `discounts` and the mask `valid` are `[B, L]`. So are the result's `reward`, `discount` and `row`: a step's target
    is `reward + discount * value[row]`, with `gamma` in them.
    """
    length = valid.shape[1]
    rewards = np.where(valid, rewards, 0).astype(np.float32)
    discounts = np.float32(gamma) * np.where(valid, discounts, 0).astype(np.float32)
    total = rewards.copy()
    discount = discounts.copy()
    running = valid.copy()  # Whether each step's sum still goes on.
    row = np.arange(length) + valid.astype(np.int64)
    for ahead in range(1, min(n, length)):
        running = running[:, :-1] & valid[:, ahead:]
        total[:, :-ahead] += running * discount[:, :-ahead] * rewards[:, ahead:]
        discount[:, :-ahead] *= np.where(running, discounts[:, ahead:], 1)
        row[:, :-ahead] += running
    return NStep(total, discount, row)
