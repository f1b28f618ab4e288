"""Dreamer in one process: at boundaries, under masks and across a restart."""

import dataclasses
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import distrl
from distrl.backends import current_backend
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.ops import CpuXlaOps, TensorFlowOps
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import read_config
from distrl.core import nests
from distrl.core.types import FIRST, LAST, MID, Trajectory, steps_of
from distrl.envs.spaces import to_spaces
from distrl.learning import RewardUnit, Windows, as_sequences, flatten_time
from distrl.saving import checkpoints
from distrl.saving.migrations import upgraded
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.dreamer.helpers import TINY, Cue

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_xla")]

HYPER = {"importance_exponent": 0.0}


@pytest.mark.parametrize("check", ["masks", "resumption", pytest.param("boundaries", marks=pytest.mark.slow)])
def test_it_passes_the_checks(check):
    getattr(distrl.testing, f"check_{check}")(distrl.Dreamer(**TINY))


def test_a_row_gets_the_reward_that_led_to_it_and_only_padding_is_masked():
    # A termination, a truncation, and padding. The first two rows are context.
    kinds = np.array([[MID, MID, MID, LAST, FIRST, MID, LAST, LAST]])
    rewards = np.float32([[1, 2, 3, np.nan, 4, 5, np.nan, np.nan]])
    discounts = np.float32([[1, 1, 0, np.nan, 1, 1, np.nan, np.nan]])
    items = Trajectory(kinds, kinds, kinds, {"state": kinds}, kinds, rewards, discounts)
    windows = Windows(distrl.Dreamer(sequence_length=7, burn_in=1, batch_size=6), 1)
    rows, draws, _ = windows.cut(items, HYPER, None, np.random.default_rng(0))
    assert rows["reward"][0].tolist() == [2, 3, 0, 4, 5, 0]
    assert rows["discount"][0].tolist() == [1, 0, 1, 1, 1, 1]
    assert rows["last"][0].tolist() == [0, 1, 0, 0, 1, 1]
    assert draws["mask"][0, 0].tolist() == [1, 1, 1, 1, 1, 0]


def test_real_returns_stop_at_a_termination_and_bootstrap_from_the_final_observation_of_a_truncation():
    config = distrl.Dreamer(**TINY)
    policy, targets = config.policy(to_spaces(Constant.observation_space, gymnasium.spaces.Discrete(2))), []
    learner = config.learner(policy, 0)
    policy.critic, policy.two_hot.loss = lambda *_: None, lambda _, __, returns, slow: targets.append(returns) or 1.0
    batch = {"reward": [[9.0, 2, 3, 0, 4, 5]], "discount": [[1.0, 1, 0, 1, 1, 1]], "last": [[0.0, 0, 1, 0, 0, 1]]}
    hyper = {"gamma": 0.5, "trace_lambda": 0.5}
    imagined = tf.constant([10.0, 20, 30, 40, 50, 60])
    counts = learner.replay_value_loss(
        {}, None, imagined, None, {name: tf.constant(x) for name, x in batch.items()}, hyper
    )
    assert counts.numpy().tolist() == [1, 1, 0, 1, 1, 0]
    # They are 2 + 0.5 * (10 + 1.5); 3; 4 + 0.5 * (25 + 17.5); 5 + 0.5 * 60
    assert targets[0].numpy()[counts > 0].tolist() == [7.75, 3, 25.25, 35]


def test_the_learner_follows_the_collectors_state_through_resets_in_a_window():
    policy = (bench := Bench(distrl.Dreamer(**TINY), Cue)).policy
    weights, ops, size = bench.weights(), TensorFlowOps(), TINY["memory_size"]
    bench.actor._ops.uniform_like = lambda x: np.full(x.shape, 0.4, np.float32)
    items = bench.collect()
    assert (items.step_type[:, 1:] == FIRST).any(1).all()
    batch = as_sequences(items) | {"uniform": np.full((*items.step_type.shape, TINY["latents"]), 0.4, np.float32)}
    batch = nests.map_leaves(tf.constant, batch)
    embedding = policy.embedding(ops, weights, flatten_time(batch["observation"]))
    memory, latent, _ = (x.numpy() for x in policy.rssm.observe(ops, weights, embedding, batch))
    stored, goes_on = items.policy_info["state"][:, 1:], items.step_type[:, 1:] != FIRST
    np.testing.assert_allclose(memory[:, :-1][goes_on], stored[goes_on][:, :size], atol=1e-4)
    np.testing.assert_allclose(latent[:, :-1][goes_on], stored[goes_on][:, size : policy.rssm.size], atol=1e-4)


def test_threads_under_xla_take_the_step_that_one_takes_without(monkeypatch):
    config = dataclasses.replace(distrl.Dreamer(**TINY), prioritized=0.5, batch_size=24)  # Shares of 1 and 2 windows.
    plain = Bench(config, lambda: gymnasium.make("Pendulum-v1"))
    items = plain.collect()
    monkeypatch.setattr(current_backend().devices, "xla", True)
    threaded = Bench(config, lambda: gymnasium.make("Pendulum-v1"))
    for _ in range(2):
        ours, theirs = threaded.update(items), plain.update(items)
        np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-3)
        np.testing.assert_allclose(ours.priorities, theirs.priorities, rtol=1e-3)


@pytest.mark.parametrize("rows", [8, 20, 1030])
def test_the_ops_for_xla_have_the_usual_values_and_gradients(rows):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(rows, 16), (2, 8, 4), (24, 3)]]

    def network(ops, x, blocks, kernel):
        return ops.dense(
            ops.concat([ops.silu(ops.rms_norm(ops.block_dense(x, blocks, 1.0), 0.1)), x]), kernel, kernel[0]
        )

    def with_gradients(ops):
        with tf.GradientTape() as tape:
            tape.watch(tensors := [tf.constant(array) for array in arrays])
            loss = tf.reduce_mean(tf.square(result := network(ops, *tensors)))
        return [result, *tape.gradient(loss, tensors)]

    compiled = tf.function(lambda: with_gradients(CpuXlaOps()), jit_compile=True, autograph=False)()
    for ours, theirs in zip(compiled, with_gradients(TensorFlowOps()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(network(NumpyOps(), *arrays), compiled[0], atol=1e-4)


@pytest.mark.parametrize("shape", [(64, 64, 3), (4, 84, 84), (7, 7, 3), (2, 10, 21, 3)])
def test_an_image_of_any_size_is_encoded_alike_by_both_backends_and_predicted_whole(shape):
    space = gymnasium.spaces.Box(0, 255, shape, np.uint8, seed=0)
    policy = distrl.Dreamer(**TINY).policy(to_spaces(space, gymnasium.spaces.Discrete(2)))
    weights, image, ops = policy.initial_weights(np.random.default_rng(0)), space.sample()[None], TensorFlowOps()
    embedding = policy.embedding(NumpyOps(), weights, image)
    np.testing.assert_allclose(policy.embedding(ops, weights, image), embedding, atol=1e-4)
    predicted = policy.decoder(ops, weights, tf.ones((1, 16)), tf.ones((1, 16)))["observation"]
    assert predicted.shape == policy.decoder.targets(ops, image)["observation"].shape


@pytest.mark.parametrize(("preset", "millions"), [("dreamer_1m.gin", 0.64), ("dreamer_12m.gin", 9.7)])
def test_the_published_sizes_have_the_published_number_of_weights(preset, millions):
    spec = make_run_spec(read_config([preset], ["Experiment.env = 'Pendulum-v1'"])).policies["main"]
    assert sum(map(np.size, spec.blank_weights.values())) == pytest.approx(1e6 * millions, rel=0.01)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"burn_in": 19}, "2 or more below Dreamer.sequence_length, 20"),
        ({"batch_size": 100}, "batch_size is 100, but must be a multiple of 16"),
        ({"memory_size": 100}, "multiple of Dreamer.blocks"),
        ({"hidden_sizes": []}, "one size or more"),
        ({"bins": 64}, "must be odd"),
        ({"classes": 1}, "2 or more"),
        ({"n_step": 3}, "Set Dreamer.trace_lambda"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, words):
    with pytest.raises(distrl.ConfigError, match=words):
        distrl.Dreamer(**values)


@pytest.mark.parametrize(
    ("batches", "unit"),
    [([1e5], 1), ([1, 1e5], 1), ([1e-3], 1e-3), ([1e-3, 1], 1e-3), ([1e-9, 1], 1), ([1e8], 1e8)],
)
def test_rewards_get_a_unit_only_if_they_are_too_small_or_too_large_for_the_bins(batches, unit):
    bench = Bench(distrl.Dreamer(**TINY), lambda: gymnasium.make("Pendulum-v1"))
    for size in batches:
        items = bench.collect()
        rewards = np.resize(np.float32([size, 0]), items.reward.shape)
        bench.learner.reward_unit.scaled(items._replace(reward=rewards), steps_of(items), 0.997)
    assert bench.weights()["critic_rewards/unit"] == pytest.approx(unit)


def test_a_checkpoint_without_a_unit_of_rewards_resumes_with_a_unit_of_one():
    old = checkpoints.read(Path(__file__).parents[2] / "formats/v2/dreamer/train/checkpoints/main/000000000400.npz")
    bench = Bench(distrl.Dreamer(**TINY), lambda: gymnasium.make("Pendulum-v1"))
    new = upgraded(old, dataclasses.replace(old, state=bench.learner.state(), weights=bench.weights()))
    bench.learner.load(new.state)
    assert_same_state(bench.weights(), new.weights)
    assert_same_state({name: bench.learner.state()[name] for name in old.state}, old.state)
    assert RewardUnit.to_env(new.weights, 7) == 7
