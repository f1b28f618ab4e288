"""The front of a network: an encoder for each field of the observation, and an optional memory."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.fields import ITEMS, fields_of, is_padded, matching
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.settings import name_of
from distrl.core.types import Array, Weights
from distrl.networks.attention import Attention, Reader
from distrl.networks.encoders import Encoder, Module, default_encoder
from distrl.networks.layers import Dense
from distrl.networks.ops import Ops
from distrl.networks.recurrent import RecurrentCore
from distrl.networks.sets import MessagePassing, SetAttention


class Trunk:
    """`encoders` maps paths such as `observation/camera`, or patterns, to the encoders that replace the defaults.

    With `only`, it reads the fields at those paths, and an observation need have no others.
    """

    def __init__(
        self,
        name: str,
        spec: Nest,
        encoders: Mapping[str, Encoder] | None = None,
        core: RecurrentCore | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        self._modules: dict[int, Module] = {}
        self._readers: dict[int, Reader] = {}
        chosen = choose_encoders(spec, encoders)
        fields = {path: field for path, field in fields_of(spec).items() if only is None or path in only}
        self._fields = list(fields.values())
        for place, (path, field) in enumerate(fields.items()):
            encoder = chosen[path]
            if core and isinstance(encoder, Attention):
                self._readers[place] = encoder.build_reader(f"{name}/{path}", field.spec, core.size)
            else:
                self._modules[place] = encoder.build(f"{name}/{path}", field.spec)
        modules = self._modules.values()
        self.needs_tensorflow = any(module.needs_tensorflow for module in modules)
        self.is_heavy = self.needs_tensorflow or bool(self._readers) or any(module.is_heavy for module in modules)
        encoded = sum(module.size for module in self._modules.values())
        answered = sum(reader.size for reader in self._readers.values())
        self._memory = _Memory(name, core, encoded, answered) if core else None
        self.size = encoded + answered + (core.size if core else 0)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        parts: list[Any] = [*self._modules.values(), *self._readers.values(), self._memory]
        return {name: array for part in parts if part for name, array in part.initial_weights(rng).items()}

    @property
    def modules(self) -> list[Module]:
        """The encoders, in the order of the fields, for a network that joins their features in a way of its own."""
        return list(self._modules.values())

    def initial_state(self, batch: int) -> Nest:
        sizes = self._memory.core.state_sizes() if self._memory else ()
        return nests.map_leaves(lambda size: np.zeros((batch, size), np.float32), sizes)

    def __call__(self, ops: Ops, weights: Weights, observation: Nest, state: Nest = ()) -> tuple[Array, Nest]:
        """observation [B, ...] -> features [B, size], and the next state."""
        leaves = [field.of(observation) for field in self._fields]
        if not self._memory:
            return self._encode(ops, weights, leaves), state
        features, row = self._prepare(ops, weights, leaves)
        state, answers = self._advance(ops, weights, row, state)
        # The observation goes past the memory too, so that learning need not wait for the core to pass it on.
        return ops.concat([*features, *answers, self._memory.core.output(state)]), state

    def unroll(self, ops: Ops, weights: Weights, sequences: Nest) -> Array:
        """Features `[B * T, size]` of `observation [B, T, ...]`, starting from `state [B, ...]`. TensorFlow only.

        The state is reset before rows that are `first [B, T]`. No gradient flows back past an optional `detach [B, T]`.
        """
        assert self._memory
        batch, length = sequences["first"].shape
        fields = [field.of(sequences["observation"]) for field in self._fields]
        leaves = list(nests.map_leaves(lambda leaf: tf.reshape(leaf, (-1, *leaf.shape[2:])), fields))
        features, rows = self._prepare(ops, weights, leaves)
        rows |= {name: tf.reshape(sequences[name], (-1, 1)) for name in ("first", "detach") if name in sequences}

        def step(before: tuple[Nest, list[Array]], row: dict[str, Nest]) -> tuple[Nest, list[Array]]:
            def carry(leaf: Array) -> Array:
                if "detach" in row:
                    leaf = tf.where(row["detach"], tf.stop_gradient(leaf), leaf)
                return tf.where(row["first"], 0.0, leaf)

            return self._advance(ops, weights, row, nests.map_leaves(carry, before[0]))

        def by_time(x: Array) -> Array:
            return tf.transpose(tf.reshape(x, (batch, length, *x.shape[1:])), (1, 0, *range(2, len(x.shape) + 1)))

        def by_row(x: Array) -> Array:
            return tf.reshape(tf.transpose(x, (1, 0, 2)), (batch * length, -1))

        start = sequences["state"], [tf.zeros((batch, reader.size)) for reader in self._readers.values()]
        scanned = tf.scan(step, tf.nest.map_structure(by_time, rows), start, parallel_iterations=1)
        states, answers = nests.map_leaves(by_row, scanned)
        return ops.concat([*features, *answers, self._memory.core.output(states)])

    def _encode(self, ops: Ops, weights: Weights, leaves: list[Array]) -> Array:
        return ops.concat([module(ops, weights, leaves[place]) for place, module in self._modules.items()])

    def _prepare(self, ops: Ops, weights: Weights, leaves: list[Array]) -> tuple[list[Array], dict[str, Nest]]:
        """All that needs no state: the features of the leaves without attention, if any, and a row for `_advance`."""
        assert self._memory
        row: dict[str, Nest] = {}
        if self._readers:
            row["indexes"] = {at: reader.index(ops, weights, leaves[at]) for at, reader in self._readers.items()}
        if not self._modules:
            return [], row
        features = self._encode(ops, weights, leaves)
        row["projected"] = self._memory.inputs["input"](ops, weights, features)
        return [features], row

    def _advance(self, ops: Ops, weights: Weights, row: dict[str, Nest], state: Nest) -> tuple[Nest, list[Array]]:
        """The next state, and each reader's answers."""
        memory = self._memory
        assert memory
        if not self._readers:
            return memory.step(ops, weights, row["projected"], state), []
        output = memory.core.output(state)
        answers = [reader(ops, weights, row["indexes"][at], output) for at, reader in self._readers.items()]
        late = memory.inputs["late_input"](ops, weights, ops.concat(answers))
        return memory.step(ops, weights, row["projected"] + late if self._modules else late, state), answers


def choose_encoders(spec: Nest, encoders: Mapping[str, Encoder] | None) -> dict[str, Encoder]:
    """By the path of each field."""
    specs = {path: field.spec for path, field in fields_of(spec).items()}
    chosen = {path: _default(field) for path, field in specs.items()}
    for pattern, encoder in (encoders or {}).items():
        chosen |= dict.fromkeys(fields_named(pattern, specs, "There is an encoder for"), encoder)
    for path, encoder in chosen.items():
        if encoder.takes_padded != is_padded(specs[path]):
            size = "varies in size" if is_padded(specs[path]) else "has a fixed size"
            raise ConfigError(
                f"{path} {size}, so {name_of(encoder)} cannot encode it. Use {name_of(_default(specs[path]))}."
            )
    return chosen


def fields_named(pattern: str, paths: Collection[str], user: str) -> list[str]:
    found = matching(pattern, paths)
    if not found:
        hint = did_you_mean(pattern, paths) or f" It has {', '.join(paths)}."
        raise ConfigError(f"{user} {pattern!r}, but the env has no such field.{hint}")
    return found


def _default(spec: Nest) -> Encoder:
    if is_padded(spec):
        return SetAttention() if ITEMS in spec else MessagePassing()
    return default_encoder(spec)


class _Memory:
    """A core, with names for its weights, and the layers that feed it. Late inputs depend on its state."""

    def __init__(self, trunk: str, core: RecurrentCore, inputs: int, late_inputs: int) -> None:
        name = f"{trunk}/{type(core).__name__.lower()}"
        widths = {"input": inputs, "late_input": late_inputs}
        self.core = core
        self.inputs = {part: Dense(f"{name}/{part}", n, core.input_size(), gain=2.0) for part, n in widths.items() if n}
        self._name = name

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """Not before they are needed, since a core that is too large must be refused before it is drawn."""
        return {short: f"{self._name}/{short}" for short in self.core.initial_weights(np.random.default_rng(0))}

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = {name: array for layer in self.inputs.values() for name, array in layer.initial_weights(rng).items()}
        core_weights = self.core.initial_weights(rng).items()
        return weights | {self._names[short]: np.asarray(array, np.float32) for short, array in core_weights}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        return self.core.step(ops, {short: weights[name] for short, name in self._names.items()}, inputs, state)
