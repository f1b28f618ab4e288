import gymnasium
import numpy as np
from gymnasium import spaces


class Guided(gymnasium.Env):
    """Pays for the action that it shows. A person carries that one out on every `period`-th step."""

    observation_space = spaces.Box(-4, 4, (2,))  # The right action, and whether the person will act.
    action_space = spaces.Box(-4, 4, (1,))

    def __init__(self, period=2):
        self.period = period

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.shown = np.float32([self.np_random.uniform(-3, 3), (self.steps + 1) % self.period == 0])
        return self.shown

    def step(self, action):
        right, info = self.shown[:1], {}
        if self.shown[1]:
            action = info["intervene_action"] = right
        self.steps += 1
        return self.observe(), -abs(action - right).item(), False, self.steps == 6, info


class Scenarios(gymnasium.Env):
    """Pays the number of eval's episode, and reports it."""

    observation_space = action_space = spaces.Discrete(2)
    distrl_episode = -1

    def reset(self, *, seed=None, options=None):
        self.number = self.distrl_episode
        return 0, {}

    def step(self, action):
        return 0, float(self.number), True, False, {"number": self.number}
