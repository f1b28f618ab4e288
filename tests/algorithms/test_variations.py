"""A subclass of a built-in learner adds a reward or a loss, as in `docs/examples/curiosity.py`."""

import dataclasses
import importlib
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.algorithms.sac import SACLearner
from distrl.testing.bench import Bench, Constant
from tests.algorithms.bench import CONTINUOUS, DISCRETE

pytestmark = pytest.mark.usefixtures("without_xla")

SMALL = {"hidden_sizes": [16], "sequence_length": 8, "batch_size": 128, "epochs": 4, "minibatches": 2}
SMALL |= {"learning_rate": 0.01, "normalize_observations": "off"}


@pytest.fixture
def curiosity(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    return importlib.import_module("curiosity")


class Lever(gymnasium.Env):
    """Never pays. Action 1 shows noise, and action 0 shows nothing."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = DISCRETE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return np.float32(action * self.np_random.normal(size=4)), 0.0, True, False, {}


def test_an_intrinsic_reward_draws_the_policy_to_what_is_new(curiosity):
    def share_of_pulls(weight):
        bench = Bench(curiosity.CuriousPPO(**SMALL, curiosity=weight), Lever)
        bench.train(10)
        items = bench.collect()
        assert bench.learner.state()["moments/seen/count"] > 0
        return items.action[:, :-1][distrl.learning.steps_of(items)].mean()

    assert share_of_pulls(-0.1) < 0.2
    assert share_of_pulls(0.1) > 0.8


def test_an_auxiliary_loss_is_trained_and_logged(curiosity):
    def asymmetry(weight):
        bench = Bench(curiosity.SymmetricPPO(**SMALL, symmetry_weight=weight), lambda: gymnasium.make("CartPole-v1"))
        return np.mean([bench.update(bench.collect()).metrics["loss/symmetry"] for _ in range(10)])

    assert asymmetry(10.0) < asymmetry(0.0) / 5


def test_sac_takes_both_kinds_of_variation():
    class Varied(SACLearner):
        def training_rewards(self, items, valid):
            return super().training_rewards(items, valid) + 2

        def actor_loss(self, weights, batch, hyper, fixed):
            terms = super().actor_loss(weights, batch, hyper, fixed)
            action, _ = self.policy.sample(self.ops, weights, batch["observation"], batch["noise"])
            return terms | {"loss": terms["loss"] + 10 * self.ops.sum(self.ops.square(action - 0.5))}

    @dataclasses.dataclass(frozen=True)
    class VariedSAC(distrl.SAC):
        def learner(self, policy, seed):
            return Varied(self, policy, seed)

    algorithm = VariedSAC(hidden_sizes=[8], batch_size=16, sequence_length=8, gamma=0, learning_rate=0.02)
    bench = Bench(algorithm, lambda: Constant(CONTINUOUS))
    bench.train(15)
    assert bench.value(np.ones(1, np.float32)) == pytest.approx(3, abs=0.1)
    assert bench.greedy().act(np.ones((1, 1), np.float32), (), 1).action.item() == pytest.approx(0.5, abs=0.1)
