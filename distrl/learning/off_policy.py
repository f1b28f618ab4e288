"""The settings of a rate-limited table of windows, which off-policy algorithms share."""

import dataclasses
import math
from typing import ClassVar, Literal

from distrl.core.algorithm import Mixture, ReplaySpec
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.learning import sizing
from distrl.learning.neural import Neural


@dataclasses.dataclass(frozen=True)
class OffPolicy(Neural):
    """The settings that every algorithm with a replay buffer has.

    Attributes:
        gamma: The discount per step.
        learning_rate: The optimizer's step size.
        anneal: `['learning_rate']` makes it fall in a straight line to 0 at `max_env_steps`.
        batch_size: Transitions in one update.
        updates_per_step: Updates for each env step after the warm-up. The rate limiter holds it.
        n_step: Rewards summed before bootstrapping; fewer at the end of an episode or a window.
        capacity: Env steps that replay holds.
        warmup_steps: Env steps of random actions before the first update, once in a run.
        sequence_length: Env steps in a stored window. 1 gives classic replay, at many times the cost.
        fused_updates: Updates in one call of TensorFlow. Their minibatches are shuffled from the same windows.
        slack_steps: Env steps that collectors may run ahead of the ratio. None allows one window per env.
        prioritized: The share of each batch that is sampled by its TD error. True is all of it. A window has one
            priority, so shorter windows make it sharper.
        priority_exponent: How strongly priorities count: 0 is uniform, 1 is in proportion.
        importance_exponent: How far importance weights undo that bias: 0 is not at all, 1 is fully.
        recent: The share of each batch that is sampled from the newest steps. The rest is uniform.
        recent_steps: How many env steps count as the newest.
        demonstrations: The share of each batch that comes from `Experiment.dataset`, for the whole run.
    """

    more_hyperparameters: ClassVar[tuple[str, ...]] = ()  # A subclass's fields that may change during a run.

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
    prioritized: Fraction | bool = 0.0
    priority_exponent: Fraction = 0.6
    importance_exponent: Schedule = 0.5
    recent: Fraction = 0.0
    recent_steps: Count = 10_000
    demonstrations: Fraction = 0.0

    def check(self) -> None:
        name = type(self).__name__
        sizing.check_warmup_fits(self)
        if self.prioritized + self.recent > 1:
            problem = f"and {name}.prioritized are shares of a batch, and exceed 1 together."
            raise SettingError(self, "recent", problem, "prioritized")
        if self.demonstrations and self.replay(1).uniform < 1:
            problem = f"leaves no part of a batch to sample uniformly. Lower it, {name}.prioritized or {name}.recent."
            raise SettingError(self, "demonstrations", problem)
        if self.replay(1).pools[0].capacity < self.replay(1).limiter.min_size:
            problem = f"is below {name}.warmup_steps, so training would never start."
            raise SettingError(self, "recent_steps", problem, "warmup_steps")
        if self.n_step > self.sequence_length:
            problem = f"is {self.n_step}, but cannot exceed {name}.sequence_length, {self.sequence_length}."
            raise SettingError(self, "n_step", problem, "sequence_length")

    @property
    def stride(self) -> int:
        """The new steps in each window."""
        return self.sequence_length

    def batch_items(self) -> int:
        """The windows that one call of `update` gets."""
        return sizing.windows(self.fused_updates * self.batch_size, self.stride)

    def replay(self, num_envs: int) -> ReplaySpec:
        batch = self.batch_items()
        prioritized = round(self.prioritized * batch)
        mixture = Mixture(
            prioritized=prioritized,
            priority_exponent=self.priority_exponent,
            recent=round((self.prioritized + self.recent) * batch) - prioritized,
            recent_capacity=sizing.windows(self.recent_steps, self.stride),
            demonstrations=math.ceil(self.demonstrations * batch),
        )
        slack = num_envs if self.slack_steps is None else sizing.windows(self.slack_steps, self.stride)
        spec = sizing.rate_limited(self, self.stride, num_envs).with_limiter(slack=slack)
        return dataclasses.replace(spec, batch=batch, mixture=mixture)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "learning_rate", "importance_exponent", *self.more_hyperparameters)
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)
