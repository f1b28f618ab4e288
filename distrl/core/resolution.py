"""Refuses values whose variation float32 loses. Networks compute in float32, and replay stores floats as that."""

import math
from typing import Any

import numpy as np

from distrl.core.errors import ConfigError

_LEAST_LEVELS = 16  # Of float32, that an entry's values must span.
NOTICEABLE = 1e-3  # A smaller variation may be the jitter of a simulated body at rest.
_ROUNDING = 1e-13  # Of float64, as a share of a constant.
_ROWS, _ROWS_PER_BATCH, _MOST_ENTRIES = 512, 4, 1024


def check_resolution(rows: np.ndarray, path: str, span: np.ndarray) -> None:
    """Raises `ConfigError` if float32 merges the values of an entry of `rows [N, entries]`.

    `span` is the width of each entry's space.
    """
    exact = rows.astype(np.longdouble)  # It holds any int64.
    # Zeros are often placeholders, and would hide how close the other values are.
    exact = np.where(exact == 0, exact[np.abs(exact).argmax(0), np.arange(exact.shape[1])], exact)
    size, spread = np.abs(exact).max(0), np.ptp(exact, axis=0)
    varies = spread > (_ROUNDING * size if rows.dtype.kind == "f" else 0)
    is_lost = varies & is_too_narrow(size, spread)
    is_all_there_is = path == "observation" and (is_lost == varies).all()
    matters = is_all_there_is | (spread > np.minimum(NOTICEABLE, span / 100))
    for entry in np.flatnonzero(is_lost & matters):
        values = np.unique(exact[:, entry])
        if len(np.unique(values.astype(np.float32))) < len(values):
            raise too_narrow(f"The {path}" + " has an entry that" * (exact.shape[1] > 1), values[0], values[-1])


def is_too_narrow(size: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Whether float32 has too few numbers within `spread` of each other, at this `size`."""
    return np.asarray(spread < _LEAST_LEVELS * np.finfo(np.float32).eps / 2 * size)


def too_narrow(subject: str, least: float, most: float) -> ConfigError:
    return ConfigError(
        f"{subject} varies by only {float(most - least):.3g} around {float(least):.10g}. Networks compute in "
        "float32, which lacks the precision to tell those values apart. Subtract a constant from them, or leave "
        "them out."
    )


class ResolutionCheck:
    """Checks the first rows of a stream of batches, and then those together with ever rarer samples of the rest."""

    def __init__(self, span: np.ndarray) -> None:
        self._entries = np.arange(0, span.size, span.size // _MOST_ENTRIES + 1)
        self._span = span.reshape(-1)[self._entries]
        self._rows: list[np.ndarray] = []
        self._period, self._skips = 1, 0

    def add(self, values: Any, path: str) -> None:
        """Takes a batch of values as the env gave it, before any conversion."""
        if self._skips > 0:
            self._skips -= 1
            return
        batch = np.asarray(values)
        if batch.size:
            rows = batch[:: math.ceil(len(batch) / _ROWS_PER_BATCH)]
            rows = rows.reshape(len(rows), -1)[:, self._entries]
            self._rows.extend(rows if rows.dtype.kind in "iu" else rows.astype(np.float64))
        if len(self._rows) >= _ROWS:
            sample, self._rows = self._rows, []  # A caller that survives a refusal starts afresh.
            check_resolution(np.array(sample), path, self._span)
            self._rows, self._period = sample[: _ROWS // 2], 8 * self._period
        self._skips = self._period - 1
