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
