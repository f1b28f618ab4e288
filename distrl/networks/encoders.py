"""Encoders, which each turn one field of an observation into a vector.

An `Encoder` holds the settings that gin binds, and builds a `Module` for a field.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, cast

import numpy as np

from distrl.backends.protocol import Ops, TrainingOps
from distrl.backends.tensorflow.keras import KerasFunction
from distrl.core.errors import ConfigError
from distrl.core.settings import Count, SettingError, Settings
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.layers import HiddenDense, Network, initial_kernel

_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Those of Mnih et al. (2015).
_NATURE_LEAST_SIDE = 36
_LEAST_SIDE = 5


class Module(Network, abc.ABC):
    """An encoder that is fitted to its field, and gives `size` features. A subclass with weights has `initial_weights`.
    It sets `needs_tensorflow` if it cannot run on NumPy. It sets `is_heavy` if it costs far more than its weights
    suggest, as convolutions do.
    """

    size: int
    needs_tensorflow = False
    is_heavy = False

    @abc.abstractmethod
    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        """Returns the features `[B, size]` of the field's values, `leaf [B, *spec.shape]`."""


@dataclasses.dataclass(frozen=True)
class Encoder(Settings, abc.ABC):
    """The settings of an encoder, and the base of one that needs no Keras. Subclass it as a frozen dataclass. An
    encoder that sets `takes_padded` is for sets or graphs. Its spec and its values are then dicts of padded arrays.
    """

    takes_padded: ClassVar[bool] = False
    needs_torch: ClassVar[bool] = False  # Such an encoder takes all fields of a Dict or a Tuple together.

    @abc.abstractmethod
    def build(self, name: str, spec: Spec) -> Module:
        """Returns the `Module` for a field of `spec`. The names of its weights must start with `name`."""


def default_encoder(spec: Spec) -> Encoder:
    """Returns the encoder of a field of a fixed size that the user has chosen none for."""
    if spec.categorical:
        return OneHot() if spec.choices.max() > 2 or not spec.shape else Flatten()
    sides = _image_axes(spec.shape)
    least_side = _LEAST_SIDE if spec.dtype == np.uint8 and len(spec.shape) > 2 else _NATURE_LEAST_SIDE
    return CNN() if sides and min(spec.shape[axis] for axis in sides) >= least_side else Flatten()


def is_image(spec: Spec) -> bool:
    """Returns whether a field of `spec` is an image: it gets `CNN` by default, or is bytes with two sides."""
    sides = _image_axes(spec.shape)
    if not sides:
        return False
    is_wide = min(spec.shape[axis] for axis in sides) >= _LEAST_SIDE
    is_pixels = spec.dtype == np.uint8 and spec.high.max() == 255 and (is_wide or len(spec.shape) > 2)
    return bool(is_pixels) or isinstance(default_encoder(spec), CNN)


def as_numbers(ops: Ops, spec: Spec, leaf: Array) -> Array:
    """Returns `leaf` as float32. Whole numbers, such as pixels, run from 0 to 1 if their space has real bounds."""
    leaf = ops.cast(leaf, np.float32)
    if spec.dtype.kind == "f":
        return leaf
    low, high = float(spec.low.min()), float(spec.high.max())
    if not 0 < high - low < 2**16:
        return leaf
    return (leaf - low if low else leaf) * np.float32(1 / (high - low))


@dataclasses.dataclass(frozen=True)
class Flatten(Encoder):
    """An encoder that passes numbers on as they are. Bounded whole numbers run from 0 to 1, unless normalised."""

    def build(self, name: str, spec: Spec) -> Module:
        return _Flatten(spec)


class _Flatten(Module):
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.size = spec.size

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        # Whole numbers that arrive as floats have been normalised.
        numbers = leaf if ops.has_type(leaf, np.float32) else as_numbers(ops, self._spec, leaf)
        return ops.reshape(numbers, (-1, self.size))


@dataclasses.dataclass(frozen=True)
class OneHot(Encoder):
    """An encoder that takes each entry for a category.

    Attributes:
        depth: The number of categories. None takes it from the space.
    """

    depth: Count | None = None

    def build(self, name: str, spec: Spec) -> Module:
        if spec.dtype.kind == "f":
            raise ConfigError(f"OneHot needs whole numbers, but {name} has {spec.dtype}. Use Flatten.")
        if not self.depth and float(spec.high.max()) - float(spec.low.min()) >= np.iinfo(np.int32).max:
            raise ConfigError(f"OneHot needs bounds, and {name} has none. Set OneHot.depth, or use Flatten.")
        return _OneHot(spec, self.depth or int(spec.choices.max()))


class _OneHot(Module):
    def __init__(self, spec: Spec, depth: int) -> None:
        self._low = spec.low.astype(np.int32)
        self._depth = depth
        self.size = spec.size * depth

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        choices = ops.cast(leaf, np.int32) - ops.constant(self._low)
        return ops.reshape(ops.one_hot(choices, self._depth), (-1, self.size))


@dataclasses.dataclass(frozen=True)
class CNN(Encoder):
    """An encoder for images, with channels first or last, stacked or not.

    Attributes:
        layers: `(filters, kernel size, stride)` for each convolution. None takes those of Mnih et al. (2015) for images
            of 36 pixels a side or more, and two small ones otherwise.
        features: The size of the dense layer that follows. None takes 512 for large images, and 128 for small ones.
    """

    layers: tuple[tuple[Count, Count, Count], ...] | None = None
    features: Count | None = None

    def build(self, name: str, spec: Spec) -> Module:
        return _CNN(name, spec, self)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Returns the axes of height and width: the two neighbouring ones that are equal, or else the largest two."""
    if not 2 <= len(shape) <= 4:
        return None
    pairs = [shape[axis : axis + 2] for axis in range(len(shape) - 1)]
    first = max(range(len(pairs)), key=lambda i: (pairs[i][0] == pairs[i][1] >= _LEAST_SIDE, min(pairs[i])))
    return first, first + 1


class ChannelsLast:
    """Reorders an image of `spec`, with channels first or last, stacked or not, to `shape`: height, width, channels.
    `name` is the field's, for the error if it is no image.
    """

    def __init__(self, name: str, spec: Spec) -> None:
        if not (sides := _image_axes(spec.shape)):
            raise ConfigError(f"Convolutions need an image, but {name} has shape {spec.shape}. Use Flatten.")
        channel_axes = [axis for axis in range(len(spec.shape)) if axis not in sides]
        self._order = [0, *(axis + 1 for axis in (*sides, *channel_axes))]
        height, width = (spec.shape[axis] for axis in sides)
        self.shape = (height, width, spec.size // (height * width))

    def __call__(self, ops: Ops, leaf: Array) -> Array:
        """Returns `leaf [B, *spec.shape]` as `[B, height, width, channels]`."""
        return ops.reshape(ops.transpose(leaf, self._order), (-1, *self.shape))


class Convolutions:
    """Convolutions with ReLU, from an image `[B, *spec.shape]` to a feature map `[B, height, width, filters]`."""

    def __init__(self, name: str, spec: Spec, layers: tuple[tuple[int, int, int], ...] | None) -> None:
        self._name = name
        self._spec = spec
        self._image = ChannelsLast(name, spec)
        height, width, _ = self._image.shape
        side = min(height, width)
        self.is_large = side >= _NATURE_LEAST_SIDE
        small_layers = ((16, 3, 1 if side < 16 else 2), (32, 3, 1 if side < 12 else 2))
        self._layers = layers or (_NATURE_LAYERS if self.is_large else small_layers)
        for _, kernel, stride in self._layers:
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            if min(height, width) < 1:
                raise ConfigError(
                    f"{name}, of shape {spec.shape}, is too small for {self._layers}. Set smaller layers."
                )
        self.shape = (height, width, self._layers[-1][0])
        is_frame_stack = len(spec.shape) == 3 and _image_axes(spec.shape) == (1, 2)
        is_in_fours = not any(count % 4 for count in (spec.shape[-1], *self._layers[0][1:]))
        self._suits_conv2d_frames = is_frame_stack and is_in_fours and (spec.low.min(), spec.high.max()) == (0, 255)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = {}
        channels = self._image.shape[-1]
        for index, (filters, size, _) in enumerate(self._layers):
            kernel = initial_kernel(rng, size * size * channels, filters, math.sqrt(2))
            weights[f"{self._name}/{index}/kernel"] = kernel.reshape(size, size, channels, filters)
            weights[f"{self._name}/{index}/bias"] = np.zeros(filters, np.float32)
            channels = filters
        return weights

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        layers = [
            (weights[f"{self._name}/{index}/kernel"], weights[f"{self._name}/{index}/bias"], stride)
            for index, (_, _, stride) in enumerate(self._layers)
        ]
        if self._suits_conv2d_frames and not ops.portable and ops.has_type(leaf, np.uint8):
            x = ops.relu(cast(TrainingOps, ops).conv2d_frames(leaf, *layers.pop(0)))
        else:  # Bytes are cheaper to move about than floats.
            x = ops.narrow(as_numbers(ops, self._spec, self._image(ops, leaf)))
        for kernel, bias, stride in layers:
            x = ops.relu(ops.conv2d(x, kernel, bias, stride))
        return ops.cast(x, np.float32)


class _CNN(Module):
    is_heavy = True

    def __init__(self, name: str, spec: Spec, config: CNN) -> None:
        self._convolutions = Convolutions(name, spec, config.layers)
        self._map_size = math.prod(self._convolutions.shape)
        self.size = config.features or (512 if self._convolutions.is_large else 128)
        self._dense = HiddenDense(f"{name}/dense", self._map_size, self.size, math.sqrt(2))
        self.parts = [self._convolutions, self._dense]

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        x = ops.reshape(self._convolutions(ops, weights, leaf), (-1, self._map_size))
        return ops.cast(ops.relu(self._dense(ops, weights, x)), np.float32)


@dataclasses.dataclass(frozen=True)
class KerasEncoder(Encoder):
    """An encoder of your own. It gets float32, with bounded whole numbers scaled as by `Flatten`.

    Attributes:
        layer: A function or class that, called with no arguments, returns a Keras layer or model.
    """

    layer: Callable

    def check(self) -> None:
        if hasattr(self.layer, "trainable_weights") and not isinstance(self.layer, type):
            fix = "such as lambda: keras.Sequential(...). In gin, leave the () off the reference."
            raise SettingError(self, "layer", f"is a layer, but each process builds its own. Give a function, {fix}")

    def build(self, name: str, spec: Spec) -> Module:
        return _KerasModule(name, spec, self.layer)


class _KerasModule(Module):
    needs_tensorflow = True

    def __init__(self, name: str, spec: Spec, make: Callable) -> None:
        self._spec = spec
        self._layer = KerasFunction(name, spec.shape, make)
        self.size = self._layer.size
        self.parts = [self._layer]

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        return self._layer(weights, as_numbers(ops, self._spec, leaf))
