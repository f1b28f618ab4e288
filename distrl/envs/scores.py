"""The env's own rewards, from beneath the wrappers that shape them for training."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from distrl.core.nests import Nest
from distrl.envs.batch import AGENT, Envs, Tick
from distrl.envs.layers import can_patch, is_stock, kind_of
from distrl.envs.per_turn import PerTurn

_UNREADABLE = ""


class Score:
    """Takes the place of an env's `step`, and adds up its rewards by agent."""

    def __init__(self, env: Any) -> None:
        self.totals: dict[str, float] = {}
        self.__wrapped__, env.step = env.step, self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        totals = dict(self.totals)  # An env that calls its own `step` returns the sum.
        result = self.__wrapped__(*arguments, **keywords)
        for agent, reward in _by_agent(result).items():
            totals[agent] = totals.get(agent, 0.0) + reward
        self.totals = totals
        return result


def _by_agent(result: Any) -> dict[str, float]:
    try:
        reward = result[1]
        if isinstance(reward, float | int):
            return {AGENT: reward}
        if isinstance(reward, Mapping):
            return {str(agent): np.asarray(one, float).item() for agent, one in reward.items()}
        rewards = np.asarray(reward, float).ravel().tolist()
    except (TypeError, ValueError, LookupError):
        return {_UNREADABLE: 0.0}
    return {AGENT: rewards[0]} if len(rewards) == 1 else {f"agent_{i}": one for i, one in enumerate(rewards)}


def keep_score(layers: Sequence[Any], from_factory: int) -> None:
    """Beneath the innermost wrapper that may shape rewards. The first `from_factory` layers came from the factory.

    Of those, only reward wrappers count. Any other may be what defines the task.
    """
    for place, (inner, outer) in enumerate(itertools.pairwise(layers), 1):
        if not _shapes_rewards(outer, is_added=place >= from_factory):
            continue
        if isinstance(outer, PerTurn):  # It adds up the rewards that it is given.
            layers[-1]._distrl_score = outer
            return
        if can_patch(inner) and can_patch(layers[-1]):
            layers[-1]._distrl_score = Score(inner)
            return


def _shapes_rewards(layer: Any, is_added: bool) -> bool:
    kind = kind_of(layer)
    if issubclass(kind, gymnasium.RewardWrapper) or (issubclass(kind, gymnasium.Wrapper) and "Reward" in kind.__name__):
        return True
    passes_them_on = kind.step in (gymnasium.ObservationWrapper.step, gymnasium.ActionWrapper.step)  # type: ignore[attr-defined]
    return is_added and not is_stock(layer) and not passes_them_on


class Scored(Envs):
    """A batch whose ticks also have the envs' own rewards."""

    def __init__(self, batch: Envs, scores: Sequence[Score]) -> None:
        self.size, self.spaces, self.takes_turns = batch.size, batch.spaces, batch.takes_turns
        self._batch, self._scores = batch, scores

    @classmethod
    def if_shaped(cls, batch: Envs, envs: Sequence[Any]) -> Envs:
        scores = [getattr(env, "__dict__", {}).get("_distrl_score") for env in envs]
        return cls(batch, [score for score in scores if score]) if all(scores) else batch

    def reset(self, seeds: Sequence[int]) -> Tick:
        for score in self._scores:
            score.totals = {}
        tick = self._batch.reset(seeds)
        return tick._replace(own_rewards={agent: np.zeros(self.size) for agent in self.spaces})

    def step(self, actions: dict[str, Nest]) -> Tick:
        tick = self._batch.step(actions)
        rewards = {agent: step.reward.astype(float) for agent, step in tick.agents.items()}
        for env, score in enumerate(self._scores):
            totals, score.totals = score.totals, {}
            # Otherwise a wrapper has made the reward out of something else, such as a vector of objectives.
            if totals.keys() <= rewards.keys() and math.isfinite(sum(totals.values())):
                for agent, column in rewards.items():
                    column[env] = totals.get(agent, 0.0)
        return tick._replace(own_rewards=rewards)

    def close(self) -> None:
        self._batch.close()

    def first(self, count: int) -> Envs | None:
        fewer = self._batch.first(count)
        return fewer and Scored(fewer, self._scores[:count])

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        return self._batch.gym_envs()
