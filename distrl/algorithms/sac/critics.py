"""SAC's critics: networks that value an action by one number, or by a distribution over bins."""

import numpy as np

from distrl.algorithms.sac.actions import Choices
from distrl.learning import Trajectory, steps_of
from distrl.networks import Array, Nest, Ops, TrainingOps, Weights

BOUND = 5.0  # The bins span this far on each side of 0.
SCALE = "critic_rewards/scale"  # The weight that says how large a value of 1 is, in the unit of rewards.
LEAST_DISCOUNTING = 1e-3  # Stands in for a smaller `1 - gamma` in the size of returns.
_SPREAD = 0.75  # Of a target, in bins.


class Values:
    """Reads the outputs of a critic, which has `per_choice` of them for each of `width` choices, or for none.

    With `bins`, those are logits, which are trained towards a narrow normal distribution around the target by their
    cross-entropy (Farebrother et al., 2024).
    """

    def __init__(self, width: int, bins: int | None = None, per_choice: int = 1) -> None:
        self._width = width
        self._per_choice = bins or per_choice
        self._bins = np.linspace(-BOUND, BOUND, bins, dtype=np.float32) if bins else None
        self.size = max(1, width) * self._per_choice

    def weighted(self, ops: Ops, outputs: Array, choices: Choices | None) -> Array:
        """Returns the sum `[N, per_choice]` of each choice's `outputs`, weighted by its share."""
        if choices is None:
            return outputs
        by_choice = ops.reshape(outputs, (-1, self._width, self._per_choice))
        return ops.sum(ops.transpose(by_choice, (0, 2, 1)) * choices.shares[:, None])

    def mean(self, ops: Ops, outputs: Array) -> Array:
        """Returns the expected value `[N, max(1, width)]` of each choice."""
        if self._bins is None:
            return outputs
        logits = ops.reshape(outputs, (-1, self._per_choice))
        return ops.reshape(ops.sum(ops.softmax(logits) * ops.constant(self._bins)), (-1, max(1, self._width)))

    def losses(self, ops: TrainingOps, outputs: list[Array], choices: Choices | None, target: Array) -> Nest:
        """Returns the sum `[N]` of several critics' losses for the choices taken, and each one's values `[N]`."""
        taken = [self.weighted(ops, one, choices) for one in outputs]
        if self._bins is None:
            values = [ops.reshape(one, (-1,)) for one in taken]
            return 0.5 * ops.add_n([ops.square(value - target) for value in values]), values
        bins = ops.constant(self._bins)
        distances = (ops.clip(target, -BOUND, BOUND)[:, None] - bins) / float(_SPREAD * (self._bins[1] - self._bins[0]))
        wanted = ops.softmax(-0.5 * ops.square(distances))
        log_probs = [ops.log_softmax(one) for one in taken]
        values = [ops.stop_gradient(ops.sum(ops.exp(one) * bins)) for one in log_probs]
        return -ops.sum(wanted * ops.add_n(log_probs)), values


class ReturnScale:
    """Finds the factor by which rewards must be divided for their returns to fit the bins. It only ever grows."""

    def __init__(self) -> None:
        self._largest = 0.0

    def get(self) -> float:
        return self._largest / BOUND or 1.0

    def add(self, items: Trajectory, gamma: float) -> None:
        """Takes in the rewards of `items`. A return is taken to be a window's rewards, repeated for ever."""
        valid = steps_of(items)
        weights = valid * gamma ** (np.cumsum(valid, 1) - 1.0).clip(0)
        sums = np.abs((weights * np.where(valid, steps_of(items, items.reward), 0)).sum(1))
        steps = max(valid.sum(1).max(), 1)
        repeats = 1 / max(1 - gamma**steps, LEAST_DISCOUNTING * steps)
        self._largest = max(self._largest, float(sums.max()) * repeats)

    def state(self) -> Weights:
        return {"returns/largest": np.array(self._largest)}

    def load(self, state: Weights) -> None:
        self._largest = float(state["returns/largest"])
