"""Which steps are recent enough for an on-policy update."""

import numpy as np

from distrl.core.algorithm import Clock
from distrl.core.types import UNKNOWN, Trajectory, steps_of

SLOW_METRIC = "policy/slow_env_share"  # Of the steps: those that went stale while their env filled its window.


def usable_steps(
    items: Trajectory, clock: Clock, max_lag: int, whole_items: bool = False
) -> tuple[np.ndarray, dict[str, float]]:
    """A `[B, L]` mask, and metrics on the lag. With `whole_items`, one stale step masks its item."""
    valid = steps_of(items)
    generation, version = (steps_of(items, items.policy_info[name]) for name in ("generation", "version"))
    current = valid & ((generation == clock.generation) | (generation == UNKNOWN))
    lag = np.where(version == UNKNOWN, 0, clock.version - version)
    usable = current & (lag <= max_lag)
    if whole_items:
        usable &= (usable == valid).all(1, keepdims=True)
    metrics = {"policy/masked_share": float((valid & ~usable).sum() / max(valid.sum(), 1))}
    if (stale := current & (lag > max_lag)).any():
        # In lockstep, a window takes two rounds at most, and so has steps of two versions at most.
        filled_slowly = np.count_nonzero(np.diff(version), axis=1) > 1
        metrics[SLOW_METRIC] = float(stale[filled_slowly].sum() / valid.sum())
    if current.any():
        metrics["policy/lag"] = float(lag[current].mean())
    return usable, metrics
