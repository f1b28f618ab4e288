"""A batch of multi-agent envs.

Every possible agent has a row on every tick, so the batch stays rectangular. An agent that is absent repeats its
boundary row, which the data contract already masks. One that waits for its turn has a row that says so.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import MASK_KEY, TimeStep
from distrl.envs.batch import SyncEnvs, Tick
from distrl.envs.infos import no_infos, team_infos
from distrl.envs.layers import copy_observations, share_an_array
from distrl.envs.padding import MaxItems
from distrl.envs.roster import UNSEEN, Outcome, Roster, is_turn_based, naming
from distrl.envs.spaces import REWARD, EnvError, conform, stack, to_spaces, unstack
from distrl.envs.streams import seed_globals
from distrl.envs.turns import Turns


class ParallelEnvs(SyncEnvs):
    """Steps each of PettingZoo's envs, parallel or turn-based, in turn."""

    def __init__(
        self,
        envs: Sequence[Any],
        info_names: Iterable[str] = (),
        check_spaces: bool = False,
        max_items: MaxItems = None,
    ) -> None:
        self.size, self.takes_turns = len(envs), is_turn_based(envs[0])
        self._rosters = [(Turns if self.takes_turns else Roster)(env, check_spaces) for env in envs]
        self._names = {agent: str(agent) for agent in self._rosters[0].possible}
        self.spaces = {name: _spaces(envs[0], agent, max_items) for agent, name in self._names.items()}
        self._info_names = tuple(info_names)
        self._observations: dict[str, Nest] = {}

    def reset(self, seeds: Sequence[int]) -> Tick:
        self._observations = {name: _filler(spaces.observation, self.size) for name, spaces in self.spaces.items()}
        outcomes = self._reset(seeds)
        if self.size > 1 and share_an_array(*([*by_agent.values()] for by_agent in outcomes[:2])):
            for roster in self._rosters:
                copy_observations(roster.env)
            outcomes = self._reset(seeds)
        return self._tick(outcomes, no_infos(self._info_names, self.size))

    def step(self, actions: dict[str, Nest]) -> Tick:
        columns = {agent: unstack(actions[name]) for agent, name in self._names.items()}
        results = [
            roster.step({agent: columns[agent][env] for agent in roster.present})
            if roster.present
            else (roster.reset(), {})
            for env, roster in enumerate(self._rosters)
        ]
        outcomes, infos = zip(*results, strict=True)
        return self._tick(outcomes, team_infos(self._info_names, infos, self._rosters[0].possible))

    def close(self) -> None:
        for roster in self._rosters:
            if hasattr(roster.env, "close"):
                roster.env.close()

    def first(self, count: int) -> SyncEnvs:
        fewer = copy.copy(self)
        fewer.size, fewer._rosters = min(count, self.size), self._rosters[:count]
        return fewer

    def _reset(self, seeds: Sequence[int]) -> list[dict[Any, Outcome]]:
        seed_globals(seeds[0])
        return [roster.reset(seed) for roster, seed in zip(self._rosters, seeds, strict=True)]

    def _tick(self, outcomes: Sequence[dict[Any, Outcome]], info: dict[str, np.ndarray]) -> Tick:
        steps, missing = {}, self._rosters[0].missing
        for agent, name in self._names.items():
            try:
                steps[name] = self._time_step(name, [by_agent.get(agent, missing) for by_agent in outcomes])
            except EnvError as error:
                raise naming(agent, error) from None
        return Tick(steps, np.array([not roster.present for roster in self._rosters]), info)

    def _time_step(self, name: str, outcomes: Sequence[Outcome]) -> TimeStep:
        step_types, rewards, discounts, seen = zip(*outcomes, strict=True)
        # From our own copy, since an env may have changed the array that it returned.
        last = self._observations[name]
        values = [nests.take(last, env) if value is UNSEEN else value for env, value in enumerate(seen)]
        self._observations[name] = observation = stack(self.spaces[name].observation, values, "observation")
        reward = conform(REWARD, rewards, self.size, "reward")
        return TimeStep(np.array(step_types, np.int32), reward, np.array(discounts, np.float32), observation)


def _spaces(env: Any, agent: Any, max_items: MaxItems) -> Spaces:
    try:
        return to_spaces(env.observation_space(agent), env.action_space(agent), max_items=max_items)
    except ConfigError as error:
        raise naming(agent, error) from None


def _filler(spec: Nest, size: int) -> Nest:
    """The observation nearest to zero. Its mask allows every action, since a policy acts on it all the same."""
    filler = nests.map_leaves(lambda leaf: leaf.nearest_zeros(size), spec)
    if isinstance(filler, dict) and MASK_KEY in filler:
        filler[MASK_KEY] = nests.map_leaves(np.ones_like, filler[MASK_KEY])
    return filler
