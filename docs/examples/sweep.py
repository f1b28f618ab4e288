"""From an env in a script, through a sweep, to an exported policy."""

import gymnasium
import numpy as np

import distrl


class Slide(gymnasium.Env):
    """Push a puck to 0 from up to `reach` away. Each step costs its distance."""

    observation_space = gymnasium.spaces.Box(-4, 4, (1,))
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, reach=1.0):
        self.reach = reach

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, self.np_random.uniform(-self.reach, self.reach, 1)
        return self.place, {}

    def step(self, action):
        self.steps, self.place = self.steps + 1, np.clip(self.place + 0.25 * action, -4, 4)
        return self.place, -abs(self.place[0]), False, self.steps == 10, {}


if __name__ == "__main__":
    rows = distrl.sweep(
        Slide,
        distrl.PPO(batch_size=512, gamma=0.9),
        vary={"PPO.learning_rate": [1e-6, 3e-3]},
        seeds=2,
        steps=5_000,
        eval_env_arguments={"reach": 2.0},  # Eval starts further out than training does.
        root_dir="runs/slide",
    )
    print("The best learning rate is", rows[0]["PPO.learning_rate"])
    print("From 1.5, it pushes by", distrl.load_policy("runs/slide/best").act([1.5]))
