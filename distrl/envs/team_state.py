"""Gives each agent of a team what a centralised critic needs."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.core.errors import ConfigError
from distrl.envs.roster import is_parallel
from distrl.envs.spaces import is_text, to_spec
from distrl.envs.tuples import TupleAgents, has_paired_tuples

_TEAM, _OWN = "team", "observation"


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
    """What stands for the observation of an agent that is absent."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space))
    if isinstance(space, spaces.Graph):
        return spaces.GraphInstance(np.zeros(0), None, None)
    if isinstance(space, spaces.Sequence):
        return ()
    return "" if is_text(space) else to_spec(space, "observation").nearest_zeros().astype(space.dtype)[()]
