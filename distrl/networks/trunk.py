"""The front of a network: an encoder for each field of the observation, and an optional memory."""

import functools
from collections.abc import Collection, Mapping

import numpy as np

from distrl.backends.protocol import Ops, TrainingOps
from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.fields import ITEMS, Field, fields_of, is_padded, joined, matching
from distrl.core.nests import Nest
from distrl.core.settings import name_of
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Encoder, Module, default_encoder
from distrl.networks.layers import Dense, weights_of
from distrl.networks.recurrent import Attention, AttentionModule, RecurrentCore
from distrl.networks.sets import MessagePassing, SetAttention


class Trunk:
    """Turns observations of `spec` into `size` features, with an encoder for each field and an optional memory, `core`.
    Its weights' names start with `name`. `encoders` maps paths such as `observation/camera`, or patterns, to the
    encoders that replace the defaults. With `only`, it reads the fields at those paths, and needs no others.
    """

    def __init__(
        self,
        name: str,
        spec: Nest,
        encoders: Mapping[str, Encoder] | None = None,
        core: RecurrentCore | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        chosen = choose_encoders(spec, encoders)
        fields = {path: field for path, field in fields_of(spec).items() if only is None or path in only}
        for pattern, encoder in (encoders or {}).items():
            inside = [path for path in fields if path.startswith(f"{pattern}/") and chosen[path] is encoder]
            if encoder.needs_torch and inside:
                fields = joined(spec, fields, pattern, inside)
                chosen[pattern] = encoder
        self.needs_torch = any(chosen[path].needs_torch for path in fields)
        self.fields: list[Field] = list(fields.values())
        self._modules: dict[int, Module] = {}  # By the place of their field.
        self._attention: dict[int, AttentionModule] = {}  # The same for the encoders that depend on the memory.
        for place, (path, field) in enumerate(fields.items()):
            encoder = chosen[path]
            if core and isinstance(encoder, Attention):
                self._attention[place] = AttentionModule(f"{name}/{path}", field.spec, encoder, core.size)
            else:
                self._modules[place] = encoder.build(f"{name}/{path}", field.spec)
        self.needs_tensorflow = any(module.needs_tensorflow for module in self.modules)
        self.is_heavy = self.needs_tensorflow or bool(self._attention) or any(x.is_heavy for x in self.modules)
        encoded_size = sum(module.size for module in self.modules)
        attended_size = sum(module.size for module in self._attention.values())
        self._memory = _Memory(name, core, encoded_size, attended_size) if core else None
        self.size = encoded_size + attended_size + (core.size if core else 0)

    @property
    def modules(self) -> list[Module]:
        """The encoders alone, in the order of the fields, for a network that joins their features in its own way."""
        return list(self._modules.values())

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the first weights of the encoders and the memory, drawn from `rng`."""
        weights = weights_of([*self.modules, *self._attention.values()], rng)
        return weights | self._memory.initial_weights(rng) if self._memory else weights

    def initial_state(self, batch: int) -> Nest:
        """Returns the memory's state at an episode's start, as zeros `[batch, ...]`. Without a memory it is `()`."""
        sizes = self._memory.core.state_sizes() if self._memory else ()
        return nests.map_leaves(lambda size: np.zeros((batch, size), np.float32), sizes)

    def __call__(self, ops: Ops, weights: Weights, observation: Nest, state: Nest = ()) -> tuple[Array, Nest]:
        """Returns the features `[B, size]` of `observation [B, ...]`, and the state that follows `state`."""
        leaves = [field.of(observation) for field in self.fields]
        if not self._memory:
            return self._encode(ops, weights, leaves), state
        encoded, inputs = self._memory_inputs(ops, weights, leaves)
        state, attended = self._advance(ops, weights, inputs, state)
        # The observation goes past the memory too, so that learning need not wait for the core to pass it on.
        return ops.concat([*encoded, *attended, self._memory.core.output(state)]), state

    def unroll(self, ops: TrainingOps, weights: Weights, sequences: Nest) -> Array:
        """Returns the features `[B * T, size]` of `sequences`, which is a dict. For training with a memory. It has the
        `observation [B, T, ...]` and the `state [B, ...]` to start from. The state is reset before rows that are
        `first [B, T]`. No gradient flows back past the rows that an optional `detach [B, T]` marks.
        """
        assert self._memory
        batch, length = sequences["first"].shape

        def time_major(x: Array) -> Array:
            axes = (1, 0, *range(2, len(x.shape) + 1))
            return ops.transpose(ops.reshape(x, (batch, length, *x.shape[1:])), axes)

        def flat_rows(x: Array) -> Array:
            return ops.reshape(ops.transpose(x, (1, 0, 2)), (batch * length, -1))

        def step(before: tuple[Nest, list[Array]], row: dict[str, Nest]) -> tuple[Nest, list[Array]]:
            def carried(leaf: Array) -> Array:
                if "detach" in row:
                    leaf = ops.where(row["detach"], ops.stop_gradient(leaf), leaf)
                return ops.where(row["first"], 0.0, leaf)

            return self._advance(ops, weights, row, nests.map_leaves(carried, before[0]))

        fields = [field.of(sequences["observation"]) for field in self.fields]
        leaves = list(nests.map_leaves(lambda leaf: ops.reshape(leaf, (-1, *leaf.shape[2:])), fields))
        encoded, rows = self._memory_inputs(ops, weights, leaves)
        rows |= {name: ops.reshape(sequences[name], (-1, 1)) for name in ("first", "detach") if name in sequences}
        start = sequences["state"], [ops.fill((batch, module.size), 0.0) for module in self._attention.values()]
        states, attended = nests.map_leaves(flat_rows, ops.accumulate(step, start, nests.map_leaves(time_major, rows)))
        return ops.concat([*encoded, *attended, self._memory.core.output(states)])

    def _encode(self, ops: Ops, weights: Weights, leaves: list[Array]) -> Array:
        return ops.concat([module(ops, weights, leaves[place]) for place, module in self._modules.items()])

    def _memory_inputs(self, ops: Ops, weights: Weights, leaves: list[Array]) -> tuple[list[Array], dict[str, Nest]]:
        """Computes all that needs no state: the features of any fields without attention, and `_advance`'s inputs."""
        assert self._memory
        inputs: dict[str, Nest] = {}
        if self._attention:
            inputs["maps"] = {at: x.keys_and_values(ops, weights, leaves[at]) for at, x in self._attention.items()}
        if not self._modules:
            return [], inputs
        encoded = self._encode(ops, weights, leaves)
        inputs["projected"] = self._memory.projections["input"](ops, weights, encoded)
        return [encoded], inputs

    def _advance(self, ops: Ops, weights: Weights, inputs: dict[str, Nest], state: Nest) -> tuple[Nest, list[Array]]:
        """Returns the next state, and the features of each field with attention."""
        memory = self._memory
        assert memory
        if not self._attention:
            return memory.step(ops, weights, inputs["projected"], state), []
        output = memory.core.output(state)
        attended = [module(ops, weights, inputs["maps"][at], output) for at, module in self._attention.items()]
        projected = memory.projections["late_input"](ops, weights, ops.concat(attended))
        if self._modules:
            projected = inputs["projected"] + projected
        return memory.step(ops, weights, projected, state), attended


def choose_encoders(spec: Nest, encoders: Mapping[str, Encoder] | None) -> dict[str, Encoder]:
    """Returns the encoder of each field, by its path: the last of `encoders` that matches it, or else the default."""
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


def fields_named(pattern: str, paths: Collection[str], subject: str) -> list[str]:
    """Returns the `paths` that match `pattern`. If none does, it raises an error that starts with `subject`."""
    found = matching(pattern, paths)
    if not found:
        hint = did_you_mean(pattern, paths) or f" It has {', '.join(paths)}."
        raise ConfigError(f"{subject} {pattern!r}, but the env has no such field.{hint}")
    return found


def _default(spec: Nest) -> Encoder:
    if is_padded(spec):
        return SetAttention() if ITEMS in spec else MessagePassing()
    return default_encoder(spec)


class _Memory:
    """A core, with names for its weights, and the layers that project its inputs. Late inputs depend on its state."""

    def __init__(self, trunk_name: str, core: RecurrentCore, inputs: int, late_inputs: int) -> None:
        self.core = core
        self._name = f"{trunk_name}/{type(core).__name__.lower()}"
        self.projections = {
            part: Dense(f"{self._name}/{part}", size, core.input_size(), gain=2.0)
            for part, size in (("input", inputs), ("late_input", late_inputs))
            if size
        }

    @functools.cached_property
    def _full_names(self) -> dict[str, str]:
        """The full name of each of the core's weights. Lazy, so that a core that is too large can be refused first."""
        return {short: f"{self._name}/{short}" for short in self.core.initial_weights(np.random.default_rng(0))}

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = weights_of(self.projections.values(), rng)
        core_weights = self.core.initial_weights(rng).items()
        return weights | {self._full_names[short]: np.asarray(array, np.float32) for short, array in core_weights}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        return self.core.step(ops, {short: weights[name] for short, name in self._full_names.items()}, inputs, state)
