"""An encoder whose features depend on the memory: its last output chooses where in an image to look."""

import dataclasses
import math

import numpy as np

from distrl.core.errors import ConfigError
from distrl.core.settings import Count
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Convolutions, Encoder, Module
from distrl.networks.layers import Dense, initial_kernel
from distrl.networks.ops import Ops

_FREQUENCIES = 4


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

    def build_reader(self, name: str, spec: Spec, memory_size: int) -> "Reader":
        convolutions = Convolutions(name, spec, self.layers)
        if convolutions.shape[:2] == (1, 1):
            raise ConfigError(
                f"The convolutions leave one position of {name}, of shape {spec.shape}, so Attention has nothing to "
                "choose from. Set Attention.layers with smaller kernels or strides, such as ((32, 3, 1),)."
            )
        return Reader(convolutions, memory_size, self.heads, self.key_size, self.value_size)


def _position_codes(height: int, width: int) -> np.ndarray:
    """`[height * width, 2 * _FREQUENCIES]`: cosines of row and column. The slowest is monotonic, so no two match."""
    places = (np.indices((height, width)).reshape(2, -1).T + 0.5) / (height, width)
    angles = np.pi * places[..., None] * np.arange(1, _FREQUENCIES + 1)
    return np.cos(angles).reshape(height * width, -1).astype(np.float32)


class Reader:
    """An `Attention` that is fitted to its leaf."""

    def __init__(
        self, convolutions: Convolutions, memory_size: int, heads: int, key_size: int, value_size: int
    ) -> None:
        self._convolutions, self._name = convolutions, convolutions.name
        self._heads, self._sizes, self.size = heads, {"key": key_size, "value": value_size}, heads * value_size
        height, width, self._filters = convolutions.shape
        self._codes = _position_codes(height, width)
        # With no gain the bias starts at random, so the heads differ even when the memory is empty.
        self._query = Dense(f"{self._name}/query", memory_size, heads * key_size)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = self._convolutions.initial_weights(rng) | self._query.initial_weights(rng)
        for part, size in self._sizes.items():
            weights[f"{self._name}/{part}/kernel"] = initial_kernel(rng, self._filters, size, 1.0)
            weights[f"{self._name}/{part}/position"] = initial_kernel(rng, self._codes.shape[1], size, 1.0)
        return weights

    def index(self, ops: Ops, weights: Weights, leaf: Array) -> dict[str, Array]:
        """The part that needs no state: `[B, *shape]` -> a `key` and a `value`, each `[B, positions, its size]`."""
        cells = ops.reshape(self._convolutions(ops, weights, leaf), (-1, self._filters))
        return {
            part: ops.reshape(ops.matmul(cells, weights[f"{self._name}/{part}/kernel"]), (-1, len(self._codes), size))
            + ops.matmul(self._codes, weights[f"{self._name}/{part}/position"])
            for part, size in self._sizes.items()
        }

    def __call__(self, ops: Ops, weights: Weights, index: dict[str, Array], memory: Array) -> Array:
        """The answers `[B, size]` to the queries of `memory [B, memory_size]`."""
        key_size = self._sizes["key"]
        queries = ops.reshape(self._query(ops, weights, memory) / math.sqrt(key_size), (-1, self._heads, key_size))
        shares = ops.softmax(ops.matmul(queries, ops.transpose(index["key"], (0, 2, 1))))
        return ops.reshape(ops.matmul(shares, index["value"]), (-1, self.size))
