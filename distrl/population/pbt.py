"""Population-based training (Jaderberg et al., 2017): its settings, and its decisions as pure, seeded functions."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np

from distrl.core.settings import Count, Fraction, NonNegative, Range, SettingError, Settings

Hyperparameters = dict[str, float]

_LOG_SCALE_RATIO = 10


@dataclasses.dataclass(frozen=True)
class PBT(Settings):
    """Trains several copies of a policy. The worst take the best ones' state, and mutate their hyperparameters.

    Attributes:
        size: How many members there are. Each takes `max_env_steps`, and has `num_envs` envs in each collector.
        period: A member's env steps between rankings.
        ranges: `(low, high)` for each hyperparameter that evolves, such as `{'learning_rate': (1e-5, 1e-2)}`. A range
            whose ends are a factor of 10 or more apart has a log scale.
        initial: The members' first values, by hyperparameter. Any other starts spread evenly over its range.
        replaced_share: The share of the ranked members that is replaced, each by one from the same share at the top.
            It is at least one member, but 0 turns cloning off.
        mutation: The largest step of a mutation, as a share of the range.
        resample: The chance that a mutation draws from the whole range instead.
        min_episodes: A member is ranked once it has played this many whole episodes since its last clone or restart.
    """

    size: Annotated[int, Range("2 or more", lambda x: x >= 2)] = 4
    period: Count = 20_000
    ranges: dict[str, tuple[NonNegative, NonNegative]] | None = None
    initial: dict[str, tuple[NonNegative, ...]] | None = None
    replaced_share: Annotated[float, Range("from 0 to 0.5", lambda x: 0 <= x <= 0.5)] = 0.25
    mutation: Fraction = 0.2
    resample: Fraction = 0.25
    min_episodes: Count = 10

    def check(self) -> None:
        if not self.ranges:
            raise SettingError(self, "ranges", "is not set. Name what evolves, as in {'learning_rate': (1e-5, 1e-2)}.")
        for name, (low, high) in self.ranges.items():
            if low > high:
                raise SettingError(self, "ranges", f"has {name} from {low:g} down to {high:g}. Put the low end first.")
        for name, values in (self.initial or {}).items():
            if name not in self.ranges:
                raise SettingError(
                    self, "initial", f"names {name!r}, which PBT.ranges does not. Add it there.", "ranges"
                )
            if len(values) != self.size:
                problem = f"has {len(values)} values of {name}, but PBT.size is {self.size}. Give one for each member."
                raise SettingError(self, "initial", problem)

    def first_values(self, member: int, seed: int) -> Hyperparameters:
        """Returns a member's first values, from a Latin hypercube: each member gets its own slice of each range."""
        rng = np.random.default_rng(seed)
        values = {}
        for name, ends in sorted((self.ranges or {}).items()):
            values[name] = _value_at((rng.permutation(self.size)[member] + 0.5) / self.size, *ends)
        return values | {name: given[member] for name, given in (self.initial or {}).items()}

    def resumed_values(self, first: Hyperparameters, evolved: Hyperparameters) -> Hyperparameters:
        """Returns the `evolved` values within the present ranges. One that is new to them gets its `first` value."""
        values = {name: evolved.get(name, value) for name, value in first.items()}
        return values | {name: float(np.clip(values[name], *ends)) for name, ends in (self.ranges or {}).items()}

    def choose_donors(self, scores: Mapping[str, float | None], seed: int) -> dict[str, str]:
        """Returns whose state each of the worst members takes. A member with no score neither gives nor takes."""
        known = {name: score for name, score in scores.items() if score is not None}
        ranked = sorted(known, key=lambda name: (known[name], name))
        wanted = max(1, round(self.replaced_share * len(ranked))) if self.replaced_share else 0
        count = min(wanted, len(ranked) // 2)
        rng = np.random.default_rng(seed)
        donors = {name: ranked[-1 - int(rng.integers(count))] for name in ranked[:count]}
        return {name: donor for name, donor in donors.items() if known[donor] > known[name]}

    def mutate(self, values: Hyperparameters, seed: int) -> Hyperparameters:
        """Returns the values, each moved by a small random step or drawn anew."""
        rng = np.random.default_rng(seed)
        mutated = {}
        for name, ends in sorted((self.ranges or {}).items()):
            nearby = _place_of(values[name], *ends) + rng.uniform(-self.mutation, self.mutation)
            is_resampled = rng.random() < self.resample
            anywhere = rng.random()
            mutated[name] = _value_at(anywhere if is_resampled else nearby, *ends)
        return mutated


def _is_logarithmic(low: float, high: float) -> bool:
    return low > 0 and high / low >= _LOG_SCALE_RATIO * (1 - 1e-9)


def _value_at(place: float, low: float, high: float) -> float:
    """Returns the value at a place in a range, from 0 at the low end to 1 at the high end."""
    value = low * (high / low) ** place if _is_logarithmic(low, high) else low + place * (high - low)
    return float(min(max(value, low), high))


def _place_of(value: float, low: float, high: float) -> float:
    """Returns the place that `_value_at` gives this value for."""
    value = min(max(value, low), high)
    if _is_logarithmic(low, high):
        return math.log(value / low) / math.log(high / low)
    return (value - low) / (high - low) if high > low else 0.0


class Scorecard:
    """Keeps a member's mean return over its latest period, and over as many earlier ones as `min_episodes` needs."""

    def __init__(self, min_episodes: int) -> None:
        self._min_episodes = min_episodes
        self._periods: collections.deque[list[float]] = collections.deque([[0, 0.0]])  # Episodes and their returns.

    def add(self, episodes: int, return_sum: float) -> None:
        self._periods[-1][0] += episodes
        self._periods[-1][1] += return_sum

    def close_period(self) -> float | None:
        """Starts a new period, and returns the score, or None if there are too few episodes."""
        while sum(episodes for episodes, _ in self._periods) - self._periods[0][0] >= self._min_episodes:
            self._periods.popleft()
        episodes, total = map(sum, zip(*self._periods, strict=True))
        if self._periods[-1][0]:
            self._periods.append([0, 0.0])
        return total / episodes if episodes >= self._min_episodes else None
