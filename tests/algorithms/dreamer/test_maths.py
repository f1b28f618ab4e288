"""Against numbers that were worked out by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf

from distrl.algorithms.dreamer import maths
from distrl.algorithms.dreamer.learner import ReturnScale
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.ops import TensorFlowOps

NEAR, FAR = math.exp(10) - 1, math.exp(20) - 1  # With 5 bins.
TF = TensorFlowOps()
each_ops = pytest.mark.parametrize("ops", [NumpyOps(0), TF], ids=["numpy", "tensorflow"])


@each_ops
def test_symlog_is_odd_and_symexp_undoes_it(ops):
    x = np.array([0, math.e - 1, 1 - math.e**3], np.float32)
    np.testing.assert_allclose(maths.symlog(ops, x), [0, 1, -3], rtol=1e-6)
    np.testing.assert_allclose(maths.symexp(np.array([0, 1, -3])), x, rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "weights"),
    [
        (0, {0: 1}),
        (NEAR / 4, {0: 0.75, NEAR: 0.25}),  # In symlog space it would be 0.14 and 0.86.
        (-NEAR, {-NEAR: 1}),
        (-(NEAR + FAR) / 2, {-NEAR: 0.5, -FAR: 0.5}),
        (1e30, {FAR: 1}),
    ],
)
def test_two_hot_targets_interpolate_in_raw_space(x, weights):
    two_hot, bins = maths.TwoHot(5), [NEAR, FAR, -NEAR, -FAR, 0]
    np.testing.assert_allclose(two_hot.bins, bins, rtol=1e-6)
    np.testing.assert_allclose(
        two_hot.encode(TF, tf.constant([x], tf.float32))[0], [weights.get(b, 0) for b in bins], atol=1e-6
    )


@each_ops
def test_the_two_hot_mean_starts_at_exactly_zero_and_gives_a_target_back(ops):
    two_hot, targets = maths.TwoHot(255), np.array([-3000, -0.01, 0.3, 1, 77], np.float32)
    assert np.asarray(two_hot.mean(ops, np.zeros((1, 255), np.float32))) == 0
    logits = np.log(two_hot.encode(TF, targets).numpy() + 1e-30)
    np.testing.assert_allclose(two_hot.mean(ops, logits), targets, rtol=1e-4)


@each_ops
def test_rounding_in_the_outer_bins_does_not_move_the_two_hot_mean(ops):
    two_hot = maths.TwoHot(101)
    logits = np.random.default_rng(0).normal(0, 1e-5, (4, 101)).astype(np.float32)
    logits[:, 0] = math.log(2)  # The first positive bin has 2 shares of 102, and its mirror image 1.
    np.testing.assert_allclose(two_hot.mean(ops, logits), math.expm1(0.4) / 102, rtol=1e-3)


def test_the_two_hot_loss_is_a_cross_entropy_for_each_target():
    logits = tf.math.log([[1 / 8, 1 / 8, 1 / 8, 1 / 8, 1 / 2]])
    # 0.25 * 3 bits + 0.75 * 1 bit, and then 1 bit.
    loss = maths.TwoHot(5).loss(TF, logits, tf.constant([NEAR / 4]), tf.constant([0.0]))
    assert loss.numpy().item() == pytest.approx(2.5 * math.log(2))


@each_ops
def test_latents_mix_in_one_percent_and_are_sampled_by_their_shares(ops):
    logits = np.tile(np.log(np.float32([[1, 5, 3, 5]])), (3, 1))  # Two classes of two latents: 1 to 3, and 5 to 5.
    probs = maths.latent_probs(ops, logits, 2)
    np.testing.assert_allclose(ops.concat(probs)[0], [0.2525, 0.5, 0.7475, 0.5], rtol=1e-6)
    sampled = maths.sample_latents(ops, probs, np.float32([[0.25, 0.49], [0.26, 0.49], [0.99, 0.51]]))
    np.testing.assert_array_equal(sampled, [[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]])


def test_the_kl_is_summed_then_floored_and_each_loss_trains_one_side():
    # A latent of (0.9, 0.1) against (0.1, 0.9) has a KL of 0.8 * ln 9 = 1.7578. Against (0.5, 0.5) it has 0.3681.
    posterior, prior = tf.constant([[0.9, 0.9, 0.1, 0.1]] * 2), tf.constant([[0.1, 0.5, 0.9, 0.5], [0.5] * 4])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([posterior, prior])
        dynamics, representation = maths.kl_losses(TF, posterior, prior, 1.0)
    np.testing.assert_allclose([dynamics, representation], [[2.1258, 1]] * 2, atol=1e-4)
    assert tape.gradient(dynamics, posterior) is None is tape.gradient(representation, prior)
    np.testing.assert_allclose(tape.gradient(dynamics, prior), [[-9, -1.8, -1 / 9, -0.2], [0] * 4], rtol=1e-5)


@pytest.mark.parametrize(
    ("discounts", "traces", "expected"),
    [
        # 3 + 0.5 * 30 = 18; 2 + 0.5 * (10 + 9) = 11.5; 1 + 0.5 * (5 + 5.75) = 6.375
        ([0.5] * 3, [0.5] * 3, [6.375, 11.5, 18]),
        ([0.5] * 3, [0.0] * 3, [6, 12, 18]),
        ([1.0] * 3, [1.0] * 3, [36, 35, 33]),
        ([0.5, 0, 0.5], [0.5, 0, 0.5], [4, 2, 18]),  # The second step terminates.
        ([0.5] * 3, [0.5, 0, 0.5], [6.5, 12, 18]),  # It is truncated.
    ],
)
def test_lambda_returns(discounts, traces, expected):
    columns = (tf.constant(x, tf.float32)[:, None] for x in ([1, 2, 3], discounts, [10, 20, 30], traces))
    np.testing.assert_allclose(maths.lambda_returns(TF, *columns)[:, 0], expected)


def test_the_return_scale_rises_from_zero_and_is_never_below_one():
    scale = ReturnScale()
    scale.add(np.arange(101.0))  # 5 to 95
    assert scale.get() == 1
    scale.add(np.arange(101.0))
    assert scale.get() == pytest.approx(90 * (1 - 0.99**2))
