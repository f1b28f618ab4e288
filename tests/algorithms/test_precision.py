"""Mixed precision. A CPU without the instructions computes in bfloat16 all the same, if slowly."""

import logging
import os
from unittest import mock

import gymnasium
import numpy as np
import pytest

from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.backends import current_backend, devices
from distrl.backends.protocol import Devices
from distrl.backends.tensorflow.devices import CPU
from distrl.backends.tensorflow.ops import MixedOps
from distrl.core.lazy import tf
from distrl.networks import MLP
from distrl.system import machine
from distrl.testing.bench import Bench


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, (4, 36, 36), np.uint8), float(action > 0), False, False, {}


class Choices(Noise):
    """So many actions that the output layer is wide too."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(128)

    def step(self, action):
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), float(action < 32), False, False, {}


def pendulum():
    return gymnasium.make("Pendulum-v1")


PPO_BATCH = {"sequence_length": 8, "batch_size": 32, "epochs": 1, "minibatches": 1, "normalize_observations": "off"}
CASES = {
    "wide": (PPO(**PPO_BATCH, hidden_sizes=[128, 128], learning_rate=3e-3), pendulum),
    "choices": (PPO(**PPO_BATCH, hidden_sizes=[128, 128], learning_rate=3e-3), Choices),
    "pixels": (PPO(**PPO_BATCH, hidden_sizes=[], learning_rate=2e-5), Noise),
    "sac": (SAC(hidden_sizes=[128, 128], sequence_length=8, batch_size=16, fused_updates=1), pendulum),
}


@pytest.fixture(autouse=True)
def _devices_restored():
    before = current_backend().devices
    yield
    current_backend().use_devices(before)


def bench_in(mixed, algorithm, env, xla=False):
    current_backend().use_devices(Devices([CPU], xla=xla, mixed=mixed))
    return Bench(algorithm, env)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_near_those_of_float32_and_weights_stay_float32(case):
    plain = bench_in(False, *CASES[case])
    items = plain.collect()
    expected = plain.learner.gradients(items, plain.clock, plain.hyper)
    mixed = bench_in(True, *CASES[case])
    found = mixed.learner.gradients(items, mixed.clock, mixed.hyper)
    errors = [np.linalg.norm(found[name] - x) / (np.linalg.norm(x) + 1e-9) for name, x in expected.items()]
    assert 1e-4 < max(errors) < 0.2
    assert {array.dtype for array in found.values()} == {np.dtype(np.float32)}


def test_the_gradient_of_a_bias_counts_every_row():
    ops = MixedOps()
    weights = {"kernel": tf.ones((1, 1, 1, 4)), "bias": tf.zeros(4)}
    layers = [
        lambda: ops.conv2d(tf.ones((8, 64, 64, 1)), *weights.values(), 1),
        lambda: ops.dense(ops.narrow(tf.ones((32_768, 1))), weights["kernel"][0, 0], weights["bias"]),
    ]
    for layer in layers:
        _, gradients = current_backend().gradients(lambda layer=layer: {"loss": layer()}, weights)
        assert gradients["bias"].numpy().tolist() == [32_768] * 4
        if machine.cpu_has_bfloat16():  # On other CPUs, TensorFlow sums this in bfloat16, and distrl trains in float32.
            assert gradients["kernel"].numpy().ravel().tolist() == [32_768] * 4


def test_only_wide_hidden_layers_are_in_bfloat16():
    network = MLP("net", 4, [64, 64, 128, 64, 256], 256, "relu")
    weights = {name: tf.constant(x) for name, x in network.initial_weights(np.random.default_rng(0)).items()}
    assert {x.dtype for x in network.layer_outputs(MixedOps(), weights, tf.ones((2, 4)))} == {tf.float32}
    outputs = network.layer_outputs(MixedOps(), weights, tf.ones((2, 4)), as_float32=False)
    assert [x.dtype == tf.bfloat16 for x in outputs] == [False, False, True, True, True, False]


@pytest.mark.parametrize("case", ["wide", "choices", "pixels"])
def test_ppos_log_probabilities_agree_between_collector_and_learner(case):
    plain = bench_in(False, *CASES[case])
    plain.train(60)  # An untrained policy's outputs are near 0, where rounding hardly shows.
    plain.collect()  # It has steps from older weights.
    items = plain.collect()
    mixed = bench_in(True, *CASES[case])
    mixed.learner.load(plain.learner.state())
    exact, rounded = (
        bench.learner.update(items, plain.clock, plain.hyper).metrics["policy/log_prob_drift"]
        for bench in (plain, mixed)
    )
    assert exact < 1e-5
    assert 10 * exact < rounded < CASES[case][0].clip_range / 10


@pytest.mark.parametrize(("xla", "words"), [(False, "in mixed precision"), (True, "in float32: this network runs")])
def test_a_learner_says_which_precision_it_has(xla, words, caplog):
    with caplog.at_level(logging.INFO, "distrl"):
        bench_in(True, *CASES["wide"], xla)
    assert words in caplog.text


@pytest.mark.parametrize(
    ("capability", "features", "variables", "lack"),
    [
        ((8, 0), (), {"TF_ENABLE_ONEDNN_OPTS": "0"}, None),
        ((7, 5), ("amx_bf16",), {}, "this GPU is older than Ampere"),
        (None, ("avx512_bf16",), {}, None),
        (None, ("avx512f",), {}, "this CPU has neither AVX512-BF16 nor AMX"),
        (None, ("amx_bf16",), {"TF_ENABLE_ONEDNN_OPTS": "0"}, "TF_ENABLE_ONEDNN_OPTS is 0"),
        (None, ("amx_bf16",), {"TF_ENABLE_ONEDNN_OPTS": "false"}, "TF_ENABLE_ONEDNN_OPTS is false"),
        (None, ("amx_bf16",), {"ONEDNN_MAX_CPU_ISA": "AVX2"}, "ONEDNN_MAX_CPU_ISA is AVX2"),
        (None, ("amx_bf16",), {"DNNL_MAX_CPU_ISA": "avx512_core_vnni"}, "DNNL_MAX_CPU_ISA is avx512_core_vnni"),
        (None, ("amx_bf16",), {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, None),
        (None, ("amx_bf16",), {"ONEDNN_MAX_CPU_ISA": "ALL"}, None),
    ],
)
def test_hardware_without_it_trains_in_float32_and_says_so(capability, features, variables, lack, monkeypatch, caplog):
    monkeypatch.setattr(machine, "cpu_has", lambda *names: bool(set(names) & set(features)))
    with mock.patch.dict(os.environ, variables, clear=True):
        assert not devices.is_mixed("float32", capability)
        assert devices.is_mixed("auto", capability) == (not lack and not capability)
        assert not devices.is_mixed("auto", capability, workers=2)
        assert not caplog.text
        assert devices.is_mixed("mixed", capability) == (not lack)
    assert lack in caplog.text if lack else not caplog.text
