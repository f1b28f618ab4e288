"""The envs that Dreamer is measured on, besides gymnasium's."""

import gymnasium
import numpy as np

CELLS, CELL_PIXELS = 8, 2


class Catch(gymnasium.Env):
    """A ball falls a row at each step, and the paddle can always be under it in time. The best return is 1."""

    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * CELL_PIXELS, CELLS * CELL_PIXELS, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row, (self._ball, self._paddle) = 0, self.np_random.integers(CELLS, size=2)
        return self._picture(), {}

    def step(self, action):
        self._row, self._paddle = self._row + 1, np.clip(self._paddle + action, 0, CELLS - 1)
        has_landed = self._row == CELLS - 1
        return self._picture(), float(has_landed and self._ball == self._paddle), has_landed, False, {}

    def _picture(self):
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self._row, self._ball, :2] = cells[-1, self._paddle, 2] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)


def cartpole_balance():
    """DeepMind Control's, where a step is two of the simulator's. It needs `pip install dm_control shimmy`."""
    return gymnasium.wrappers.RepeatAction(gymnasium.make("shimmy:dm_control/cartpole-balance-v0"), 2)
