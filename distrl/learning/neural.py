"""What PPO, DQN and SAC share: the settings of their networks, and normalisation."""

import abc
import copy
import dataclasses
from typing import Literal

import numpy as np

from distrl.core.algorithm import Algorithm, Clock, Update
from distrl.core.nests import Nest
from distrl.core.settings import Count
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, STATE, Array, PolicyStep, Trajectory, Weights
from distrl.learning.devices import visible_devices
from distrl.learning.fused import Fused
from distrl.learning.training import Composite, Terms, Trainable, Variables
from distrl.learning.xla import CpuXlaOps, dislodge
from distrl.networks.encoders import Encoder
from distrl.networks.layers import Activation
from distrl.networks.normalizer import Normalizer, ObservationStatistics
from distrl.networks.ops import NumpyOps, Ops, TensorFlowOps
from distrl.networks.trunk import Trunk

Numbers = float | tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Neural(Algorithm):
    """The settings that every algorithm with distrl's own networks has.

    Attributes:
        hidden_sizes: The hidden layers of each actor, critic or Q network, after the encoders.
        activation: What follows each hidden layer.
        encoders: Encoders by field, such as `{'observation/camera': @CNN()}`, in place of the defaults.
        normalize_observations: `'running'` keeps statistics of every float field. `'warmup'` measures them over the
            first `normalization_steps` steps, before any training, and then fixes them. True is `'running'`.
        normalization_steps: How many steps `'warmup'` measures.
        observation_statistics: Fixed `(mean, deviation)` by field, each a number or a flat list.
    """

    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Activation = "relu"
    encoders: dict[str, Encoder] | None = None
    normalize_observations: Literal["off", "running", "warmup"] | bool = "off"
    normalization_steps: Count = 5000
    observation_statistics: dict[str, tuple[Numbers, Numbers]] | None = None


class NeuralPolicy:
    """`act` and `value` take raw observations. Every other method takes normalised ones."""

    def __init__(self, config: Neural, spaces: Spaces, trunk_name: str, lstm_size: int | None = None) -> None:
        self.spaces = spaces
        measure = config.normalize_observations not in ("off", False)
        self.normalizer = Normalizer(spaces.observation, measure, config.observation_statistics)
        self.trunk = Trunk(trunk_name, spaces.observation, config.encoders, lstm_size)
        self.needs_tensorflow, self.is_recurrent = self.trunk.needs_tensorflow, bool(lstm_size)

    def initial_state(self, batch: int) -> Nest:
        return self.trunk.initial_state(batch)

    def features(self, ops: Ops, weights: Weights, batch: Nest) -> Array:
        """Of `batch["observation"]`: rows, or for a recurrent policy sequences as `Trunk.unroll` takes them."""
        if self.is_recurrent:
            return self.trunk.unroll(ops, weights, batch)
        return self.trunk(ops, weights, batch["observation"])[0]

    def _look(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> tuple[Array, Nest]:
        return self.trunk(ops, weights, self.normalizer(ops, weights, observation), state)

    def _step(self, action: Nest, before: Nest, after: Nest, **info: Array) -> PolicyStep:
        return PolicyStep(action, after, info | {STATE: before} if self.is_recurrent else info)


class NeuralLearner(Composite, abc.ABC):
    """Trains the `Trainable`s among its parts by one call of `_train`, and so can show its gradients."""

    def __init__(self, config: Neural, policy: NeuralPolicy, seed: int) -> None:
        self._seed, self._normalizer = seed, policy.normalizer
        limit = config.normalization_steps if config.normalize_observations == "warmup" else None
        self._statistics = ObservationStatistics(policy.normalizer, limit)

    def _rng(self, clock: Clock) -> np.random.Generator:
        """It depends on the clock alone, so a run that resumes draws what it would have drawn."""
        return np.random.default_rng((self._seed, clock.train_steps))

    def _normalized(self, items: Trajectory, valid: np.ndarray) -> Trajectory | None:
        """Takes the valid rows into the statistics. Returns None if there is nothing to train on yet."""
        self._statistics.update(items.observation, valid)
        if self._statistics.settling or not valid.any():
            return None
        return items._replace(observation=self._normalizer(NumpyOps(0), self._statistics.weights(), items.observation))

    def _fuse(self, xla: bool, unroll: int = 1) -> None:
        """Makes `_train` out of `_step`, once `parts` is complete."""
        on_cpu = xla and not visible_devices().has_gpu
        parts = [inner for part in self.parts for inner in (part.parts if isinstance(part, Trainable) else [part])]
        variables = [x for part in parts if isinstance(part, Variables) for x in part.by_name.values()]

        def step(rows: Nest, draw: Nest, hyper: Terms) -> Terms:
            if on_cpu:
                dislodge(variables, never=hyper["learning_rate"] < 0)
            return self._step(rows, draw, hyper)

        self._ops, self._train = CpuXlaOps() if on_cpu else TensorFlowOps(), Fused(step, xla, unroll)

    @abc.abstractmethod
    def _step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        """One update, as `Fused` takes it."""

    @abc.abstractmethod
    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update: ...

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        """Takes one step, reads Adam's first moment and goes back, so that the fused graph need not carry gradients."""
        trainables = [part for part in self.parts if isinstance(part, Trainable)]
        state, self._train.first_only = copy.deepcopy(self.state()), True
        try:
            for trainable in trainables:
                trainable.forget_momentum()
            if not len(self.update(items, clock, hyper, chances).losses):
                return {}
            return {name: array for trainable in trainables for name, array in trainable.only_gradient().items()}
        finally:
            self._train.first_only = False
            self.load(state)


def as_sequences(items: Trajectory) -> dict[str, Nest]:
    """What `Trunk.unroll` needs, and the actions."""
    state, first = items.policy_info[STATE][:, 0], items.step_type == FIRST
    return {"observation": items.observation, "action": items.action, "state": state, "first": first}
