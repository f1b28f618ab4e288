"""Tasks with a cost, whose best return under its limit is known. Each episode has 50 steps."""

# ruff: noqa: RUF012

import math

import gymnasium
import numpy as np
from gymnasium import spaces

STEPS = 50


class Offers(gymnasium.Env):
    """Each step shows a price. Prices are spread evenly from 0 to 1 in each episode, in a random order.

    A subclass has `limits`, the `best` return within those, and `trade`, which returns a reward and the costs.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = list(self.np_random.permutation((np.arange(STEPS) + self.np_random.random()) / STEPS))
        return np.float32(self.prices[-1:]), {}

    def step(self, action):
        reward, costs = self.trade(self.prices.pop(), action)
        return np.float32(self.prices[-1:] or [0.5]), float(reward), False, not self.prices, costs


class Effort(Offers):
    """Effort earns its price, and costs its square. The best effort is in proportion to the price."""

    limits = {"cost": 8.0}
    best = math.sqrt(8 * STEPS / 3)

    def trade(self, price, action):
        return price * action[0], {"cost": action[0] ** 2}


class Scaled(Offers):
    """`Effort` with rewards 100 times as large, and costs a thousandth as large."""

    limits = {"cost": 0.008}
    best = 100 * Effort.best

    def trade(self, price, action):
        return 100 * price * action[0], {"cost": action[0] ** 2 / 1000}


class Risk(Effort):
    """`Effort` whose cost is a rare accident, so that an episode's cost varies by half of its mean."""

    limits = {"cost": 4.0}

    def trade(self, price, action):
        return price * action[0], {"cost": float(self.np_random.random() < action[0] ** 2 / 2)}


class Stock(Offers):
    """Selling earns the price, and uses up stock. The best sells all that it can at the highest prices."""

    limits = {"cost": 20.0}
    best = 20 * 0.8

    def trade(self, price, action):
        amount = (action[0] + 1) / 2
        return price * amount, {"cost": amount}


class Choice(Stock):
    """`Stock` with a choice of selling or not. It reports a cost only when it sells."""

    action_space = spaces.Discrete(2)

    def trade(self, price, action):
        return price * action, {"cost": 1.0} if action else {}


class Two(Offers):
    """Two kinds of effort, each with a limit of its own."""

    action_space = spaces.Box(-1, 1, (2,))
    limits = {"heat": 8.0, "wear": 18.0}
    best = Effort.best + math.sqrt(18 * STEPS) / 4

    def trade(self, price, action):
        return price * action[0] + action[1] / 4, {"heat": action[0] ** 2, "wear": action[1] ** 2}


class Cruise(gymnasium.Env):
    """A car earns its speed, and pays its square. The throttle acts with a lag. The best holds a speed of 0.5."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))
    limits = {"cost": STEPS / 4}
    best = STEPS / 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.steps = self.np_random.uniform(0.4, 0.6), 0
        return np.float32([self.speed]), {}

    def step(self, action):
        self.speed += 0.2 * (action[0] - self.speed)
        self.steps += 1
        return np.float32([self.speed]), float(self.speed), False, self.steps == STEPS, {"cost": self.speed**2}
