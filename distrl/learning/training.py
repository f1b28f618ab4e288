"""What a learner's `step` is built from: weights with their optimizer, and helpers for nests of tensors."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from distrl.backends import current_backend
from distrl.backends.protocol import Terms, TrainingWeights
from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.types import FROZEN, NON_TRAINABLE, PLAYER, Array, Trajectory, Weights
from distrl.learning.optimizers import Adam, Optimizer

EACH = "each/"  # Starts the name of a term that is returned for each entry, and not as a mean.


def gather(nest: Nest, index: Array) -> Nest:
    """Returns the rows at `index [...]` of each tensor `[N, ...]` in `nest`."""
    ops = current_backend().ops
    return nests.map_leaves(lambda leaf: ops.gather(leaf, index), nest)


def flatten_time(nest: Nest) -> Nest:
    """Returns each tensor `[B, T, ...]` in `nest` as `[B * T, ...]`."""
    ops = current_backend().ops
    return nests.map_leaves(lambda leaf: ops.reshape(leaf, (-1, *leaf.shape[2:])), nest)


def scan(step: Callable[[Nest, Nest], tuple[Nest, Nest]], state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
    """Calls `state, output = step(state, row)` for each row of the tensors `inputs [T, ...]`, in one traced loop.
    Returns the last state, and the outputs `[T, ...]`.
    """
    return current_backend().ops.scan(step, state, inputs)


def with_prefix(weights: Weights, prefix: str | tuple[str, ...]) -> Weights:
    """Returns those of `weights` whose names start with `prefix`, or with one of several."""
    return {name: array for name, array in weights.items() if name.startswith(prefix)}


def averages(terms: dict[str, np.ndarray]) -> dict[str, float]:
    """Returns the mean of each of the `terms` that `run_steps` returned, as metrics. It leaves out those of `each/`."""
    return {name: float(values.mean()) for name, values in terms.items() if not name.startswith(EACH)}


def agents_of(items: Trajectory) -> dict[str, np.ndarray]:
    """Returns `{"agent": [B, 1]}`, which says whose each of `items` is, or `{}` if the env has one agent. Add it to a
    batch, and `agent_losses` then gives a loss for each agent.
    """
    return {PLAYER: items.policy_info[PLAYER][:, :1]} if PLAYER in items.policy_info else {}


def agent_losses(terms: dict[str, np.ndarray]) -> dict[int, float] | None:
    """Returns each agent's mean loss in the `terms` of `run_steps`, for `Update`. None unless it had `agents_of`."""
    if "each/agent" not in terms:
        return None
    agents = terms["each/agent"]
    return {int(agent): float(terms["each/loss"][agents == agent].mean()) for agent in np.unique(agents) if agent >= 0}


class Stateful(Protocol):
    """A part of a learner that checkpoints hold."""

    def state(self) -> Weights: ...

    def load(self, state: Weights) -> None: ...


class Composite:
    """Saves and loads its `parts` as one mapping from names to arrays."""

    parts: Sequence[Stateful]

    def state(self) -> Weights:
        """Returns the state of all parts, as named NumPy arrays, for a checkpoint."""
        return {name: array for part in self.parts for name, array in part.state().items()}

    def load(self, state: Weights) -> None:
        """Restores all parts from a `state` that `state()` returned."""
        for part in self.parts:
            part.load(state)


class Variables:
    """Weights without an optimizer, such as a target network's. They start as the arrays `weights`. Checkpoints hold
    each under `<name>/<its own name>`. `size` is the count of their numbers.
    """

    def __init__(self, name: str, weights: Weights) -> None:
        self._name = name
        self._backend = current_backend()
        self.size = sum(np.size(array) for array in weights.values())
        self.by_name = {key: self._backend.variable(np.asarray(array, np.float32)) for key, array in weights.items()}

    def tensors(self) -> Weights:
        """Returns the current values as tensors, for use inside `step`."""
        return {name: variable.value() for name, variable in self.by_name.items()}

    def arrays(self) -> Weights:
        """Returns the current values as NumPy arrays, for use outside `step`."""
        return {name: self._backend.to_numpy(tensor) for name, tensor in self.tensors().items()}

    def move_towards(self, goal: Weights, rate: Array) -> None:
        """Moves each weight the share `rate`, one number from 0 to 1, of the way to its namesake in `goal`. `goal` maps
        at least the same names to tensors of the same shapes, as `trainable.weights.tensors()` does.
        """
        names = [name for name in self.by_name if not name.endswith(FROZEN)]
        self._backend.move_towards([self.by_name[name] for name in names], [goal[name] for name in names], rate)

    def rescale(self, layer: str, factor: float, shift: float) -> None:
        """Turns each output `x` of the dense `layer`, a name such as `critic/output`, into `x * factor + shift`."""
        kernel = self.by_name[f"{layer}/kernel"]
        kernel.assign(kernel.value() * float(factor))
        bias = self.by_name[f"{layer}/bias"]
        bias.assign(bias.value() * float(factor) + float(shift))

    def state(self) -> Weights:
        """Returns the values, for a checkpoint."""
        return {f"{self._name}/{name}": array for name, array in self.arrays().items()}

    def load(self, state: Weights) -> None:
        """Restores the values from a `state` that has those of `state()`."""
        for name, variable in self.by_name.items():
            variable.assign(np.asarray(state[f"{self._name}/{name}"], np.float32))


class Trainable(Composite):
    """Weights with their `optimizer`, which is `Adam` by default. They start as the arrays `weights`. `name` tells it
    from the learner's others. The attribute `weights` has the `Variables`.
    """

    def __init__(self, name: str, weights: Weights, optimizer: Optimizer | None = None) -> None:
        trained = {key: array for key, array in weights.items() if not key.endswith(NON_TRAINABLE)}
        self.weights = Variables("weights", weights)
        self.gradients: Weights = {}  # Of the latest call of `minimize`, after clipping.
        self.compiles_shares = False  # Whether each device's share is under XLA, since the whole step cannot be.
        self.threads = 1  # How many each take a share of a minibatch.
        self._trained_names = list(trained)
        self._optimizer = optimizer or Adam()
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
        """Takes one step down the mean of `loss(weights, batch)["loss"]`, and returns the mean of every term. `batch`
        has tensors `[B, ...]`. Each term is `[N]`, with a value for each entry of the booleans `mask [B, ...]`, which
        by default has one for each row. Only the entries that it marks count. The others must be finite, and it must
        mark at least one. Terms whose names start with `each/` are returned whole. `max_norm` limits the norm of the
        whole gradient.
        """
        backend = current_backend()
        ops = backend.ops
        values = self.weights.tensors()
        if mask is None:
            mask = ops.fill(nests.leaves(batch)[0].shape[:1], True)
        # Over the whole batch, so that a device's share counts by its unmasked rows.
        count = ops.maximum(ops.total(ops.cast(mask, np.float32)), 1.0)
        constraints: dict[str, Callable[[Array], Array]] = {}

        def differentiate(share: Nest) -> tuple[Nest, Terms]:
            """Returns one share's part of the means, gradients and assigned weights, and its terms of `each/`."""
            rows, rows_mask = share
            weights = TrainingWeights(values)
            fraction = rows_mask.shape[0] / mask.shape[0]
            each: Terms = {}

            def masked_mean(term: Array) -> Array:
                # It selects, and does not multiply, so that a masked entry may hold anything.
                return ops.total(ops.where(ops.reshape(rows_mask, [-1]), term, 0.0)) / count

            def mean_terms() -> Terms:
                terms = loss(weights, rows)
                each.update(with_prefix(terms, EACH) | _by_agent(terms["loss"], rows, rows_mask))
                means = {name: masked_mean(term) for name, term in terms.items() if name not in each}
                for penalty in weights.penalties.values():
                    means["loss"] += fraction * penalty
                return means

            means, gradients = backend.gradients(mean_terms, {name: values[name] for name in self._trained_names})
            constraints.update(weights.constraints)
            return (means, gradients, {name: fraction * value for name, value in weights.assigned.items()}), each

        sums, each = backend.split(differentiate, (batch, mask), self.compiles_shares, self.threads)
        means, gradients, assigned = sums
        if max_norm is not None:
            scale = max_norm / ops.maximum(ops.global_norm(list(gradients.values())), max_norm)
            gradients = {name: scale * gradient for name, gradient in gradients.items()}
        self.gradients = gradients
        variables = self.weights.by_name
        for name, value in assigned.items():  # First, since a layer may assign to a weight that is trained too.
            variables[name].assign(value, read_value=False)
        slots = {kind: slot.by_name for kind, slot in self._slots.items()}
        self._optimizer.apply(variables, slots, gradients, learning_rate)
        for name, constraint in constraints.items():
            variables[name].assign(constraint(variables[name].value()), read_value=False)
        return means | each


def _by_agent(losses: Array, rows: dict[str, Nest], mask: Array) -> Terms:
    """Returns what `agent_losses` reads: each entry's loss, and its agent, or -1 if it is masked."""
    if PLAYER not in rows:
        return {}
    ops = current_backend().ops
    agents = ops.cast(ops.reshape(rows[PLAYER], (-1, 1)), np.float32)
    agents = ops.where(ops.reshape(mask, (mask.shape[0], -1)), agents, -1.0)
    return {"each/agent": ops.reshape(agents, [-1]), "each/loss": losses}
