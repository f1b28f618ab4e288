"""The front of a network: an encoder for each leaf of the observation, and an optional memory."""

import fnmatch
from collections.abc import Mapping

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.networks.attention import Attention, Reader
from distrl.networks.encoders import Encoder, Module, default_encoder
from distrl.networks.layers import LSTM
from distrl.networks.ops import Ops


class Trunk:
    """`encoders` maps paths such as `observation/camera`, or patterns, to the encoders that replace the defaults."""

    def __init__(self, name: str, spec: Nest, encoders: Mapping[str, Encoder] | None, lstm_size: int | None) -> None:
        specs = dict(nests.named_leaves(spec, "observation"))
        chosen = {path: default_encoder(leaf) for path, leaf in specs.items()}
        for pattern, encoder in (encoders or {}).items():
            if not (paths := [path for path in specs if pattern == path or fnmatch.fnmatchcase(path, pattern)]):
                hint = did_you_mean(pattern, specs) or f" It has {', '.join(specs)}."
                raise ConfigError(f"There is an encoder for {pattern!r}, but the env has no such field.{hint}")
            chosen |= dict.fromkeys(paths, encoder)
        self._modules: dict[int, Module] = {}
        self._readers: dict[int, Reader] = {}
        for place, (path, leaf) in enumerate(specs.items()):
            encoder = chosen[path]
            if lstm_size and isinstance(encoder, Attention):
                self._readers[place] = encoder.build_reader(f"{name}/{path}", leaf, lstm_size)
            else:
                self._modules[place] = encoder.build(f"{name}/{path}", leaf)
        self.needs_tensorflow = bool(self._readers) or any(module.needs_tensorflow for module in self._modules.values())
        encoded = sum(module.size for module in self._modules.values())
        answered = sum(reader.size for reader in self._readers.values())
        self._lstm = LSTM(f"{name}/lstm", encoded, lstm_size, answered) if lstm_size else None
        self.size = encoded + answered + (lstm_size or 0)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        parts: list[Module | Reader] = [*self._modules.values(), *self._readers.values()]
        weights = {name: array for part in parts for name, array in part.initial_weights(rng).items()}
        return weights | (self._lstm.initial_weights(rng) if self._lstm else {})

    def initial_state(self, batch: int) -> Nest:
        return np.zeros((batch, 2 * self._lstm.size), np.float32) if self._lstm else ()

    def __call__(self, ops: Ops, weights: Weights, observation: Nest, state: Nest = ()) -> tuple[Array, Nest]:
        """observation [B, ...] -> features [B, size], and the next state."""
        leaves = nests.leaves(observation)
        if not self._lstm:
            return self._encode(ops, weights, leaves), state
        features, row = self._prepare(ops, weights, leaves)
        state, answers = self._advance(ops, weights, row, state)
        # The observation goes past the memory too, so that learning need not wait for the LSTM to pass it on.
        return ops.concat([*features, *answers, self._lstm.output(state)]), state

    def unroll(self, ops: Ops, weights: Weights, sequences: Nest) -> Array:
        """Features `[B * T, size]` of `observation [B, T, ...]`, starting from `state [B, S]`. TensorFlow only.

        The state is reset before rows that are `first [B, T]`. No gradient flows back past an optional `detach [B, T]`.
        """
        lstm, first = self._lstm, sequences["first"]
        assert lstm
        batch, length = first.shape
        leaves = [tf.reshape(leaf, (-1, *leaf.shape[2:])) for leaf in nests.leaves(sequences["observation"])]
        features, rows = self._prepare(ops, weights, leaves)
        rows |= {name: tf.reshape(sequences[name], (-1, 1)) for name in ("first", "detach") if name in sequences}

        def step(before: tuple[Array, list[Array]], row: dict[str, Nest]) -> tuple[Array, list[Array]]:
            state = before[0]
            if "detach" in row:
                state = tf.where(row["detach"], tf.stop_gradient(state), state)
            return self._advance(ops, weights, row, tf.where(row["first"], 0.0, state))

        def by_time(x: Array) -> Array:
            return tf.transpose(tf.reshape(x, (batch, length, *x.shape[1:])), (1, 0, *range(2, len(x.shape) + 1)))

        start = sequences["state"], [tf.zeros((batch, reader.size)) for reader in self._readers.values()]
        states, answers = tf.scan(step, tf.nest.map_structure(by_time, rows), start, parallel_iterations=1)
        states, *answers = (tf.reshape(tf.transpose(x, (1, 0, 2)), (batch * length, -1)) for x in (states, *answers))
        return ops.concat([*features, *answers, lstm.output(states)])

    def _encode(self, ops: Ops, weights: Weights, leaves: list[Array]) -> Array:
        return ops.concat([module(ops, weights, leaves[place]) for place, module in self._modules.items()])

    def _prepare(self, ops: Ops, weights: Weights, leaves: list[Array]) -> tuple[list[Array], dict[str, Nest]]:
        """All that needs no state: the features of the leaves without attention, if any, and a row for `_advance`."""
        assert self._lstm
        row: dict[str, Nest] = {}
        if self._readers:
            row["indexes"] = {at: reader.index(ops, weights, leaves[at]) for at, reader in self._readers.items()}
        if not self._modules:
            return [], row
        features = self._encode(ops, weights, leaves)
        row["projected"] = self._lstm.project(ops, weights, features)
        return [features], row

    def _advance(self, ops: Ops, weights: Weights, row: dict[str, Nest], state: Array) -> tuple[Array, list[Array]]:
        """The next state, and each reader's answers."""
        lstm = self._lstm
        assert lstm
        if not self._readers:
            return lstm(ops, weights, row["projected"], state), []
        memory = lstm.output(state)
        answers = [reader(ops, weights, row["indexes"][at], memory) for at, reader in self._readers.items()]
        late = lstm.project_late(ops, weights, ops.concat(answers))
        return lstm(ops, weights, row["projected"] + late if self._modules else late, state), answers
