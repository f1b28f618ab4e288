import numpy as np
import pytest
from gymnasium import spaces

from distrl.algorithms.ppo import PPO
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.envs.spaces import to_spaces
from distrl.networks.encoders import CNN, Flatten, KerasEncoder, OneHot, default_encoder


def spec_of(space):
    return to_spaces(space, spaces.Discrete(2)).observation


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (spaces.Discrete(19, start=2), OneHot),
        (spaces.MultiDiscrete([2, 5]), OneHot),
        (spaces.MultiBinary(3), Flatten),
        (spaces.Box(-1, 1, ()), Flatten),
        (spaces.Box(-1, 1, (4, 17)), Flatten),
        (spaces.Box(0, 1, (64, 64, 3)), CNN),
        (image(128), Flatten),
        (image(4, 128), Flatten),
        (image(3, 3, 2), Flatten),
        (image(8, 8), Flatten),
    ],
    ids=str,
)
def test_the_default_encoder_follows_the_space(space, kind):
    assert type(default_encoder(spec_of(space))) is kind


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((40, 50, 3), 3),
        ((3, 40, 50), 3),
        ((40, 40), 1),
        ((4, 84, 84), 4),
        ((4, 40, 40), 4),
        ((4, 40, 50, 3), 12),
        ((7, 7, 20), 20),
        ((5, 5, 3), 3),
    ],
)
def test_images_get_convolutions_over_their_height_and_width(shape, channels):
    spec = spec_of(image(*shape))
    module = default_encoder(spec).build("x", spec)
    weights = module.initial_weights(np.random.default_rng(0))
    assert weights["x/0/kernel"].shape[2] == channels
    pixels = np.random.default_rng(1).integers(256, size=(9, *shape), dtype=np.uint8)
    weights = {name: array + np.float32(0.01) for name, array in weights.items()}  # Biases start at zero.
    features = module(NumpyOps(), weights, pixels)
    assert (features.shape, features.dtype) == ((9, module.size), np.float32)
    np.testing.assert_allclose(features, module(TensorFlowOps(), weights, pixels), rtol=1e-4, atol=1e-4)


def test_both_channel_orders_give_the_same_features():
    pixels, features = np.random.default_rng(0).integers(256, size=(2, 9, 11, 3), dtype=np.uint8), []
    for batch in (pixels, pixels.transpose(0, 3, 1, 2)):
        module = CNN().build("x", spec_of(image(*batch.shape[1:])))
        features.append(module(TensorFlowOps(), module.initial_weights(np.random.default_rng(0)), batch))
    np.testing.assert_allclose(*features)


def test_categories_count_from_the_start_of_their_space():
    module = OneHot().build("x", spec_of(spaces.Discrete(3, start=2)))
    np.testing.assert_equal(module(NumpyOps(), {}, np.array([2, 3, 4])), np.eye(3))


@pytest.mark.parametrize(
    ("encoders", "words"),
    [
        ({"observation/sped": Flatten()}, "Did you mean 'observation/speed'"),
        ({"observation/speed": OneHot()}, "whole numbers.*speed"),
        ({"observation/count": OneHot()}, "count has none"),
        ({"*/speed": CNN()}, "need an image.*speed"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused_by_field(encoders, words):
    observation = spaces.Dict(speed=spaces.Box(0, 1, (2,)), count=spaces.Box(0, np.inf, (1,), np.int64))
    with pytest.raises(ConfigError, match=words):
        PPO(encoders=encoders).policy(to_spaces(observation, spaces.Discrete(2)))


def test_a_keras_encoder_follows_its_seed_and_leaves_the_global_streams_alone():
    module = KerasEncoder(lambda: tf.keras.layers.Dense(3)).build("x", spec_of(spaces.Box(0, 1, (2,))))
    kernels, draws = [], []
    for seed in (0, 0, 1):
        kernels.append(module.initial_weights(np.random.default_rng(seed))["x/0"].tolist())
        draws.append((np.random.random(), float(tf.random.uniform(()))))  # noqa: NPY002
    assert kernels[0] == kernels[1] != kernels[2]
    assert np.not_equal(draws[0], draws[1]).all()


@pytest.mark.parametrize("shape", [(4, 84, 84), (3, 40, 44), (4, 42, 42), (40, 40, 4)], ids=str)
def test_a_learners_convolutions_give_what_a_collectors_do(shape):
    """On a CPU, it reads the first two by words."""
    module, rng = CNN().build("cnn", spec_of(image(*shape))), np.random.default_rng(0)
    weights, frames = module.initial_weights(rng), rng.integers(0, 256, (3, *shape), np.uint8)
    tensors = {name: tf.constant(array, tf.float32) for name, array in weights.items()}
    found = module(TensorFlowOps(portable=False), tensors, tf.constant(frames))
    np.testing.assert_allclose(found, module(NumpyOps(0), weights, frames), atol=1e-4)
