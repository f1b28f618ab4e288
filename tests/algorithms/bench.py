"""An algorithm's policy and learner in one process, on items from a real env."""

import gymnasium
import numpy as np

from distrl.acting.driver import Driver, Seat
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.types import FIRST, STATE
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.networks.actor import Actor
from distrl.replay.observers import observer_for
from distrl.replay.table_writer import ItemList

DISCRETE = gymnasium.spaces.Discrete(2)
CONTINUOUS = gymnasium.spaces.Box(-2, 2, (1,))


class Constant(gymnasium.Env):
    """One observation, reward 1, and an end after `steps` steps."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, action_space, terminated=False, truncated=True, steps=5):
        self.action_space, self.flags, self.steps = action_space, (terminated, truncated), steps

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 1.0, *(self.flags if self.t == self.steps else (False, False)), {}


class Bench:
    def __init__(self, algorithm, make_env, num_envs=4, seed=0):
        envs = PlainEnvs([make_env() for _ in range(num_envs)])
        self.algorithm, self.plan, self.clock = algorithm, algorithm.replay(num_envs), Clock()
        self.policy = algorithm.policy(envs.spaces[AGENT])
        self.learner = algorithm.learner(self.policy, seed)
        self.actor = Actor(self.policy, greedy=False, seed=seed)
        self.cutter, self.cut = observer_for(self.plan, ItemList())._cutter, []
        self.driver = Driver(envs, [Seat(self.actor, observers=[self.observe])], list(range(num_envs)))

    @property
    def hyper(self):
        return self.algorithm.hyperparameters(self.clock.env_steps, None)

    def observe(self, row):
        if (items := self.cutter.add(row)) is not None:
            self.cut += [nests.take(items, [i]) for i in range(len(items.step_type))]

    def collect(self):
        self.actor.load(self.weights(), self.clock.version, self.clock.generation)
        self.driver.run(max_steps=10**9, until=lambda: len(self.cut) >= self.plan.batch)
        items, self.cut = self.cut[: self.plan.batch], self.cut[self.plan.batch :]
        return nests.concatenate(items)

    def update(self, items):
        update = self.learner.update(items, self.clock, self.hyper)
        self.clock.train_steps += len(update.losses)
        return update

    def train(self, batches):
        for _ in range(batches):
            self.update(self.collect())
            self.clock.version += 1

    def weights(self):
        return self.learner.weights(self.clock, self.hyper)

    def greedy(self):
        actor = Actor(self.policy, greedy=True)
        actor.load(self.weights())
        return actor

    def value(self, observation):
        return self.greedy().value(observation[None], self.policy.initial_state(1))[0]


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def assert_log_probs_follow_the_stored_state(bench):
    state = bench.learner.state()
    bench.learner.load(state | {"weights/actor/output/kernel": 100 * state["weights/actor/output/kernel"]})
    items, start = bench.collect(), bench.learner.state()
    assert (items.step_type[:, 1:-1] == FIRST).any()
    assert bench.update(items).metrics["policy/log_prob_drift"] < 1e-5
    bench.learner.load(start)
    items.policy_info[STATE][:] = 0
    assert bench.update(items).metrics["policy/log_prob_drift"] > 1e-3
