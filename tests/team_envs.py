"""Small multi-agent envs that are quick to learn. They have PettingZoo's parallel interface without needing it."""

import numpy as np
from gymnasium import spaces

STEPS = 10
SIGN = spaces.Box(-1, 1, (1,))


class Signs:
    """Each agent sees -1 or 1, and hits by playing 0 for -1 and 1 for 1. A continuous one aims at half of its sign."""

    def __init__(self, agents, continuous=False, zero_sum=False):
        self.possible_agents, self.agents = list(agents), []
        self._continuous, self._zero_sum = continuous, zero_sum
        self._random = np.random.default_rng()

    def observation_space(self, agent):
        return SIGN

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self._continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents, self._steps = list(self.possible_agents), 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self._steps += 1
        played = {agent: float(np.squeeze(actions[agent])) for agent in self.agents}
        hits = {agent: int((played[agent] > 0) == (sign > 0)) for agent, sign in self._signs.items()}
        if self._continuous:
            rewards = {agent: 1 - abs(played[agent] - 0.5 * sign) for agent, sign in self._signs.items()}
        else:
            rewards = {agent: float(hit) for agent, hit in hits.items()}
        if self._zero_sum:
            rewards = {agent: 2 * own - sum(rewards.values()) for agent, own in rewards.items()}
        observations, is_over = self._observe(), self._steps == STEPS
        terminations, truncations = dict.fromkeys(self.agents, is_over), dict.fromkeys(self.agents, False)
        if is_over:
            self.agents = []
        return observations, rewards, terminations, truncations, {agent: {"hit": hit} for agent, hit in hits.items()}

    def close(self):
        pass

    def _observe(self):
        self._signs = {agent: 1 if self._random.random() < 0.5 else -1 for agent in self.agents}
        return {agent: np.float32([sign]) for agent, sign in self._signs.items()}


class Mixed:
    """`early` matches a sign on steps 1 to 4, and terminates. `late` repeats a digit on steps 4 to 10."""

    def __init__(self):
        self.possible_agents, self.agents = ["early", "late"], []
        self._random = np.random.default_rng()

    def observation_space(self, agent):
        return SIGN if agent == "early" else spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "early" else 3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents, self._steps = ["early"], 0
        return self._observe(), {"early": {}}

    def step(self, actions):
        assert sorted(actions) == self.agents, f"Got actions for {sorted(actions)}, but {self.agents} are in play."
        self._steps += 1
        hits = {agent: int(action == self._targets[agent]) for agent, action in actions.items()}
        if self._steps == 3:
            self.agents = ["early", "late"]
        observations = self._observe()
        terminations = {agent: agent == "early" and self._steps == 4 for agent in self.agents}
        truncations = dict.fromkeys(self.agents, self._steps == STEPS)
        self.agents = [agent for agent in self.agents if not terminations[agent] and not truncations[agent]]
        rewards = {agent: float(hit) for agent, hit in hits.items()}
        return observations, rewards, terminations, truncations, {agent: {"hit": hit} for agent, hit in hits.items()}

    def close(self):
        pass

    def _observe(self):
        self._targets = {agent: int(self._random.integers(2 if agent == "early" else 3)) for agent in self.agents}
        return {agent: np.float32([2 * own - 1]) if agent == "early" else own for agent, own in self._targets.items()}


def team(continuous=False):
    """The best return is 10 each."""
    return Signs(["left", "right"], continuous)


def mixed():
    """The best returns are 4 for `early` and 7 for `late`."""
    return Mixed()


def duel(continuous=False):
    """Each earns its own hit minus the other's. A perfect player beats a random one by 5, and ties with its like."""
    return Signs(["red", "blue"], continuous, zero_sum=True)
