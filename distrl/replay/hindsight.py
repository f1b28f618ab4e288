"""Gives each step some goals that its episode reached later (Andrychowicz et al., 2017). This needs the env."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, HINDSIGHT, Trajectory, steps_of
from distrl.replay.packer import Packer, sealed
from distrl.replay.windows import PaddedCutter

_LONGEST_WAIT = 1000  # Steps. A longer episode is relabelled in parts.
_CHECKED_STEPS = 2000

log = logging.getLogger(__name__)


def no_goals(observation: Nest, count: int, rows: int) -> dict[str, Nest]:
    """For `policy_info`, shaped by an `observation [B, ...]`."""
    numbers = {name: np.zeros((rows, count), np.float32) for name in ("reward", "discount")}
    goal = nests.zeros_like_rows(observation[DESIRED_GOAL], rows, count)
    return {HINDSIGHT: {"goal": goal, "known": np.zeros((rows, count), bool), **numbers}}


class Goals:
    """The env's own verdict on a goal. It is asked about one at a time, since not every env takes a batch."""

    def __init__(self, env: Any) -> None:
        if env is None or not env.has_wrapper_attr("compute_reward"):
            raise ConfigError(
                "hindsight needs a gymnasium env with compute_reward(achieved_goal, desired_goal, info), as "
                "gymnasium-robotics defines it. Add that method to a plain env, or turn hindsight off."
            )
        names = filter(env.has_wrapper_attr, ("compute_reward", "compute_terminated"))
        self._methods: dict[str, Callable[..., Any]] = {name: env.get_wrapper_attr(name) for name in names}
        self._unchecked = _CHECKED_STEPS

    def outcomes(self, rows: Trajectory, goals: Nest, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward and the discount that each of these steps would have had with its entry of `goals`."""
        achieved = nests.take(rows.observation[ACHIEVED_GOAL], steps + 1)
        reward, discount = self._ask("compute_reward", achieved, goals), rows.discount[steps]
        if "compute_terminated" not in self._methods:
            return reward, discount
        # An end that the real goal does not explain, such as a fall, stands with any goal.
        ends = np.flatnonzero(discount == 0)
        real = nests.take(rows.observation[DESIRED_GOAL], steps[ends])
        discount[ends] = self._ask("compute_terminated", nests.take(achieved, ends), real) != 0
        return reward, discount * (self._ask("compute_terminated", achieved, goals) == 0)

    def check(self, rows: Trajectory) -> None:
        """Warns once if the two kinds of step are paid by different rules."""
        if self._unchecked <= 0:
            return
        steps = np.arange(len(rows.step_type) - 1)
        self._unchecked -= len(steps)
        computed = self.outcomes(rows, nests.take(rows.observation[DESIRED_GOAL], steps), steps)[0]
        wrong = np.flatnonzero(~np.isclose(computed, rows.reward[steps], 1e-3, 1e-4))
        if len(wrong) > len(steps) / 4:  # Rounding to float32 can tip a few over a threshold.
            self._unchecked = 0
            log.warning(
                f"the env paid {rows.reward[wrong[0]]:g} for a step that compute_reward values at "
                f"{computed[wrong[0]]:g}, so hindsight learns from two kinds of reward. Make the two agree, and remove "
                "any wrapper that changes rewards or goals."
            )

    def _ask(self, method: str, achieved: Nest, desired: Nest) -> np.ndarray:
        count = len(nests.leaves(achieved)[0])
        try:
            answers = [self._methods[method](nests.take(achieved, i), nests.take(desired, i), {}) for i in range(count)]
            numbers = np.array(answers, np.float32).reshape(count)
        except Exception as error:
            raise ConfigError(
                f"The env's {method} failed on a goal in hindsight: {type(error).__name__}: {error}. It must return "
                "one number from the two goals alone, since its info is empty."
            ) from error
        if not np.isfinite(numbers).all():
            raise ConfigError(f"The env's {method} returned NaN, infinity or None for a goal in hindsight. Fix it.")
        return numbers


class HindsightCutter(PaddedCutter):
    """Holds each episode until its end, and then packs it."""

    def __init__(self, spec: ReplaySpec, goals: Goals, seed: Any) -> None:
        super().__init__(_LONGEST_WAIT)
        self._count, self._goals, self._packer = spec.hindsight, goals, Packer(spec)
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
        self._goals.check(rows)
        size = len(rows.step_type)
        steps, places = np.indices((size - 1, self._count)).reshape(2, -1)
        goals = nests.take(rows.observation[ACHIEVED_GOAL], self._rng.integers(steps + 1, size))
        reward, discount = self._goals.outcomes(rows, goals, steps)
        info = no_goals(rows.observation, self._count, size)
        nests.put(
            info[HINDSIGHT], (steps, places), {"goal": goals, "known": True, "reward": reward, "discount": discount}
        )
        return rows._replace(policy_info=rows.policy_info | info)
