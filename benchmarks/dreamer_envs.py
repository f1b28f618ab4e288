"""The envs that Dreamer is measured on, besides gymnasium's."""

import gymnasium
import numpy as np

CELLS, CELL_PIXELS = 8, 2
DELAY = 7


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


class Recall(gymnasium.Env):
    """Shows one of two cues at the start only, and pays 1 for saying it seven steps later. Guessing gets 0.5."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time, self._cue = 0, self.np_random.integers(2)
        return np.float32([2 * self._cue - 1, 0]), {}

    def step(self, action):
        self._time += 1
        has_ended = self._time > DELAY
        is_asked = self._time == DELAY
        return np.float32([0, is_asked]), float(has_ended and action == self._cue), has_ended, False, {}


def cartpole_balance():
    """DeepMind Control's, where a step is two of the simulator's. It needs `pip install dm_control shimmy`."""
    return gymnasium.wrappers.RepeatAction(gymnasium.make("shimmy:dm_control/cartpole-balance-v0"), 2)
