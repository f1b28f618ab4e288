"""Small gymnasium envs whose every step is known in advance."""

import itertools

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.algorithms.ppo import PPO
from distrl.core.experiment import Experiment


class Counter(gymnasium.Env):
    """Observes `[name, episode, step]` and pays the step's number. Its episodes take each of `lengths` in turn."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, *lengths, name=0, terminated=True, truncated=False):
        self.steps = 0
        self._lengths, self._flags = itertools.cycle(lengths), (terminated, truncated)
        # One buffer, changed in place, as many real envs have.
        self._observation = np.array([name, -1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._length = next(self._lengths)
        self._observation[1:] = self._observation[1] + 1, 0
        return self._observation, {}

    def step(self, action):
        self.steps += 1
        self._observation[2] += 1
        step = int(self._observation[2])
        return self._observation, step, *(flag and step == self._length for flag in self._flags), {}


class Altered(gymnasium.Wrapper):
    """Passes each result of `step` through `alter`."""

    def __init__(self, env, alter):
        super().__init__(env)
        self._alter = alter

    def step(self, action):
        return self._alter(*self.env.step(action))


def experiment(env, **settings):
    return Experiment(env=env, algorithm=PPO(), **settings)
