"""Run folders built in this process, and an env that draws itself."""

import os
from typing import ClassVar

import gymnasium
import numpy as np

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.roles.train.policy_state import PolicyState
from tests.population.helpers import SMALL_PPO

LAMP = "tools.filmable:Lamp"


class Lamp(gymnasium.Env):
    """Pays for matching a random sign, and gets brighter with each step. Its picture has odd sides."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, steps=5, width=33, breaks_at=None, chatty=False):
        assert render_mode != "human"
        self.render_mode = render_mode
        self._steps, self._width, self._breaks_at, self._chatty = steps, width, breaks_at, chatty

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if self._chatty:
            print("from Python")
            os.write(1, b"from native code\n")
        self._step = 0
        return self._observe(), {}

    def step(self, action):
        self._step += 1
        reward = float(self._value) * (2 * int(action) - 1) + self.np_random.random()
        return self._observe(), reward, self._step == self._steps, False, {}

    def render(self):
        if self._step == self._breaks_at:
            raise RuntimeError("the bulb blew")
        return np.full((21, self._width, 3), 250 * self._step // self._steps, np.uint8)

    def _observe(self):
        self._value = self.np_random.uniform(-1, 1)
        return np.float32([self._value])


def make_run(root, env, *bindings):
    """Saves each policy's first weights. Returns the run's spec, and each policy's state."""
    with own_gin_state():
        run_spec = make_run_spec(read_config([], [*SMALL_PPO, f"Experiment.env = 'tests.{env}'", *bindings]))
        config = run_spec.config_text()
    states = {name: PolicyState(run_spec, spec, root) for name, spec in run_spec.policies.items()}
    for state in states.values():
        state.save()
    (root / "config.gin").write_text(config)
    return run_spec, states
