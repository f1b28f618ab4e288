"""Vector envs whose steps cost nothing. They import nothing of distrl's, so that the peers can use them."""

import itertools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode

EPISODE_STEPS = 1000
_DRAWN = 37  # More than a window's rows, so that no item repeats one and compresses.


class Noise(gymnasium.vector.VectorEnv):
    """Cycles through `observations [drawn, envs, ...]`. Its episodes are cut at evenly spread times."""

    def __init__(self, observations: np.ndarray, observation_space: Box, action_space: gymnasium.Space) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = count = observations.shape[1]
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self._observations = observations
        self._rewards = np.random.default_rng(0).random((_DRAWN, count), np.float32)
        self._last_steps = np.arange(count) * EPISODE_STEPS // count
        self._never = np.zeros(count, bool)

    def reset(self, *, seed=None, options=None):
        self._steps = itertools.count(1)
        return self._observations[0], {}

    def step(self, actions):
        step = next(self._steps)
        truncated = self._last_steps == step % EPISODE_STEPS
        return self._observations[step % _DRAWN], self._rewards[step % _DRAWN], self._never, truncated, {}


def robots(distrl_num_envs: int) -> Noise:
    """87 floats and 21 actions, as a simulated humanoid has."""
    observations = np.random.default_rng(0).standard_normal((_DRAWN, distrl_num_envs, 87), np.float32)
    return Noise(observations, Box(-np.inf, np.inf, (87,)), Box(-1, 1, (21,)))


def cameras(distrl_num_envs: int) -> Noise:
    """Images of 96x96x3, and one choice."""
    observations = np.random.default_rng(0).integers(256, size=(_DRAWN, distrl_num_envs, 96, 96, 3), dtype=np.uint8)
    return Noise(observations, Box(0, 255, (96, 96, 3), np.uint8), Discrete(4))
