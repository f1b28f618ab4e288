"""Running means and variances."""

import numpy as np

from distrl.core.types import Weights

_WILD, _TAME = 100.0, 3.0  # In reaches: where a value is wild, and where it is put.
_COMMON = 0.8  # The quantile within which no value is wild.


def moments_of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """rows [N, ...] -> mean [...], variance [...]"""
    rows = rows.astype(np.float64)
    return rows.mean(0), rows.var(0)


def clip_wild(rows: np.ndarray, least_reach: np.ndarray | float = 0.0) -> np.ndarray:
    """Brings rare values that lie far from all others closer to those. rows [N, entries] -> float64 [N, entries].

    An entry's reach is how far its values lie from their median, apart from the furthest 1%. Copies of the single
    furthest value are left out too, since replay samples a step many times. Values rarer than 1% would be normalised
    to 10 or more anyway, which is where the normaliser clips them.
    """
    rows = rows.astype(np.float64)
    median = np.quantile(rows, 0.5, axis=0, method="lower")
    distances = np.abs(rows - median)
    is_furthest = rows == np.take_along_axis(rows, distances.argmax(0)[None], 0)
    others = np.quantile(np.where(is_furthest, 0, distances), 0.99, axis=0, method="lower")
    reach = np.maximum(np.maximum(others, np.quantile(distances, _COMMON, axis=0, method="higher")), least_reach)
    reach = np.where(reach > 0, reach, np.maximum(np.abs(median), 1))
    return np.where(distances > _WILD * reach, median + np.sign(rows - median) * _TAME * reach, rows)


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
        if len(rows):
            self.merge(weight * len(rows), *moments_of(rows))

    def merge(self, added: float, added_mean: np.ndarray, added_variance: np.ndarray) -> None:
        """Takes in the moments of `added` more rows."""
        if not added:
            return
        count, mean, variance = self._moments.values()
        share, shift = added / (count + added), added_mean - mean
        self._moments = {
            "count": count + added,
            "mean": mean + share * shift,
            "variance": (1 - share) * variance + share * added_variance + share * (1 - share) * shift**2,
        }

    def weights(self) -> Weights:
        """What a policy needs to apply the statistics."""
        mean, std = self._moments["mean"], np.sqrt(self._moments["variance"] + 1e-8)
        return {f"{self._name}/mean": np.asarray(mean, np.float32), f"{self._name}/std": np.asarray(std, np.float32)}

    def state(self) -> Weights:
        return {f"moments/{self._name}/{key}": np.array(value) for key, value in self._moments.items()}

    def load(self, state: Weights) -> None:
        self._moments = {key: np.array(state[f"moments/{self._name}/{key}"]) for key in self._moments}
