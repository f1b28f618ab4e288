"""The bases of a policy and a learner with distrl's own networks."""

import abc
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from distrl.backends import current_backend
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.protocol import Ops, Terms, TrainingOps
from distrl.core import nests
from distrl.core.algorithm import Clock, Update
from distrl.core.errors import ConfigError
from distrl.core.fields import fields_of, without
from distrl.core.nests import Nest
from distrl.core.settings import name_of
from distrl.core.specs import Spaces
from distrl.core.types import MASK_KEY, STATE, Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.learning.minibatches import Transitions
from distrl.learning.rewards import RewardUnit
from distrl.learning.settings import Neural
from distrl.learning.training import Composite, Stateful, Trainable, Variables, with_prefix
from distrl.networks.actions import is_mask
from distrl.networks.layers import weights_of
from distrl.networks.normalizer import Normalizer, ObservationStatistics
from distrl.networks.recurrent import RecurrentCore
from distrl.networks.trunk import Trunk, fields_named

_GRADIENT = "each/gradient/"
# Measured on CPUs: XLA has the least cost per operation, but runs on one thread, so wide networks are slower under it.
_XLA_LIMIT = 5_000_000  # Weights times rows in a minibatch.


class NeuralPolicy(abc.ABC):
    """The base of a policy for `spaces`: a normaliser and a `trunk`, followed by the `layers` that a subclass sets.
    `config` has the encoders and the normalisation. The trunk's weights are under `trunk_name`, and `core` is its
    memory. It leaves out the fields that the patterns `critic_only` match, or that the env has for a critic alone.
    Their paths are then in `hidden`.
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
        paths = fields_of(spaces.observation).keys()
        critic_only = (*critic_only, *spaces.critic_only)
        setting = f"{name_of(config)}.critic_only"
        self.hidden = {path for pattern in critic_only for path in fields_named(pattern, paths, f"{setting} names")}
        if self.hidden == paths or any(map(is_mask, self.hidden)):
            raise ConfigError(
                f"{setting} takes {', '.join(sorted(self.hidden))} from the actor, which needs some field, and any "
                f"{MASK_KEY}. Name fewer fields of a Dict observation."
            )
        self.spaces = spaces
        self.acting_spaces = dataclasses.replace(spaces, observation=without(spaces.observation, self.hidden))
        measure = config.normalize_observations not in ("off", False)
        self.normalizer = Normalizer(spaces.observation, measure, config.observation_statistics, config.encoders)
        self.trunk = Trunk(trunk_name, spaces.observation, config.encoders, core, only=paths - self.hidden)
        self.needs_tensorflow = self.trunk.needs_tensorflow
        self.is_recurrent = core is not None

    @property
    def needs_torch(self) -> bool:
        """Whether it acts on torch, as it must with a torch module among its layers or encoders."""
        return any(getattr(x, "needs_torch", False) for x in (self.trunk, *self.layers))

    @property
    def is_heavy(self) -> bool:
        """Whether it has convolutions or the like, which a learner gives more threads and keeps from XLA on a CPU."""
        trunks = [x for x in (self.trunk, *self.layers) if isinstance(x, Trunk)]
        return self.needs_tensorflow or any(trunk.is_heavy for trunk in trunks)

    @abc.abstractmethod
    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        """Returns the actions for raw `observation [B, ...]`, and the state after `state`. Eval acts with `greedy`.

        Collectors do not get the weights whose names start with `critic`.
        """

    @abc.abstractmethod
    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        """Returns the expected return `[B]` of raw `observation [B, ...]`, given the memory's `state` before it."""

    def network_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the first values of the weights that a learner trains, drawn from `rng`."""
        return weights_of((*self.layers, self.trunk), rng)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns `network_weights(rng)`, and the first value of every other array that the learner publishes."""
        return self.network_weights(rng) | self.normalizer.initial_weights()

    def initial_state(self, batch: int) -> Nest:
        """Returns the memory's state `[batch, ...]` at an episode's start. Without a memory it is `()`."""
        return self.trunk.initial_state(batch)

    def look(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> tuple[Array, Nest]:
        """Returns the features `[B, trunk.size]` of raw `observation [B, ...]`, and the state after `state`."""
        return self.trunk(ops, weights, self.normalizer(ops, weights, observation), state)

    def features(self, ops: Ops, weights: Weights, batch: Nest) -> Array:
        """Returns the features `[N, trunk.size]` of `batch["observation"] [N, ...]`, which a learner has normalised.
        With a memory, `batch` is what `as_sequences` returns, and `N` is `B * T`.
        """
        if self.is_recurrent:
            return self.trunk.unroll(cast(TrainingOps, ops), weights, batch)
        return self.trunk(ops, weights, batch["observation"])[0]

    def policy_step(self, action: Nest, before: Nest, after: Nest, **info: Array) -> PolicyStep:
        """Returns the result of `act`, given the `action` and the memory's state `before` and `after` it. Each of
        `info [B, ...]` is stored with the step, and so is a recurrent policy's state `before`.
        """
        return PolicyStep(action, after, info | {STATE: before} if self.is_recurrent else info)


def suits_xla(policy: NeuralPolicy, weights: int, rows: int) -> bool:
    """Returns whether an update of `policy` is faster under XLA, unless `Runtime.xla` decides. `weights` counts the
    numbers that a row passes through, and `rows` those that pass through them side by side.
    """
    devices = current_backend().devices
    if devices.xla is not None:
        return devices.xla
    return devices.has_gpu or (weights * rows / devices.count <= _XLA_LIMIT and not policy.is_heavy)


class NeuralLearner(Composite, abc.ABC):
    """The base of a learner for `policy`, with the settings `config`, whose random numbers follow from `seed`.

    A subclass calls `assemble` in its constructor, prepares rows with NumPy in `update`, and trains on them in `step`.
    It has `config` and `policy` as attributes, and after `assemble` the `ops` to train with.
    """

    _is_pure = False  # Whether `step` is known to read no Python value that changes. A subclass does not inherit it.

    def __init__(self, config: Neural, policy: NeuralPolicy, seed: int) -> None:
        self.config = config
        self.policy = policy
        self._seed = seed
        self._normalizer = policy.normalizer
        limit = config.normalization_steps if config.normalize_observations == "warmup" else None
        self._statistics = ObservationStatistics(policy.normalizer, limit)
        self._found_gradients: Weights | None = None  # Only while `gradients` runs.

    @abc.abstractmethod
    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        """Trains on `items [B, L+1]`, with the values `hyper` that the algorithm's `hyperparameters` gave for `clock`.
        With prioritized replay, `chances [B]` says how much likelier each item was than under uniform sampling.
        """

    @abc.abstractmethod
    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        """Takes one optimizer step on tensors, and returns its metrics. It is traced once, so shapes must not change.
        `rows` and `hyper` are those that `run_steps` got, and `draw` is one row of its `draws`.
        """

    def training_rewards(self, items: Trajectory, valid: np.ndarray) -> np.ndarray:
        """Returns the rewards `[B, L]` to train on for `items [B, L+1]`: the env's. Override it to add a bonus. The
        observations and rewards are raw. Only the `valid [B, L]` steps count, and reported returns do not change.
        """
        return steps_of(items, items.reward)

    def assemble(self, *parts: Stateful, xla: bool = False, unroll: int = 1, threads: int = 1) -> None:
        """Registers `parts`: all that training depends on, each with `state()` and `load(state)`, for checkpoints.
        `xla` compiles the steps with XLA. On a CPU, `threads` then each take a share of a minibatch, which pays if an
        update takes milliseconds. `unroll` steps at a time may overlap.
        """
        backend = current_backend()
        self.parts = [*parts, self._statistics]
        self._trainables = [part for part in parts if isinstance(part, Trainable)]
        stores = [*parts, *(inner for trainable in self._trainables for inner in trainable.parts)]
        variables = [x for store in stores if isinstance(store, Variables) for x in store.by_name.values()]
        has_one_device = backend.devices.count == 1
        xla_on_cpu = xla and has_one_device and not backend.devices.has_gpu
        threads = threads if xla_on_cpu else 1
        compiles_whole_step = xla and has_one_device and threads == 1
        if xla:
            backend.prepare_xla()
        for trainable in self._trainables:
            trainable.compiles_shares = xla
            trainable.threads = threads

        def step(rows: Nest, draw: Nest, hyper: Terms) -> Terms:
            if xla_on_cpu and compiles_whole_step:
                backend.relocate(variables, never=hyper["learning_rate"] < 0)
            return self.step(rows, draw, hyper)

        def step_with_gradients(rows: Nest, draw: Nest, hyper: Terms) -> Terms:
            terms = step(rows, draw, hyper)
            return terms | {_GRADIENT + name: x for part in self._trainables for name, x in part.gradients.items()}

        self.ops = backend.training_ops(xla_on_cpu)
        is_pure = vars(type(self)).get("_is_pure", False) and not self.policy.needs_torch
        self._fused = backend.fuse(step, compiles_whole_step, unroll, is_pure)
        # This has a graph of its own, so that the usual one need not return gradients.
        self._fused_with_gradients = backend.fuse(step_with_gradients, compiles_whole_step)

    def rng(self, clock: Clock) -> np.random.Generator:
        """Returns a generator that follows from the seed and `clock` alone, so that a resumed run draws the same."""
        return np.random.default_rng((self._seed, clock.train_steps))

    def normalized(self, items: Trajectory, valid: np.ndarray, pace: float = 1.0) -> Trajectory | None:
        """Returns `items` with normalised observations and `training_rewards`, or None if there is nothing to train on.
        It first takes the `valid [B, L]` steps into the statistics. In running ones, each counts as `pace` of one.
        """
        self._statistics.update(items.observation, valid, pace)
        if self._statistics.is_warming_up or not valid.any():
            return None
        reward = items.reward.copy()
        steps_of(items, reward)[:] = self.training_rewards(items, valid)
        observation = self._normalizer.without_wild_values(items.observation)
        with np.errstate(over="ignore"):  # A wild value may overflow before it is clipped.
            observation = self._normalizer(NumpyOps(0), self._statistics.weights(), observation)
        return items._replace(observation=observation, reward=reward)

    def run_steps(self, rows: Nest, hyper: dict[str, float], draws: Nest = None, count: int = 1) -> Terms:
        """Calls `step` for each of the first `count` of `draws [K, ...]`, and returns each term as `[count, ...]`.
        `rows` are the arrays that all steps share, and a draw is what is particular to one, such as the indices of its
        minibatch. All run in one call of the backend. Shapes, and the names in `hyper`, must be the same in every call.
        """
        draws = np.zeros(count, np.int32) if draws is None else draws
        if self._found_gradients is None:
            return self._fused(rows, draws, count, hyper)
        terms = self._fused_with_gradients(rows, nests.take(draws, slice(1)), 1, hyper)
        for name in with_prefix(terms, _GRADIENT):
            self._found_gradients[name.removeprefix(_GRADIENT)] = terms.pop(name)[0]
        return terms

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        """Returns the weights to publish at `clock`, with the names and shapes of the policy's `initial_weights`."""
        trained = {name: array for part in self._trainables for name, array in part.weights.arrays().items()}
        return trained | self._statistics.weights()

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        """Returns the gradients, by weight, of the first step that `update` would take, and changes nothing."""
        state = copy.deepcopy(self.state())
        self._found_gradients = {}
        try:
            self.update(items, clock, hyper, chances)
            return self._found_gradients
        finally:
            self._found_gradients = None
            self.load(state)


class ReplayLearner(NeuralLearner):
    """The base of a learner that trains on minibatches from replay or from a dataset, as DQN and SAC do. A subclass
    sets `data`, which cuts the minibatches, and optionally a `reward_unit`, and lists both among its parts. `loss_name`
    is the term of `step` that counts as its loss.
    """

    loss_name: str
    data: Transitions
    reward_unit: RewardUnit | None = None

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        rng = self.rng(clock)
        valid = steps_of(items)
        prepared = self.normalized(self.data.relabelled(items, rng), valid)
        if not prepared:
            return Update(np.zeros(0), {})
        prepared = self.scaled(prepared, valid, hyper)
        self.data.keep_pace(clock)
        rows, draws, count = self.data.cut(prepared, hyper, chances, rng)
        if not count:
            return Update(np.zeros(0), {})
        terms = self.train(rows, draws, count, clock, hyper, rng)
        update = self.data.outcome(items, draws, terms, self.loss_name)
        return update._replace(metrics=self.reward_unit.reported(update.metrics)) if self.reward_unit else update

    def scaled(self, items: Trajectory, valid: np.ndarray, hyper: dict[str, float]) -> Trajectory:
        """Returns the normalised `items` with their rewards in the `reward_unit`, having measured the `valid` steps."""
        return self.reward_unit.scaled(items, valid, hyper["gamma"]) if self.reward_unit else items

    def train(
        self, rows: Nest, draws: Nest, count: int, clock: Clock, hyper: dict[str, float], rng: np.random.Generator
    ) -> Terms:
        """Calls `run_steps` with the `rows`, `draws` and `count` of `data.cut`. Override it to add noise from `rng`."""
        return self.run_steps(rows, hyper, draws, count)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return super().weights(clock, hyper) | (self.reward_unit.weights() if self.reward_unit else {})
