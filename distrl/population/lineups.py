"""A lineup names the policy of each agent in an env. A collector runs one batch of envs for each lineup."""

from collections.abc import Sequence

Lineup = dict[str, str]

MAIN = "main"


def make_lineups(agents: Sequence[str]) -> list[Lineup]:
    return [dict.fromkeys(agents, MAIN)]


def agents_by_policy(lineup: Lineup) -> dict[str, list[str]]:
    return {policy: [agent for agent in lineup if lineup[agent] == policy] for policy in lineup.values()}
