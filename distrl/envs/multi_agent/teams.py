"""Adapters for teams: envs with a Tuple entry for each agent, and a shared state for a centralised critic."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.core.errors import ConfigError
from distrl.envs.spaces import EnvError, is_text, to_spec
from distrl.envs.wrappers.layers import is_parallel

_TEAM, _OWN = "team", "observation"


def has_paired_tuples(observation_space: Any, action_space: Any) -> bool:
    """Whether both spaces are Tuples of one length, as they are with an entry for each agent."""
    both = isinstance(observation_space, spaces.Tuple) and isinstance(action_space, spaces.Tuple)
    return both and len(observation_space) == len(action_space)


def pays_each_agent(env: Any) -> bool:
    """Whether an env, or a vector env, returns a reward for each entry of its action. It takes a step to see."""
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
    """Gives an env with a Tuple entry for each agent, such as lbforaging's, the interface of a parallel env.

    An agent that is done stays out until the next reset.
    """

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


class TeamState:
    """Adds the field `team` to each agent's observation. One that is no `Dict` becomes the field `observation`.

    Args:
        env: A PettingZoo parallel env, or a gymnasium env with a `Tuple` entry for each agent.
        use_state: Take the env's `state()`, if it has a `state_space`. Otherwise `team` has the `observations` of all
            possible agents, and says which are `present`.
    """

    def __init__(self, env: Any, use_state: bool = True) -> None:
        if isinstance(env, gymnasium.Env) and has_paired_tuples(env.observation_space, env.action_space):
            env = TupleAgents(env)
        if not is_parallel(env):
            raise ConfigError(
                "TeamState needs an env whose agents act at the same time. Take it out of Experiment.wrappers. For "
                "any other env, put what the critic needs in a Dict observation, and name that field in critic_only."
            )
        self.env = env
        own = {agent: env.observation_space(agent) for agent in env.possible_agents}
        team = getattr(env, "state_space", None) if use_state else None
        self._blanks = {agent: _blank(space) for agent, space in own.items()} if team is None else None
        if team is None:
            everyone = spaces.Dict({str(agent): space for agent, space in own.items()})
            team = spaces.Dict(observations=everyone, present=spaces.MultiBinary(len(own)))
        self._dicts = {agent for agent, space in own.items() if isinstance(space, spaces.Dict)}
        if any(_TEAM in own[agent].spaces for agent in self._dicts):
            raise ConfigError(f"TeamState adds the field {_TEAM!r}, which the env has already. Rename the env's.")
        self._spaces = {agent: spaces.Dict(self._joined(agent, space, team)) for agent, space in own.items()}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def observation_space(self, agent: Any) -> spaces.Dict:
        return self._spaces[agent]

    def reset(self, **arguments: Any) -> tuple[Any, ...]:
        observations, infos = self.env.reset(**arguments)
        return self._with_team(observations, set(self.env.agents)), infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        observations, rewards, terminations, *rest = self.env.step(actions)
        # One that was only truncated stays, since values bootstrap from this observation.
        alive = {agent for agent in (*actions, *self.env.agents) if not terminations.get(agent)}
        return self._with_team(observations, alive), rewards, terminations, *rest

    def _with_team(self, observations: dict[Any, Any], alive: set[Any]) -> dict[Any, Any]:
        if self._blanks is None:
            team = self.env.state()
        else:
            seen = {agent: observations[agent] for agent in alive & observations.keys()}
            everyone = {str(agent): seen.get(agent, blank) for agent, blank in self._blanks.items()}
            team = {"observations": everyone, "present": np.array([agent in seen for agent in self._blanks], np.int8)}
        return {agent: self._joined(agent, own, team) for agent, own in observations.items()}

    def _joined(self, agent: Any, own: Any, team: Any) -> dict[str, Any]:
        return {**own, _TEAM: team} if agent in self._dicts else {_OWN: own, _TEAM: team}


def _blank(space: Any) -> Any:
    """Returns what stands for the observation of an agent that is absent."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space))
    if isinstance(space, spaces.Graph):
        return spaces.GraphInstance(np.zeros(0), None, None)
    if isinstance(space, spaces.Sequence):
        return ()
    return "" if is_text(space) else to_spec(space, "observation").nearest_zeros().astype(space.dtype)[()]
