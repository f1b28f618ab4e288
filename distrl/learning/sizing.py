"""The sizes of an algorithm's tables, from settings that count env steps."""

import math
from typing import Any

from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.core.settings import SettingError


def windows(steps: int, stride: int) -> int:
    return max(1, math.ceil(steps / stride))


def rate_limited(settings: Any, stride: int, num_envs: int) -> ReplaySpec:
    """A table of windows with `stride` new steps each. `settings` is an `OffPolicy` or a `StockAgent`."""
    # Windows go in and come out with the same share of boundary rows, so a ratio of windows is a ratio of steps.
    return ReplaySpec(
        observer="pack",
        length=settings.sequence_length,
        batch=windows(settings.fused_updates * settings.batch_size, stride),
        capacity=windows(settings.capacity, stride),
        limiter=Limiter(
            kind="ratio",
            samples_per_insert=settings.updates_per_step * settings.batch_size,
            min_size=windows(settings.warmup_steps, stride),
            slack=num_envs,
        ),
    )


def check_warmup_fits(settings: Any) -> None:
    if settings.capacity < settings.warmup_steps:
        problem = f"is {settings.capacity}, below {type(settings).__name__}.warmup_steps, {settings.warmup_steps}"
        fix = "Raise the first or lower the second."
        raise SettingError(settings, "capacity", f"{problem}, so training would never start. {fix}", "warmup_steps")
