"""Gives each step some goals that its episode reached later (Andrychowicz et al., 2017). This needs the env."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.nests import Nest
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, HINDSIGHT, Trajectory, steps_of
from distrl.replay.packer import Packer, sealed
from distrl.replay.windows import PaddedCutter

_LONGEST_WAIT = 1000  # Steps. A longer episode is relabelled in parts.
NOTE = "note"  # In `policy_info`, until a row is cut: what the env needs to judge that step again.

# From an episode's `rows [T+1]`, their notes and `goals [T, K, ...]` to the rewards and discounts `[T, K]`.
Judge = Callable[[Trajectory, np.ndarray, Nest], tuple[np.ndarray, np.ndarray]]


def no_goals(observation: Nest, count: int, rows: int) -> dict[str, Nest]:
    """For `policy_info`, shaped by an `observation [B, ...]`."""
    numbers = {name: np.zeros((rows, count), np.float32) for name in ("reward", "discount")}
    goal = nests.zeros_like_rows(observation[DESIRED_GOAL], rows, count)
    return {HINDSIGHT: {"goal": goal, "known": np.zeros((rows, count), bool), **numbers}}


class HindsightCutter(PaddedCutter):
    """Holds each episode until its end, and then packs it."""

    def __init__(self, spec: ReplaySpec, judge: Judge, seed: Any) -> None:
        super().__init__(_LONGEST_WAIT)
        self._count, self._judge, self._packer = spec.hindsight, judge, Packer(spec)
        self._rng, self._is_draining = np.random.default_rng(seed), False

    def _drain(self, envs: np.ndarray) -> None:
        self._is_draining = True

    def _collect(self) -> Trajectory | None:
        episodes, items = super()._collect(), []
        for index, steps in enumerate(steps_of(episodes).sum(1) if episodes else []):
            rows = nests.take(episodes, np.s_[index, : steps + 1])
            items += self._packer.add(self._with_goals(sealed(rows)))
        if self._is_draining:
            items, self._is_draining = items + self._packer.flush(), False
        return nests.concatenate(items) if items else None

    def _with_goals(self, rows: Trajectory) -> Trajectory:
        size, info = len(rows.step_type), dict(rows.policy_info)
        steps = np.arange(size - 1)[:, None].repeat(self._count, 1)
        goals = nests.take(rows.observation[ACHIEVED_GOAL], self._rng.integers(steps + 1, size))
        reward, discount = self._judge(rows, info.pop(NOTE), goals)
        info |= no_goals(rows.observation, self._count, size)
        nests.put(info[HINDSIGHT], np.s_[:-1], {"goal": goals, "known": True, "reward": reward, "discount": discount})
        return rows._replace(policy_info=info)
