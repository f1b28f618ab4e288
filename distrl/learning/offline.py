"""The settings of an algorithm that learns from a dataset."""

import dataclasses
from typing import ClassVar, Literal

from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.core.settings import Count, Schedule, scheduled
from distrl.learning.neural import Neural
from distrl.learning.sizing import windows

_LENGTH = 8  # Shorter windows mix better, and store more rows twice.


@dataclasses.dataclass(frozen=True)
class Offline(Neural):
    """It learns from `Experiment.dataset`, and has no collectors. Whatever counts env steps counts its updates.

    Attributes:
        learning_rate: The optimizer's step size.
        anneal: `['learning_rate']` makes it fall in a straight line to 0 at `max_env_steps`.
        batch_size: Steps in one update.
        fused_updates: Updates in one call of TensorFlow.
        capacity: The most steps in memory, of which they get a quarter at most. A larger dataset streams.
    """

    more_hyperparameters: ClassVar[tuple[str, ...]] = ()  # A subclass's fields that may change during a run.
    n_step: ClassVar[int] = 1
    prioritized: ClassVar[float] = 0.0

    hidden_sizes: tuple[Count, ...] = (256, 256)
    normalize_observations: Literal["off", "running", "warmup"] | bool = "running"
    learning_rate: Schedule = 1e-3
    anneal: tuple[Literal["learning_rate"], ...] = ("learning_rate",)
    batch_size: Count = 256
    fused_updates: Count = 50
    capacity: Count = 2_000_000

    def replay(self, num_envs: int) -> ReplaySpec:
        batch = windows(self.fused_updates * self.batch_size, _LENGTH)
        return ReplaySpec("pack", _LENGTH, batch, windows(self.capacity, _LENGTH), Limiter("dataset"))

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        return scheduled(self, ("learning_rate", *self.more_hyperparameters), self.anneal, env_steps, max_env_steps)
