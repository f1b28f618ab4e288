"""Gymnasium envs with one Tuple entry and one reward for each agent, such as those of lbforaging."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.envs.spaces import EnvError


def has_paired_tuples(observation_space: Any, action_space: Any) -> bool:
    both = isinstance(observation_space, spaces.Tuple) and isinstance(action_space, spaces.Tuple)
    return both and len(observation_space) == len(action_space)


def pays_each_agent(env: Any) -> bool:
    """Takes a step to see the reward, of an env or a vector env."""
    # Instances may share a space, and with it its random stream.
    space: Any = copy.deepcopy(env.action_space)
    space.seed(0)
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    try:
        env.reset(seed=0)
        reward = env.step(space.sample())[1]
    except ValueError:
        return is_vector  # Gymnasium's own have room for one reward from each env.
    except Exception:
        # A single-agent env may refuse a random action. A broken one fails again in the run, which reports it.
        return False
    return _length(reward[0] if is_vector else reward) == len(space)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or np.ndim(value) > 0 else None


class TupleAgents:
    """Gives such an env the interface of a parallel one. An agent that is done stays out until the next reset."""

    def __init__(self, env: Any) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents: list[str] = []
        self._env = env
        self._actions: dict[str, Any] = {}

    def observation_space(self, agent: str) -> spaces.Space:
        return self._env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> spaces.Space:
        return self._env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, **options: Any) -> tuple[dict[str, Any], Any]:
        result = self._env.reset(seed=seed, **options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvError("The env's reset() must return (observation, info), as gymnasium defines it.")
        self.agents = list(self.possible_agents)
        return self._by_agent(result[0], "observation"), result[1]

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        # The Tuple needs an entry for an agent that has left, so that one's last action stands.
        self._actions.update(actions)
        result = self._env.step(tuple(self._actions[agent] for agent in self.possible_agents))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise EnvError("The env's step() must return (observation, reward, terminated, truncated, info).")
        observation, reward, terminated, truncated, info = result
        # One that is missing from `actions` was flagged as done on an earlier step.
        self.agents = list(actions)
        if not isinstance(info, Mapping) and _length(info) == len(self.possible_agents):
            info = self._by_agent(info, "info")
        flags = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        return self._by_agent(observation, "observation"), self._by_agent(reward, "reward"), *flags, info

    def close(self) -> None:
        self._env.close()

    def _flags(self, value: Any, path: str) -> dict[str, Any]:
        is_shared = _length(value) in (None, 1)
        return dict.fromkeys(self.possible_agents, value) if is_shared else self._by_agent(value, path)

    def _by_agent(self, values: Any, path: str) -> dict[str, Any]:
        if _length(values) != (count := len(self.possible_agents)):
            raise EnvError(f"The env's {path} is {values!r:.200}, but should have an entry for each of {count} agents.")
        return dict(zip(self.possible_agents, values, strict=True))
