"""IMPALA (Espeholt et al., 2018): collectors never wait, and V-trace corrects for the age of their weights.

With one pass over a batch in one minibatch, PPO's clipping never acts, and its update is the plain policy gradient. So
this is PPO's learner with other estimates.
"""

import dataclasses
from typing import Literal

import numpy as np

from distrl.algorithms.ppo import PPO, PPOLearner, PPOPolicy
from distrl.learning import (
    Adam,
    Clock,
    Count,
    Fraction,
    Neural,
    Optimizer,
    Positive,
    ReplaySpec,
    Schedule,
    SettingError,
    Trajectory,
    Update,
    scheduled,
    steps_of,
    v_trace,
)
from distrl.networks import Activation, RecurrentCore, Spaces

_ANY_LAG = 2**31
# Once all goes well, gradients are small and mostly noise. The usual epsilon would scale that up to full steps.
_DAMPED = Adam(epsilon=3e-4)


@dataclasses.dataclass(frozen=True)
class IMPALA(Neural):
    """Nearly on-policy, for every kind of action. It takes one update from each batch.

    Attributes:
        gamma: The discount per step.
        trace_lambda: How far targets look ahead: 0 is one step, 1 is to the end of the item.
        learning_rate: The optimizer's step size.
        entropy_weight: The weight of the entropy bonus.
        anneal: Which of the last two fall in a straight line to 0 at `max_env_steps`.
        batch_size: Env steps in a batch.
        sequence_length: Env steps in a window.
        queue_batches: How many batches the queue holds, besides a round. Beyond that, the oldest steps are dropped.
        max_importance: The limit on a step's importance weight, the paper's rho-bar.
        max_trace: The limit on its weight in the steps before it, the paper's c-bar.
        max_grad_norm: The limit on the gradient.
        value_weight: The weight of the critic's loss, which matters where it shares encoders or a recurrent core.
        recurrent_core: A memory after the encoders, such as `@LSTM()`.
        initial_std: The first standard deviation of continuous actions, whose bounds lie at -1 and 1.
        critic_only: Fields that the critic gets and the actor does not, such as `['observation/goal']`.
        optimizer: By default, Adam with an `epsilon` of 3e-4.
    """

    gamma: Fraction = 0.99
    trace_lambda: Fraction = 1.0
    learning_rate: Schedule = 1e-3
    entropy_weight: Schedule = 0.001
    anneal: tuple[Literal["learning_rate", "entropy_weight"], ...] = ("learning_rate",)
    batch_size: Count = 256
    sequence_length: Count = 32
    queue_batches: Count = 4
    max_importance: Positive = 1.0
    max_trace: Positive = 1.0
    max_grad_norm: Positive | None = 0.5
    value_weight: Positive = 0.5
    recurrent_core: RecurrentCore | None = None
    activation: Activation = "tanh"
    normalize_observations: Literal["off", "running", "warmup"] | bool = "running"
    initial_std: Positive = 0.6
    critic_only: tuple[str, ...] = ()
    optimizer: Optimizer | None = _DAMPED

    def check(self) -> None:
        if self.batch_size % self.sequence_length:
            problem = f"is {self.batch_size}, but must be a multiple of IMPALA.sequence_length, {self.sequence_length}."
            raise SettingError(self, "batch_size", problem, "sequence_length")

    def replay(self, num_envs: int) -> ReplaySpec:
        batch = self.batch_size // self.sequence_length
        capacity = self.queue_batches * batch + num_envs
        return ReplaySpec("pack", self.sequence_length, batch, capacity).with_limiter(drops=True)

    def policy(self, spaces: Spaces) -> PPOPolicy:
        return PPOPolicy(self.as_ppo(), spaces)

    def learner(self, policy: PPOPolicy, seed: int) -> "IMPALALearner":
        return IMPALALearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "trace_lambda", "learning_rate", "entropy_weight")
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)

    def as_ppo(self) -> PPO:
        """Returns the settings of PPO that take one update from each batch, at any lag."""
        shared = {field.name for field in dataclasses.fields(self)} & {field.name for field in dataclasses.fields(PPO)}
        return PPO(epochs=1, minibatches=1, max_policy_lag=_ANY_LAG, **{name: getattr(self, name) for name in shared})


class IMPALALearner(PPOLearner):
    """Trains a `PPOPolicy` by V-trace. A variation overrides the same methods as for `PPOLearner`."""

    _is_pure = True

    def __init__(self, config: IMPALA, policy: PPOPolicy, seed: int) -> None:
        super().__init__(config.as_ppo(), policy, seed)
        self._log_limits = np.log(np.array([config.max_importance, config.max_trace], np.float32))

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        update = super().update(items, clock, hyper | {"clip_range": 1.0})
        for always_zero in ("policy/kl", "policy/clipped_share"):
            update.metrics.pop(always_zero, None)
        return update

    def estimates(
        self,
        items: Trajectory,
        usable: np.ndarray,
        values: np.ndarray,
        log_prob: np.ndarray,
        acted_log_prob: np.ndarray,
        hyper: dict[str, float],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        weights, traces = (np.exp(np.minimum(log_prob - acted_log_prob, limit)) for limit in self._log_limits)
        rewards = steps_of(items, items.reward)
        discounts = steps_of(items, items.discount)
        traces = hyper["trace_lambda"] * traces
        advantage, target = v_trace(rewards, discounts, values, usable, hyper["gamma"], weights, traces)
        return advantage, target, weights

    def scaled_advantage(self, advantage: np.ndarray, usable: np.ndarray, return_std: np.ndarray) -> np.ndarray:
        """Divides by the returns' deviation. Once all goes well the batch's own is noise, and nothing clips updates."""
        return np.asarray(advantage / return_std)
