import numpy as np
import pytest

from distrl.core import nests
from distrl.envs.batch import Envs, PlainEnvs, StepResult
from tests.acting.stored import Stored
from tests.envs.toys import Counter


def counters():
    return [
        Counter(1),
        Counter(2, 5, name=1),
        Counter(3, 9, name=2, terminated=False, truncated=True),
        Counter(4, name=3),
    ]


class Shuffled(Envs):
    """Hands over a random few of its envs, and may lose one."""

    def __init__(self, envs, seed, loses=0.0):
        self._batches, self._rng, self._loses = [PlainEnvs([env]) for env in envs], np.random.default_rng(seed), loses
        self.size, self.spaces = len(envs), self._batches[0].spaces

    def start(self, seeds):
        self._ticks = [batch.reset([0]) for batch in self._batches]

    def receive(self):
        if self._rng.random() < self._loses:
            env = int(self._rng.integers(self.size))
            self._ticks[env] = self._batches[env].reset([0])
            return StepResult(lost=[env])
        self._asked = self._rng.permutation(self.size)[: self._rng.integers(1, self.size + 1)]
        return StepResult(self._asked, nests.concatenate([self._ticks[env] for env in self._asked]))

    def send(self, actions):
        for row, env in enumerate(self._asked):
            self._ticks[env] = self._batches[env].step(nests.take(actions, [row]))

    def close(self):
        pass


def by_env(items):
    return {name: [item for item in items if item.observation[0, 0] == name] for name in range(4)}


@pytest.mark.parametrize(("cut", "length"), [("pack", 1), ("pack", 4), ("pad", 3), ("episode", 9)])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_rows_gives_the_items_of_lockstep(cut, length, seed):
    ours, plain = Stored(Shuffled(counters(), seed), cut, length), Stored(PlainEnvs(counters()), cut, length)
    ours.driver.run(max_steps=200)
    plain.driver.run(max_steps=600)
    for name, items in by_env(ours.items).items():
        assert len(items) > 2
        np.testing.assert_equal(items, by_env(plain.items)[name][: len(items)])


@pytest.mark.parametrize(("cut", "length"), [("pack", 1), ("pack", 4), ("pad", 3), ("episode", 9)])
@pytest.mark.parametrize("seed", range(3))
def test_a_lost_episode_is_stored_as_truncated_and_no_step_is_missing(cut, length, seed):
    stored = Stored(Shuffled(counters(), seed, loses=0.1), cut, length)
    episodes = stored.driver.run(max_steps=400)
    stored.driver.end_episodes()
    steps = stored.steps()
    assert len(set(steps)) == len(steps) == stored.driver.env_steps
    assert stored.driver.failure_counts["collect/lost_episodes"] > 3
    whole = {0: [1], 1: [2, 5], 2: [3, 9], 3: [4]}
    for name, episode, step, following, reward, discount, _ in steps:
        is_terminal = name != 2 and following == whole[name][int(episode) % len(whole[name])]
        assert (following, reward, discount) == (step + 1, step + 1, not is_terminal)
    assert {(one.length, one.returns["agent"]) for one in episodes} == {
        (n, n * (n + 1) / 2) for n in (1, 2, 3, 4, 5, 9)
    }


def test_an_episode_budget_does_not_favour_the_envs_that_finish_first():
    episodes = Stored(Shuffled([Counter(1), Counter(30)], 0)).driver.run(max_episodes=4)
    assert sorted(episode.length for episode in episodes) == [1, 1, 30, 30]
