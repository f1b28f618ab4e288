"""What an algorithm provides: its replay needs, a policy, and a learner that does no I/O."""

import abc
import dataclasses
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from distrl.core.nests import Nest
from distrl.core.settings import Settings
from distrl.core.specs import Spaces
from distrl.core.types import Array, PolicyStep, Trajectory, Weights

Cut = Literal["pack", "pad", "episode"]
Overflow = Literal["error", "split", "drop"]


class Pool(NamedTuple):
    """One table that batches draw from."""

    kind: Literal["queue", "uniform", "prioritized", "recent", "fresh"]
    batch: int
    capacity: int

    @property
    def is_served_once(self) -> bool:
        return self.kind in ("queue", "fresh")


@dataclasses.dataclass(frozen=True)
class ReplaySpec:
    """How steps become items, and how items reach the learner. Sizes count items."""

    observer: Cut
    length: int  # Env steps in an item.
    batch: int  # Items in one call of `Learner.update`.
    capacity: int
    # A queue gives out each item once. A ratio holds the next field. A dataset takes the place of replay.
    limiter: Literal["queue", "ratio", "dataset"] = "queue"
    samples_per_insert: float = 1.0
    min_size: int = 1
    slack: int = 2  # How far inserts may run ahead of `samples_per_insert`.
    stride: int | None = None
    on_overflow: Overflow = "error"
    prioritized: int = 0  # Of a batch. What has no other source is uniform.
    priority_exponent: float = 1.0
    recent: int = 0
    recent_capacity: int = 1
    held_out: int = 0  # The capacity of the table that eval fills, if there is one.
    is_elastic: bool = False  # Of a queue: to keep the lag down, collectors may use fewer envs, and batches may double.
    drops: bool = False  # Of a queue: when it is full, the oldest item goes, and no collector waits.
    fresh: int = 0  # Of a ratio: this many of the newest items can wait to be served once, ahead of any sample.
    demonstrations: int = 0  # Of a ratio's batch: these come from `Experiment.dataset`, after the rest.
    hindsight: int = 0  # Collectors store this many other goals with each step.

    @classmethod
    def queue(
        cls, length: int, batch: int, num_envs: int, observer: Cut = "pack", on_overflow: Overflow = "error"
    ) -> "ReplaySpec":
        """For an on-policy learner. The round that completes a batch does not fit, so its collector waits.

        That keeps the lag at one version, while collecting and training still overlap. All but one item of that round
        fit, since the server is slow to hand items over one at a time.
        """
        return cls(observer, length, batch, max(1, batch // num_envs * num_envs - 1), on_overflow=on_overflow)

    def holding_out(self, steps: int) -> "ReplaySpec":
        return dataclasses.replace(self, held_out=-(-steps // (self.stride or self.length)))

    @property
    def pools(self) -> list[Pool]:
        """Every item goes into each. The first one has the rate limiter, and gives up its places to fresh items."""
        if self.is_offline:
            return [Pool("uniform", self.batch, 1)]  # It stays empty.
        pools = [
            Pool("queue" if self.is_queue else "uniform", self.uniform, self.capacity),
            Pool("prioritized", self.prioritized, self.capacity),
            Pool("recent", self.recent, self.recent_capacity),
        ]
        fresh = [Pool("fresh", 0, self.fresh)] if self.fresh and not self.is_queue else []
        return [pool for pool in pools if pool.batch] + fresh

    @property
    def is_queue(self) -> bool:
        return self.limiter == "queue"

    @property
    def is_offline(self) -> bool:
        return self.limiter == "dataset"

    @property
    def uniform(self) -> int:
        return self.batch - self.prioritized - self.recent - self.demonstrations

    @property
    def from_dataset(self) -> int:
        """Of a batch."""
        return self.batch if self.is_offline else self.demonstrations


@dataclasses.dataclass
class Clock:
    """Where one policy's training stands."""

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
    """Pure functions of named weights. `ops` is a `networks.ops.Ops`, and arrays have one batch axis.

    Weights whose names start with `critic` stay with the learner, so `act` must not use them.
    """

    spaces: Spaces
    needs_tensorflow: bool

    def initial_weights(self, rng: np.random.Generator) -> Weights: ...

    def initial_state(self, batch: int) -> Nest: ...

    def act(self, ops: Any, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep: ...

    def value(self, ops: Any, weights: Weights, observation: Nest, state: Nest) -> Array: ...


class Learner(Protocol):
    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        """Trains on `[batch, length + 1]` rows.

        With prioritized replay, `chances` says how much likelier each item was than under uniform sampling.
        """

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        """The policy's weights as they stand."""

    def state(self) -> Weights:
        """Everything that training depends on."""

    def load(self, state: Weights) -> None: ...


@runtime_checkable
class ShowsGradients(Protocol):
    """A learner that has this gets histograms of its gradients as well as of its weights."""

    def gradients(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Weights:
        """Those of the first step that `update` would take, by weight. Empty if it would take none. Changes nothing."""


@runtime_checkable
class ShowsRollouts(Protocol):
    """A learner with a model of the env. What it predicts goes to TensorBoard each `eval_period`."""

    def rollouts(self, items: Trajectory) -> dict[str, np.ndarray]:
        """By tag, single numbers, and videos as bytes `[frames, height, width, 3]`. Changes nothing."""


@dataclasses.dataclass(frozen=True)
class Algorithm(Settings, abc.ABC):
    """The settings of an algorithm, which make its parts. Subclass it as a frozen dataclass."""

    @abc.abstractmethod
    def replay(self, num_envs: int) -> ReplaySpec:
        """`num_envs` is the size of one collector's batch."""

    @abc.abstractmethod
    def policy(self, spaces: Spaces) -> Policy:
        """Raises `ConfigError` for spaces that it cannot handle."""

    @abc.abstractmethod
    def learner(self, policy: Any, seed: int) -> Learner:
        """`policy` is what the method of that name returned."""

    @abc.abstractmethod
    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        """The values that may change during a run. The learner takes them as inputs, so a change costs no retrace."""

    def with_values(self, values: dict[str, Any]) -> "Algorithm":
        return dataclasses.replace(self, **values)

    def for_collector(self, weights: Weights, task: int) -> Weights:
        """The published weights as one collector should use them."""
        return weights
