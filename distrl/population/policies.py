"""The settings that give a run more than one policy."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

from distrl.core.algorithm import Algorithm
from distrl.core.settings import Count, Range, Settings
from distrl.population.pbt import PBT

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class SelfPlay(Settings):
    """Besides playing itself, each trained policy plays a pool of its own past versions.

    Attributes:
        pool_size: How many past versions there are. Each collector has `num_envs` further envs for each.
        period: Env steps after which the current weights replace the oldest past version.
        teams: The agents that are on one side, such as `[['red_*'], ['blue_*']]`. None makes each agent a side. The
            current weights take the sides in turn, one for each past version.
    """

    pool_size: Annotated[int, Range("from 1 to 64", lambda x: 1 <= x <= 64)] = 2
    period: Count = 50_000
    teams: tuple[tuple[str, ...], ...] | None = None


@dataclasses.dataclass(frozen=True)
class Policies(Settings):
    """A run's policies, and the agents that they play. A name that picks agents or policies may hold `*`.

    Attributes:
        assignment: `'shared'` is one policy, `main`, for all agents. `'independent'` is one for each, named after it. A
            dict maps agents to policies; the longest match counts. None shares if all agents have the same spaces.
        algorithms: By policy, in place of `Experiment.algorithm`, such as `{'novice': @novice/DQN()}`.
        frozen: The policies that act and never train.
        start_from: By policy: another run's folder, a policy's folder of checkpoints, a checkpoint, or `'fresh'`. Each
            value is applied once; to start afresh again, write `'fresh-2'`.
        population: `@SelfPlay()` or `@PBT()`.
        opponents: Whom eval plays, from each seat: `'random'`, or a run's folder, as in `'runs/a'` or `'runs/a@best'`.
            The reported return is then the one against them. None is `['random']` in a turn-based game with winners.
    """

    assignment: Literal["shared", "independent"] | dict[str, str] | None = None
    algorithms: dict[str, Algorithm] | None = None
    frozen: tuple[str, ...] = ()
    start_from: dict[str, str] | None = None
    population: SelfPlay | PBT | None = None
    opponents: tuple[str, ...] | None = None

    @property
    def num_lineups(self) -> int:
        """It is known before the env's agents are."""
        if isinstance(self.population, PBT):
            return self.population.size
        return 1 + (self.population.pool_size if self.population else 0)


def matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatch.fnmatchcase(name, pattern)


def best_match(by_pattern: Mapping[str, Value] | None, *names: str) -> Value | None:
    """An exact name, or else the longest pattern. Order cannot decide, since a saved config sorts a dict's keys."""
    choices = by_pattern or {}
    exact = (choices[name] for name in names if name in choices)
    longest_first = sorted(choices, key=lambda pattern: (-len(pattern), pattern))
    return next(exact, next((choices[p] for p in longest_first if any(matches(p, name) for name in names)), None))
