"""Gymnasium's wrappers on a turn-based env: each agent gets an instance of its own, which sees that agent's turns."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

from distrl.core.errors import ConfigError
from distrl.core.types import MASK_KEY
from distrl.envs.per_agent import View

Turn = tuple[Any, ...]  # What `last()` returns: the observation, the reward, both flags and the info.


def per_turn(env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> Any:
    wrapped = PerTurn(env, wrapper)
    if isinstance(wrapped.sample_wrapper, wrappers.RepeatAction):
        raise ConfigError("RepeatAction cannot apply to a turn-based env. Take it out of Experiment.wrappers.")
    if isinstance(wrapped.sample_wrapper, wrappers.TimeLimit):
        return TurnLimit(env, wrapped.sample_wrapper._max_episode_steps)
    return wrapped


def _turn_of(env: Any, agent: Any) -> Turn:
    if isinstance(env, _Layer):
        return env.turn_of(agent)
    if agent == env.agent_selection:
        return tuple(env.last())
    flags = (env.terminations[agent], env.truncations[agent])
    return env.observe(agent), env._cumulative_rewards[agent], *flags, env.infos[agent]


class _Layer:
    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("env", "_distrl_score"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def turn_of(self, agent: Any) -> Turn:
        return _turn_of(self.env, agent)

    def last(self, observe: bool = True) -> Turn:
        return self.turn_of(self.agent_selection)

    def agent_iter(self, max_iter: int = 2**63) -> Iterator[Any]:
        while self.agents and max_iter:
            max_iter -= 1
            yield self.agent_selection


class TurnLimit(_Layer):
    """Truncates every agent after so many moves of all of them together."""

    def __init__(self, env: Any, moves: int) -> None:
        super().__init__(env)
        self.max_episode_steps, self._moves = moves, 0
        self._leaving: list[Any] | None = None

    @property
    def agents(self) -> list[Any]:
        return self.env.agents if self._leaving is None else self._leaving

    @property
    def agent_selection(self) -> Any:
        return self._leaving[0] if self._leaving else self.env.agent_selection

    def turn_of(self, agent: Any) -> Turn:
        observation, reward, terminated, truncated, info = super().turn_of(agent)
        return observation, reward, terminated, truncated or self._leaving is not None, info

    def reset(self, **arguments: Any) -> None:
        self._moves, self._leaving = 0, None
        self.env.reset(**arguments)

    def step(self, action: Any) -> None:
        if self._leaving:
            self._leaving.pop(0)
            return
        self.env.step(action)
        self._moves += action is not None
        if self._moves == self.max_episode_steps:
            self._leaving = list(self.env.agents)


class PerTurn(_Layer):
    def __init__(self, env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> None:
        super().__init__(env)
        self.totals: dict[str, float] = {}  # Of the rewards from beneath, by agent, for whoever keeps score.
        self._views = {agent: View(env, agent) for agent in env.possible_agents}
        self._wrappers = {agent: wrapper(view) for agent, view in self._views.items()}
        self.sample_wrapper = next(iter(self._wrappers.values()))
        self._actions: dict[Any, Any] = {}
        self._turns: dict[Any, Turn] = {}  # A wrapper must see each only once.

    def observation_space(self, agent: Any) -> gymnasium.Space:
        return self._wrappers[agent].observation_space

    def action_space(self, agent: Any) -> gymnasium.Space:
        return self._wrappers[agent].action_space

    def observe(self, agent: Any) -> Any:
        return self.turn_of(agent)[0]

    def turn_of(self, agent: Any) -> Turn:
        if agent not in self._turns:
            self._turns[agent] = self._passed_through(agent, super().turn_of(agent))
        return self._turns[agent]

    def reset(self, **arguments: Any) -> None:
        self._actions, self._turns = {}, {}
        self.env.reset(**arguments)

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        self._turns.pop(agent, None)
        self._actions[agent] = action
        if action is not None and isinstance(self.sample_wrapper, gymnasium.ActionWrapper):
            action = self._wrappers[agent].action(action)
        self.env.step(action)

    def _passed_through(self, agent: Any, turn: Turn) -> Turn:
        observation, reward, terminated, truncated, info = turn
        self.totals[str(agent)] = self.totals.get(str(agent), 0.0) + float(reward)
        view, action, is_done = self._views[agent], self._actions.get(agent), terminated or truncated
        if isinstance(self.sample_wrapper, gymnasium.ActionWrapper):
            return turn
        if action is None and is_done:
            return None, *turn[1:]
        kept = {key: value for key, value in view.info.items() if key == MASK_KEY and is_done}
        view.info = kept | dict(info or {})
        if observation is not None:
            view.observation = copy.deepcopy(observation)
        if action is None:
            observation, info = self._wrappers[agent].reset()
            return observation, reward, terminated, truncated, info
        view.due = (action, reward, terminated, truncated)
        return tuple(self._wrappers[agent].step(action))
