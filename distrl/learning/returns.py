"""Advantages and n-step returns over items of T steps and one more row.

The row after a valid row is its true successor, and `discounts` is 0 on termination only. So truncation, padding and
episode ends need no special case. Rewards and discounts in rows that are not valid may hold anything.
"""

from typing import NamedTuple

import numpy as np


def advantages(
    rewards: np.ndarray, discounts: np.ndarray, values: np.ndarray, valid: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al., 2016), and 0 where not valid.

    rewards [B, T], discounts [B, T], values [B, T+1], valid [B, T] -> [B, T]
    """
    carried = gamma * np.where(valid, discounts, 0)
    result = np.where(valid, np.where(valid, rewards, 0) + carried * values[:, 1:] - values[:, :-1], 0)
    result, carried = result.T.astype(np.float32, order="C"), (lam * carried).T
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
    """Advantages, yet to be weighted, and targets for the values (Espeholt et al., 2018). Both are 0 where not valid.

    `weights` and `traces` are the paper's rho and c, with lambda in the second. Shapes are as for `advantages`.
    """
    carried = gamma * np.where(valid, discounts, 0)
    errors = np.where(valid, np.where(valid, rewards, 0) + carried * values[:, 1:] - values[:, :-1], 0)
    corrections, ahead = np.zeros(values.shape, np.float32), carried * np.where(valid, traces, 0)
    corrections[:, :-1] = np.where(valid, weights, 0) * errors
    for t in reversed(range(valid.shape[1])):
        corrections[:, t] += ahead[:, t] * corrections[:, t + 1]
    advantage = (errors + carried * corrections[:, 1:]).astype(np.float32)
    return advantage, np.where(valid, (values + corrections)[:, :-1], 0).astype(np.float32)


class NStep(NamedTuple):
    """The target of step t is `reward + discount * value[row]`."""

    reward: np.ndarray
    discount: np.ndarray
    row: np.ndarray


def n_step(rewards: np.ndarray, discounts: np.ndarray, valid: np.ndarray, gamma: float, n: int) -> NStep:
    """Sums up to n rewards from each step, and fewer where the episode or the item ends sooner.

    rewards [B, T], discounts [B, T], valid [B, T] -> three of [B, T]
    """
    length = valid.shape[1]
    rewards = np.where(valid, rewards, 0).astype(np.float32)
    discounts = np.float32(gamma) * np.where(valid, discounts, 0).astype(np.float32)
    total, discount, running = rewards.copy(), discounts.copy(), valid.copy()
    row = np.arange(length) + valid.astype(np.int64)
    for ahead in range(1, min(n, length)):
        running = running[:, :-1] & valid[:, ahead:]
        total[:, :-ahead] += running * discount[:, :-ahead] * rewards[:, ahead:]
        discount[:, :-ahead] *= np.where(running, discounts[:, ahead:], 1)
        row[:, :-ahead] += running
    return NStep(total, discount, row)
