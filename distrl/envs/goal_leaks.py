"""Finds out whether a value that an env reports in each step is worked out from that step's real goal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core import nests

_FEWEST_CHANGES = 10  # Of a value, for its order to be no accident.
_ORDERED, _UNORDERED = 1.2, 5.0  # Bounds on `_disorder`.


def as_rows(values: Sequence[Any]) -> np.ndarray:
    """Returns `[steps, numbers]`. Raises `TypeError` or `ValueError` unless each value has as many numbers."""
    return np.stack([np.concatenate([np.ravel(leaf) for leaf in nests.leaves(x)]).astype(float) for x in values])


def follows_goal(values: np.ndarray, achieved: np.ndarray, goals: np.ndarray) -> bool:
    """Whether `values` are the goals, the offsets from them, or a monotonic function of the distance to them.

    All are `[steps, numbers]`. A relation that also holds with the goals of other steps does not count, since a cost
    of the position alone can have it. The exception is the exact distance to a point other than the origin.
    """
    rng = np.random.default_rng(0)
    order = rng.permutation(len(goals))  # So that equal distances are not in the order of time.
    real, others = goals - achieved, rng.permutation(goals) - achieved

    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return one.shape == other.shape and np.allclose(abs(one), abs(other), 1e-4, 1e-4)

    if same(values, goals):
        return not same(values, goals[order])
    if same(values, real):
        return not same(values, others)
    if values.shape[1] > 1 or np.count_nonzero(np.diff(values[:, 0])) < _FEWEST_CHANGES:
        return False
    if goals.shape[1] > 1 and goals.any() and same(values[:, 0], np.linalg.norm(real, axis=1)):
        return True
    with_real, with_others = (
        min(_disorder(values[order, 0], np.linalg.norm(offsets[order], norm, axis=1)) for norm in (1, 2, np.inf))
        for offsets in (real, others)
    )
    return with_real < _ORDERED and with_others > _UNORDERED


def _disorder(values: np.ndarray, distances: np.ndarray) -> float:
    """How many times the values' ranks cross their range as the distance grows. That is 1 if they are monotonic."""
    ranks = np.unique(values.astype(np.float32), return_inverse=True)[1][distances.argsort()]
    return float(abs(np.diff(ranks)).sum() / max(ranks.max(), 1))
