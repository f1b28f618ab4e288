"""Follows whose turn it is in one turn-based env, as PettingZoo's AEC API defines it."""

import copy
from typing import Any

import numpy as np

from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import WAITING
from distrl.envs.reward_sums import RewardSums
from distrl.envs.roster import UNSEEN, Outcome, Roster, check, flag, naming
from distrl.envs.spaces import REWARD, EnvError, conform


class Turns(Roster):
    """Only the agent to move is `present`. Its step runs to its next turn, and `last()` sums the rewards between."""

    missing = Outcome(WAITING)

    def __init__(self, env: Any, check_spaces: bool = False) -> None:
        super().__init__(env, check_spaces)
        # For each agent that has had a turn: what it earned before its first, which no step has carried yet.
        self._owed: dict[Any, float] = {}
        self._sums = RewardSums(env)

    def reset(self, seed: int | None = None) -> dict[Any, Outcome]:
        self.env.reset(**({} if seed is None else {"seed": seed}))
        self._owed = {}
        outcomes = self._until_a_move({})
        if not self.present:
            raise EnvError("The env has no agent to move after reset(). It must list at least one in env.agents.")
        return outcomes

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Outcome], Any]:
        ((agent, action),) = actions.items()
        if self._check_spaces:
            check(agent, self.env.action_space(agent), action, "action")
        with self._sums.around_move(agent):
            self.env.step(action)
        infos: dict[Any, Any] = {}
        return self._until_a_move(infos), infos

    def _until_a_move(self, infos: dict[Any, Any]) -> dict[Any, Outcome]:
        """An agent that is done still gets a turn, in which it learns how things ended."""
        outcomes: dict[Any, Outcome] = {}
        while self._listed():
            agent = self.env.agent_selection
            if agent in outcomes:
                problem = "It is done, and still in env.agents after step(None). Call self._was_dead_step(action) then."
                raise naming(agent, EnvError(problem))
            observation, reward, terminated, truncated, infos[agent] = self.env.last()
            seen, reward = UNSEEN if observation is None else observation, _number(agent, reward)
            terminated = flag(agent, terminated, "terminated")
            if not terminated and not flag(agent, truncated, "truncated"):
                owed = self._owed.get(agent)
                self._owed[agent] = reward if owed is None else 0.0
                outcomes[agent] = (
                    Outcome(FIRST, 0.0, 1.0, seen) if owed is None else Outcome(MID, owed + reward, 1.0, seen)
                )
                break
            if agent in self._owed:
                final = seen if seen is UNSEEN else copy.deepcopy(seen)  # The next agent's may be in the same array.
                outcomes[agent] = Outcome(LAST, self._owed.pop(agent) + reward, 0.0 if terminated else 1.0, final)
            else:  # It never moved, so its reward belongs to no step.
                outcomes[agent] = Outcome(WAITING, reward)
            self.env.step(None)
        return self._settle(outcomes)


def _number(agent: Any, reward: Any) -> float:
    if isinstance(reward, int | float | np.number):
        return float(reward)
    try:
        return float(conform(REWARD, [reward], 1, "reward")[0])
    except EnvError as error:
        raise naming(agent, error) from None
