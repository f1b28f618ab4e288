"""A hot-water tank, the thermostat that runs it today, and a safety layer. Run this file to write its log."""

import csv

import gymnasium
import numpy as np
from gymnasium import spaces

STEPS = 48  # Half hours in a day.


class Tank(gymnasium.Env):
    """Pays for power at a price that rises and falls. `info["cold"]` is how far the water is below 55 degrees."""

    # The temperature, the price, and how fast the price rises.
    observation_space = spaces.Box(np.float32([10, 0, -1]), np.float32([100, 2, 1]))
    action_space = spaces.Box(0, 1, (1,))  # The heater's power.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.steps = self.np_random.uniform(58, 66), 0
        self.phase = self.np_random.uniform(0, 2 * np.pi)
        return self.observe(), {}

    def step(self, action):
        power, price = float(action[0]), float(self.observe()[1])
        self.temperature += 9 * power - 0.02 * (self.temperature - 20) - self.np_random.uniform(1, 3)
        self.phase += 2 * np.pi / 12
        self.steps += 1
        return self.observe(), -price * power, False, self.steps == STEPS, {"cold": max(0.0, 55 - self.temperature)}

    def observe(self):
        return np.float32([np.clip(self.temperature, 10, 100), 1 + 0.8 * np.sin(self.phase), np.cos(self.phase)])


def thermostat(observation):
    """The rule to beat. Its set point is as low as the limit allows, and it ignores the price."""
    return np.float32([np.clip((57.8 - observation[0]) / 9, 0, 1)])


class Supervised(gymnasium.Wrapper):
    """Takes over while the water is far too cold or too hot, and says what it has done."""

    def step(self, action):
        temperature = self.unwrapped.temperature
        if 48 <= temperature <= 85:
            return self.env.step(action)
        executed = np.float32([temperature < 48])
        *outcome, info = self.env.step(executed)
        return *outcome, info | {"intervene_action": executed}


def supervised_tank():
    return Supervised(Tank())


def write_log(path, days=200):
    """Writes what a plant's historian would hold: the thermostat, with operators who nudge it."""
    env, rng = Tank(), np.random.default_rng(0)
    with open(path, "w", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file)
        writer.writerow(["day", "temperature", "price", "trend", "power", "earnings"])
        for day in range(days):
            observation, _ = env.reset(seed=day)
            for _ in range(STEPS):
                action = np.clip(thermostat(observation) + rng.normal(0, 0.25), 0, 1)
                following, reward, *_ = env.step(action)
                writer.writerow([day, *observation, action[0], reward])
                observation = following


if __name__ == "__main__":
    write_log("tank.csv")
