import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from distrl.algorithms.dqn import DQN
from distrl.algorithms.sac import SAC
from distrl.backends.tensorflow.ops import CpuXlaOps
from distrl.learning import neural
from distrl.testing.bench import Bench

# Six updates are one unrolled turn of SAC's loop and two plain ones. Such layers need padding.
SMALL = {"hidden_sizes": [6, 5], "sequence_length": 8, "batch_size": 8, "fused_updates": 6, "learning_rate": 0.01}


def test_products_of_every_width_are_right_under_the_flags_that_roles_have():
    """What is left over after whole tiles is where XLA's code can go wrong. The widths go past two tiles of AVX-512."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((7, 5), np.float32)
    kernels = [rng.standard_normal((5, width), np.float32) for width in (3, *range(4, 68, 4), 80, 96, 101, 112)]

    @tf.function(jit_compile=True, autograph=False)
    def products(x, kernels):
        return [CpuXlaOps().dense(x, kernel, 0.0) for kernel in kernels]

    for product, kernel in zip(products(x, kernels), kernels, strict=True):
        np.testing.assert_allclose(product, x @ kernel, atol=1e-5, err_msg=f"{kernel.shape[1]} columns")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (DQN(**SMALL, target_update_period=16), "CartPole-v1"),
        (DQN(**SMALL, target_update_period=16, lstm_size=6, burn_in=2), "CartPole-v1"),
        (SAC(**SMALL, tau=0.3), "Pendulum-v1"),
        (SAC(**SMALL, activation="tanh"), "Pendulum-v1"),
    ],
    ids=["dqn", "r2d2", "sac", "sac-tanh"],
)
def test_updates_are_the_same_with_and_without_xla(algorithm, env, monkeypatch):
    compiled = Bench(algorithm, lambda: gymnasium.make(env))
    monkeypatch.setattr(neural, "_XLA_LIMIT", 0)
    plain = Bench(algorithm, lambda: gymnasium.make(env))
    items = compiled.collect()

    losses, expected = compiled.update(items).losses, plain.update(items).losses

    assert len(losses) == 6
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    expected_state = plain.learner.state()
    for name, array in compiled.learner.state().items():
        np.testing.assert_allclose(array, expected_state[name], rtol=1e-3, atol=1e-5, err_msg=name)
