"""Dreamer's learner: it draws each update's noise, and keeps the slow critic and the scale of the returns."""

from typing import TYPE_CHECKING

import numpy as np

from distrl.algorithms.dreamer.losses import Losses
from distrl.algorithms.dreamer.policy import CRITIC, DreamerPolicy
from distrl.algorithms.dreamer.rollouts import Rollouts
from distrl.learning import (
    Clock,
    LaProp,
    NeuralLearner,
    RewardUnit,
    Terms,
    Trainable,
    Trajectory,
    Update,
    Variables,
    Windows,
    steps_of,
    suits_xla,
    with_prefix,
)
from distrl.networks import Nest, TensorFlowOps, Weights

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer

_PERCENTILES, _PERCENTILE_RATE = (5, 95), 0.01
_LARGEST_REWARD = 1e6  # In the unit. At the default gamma, returns of larger ones could pass the outermost bin.
_THREADS = 2  # As many as TensorFlow runs side by side in a learner.


class ReturnScale:
    """The spread of the imagined returns, which advantages are divided by. Below 1 it would only magnify noise."""

    def __init__(self) -> None:
        self._ends = np.zeros(2)

    def get(self) -> float:
        return max(1.0, float(self._ends[1] - self._ends[0]))

    def add(self, returns: np.ndarray) -> None:
        self._ends = self._ends + _PERCENTILE_RATE * (np.percentile(returns, _PERCENTILES) - self._ends)

    def state(self) -> Weights:
        return {"return_percentiles": self._ends}

    def load(self, state: Weights) -> None:
        self._ends = np.array(state["return_percentiles"])


class DreamerLearner(NeuralLearner):
    def __init__(self, config: "Dreamer", policy: DreamerPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._config, self._policy = config, policy
        weights = policy.network_weights(np.random.default_rng(seed))
        self._network = Trainable("dreamer", weights, config.optimizer or LaProp())
        self._slow_critic = Variables("target", with_prefix(weights, CRITIC))
        self._windows, self._scale = Windows(config, config.burn_in), ReturnScale()
        # Logits cannot be rescaled, so after a new unit the heads have to learn their values again.
        self._rewards = RewardUnit(lambda factor, shift: None, copes_with=_LARGEST_REWARD)
        self._rollouts = Rollouts(config, policy, TensorFlowOps())
        xla = suits_xla(policy, 0, 0)  # With a share for each thread, it does at any size.
        self.assemble(self._network, self._slow_critic, self._scale, self._rewards, xla=xla, threads=_THREADS)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return super().weights(clock, hyper) | self._rewards.weights()

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        rng, normalized = self.rng(clock), self.normalized(items, steps_of(items))
        if not normalized:
            return Update(np.zeros(0), {})
        scaled = self._rewards.scaled(normalized, steps_of(items), hyper["gamma"])
        rows, draws, count = self._windows.cut(scaled, hyper, chances, rng)
        if not count:
            return Update(np.zeros(0), {})
        warmth = np.minimum(1, (clock.train_steps + 1 + np.arange(count)) / max(1, self._config.warmup_updates))
        draws |= {"noise": self._noise(rng, *draws["item"].shape), "warmth": warmth.astype(np.float32)}
        # The scale is that of the updates before, so no share of a minibatch has to wait for the others' returns.
        terms = self.run_steps(rows, hyper | {"return_scale": self._scale.get()}, draws, count)
        for returns, mask in zip(terms["each/return"], draws["mask"], strict=True):
            self._scale.add(returns[mask.ravel()])
        update = self._windows.outcome(items, draws, terms, "loss/total")
        metrics = update.metrics | {"policy/return_scale": self._scale.get()}
        is_step = ~rows["last"][draws["item"]].ravel()  # The critic never learns the value of a terminal state.
        if is_step.any():
            metrics["policy/value"] = float(terms["each/value"].ravel()[is_step].mean())
        return update._replace(metrics=self._rewards.reported(metrics))

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        losses = Losses(self._config, self._policy, self.ops, self._slow_critic.tensors(), hyper)
        batch, rate = self._windows.minibatch(rows, draw) | draw["noise"], hyper["learning_rate"] * draw["warmth"]
        terms = self._network.minimize(losses, batch, rate, draw["mask"])
        self._slow_critic.move_towards(self._network.weights.tensors(), hyper["tau"])
        return {"loss/total": terms.pop("loss"), **terms}

    def rollouts(self, items: Trajectory) -> dict[str, np.ndarray]:
        return self._rollouts(self.weights(Clock(), {}), items)

    def _noise(self, rng: np.random.Generator, *batch: int) -> Nest:
        config, dreams = self._config, (*batch, self._config.stride, self._config.horizon)
        dream = {
            "latent": rng.random((*dreams, config.latents), np.float32),
            "action": self._policy.head.noise(rng, *dreams),
        }
        return {
            "uniform": rng.random((*batch, config.sequence_length + 1, config.latents), np.float32),
            "dream_noise": dream,
        }
