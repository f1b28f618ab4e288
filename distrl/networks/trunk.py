"""The front of a network: an encoder for each leaf of the observation, and an optional memory."""

import fnmatch
from collections.abc import Mapping

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Encoder, default_encoder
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
        self._modules = [chosen[path].build(f"{name}/{path}", leaf) for path, leaf in specs.items()]
        self.needs_tensorflow = any(module.needs_tensorflow for module in self._modules)
        self.size = sum(module.size for module in self._modules)
        self._lstm = LSTM(f"{name}/lstm", self.size, lstm_size) if lstm_size else None
        self.size += lstm_size or 0

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = {name: array for module in self._modules for name, array in module.initial_weights(rng).items()}
        return weights | (self._lstm.initial_weights(rng) if self._lstm else {})

    def initial_state(self, batch: int) -> Nest:
        return np.zeros((batch, 2 * self._lstm.size), np.float32) if self._lstm else ()

    def __call__(self, ops: Ops, weights: Weights, observation: Nest, state: Nest = ()) -> tuple[Array, Nest]:
        """observation [B, ...] -> features [B, size], and the next state."""
        features = self._encode(ops, weights, observation)
        if not self._lstm:
            return features, state
        state = self._lstm(ops, weights, self._lstm.project(ops, weights, features), state)
        # The observation goes past the memory too, so that learning need not wait for the LSTM to pass it on.
        return ops.concat([features, self._lstm.output(state)]), state

    def unroll(self, ops: Ops, weights: Weights, sequences: Nest) -> Array:
        """Features `[B * T, size]` of `observation [B, T, ...]`, starting from `state [B, S]`. TensorFlow only.

        The state is reset before rows that are `first [B, T]`. No gradient flows back past an optional `detach [B, T]`.
        """
        lstm, first = self._lstm, sequences["first"]
        assert lstm
        batch, length = first.shape
        observation = nests.map_leaves(lambda leaf: tf.reshape(leaf, (-1, *leaf.shape[2:])), sequences["observation"])
        features = self._encode(ops, weights, observation)

        def step(state: Array, row: dict[str, Array]) -> Array:
            if "detach" in row:
                state = tf.where(row["detach"], tf.stop_gradient(state), state)
            return lstm(ops, weights, row["projected"], tf.where(row["first"], 0.0, state))

        rows = {name: sequences[name] for name in ("first", "detach") if name in sequences}
        rows["projected"] = lstm.project(ops, weights, features)
        by_time = {name: tf.transpose(tf.reshape(x, (batch, length, -1)), (1, 0, 2)) for name, x in rows.items()}
        states = tf.transpose(tf.scan(step, by_time, sequences["state"], parallel_iterations=1), (1, 0, 2))
        return ops.concat([features, lstm.output(tf.reshape(states, (batch * length, -1)))])

    def _encode(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        leaves = zip(self._modules, nests.leaves(observation), strict=True)
        return ops.concat([module(ops, weights, leaf) for module, leaf in leaves])
