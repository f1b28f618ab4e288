"""The env of `v1_whole_numbers/`."""

import gymnasium
import numpy as np
from gymnasium import spaces


class StockRoom(gymnasium.Env):
    """Whole numbers with and without bounds, beside floats of which one is constant."""

    observation_space = spaces.Dict(
        level=spaces.Box(-30, 700, (2,), np.int32),
        orders=spaces.Box(0, 2**40, (1,), np.int64),
        price=spaces.Box(-np.inf, np.inf, (2,)),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        return self._observe(), float(action[0]), False, self._steps == 10, {}

    def _observe(self):
        draw = self.np_random
        return {
            "level": draw.integers(-30, 700, 2, np.int32),
            "orders": draw.integers(0, 30, 1),
            "price": np.float32([draw.normal(5, 1e-3), 0]),
        }
