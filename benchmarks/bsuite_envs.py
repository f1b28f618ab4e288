"""bsuite's tasks as gymnasium envs. It needs `pip install bsuite`."""

import bsuite
import gymnasium
import numpy as np
from gymnasium import spaces


class Bsuite(gymnasium.Env):
    """The task with a bsuite id, such as `deep_sea/5`. `task` is bsuite's own env."""

    def __init__(self, name: str) -> None:
        experiment, _, number = name.partition("/")
        self.task = bsuite.bsuite.load(experiment, bsuite.sweep.SETTINGS[f"{experiment}/{number}"])
        size = int(np.prod(self.task.observation_spec().shape))
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = spaces.Discrete(self.task.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        return np.float32(self.task.reset().observation).ravel(), {}

    def step(self, action):
        step = self.task.step(action)
        return np.float32(step.observation).ravel(), float(step.reward), step.last(), False, {}
