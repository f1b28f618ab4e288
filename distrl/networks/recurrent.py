"""Recurrent cores: the part of a network that carries a state from one step to the next."""

import abc
import dataclasses

import numpy as np

from distrl.core.nests import Nest
from distrl.core.settings import Count, Settings
from distrl.core.types import Array, Weights
from distrl.networks.layers import initial_kernel
from distrl.networks.ops import Ops


@dataclasses.dataclass(frozen=True)
class RecurrentCore(Settings, abc.ABC):
    """A memory. Its state is a nest of `[B, size]` arrays, which are zero at an episode's start.

    Attributes:
        size: The size of its output.
    """

    size: Count = 128

    @abc.abstractmethod
    def input_size(self) -> int:
        """A linear layer brings the features to this size. In training, it does so for all steps at once."""

    @abc.abstractmethod
    def state_sizes(self) -> Nest:
        """A size, or a dict or tuple of sizes."""

    @abc.abstractmethod
    def initial_weights(self, rng: np.random.Generator) -> Weights: ...

    @abc.abstractmethod
    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        """inputs [B, input_size] -> the next state."""

    @abc.abstractmethod
    def output(self, state: Nest) -> Array:
        """`[B, size]`"""


@dataclasses.dataclass(frozen=True)
class LSTM(RecurrentCore):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Its state is the output and the cell, side by side."""

    def input_size(self) -> int:
        return 4 * self.size

    def state_sizes(self) -> Nest:
        return 2 * self.size

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {"recurrent": initial_kernel(rng, self.size, 4 * self.size, 1.0)}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        output, cell = ops.split(state, 2)
        write, keep, read, candidate = ops.split(inputs + output @ weights["recurrent"], 4)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        return ops.concat([ops.sigmoid(read) * ops.tanh(cell), cell])

    def output(self, state: Nest) -> Array:
        return state[:, : self.size]


@dataclasses.dataclass(frozen=True)
class GRU(RecurrentCore):
    """A gated recurrent unit (Cho et al., 2014), with the reset gate after the product. Its state is its output."""

    def input_size(self) -> int:
        return 3 * self.size

    def state_sizes(self) -> Nest:
        return self.size

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {"recurrent": initial_kernel(rng, self.size, 3 * self.size, 1.0)}

    def step(self, ops: Ops, weights: Weights, inputs: Array, state: Nest) -> Nest:
        keep_input, reset_input, candidate_input = ops.split(inputs, 3)
        keep_state, reset_state, candidate_state = ops.split(state @ weights["recurrent"], 3)
        keep = ops.sigmoid(keep_input + keep_state)
        candidate = ops.tanh(candidate_input + ops.sigmoid(reset_input + reset_state) * candidate_state)
        return keep * state + (1 - keep) * candidate

    def output(self, state: Nest) -> Array:
        return state
