"""Gymnasium's wrappers on a PettingZoo parallel env: each agent gets an instance of its own."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from distrl.core.types import MASK_KEY
from distrl.envs.spaces import EnvError

Results = tuple[dict[Any, Any], ...]  # Observations, rewards, terminations, truncations and infos.


class View(gymnasium.Env):
    """What one agent's wrapper takes for its env. It gives out that agent's part of a step that has been taken."""

    def __init__(self, env: Any, agent: Any) -> None:
        self.observation_space, self.action_space = env.observation_space(agent), env.action_space(agent)
        self.spec = EnvSpec("Agent", max_episode_steps=vars(env).get("max_episode_steps"))
        self.observation: Any = None
        self.info: dict[str, Any] = {}
        self.due: tuple[Any, ...] | None = None  # The action that the env got, and the reward and flags it led to.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.observation, dict(self.info)

    def step(self, action: Any) -> Any:
        due, self.due = self.due, None
        if due is None or action is not due[0]:
            raise EnvError(
                "A wrapper changes or repeats actions in its step(), which cannot be done for one agent alone. Make "
                "it a gymnasium.ActionWrapper, or write one that takes a parallel env."
            )
        return self.observation, *due[1:], dict(self.info)


class PerAgent:
    """`TimeLimit` and `RepeatAction` count the steps of the whole env."""

    def __init__(self, env: Any, wrapper: Callable[[gymnasium.Env], Any]) -> None:
        self.env, self.possible_agents = env, list(env.possible_agents)
        self.agents: list[Any] = []
        self._views = {agent: View(env, agent) for agent in self.possible_agents}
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
        if agent in observations:
            view = self._views[agent]
            view.observation, view.info = observations[agent], dict(infos.get(agent) or {})
            observations[agent], infos[agent] = self._wrappers[agent].reset(seed=seed)

    def _repeated(self, actions: dict[Any, Any]) -> Results:
        """It stops early for an agent that joins, which has chosen no action."""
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
        observations, rewards, terminations, truncations, infos = results
        view, flags = self._views[agent], (terminations.get(agent, False), truncations.get(agent, False))
        info = dict(infos.get(agent) or {})
        if any(flags) or agent not in self.env.agents:  # Many envs say nothing more about an agent that has left.
            info = {key: value for key, value in view.info.items() if key == MASK_KEY} | info
        elif agent not in observations:
            raise EnvError(f"The env returned no observation for {agent!r}, which is still in env.agents.")
        view.observation, view.info = observations.get(agent, view.observation), info
        view.due = (action, rewards.get(agent, 0.0), *flags)
        for result, value in zip(results, self._wrappers[agent].step(action), strict=True):
            result[agent] = value
