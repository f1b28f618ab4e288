"""The bases of an algorithm with distrl's own networks: its settings, its policy and its learner."""

import abc
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, Update
from distrl.core.errors import ConfigError
from distrl.core.fields import fields_of, without
from distrl.core.nests import Nest
from distrl.core.settings import Count, name_of
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, MASK_KEY, STATE, Array, PolicyStep, Trajectory, Weights
from distrl.learning.devices import visible_devices
from distrl.learning.fused import Fused
from distrl.learning.optimizers import Optimizer
from distrl.learning.precision import training_ops
from distrl.learning.training import Composite, Stateful, Terms, Trainable, Variables, with_prefix
from distrl.learning.xla import dislodge
from distrl.networks.compiled import start_xla_quietly
from distrl.networks.encoders import Encoder
from distrl.networks.layers import Activation
from distrl.networks.normalizer import Normalizer, ObservationStatistics
from distrl.networks.ops import NumpyOps, Ops
from distrl.networks.recurrent import RecurrentCore
from distrl.networks.trunk import Trunk, fields_named

_GRADIENT = "each/gradient/"

Numbers = float | tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Neural(Algorithm):
    """The settings that every algorithm with distrl's own networks has.

    Attributes:
        hidden_sizes: The hidden layers of each actor, critic or Q network, after the encoders.
        activation: What follows each hidden layer.
        encoders: Encoders by field, such as `{'observation/camera': @CNN()}`, in place of the defaults.
        normalize_observations: `'running'` keeps statistics of every `Box`, except pixels and whole numbers with an
            encoder of their own. `'warmup'` measures them over the first `normalization_steps` steps, before any
            training, and then fixes them. True is `'running'`.
        normalization_steps: How many steps `'warmup'` measures.
        observation_statistics: Fixed `(mean, deviation)` by field, each a number or a flat list.
        optimizer: Such as `@AdamW()`. None is Adam; for PPO, with an `epsilon` of 1e-5.
    """

    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Activation = "relu"
    encoders: dict[str, Encoder] | None = None
    normalize_observations: Literal["off", "running", "warmup"] | bool = "off"
    normalization_steps: Count = 5000
    observation_statistics: dict[str, tuple[Numbers, Numbers]] | None = None
    optimizer: Optimizer | None = None


class NeuralPolicy(abc.ABC):
    """A normaliser and a trunk, followed by the `layers` that a subclass sets. Only `look` takes raw observations.

    The trunk leaves out the fields that `critic_only` names, whose paths are then in `hidden`.
    """

    layers: Sequence[Any] = ()  # Each has `initial_weights(rng)`.

    def __init__(
        self,
        config: Neural,
        spaces: Spaces,
        trunk_name: str = "trunk",
        core: RecurrentCore | None = None,
        critic_only: Sequence[str] = (),
    ) -> None:
        paths, setting = fields_of(spaces.observation).keys(), f"{name_of(config)}.critic_only"
        self.hidden = {path for pattern in critic_only for path in fields_named(pattern, paths, f"{setting} names")}
        if self.hidden == paths or any(path.split("/")[1:2] == [MASK_KEY] for path in self.hidden):
            raise ConfigError(
                f"{setting} takes {', '.join(sorted(self.hidden))} from the actor, which needs some field, and any "
                f"{MASK_KEY}. Name fewer fields of a Dict observation."
            )
        self.spaces = spaces
        self.acting_spaces = dataclasses.replace(spaces, observation=without(spaces.observation, self.hidden))
        measure = config.normalize_observations not in ("off", False)
        self.normalizer = Normalizer(spaces.observation, measure, config.observation_statistics, config.encoders)
        self.trunk = Trunk(trunk_name, spaces.observation, config.encoders, core, only=paths - self.hidden)
        self.needs_tensorflow, self.is_recurrent = self.trunk.needs_tensorflow, core is not None

    @property
    def is_heavy(self) -> bool:
        """Whether it has convolutions or the like, which a learner gives more threads and keeps from XLA on a CPU."""
        return self.needs_tensorflow or any(isinstance(x, Trunk) and x.is_heavy for x in (self.trunk, *self.layers))

    @abc.abstractmethod
    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep: ...

    @abc.abstractmethod
    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array: ...

    def network_weights(self, rng: np.random.Generator) -> Weights:
        """The first values of the weights that a learner trains."""
        return {name: array for part in (*self.layers, self.trunk) for name, array in part.initial_weights(rng).items()}

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Those, and every other array that the learner publishes."""
        return self.network_weights(rng) | self.normalizer.initial_weights()

    def initial_state(self, batch: int) -> Nest:
        return self.trunk.initial_state(batch)

    def look(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> tuple[Array, Nest]:
        """For acting: the features of one step, and the next state."""
        return self.trunk(ops, weights, self.normalizer(ops, weights, observation), state)

    def features(self, ops: Ops, weights: Weights, batch: Nest) -> Array:
        """For training: those of the rows in `batch["observation"]`, or if it is recurrent, of `as_sequences`."""
        if self.is_recurrent:
            return self.trunk.unroll(ops, weights, batch)
        return self.trunk(ops, weights, batch["observation"])[0]

    def policy_step(self, action: Nest, before: Nest, after: Nest, **info: Array) -> PolicyStep:
        """What `act` returns. `info` is stored with the step, and so is a recurrent policy's state `before` it."""
        return PolicyStep(action, after, info | {STATE: before} if self.is_recurrent else info)


class NeuralLearner(Composite, abc.ABC):
    """A subclass calls `assemble`, prepares rows with NumPy in `update`, and trains with TensorFlow in `step`."""

    def __init__(self, config: Neural, policy: NeuralPolicy, seed: int) -> None:
        self._seed, self._normalizer = seed, policy.normalizer
        limit = config.normalization_steps if config.normalize_observations == "warmup" else None
        self._statistics = ObservationStatistics(policy.normalizer, limit)
        self._shown: Weights | None = None  # While `gradients` runs, what it has found.

    @abc.abstractmethod
    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update: ...

    @abc.abstractmethod
    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        """One optimizer update, which returns its metrics. It is traced once."""

    def assemble(self, *parts: Stateful, xla: bool = False, unroll: int = 1, threads: int = 1) -> None:
        """`parts` is all that training depends on. Each has `state()` and `load(state)`, as a `Trainable` does.

        Under XLA on a CPU, `threads` take a share of each minibatch. That pays if an update takes milliseconds.
        """
        self.parts = [*parts, self._statistics]
        self._trainables = [part for part in parts if isinstance(part, Trainable)]
        stores = [*parts, *(inner for trainable in self._trainables for inner in trainable.parts)]
        variables = [x for store in stores if isinstance(store, Variables) for x in store.by_name.values()]
        on_cpu = xla and visible_devices().count == 1 and not visible_devices().has_gpu
        threads = threads if on_cpu else 1
        if xla:
            start_xla_quietly()
        for trainable in self._trainables:
            trainable.compiles_shares, trainable.threads = xla, threads
        xla &= visible_devices().count == 1 and threads == 1

        def step(rows: Nest, draw: Nest, hyper: Terms) -> Terms:
            if on_cpu and xla:
                dislodge(variables, never=hyper["learning_rate"] < 0)
            return self.step(rows, draw, hyper)

        def step_with_gradients(rows: Nest, draw: Nest, hyper: Terms) -> Terms:
            terms = step(rows, draw, hyper)
            return terms | {_GRADIENT + name: x for part in self._trainables for name, x in part.gradients.items()}

        self.ops = training_ops(xla_on_cpu=on_cpu)
        self._fused, self._fused_with_gradients = Fused(step, xla, unroll), Fused(step_with_gradients, xla)

    def rng(self, clock: Clock) -> np.random.Generator:
        """It depends on the clock alone, so a run that resumes draws what it would have drawn."""
        return np.random.default_rng((self._seed, clock.train_steps))

    def normalized(self, items: Trajectory, valid: np.ndarray, pace: float = 1.0) -> Trajectory | None:
        """Takes the valid rows into the statistics. Returns None if there is nothing to train on yet.

        In running statistics, each row counts as `pace` of one.
        """
        self._statistics.update(items.observation, valid, pace)
        if self._statistics.settling or not valid.any():
            return None
        observation = self._normalizer.without_wild_values(items.observation)
        with np.errstate(over="ignore"):  # A wild value may overflow before it is clipped.
            return items._replace(observation=self._normalizer(NumpyOps(0), self._statistics.weights(), observation))

    def run_steps(self, rows: Nest, hyper: dict[str, float], draws: Nest = None, count: int = 1) -> Terms:
        """Calls `step` on each of the first `count` of `draws [K, ...]`, and returns `count` values of each term.

        They all run in one call of TensorFlow. Shapes must be the same in every call.
        """
        draws = np.zeros(count, np.int32) if draws is None else draws
        if self._shown is None:
            return self._fused(rows, draws, count, hyper)
        terms = self._fused_with_gradients(rows, nests.take(draws, slice(1)), 1, hyper)
        self._shown |= {name.removeprefix(_GRADIENT): terms.pop(name)[0] for name in with_prefix(terms, _GRADIENT)}
        return terms

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        """What the policy's `initial_weights` has, as it stands now."""
        trained = {name: array for part in self._trainables for name, array in part.weights.arrays().items()}
        return trained | self._statistics.weights()

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        """Takes one step and goes back. That has a graph of its own, so that the usual one need not carry gradients."""
        state, self._shown = copy.deepcopy(self.state()), {}
        try:
            self.update(items, clock, hyper, chances)
            return self._shown
        finally:
            self._shown = None
            self.load(state)


def as_sequences(items: Trajectory) -> dict[str, Nest]:
    """What a recurrent policy's `features` needs, and the actions."""
    state, first = nests.take(items.policy_info[STATE], np.s_[:, 0]), items.step_type == FIRST
    return {"observation": items.observation, "action": items.action, "state": state, "first": first}
