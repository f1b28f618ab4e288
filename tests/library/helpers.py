import os
import subprocess

from tests.cluster import CHECKOUT, TIMEOUT

# As a user would write it at the top of a script or a notebook.
PRELUDE = """
import functools, json, time
import gymnasium, numpy as np
import distrl

class Sign(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0, breaks=False, pause=0):
        self.pay, self.breaks, self.pause = pay, breaks, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.sign = self.np_random.integers(2)
        return np.float32([2 * self.sign - 1])

    def step(self, action):
        if self.breaks:
            return self.pay / (action - action)
        time.sleep(self.pause)
        self.steps += 1
        reward = self.pay * (action == self.sign)
        return self.observe(), reward, self.steps == 10, False, {}

SMALL = dict(hidden_sizes=[8], batch_size=64, sequence_length=8, epochs=2, minibatches=2, gamma=0, learning_rate=0.02)
"""


def environment():
    return os.environ | {"PYTHONPATH": str(CHECKOUT)}


def command(folder, *words, code=0, timeout=TIMEOUT, **options):
    result = subprocess.run(
        words, cwd=folder, env=environment(), capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    assert result.returncode == code, result.stderr
    return result
