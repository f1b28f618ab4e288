import gymnasium
import numpy as np
from gymnasium import spaces

TINY = {"memory_size": 16, "blocks": 2, "hidden_sizes": [16], "latents": 4, "cnn_depth": 1, "bins": 63, "horizon": 4}
TINY |= {"sequence_length": 9, "burn_in": 1, "batch_size": 64, "learning_rate": 0.005, "warmup_updates": 0, "tau": 0.2}
TINY |= {"updates_per_step": 0.125}


class Cue(gymnasium.Env):
    """Shows a cue, hides it for a step, and pays for saying it back then. A third choice is never legal."""

    action_space = spaces.Dict(say=spaces.Discrete(3), dial=spaces.Box(10, 20, (1,)))
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (1, 7, 9), np.uint8),
        cue=spaces.Discrete(3, start=-1),
        time=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        action_mask=spaces.MultiBinary(3),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time, self.cue = 0, int(self.np_random.integers(2))
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["say"] != 2
        self._time += 1
        return self._observe(), float(self._time == 2 and action["say"] == self.cue), self._time == 2, False, {}

    def _observe(self):
        camera, cue = np.full((1, 7, 9), 100 * self._time, np.uint8), -1 if self._time == 1 else self.cue
        return {
            "camera": camera,
            "cue": cue,
            "time": np.array([1000.0 * self._time]),
            "action_mask": np.int8([1, 1, 0]),
        }
