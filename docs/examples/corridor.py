"""An env of your own: walk to the end of a corridor that a sign points to. See docs/tutorial.md."""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import distrl


class Corridor(gymnasium.Env):
    """Actions 0 and 1 step left and right. The end that the sign names pays 1, and the other -1."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length = length
        self.observation_space = spaces.Dict(position=spaces.Box(-length, length, (1,)), sign=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.sign = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        self.position += 1 if action else -1
        terminated = abs(self.position) == self.length
        reward = (1.0 if (self.position > 0) == self.sign else -1.0) if terminated else 0.0
        return self.observe(), reward, terminated, False, {}

    def observe(self):
        return {"position": np.array([self.position], np.float32), "sign": self.sign}


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=50)


def play(policy, env):
    observation, _ = env.reset()
    policy.reset()
    total, ended = 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total, ended = total + reward, terminated or truncated
    return total


if __name__ == "__main__":
    print("Return:", play(distrl.load_policy(sys.argv[1]), gymnasium.make("Corridor-v0", length=5)))
