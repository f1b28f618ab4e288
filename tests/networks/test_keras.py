"""Keras layers as people write them."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.backends.protocol import TrainingWeights
from distrl.backends.tensorflow.exports import save_model
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core.lazy import import_tf_agents
from distrl.envs.spaces import to_spaces
from distrl.learning import Trainable
from distrl.networks import Compiled, KerasEncoder
from distrl.testing.bench import Bench

SMALL = {"hidden_sizes": [8], "sequence_length": 8, "learning_rate": 0.01}
PPO = SMALL | {"batch_size": 32, "epochs": 2, "minibatches": 2, "normalize_observations": "off"}
OFF_POLICY = SMALL | {"batch_size": 16, "fused_updates": 2}
PRETRAINED = np.float32(np.arange(12).reshape(4, 3) / 10 - 0.5)
SPEC = to_spaces(gymnasium.spaces.Box(-9, 9, (4,)), gymnasium.spaces.Discrete(2)).observation


def regularised():
    return keras.Sequential([layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5)])


def sequential():
    normalization = layers.Normalization()
    normalization.adapt(PRETRAINED.T)
    return keras.Sequential([normalization, *regularised().layers])


def functional():
    inputs = keras.Input((4,))
    frozen = layers.Dense(3, use_bias=False, trainable=False)
    features = layers.BatchNormalization(trainable=False)(frozen(inputs))
    frozen.set_weights([PRETRAINED])
    return keras.Model(inputs, layers.Dense(5, "tanh")(layers.Concatenate()([features, inputs])))


class Subclass(keras.Model):
    def __init__(self):
        super().__init__()
        self.kernels = [self.add_weight(shape=(4, 4)) for _ in range(2)]
        self.parts = {"table": layers.Embedding(2, 4), "memory": layers.GRU(3)}
        self.scale = tf.Variable(1.0)

    @tf.function
    def call(self, x):
        for kernel in self.kernels:
            x = tf.tanh(x @ kernel)
        return self.parts["memory"](self.parts["table"](tf.cast(x > 0, tf.int32)) + self.scale * x[..., None])


def encoded(make):
    return {"encoders": {"observation": KerasEncoder(make)}}


@pytest.mark.parametrize("make", [sequential, functional, Subclass])
def test_trainable_weights_move_frozen_ones_do_not_and_every_role_agrees(make, tmp_path):
    algorithm = distrl.PPO(**PPO, **encoded(make))
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    before = bench.weights()
    bench.train(2)
    after, layer = bench.weights(), make()
    layer(tf.zeros((1, 4)))
    variables = [variable for variable in layer.weights if variable.dtype.is_floating]
    names = [name for name in after if name.startswith("trunk/")]
    moving = {variable.ref() for variable in layer.trainable_weights}
    moving |= {x.ref() for x in variables if "moving_" in x.name and make is sequential}
    assert [(after[name] != before[name]).any() for name in names] == [x.ref() in moving for x in variables]

    # Keras itself, with the learner's weights, against another process's view of them and the export.
    observations = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    for variable, name in zip(variables, names, strict=True):
        variable.assign(after[name])
    hidden = np.tanh(layer(observations).numpy() @ after["actor/0/kernel"] + after["actor/0/bias"])
    expected = (hidden @ after["actor/output/kernel"] + after["actor/output/bias"]).argmax(1)
    elsewhere = algorithm.policy(bench.policy.spaces)
    np.testing.assert_allclose(elsewhere.trunk(TensorFlowOps(), after, observations)[0], layer(observations), atol=1e-5)
    np.testing.assert_equal(TrainedPolicy(elsewhere, after).act_batch(observations), expected)
    save_model(elsewhere, after, bench.clock, tmp_path / "model")
    step = import_tf_agents("trajectories").restart(tf.constant(observations), 64)
    model = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_equal(model.action(step, ()).action.numpy(), expected)
    collector = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"), seed=1)
    collector.learner.load(bench.learner.state())
    assert bench.update(collector.collect()).metrics["policy/log_prob_drift"] < 1e-5


@pytest.mark.parametrize(
    "algorithm",
    [
        distrl.DQN(**OFF_POLICY, **encoded(regularised)),
        pytest.param(distrl.SAC(**OFF_POLICY, **encoded(regularised)), marks=pytest.mark.slow),
    ],
    ids=["dqn", "sac"],
)
def test_dropout_and_batch_statistics_resume_exactly(algorithm):
    distrl.testing.check_resumption(algorithm)


def test_training_drops_out_moves_the_statistics_and_adds_penalties_and_inference_does_none_of_that():
    parts = [layers.BatchNormalization(momentum=0.75), layers.Dropout(0.5)]
    penalised = layers.Dense(4, kernel_initializer="identity", kernel_regularizer=keras.regularizers.L2(0.5))
    module = KerasEncoder(lambda: keras.Sequential([penalised, *parts])).build("x", SPEC)
    weights, batch = module.initial_weights(np.random.default_rng(0)), np.float32([[1] * 4, [3] * 4] * 100)

    @Compiled
    def train(weights, batch):
        training = TrainingWeights(weights)
        return module(TensorFlowOps(), training, batch) == 0, training.assigned, training.penalties

    dropped, moved, penalties = train(weights, batch)
    assert 0.4 < dropped.mean() < 0.6
    assert ([array[0] for array in moved.values()], penalties) == ([0.5, 1], {"x": 2})
    assert (train(weights, batch + 1)[0] != dropped).any()
    np.testing.assert_allclose(module(TensorFlowOps(), weights, batch), batch, rtol=1e-3)


def trained_once(layer, rate=0.1):
    """The layer's weights after a step of Adam that raises its outputs."""
    module = KerasEncoder(layer).build("x", SPEC)
    network = Trainable("x", module.initial_weights(np.random.default_rng(0)))

    def loss(weights, batch):
        return {"loss": -tf.reduce_sum(module(TensorFlowOps(), weights, batch["x"]), 1)}

    Compiled(lambda x: network.minimize(loss, {"x": x}, rate))(np.ones((2, 4), np.float32))
    return list(network.weights.arrays().values())


def test_constraints_hold_after_each_step():
    constraints = {"kernel_constraint": keras.constraints.MaxNorm(1), "bias_constraint": lambda x: tf.minimum(x, 0.03)}
    kernel, bias = trained_once(lambda: layers.Dense(1, kernel_initializer="ones", **constraints))
    np.testing.assert_allclose([*kernel.ravel(), *bias], [0.5] * 4 + [0.03], rtol=1e-5)


def test_a_weight_that_its_layer_assigns_to_is_trained_as_well():
    class Halving(layers.Dense):
        def call(self, x, training=False):
            if training:
                self.kernel.assign(self.kernel / 2)
            return super().call(x)

    kernel, _ = trained_once(lambda: Halving(1, kernel_initializer="ones"))
    np.testing.assert_allclose(kernel, 0.5 + 0.1, rtol=1e-4)


def test_a_layer_that_cannot_train_as_in_keras_is_refused():
    class Counting(layers.Layer):
        def build(self, shape):
            self.count = tf.Variable(0, trainable=False, name="count")

        def call(self, x, training=False):
            return x * tf.cast(self.count.assign_add(1), tf.float32) if training else x

    with pytest.raises(distrl.ConfigError, match=r"count:0 in training.*Make it float32"):
        trained_once(Counting)
    with pytest.raises(distrl.ConfigError, match="branches on a tensor"):
        trained_once(lambda: layers.SpectralNormalization(layers.Dense(1)))


def hiding():
    kernel = tf.Variable(np.eye(4, dtype=np.float32), name="hidden")

    class Hiding(layers.Layer):
        def call(self, x):
            return x @ kernel

    return Hiding()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (layers.Dense(3), "is a layer, but each process builds its own. Give a function"),
        (lambda: "dense", "returned str"),
        (lambda: layers.Conv2D(3, 3), r"failed on a batch of shape \(2, 4\)"),
        (lambda: layers.Lambda(lambda x: (x, x)), "one tensor"),
        (hiding, "reads hidden:0 in a way that distrl cannot train"),
    ],
)
def test_a_layer_that_cannot_work_is_refused(make, words):
    with pytest.raises(distrl.ConfigError, match=words):
        KerasEncoder(make).build("x", SPEC)
