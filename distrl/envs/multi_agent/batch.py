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
from distrl.envs.multi_agent.agents import UNSEEN, ActiveAgents, Outcome, TurnOrder, about_agent
from distrl.envs.overrides import OVERRIDE, Executed, plain_overrides
from distrl.envs.spaces import REWARD, EnvError, MaxItems, conform, stack, to_spaces, unstack
from distrl.envs.wrappers.layers import copy_observations, is_turn_based, share_an_array
from distrl.envs.wrappers.seeding import seed_globals


class MultiAgentEnvs(SyncEnvs):
    """Steps PettingZoo envs, parallel or turn-based, one after the other."""

    def __init__(
        self,
        envs: Sequence[Any],
        info_names: Iterable[str] = (),
        check_spaces: bool = False,
        max_items: MaxItems = None,
    ) -> None:
        self.size, self.takes_turns = len(envs), is_turn_based(envs[0])
        self._trackers = [(TurnOrder if self.takes_turns else ActiveAgents)(env, check_spaces) for env in envs]
        self._names = {agent: str(agent) for agent in self._trackers[0].possible}
        self.spaces = {name: _spaces(envs[0], agent, max_items) for agent, name in self._names.items()}
        self._info_names = tuple(info_names)
        self._observations: dict[str, Nest] = {}

    def reset(self, seeds: Sequence[int]) -> Tick:
        self._observations = {name: _filler(spaces.observation, self.size) for name, spaces in self.spaces.items()}
        outcomes = self._reset(seeds)
        if self.size > 1 and share_an_array(*([*by_agent.values()] for by_agent in outcomes[:2])):
            for tracker in self._trackers:
                copy_observations(tracker.env)
            outcomes = self._reset(seeds)
        return self._tick(outcomes, no_infos(self._info_names, self.size))

    def step(self, actions: dict[str, Nest]) -> Tick:
        columns = {agent: unstack(actions[name]) for agent, name in self._names.items()}
        results = [
            tracker.step({agent: columns[agent][env] for agent in tracker.present})
            if tracker.present
            else (tracker.reset(), {})
            for env, tracker in enumerate(self._trackers)
        ]
        outcomes, infos = zip(*results, strict=True)
        tick = self._tick(outcomes, team_infos(self._info_names, infos, self._trackers[0].possible))
        return tick._replace(executed=self._overrides(infos))

    def close(self) -> None:
        for tracker in self._trackers:
            if hasattr(tracker.env, "close"):
                tracker.env.close()

    def first(self, count: int) -> SyncEnvs:
        fewer = copy.copy(self)
        fewer.size, fewer._trackers = min(count, self.size), self._trackers[:count]
        return fewer

    def _overrides(self, infos: Sequence[Any]) -> Executed:
        executed: Executed = {}
        for agent, name in self._names.items():
            executed |= plain_overrides(name, [info.get(agent) if isinstance(info, dict) else None for info in infos])
        if executed and self.takes_turns:
            raise ConfigError(
                f"A turn-based env's info outlasts its move, so it cannot give {OVERRIDE!r}. Remove that."
            )
        return executed

    def _reset(self, seeds: Sequence[int]) -> list[dict[Any, Outcome]]:
        seed_globals(seeds[0])
        return [tracker.reset(seed) for tracker, seed in zip(self._trackers, seeds, strict=True)]

    def _tick(self, outcomes: Sequence[dict[Any, Outcome]], info: dict[str, np.ndarray]) -> Tick:
        """Joins each env's outcomes, by agent, into one tick."""
        steps, missing = {}, self._trackers[0].missing
        for agent, name in self._names.items():
            try:
                steps[name] = self._time_step(name, [by_agent.get(agent, missing) for by_agent in outcomes])
            except EnvError as error:
                raise about_agent(agent, error) from None
        return Tick(steps, np.array([not tracker.present for tracker in self._trackers]), info)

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
        raise about_agent(agent, error) from None


def _filler(spec: Nest, size: int) -> Nest:
    """Returns the observation of an absent agent. Its mask allows every action, since a policy still acts on it."""
    filler = nests.map_leaves(lambda leaf: leaf.nearest_zeros(size), spec)
    if isinstance(filler, dict) and MASK_KEY in filler:
        filler[MASK_KEY] = nests.map_leaves(np.ones_like, filler[MASK_KEY])
    return filler
