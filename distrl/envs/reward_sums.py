"""Checks that what a turn-based env's `last()` pays is the sum of its `rewards`, and mends the two usual omissions.

In PettingZoo's AEC API, a move sets the mover's entry of `_cumulative_rewards` to 0, puts what each agent earns in
`rewards`, and adds that to `_cumulative_rewards`, which `last()` reads.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distrl.core.errors import ConfigError

Amounts = dict[Any, float]  # By agent.


class RewardSums:
    """An env that never fills `rewards` keeps its own sums, and is left alone."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._accumulates: bool | None = None  # Whether the env adds `rewards` to its sums. None until it has paid.

    @contextlib.contextmanager
    def around_move(self, mover: Any) -> Iterator[None]:
        """Makes the sums right after the move in the block, or raises `ConfigError` if that cannot be known."""
        before, old_rewards = _amounts(self._env, "_cumulative_rewards"), getattr(self._env, "rewards", None)
        paid_before = _amounts(self._env, "rewards")
        yield
        sums, paid = _amounts(self._env, "_cumulative_rewards"), _amounts(self._env, "rewards")
        has_paid = any(paid.values())
        if not sums or not (has_paid or self._accumulates is not None):
            return
        kept = before | {mover: 0.0}
        due = {agent: kept.get(agent, 0.0) + paid.get(agent, 0.0) for agent in sums}
        # The mover's own sum may or may not have been set to 0.
        gains = [{agent: sums[agent] - start.get(agent, 0.0) for agent in sums} for start in (kept, before)]
        has_added, has_not = (any(_are_close(gain, x) for gain in gains) for x in (paid, {}))
        if self._accumulates is None:
            self._accumulates = has_added
        # Rewards that are not added, and stand as they did before the move, may be left over from an earlier one.
        is_old = has_paid and self._env.rewards is old_rewards and any(paid_before.items() & _nonzero(paid).items())
        if not (has_added if self._accumulates else has_not and not is_old):
            raise ConfigError(
                f"After a move of {str(mover)!r}, the env's rewards are {paid}, but its _cumulative_rewards, which "
                f"last() returns, went from {before} to {sums}. In step(), set the mover's cumulative reward to 0, "
                "set every agent's entry of rewards to what this move pays it, and call self._accumulate_rewards()."
            )
        if not _are_close(sums, due):
            self._env._cumulative_rewards.update(due)


def _amounts(env: Any, name: str) -> Amounts:
    found = getattr(env, name, None)
    items = found.items() if isinstance(found, Mapping) else ()
    return {agent: float(x if isinstance(x, int | float) else np.sum(x)) for agent, x in items}


def _nonzero(amounts: Amounts) -> Amounts:
    return {agent: amount for agent, amount in amounts.items() if amount}


def _are_close(amounts: Amounts, others: Amounts) -> bool:
    return all(math.isclose(x, others.get(agent, 0.0), rel_tol=1e-3, abs_tol=1e-5) for agent, x in amounts.items())
