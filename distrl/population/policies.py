"""The settings that give a run several policies, and the lineups that follow from them.

A lineup names the policy of each agent in an env. A collector runs one batch of envs for each lineup.
"""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, NamedTuple, TypeVar

from distrl.core.algorithm import Algorithm
from distrl.core.errors import did_you_mean
from distrl.core.settings import Count, Range, SettingError, Settings
from distrl.core.specs import Spaces
from distrl.population.pbt import PBT

Value = TypeVar("Value")
Lineup = dict[str, str]

MAIN = "main"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"  # It becomes part of the names of folders and tables.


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
        """How many lineups there are. That is known before the env's agents are."""
        if isinstance(self.population, PBT):
            return self.population.size
        return 1 + (self.population.pool_size if self.population else 0)


def matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatch.fnmatchcase(name, pattern)


def best_match(by_pattern: Mapping[str, Value] | None, *names: str) -> Value | None:
    """Returns the value for an exact name, or else for the longest pattern that matches one of `names`.

    The order of the patterns cannot decide, since a saved config sorts a dict's keys.
    """
    choices = by_pattern or {}
    exact = [name for name in names if name in choices]
    longest_first = sorted(choices, key=lambda pattern: (-len(pattern), pattern))
    matching = [pattern for pattern in longest_first if any(matches(pattern, name) for name in names)]
    return next((choices[key] for key in exact + matching), None)


class Entry(NamedTuple):
    """One policy's place in a run."""

    base: str  # Its name in the assignment. The members of a population and the past versions of a policy share one.
    kind: Literal["trained", "member", "frozen", "past"] = "trained"
    number: int = 0  # Among those members or past versions.

    @property
    def trains(self) -> bool:
        return self.kind in ("trained", "member")

    @property
    def name(self) -> str:
        return self.base + {"member": f"_{self.number}", "past": f"_past_{self.number}"}.get(self.kind, "")


def make_lineups(settings: Policies, spaces: Mapping[str, Spaces]) -> tuple[dict[str, Entry], list[Lineup]]:
    """Returns the policies by name, with the trained ones first, and the lineups."""
    assignment = _assign(settings, spaces)
    _check_patterns(settings, "frozen", settings.frozen, assignment.values())
    _check_patterns(settings, "algorithms", settings.algorithms or (), assignment.values())
    plain = {
        agent: Entry(base, "frozen" if any(matches(pattern, base) for pattern in settings.frozen) else "trained")
        for agent, base in assignment.items()
    }
    if not any(entry.trains for entry in plain.values()):
        raise SettingError(settings, "frozen", "names every policy, so there is nothing to train. Leave one out.")
    if isinstance(settings.population, PBT):
        lineups = _members(settings, settings.population, plain)
    else:
        lineups = [plain, *(_against_past(settings.population, plain) if settings.population else ())]
    entries = dict.fromkeys(entry for lineup in lineups for entry in lineup.values())
    by_name = {entry.name: entry for entry in sorted(entries, key=lambda entry: not entry.trains)}
    if len(by_name) < len(entries):
        raise SettingError(settings, "assignment", "uses a name that the population needs too. Rename that policy.")
    _check_patterns(settings, "start_from", settings.start_from or (), [*assignment.values(), *by_name])
    return by_name, [{agent: entry.name for agent, entry in lineup.items()} for lineup in lineups]


def agents_by_policy(lineup: Lineup) -> dict[str, list[str]]:
    """Returns the agents that each policy plays in a lineup."""
    return {policy: [agent for agent in lineup if lineup[agent] == policy] for policy in lineup.values()}


def _assign(settings: Policies, spaces: Mapping[str, Spaces]) -> Lineup:
    """Returns the policy that `Policies.assignment` gives each agent."""
    described = {agent: agent_spaces.to_json() for agent, agent_spaces in spaces.items()}
    alike = all(agent_spaces == next(iter(described.values())) for agent_spaces in described.values())
    rule = settings.assignment or ("shared" if alike else "independent")
    if rule == "shared":
        lineup = dict.fromkeys(spaces, MAIN)
    elif rule == "independent":
        lineup = {agent: re.sub(r"[^A-Za-z0-9_]+", "_", agent)[:64] or "_" for agent in spaces}
        if len(set(lineup.values())) < len(lineup):
            raise SettingError(settings, "assignment", "cannot name policies after these agents. Map them in a dict.")
    else:
        assert isinstance(rule, dict)
        _check_patterns(settings, "assignment", rule, spaces, "agent")
        lineup = {agent: best_match(rule, agent) or "" for agent in spaces}
    for name, (first, *others) in agents_by_policy(lineup).items():
        if not name:
            raise SettingError(settings, "assignment", f"gives {first!r} no policy. Add it, or add '*' for the rest.")
        if not re.fullmatch(_NAME, name):
            raise SettingError(settings, "assignment", f"names a policy {name!r}. Use letters, digits, _, . and -.")
        if other := next((agent for agent in others if described[agent] != described[first]), None):
            problem = f"gives {name!r} both {first!r} and {other!r}, whose spaces differ."
            raise SettingError(settings, "assignment", f"{problem} Give them a policy each, as 'independent' does.")
    return lineup


def _check_patterns(
    owner: object, field: str, patterns: Iterable[str], names: Iterable[str], kind: str = "policy"
) -> None:
    """Raises `SettingError` if one of a setting's patterns matches none of `names`."""
    known = list(dict.fromkeys(names))
    for pattern in patterns:
        if not any(matches(pattern, name) for name in known):
            hint = did_you_mean(pattern, known)
            raise SettingError(
                owner, field, f"names {pattern!r}, which is no {kind}: there is {', '.join(known)}.{hint}"
            )


def _members(settings: Policies, pbt: PBT, plain: dict[str, Entry]) -> list[dict[str, Entry]]:
    """Returns a lineup for each member of the population."""
    trained = {entry.base for entry in plain.values() if entry.trains}
    if len(trained) > 1:
        problem = f"is PBT, which evolves one policy, but {', '.join(sorted(trained))} all train."
        raise SettingError(settings, "population", f"{problem} Share a policy, or freeze the others.")
    return [
        {agent: Entry(entry.base, "member", number) if entry.trains else entry for agent, entry in plain.items()}
        for number in range(pbt.size)
    ]


def _against_past(self_play: SelfPlay, plain: dict[str, Entry]) -> list[dict[str, Entry]]:
    """Returns a lineup for each past version, in which that plays all but one side."""
    teams = self_play.teams or [(agent,) for agent in plain]
    _check_patterns(self_play, "teams", (pattern for team in teams for pattern in team), plain, "agent")
    trained = [agent for agent, entry in plain.items() if entry.trains]
    sides = [[agent for agent in trained if any(matches(pattern, agent) for pattern in team)] for team in teams]
    sides = [side for side in sides if 0 < len(side) < len(trained)]
    if not sides:
        raise SettingError(self_play, "teams", "leaves no opponent: self-play needs two sides with agents that train.")
    lineups = []
    for number in range(self_play.pool_size):
        opponents = [agent for agent in trained if agent not in sides[number % len(sides)]]
        lineups.append(plain | {agent: Entry(plain[agent].base, "past", number) for agent in opponents})
    return lineups
