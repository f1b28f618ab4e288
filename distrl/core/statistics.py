"""The confidence interval of a mean."""

import math

import numpy as np
from numpy.typing import ArrayLike

# The 97.5% quantiles of Student's t, from 1 degree of freedom.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def interval(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ends `[...]` of Student's 95% interval of the mean of `samples [N, ...]`. `N` is 2 or more."""
    values = np.asarray(samples, float)
    freedom = len(values) - 1
    factor = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 1.96 + 2.6 / freedom
    half = factor * values.std(0, ddof=1) / math.sqrt(len(values))
    return values.mean(0) - half, values.mean(0) + half
