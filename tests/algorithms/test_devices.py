"""Logical devices can only be made before TensorFlow starts, so the comparison runs in a process of its own."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.core.lazy import tf
from distrl.core.types import LAST
from distrl.learning import neural, training, xla
from distrl.learning.devices import Devices, visible_devices
from distrl.testing.bench import Bench
from tests.cluster import CHECKOUT

SMALL = {"hidden_sizes": [8], "sequence_length": 8}
CASES = [
    (PPO(**SMALL, batch_size=40, epochs=2, minibatches=2), "CartPole-v1"),
    (DQN(**SMALL, batch_size=7, fused_updates=4, prioritized=True), "CartPole-v1"),
    (SAC(**SMALL, batch_size=7, fused_updates=4), "Pendulum-v1"),
]


def update_once(algorithm, env):
    bench = Bench(algorithm, lambda: gymnasium.make(env))
    items = bench.collect()
    items.step_type[1:, 2:] = LAST  # Leaves PPO's second device almost nothing but masked rows.
    return bench.update(items), bench.learner.state()


def compare():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    assert visible_devices().count == 2
    on_two = [update_once(*case) for case in CASES]
    training.visible_devices = neural.visible_devices = xla.visible_devices = lambda: Devices([])
    for case, (update, state) in zip(CASES, on_two, strict=True):
        expected, expected_state = update_once(*case)
        np.testing.assert_allclose(update.losses, expected.losses, rtol=1e-4)
        if expected.priorities is not None:
            np.testing.assert_allclose(update.priorities, expected.priorities, rtol=1e-4)
        for name, array in state.items():
            np.testing.assert_allclose(array, expected_state[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_an_update_on_two_devices_equals_the_update_on_one():
    command = [sys.executable, "-c", f"from {__name__} import compare; compare()"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
