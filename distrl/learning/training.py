"""What learners are built from: weights with their optimizer, and masked means."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import PLAYER, Array, Trajectory, Weights
from distrl.learning.devices import visible_devices
from distrl.learning.optimizers import Adam, Optimizer
from distrl.networks.training_pass import NON_TRAINABLE, TrainingWeights

Terms = dict[str, Array]  # Named tensors, such as the parts of a loss.


def masked_sum(values: Array, mask: Array) -> Array:
    """Selects, and does not multiply, so that a masked row may hold anything."""
    return tf.reduce_sum(tf.where(tf.reshape(mask, [-1]), values, 0.0))


def gather(nest: Nest, index: Array) -> Nest:
    """The rows at `index` of each tensor."""
    return nests.map_leaves(lambda leaf: tf.gather(leaf, index), nest)


def flatten_time(nest: Nest) -> Nest:
    """`[B, T, ...]` -> `[B * T, ...]`, for tensors."""
    return nests.map_leaves(lambda leaf: tf.reshape(leaf, (-1, *leaf.shape[2:])), nest)


def scan(step: Callable[[Nest, Nest], tuple[Nest, Nest]], state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
    """Calls `state, output = step(state, row)` for each row of `inputs [T, ...]`: the last state, and `[T, ...]`."""
    length, start = nests.leaves(inputs)[0].shape[0], nests.map_leaves(tf.TensorSpec.from_tensor, state)
    row = nests.map_leaves(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), inputs)
    traced = tf.function(step, autograph=False).get_concrete_function(start, row)
    outputs = traced.structured_outputs[1]

    def turn(index: Array, state: Nest, arrays: list[Array]) -> tuple[Array, Nest, list[Array]]:
        state, output = traced(state, gather(inputs, index))
        return index + 1, state, [array.write(index, x) for array, x in zip(arrays, nests.leaves(output), strict=True)]

    arrays = [tf.TensorArray(x.dtype, length, element_shape=x.shape) for x in nests.leaves(outputs)]
    _, state, arrays = tf.while_loop(
        lambda index, *_: index < length, turn, (0, state, arrays), None, 1, maximum_iterations=length
    )
    return state, nests.unflatten(outputs, [tf.ensure_shape(x.stack(), (length, *x.element_shape)) for x in arrays])


def with_prefix(weights: Weights, prefix: str | tuple[str, ...]) -> Weights:
    return {name: array for name, array in weights.items() if name.startswith(prefix)}


def agents_of(items: Trajectory) -> dict[str, np.ndarray]:
    """`[B, 1]`: whose each item is, if the env has several agents. With that in a batch, losses come back by agent."""
    return {PLAYER: items.policy_info[PLAYER][:, :1]} if PLAYER in items.policy_info else {}


def agent_losses(terms: dict[str, np.ndarray]) -> dict[int, float] | None:
    """The mean loss of each agent, for `Update`. None unless the batch had the result of `agents_of`."""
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
        self.by_name = {name: tf.Variable(np.asarray(array, np.float32)) for name, array in weights.items()}

    def tensors(self) -> Weights:
        return {name: variable.value() for name, variable in self.by_name.items()}

    def arrays(self) -> Weights:
        return {name: np.asarray(tensor.numpy()) for name, tensor in self.tensors().items()}

    def move_towards(self, goal: Weights, rate: Array) -> None:
        """Goes the share `rate` of the way, as a target network does."""
        for name, variable in self.by_name.items():
            gap = variable.value() - goal[name]
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gap)

    def rescale(self, layer: str, factor: float, shift: float) -> None:
        """Turns each output `x` of the dense `layer` into `x * factor + shift`."""
        kernel, bias = self.by_name[f"{layer}/kernel"], self.by_name[f"{layer}/bias"]
        kernel.assign(kernel * factor)
        bias.assign(bias * factor + shift)

    def state(self) -> Weights:
        return {f"{self._kind}/{name}": array for name, array in self.arrays().items()}

    def load(self, state: Weights) -> None:
        for name, variable in self.by_name.items():
            variable.assign(np.asarray(state[f"{self._kind}/{name}"], np.float32))


class Trainable(Composite):
    """Weights with their optimizer, which is Adam unless another is given. `name` tells it from a learner's others."""

    def __init__(self, name: str, weights: Weights, optimizer: Optimizer | None = None) -> None:
        trained = {key: array for key, array in weights.items() if not key.endswith(NON_TRAINABLE)}
        self.weights = Variables("weights", weights)
        self.gradients: Weights = {}  # Of the latest call of `minimize`, after clipping.
        self.compiles_shares = False  # With XLA, where several devices keep it from the whole step.
        self.threads = 1  # That each take a share of a minibatch.
        self._trained, self._optimizer = list(trained), optimizer or Adam()
        self._slots = {kind: Variables(kind, x) for kind, x in self._optimizer.initial_slots(trained, name).items()}
        self.parts = [self.weights, *self._slots.values()]

    def minimize(
        self,
        loss: Callable[[Weights, Nest], Terms],
        batch: dict[str, Nest],
        learning_rate: Array,
        mask: Array | None = None,
        max_norm: float | None = None,
    ) -> Terms:
        """Takes one step down the mean of `loss(weights, batch)["loss"]`, and returns the mean of every term.

        Terms have one value per entry of `mask`, which defaults to one per row of the batch. Those whose names start
        with `each/` are returned whole. Masked entries must be finite, and at least one must not be masked.
        """
        values = self.weights.tensors()
        trained = {name: values[name] for name in self._trained}
        mask = tf.ones(nests.leaves(batch)[0].shape[0], tf.bool) if mask is None else mask
        # Over the whole batch, so that a device's share counts by its unmasked rows.
        count = tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32)), 1.0)
        constraints: dict[str, Callable[[Array], Array]] = {}

        def differentiate(share: Nest) -> tuple[Nest, Terms]:
            rows, rows_mask = share
            weights, fraction = TrainingWeights(values), rows_mask.shape[0] / mask.shape[0]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(trained)
                terms = loss(weights, rows)
                each = with_prefix(terms, "each/") | _by_agent(terms["loss"], rows, rows_mask)
                means = {name: masked_sum(term, rows_mask) / count for name, term in terms.items() if name not in each}
                for penalty in weights.penalties.values():
                    means["loss"] += fraction * penalty
            constraints.update(weights.constraints)
            gradients = tape.gradient(means["loss"], trained, unconnected_gradients="zero")
            dense = {name: tf.convert_to_tensor(x) for name, x in gradients.items()}  # An embedding's is sparse.
            return (means, dense, {name: fraction * value for name, value in weights.moved.items()}), each

        shared = visible_devices().split(differentiate, (batch, mask), self.compiles_shares, self.threads)
        (means, gradients, moved), each = shared
        if max_norm is not None:
            scale = max_norm / tf.maximum(tf.linalg.global_norm(list(gradients.values())), max_norm)
            gradients = {name: scale * gradient for name, gradient in gradients.items()}
        self.gradients = gradients
        slots = {kind: variables.by_name for kind, variables in self._slots.items()}
        variables = self.weights.by_name
        for name, value in moved.items():  # First, since a layer may assign to a weight that is trained too.
            variables[name].assign(value, read_value=False)
        self._optimizer.apply(variables, slots, gradients, learning_rate)
        for name, constraint in constraints.items():
            variables[name].assign(constraint(variables[name].value()), read_value=False)
        return means | each


def _by_agent(losses: Array, rows: dict[str, Nest], mask: Array) -> Terms:
    """What `agent_losses` reads: each entry's loss, and its agent, or -1 if it is masked."""
    if PLAYER not in rows:
        return {}
    agents = tf.cast(tf.reshape(rows[PLAYER], (-1, 1)), tf.float32)
    agents = tf.where(tf.reshape(mask, (mask.shape[0], -1)), agents, -1.0)
    return {"each/agent": tf.reshape(agents, [-1]), "each/loss": losses}
