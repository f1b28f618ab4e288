"""Convolutions from an image of any size to an embedding, and from the model's state back."""

import dataclasses
import itertools
import math

import numpy as np

from distrl.algorithms.dreamer.layers import BlockLinear, Convolution, Network, Norm, Stack
from distrl.algorithms.dreamer.maths import symlog
from distrl.networks import Array, ChannelsLast, Encoder, Module, Ops, Spec, Weights, tf

_WIDTHS = (2, 3, 4, 4)  # Each stage's channels, in depths.
_KERNEL = 5
_LEAST_SIDE = 4  # That a further stage may leave.


class Pyramid:
    """An image's stages: each halves the sides, which are padded until all of that comes out even."""

    def __init__(self, name: str, spec: Spec, depth: int) -> None:
        self._channels_last = ChannelsLast(name, spec)
        self.shape = height, width, channels = self._channels_last.shape
        stages = int(np.clip(math.log2(min(height, width) / _LEAST_SIDE), 1, len(_WIDTHS)))
        self.channels = [channels, *(depth * factor for factor in _WIDTHS[:stages])]
        self.top = (-(-height >> stages), -(-width >> stages), self.channels[-1])
        self.padding = ((0, 0), (0, -height % 2**stages), (0, -width % 2**stages), (0, 0))
        self._low, self._span = float(spec.low.min()), float(spec.high.max()) - float(spec.low.min())
        self.is_bounded = 0 < self._span < 2**16

    def numbers(self, ops: Ops, leaf: Array) -> Array:
        """`[N, height, width, channels]`, from 0 to 1 if the space has bounds, and otherwise in symlog."""
        x = ops.cast(self._channels_last(ops, leaf), np.float32)
        return (x - self._low) * np.float32(1 / self._span) if self.is_bounded else symlog(ops, x)


@dataclasses.dataclass(frozen=True)
class ImageEncoder(Encoder):
    depth: int
    activation: str

    def build(self, name: str, spec: Spec) -> Module:
        return _ImageModule(name, Pyramid(name, spec, self.depth), self.activation)


class _ImageModule(Network, Module):
    is_heavy = True

    def __init__(self, name: str, pyramid: Pyramid, activation: str) -> None:
        self._pyramid, self.size = pyramid, math.prod(pyramid.top)
        self._stages = _stages(name, pyramid.channels, activation)
        self.parts = [part for stage in self._stages for part in stage]

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        x = ops.pad(self._pyramid.numbers(ops, leaf) - 0.5 * self._pyramid.is_bounded, self._pyramid.padding)
        for convolution, norm in self._stages:
            x = norm(ops, weights, ops.max_pool(convolution(ops, weights, x)))
        return ops.reshape(x, (-1, self.size))


class ImageDecoder(Network):
    """TensorFlow only."""

    def __init__(self, name: str, pyramid: Pyramid, sizes: tuple[int, int, int, int], activation: str) -> None:
        """`sizes` are those of the memory, the latents and a hidden layer, and the number of blocks."""
        memory, latent, width, blocks = sizes
        self.pyramid, top = pyramid, math.prod(pyramid.top)
        self._blocks = math.gcd(blocks, pyramid.top[-1])
        self._from_memory = BlockLinear(f"{name}/memory", self._blocks, memory, top)
        self._from_latent = Stack(f"{name}/latent", latent, [2 * width], activation, top)
        self._norm = Norm(name, pyramid.top[-1], activation)
        self._stages = _stages(name, pyramid.channels[:0:-1], activation)
        self._output = Convolution(f"{name}/output", _KERNEL, _KERNEL, *pyramid.channels[1::-1])
        stages = (part for stage in self._stages for part in stage)
        self.parts = [self._from_memory, self._from_latent, self._norm, *stages, self._output]

    def __call__(self, ops: Ops, weights: Weights, memory: Array, latent: Array) -> Array:
        """What it takes `pyramid.numbers` of the image to be."""
        height, width, channels = self.pyramid.top
        # Each block of the memory draws some of the channels, all over the image.
        x = tf.reshape(
            self._from_memory(ops, weights, memory), (-1, self._blocks, height * width, channels // self._blocks)
        )
        x = tf.reshape(tf.transpose(x, (0, 2, 1, 3)), (-1, height * width * channels))
        x = self._norm(ops, weights, tf.reshape(x + self._from_latent(ops, weights, latent), (-1, *self.pyramid.top)))
        for convolution, norm in self._stages:
            x = norm(ops, weights, convolution(ops, weights, _doubled(x)))
        x = self._output(ops, weights, _doubled(x))[:, : self.pyramid.shape[0], : self.pyramid.shape[1]]
        return tf.sigmoid(x) if self.pyramid.is_bounded else x


def _stages(name: str, channels: list[int], activation: str) -> list[tuple[Convolution, Norm]]:
    return [
        (Convolution(f"{name}/{index}", _KERNEL, _KERNEL, *pair), Norm(f"{name}/{index}", pair[1], activation))
        for index, pair in enumerate(itertools.pairwise(channels))
    ]


def _doubled(x: Array) -> Array:
    size, height, width, channels = x.shape
    spread = tf.broadcast_to(x[:, :, None, :, None], (size, height, 2, width, 2, channels))
    return tf.reshape(spread, (size, 2 * height, 2 * width, channels))
