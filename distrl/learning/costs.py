"""What a learner needs for `Experiment.constraints`: the costs in a unit of their size, and their multipliers."""

import numpy as np

from distrl.core.types import COSTS, Array, Trajectory, Weights, steps_of
from distrl.networks.normalizer import RunningMoments

MULTIPLIER = "multiplier/"  # Followed by a cost's name, in `hyper`.


class Costs:
    """Measures the `K` costs whose `names` are `spaces.costs`. It must be a learner's part, unless `K` is 0."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._moments = RunningMoments("costs", (len(names),))

    def scaled(self, items: Trajectory) -> Trajectory:
        """Takes in the costs of `items`, and returns `items` with each cost divided by its root mean square so far."""
        costs = items.policy_info[COSTS]
        self._moments.update(steps_of(items, costs["amount"])[steps_of(items) & steps_of(items, costs["known"])])
        size = np.sqrt(self._moments.variance + self._moments.mean**2)
        amount = (costs["amount"] / np.where(size > 0, size, 1)).astype(np.float32)
        return items._replace(policy_info=items.policy_info | {COSTS: costs | {"amount": amount}})

    def multipliers(self, hyper: dict[str, Array]) -> list[Array]:
        """Returns the weight of each cost against the reward, where both are of unit size, from a learner's `hyper`."""
        return [hyper[MULTIPLIER + name] for name in self.names]

    @staticmethod
    def of_steps(items: Trajectory) -> np.ndarray:
        """Returns the costs `[K, B, L]` of the steps of `items`."""
        return np.moveaxis(steps_of(items, items.policy_info[COSTS]["amount"]), -1, 0)

    def state(self) -> Weights:
        """Returns what it has measured, for a checkpoint."""
        return self._moments.state()

    def load(self, state: Weights) -> None:
        """Restores what it had measured from a `state` that has that of `state()`."""
        self._moments.load(state)
