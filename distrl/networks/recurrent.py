"""Recurrent cores, which carry a state from one step to the next, and attention that such a core directs."""

import abc
import dataclasses
import math

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.settings import Count, Settings
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Convolutions, Encoder, Module
from distrl.networks.layers import Dense, initial_kernel

_FREQUENCIES = 4  # In the code of a row or a column.


@dataclasses.dataclass(frozen=True)
class RecurrentCore(Settings, abc.ABC):
    """The base of a memory. Its state is a nest of `[B, size]` arrays, which are zero at an episode's start.

    Attributes:
        size: The size of its output.
    """

    size: Count = 128

    @abc.abstractmethod
    def input_size(self) -> int:
        """Returns the size of `step`'s inputs. A linear layer brings the features to it, for all steps at once."""

    @abc.abstractmethod
    def state_sizes(self) -> Nest:
        """Returns the size of the state, or a dict or tuple of sizes."""

    @abc.abstractmethod
    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the core's first weights, drawn from `rng`. `step` gets them under the same names."""

    @abc.abstractmethod
    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        """Returns the state that follows `state`, given `inputs [B, input_size]`."""

    @abc.abstractmethod
    def output(self, state: Nest) -> Array:
        """Returns the output `[B, size]` that belongs to `state`."""


@dataclasses.dataclass(frozen=True)
class LSTM(RecurrentCore):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Its state is the output and the cell, side by side."""

    def input_size(self) -> int:
        return 4 * self.size

    def state_sizes(self) -> Nest:
        return 2 * self.size

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {"recurrent": initial_kernel(rng, self.size, 4 * self.size, 1.0)}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        output, cell = ops.split(state, 2)
        write, keep, read, candidate = ops.split(inputs + output @ weights["recurrent"], 4)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        return ops.concat([ops.sigmoid(read) * ops.tanh(cell), cell])

    def output(self, state: Nest) -> Array:
        return state[:, : self.size]


@dataclasses.dataclass(frozen=True)
class GRU(RecurrentCore):
    """A gated recurrent unit (Cho et al., 2014), with the reset gate after the product. Its state is its output."""

    def input_size(self) -> int:
        return 3 * self.size

    def state_sizes(self) -> Nest:
        return self.size

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {"recurrent": initial_kernel(rng, self.size, 3 * self.size, 1.0)}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        keep_input, reset_input, candidate_input = ops.split(inputs, 3)
        keep_state, reset_state, candidate_state = ops.split(state @ weights["recurrent"], 3)
        keep = ops.sigmoid(keep_input + keep_state)
        candidate = ops.tanh(candidate_input + ops.sigmoid(reset_input + reset_state) * candidate_state)
        return keep * state + (1 - keep) * candidate

    def output(self, state: Nest) -> Array:
        return state


@dataclasses.dataclass(frozen=True)
class Attention(Encoder):
    """An encoder for images, in which a recurrent core's last output queries the convolutions' feature map.

    Attributes:
        layers: `(filters, kernel size, stride)` for each convolution. None takes those of `CNN`.
        heads: The number of queries in each step. They share the keys and the values.
        key_size: The size of each query, and of each position's key.
        value_size: The size of each position's value. The encoder gives `heads * value_size` features.
    """

    layers: tuple[tuple[Count, Count, Count], ...] | None = None
    heads: Count = 4
    key_size: Count = 16
    value_size: Count = 32

    def build(self, name: str, spec: Spec) -> Module:
        raise ConfigError(
            f"Attention takes its queries from a recurrent core, but {name} has none after it. "
            "Set the algorithm's recurrent_core, or if it has no such setting, use CNN."
        )


def _position_codes(height: int, width: int) -> np.ndarray:
    """Returns cosines `[height * width, 2 * _FREQUENCIES]` of row and column. No two positions have the same."""
    places = (np.indices((height, width)).reshape(2, -1).T + 0.5) / (height, width)
    angles = np.pi * places[..., None] * np.arange(1, _FREQUENCIES + 1)
    return np.cos(angles).reshape(height * width, -1).astype(np.float32)


class AttentionModule:
    """An `Attention` that is fitted to its field, and to a memory whose output has `memory_size`."""

    def __init__(self, name: str, spec: Spec, config: Attention, memory_size: int) -> None:
        self._name = name
        self._convolutions = Convolutions(name, spec, config.layers)
        height, width, self._filters = self._convolutions.shape
        if height == width == 1:
            raise ConfigError(
                f"The convolutions leave one position of {name}, of shape {spec.shape}, so Attention has nothing to "
                "choose from. Set Attention.layers with smaller kernels or strides, such as ((32, 3, 1),)."
            )
        self._codes = _position_codes(height, width)
        self._heads = config.heads
        self._sizes = {"key": config.key_size, "value": config.value_size}
        self.size = config.heads * config.value_size
        # With no gain the bias starts at random, so the heads differ even when the memory is empty.
        self._query = Dense(f"{name}/query", memory_size, config.heads * config.key_size)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = self._convolutions.initial_weights(rng) | self._query.initial_weights(rng)
        for part, size in self._sizes.items():
            weights[f"{self._name}/{part}/kernel"] = initial_kernel(rng, self._filters, size, 1.0)
            weights[f"{self._name}/{part}/position"] = initial_kernel(rng, self._codes.shape[1], size, 1.0)
        return weights

    def keys_and_values(self, ops: Ops, weights: Weights, leaf: Array) -> dict[str, Array]:
        """Returns the `key` and `value` `[B, positions, size]` of images `[B, ...]`. Neither needs the memory."""
        cells = ops.reshape(self._convolutions(ops, weights, leaf), (-1, self._filters))
        result = {}
        for part, size in self._sizes.items():
            content = ops.matmul(cells, weights[f"{self._name}/{part}/kernel"])
            position = ops.matmul(self._codes, weights[f"{self._name}/{part}/position"])
            result[part] = ops.reshape(content, (-1, len(self._codes), size)) + position
        return result

    def __call__(self, ops: Ops, weights: Weights, image: dict[str, Array], memory: Array) -> Array:
        """Returns the features `[B, size]` that `memory [B, memory_size]` reads from an image's `keys_and_values`."""
        key_size = self._sizes["key"]
        queries = ops.reshape(self._query(ops, weights, memory) / math.sqrt(key_size), (-1, self._heads, key_size))
        shares = ops.softmax(ops.matmul(queries, ops.transpose(image["key"], (0, 2, 1))))
        return ops.reshape(ops.matmul(shares, image["value"]), (-1, self.size))
