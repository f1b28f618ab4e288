"""What the learner can report about items without training on them."""

import copy

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Clock, Learner, ShowsGradients, Update
from distrl.core.types import Trajectory, Weights, steps_of

_PERCENTILES = (1, 25, 50, 75, 99)
_MOST_SERIES = 32
_MOST_NUMBERS = 100_000  # For one leaf, so that large ones cost no more than a few milliseconds.


def dry_update(learner: Learner, items: Trajectory, clock: Clock, hyper: dict[str, float]) -> Update:
    """An update that changes nothing, for its losses."""
    # An on-policy learner would mask what older weights did.
    stamps = {name: np.full_like(items.policy_info[name], getattr(clock, name)) for name in ("version", "generation")}
    items, state = items._replace(policy_info=items.policy_info | stamps), copy.deepcopy(learner.state())
    try:
        return learner.update(items, clock, hyper | {"learning_rate": 0.0})
    finally:
        # Optimizer slots, target networks and statistics move at any learning rate.
        learner.load(state)


def weights_and_gradients(
    learner: Learner, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None
) -> Weights:
    """By tag, the arrays to draw histograms of. Empty if the learner shows gradients, and these items give none."""
    weights = {name: array for name, array in learner.weights(clock, hyper).items() if array.ndim}
    gradients: Weights = {}
    if isinstance(learner, ShowsGradients):
        gradients = learner.gradients(items, clock, hyper, chances)
        weights = {name: array for name, array in weights.items() if name in gradients}  # The rest are statistics.
    groups = {"weights": weights, "gradients": gradients}
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def observation_percentiles(items: Trajectory) -> dict[str, float]:
    """Of the env steps' float leaves: entry by entry while there is room for that, and otherwise leaf by leaf."""
    named = nests.named_leaves(items.observation, "observation")
    floats = [(path, leaf) for path, leaf in named if leaf.dtype.kind == "f" and leaf.size][:_MOST_SERIES]
    item, row = np.nonzero(steps_of(items))
    if not len(item):
        return {}
    series: dict[str, np.ndarray] = {}
    spare = _MOST_SERIES - len(floats)
    for path, leaf in floats:
        size = leaf[0, 0].size
        chosen = np.random.default_rng(0).permutation(len(item))[: max(1, _MOST_NUMBERS // size)]
        values = leaf[item[chosen], row[chosen]].reshape(-1, size)
        if 0 < size - 1 <= spare:
            spare -= size - 1
            series |= {f"{path}/{index}": values[:, index] for index in range(size)}
        else:
            series[path] = values
    return {
        f"{name}/p{percent:02d}": float(value)
        for name, values in series.items()
        for percent, value in zip(_PERCENTILES, np.percentile(values, _PERCENTILES), strict=True)
    }
