"""What an algorithm provides: its replay needs, a policy, and a learner that does no I/O."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.settings import Settings
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, PolicyStep, Trajectory, Weights

Cut = Literal["pack", "pad", "episode"]
Overflow = Literal["error", "split", "drop"]  # What becomes of an episode that is longer than an item.


class Pool(NamedTuple):
    """One of the tables that a batch is drawn from, with its share of the batch and its size, in items."""

    kind: Literal["queue", "uniform", "prioritized", "recent", "fresh"]
    batch: int
    capacity: int

    @property
    def is_served_once(self) -> bool:
        return self.kind in ("queue", "fresh")


@dataclasses.dataclass(frozen=True)
class Limiter:
    """How collectors and the learner wait for each other. Sizes count items.

    Attributes:
        kind: A `'queue'` serves each item once. A `'ratio'` holds `samples_per_insert`. With `'dataset'`, the learner
            reads `Experiment.dataset`, and nothing is collected.
        samples_per_insert: For a ratio: how often an item is sampled, on average.
        min_size: For a ratio: how many items are inserted before the first is sampled.
        slack: For a ratio: how far inserts may run ahead of it.
        drops: For a queue: when it is full, the oldest item goes, and no collector waits.
        is_elastic: For a queue: to keep the lag down, collectors may use fewer envs, and batches may double.
    """

    kind: Literal["queue", "ratio", "dataset"] = "queue"
    samples_per_insert: float = 1.0
    min_size: int = 1
    slack: int = 2
    drops: bool = False
    is_elastic: bool = False


@dataclasses.dataclass(frozen=True)
class Mixture:
    """How many items of a batch come from each source. The rest are sampled uniformly.

    Attributes:
        prioritized: Items that are sampled by priority.
        priority_exponent: The power that priorities are raised to.
        recent: Items that are sampled from the newest `recent_capacity`.
        recent_capacity: How many items count as recent.
        demonstrations: Items from `Experiment.dataset`, and of overridden steps. They come last in the batch.
    """

    prioritized: int = 0
    priority_exponent: float = 1.0
    recent: int = 0
    recent_capacity: int = 1
    demonstrations: int = 0


@dataclasses.dataclass(frozen=True)
class ReplaySpec:
    """How steps become items, and how items reach the learner.

    Attributes:
        observer: Whether a window runs on into the next episode (`'pack'`), is padded at an episode's end (`'pad'`), or
            is a whole `'episode'`.
        length: Env steps in an item.
        batch: Items in one call of the learner's `update`.
        capacity: Items that the table holds.
        limiter: How collectors and the learner wait for each other.
        mixture: Where the items of a batch come from.
        stride: Env steps from the start of one window to that of the next. None is `length`.
        on_overflow: What happens to a whole episode that is longer than `length`.
        fresh: With a ratio, this many of the newest items can wait to be served once, ahead of any sample.
        hindsight: How many other goals collectors store with each step.
        held_out: The capacity of the table that eval fills. 0 is no such table.
    """

    observer: Cut
    length: int
    batch: int
    capacity: int
    limiter: Limiter = Limiter()
    mixture: Mixture = Mixture()
    stride: int | None = None
    on_overflow: Overflow = "error"
    fresh: int = 0
    hindsight: int = 0
    held_out: int = 0

    @classmethod
    def queue(
        cls, length: int, batch: int, num_envs: int, observer: Cut = "pack", on_overflow: Overflow = "error"
    ) -> "ReplaySpec":
        """Returns the spec of an on-policy learner: a queue that holds just less than a batch.

        The round that completes a batch does not fit, so its collector waits. That keeps the lag at one version, while
        collecting and training still overlap. All but one item of that round fit, since the server is slow to hand
        items over one at a time.
        """
        whole_rounds = batch // num_envs * num_envs
        return cls(observer, length, batch, capacity=max(1, whole_rounds - 1), on_overflow=on_overflow)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ReplaySpec":
        """Returns the spec for which `dataclasses.asdict` gave `fields`."""
        return cls(**fields | {"limiter": Limiter(**fields["limiter"]), "mixture": Mixture(**fields["mixture"])})

    def with_limiter(self, **fields: Any) -> "ReplaySpec":
        """Returns a copy whose limiter has other values for `fields`."""
        return dataclasses.replace(self, limiter=dataclasses.replace(self.limiter, **fields))

    def holding_out(self, steps: int) -> "ReplaySpec":
        """Returns a copy with a held-out table for so many env steps."""
        return dataclasses.replace(self, held_out=math.ceil(steps / self.steps_per_item))

    @property
    def pools(self) -> list[Pool]:
        """The tables that every item goes into. The first has the limiter, and fresh items replace its samples."""
        if self.is_offline:
            return [Pool("uniform", self.batch, 1)]  # It stays empty.
        pools = [
            Pool("queue" if self.is_queue else "uniform", self.uniform, self.capacity),
            Pool("prioritized", self.mixture.prioritized, self.capacity),
            Pool("recent", self.mixture.recent, self.mixture.recent_capacity),
        ]
        fresh = [Pool("fresh", 0, self.fresh)] if self.fresh and not self.is_queue else []
        return [pool for pool in pools if pool.batch] + fresh

    @property
    def is_queue(self) -> bool:
        return self.limiter.kind == "queue"

    @property
    def is_offline(self) -> bool:
        return self.limiter.kind == "dataset"

    @property
    def steps_per_item(self) -> int:
        """The env steps of an item that the one before it does not have."""
        return self.stride or self.length

    @property
    def uniform(self) -> int:
        """How many items of a batch are sampled uniformly."""
        return self.batch - self.mixture.prioritized - self.mixture.recent - self.mixture.demonstrations

    @property
    def from_dataset(self) -> int:
        """How many items of a batch come from `Experiment.dataset`."""
        return self.batch if self.is_offline else self.mixture.demonstrations


@dataclasses.dataclass
class Clock:
    """Counts how far one policy's training has come."""

    env_steps: int = 0
    train_steps: int = 0  # Optimizer updates.
    version: int = 0  # Publications of the weights.
    generation: int = 0  # New each time that the weights start from somewhere else: a start, a clone or a reset.


class Update(NamedTuple):
    """What one call of a learner's `update` did."""

    losses: np.ndarray  # One for each optimizer update. Empty if the batch had nothing to learn from.
    metrics: dict[str, float]
    priorities: np.ndarray | None = None  # One for each item, or NaN where it was not trained on.
    agent_losses: dict[int, float] | None = None  # By `policy_info["agent"]`, if the items have that.


class Policy(Protocol):
    """Chooses actions, as pure functions of named weights.

    `ops` is a `distrl.networks.Ops`, and arrays have one batch axis.
    Weights whose names start with `critic` stay with the learner, so `act` must not use them.

    Two methods are optional. `probabilities(ops, weights, observation, state)` returns what
    `Distribution.probabilities` does. `after_action(ops, state, action)` is for a state that holds the last action.
    """

    spaces: Spaces
    needs_tensorflow: bool

    def initial_weights(self, rng: np.random.Generator) -> Weights: ...

    def initial_state(self, batch: int) -> Nest: ...

    def act(self, ops: Any, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep: ...

    def value(self, ops: Any, weights: Weights, observation: Nest, state: Nest) -> Array: ...


class AlgorithmLearner(Protocol):
    """Holds a policy's weights, and updates them from batches. It does no I/O: the learner role does that."""

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        """Trains on `[batch, length + 1]` rows.

        With prioritized replay, `chances` says how much likelier each item was than under uniform sampling.
        """

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        """Returns the policy's weights as they stand."""

    def state(self) -> Weights:
        """Returns everything that training depends on, such as weights and the optimizer's slots."""

    def load(self, state: Weights) -> None:
        """Goes on from what `state` has returned."""


@runtime_checkable
class ShowsGradients(Protocol):
    """A learner that has this gets histograms of its gradients as well as of its weights."""

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        """Returns the gradients of `update`'s first step by weight, or none if it would take none. Changes nothing."""


@runtime_checkable
class ShowsRollouts(Protocol):
    """A learner with a model of the env. What it predicts goes to TensorBoard each `eval_period`."""

    def rollouts(self, items: Trajectory) -> dict[str, np.ndarray]:
        """Returns single numbers, and videos as bytes `[frames, height, width, 3]`, by tag. Changes nothing."""


@dataclasses.dataclass(frozen=True)
class Algorithm(Settings, abc.ABC):
    """The settings of an algorithm, which make its parts. Subclass it as a frozen dataclass."""

    keeps_constraints: ClassVar[bool] = False  # Whether it trains under `Experiment.constraints`.
    needs_rewards: ClassVar[bool] = True  # If not, a table may lack rewards and episodes.

    @property
    def needs_torch(self) -> bool:
        """Whether it trains only on torch. A subclass whose own code calls torch has the line `needs_torch = True`."""
        return False

    @abc.abstractmethod
    def replay(self, num_envs: int) -> ReplaySpec:
        """Returns how steps become items and batches. `num_envs` is the size of one collector's batch."""

    @abc.abstractmethod
    def policy(self, spaces: Spaces) -> Policy:
        """Returns the policy for one agent's spaces. Raises `ConfigError` for spaces that it cannot handle."""

    @abc.abstractmethod
    def learner(self, policy: Any, seed: int) -> AlgorithmLearner:
        """Returns a learner with fresh weights. `policy` is what the method of that name returned."""

    @abc.abstractmethod
    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        """Returns the values that may change during a run. They are inputs, so a change costs no retrace."""

    def with_values(self, values: dict[str, Any]) -> "Algorithm":
        """Returns a copy with other values for some settings."""
        return dataclasses.replace(self, **values)

    def for_collector(self, weights: Weights, task: int) -> Weights:
        """Returns the published weights as collector number `task` should use them."""
        return weights


def acting_weights(weights: Weights) -> Weights:
    """Returns the weights that a policy's `act` may use."""
    return {name: array for name, array in weights.items() if not name.startswith("critic")}


def framework_of(policy: Policy) -> str | None:
    """Returns the backend that a policy needs even to act, or None if NumPy will do."""
    if policy.needs_tensorflow:
        return "tensorflow"
    return "torch" if getattr(policy, "needs_torch", False) else None


def acting_spaces(policy: Policy) -> Spaces:
    """Returns a policy's spaces without the fields that only its critic gets."""
    return getattr(policy, "acting_spaces", policy.spaces)


def to_env(ops: Any, action_spec: Nest, action: Nest) -> Nest:
    """Returns a sampled action as the env takes it. A sampled choice counts from 0, and a number from -1 to 1."""

    def convert(spec: Spec, leaf: Array) -> Array:
        if spec.categorical:
            return ops.cast(leaf, spec.dtype) + ops.constant(spec.low)
        factor, offset = spec.unit_scale
        scaled = leaf * ops.constant(factor) + ops.constant(offset)
        if spec.dtype.kind != "f":
            scaled = ops.where(scaled < 0, scaled - 0.5, scaled + 0.5)  # The cast then rounds to nearest.
            scaled = ops.minimum(ops.maximum(scaled, np.float32(spec.low)), np.float32(spec.high))
            return ops.cast(scaled >= 1 if spec.dtype == bool else scaled, spec.dtype)
        return ops.minimum(ops.maximum(ops.cast(scaled, spec.dtype), spec.low), spec.high)

    return nests.map_leaves(convert, action_spec, action)
