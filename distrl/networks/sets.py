"""Encoders for sets and graphs. Neither the order of the items nor the padding changes their features."""

import dataclasses
import math
from typing import Any

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.fields import EDGE_PRESENT, EDGES, ITEMS, LINKS, NODES, PRESENT, one_item
from distrl.core.nests import Nest
from distrl.core.settings import Count, SettingError, Whole
from distrl.core.types import Array, Weights
from distrl.networks.actions import IMPOSSIBLE
from distrl.networks.encoders import Encoder, Module, default_encoder
from distrl.networks.layers import MLP, Dense


@dataclasses.dataclass(frozen=True)
class SetAttention(Encoder):
    """An encoder for a `Sequence`, whose items attend to each other and are then pooled (Lee et al., 2019).

    Attributes:
        size: The features of each item, and of the whole.
        layers: Rounds of attention. 0 only pools, which is much faster.
        heads: How many ways each item attends at once.
    """

    takes_padded = True

    size: Count = 32
    layers: Whole = 1
    heads: Count = 2

    def check(self) -> None:
        if self.size % self.heads:
            problem = f"is {self.size}, but must be a multiple of SetAttention.heads, {self.heads}."
            raise SettingError(self, "size", problem, "heads")

    def build(self, name: str, spec: Nest) -> Module:
        if ITEMS not in spec:
            raise ConfigError(f"SetAttention needs a Sequence, but {name} is a Graph. Use MessagePassing.")
        return _SetAttention(name, spec, self)


@dataclasses.dataclass(frozen=True)
class MessagePassing(Encoder):
    """An encoder for a `Graph`, whose nodes hear from their neighbours and are then pooled (Gilmer et al., 2017).

    Attributes:
        size: The features of each node, and of the whole.
        layers: How many edges far a node can hear. Each edge carries one message along it, and another back.
    """

    takes_padded = True

    size: Count = 32
    layers: Whole = 2

    def build(self, name: str, spec: Nest) -> Module:
        if NODES not in spec:
            raise ConfigError(f"MessagePassing needs a Graph, but {name} is a Sequence. Use SetAttention.")
        return _MessagePassing(name, spec, self)


class _Items(Module):
    """Encodes each of `M` items by itself, to `[B * M, size]`, with zeros for padding."""

    def __init__(self, name: str, spec: Nest) -> None:
        self._specs = dict(nests.named_leaves(one_item(spec), name))
        self.parts = [default_encoder(leaf).build(path, leaf) for path, leaf in self._specs.items()]
        self.size = sum(part.size for part in self.parts)

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        items, present = leaf
        each = zip(self.parts, self._specs.values(), nests.leaves(items), strict=True)
        features = ops.concat([part(ops, weights, ops.reshape(x, (-1, *spec.shape))) for part, spec, x in each])
        return ops.where(ops.reshape(present, (-1, 1)), features, np.float32(0))


class _Pooled(Module):
    """Pools items. Each feature is a weighted mean, which can become a maximum, and the last tells their number."""

    is_heavy = True
    parts: list[Any]

    def __init__(self, name: str, spec: Nest, part: str, width: int) -> None:
        self._part = part  # The key of the items or the nodes.
        self._max_items = spec[PRESENT].size
        self._width = width
        self.size = width + 1
        self._items = _Items(f"{name}/{part}", spec[part])
        self._input = MLP(f"{name}/input", self._items.size, [width], width, "relu", output_gain=1.0)
        self._scores = Dense(f"{name}/scores", width, width, gain=1.0)
        self.parts = [self._items, self._input, self._scores]

    def _embedded(self, ops: Ops, weights: Weights, field: Nest) -> Array:
        return self._input(ops, weights, self._items(ops, weights, (field[self._part], field[PRESENT])))

    def _pooled(self, ops: Ops, weights: Weights, x: Array, present: Array) -> Array:
        """Pools the rows of `x [B * M, width]` that are `present [B, M]` to `[B, size]`."""

        def by_feature(rows: Array) -> Array:
            return ops.transpose(ops.reshape(rows, (-1, self._max_items, self._width)), (0, 2, 1))

        is_item = present[:, None]
        shares = ops.softmax(ops.where(is_item, by_feature(self._scores(ops, weights, x)), IMPOSSIBLE))
        means = ops.sum(ops.where(is_item, shares * by_feature(x), np.float32(0)))
        count = ops.sum(ops.cast(is_item, np.float32))
        return ops.concat([means, ops.log(1 + count)])


class _SetAttention(_Pooled):
    def __init__(self, name: str, spec: Nest, config: SetAttention) -> None:
        super().__init__(name, spec, ITEMS, config.size)
        size = config.size
        self._heads = config.heads
        self._layers = [
            (Dense(f"{name}/{i}/attention", size, 3 * size, 1.0), MLP(f"{name}/{i}", 2 * size, [size], size, "relu"))
            for i in range(config.layers)
        ]
        self.parts += [part for layer in self._layers for part in layer]

    def __call__(self, ops: Ops, weights: Weights, leaf: Nest) -> Array:
        x = self._embedded(ops, weights, leaf)
        is_item = leaf[PRESENT][:, None]
        for project, update in self._layers:
            projected = ops.reshape(project(ops, weights, x), (-1, self._max_items, 3 * self._width))
            attended = []
            for head in ops.split(projected, self._heads):
                queries, keys, values = ops.split(head, 3)
                scores = ops.matmul(queries, ops.transpose(keys, (0, 2, 1))) / math.sqrt(keys.shape[-1])
                attended.append(ops.matmul(ops.softmax(ops.where(is_item, scores, IMPOSSIBLE)), values))
            x = x + update(ops, weights, ops.concat([x, ops.reshape(ops.concat(attended), (-1, self._width))]))
        return self._pooled(ops, weights, x, leaf[PRESENT])


class _MessagePassing(_Pooled):
    """Passes messages by products with one-hot matrices, since every export has those."""

    def __init__(self, name: str, spec: Nest, config: MessagePassing) -> None:
        super().__init__(name, spec, NODES, config.size)
        size = config.size
        self._edges = [_Items(f"{name}/{EDGES}", spec[EDGES])] if EDGES in spec else []
        inputs = 2 * size + sum(edges.size for edges in self._edges)
        self._layers = [
            (Dense(f"{name}/{i}/message", inputs, 2 * size, 1.0), MLP(f"{name}/{i}", 3 * size, [size], size, "relu"))
            for i in range(config.layers)
        ]
        self.parts += [*self._edges, *(part for layer in self._layers for part in layer)]

    def __call__(self, ops: Ops, weights: Weights, leaf: Nest) -> Array:
        def carried(matrix: Array, rows: Array) -> Array:
            product = ops.matmul(matrix, ops.reshape(rows, (-1, matrix.shape[-1], self._width)))
            return ops.reshape(product, (-1, self._width))

        x = self._embedded(ops, weights, leaf)
        is_edge = ops.cast(leaf[EDGE_PRESENT], np.float32)[:, :, None]
        edge_features = [edges(ops, weights, (leaf[EDGES], leaf[EDGE_PRESENT])) for edges in self._edges]
        to_edges = [is_edge * ops.one_hot(leaf[LINKS][:, :, end], self._max_items) for end in range(2)]
        to_nodes = [ops.transpose(matrix, (0, 2, 1)) for matrix in to_edges]
        for message, update in self._layers:
            ends = [carried(matrix, x) for matrix in to_edges]
            messages = ops.split(ops.relu(message(ops, weights, ops.concat([*ends, *edge_features]))), 2)
            x = x + update(ops, weights, ops.concat([x, *map(carried, to_nodes, messages)]))
        return self._pooled(ops, weights, x, leaf[PRESENT])
