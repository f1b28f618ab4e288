"""Turn-based games, written without PettingZoo."""

import numpy as np
from gymnasium import spaces


class Nim:
    """Players take one or two of the stones in turn, and whoever takes the last wins. A move costs `toll`, which the
    other player gets. From 7 stones, the first player can always win.
    """

    possible_agents = ("first", "second")

    def __init__(self, stones=7, toll=0.0, masks_in_info=False):
        self._stones, self._toll, self._masks_in_info = stones, toll, masks_in_info

    def observation_space(self, agent):
        left = spaces.Discrete(self._stones + 1)
        return left if self._masks_in_info else spaces.Dict(observation=left, action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def agent_iter(self):
        while self.agents:
            yield self.agent_selection

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self._left = list(self.possible_agents), "first", self._stones
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    @property
    def infos(self):
        return {agent: {"action_mask": self._mask()} if self._masks_in_info else {} for agent in self.agents}

    def observe(self, agent):
        return self._left if self._masks_in_info else {"observation": self._left, "action_mask": self._mask()}

    def last(self):
        agent = self.agent_selection
        return self.observe(agent), self._cumulative_rewards[agent], self.terminations[agent], False, self.infos[agent]

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = other = "second" if mover == "first" else "first"
        if self.terminations[mover]:
            assert action is None
            self.agents.remove(mover)
            return
        assert self._mask()[action]
        self._left -= action + 1
        gain = (not self._left) - self._toll
        self._cumulative_rewards[mover] = gain
        self._cumulative_rewards[other] -= gain
        self.terminations = dict.fromkeys(self.agents, not self._left)

    def _mask(self):
        return np.array([self._left >= 1, self._left >= 2], np.int8)
