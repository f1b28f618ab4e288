"""CartPole as a slow simulator. It imports nothing of distrl's, so that the peers can use it."""

import time

import gymnasium

STEP_SECONDS = 0.005


class Sleepy(gymnasium.Wrapper):
    def __init__(self, distrl_role: str = "collect") -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._seconds = STEP_SECONDS if distrl_role == "collect" else 0

    def step(self, action):
        if self._seconds:
            time.sleep(self._seconds)
        return self.env.step(action)
