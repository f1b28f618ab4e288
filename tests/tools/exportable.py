"""Run folders with untrained policies, made in this process."""

import gymnasium
import numpy as np
from gymnasium import spaces

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.algorithm import Clock
from distrl.envs.spaces import stack
from distrl.saving.checkpoints import Checkpoint, Checkpoints

SPACES = {
    "discrete": (spaces.Box(-3, 3, (4,), np.float64), spaces.Discrete(5, start=-2)),
    "continuous": (spaces.Box(-3, 3, (4,)), spaces.Box(np.float32([0, -10]), np.float32([1, 30]))),
    "nested": (
        spaces.Dict(
            {
                "front camera": spaces.Box(0, 255, (8, 8, 3), np.uint8),
                "arm": spaces.Tuple((spaces.Discrete(3), spaces.Box(-3, 3, (2,)))),
                "action_mask": spaces.MultiBinary(9),
            }
        ),
        spaces.Dict({"keys": spaces.MultiBinary(2), "move": spaces.MultiDiscrete([2, 3]), "push": spaces.Box(0, 5)}),
    ),
}


class Noise(gymnasium.Env):
    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def make_run(root, kind, *bindings):
    """Returns the policy's spaces. The config names an env that is gone, since an export must not need it."""
    env = [f"Experiment.env = '{__name__}:Noise'", f"Experiment.env_arguments = {{'kind': {kind!r}}}"]
    config, rng = read_config([], [*env, *bindings]), np.random.default_rng(0)
    with own_gin_state():
        own = make_run_spec(config).policies["main"]
        blank = own.policy.initial_weights(rng)
    # The noise moves the normaliser's statistics too.
    weights = {name: np.asarray(x + rng.uniform(-0.2, 0.2, x.shape), x.dtype) for name, x in blank.items()}
    checkpoint = Checkpoint(Clock(100, 7), 1.0, {}, weights, own.policy.spaces.to_json(), type(own.algorithm).__name__)
    Checkpoints(root, "main").save(checkpoint, keep=3)
    (root / "config.gin").write_text(config.text().replace(__name__, "gone"))
    return own.policy.spaces


def episodes(kind, spec, batch, steps):
    """Observations for each of `batch` envs, and the same as one batch for each step."""
    space = SPACES[kind][0]
    space.seed(0)
    rows = [[space.sample() for _ in range(steps)] for _ in range(batch)]
    return rows, [stack(spec, list(step), "observation") for step in zip(*rows, strict=True)]
