"""Small envs for end-to-end tests, used as `--env=tests.toy_envs:Id`.

They run in the roles' processes, so a test talks to them through files in the folder that `FOLDER_VARIABLE` names.
"""

import json
import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

FOLDER_VARIABLE = "TOY_ENVS_FOLDER"
JOURNAL = "journal.jsonl"  # A line for each seeded reset, and for each episode's end.
BRAKE = "brake"  # While this file exists, envs crawl once they have taken `FREE_STEPS`.
FREE_STEPS = 200
EPISODE_STEPS = 10


class Sign(gymnasium.Env):
    """Shows -1 or 1, and pays 1 for action 0 or 1 respectively. Random play earns half of what the best does."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self._folder = Path(os.environ[FOLDER_VARIABLE]) if FOLDER_VARIABLE in os.environ else None
        self._task = next((int(word[7:]) for word in sys.argv if word.startswith("--task=")), None)
        self._lifetime = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed:  # The trial at the start has the seed 0.
            self._note(seed=seed)
        self._steps, self._score = 0, 0.0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._lifetime += 1
        if self._lifetime > FREE_STEPS and self._folder and (self._folder / BRAKE).exists():
            time.sleep(0.02)
        reward = self._reward(action)
        self._steps += 1
        self._score += reward
        if ended := self._steps == EPISODE_STEPS:
            self._note(score=self._score)
        return self._observe(), reward, ended, False, {}

    def _reward(self, action):
        return float(action == (self._sign > 0))

    def _observe(self):
        self._sign = 2 * int(self.np_random.integers(2)) - 1
        return np.array([self._sign], np.float32)

    def _note(self, **entry):
        if self._folder:
            with (self._folder / JOURNAL).open("a") as journal:
                journal.write(json.dumps({"pid": os.getpid(), "task": self._task, **entry}) + "\n")


class Dial(Sign):
    """Takes a number far from zero, and pays most for 15 plus three times the sign."""

    action_space = spaces.Box(10, 20, (1,))

    def _reward(self, action):
        return -abs(float(action[0]) - 15 - 3 * self._sign)


def dials(num_envs):
    """A vector version of `Dial`, which notes that it was used."""
    envs = gymnasium.vector.SyncVectorEnv([Dial] * num_envs)
    envs.envs[0]._note(vector_size=num_envs)
    return envs


gymnasium.register("Sign-v0", Sign)
gymnasium.register("Dial-v0", Dial, vector_entry_point=dials)
