"""What DQN and SAC share: a rate-limited table of windows, and transitions cut from them."""

import dataclasses
import math
from typing import Literal

import numpy as np

from distrl.algorithms import returns
from distrl.algorithms.training import gather
from distrl.core import nests
from distrl.core.algorithm import Algorithm, ReplayPlan
from distrl.core.nests import Nest
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole
from distrl.core.types import Array, Trajectory, Weights, steps_of


@dataclasses.dataclass(frozen=True)
class OffPolicy(Algorithm):
    """The settings that every algorithm with a replay buffer has.

    Attributes:
        gamma: The discount per step.
        learning_rate: Adam's step size.
        anneal: `['learning_rate']` makes it fall in a straight line to 0 at `max_env_steps`.
        batch_size: Transitions in one update.
        updates_per_step: Updates for each env step after the warm-up. The rate limiter holds it.
        n_step: Rewards summed before bootstrapping; fewer at the end of an episode or a window.
        capacity: Env steps that replay holds.
        warmup_steps: Env steps of random actions before the first update, once in a run.
        sequence_length: Env steps in a stored window. 1 gives classic replay, at many times the cost.
        fused_updates: Updates in one call of TensorFlow. Their minibatches are shuffled from the same windows.
        slack_steps: Env steps that collectors may run ahead of the ratio. None allows one window per env.
    """

    gamma: Fraction = 0.99
    learning_rate: Schedule = 3e-4
    anneal: tuple[Literal["learning_rate"], ...] = ()
    batch_size: Count = 256
    updates_per_step: Positive = 1.0
    n_step: Count = 1
    capacity: Count = 1_000_000
    warmup_steps: Whole = 1000
    sequence_length: Count = 32
    fused_updates: Count = 32
    slack_steps: Whole | None = None

    def check(self) -> None:
        name = type(self).__name__
        if self.capacity < self.warmup_steps:
            problem = (
                f"is {self.capacity}, below {name}.warmup_steps, {self.warmup_steps}, so training would never start."
            )
            raise SettingError(self, "capacity", f"{problem} Raise the first or lower the second.")
        if self.n_step > self.sequence_length:
            problem = f"is {self.n_step}, but cannot exceed {name}.sequence_length, {self.sequence_length}."
            raise SettingError(self, "n_step", problem)

    def replay(self, num_envs: int) -> ReplayPlan:
        def items(steps: int) -> int:
            return max(1, math.ceil(steps / self.sequence_length))

        # Windows go in and come out with the same share of boundary rows, so a ratio of windows is a ratio of steps.
        return ReplayPlan(
            observer="pack",
            length=self.sequence_length,
            batch=items(self.fused_updates * self.batch_size),
            capacity=items(self.capacity),
            samples_per_insert=self.updates_per_step * self.batch_size,
            min_size=items(self.warmup_steps),
            slack=num_envs if self.slack_steps is None else items(self.slack_steps),
        )


class Transitions:
    """Cuts sampled windows into shuffled minibatches of n-step transitions.

    Boundary rows make the number of transitions vary. Minibatches are always full, and what one call uses too much is
    owed by the next, so that the ratio of updates to steps is exact over time.
    """

    def __init__(self, config: OffPolicy) -> None:
        self._config = config
        plan = config.replay(1)
        self.most_updates = math.ceil(plan.batch * plan.length / config.batch_size)
        self._owed = 0

    def cut(self, items: Trajectory, gamma: float, rng: np.random.Generator) -> tuple[Nest, dict[str, Nest], int]:
        """Returns the rows, the draws and the number of updates, as `Fused` takes them."""
        valid, size = steps_of(items), self._config.batch_size
        steps = np.flatnonzero(valid)
        count = max(0, math.ceil((len(steps) - self._owed) / size))
        self._owed += count * size - len(steps)
        if not count:
            return (), {}, 0
        rewards, discounts = steps_of(items, items.reward), steps_of(items, items.discount)
        target = returns.n_step(rewards, discounts, valid, gamma, self._config.n_step)
        chosen = np.resize(rng.permutation(steps), (self.most_updates, size))
        item = chosen // valid.shape[1]
        draws = {
            "row": (chosen + item).astype(np.int32),
            "next_row": (target.row.take(chosen) + item * items.step_type.shape[1]).astype(np.int32),
            "reward": target.reward.take(chosen),
            "discount": target.discount.take(chosen),
        }
        return nests.merge_axes((items.observation, items.action)), draws, count

    @staticmethod
    def minibatch(rows: Nest, draw: dict[str, Array]) -> dict[str, Nest]:
        """Inside the fused loop: one update's transitions."""
        observation, action = gather(rows, draw["row"])
        next_observation = gather(rows[0], draw["next_row"])
        return draw | {"observation": observation, "action": action, "next_observation": next_observation}

    def state(self) -> Weights:
        return {"transitions/owed": np.array(self._owed)}

    def load(self, state: Weights) -> None:
        self._owed = int(state["transitions/owed"])
