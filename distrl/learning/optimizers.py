"""Optimizers. They hold no state: a `Trainable` keeps their slots, and saves them with its weights."""

import abc
import dataclasses
import math
from typing import Annotated

import numpy as np

from distrl.backends import current_backend
from distrl.backends.protocol import Variable
from distrl.core.settings import NonNegative, Positive, Range, Settings
from distrl.core.types import Array, Weights

Decay = Annotated[float, Range("0 or more, and below 1", lambda x: 0 <= x < 1)]
Named = dict[str, Variable]

_LEAST_NORM = 1e-3  # Or an array that starts at zero could never move.


@dataclasses.dataclass(frozen=True)
class Optimizer(Settings, abc.ABC):
    """The base of an optimizer, which changes weights by their gradients. The learning rate is the algorithm's."""

    @abc.abstractmethod
    def initial_slots(self, weights: Weights, group: str) -> dict[str, Weights]:
        """Returns the first arrays that it remembers between steps, by kind and then by name, for the arrays `weights`.
        An array is under a weight's name, or under `group`, the `Trainable`'s name, if it is about all weights.
        """

    @abc.abstractmethod
    def apply(self, variables: Named, slots: dict[str, Named], gradients: Weights, learning_rate: Array) -> None:
        """Takes one step of size `learning_rate`, by calling `assign` or `assign_sub` on `variables` and `slots`.
        `variables` and `gradients` are by the weights' names. `slots` has variables in the shape of `initial_slots`.
        """


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """The optimizer of Kingma and Ba (2015).

    Attributes:
        beta_1: The decay of the gradients' running mean.
        beta_2: The decay of their running mean square.
        epsilon: Added to the root of that, before dividing by it.
    """

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: Positive = 1e-8

    def initial_slots(self, weights: Weights, group: str) -> dict[str, Weights]:
        zeros = {name: np.zeros_like(array) for name, array in weights.items()}
        return {"adam_mean": zeros, "adam_variance": zeros, "adam_decayed": {group: np.ones(2)}}

    def apply(self, variables: Named, slots: dict[str, Named], gradients: Weights, learning_rate: Array) -> None:
        first_power, second_power = _advance_powers(slots["adam_decayed"], self.beta_1, self.beta_2)
        groups = (variables, slots["adam_mean"], slots["adam_variance"])
        current_backend().apply_adam(
            [[group[name] for name in gradients] for group in groups],
            list(gradients.values()),
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            beta1_power=first_power,
            beta2_power=second_power,
        )


@dataclasses.dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Attributes:
        weight_decay: Each step shrinks kernels by this times the learning rate. Biases and scales do not decay.
    """

    weight_decay: NonNegative = 0.01

    def apply(self, variables: Named, slots: dict[str, Named], gradients: Weights, learning_rate: Array) -> None:
        for name in gradients:
            if len(variables[name].shape) > 1:
                variables[name].assign_sub(learning_rate * self.weight_decay * variables[name], read_value=False)
        super().apply(variables, slots, gradients, learning_rate)


@dataclasses.dataclass(frozen=True)
class LaProp(Optimizer):
    """Adam with its two stages swapped (Ziyin et al., 2020): it divides by the root mean square, and then averages.

    Attributes:
        beta_1: The decay of the divided gradients' running mean.
        beta_2: The decay of the gradients' running mean square.
        epsilon: Added to the root of that, before dividing by it.
        adaptive_clip: Each array's gradient has at most this times the array's own norm (Brock et al., 2021).
    """

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: Positive = 1e-20
    adaptive_clip: Positive | None = 0.3

    def initial_slots(self, weights: Weights, group: str) -> dict[str, Weights]:
        # One vector for all weights, in the order of their names, takes a third of the operations.
        zeros = {group: np.zeros(sum(map(np.size, weights.values())))}
        return {"laprop_mean": zeros, "laprop_square": zeros, "laprop_decayed": {group: np.ones(2)}}

    def apply(self, variables: Named, slots: dict[str, Named], gradients: Weights, learning_rate: Array) -> None:
        first_power, second_power = _advance_powers(slots["laprop_decayed"], self.beta_1, self.beta_2)
        (mean,) = slots["laprop_mean"].values()
        (square,) = slots["laprop_square"].values()
        ops = current_backend().ops
        weights = [variables[name] for name in sorted(gradients)]
        parts = [gradients[name] for name in sorted(gradients)]
        if self.adaptive_clip:
            limits = self.adaptive_clip * ops.maximum(ops.norms(weights), _LEAST_NORM)
            factors = ops.unstack(limits / ops.maximum(ops.norms(parts), limits))
            parts = [part * factor for part, factor in zip(parts, factors, strict=True)]
        gradient = ops.concat_along([ops.reshape(part, [-1]) for part in parts], 0)
        new_square = self.beta_2 * square + (1 - self.beta_2) * ops.square(gradient)
        # The root is never below this bound, unless the square of a tiny gradient has been flushed to zero.
        root = ops.maximum(ops.sqrt(new_square / (1 - second_power)), (1 - self.beta_2) ** 0.5 * ops.abs(gradient))
        new_mean = self.beta_1 * mean + (1 - self.beta_1) * gradient / (root + self.epsilon)
        square.assign(new_square, read_value=False)
        mean.assign(new_mean, read_value=False)
        steps = ops.split_sizes(learning_rate / (1 - first_power) * new_mean, [math.prod(x.shape) for x in weights])
        for weight, step in zip(weights, steps, strict=True):
            weight.assign_sub(ops.reshape(step, weight.shape), read_value=False)


def _advance_powers(slot: Named, *decays: float) -> list[Array]:
    """Multiplies the running products of `decays`, which stand in for a step count, and returns them."""
    ops = current_backend().ops
    (powers,) = slot.values()
    decayed = powers.value() * ops.constant(np.array(decays, np.float32))
    # Left to shrink for ever they would become denormal numbers, which are slow.
    powers.assign(ops.maximum(decayed, 1e-20))
    return ops.unstack(decayed)
