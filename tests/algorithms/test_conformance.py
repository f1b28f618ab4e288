"""`distrl.testing` passes the built-in algorithms, and catches the mistakes that it is for."""

import dataclasses

import numpy as np
import pytest

from distrl import testing
from distrl.algorithms.ppo import PPO, PPOLearner
from distrl.core.types import LAST, MID
from tests.algorithms.test_learners import ALGORITHMS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_built_in_algorithms_bootstrap_as_they_should(name):
    testing.check_boundaries(ALGORITHMS[name][0])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_built_in_algorithms_mask_and_resume(name):
    testing.check_masks(ALGORITHMS[name][0])
    testing.check_resumption(ALGORITHMS[name][0])


class StopsAtTruncation(PPOLearner):
    def update(self, items, *rest):
        return super().update(items._replace(discount=np.float32(items.next_step_type != LAST)), *rest)


class IgnoresTermination(PPOLearner):
    def update(self, items, *rest):
        return super().update(items._replace(discount=np.ones_like(items.discount)), *rest)


class TrainsOnBoundaries(PPOLearner):
    def update(self, items, *rest):
        return super().update(items._replace(step_type=np.full_like(items.step_type, MID)), *rest)


class ForgetsItsOptimizer(PPOLearner):
    def load(self, state):
        super().load(self.state() | {name: array for name, array in state.items() if not name.startswith("adam")})


@pytest.mark.parametrize(
    ("learner", "check", "words"),
    [
        (StopsAtTruncation, lambda x: testing.check_boundaries(x, 150), "are truncated, the value should settle at 5"),
        (IgnoresTermination, lambda x: testing.check_boundaries(x, 150), "terminate, the value should settle at 1"),
        (TrainsOnBoundaries, testing.check_masks, "rows that are no steps changed the update"),
        (ForgetsItsOptimizer, testing.check_resumption, "A resumed learner went another way"),
    ],
)
def test_a_mistake_is_caught(learner, check, words):
    @dataclasses.dataclass(frozen=True)
    class Mistaken(PPO):
        def learner(self, policy, seed):
            return learner(self, policy, seed)

    with pytest.raises(AssertionError, match=words):
        check(Mistaken(**vars(ALGORITHMS["ppo"][0])))
