"""Percentiles of the observations that a learner trains on."""

import numpy as np

from distrl.core import nests
from distrl.core.types import Trajectory, steps_of

_PERCENTILES = (1, 25, 50, 75, 99)
_MOST_SERIES = 32
_MOST_NUMBERS = 100_000  # For one leaf, so that large ones cost no more than a few milliseconds.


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
