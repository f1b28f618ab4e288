"""The recurrent state-space model. Its state is a memory, and one-hot latents that are sampled at each step."""

from typing import TYPE_CHECKING

import numpy as np

from distrl.algorithms.dreamer.layers import HIDDEN, BlockLinear, Linear, Network, Norm, Stack
from distrl.algorithms.dreamer.maths import latent_probs, sample_latents, symlog
from distrl.networks import Array, Nest, Ops, Spec, Weights, nests, tf

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer


class RSSM(Network):
    """A layer on several inputs is written as a sum, so that what needs no state can be done for all steps at once."""

    def __init__(self, config: "Dreamer", action_spec: Nest, embedding: int) -> None:
        memory, width, blocks, activation = config.memory_size, config.hidden_sizes[0], config.blocks, config.activation
        self._actions: list[Spec] = nests.leaves(action_spec)
        self._classes, self._memory_size, latent = config.classes, memory, config.classes * config.latents
        action = sum(spec.size * (int(spec.choices.max()) if spec.categorical else 1) for spec in self._actions)
        self.size = memory + latent  # Of the features that the heads read.
        self.state_size = self.size + action

        sizes = {"memory": memory, "latent": latent, "action": action}
        self._inputs = [Stack(f"rssm/{name}", size, [width], activation) for name, size in sizes.items()]
        fan_in = memory // blocks + 3 * width
        self._shared = Linear("rssm/shared", 3 * width, memory, fan_in=fan_in)
        self._own = BlockLinear("rssm/own", blocks, memory, memory, fan_in)
        self._norm = Norm("rssm/own", memory, activation)
        self._gates = [BlockLinear(f"rssm/{name}", blocks, memory, memory) for name in ("reset", "candidate", "update")]

        self.project = Linear("posterior/embedding", embedding, width, fan_in=memory + embedding)
        self._recall = Linear("posterior/memory", memory, width, fan_in=memory + embedding)
        self._posterior = Norm("posterior", width, activation), Linear("posterior/output", width, latent)
        self._prior = Stack(f"{HIDDEN}prior", memory, [width, width], activation, latent)
        core = (*self._inputs, self._shared, self._own, self._norm, *self._gates)
        self.parts = [*core, self.project, self._recall, *self._posterior, self._prior]

    def encode_action(self, ops: Ops, action: Nest) -> Array:
        """As the env got it: `[N, ...]` for each leaf -> `[N, width]`."""

        def encoded(spec: Spec, leaf: Array) -> Array:
            leaf = ops.reshape(leaf, (-1, spec.size))
            if spec.categorical:
                depth = int(spec.choices.max())
                return ops.reshape(ops.one_hot(leaf, depth), (-1, spec.size * depth))
            return ops.where(spec.bounded.ravel(), ops.minimum(ops.maximum(leaf, -1.0), 1.0), symlog(ops, leaf))

        return ops.concat(list(map(encoded, self._actions, nests.leaves(action))))

    def unpack(self, state: Array) -> tuple[Array, Array, Array]:
        """A policy's state holds the memory, the latents and the encoded action of the step before."""
        return state[:, : self._memory_size], state[:, self._memory_size : self.size], state[:, self.size :]

    def advance(self, ops: Ops, weights: Weights, memory: Array, latent: Array, action: Array) -> Array:
        """The block GRU: the memory after the step."""
        inputs = [layer(ops, weights, x) for layer, x in zip(self._inputs, (memory, latent, action), strict=True)]
        mixed = self._shared(ops, weights, ops.concat(inputs)) + self._own(ops, weights, memory)
        hidden = self._norm(ops, weights, mixed)
        reset, candidate, update = (gate(ops, weights, hidden) for gate in self._gates)
        return memory + ops.sigmoid(update - 1) * (ops.tanh(ops.sigmoid(reset) * candidate) - memory)

    def prior(self, ops: Ops, weights: Weights, memory: Array) -> list[Array]:
        return latent_probs(ops, self._prior(ops, weights, memory), self._classes)

    def posterior(self, ops: Ops, weights: Weights, memory: Array, projected: Array) -> list[Array]:
        """`projected` is what `project` makes of the observation's embedding."""
        norm, output = self._posterior
        hidden = norm(ops, weights, self._recall(ops, weights, memory) + projected)
        return latent_probs(ops, output(ops, weights, hidden), self._classes)

    def observe(self, ops: Ops, weights: Weights, embedding: Array, batch: Nest) -> tuple[Array, Array, Array]:
        """The memory, the latents and their probabilities at each row, all `[B, T, ...]`. TensorFlow only.

        `embedding` is `[B * T, ...]`. `batch` has what `as_sequences` gives, and `uniform [B, T, latents]`.
        """
        size, length = batch["first"].shape

        def by_time(x: Array) -> Array:
            return tf.transpose(tf.reshape(x, (size, length, -1)), (1, 0, 2))

        def step(before: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[Array, ...]:
            keep, action, projected, uniform = row
            memory = self.advance(ops, weights, keep * before[0], keep * before[1], keep * action)
            by_class = self.posterior(ops, weights, memory, projected)
            probs = ops.concat(by_class)
            # Straight through: the sample's gradient is that of its probabilities.
            return memory, sample_latents(ops, by_class, uniform) + (probs - tf.stop_gradient(probs)), probs

        memory, latent, earlier = self.unpack(batch["state"])
        actions = tf.concat([earlier[None], by_time(self.encode_action(ops, batch["action"]))[:-1]], 0)
        keep = by_time(1 - tf.cast(batch["first"], np.float32))
        rows = keep, actions, by_time(self.project(ops, weights, embedding)), by_time(batch["uniform"])
        memories, latents, probs = (
            tf.transpose(x, (1, 0, 2)) for x in tf.scan(step, rows, (memory, latent, latent), 1)
        )
        return memories, latents, probs
