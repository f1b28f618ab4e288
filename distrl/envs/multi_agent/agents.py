"""Follows which agents are active in one PettingZoo env: a parallel one, or a turn-based (AEC) one."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distrl.core.errors import ConfigError, RunError
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import WAITING
from distrl.envs.spaces import FLAG, REWARD, EnvError, conform
from distrl.envs.wrappers.builtin import check_value
from distrl.system import env_progress

UNSEEN = object()  # In place of an observation: the agent's last one stands.
Amounts = dict[Any, float]  # By agent.


class Outcome(NamedTuple):
    """One agent's part of a step, as the env gave it."""

    step_type: int
    reward: Any = 0.0
    discount: float = 1.0
    observation: Any = UNSEEN


def about_agent(agent: Any, error: RunError) -> RunError:
    """Returns the error with the agent's name before its message."""
    return type(error)(f"Agent {str(agent)!r}: {error}")


class ActiveAgents:
    """Steps one parallel env, and follows which of its agents are `present`.

    Outcomes are by agent, and leave out the agents that are absent.
    """

    missing = Outcome(LAST)  # The outcome of an agent that is absent.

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
        outcomes = {agent: Outcome(FIRST, observation=result[0].get(agent, UNSEEN)) for agent in self._agents_in_play()}
        if not outcomes:
            raise EnvError("The env has no agents after reset(). It must list at least one in env.agents.")
        return self._record(outcomes)

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Outcome], Any]:
        """Takes the actions of the agents that are present. Returns the outcomes and the env's infos."""
        if self._check_spaces:
            for agent, action in actions.items():
                _check_space(agent, self.env.action_space(agent), action, "action")
        result = self.env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(x, Mapping) for x in result[:4])):
            raise EnvError(
                "The env's step() must return (observations, rewards, terminations, truncations, infos), "
                "all dicts by agent."
            )
        observations, rewards, terminations, truncations, infos = result
        listed = self._agents_in_play()
        present = dict.fromkeys(self.present)
        outcomes = {}
        for agent in present | listed:
            terminated = _as_flag(agent, terminations.get(agent, False), "terminated")
            truncated = _as_flag(agent, truncations.get(agent, False), "truncated")
            stays = agent in listed and not terminated and not truncated
            observation = observations.get(agent, UNSEEN)
            if agent in present:
                reward = rewards.get(agent, 0.0)
                outcomes[agent] = Outcome(MID if stays else LAST, reward, 0.0 if terminated else 1.0, observation)
            elif stays:
                outcomes[agent] = Outcome(FIRST, observation=observation)
        return self._record(outcomes), infos

    def _agents_in_play(self) -> dict[Any, None]:
        """Returns `env.agents` as an ordered set, and checks that all are possible agents."""
        try:
            listed = dict.fromkeys(self.env.agents)
        except (AttributeError, TypeError):
            raise EnvError("The env must list the agents that are in play in env.agents.") from None
        if not self._known.issuperset(listed):
            unknown = next(agent for agent in listed if agent not in self._known)
            raise EnvError(f"The env has an agent {unknown!r}. Add it to possible_agents, which is {self.possible}.")
        return listed

    def _record(self, outcomes: dict[Any, Outcome]) -> dict[Any, Outcome]:
        """Checks the outcomes, notes who is present after them, and returns them."""
        env_progress.beats[0] += 1
        self.present = [agent for agent, outcome in outcomes.items() if outcome.step_type in (FIRST, MID)]
        for agent, outcome in outcomes.items():
            if outcome.observation is UNSEEN:
                if agent in self.present:
                    problem = "The env returned no observation. Return one, or take the agent out of env.agents."
                    raise about_agent(agent, EnvError(problem))
            elif self._check_spaces:
                _check_space(agent, self.env.observation_space(agent), outcome.observation, "observation")
        return outcomes


def _as_flag(agent: Any, value: Any, path: str) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    try:
        return bool(conform(FLAG, [value], 1, path)[0])
    except EnvError as error:
        raise about_agent(agent, error) from None


def _check_space(agent: Any, space: Any, value: Any, path: str) -> None:
    try:
        check_value(space, value, path)
    except EnvError as error:
        raise about_agent(agent, error) from None


class TurnOrder(ActiveAgents):
    """Steps one turn-based env. Only the agent to move is `present`.

    An agent's step runs to its next turn, and `last()` sums the rewards between.
    """

    missing = Outcome(WAITING)

    def __init__(self, env: Any, check_spaces: bool = False) -> None:
        super().__init__(env, check_spaces)
        # For each agent that has had a turn: what it earned before its first, which no step has carried yet.
        self._early_rewards: dict[Any, float] = {}
        self._sums = RewardSums(env)

    def reset(self, seed: int | None = None) -> dict[Any, Outcome]:
        self.env.reset(**({} if seed is None else {"seed": seed}))
        self._early_rewards = {}
        outcomes = self._until_a_move({})
        if not self.present:
            raise EnvError("The env has no agent to move after reset(). It must list at least one in env.agents.")
        return outcomes

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Outcome], Any]:
        ((agent, action),) = actions.items()
        if self._check_spaces:
            _check_space(agent, self.env.action_space(agent), action, "action")
        with self._sums.around_move(agent):
            self.env.step(action)
        infos: dict[Any, Any] = {}
        return self._until_a_move(infos), infos

    def _until_a_move(self, infos: dict[Any, Any]) -> dict[Any, Outcome]:
        """Passes the turns of agents that are done, which tell them how they ended, until one can move."""
        outcomes: dict[Any, Outcome] = {}
        while self._agents_in_play():
            agent = self.env.agent_selection
            if agent in outcomes:
                problem = "It is done, and still in env.agents after step(None). Call self._was_dead_step(action) then."
                raise about_agent(agent, EnvError(problem))
            observation, reward, terminated, truncated, infos[agent] = self.env.last()
            seen = UNSEEN if observation is None else observation
            reward = _number(agent, reward)
            terminated = _as_flag(agent, terminated, "terminated")
            if not terminated and not _as_flag(agent, truncated, "truncated"):
                early = self._early_rewards.get(agent)
                self._early_rewards[agent] = reward if early is None else 0.0
                if early is None:
                    outcomes[agent] = Outcome(FIRST, observation=seen)
                else:
                    outcomes[agent] = Outcome(MID, early + reward, observation=seen)
                break
            if agent in self._early_rewards:
                final = seen if seen is UNSEEN else copy.deepcopy(seen)  # The next agent's may be in the same array.
                outcomes[agent] = Outcome(
                    LAST, self._early_rewards.pop(agent) + reward, 0.0 if terminated else 1.0, final
                )
            else:  # It never moved, so its reward belongs to no step.
                outcomes[agent] = Outcome(WAITING, reward)
            self.env.step(None)
        return self._record(outcomes)


def _number(agent: Any, reward: Any) -> float:
    if isinstance(reward, int | float | np.number):
        return float(reward)
    try:
        return float(conform(REWARD, [reward], 1, "reward")[0])
    except EnvError as error:
        raise about_agent(agent, error) from None


class RewardSums:
    """Checks that what a turn-based env's `last()` pays is the sum of its `rewards`, and corrects two omissions.

    In PettingZoo's AEC API, a move sets the mover's entry of `_cumulative_rewards` to 0, puts what each agent earns in
    `rewards`, and adds that to `_cumulative_rewards`, which `last()` reads. An env that never fills `rewards` keeps its
    own sums, and is left alone.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._accumulates: bool | None = None  # Whether the env adds `rewards` to its sums. None until it has paid.

    @contextlib.contextmanager
    def around_move(self, mover: Any) -> Iterator[None]:
        """Makes the sums right after the move in the block, or raises `ConfigError` if that cannot be known."""
        before, old_rewards = _amounts(self._env, "_cumulative_rewards"), getattr(self._env, "rewards", None)
        paid_before = _amounts(self._env, "rewards")
        yield
        sums, paid = _amounts(self._env, "_cumulative_rewards"), _amounts(self._env, "rewards")
        has_paid = any(paid.values())
        if not sums or not (has_paid or self._accumulates is not None):
            return
        kept = before | {mover: 0.0}
        due = {agent: kept.get(agent, 0.0) + paid.get(agent, 0.0) for agent in sums}
        # The mover's own sum may or may not have been set to 0.
        gains = [{agent: sums[agent] - start.get(agent, 0.0) for agent in sums} for start in (kept, before)]
        has_added, has_not = (any(_are_close(gain, x) for gain in gains) for x in (paid, {}))
        if self._accumulates is None:
            self._accumulates = has_added
        # Rewards that are not added, and stand as they did before the move, may be left over from an earlier one.
        is_old = has_paid and self._env.rewards is old_rewards and any(paid_before.items() & _nonzero(paid).items())
        if not (has_added if self._accumulates else has_not and not is_old):
            raise ConfigError(
                f"After a move of {str(mover)!r}, the env's rewards are {paid}, but its _cumulative_rewards, which "
                f"last() returns, went from {before} to {sums}. In step(), set the mover's cumulative reward to 0, "
                "set every agent's entry of rewards to what this move pays it, and call self._accumulate_rewards()."
            )
        if not _are_close(sums, due):
            self._env._cumulative_rewards.update(due)


def _amounts(env: Any, name: str) -> Amounts:
    found = getattr(env, name, None)
    items = found.items() if isinstance(found, Mapping) else ()
    return {agent: float(x if isinstance(x, int | float) else np.sum(x)) for agent, x in items}


def _nonzero(amounts: Amounts) -> Amounts:
    return {agent: amount for agent, amount in amounts.items() if amount}


def _are_close(amounts: Amounts, others: Amounts) -> bool:
    return all(math.isclose(x, others.get(agent, 0.0), rel_tol=1e-3, abs_tol=1e-5) for agent, x in amounts.items())
