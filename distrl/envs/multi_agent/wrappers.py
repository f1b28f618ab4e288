"""Applies gymnasium's wrappers to a PettingZoo env. Each agent gets an instance of its own."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from distrl.core.errors import ConfigError
from distrl.core.types import MASK_KEY
from distrl.envs.spaces import EnvError

Results = tuple[dict[Any, Any], ...]  # Observations, rewards, terminations, truncations and infos.
Turn = tuple[Any, ...]  # What `last()` returns: the observation, the reward, both flags and the info.


class AgentView(gymnasium.Env):
    """The env that one agent's wrapper sees. It returns that agent's part of a step that has been taken already."""

    def __init__(self, env: Any, agent: Any) -> None:
        self.observation_space, self.action_space = env.observation_space(agent), env.action_space(agent)
        self.spec = EnvSpec("Agent", max_episode_steps=vars(env).get("max_episode_steps"))
        self.observation: Any = None
        self.info: dict[str, Any] = {}
        self.pending: tuple[Any, ...] | None = None  # The action that the env got, and the reward and flags it led to.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.observation, dict(self.info)

    def step(self, action: Any) -> Any:
        pending, self.pending = self.pending, None
        if pending is None or action is not pending[0]:
            raise EnvError(
                "A wrapper changes or repeats actions in its step(), which cannot be done for one agent alone. Make "
                "it a gymnasium.ActionWrapper, or write one that takes a parallel env."
            )
        return self.observation, *pending[1:], dict(self.info)


class PerAgent:
    """Applies a wrapper to each agent of a parallel env. `TimeLimit` and `RepeatAction` count whole steps."""

    def __init__(self, env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> None:
        self.env, self.possible_agents = env, list(env.possible_agents)
        self.agents: list[Any] = []
        self._views = {agent: AgentView(env, agent) for agent in self.possible_agents}
        self._wrappers = {agent: wrapper(view) for agent, view in self._views.items()}
        self.sample_wrapper = one = next(iter(self._wrappers.values()))
        self._repeats = one.num_repeats if isinstance(one, wrappers.RepeatAction) else 1
        self._limit = one._max_episode_steps if isinstance(one, wrappers.TimeLimit) else None
        self.max_episode_steps = self._limit or vars(env).get("max_episode_steps")
        self._sees_steps = not isinstance(one, wrappers.RepeatAction | wrappers.TimeLimit | gymnasium.ActionWrapper)
        self._steps = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def observation_space(self, agent: Any) -> gymnasium.Space:
        return self._wrappers[agent].observation_space

    def action_space(self, agent: Any) -> gymnasium.Space:
        return self._wrappers[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> Results:
        given = {name: value for name, value in {"seed": seed, "options": options}.items() if value is not None}
        observations, infos = map(dict, self.env.reset(**given))
        self.agents, self._steps = list(self.env.agents), 0
        for place, agent in enumerate(self.agents):
            self._begin(agent, observations, infos, None if seed is None else seed + place)
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> Results:
        if isinstance(self.sample_wrapper, gymnasium.ActionWrapper):
            actions = {agent: self._wrappers[agent].action(action) for agent, action in actions.items()}
        results = observations, _, terminations, truncations, infos = self._repeated(actions)
        self._steps += 1
        if self._steps == self._limit:
            truncations.update(dict.fromkeys([*actions, *self.env.agents], True))
        for agent, action in actions.items() if self._sees_steps else ():
            self._pass_through(agent, action, results)
        self.agents = [agent for agent in self.env.agents if not terminations.get(agent) and not truncations.get(agent)]
        for agent in self.agents:
            if agent not in actions:
                self._begin(agent, observations, infos, None)
        return results

    def _begin(self, agent: Any, observations: dict[Any, Any], infos: dict[Any, Any], seed: int | None) -> None:
        """Resets the wrapper of an agent that has joined, and puts its result in `observations` and `infos`."""
        if agent in observations:
            view = self._views[agent]
            view.observation, view.info = observations[agent], dict(infos.get(agent) or {})
            observations[agent], infos[agent] = self._wrappers[agent].reset(seed=seed)

    def _repeated(self, actions: dict[Any, Any]) -> Results:
        """Steps the env as often as `RepeatAction` says. It stops early if an agent joins, which has no action."""
        results = _, rewards, terminations, truncations, _ = tuple(map(dict, self.env.step(actions)))
        for _ in range(self._repeats - 1):
            playing = [agent for agent in self.env.agents if not terminations.get(agent) and not truncations.get(agent)]
            if not playing or not actions.keys() >= set(playing):
                break
            later = self.env.step({agent: actions[agent] for agent in playing})
            totals = {agent: rewards.get(agent, 0.0) + reward for agent, reward in later[1].items()}
            for result, news in zip(results, (later[0], totals, *later[2:]), strict=True):
                result.update({agent: x for agent, x in news.items() if agent in playing or agent not in actions})
        return results

    def _pass_through(self, agent: Any, action: Any, results: Results) -> None:
        """Replaces one agent's part of `results` with what its wrapper makes of it."""
        observations, rewards, terminations, truncations, infos = results
        view, flags = self._views[agent], (terminations.get(agent, False), truncations.get(agent, False))
        info = dict(infos.get(agent) or {})
        if any(flags) or agent not in self.env.agents:  # Many envs say nothing more about an agent that has left.
            info = {key: value for key, value in view.info.items() if key == MASK_KEY} | info
        elif agent not in observations:
            raise EnvError(f"The env returned no observation for {agent!r}, which is still in env.agents.")
        view.observation, view.info = observations.get(agent, view.observation), info
        view.pending = (action, rewards.get(agent, 0.0), *flags)
        for result, value in zip(results, self._wrappers[agent].step(action), strict=True):
            result[agent] = value


def per_turn(env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> Any:
    """Returns a turn-based env with a wrapper applied to it."""
    wrapped = PerTurn(env, wrapper)
    if isinstance(wrapped.sample_wrapper, wrappers.RepeatAction):
        raise ConfigError("RepeatAction cannot apply to a turn-based env. Take it out of Experiment.wrappers.")
    if isinstance(wrapped.sample_wrapper, wrappers.TimeLimit):
        return TurnLimit(env, wrapped.sample_wrapper._max_episode_steps)
    return wrapped


def _turn_of(env: Any, agent: Any) -> Turn:
    """Returns what `last()` would return on this agent's turn."""
    if isinstance(env, _Layer):
        return env.turn_of(agent)
    if agent == env.agent_selection:
        return tuple(env.last())
    flags = (env.terminations[agent], env.truncations[agent])
    return env.observe(agent), env._cumulative_rewards[agent], *flags, env.infos[agent]


class _Layer:
    """The base of a wrapper around a turn-based env."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("env", "_distrl_rewards"):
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
    """Applies a wrapper to each agent of a turn-based env. Each instance sees only its agent's turns."""

    def __init__(self, env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> None:
        super().__init__(env)
        self.totals: dict[str, float] = {}  # Of the rewards from beneath, by agent, for whoever keeps score.
        self._views = {agent: AgentView(env, agent) for agent in env.possible_agents}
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
        """Returns what the agent's wrapper makes of one turn."""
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
        view.pending = (action, reward, terminated, truncated)
        return tuple(self._wrappers[agent].step(action))
