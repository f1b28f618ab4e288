"""Runs an algorithm's policy and learner in one process, without replay, for checks and tests."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from distrl.acting.driver import Driver, Seat
from distrl.backends import use_backend
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, Update, acting_weights
from distrl.core.lazy import is_whole_install
from distrl.core.types import Trajectory, Weights
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.envs.goals import Goals, NotedEnvs
from distrl.envs.spaces import MaxItems
from distrl.networks.actor import Actor
from distrl.replay.observers import ItemList, observer_for


class Constant(gymnasium.Env):
    """An env with one observation and a reward of 1, whose episodes end after `steps` steps."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, action_space: Any, terminated: bool = False, truncated: bool = True, steps: int = 5) -> None:
        self.action_space = action_space
        self._ending = (terminated, truncated)
        self._length = steps

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._time = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> Any:
        self._time += 1
        terminated, truncated = self._ending if self._time == self._length else (False, False)
        return np.ones(1, np.float32), 1.0, terminated, truncated, {}


class Bench:
    """Collects each batch from `num_envs` envs with the newest weights, and trains on it once.

    It trains on TensorFlow, unless the algorithm needs torch or the install is light.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        make_env: Callable[[], Any],
        num_envs: int = 4,
        seed: int = 0,
        max_items: MaxItems = None,
    ) -> None:
        envs = PlainEnvs([make_env() for _ in range(num_envs)], max_items=max_items)
        use_backend("torch" if algorithm.needs_torch or not is_whole_install() else "tensorflow")
        self.algorithm = algorithm
        self.replay = algorithm.replay(num_envs)
        self.clock = Clock()
        self.policy = algorithm.policy(envs.spaces[AGENT])
        self.learner = algorithm.learner(self.policy, seed)
        self.actor = Actor(self.policy, greedy=False, seed=seed)
        self.cut = ItemList()  # The items that no batch has taken yet.
        goals = Goals(envs.gym_envs()) if self.replay.hindsight else None
        seat = Seat(self.actor, observers=[observer_for(self.replay, self.cut, goals)])
        self.driver = Driver(NotedEnvs(envs) if goals else envs, [seat], range(num_envs))

    @property
    def hyper(self) -> dict[str, float]:
        return self.algorithm.hyperparameters(self.clock.env_steps, None)

    def collect(self) -> Trajectory:
        """Returns the next batch of items."""
        self.actor.load(acting_weights(self.weights()), self.clock.version, self.clock.generation)
        size = self.replay.batch
        self.driver.run(max_steps=10**9, until=lambda: sum(len(items.step_type) for items in self.cut) >= size)
        items = nests.concatenate(self.cut)
        self.cut[:] = [nests.take(items, slice(size, None))]
        return nests.take(items, np.arange(size))

    def update(self, items: Trajectory) -> Update:
        """Trains on `items`, and moves the clock."""
        update = self.learner.update(items, self.clock, self.hyper)
        self.clock.train_steps += len(update.losses)
        return update

    def train(self, batches: int) -> None:
        """Collects and trains on that many batches."""
        for _ in range(batches):
            self.update(self.collect())
            self.clock.version += 1

    def weights(self) -> Weights:
        return self.learner.weights(self.clock, self.hyper)

    def greedy(self) -> Actor:
        """Returns a greedy actor with the current weights."""
        actor = Actor(self.policy, greedy=True)
        actor.load(self.weights())
        return actor

    def value(self, observation: np.ndarray) -> float:
        """Returns the value of a single observation at an episode's start."""
        return float(self.greedy().value(observation[None], self.policy.initial_state(1))[0])


def assert_same_state(first: Weights, second: Weights, why: str = "") -> None:
    """Raises `AssertionError`, starting with `why`, unless both have the same names and exactly the same arrays."""
    if first.keys() != second.keys():
        raise AssertionError(f"{why} Only one side has {sorted(first.keys() ^ second.keys())}.")
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=f"{why} {name} differs.")
