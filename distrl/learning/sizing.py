"""The sizes of an algorithm's tables, from settings that count env steps."""

import math
from typing import Any

from distrl.core.algorithm import ReplaySpec
from distrl.core.settings import SettingError


def windows(steps: int, stride: int) -> int:
    return max(1, math.ceil(steps / stride))


def queue_capacity(batch: int, num_envs: int) -> int:
    """The round that completes a batch does not fit, so its collector waits for the learner to take the batch.

    That keeps the lag at one version, while collecting and training still overlap. All but one item of that round fit,
    since the server is slow to hand items over one at a time.
    """
    return max(1, batch // num_envs * num_envs - 1)


def rate_limited(settings: Any, stride: int, num_envs: int) -> ReplaySpec:
    """A table of windows with `stride` new steps each. `settings` is an `OffPolicy` or a `StockAgent`."""
    # Windows go in and come out with the same share of boundary rows, so a ratio of windows is a ratio of steps.
    return ReplaySpec(
        observer="pack",
        length=settings.sequence_length,
        batch=windows(settings.fused_updates * settings.batch_size, stride),
        capacity=windows(settings.capacity, stride),
        samples_per_insert=settings.updates_per_step * settings.batch_size,
        min_size=windows(settings.warmup_steps, stride),
        slack=num_envs,
    )


def check_warmup_fits(settings: Any) -> None:
    if settings.capacity < settings.warmup_steps:
        problem = f"is {settings.capacity}, below {type(settings).__name__}.warmup_steps, {settings.warmup_steps}"
        raise SettingError(
            settings, "capacity", f"{problem}, so training would never start. Raise the first or lower the second."
        )
