import gymnasium
import numpy as np


class Paid(gymnasium.Env):
    """Five steps, each of which pays `pay`, and an option's `bonus`."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    name = ""  # For an env parameter that is text.

    def __init__(self, pay=1.0, size=1, render_mode=None):
        self.pay, self.observation_space = pay, gymnasium.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        self.steps, self.bonus_now = 0, (options or {}).get("bonus", 0)
        return self.observation_space.low, {}

    def step(self, action):
        if self.pay == -1:
            raise OSError("the simulator has gone")
        self.steps += 1
        return self.observation_space.low, self.pay + self.bonus_now, self.steps == 5, False, {}

    def render(self):
        return np.full((8, 8, 3), 50 * self.steps, np.uint8)
