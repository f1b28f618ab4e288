"""The losses against the papers' formulas, worked out in NumPy."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO, clipped_gain
from distrl.algorithms.sac import SAC
from distrl.backends.numpy_ops import NumpyOps
from distrl.core.errors import ConfigError
from distrl.core.types import MID
from distrl.envs.spaces import to_spaces
from distrl.networks import TensorFlowOps
from distrl.testing.bench import Bench, Constant
from tests.algorithms.bench import CONTINUOUS, DISCRETE

pytestmark = pytest.mark.usefixtures("without_xla")

OPS = NumpyOps()


@pytest.mark.parametrize(("double", "dueling"), [(True, True), (False, False)])
def test_dqn_minimises_the_huber_loss_of_the_td_error(double, dueling):
    algorithm = DQN(double=double, dueling=dueling, n_step=1, batch_size=64, fused_updates=1, hidden_sizes=[8])
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    items, online = bench.collect(), bench.weights()
    items.step_type[:] = MID
    target = bench.policy.initial_weights(np.random.default_rng(5))
    bench.learner.load(bench.learner.state() | {f"target/{name}": array for name, array in target.items()})

    def q(weights, observations):
        hidden = np.maximum(observations @ weights["q/0/kernel"] + weights["q/0/bias"], 0)
        out = hidden @ weights["q/output/kernel"] + weights["q/output/bias"]
        return out[..., 2:] + out[..., :2] - out[..., :2].mean(-1, keepdims=True) if dueling else out

    best = q(online if double else target, items.observation).argmax(-1)
    following = np.take_along_axis(q(target, items.observation), best[..., None], -1)[:, 1:, 0]
    taken = np.take_along_axis(q(online, items.observation), items.action[..., None], -1)[:, :-1, 0]
    error = np.abs(items.reward[:, :-1] + 0.99 * items.discount[:, :-1] * following - taken)
    assert bench.update(items).losses[0] == pytest.approx(np.where(error < 1, error**2 / 2, error - 0.5).mean(), 1e-4)


def test_sac_log_probabilities_integrate_to_one():
    policy = SAC(hidden_sizes=[8]).policy(to_spaces(CONTINUOUS, CONTINUOUS))
    weights = policy.initial_weights(np.random.default_rng(0))
    noise = np.linspace(-5, 5, 4001)[:, None]
    action, log_prob = policy.sample(OPS, weights, np.ones_like(noise), noise)
    assert np.exp(log_prob) @ np.gradient(action[:, 0]) == pytest.approx(1, abs=1e-3)


def test_sac_steers_its_temperature_towards_the_target_entropy():
    def temperature_after_training(target_entropy):
        algorithm = SAC(hidden_sizes=[8], batch_size=16, fused_updates=8, target_entropy=target_entropy)
        bench = Bench(algorithm, lambda: gymnasium.make("Pendulum-v1"))
        return bench.update(bench.collect()).metrics["policy/temperature"]

    assert temperature_after_training(-5) < 1 < temperature_after_training(0.69)


@pytest.mark.parametrize(
    ("algorithm", "actions", "words"),
    [
        (SAC(target_entropy=1), DISCRETE, "SAC.discrete_entropy"),
        (SAC(target_entropy=50), CONTINUOUS, "SAC.target_entropy asks for more entropy"),
        (SAC(entropy_per_dimension=0.7), CONTINUOUS, "SAC.entropy_per_dimension asks for more entropy"),
        (DQN(), CONTINUOUS, "a MultiDiscrete action.*SAC or PPO"),
        (DQN(), gymnasium.spaces.Tuple([DISCRETE, CONTINUOUS]), "a MultiDiscrete action.*SAC or PPO"),
    ],
)
def test_an_algorithm_refuses_actions_that_it_cannot_take(algorithm, actions, words):
    with pytest.raises(ConfigError, match=words):
        algorithm.policy(to_spaces(CONTINUOUS, actions))


def test_priorities_follow_the_td_errors_and_importance_weights_undo_them():
    algorithm = DQN(prioritized=True, importance_exponent=1, sequence_length=1, batch_size=4, fused_updates=1)
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    items, start = bench.collect(), bench.learner.state()
    items.reward[:, 0], items.discount[:] = [100, 200, 300, 400], 0
    chances = np.array([4.0, 1.0, 1.0, 0.5])
    update = bench.learner.update(items, bench.clock, bench.hyper, chances)
    bench.learner.load(start)
    values = bench.policy.q_values(OPS, bench.weights(), items.observation[:, 0])
    errors = items.reward[:, 0] - values[np.arange(4), items.action[:, 0]]
    np.testing.assert_allclose(update.priorities, errors, rtol=1e-4)
    huber = np.where(errors < 200, errors**2 / 400, errors - 100)  # Its threshold is the third largest reward.
    assert update.losses[0] == pytest.approx(np.average(huber, weights=1 / chances), 1e-4)


def test_ppo_clips_only_the_side_that_would_gain():
    ratio, advantage = tf.constant([1.5, 1.5, 0.5, 0.5, 1.1]), tf.constant([2.0, -2.0, 2.0, -2.0, 2.0])
    with tf.GradientTape() as tape:
        tape.watch(ratio)
        gain = clipped_gain(TensorFlowOps(), ratio, advantage, 0.2)
    np.testing.assert_allclose(gain, [2.4, -3.0, 1.0, -1.6, 2.2], rtol=1e-6)
    np.testing.assert_allclose(tape.gradient(gain, ratio), [0, -2, 2, 0, 2])


def test_ppo_weighs_each_step_by_how_much_likelier_it_has_become_and_then_clips():
    sizes = {"batch_size": 4, "sequence_length": 4, "epochs": 2, "minibatches": 1, "hidden_sizes": []}
    algorithm = PPO(**sizes, gamma=0, learning_rate=1.0, max_grad_norm=None, normalize_observations="off")
    bench = Bench(algorithm, lambda: Constant(DISCRETE), num_envs=1)
    bench.learner.load({name: x * (not name.startswith("weights/")) for name, x in bench.learner.state().items()})
    items = bench.collect()
    # Both actions now have a chance of 0.5, and values are 0, so the standardised advantages are 1, -1, 1, -1.
    items.action[0, :4], items.reward[0, :4] = [0, 1, 0, 1], [1, 0, 1, 0]
    items.policy_info["log_prob"][0, :4] = np.log([0.5, 1.0, 0.1, 0.4])  # Weights of 1, 0.5, 5 cut to 2, and 1.25.
    first = -(1 - 0.5 + 2 - 1.25) / 4
    # Adam's first step moves each logit by 2, far past the clip: ratios count as 1.2 and 0.8.
    second = -(1.2 * (1 + 2) - 0.8 * (0.5 + 1.25)) / 4
    metrics = bench.update(items).metrics
    assert (metrics["loss/policy"], metrics["policy/clipped_share"]) == pytest.approx(((first + second) / 2, 0.5))


def test_sac_pays_for_entropy_in_its_targets_and_in_its_actor():
    sizes = {"hidden_sizes": [], "batch_size": 4, "sequence_length": 4, "fused_updates": 1}
    bench = Bench(SAC(**sizes, gamma=0.5, initial_temperature=2.0), lambda: Constant(CONTINUOUS), num_envs=1)
    state = {name: x * ("/output/" not in name) for name, x in bench.learner.state().items()}
    values = {
        f"{kind}/critic/{twin}/output/bias": [q] for kind in ("weights", "target") for twin, q in (("a", 3), ("b", 4))
    }
    bench.learner.load(state | values)  # The actor is a standard normal, and the critics are 3 and 4 everywhere.
    ones = np.ones((1, 4), np.float32)
    draws = {"row": np.zeros((1, 4), np.int32), "next_row": np.ones((1, 4), np.int32), "weight": ones}
    draws |= {"reward": ones, "discount": 0.5 * ones}
    noises, hyper = {"noise": ones[..., None], "next_noise": 0 * ones[..., None]}, bench.hyper | {"actor_rate": 0.0}
    terms = bench.learner.run_steps((np.ones((2, 1), np.float32),) * 2, hyper, (draws, noises))
    # log N(0) = -0.918939. log N(1) - log(1 - tanh(1)^2) = -1.418939 + 0.867562 = -0.551377.
    target = 1 + 0.5 * (3 + 2 * 0.918939)
    assert terms["loss/critic"][0] == pytest.approx(0.5 * ((3 - target) ** 2 + (4 - target) ** 2), abs=1e-5)
    assert terms["policy/entropy"][0] == pytest.approx(0.551377, abs=1e-5)
    assert terms["loss/actor"][0] == pytest.approx(2 * -0.551377 - 3, abs=1e-5)


@pytest.mark.parametrize("epsilon", [5, [(0, 100), (1000, 0.1)]])
def test_an_epsilon_above_1_is_refused(epsilon):
    with pytest.raises(ConfigError, match=r"DQN\.epsilon .* from 0 to 1"):
        DQN(epsilon=epsilon)
