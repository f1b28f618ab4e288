"""The bases of an algorithm's settings: for distrl's own networks, for a replay buffer, and for a dataset."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

from distrl.core.algorithm import Algorithm, Limiter, Mixture, ReplaySpec
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, name_of, scheduled
from distrl.learning.optimizers import Optimizer
from distrl.networks.encoders import Encoder
from distrl.networks.layers import Activation

_OFFLINE_LENGTH = 8  # Of a dataset's windows. Shorter ones mix better, and store more rows twice.

Numbers = float | tuple[float, ...]


def _windows(steps: int, stride: int) -> int:
    """Returns how many windows with `stride` new steps each hold that many `steps`."""
    return max(1, math.ceil(steps / stride))


def rate_limited(settings: Any, stride: int, num_envs: int) -> ReplaySpec:
    """Returns a rate-limited table of windows with `stride` new steps each, for an `OffPolicy` or a `StockAgent`."""
    # Windows go in and come out with the same share of boundary rows, so a ratio of windows is a ratio of steps.
    return ReplaySpec(
        observer="pack",
        length=settings.sequence_length,
        batch=_windows(settings.fused_updates * settings.batch_size, stride),
        capacity=_windows(settings.capacity, stride),
        limiter=Limiter(
            kind="ratio",
            samples_per_insert=settings.updates_per_step * settings.batch_size,
            min_size=_windows(settings.warmup_steps, stride),
            slack=num_envs,
        ),
    )


def check_warmup_fits(settings: Any) -> None:
    """Raises unless the table of an `OffPolicy` or a `StockAgent` can hold its warm-up."""
    if settings.capacity < settings.warmup_steps:
        problem = f"is {settings.capacity}, below {name_of(settings)}.warmup_steps, {settings.warmup_steps}"
        fix = "Raise the first or lower the second."
        raise SettingError(settings, "capacity", f"{problem}, so training would never start. {fix}", "warmup_steps")


@dataclasses.dataclass(frozen=True)
class Neural(Algorithm):
    """The settings that every algorithm with distrl's own networks has. It extends `distrl.Algorithm`.

    Attributes:
        hidden_sizes: The hidden layers of each actor, critic or Q network, after the encoders.
        activation: What follows each hidden layer.
        encoders: Encoders by field, such as `{'observation/camera': @CNN()}`, in place of the defaults.
        normalize_observations: `'running'` keeps statistics of every `Box`, except pixels and whole numbers with an
            encoder of their own. `'warmup'` measures them over the first `normalization_steps` steps, before any
            training, and then fixes them. True is `'running'`.
        normalization_steps: How many steps `'warmup'` measures.
        observation_statistics: Fixed `(mean, deviation)` by field, each a number or a flat list.
        optimizer: Such as `@AdamW()`. None is Adam; for PPO, with an `epsilon` of 1e-5.
    """

    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Activation = "relu"
    encoders: dict[str, Encoder] | None = None
    normalize_observations: Literal["off", "running", "warmup"] | bool = "off"
    normalization_steps: Count = 5000
    observation_statistics: dict[str, tuple[Numbers, Numbers]] | None = None
    optimizer: Optimizer | None = None

    @property
    def needs_torch(self) -> bool:
        return any(encoder.needs_torch for encoder in (self.encoders or {}).values())


@dataclasses.dataclass(frozen=True)
class OffPolicy(Neural):
    """The settings of networks and of a replay buffer, with `replay` and `hyperparameters` written for you.

    A subclass lists its further fields that may change during a run in `more_hyperparameters`.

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
        fused_updates: Updates in one call of the backend. Their minibatches are shuffled from the same windows.
        slack_steps: Env steps that collectors may run ahead of the ratio. None allows one window per env.
        prioritized: The share of each batch that is sampled by its TD error. True is all of it. A window has one
            priority, so shorter windows make it sharper.
        priority_exponent: How strongly priorities count: 0 is uniform, 1 is in proportion.
        importance_exponent: How far importance weights undo that bias: 0 is not at all, 1 is fully.
        recent: The share of each batch that is sampled from the newest steps. The rest is uniform.
        recent_steps: How many env steps count as the newest.
        demonstrations: The share of each batch that comes from `Experiment.dataset` and from overridden steps.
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
        """Raises `SettingError` if the settings do not fit together."""
        name = name_of(self)
        check_warmup_fits(self)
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
        """The number of new steps in each window."""
        return self.sequence_length

    def batch_items(self) -> int:
        """Returns how many windows one call of `update` gets."""
        return _windows(self.fused_updates * self.batch_size, self.stride)

    def replay(self, num_envs: int) -> ReplaySpec:
        """Returns the rate-limited table that the settings describe, for collectors of `num_envs` envs each."""
        batch = self.batch_items()
        prioritized = round(self.prioritized * batch)
        mixture = Mixture(
            prioritized=prioritized,
            priority_exponent=self.priority_exponent,
            recent=round((self.prioritized + self.recent) * batch) - prioritized,
            recent_capacity=_windows(self.recent_steps, self.stride),
            demonstrations=math.ceil(self.demonstrations * batch),
        )
        slack = num_envs if self.slack_steps is None else _windows(self.slack_steps, self.stride)
        spec = rate_limited(self, self.stride, num_envs).with_limiter(slack=slack)
        return dataclasses.replace(spec, batch=batch, mixture=mixture)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        """Returns `gamma`, `learning_rate`, `importance_exponent` and `more_hyperparameters` after `env_steps`."""
        names = ("gamma", "learning_rate", "importance_exponent", *self.more_hyperparameters)
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)


@dataclasses.dataclass(frozen=True)
class Offline(Neural):
    """The settings of an algorithm that learns from `Experiment.dataset`, and has no collectors.

    Whatever counts env steps counts its updates.

    Attributes:
        learning_rate: The optimizer's step size.
        anneal: `['learning_rate']` makes it fall in a straight line to 0 at `max_env_steps`.
        batch_size: Steps in one update.
        fused_updates: Updates in one call of the backend.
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
        """Returns how the dataset is cut into windows and batches. `num_envs` does not matter."""
        batch = _windows(self.fused_updates * self.batch_size, _OFFLINE_LENGTH)
        capacity = _windows(self.capacity, _OFFLINE_LENGTH)
        return ReplaySpec("pack", _OFFLINE_LENGTH, batch, capacity, Limiter("dataset"))

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        """Returns `learning_rate` and `more_hyperparameters` after `env_steps` updates, of `max_env_steps`."""
        return scheduled(self, ("learning_rate", *self.more_hyperparameters), self.anneal, env_steps, max_env_steps)
