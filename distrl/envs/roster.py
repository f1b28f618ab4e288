"""Follows which agents are in one parallel env, as PettingZoo defines it, while they join and leave."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distrl.core.errors import ConfigError, RunError
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.spaces import FLAG, EnvError, conform
from distrl.envs.wrappers import check_value
from distrl.system import env_progress

UNSEEN = object()  # In place of an observation: the agent's last one stands.


class Outcome(NamedTuple):
    """One agent's part of a step, as the env gave it."""

    step_type: int
    reward: Any = 0.0
    discount: float = 1.0
    observation: Any = UNSEEN


def is_parallel(env: Any) -> bool:
    """Goes by shape, so that PettingZoo need not be installed. Its spaces are functions of the agent."""
    return callable(getattr(env, "observation_space", None)) and not is_turn_based(env)


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def naming(agent: Any, error: RunError) -> RunError:
    return type(error)(f"Agent {str(agent)!r}: {error}")


class Roster:
    """Outcomes are by agent, and leave out the agents that are absent."""

    missing = Outcome(LAST)  # What stands in for those.

    def __init__(self, env: Any, check_spaces: bool = False) -> None:
        self.env = env
        self.possible = list(getattr(env, "possible_agents", ()))
        if not self.possible or len(set(map(str, self.possible))) < len(self.possible):
            raise ConfigError(
                f"The env's possible_agents is {self.possible}. Set it, when the env is made, to every agent that "
                "can appear, each under a name of its own."
            )
        self.present: list[Any] = []
        self._known = set(self.possible)
        self._check_spaces = check_spaces

    def reset(self, seed: int | None = None) -> dict[Any, Outcome]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError("The env's reset() must return (observations, infos), both dicts by agent.")
        outcomes = {agent: Outcome(FIRST, observation=result[0].get(agent, UNSEEN)) for agent in self._listed()}
        if not outcomes:
            raise EnvError("The env has no agents after reset(). It must list at least one in env.agents.")
        return self._settle(outcomes)

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Outcome], Any]:
        """Takes the actions of the agents that are present. Returns the outcomes and the env's infos."""
        if self._check_spaces:
            for agent, action in actions.items():
                check(agent, self.env.action_space(agent), action, "action")
        result = self.env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(x, Mapping) for x in result[:4])):
            raise EnvError(
                "The env's step() must return (observations, rewards, terminations, truncations, infos), "
                "all dicts by agent."
            )
        observations, rewards, terminations, truncations, infos = result
        listed = self._listed()
        present = dict.fromkeys(self.present)
        outcomes = {}
        for agent in present | listed:
            terminated = flag(agent, terminations.get(agent, False), "terminated")
            truncated = flag(agent, truncations.get(agent, False), "truncated")
            stays = agent in listed and not terminated and not truncated
            observation = observations.get(agent, UNSEEN)
            if agent in present:
                reward = rewards.get(agent, 0.0)
                outcomes[agent] = Outcome(MID if stays else LAST, reward, 0.0 if terminated else 1.0, observation)
            elif stays:
                outcomes[agent] = Outcome(FIRST, observation=observation)
        return self._settle(outcomes), infos

    def _listed(self) -> dict[Any, None]:
        try:
            listed = dict.fromkeys(self.env.agents)
        except (AttributeError, TypeError):
            raise EnvError("The env must list the agents that are in play in env.agents.") from None
        if not self._known.issuperset(listed):
            stranger = next(agent for agent in listed if agent not in self._known)
            raise EnvError(f"The env has an agent {stranger!r}. Add it to possible_agents, which is {self.possible}.")
        return listed

    def _settle(self, outcomes: dict[Any, Outcome]) -> dict[Any, Outcome]:
        env_progress.beats[0] += 1
        self.present = [agent for agent, outcome in outcomes.items() if outcome.step_type in (FIRST, MID)]
        for agent, outcome in outcomes.items():
            if outcome.observation is UNSEEN:
                if agent in self.present:
                    problem = "The env returned no observation. Return one, or take the agent out of env.agents."
                    raise naming(agent, EnvError(problem))
            elif self._check_spaces:
                check(agent, self.env.observation_space(agent), outcome.observation, "observation")
        return outcomes


def flag(agent: Any, value: Any, path: str) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    try:
        return bool(conform(FLAG, [value], 1, path)[0])
    except EnvError as error:
        raise naming(agent, error) from None


def check(agent: Any, space: Any, value: Any, path: str) -> None:
    try:
        check_value(space, value, path)
    except EnvError as error:
        raise naming(agent, error) from None
