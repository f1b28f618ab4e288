"""Each algorithm's values against known returns, after every batch of a run."""

import functools

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.core.types import steps_of
from distrl.testing.bench import Bench
from tests.algorithms.bench import CONTINUOUS, DISCRETE
from tests.algorithms.dreamer.helpers import TINY

GAMMA = 0.7
STATES = np.eye(3, dtype=np.float32)
SMALLER = {"hidden_sizes": (32, 32), "batch_size": 32, "fused_updates": 16}
# With the batches that each needs. The first three have their default settings, and Dreamer has its default bins.
ALGORITHMS = {
    "ppo": (distrl.PPO(gamma=GAMMA), 6),
    "impala": (distrl.IMPALA(gamma=GAMMA), 50),
    "dqn": (distrl.DQN(gamma=GAMMA), 40),
    # SAC's values count its entropy bonus, so that is kept small.
    "sac": (distrl.SAC(gamma=GAMMA, **SMALLER, learning_rate=3e-3, tau=0.05, initial_temperature=1e-3), 50),
    "iql": (distrl.IQL(gamma=GAMMA, **SMALLER, learning_rate=3e-3), 50),
    "dreamer": (distrl.Dreamer(gamma=GAMMA, **TINY | {"bins": distrl.Dreamer().bins}), 260),
}
SLOW = ("sac", "iql", "dreamer")
each_algorithm = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in ALGORITHMS]
)


class Ring(gymnasium.Env):
    """Goes round three states from a random one, and pays `reward` for leaving the last.

    That either terminates the episode, or the episode goes on until a time limit of 8 steps.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(STATES),))

    def __init__(self, action_space, terminates, reward):
        self.action_space, self._terminates, self._reward = action_space, terminates, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time, self._state = 0, self.np_random.integers(len(STATES))
        return STATES[self._state].copy(), {}

    def step(self, action):
        self._time, self._state = self._time + 1, (self._state + 1) % len(STATES)
        is_paid = bool(self._state == 0)
        return STATES[self._state].copy(), self._reward * is_paid, is_paid and self._terminates, self._time == 8, {}


def true_values(terminates):
    """Of each state, for a reward of 1."""
    return GAMMA ** np.array([2, 1, 0]) / (1 if terminates else 1 - GAMMA**3)


def new_bench(name, terminates, reward):
    actions = CONTINUOUS if name == "sac" else DISCRETE
    return Bench(ALGORITHMS[name][0], lambda: Ring(actions, terminates, reward), num_envs=16)


@functools.cache
def traced(name):
    learner = new_bench(name, True, 1).learner
    return learner, learner.state()


def assert_right_values(name, terminates, reward, spoil=lambda batch, items: items, watch_from=0):
    """Trains on batches that `spoil` may change. Values must stay near the possible ones, and end at the true ones."""
    bench, true = new_bench(name, terminates, reward), true_values(terminates)
    bench.learner, start = traced(name)
    bench.learner.load(start)
    for batch in range(ALGORITHMS[name][1]):
        items = bench.collect()
        logged = bench.update(spoil(batch, items)).metrics["policy/value"] / reward
        bench.clock.version += 1
        values = bench.greedy().value(STATES, bench.policy.initial_state(len(STATES))) / reward
        if batch >= watch_from:
            assert all(-0.5 < x / true.max() < 2 for x in (*values, logged)), (batch, values, logged)
    tolerance = 0.2 if name == "dreamer" else 0.12  # Dreamer's values are only as exact as its model.
    np.testing.assert_allclose(values, true, rtol=tolerance)
    assert logged == pytest.approx((items.observation[:, :-1][steps_of(items)] @ true).mean(), rel=tolerance)


@each_algorithm
@pytest.mark.parametrize(
    ("terminates", "reward"),
    [(True, 1), (False, 1e-5), (False, 1e9)],
    ids=["termination", "time-limit-tiny", "time-limit-huge"],
)
def test_values_stay_in_range_and_reach_the_true_returns(name, terminates, reward):
    assert_right_values(name, terminates, reward)


@each_algorithm
def test_one_wild_reward_and_one_wild_observation_do_no_lasting_harm(name):
    def spoil(batch, items):
        if batch == 2:
            item, row = np.argwhere(steps_of(items))[-1]
            items.reward[item, row], items.observation[item, row, 0] = 3e38, 1e20
        return items

    assert_right_values(name, True, 1, spoil, watch_from=ALGORITHMS[name][1] // 2)


class Lottery(gymnasium.Env):
    """Action 0 pays 0.01. Action 1 pays 1,000 on every 200th try, and so 5 on average."""

    observation_space, action_space, tries = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        self.tries = self.tries or (seed or 0) % 200
        return 0, {}

    def step(self, action):
        self.tries += action
        return 0, 1000.0 * (self.tries % 200 == 0) if action else 0.01, True, False, {}


def test_dqn_values_a_rare_large_reward_at_its_mean():
    bench = Bench(distrl.DQN(hidden_sizes=[8], learning_rate=3e-3), Lottery, num_envs=64)
    batches = [bench.collect() for _ in range(40)]
    for items in batches * 5:
        bench.update(items)
    paid = np.concatenate([x.reward[:, :-1][steps_of(x) & (x.action[:, :-1] == 1)] for x in batches])
    assert paid.mean() > 2
    assert bench.greedy().value(np.zeros(1, np.int64), ()) == pytest.approx(paid.mean(), rel=0.5)
