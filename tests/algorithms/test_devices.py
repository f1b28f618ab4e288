"""Several devices and several workers. TensorFlow takes either only as it starts, so each has a process of its own."""

import contextlib
import dataclasses
import gc
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.backends import current_backend
from distrl.backends.devices import Gpus
from distrl.backends.protocol import Devices
from distrl.backends.tensorflow import backend
from distrl.backends.tensorflow.collectives import TensorFlowPeers
from distrl.backends.tensorflow.devices import CPU
from distrl.backends.workers import WorkerPlace
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.lazy import tf
from distrl.core.types import LAST
from distrl.gateway import ports
from distrl.learning.neural import suits_xla
from distrl.replay.readers import Batch
from distrl.roles.train import workers
from distrl.system.stop import Stop
from distrl.testing.bench import Bench, assert_same_state
from tests.cluster import CHECKOUT, TIMEOUT
from tests.ports import free_ports
from tests.replay.helpers import eventually

SMALL = {"hidden_sizes": [8], "sequence_length": 8}
OFF_POLICY = SMALL | {"batch_size": 7, "fused_updates": 4, "normalize_observations": "running"}
CASES = [
    (PPO(**SMALL, batch_size=40, epochs=2, minibatches=2), "CartPole-v1"),
    (PPO(**SMALL, batch_size=16, epochs=1, minibatches=2, lstm_size=4), "CartPole-v1"),  # Fewer rows than devices.
    (DQN(**OFF_POLICY, prioritized=True), "CartPole-v1"),
    (SAC(**OFF_POLICY), "Pendulum-v1"),
]


def bench_on(devices, algorithm, env):
    current_backend().use_devices(devices)
    return Bench(algorithm, lambda: gymnasium.make(env))


def compare(worker, addresses, each, xla):
    """On `each` logical devices, as one of the workers at `addresses`."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * each)
    place = WorkerPlace(worker, addresses)
    peers = (
        TensorFlowPeers(place, ports.take(place.port, False, "--workers"), "test", Runtime(), Stop())
        if place.count > 1
        else None
    )
    if peers:
        peers.join(lambda _, is_ready: eventually(is_ready))
    shared = Devices([f"/device:CPU:{index}" for index in range(each)], worker, place.count, xla)

    def joined(items):
        if not peers:
            return items
        share = nests.take(items, np.array_split(np.arange(len(items.step_type)), place.count)[worker])
        zeros = np.zeros(len(share.step_type), int)
        return workers.join_shares(peers, items, Batch(share, zeros, zeros, zeros)).items

    for case in CASES:
        alone = bench_on(Devices([CPU], xla=False), *case)
        items = alone.collect()
        items.step_type[1:, 2:] = LAST  # Leaves the later devices almost nothing but masked rows.
        expected = alone.update(items)
        together = bench_on(shared, *case)
        update = together.update(joined(items))
        np.testing.assert_allclose(update.losses, expected.losses, rtol=1e-4, atol=1e-6)
        if expected.priorities is not None:
            np.testing.assert_allclose(update.priorities, expected.priorities, rtol=1e-4)
        for name, array in together.learner.state().items():
            np.testing.assert_allclose(array, alone.learner.state()[name], atol=1e-5, err_msg=name)
    while peers and together.clock.train_steps < 100:
        alone.actor.load(together.weights())
        together.update(joined(alone.collect()))
    if peers:
        assert_same_state(*workers.exchange_arrays(peers, together.learner.state()))
        peers.exchange()


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "each", "xla"), [(1, 2, True), (2, 1, None), (2, 2, False)])
def test_a_shared_update_equals_that_of_one_device_and_workers_stay_identical(workers, each, xla):
    addresses = tuple(f"127.0.0.1:{port}" for port in free_ports(workers))
    with contextlib.ExitStack() as stack:
        processes = []
        for worker in range(workers):
            code = f"from {__name__} import compare; compare{worker, addresses, each, xla}"
            process = subprocess.Popen([sys.executable, "-c", code], cwd=CHECKOUT, stderr=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            assert "Traceback" not in process.communicate(timeout=TIMEOUT)[1]
            assert process.returncode == 0


def test_the_workers_on_a_host_take_its_gpus_in_turn():
    place = WorkerPlace(2, ("a:1", "b:1", "b:2"))
    four, one = (Gpus(found, "TensorFlow", "CUDA") for found in ("wxyz", "w"))
    assert [four.of_worker(asked, place) for asked in (None, 0, 2)] == [["x"], [], ["y", "z"]]
    assert (four.of_worker(None, WorkerPlace()), one.of_worker(None, place)) == (["w"], [])
    with pytest.raises(
        ConfigError, match="learner_gpus is 3 for each of 2 workers on this host, but TensorFlow finds 4"
    ):
        four.of_worker(3, place)


def test_the_xla_setting_overrules_the_size():
    policy, usual = Bench(PPO(), lambda: gymnasium.make("CartPole-v1")).policy, current_backend().devices
    try:
        for setting, expected in {None: [True, False], False: [False, False], True: [True, True]}.items():
            current_backend().use_devices(Devices([CPU], xla=setting))
            assert [suits_xla(policy, weights, 64) for weights in (10, 10**9)] == expected
    finally:
        current_backend().use_devices(usual)


def test_staged_images_are_not_copied_again_and_are_forgotten_with_their_batch():
    images = np.random.default_rng(0).integers(0, 256, (8, 5, 84, 84, 2), np.uint8)[..., 0]
    staged = current_backend().stage(images)
    np.testing.assert_array_equal(backend._as_tensor(staged[:4]), images[:4])
    staged.flags.writeable = True
    staged[:] = 0  # Only the copy still has the images.
    np.testing.assert_array_equal(backend._as_tensor(nests.merge_axes(staged)), images.reshape(40, 84, 84))
    del staged
    gc.collect()
    assert not backend._staged


def test_shares_make_up_the_batch():
    place = WorkerPlace(0, ("a:1", "a:2", "a:3"))
    for items in range(8):
        assert sum(dataclasses.replace(place, index=index).share_of(items) for index in range(3)) == items
