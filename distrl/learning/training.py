"""What learners are built from: weights with their optimizer, and masked means."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import PLAYER, Array, Trajectory, Weights
from distrl.learning.devices import visible_devices

_BETAS = (0.9, 0.999)

Terms = dict[str, Array]


def masked_sum(values: Array, mask: Array) -> Array:
    """Selects, and does not multiply, so that a masked row may hold anything."""
    return tf.reduce_sum(tf.where(tf.reshape(mask, [-1]), values, 0.0))


def gather(nest: Nest, index: Array) -> Nest:
    return nests.map_leaves(lambda leaf: tf.gather(leaf, index), nest)


def flatten_time(nest: Nest) -> Nest:
    """`[B, T, ...]` -> `[B * T, ...]`, for tensors."""
    return nests.map_leaves(lambda leaf: tf.reshape(leaf, (-1, *leaf.shape[2:])), nest)


def with_prefix(weights: Weights, prefix: str | tuple[str, ...]) -> Weights:
    return {name: array for name, array in weights.items() if name.startswith(prefix)}


def agents_of(items: Trajectory) -> dict[str, np.ndarray]:
    """`[B, 1]`: whose each item is, if the env has several agents. With that in a batch, losses come back by agent."""
    return {PLAYER: items.policy_info[PLAYER][:, :1]} if PLAYER in items.policy_info else {}


def agent_losses(terms: dict[str, np.ndarray]) -> dict[int, float] | None:
    if "each/agent" not in terms:
        return None
    agents, losses = terms["each/agent"], terms["each/loss"]
    return {int(agent): float(losses[agents == agent].mean()) for agent in np.unique(agents) if agent >= 0}


class Stateful(Protocol):
    def state(self) -> Weights: ...

    def load(self, state: Weights) -> None: ...


class Composite:
    """Saves and loads the `parts` of a learner as one name-to-array mapping."""

    parts: Sequence[Stateful]

    def state(self) -> Weights:
        return {name: array for part in self.parts for name, array in part.state().items()}

    def load(self, state: Weights) -> None:
        for part in self.parts:
            part.load(state)


class Variables:
    """Named weights in TensorFlow, saved under the prefix `kind`."""

    def __init__(self, kind: str, weights: Weights) -> None:
        self._kind = kind
        self.size = sum(np.size(array) for array in weights.values())
        visible_devices()  # GPUs can only be set up before the first variable is made.
        self.by_name = {name: tf.Variable(np.asarray(array, np.float32)) for name, array in weights.items()}

    def tensors(self) -> Weights:
        return {name: variable.value() for name, variable in self.by_name.items()}

    def arrays(self) -> Weights:
        return {name: np.asarray(tensor.numpy()) for name, tensor in self.tensors().items()}

    def move_towards(self, goal: Weights, rate: Array) -> None:
        for name, variable in self.by_name.items():
            gap = variable.value() - goal[name]
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gap)

    def state(self) -> Weights:
        return {f"{self._kind}/{name}": array for name, array in self.arrays().items()}

    def load(self, state: Weights) -> None:
        for name, variable in self.by_name.items():
            variable.assign(np.asarray(state[f"{self._kind}/{name}"], np.float32))


class Trainable(Composite):
    """Weights that Adam trains."""

    def __init__(self, name: str, weights: Weights, epsilon: float = 1e-8) -> None:
        zeros = {key: np.zeros_like(array) for key, array in weights.items()}
        self.weights = Variables("weights", weights)
        self._mean, self._variance = Variables("adam_mean", zeros), Variables("adam_variance", zeros)
        # The running products of Adam's two decay rates, which stand in for a step count.
        self._decayed = Variables("adam_decayed", {name: np.ones(2)})
        self._epsilon = epsilon
        self.parts = [self.weights, self._mean, self._variance, self._decayed]

    def minimize(
        self,
        loss: Callable[[Weights, Nest], Terms],
        batch: Nest,
        learning_rate: Array,
        mask: Array | None = None,
        max_norm: float | None = None,
    ) -> Terms:
        """Takes one step down the mean of `loss(weights, batch)["loss"]`, and returns the mean of every term.

        Terms have one value per entry of `mask`, which defaults to one per row of the batch. Those whose names start
        with `each/` are returned whole. Masked entries must be finite, and at least one must not be masked.
        """
        weights = self.weights.tensors()
        mask = tf.ones(nests.leaves(batch)[0].shape[0], tf.bool) if mask is None else mask
        # Over the whole batch, so that a device's share counts by its unmasked rows.
        count = tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32)), 1.0)

        def differentiate(share: Nest) -> tuple[Nest, Terms]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                terms = loss(weights, share[0])
                each = with_prefix(terms, "each/")
                if PLAYER in share[0]:
                    by_row = tf.reshape(share[1], (share[1].shape[0], -1))
                    agents = tf.where(by_row, tf.cast(tf.reshape(share[0][PLAYER], (-1, 1)), tf.float32), -1.0)
                    each |= {"each/agent": tf.reshape(agents, [-1]), "each/loss": terms["loss"]}
                means = {name: masked_sum(term, share[1]) / count for name, term in terms.items() if name not in each}
            gradients = tape.gradient(means["loss"], weights, unconnected_gradients="zero")
            # That of an embedding is sparse.
            return (means, {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}), each

        (means, gradients), each = visible_devices().split(differentiate, (batch, mask))
        if max_norm is not None:
            scale = max_norm / tf.maximum(tf.linalg.global_norm(list(gradients.values())), max_norm)
            gradients = {name: scale * gradient for name, gradient in gradients.items()}
        self._adam(gradients, learning_rate)
        return means | each

    def forget_momentum(self) -> None:
        self._mean.load(nests.map_leaves(np.zeros_like, self._mean.state()))

    def only_gradient(self) -> Weights:
        """That of the one step taken since `forget_momentum`, after clipping."""
        return {name: mean / (1 - _BETAS[0]) for name, mean in self._mean.arrays().items()}

    def _adam(self, gradients: Weights, learning_rate: Array) -> None:
        (powers,) = self._decayed.by_name.values()
        decayed = powers * _BETAS
        # Left to shrink for ever they would become denormal numbers, which are slow.
        powers.assign(tf.maximum(decayed, 1e-20))
        first_power, second_power = tf.unstack(decayed)
        for name, gradient in gradients.items():
            tf.raw_ops.ResourceApplyAdam(
                var=self.weights.by_name[name].handle,
                m=self._mean.by_name[name].handle,
                v=self._variance.by_name[name].handle,
                beta1_power=first_power,
                beta2_power=second_power,
                lr=learning_rate,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                epsilon=self._epsilon,
                grad=gradient,
            )
