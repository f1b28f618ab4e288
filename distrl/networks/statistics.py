"""Running means and variances."""

import numpy as np

from distrl.core.types import Weights


class RunningMoments:
    """The mean and variance of every row seen, merged batch by batch (Chan, Golub and LeVeque, 1979)."""

    def __init__(self, name: str, shape: tuple[int, ...] = ()) -> None:
        self._name = name
        self._moments = {"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)}

    @property
    def count(self) -> float:
        return float(self._moments["count"])

    @property
    def mean(self) -> np.ndarray:
        return self._moments["mean"]

    @property
    def variance(self) -> np.ndarray:
        return self._moments["variance"]

    def rescale(self, factor: float, shift: float) -> None:
        """As if each row `x` had been `x * factor + shift`."""
        self._moments |= {"mean": self.mean * factor + shift, "variance": self.variance * factor**2}

    def update(self, rows: np.ndarray, weight: float = 1.0) -> None:
        """Each row counts as `weight` of one."""
        added = weight * len(rows)
        if not added:
            return
        count, mean, variance = self._moments.values()
        rows = rows.astype(np.float64)
        share, shift = added / (count + added), rows.mean(0) - mean
        self._moments = {
            "count": count + added,
            "mean": mean + share * shift,
            "variance": (1 - share) * variance + share * rows.var(0) + share * (1 - share) * shift**2,
        }

    def weights(self) -> Weights:
        """What a policy needs to apply the statistics."""
        mean, std = self._moments["mean"], np.sqrt(self._moments["variance"] + 1e-8)
        return {f"{self._name}/mean": np.asarray(mean, np.float32), f"{self._name}/std": np.asarray(std, np.float32)}

    def state(self) -> Weights:
        return {f"moments/{self._name}/{key}": np.array(value) for key, value in self._moments.items()}

    def load(self, state: Weights) -> None:
        self._moments = {key: np.array(state[f"moments/{self._name}/{key}"]) for key in self._moments}
