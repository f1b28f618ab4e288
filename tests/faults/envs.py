"""Envs that go wrong when a test tells them to, used as `--env=tests.faults.envs:Id`."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toy_envs import Sign

_FAULT = "fault"


def set_fault(cluster, fault):
    """From now on, collectors' envs are `slow`, `raise`, `hang`, or pay a reward such as `nan`. None heals them."""
    draft = cluster.folder / f"{_FAULT}.draft"
    draft.write_text(fault or "")
    draft.replace(cluster.folder / _FAULT)


class Faulty(Sign):
    """Sound for its first 49 steps, and in eval."""

    def _reward(self, action):
        due = self._task is not None and self._lifetime >= 50 and (self._folder / _FAULT).exists()
        fault = (self._folder / _FAULT).read_text() if due else ""
        if fault == "raise":
            raise RuntimeError("the simulator broke")
        if fault in ("slow", "hang"):
            time.sleep(0.05 if fault == "slow" else 3600)
        elif fault:
            return float(fault)
        return super()._reward(action)


class Endless(gymnasium.Env):
    """One episode that never ends, with 16 kB an observation."""

    observation_space = spaces.Box(-1, 1, (4096,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(action), False, False, {}

    def _observe(self):
        return self.np_random.random(4096, np.float32)


gymnasium.register("Faulty-v0", Faulty)
gymnasium.register("Endless-v0", Endless)
