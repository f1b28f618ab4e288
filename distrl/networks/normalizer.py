"""Running statistics, and the normalisation of observations by them.

The statistics are weights of the policy, so they go wherever the policy does.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.fields import presences, unsized
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.actions import is_mask
from distrl.networks.encoders import Encoder, Flatten, as_numbers, is_image
from distrl.networks.trunk import choose_encoders

IS_NORMALIZED = "is_normalized"  # A weight of each measured field of whole numbers. It is 0 if the field `IS_OLD`.
IS_OLD = "is_format_1"  # In a field's state: it began in a checkpoint of format 1, and keeps the rules of that.
REACH = "reach"  # In a field's state: how far each entry that was constant in the warm-up has moved since.

_CLIP = np.float32(10)
_RELATIVE_ROUNDING = 1e-9  # A deviation below this share of the mean is rounding in float64.
_ABSOLUTE_ROUNDING = 1e-15  # So is one below this, whatever the mean.
_HARMLESS_GROWTH = 4.0  # A batch whose variance is up to this many times the running one has no wild value.
_HARMLESS_SIZE = 1000.0  # A smaller value that is not normalised is never wild.
_WILD_REACHES = 100.0  # How far from the median a value is wild.
_CLIPPED_REACHES = 3.0  # How far from the median it is put.
_COMMON = 0.8  # The quantile within which no value is wild.


def _moments_of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the variance `[...]` of `rows [N, ...]`."""
    rows = rows.astype(np.float64)
    return rows.mean(0), rows.var(0)


def _clip_wild(rows: np.ndarray, least_reach: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns `rows [N, entries]` as float64, with rare values that lie far from all others brought closer.

    An entry's reach is how far its values lie from their median, apart from the furthest 1%. Copies of the single
    furthest value are left out too, since replay samples a step many times. Values rarer than 1% would be normalised
    to 10 or more anyway, which is where the normaliser clips them.
    """
    rows = rows.astype(np.float64)
    median = np.quantile(rows, 0.5, axis=0, method="lower")
    distances = np.abs(rows - median)
    is_furthest = rows == np.take_along_axis(rows, distances.argmax(0)[None], 0)
    others = np.quantile(np.where(is_furthest, 0, distances), 0.99, axis=0, method="lower")
    common = np.quantile(distances, _COMMON, axis=0, method="higher")
    reach = np.maximum(np.maximum(others, common), least_reach)
    reach = np.where(reach > 0, reach, np.maximum(np.abs(median), 1))
    clipped = median + np.sign(rows - median) * _CLIPPED_REACHES * reach
    return np.where(distances > _WILD_REACHES * reach, clipped, rows)


class RunningMoments:
    """Keeps the mean and variance of every row of `shape` that it has seen (Chan, Golub and LeVeque, 1979). It can be a
    part of a learner. `name` starts the names of its weights and its state.
    """

    def __init__(self, name: str, shape: tuple[int, ...] = ()) -> None:
        self._name = name
        self._moments = {"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)}

    @property
    def count(self) -> float:
        """The number of rows so far, by their weights."""
        return float(self._moments["count"])

    @property
    def mean(self) -> np.ndarray:
        """The mean, of `shape`. It starts at 0."""
        return self._moments["mean"]

    @property
    def variance(self) -> np.ndarray:
        """The variance, of `shape`. It starts at 1."""
        return self._moments["variance"]

    def rescale(self, factor: float, shift: float) -> None:
        """Changes the statistics as if each row `x` had been `x * factor + shift`."""
        self._moments |= {"mean": self.mean * factor + shift, "variance": self.variance * factor**2}

    def update(self, rows: np.ndarray, weight: float = 1.0) -> None:
        """Takes in `rows [N, *shape]`, each of which counts as `weight` of one."""
        if len(rows):
            self.merge(weight * len(rows), *_moments_of(rows))

    def merge(self, added: float, added_mean: np.ndarray, added_variance: np.ndarray) -> None:
        """Takes in `added` more rows, given their mean and their variance, both of `shape`."""
        if not added:
            return
        count, mean, variance = self._moments.values()
        share = added / (count + added)
        shift = added_mean - mean
        self._moments = {
            "count": count + added,
            "mean": mean + share * shift,
            "variance": (1 - share) * variance + share * added_variance + share * (1 - share) * shift**2,
        }

    def weights(self) -> Weights:
        """Returns `<name>/mean` and `<name>/std` in float32, for a policy to apply."""
        std = np.sqrt(self.variance + 1e-8)
        return {
            f"{self._name}/mean": np.asarray(self.mean, np.float32),
            f"{self._name}/std": np.asarray(std, np.float32),
        }

    def state(self) -> Weights:
        """Returns the statistics, for a checkpoint."""
        return {f"moments/{self._name}/{key}": np.array(value) for key, value in self._moments.items()}

    def load(self, state: Weights) -> None:
        """Restores the statistics from a `state` that has those of `state()`."""
        self._moments = {key: np.array(state[f"moments/{self._name}/{key}"]) for key in self._moments}


def _holds_amounts(path: str, spec: Spec, encoder: Encoder | None) -> bool:
    """Returns whether a field can be normalised."""
    if spec.categorical or is_mask(path):
        return False
    # Any other encoder may take whole numbers for categories or for indices.
    return spec.dtype.kind == "f" or (isinstance(encoder, Flatten) and not is_image(spec))


def _given_statistics(given: Mapping[str, tuple[Any, Any]], fields: dict[str, Spec]) -> Weights:
    """Checks the user's `(mean, deviation)` of some of `fields`, and returns them as weights."""
    weights = {}
    for path, (mean, std) in given.items():
        if path not in fields:
            hint = did_you_mean(path, fields) or f" Those are: {', '.join(fields) or 'none'}."
            raise ConfigError(
                f"observation_statistics names {path!r}, which is no float field of the env, nor one of whole "
                f"numbers that can be normalised.{hint}"
            )
        spec = fields[path]
        if any(np.size(x) not in (1, spec.size) for x in (mean, std)) or not np.all(np.array(std) > 0):
            raise ConfigError(
                f"observation_statistics for {path} need 1 or {spec.size} numbers each, and deviations above 0."
            )
        weights[f"{path}/mean"] = np.resize(np.float32(mean), spec.shape)
        weights[f"{path}/std"] = np.resize(np.float32(std), spec.shape)
    return weights


class Normalizer:
    """Normalises observations of `spec` by the statistics among a policy's weights.

    `given` fixes the mean and deviation of some fields. With `measure`, all others of amounts are normalised too.
    """

    def __init__(
        self,
        spec: Nest,
        measure: bool,
        given: Mapping[str, tuple[Any, Any]] | None,
        encoders: Mapping[str, Encoder] | None = None,
    ) -> None:
        self.presences = presences(spec)  # The items of a set share their statistics.
        self._specs = specs = dict(nests.named_leaves(unsized(spec), "observation"))
        self._paths = nests.unflatten(spec, list(specs))
        chosen = choose_encoders(spec, encoders)
        fields = {path: leaf for path, leaf in specs.items() if _holds_amounts(path, leaf, chosen.get(path))}
        self._given = _given_statistics(given or {}, fields)
        self.measured = {path: leaf.shape for path, leaf in fields.items() if measure and path not in (given or {})}
        self.whole = {path for path in self.measured if specs[path].dtype.kind != "f"}
        self._normalized = {*self.measured, *(given or {})}
        # By the path of each field of amounts that is not normalised, the largest size that cannot be wild.
        self._safe_sizes = {
            path: float(np.abs(np.where(leaf.bounded, [leaf.low, leaf.high], 0.0)).max(initial=_HARMLESS_SIZE))
            for path, leaf in fields.items()
            if path not in self._normalized
        }

    def initial_weights(self) -> Weights:
        weights = dict(self._given)
        for path, shape in self.measured.items():
            weights |= _FieldStatistics(path, shape, path in self.whole).weights()
        return weights

    def __call__(self, ops: Ops, weights: Weights, observation: Nest) -> Nest:
        """Returns the normalised `observation`, which may lack some fields."""

        def normalize(leaf: Array, path: str) -> Array:
            if path not in self._normalized:
                return leaf
            scaled = (ops.cast(leaf, np.float32) - weights[f"{path}/mean"]) / weights[f"{path}/std"]
            scaled = ops.minimum(ops.maximum(scaled, -_CLIP), _CLIP)
            if path in self.whole:
                is_normalized = weights[f"{path}/{IS_NORMALIZED}"] > 0
                return ops.where(is_normalized, scaled, as_numbers(ops, self._specs[path], leaf))
            return scaled

        return nests.map_leaves(normalize, observation, self._paths) if self._normalized else observation

    def without_wild_values(self, observation: Nest) -> Nest:
        """Clips wild values in the fields that are not normalised, whose gradients would swamp an optimizer."""

        def clip(leaf: np.ndarray, path: str) -> np.ndarray:
            limit = self._safe_sizes.get(path)
            if not limit or -limit <= leaf.min() <= leaf.max() <= limit:
                return leaf
            rows = leaf.reshape(-1, self._specs[path].size).copy()
            sizes = np.abs(rows.T, dtype=np.float64, order="C")
            suspects = sizes.max(1) > np.maximum(limit, _HARMLESS_GROWTH * sizes.mean(1))
            if suspects.any():
                rows[:, suspects] = _clip_wild(rows[:, suspects], 1.0)
            return rows.reshape(leaf.shape)

        return nests.map_leaves(clip, observation, self._paths) if self._safe_sizes else observation


class _FieldStatistics:
    """The statistics of one field. Nothing is added to a variance, since any amount would presume a unit."""

    def __init__(self, path: str, shape: tuple[int, ...], is_whole: bool) -> None:
        self.moments = RunningMoments(path, shape)
        self._path = path
        self._is_whole = is_whole
        self._reach = np.zeros(shape)
        self._is_old = False

    @property
    def is_measured(self) -> bool:
        return not (self._is_old and self._is_whole)

    def measure(self, rows: np.ndarray, weight: float) -> None:
        """Takes in `rows [N, ...]`, with wild values clipped. Each counts as `weight` of one."""
        if not len(rows):
            return
        mean, variance = _moments_of(rows)
        known = self.moments.variance * bool(self.moments.count)
        suspects = np.asarray(variance > _HARMLESS_GROWTH * known + _ABSOLUTE_ROUNDING**2)
        if suspects.any():
            rows = rows.astype(np.float64)
            rows[..., suspects] = _clip_wild(rows[..., suspects], np.sqrt(known)[suspects])
            mean, variance = _moments_of(rows)
        self.moments.merge(weight * len(rows), mean, variance)

    def track_constants(self, leaf: np.ndarray, valid: np.ndarray) -> None:
        """Notes how far constant entries move in the `valid [B, T]` rows of `leaf [B, T+1, ...]`.

        A constant has always been normalised to 0, so it can take any scale without changing what has been learned.
        """
        constant = self._constant()
        if self._is_old or not constant.any() or not valid.any():
            return
        rows = leaf[:, :-1][..., constant][valid]
        mean = self.moments.mean[constant]
        reach = np.maximum(rows.max(0) - mean, mean - rows.min(0))
        if (reach > _HARMLESS_GROWTH * self._reach[constant] + self._rounding()[constant]).any():
            reach = np.abs(_clip_wild(rows, self._reach[constant]) - mean).max(0)
        self._reach[constant] = np.maximum(self._reach[constant], reach)

    def weights(self) -> Weights:
        weights = self.moments.weights()
        if self._is_whole:
            weights[f"{self._path}/{IS_NORMALIZED}"] = np.array(self.is_measured, np.float32)
        if not self._is_old:
            std = np.where(self._constant(), self._reach, np.sqrt(self.moments.variance))
            guess = np.maximum(np.abs(self.moments.mean), 1)
            weights[f"{self._path}/std"] = np.asarray(np.where(std > self._rounding(), std, guess), np.float32)
        return weights

    def state(self) -> Weights:
        prefix = f"moments/{self._path}"
        own = {f"{prefix}/{REACH}": self._reach.copy(), f"{prefix}/{IS_OLD}": np.array(self._is_old)}
        return self.moments.state() | own

    def load(self, state: Weights) -> None:
        self.moments.load(state)
        self._reach = np.array(state[f"moments/{self._path}/{REACH}"])
        self._is_old = bool(state[f"moments/{self._path}/{IS_OLD}"])

    def _rounding(self) -> np.ndarray:
        return np.asarray(_RELATIVE_ROUNDING * np.abs(self.moments.mean) + _ABSOLUTE_ROUNDING)

    def _constant(self) -> np.ndarray:
        return np.asarray(np.sqrt(self.moments.variance) <= self._rounding())


class ObservationStatistics:
    """Measures observations for a `Normalizer`, in the learner. With a `limit`, it stops after that many rows."""

    def __init__(self, normalizer: Normalizer, limit: int | None) -> None:
        self._initial = normalizer.initial_weights()
        self._limit = limit
        self._presences = normalizer.presences
        self._fields = {
            path: _FieldStatistics(path, shape, path in normalizer.whole) for path, shape in normalizer.measured.items()
        }

    @property
    def is_warming_up(self) -> bool:
        """Whether statistics that are to be fixed are still being measured."""
        counts = [field.moments.count for field in self._fields.values() if field.is_measured]
        return self._limit is not None and max(counts, default=self._limit) < self._limit

    def update(self, observation: Nest, valid: np.ndarray, pace: float = 1.0) -> None:
        """Takes in the `valid [B, T]` rows of `observation [B, T+1, ...]`. Without a limit, each counts as `pace`."""
        is_measuring = self._limit is None or self.is_warming_up
        for path, leaf in nests.named_leaves(observation, "observation"):
            field = self._fields.get(path)
            if not field or not field.is_measured:
                continue
            counted = valid
            if path in self._presences:
                counted = valid[..., None] & self._presences[path].of(observation)[:, :-1]
            if is_measuring:
                field.measure(leaf[:, :-1][counted], 1.0 if self._limit else pace)
            else:
                field.track_constants(leaf, counted)

    def weights(self) -> Weights:
        return self._initial | {k: v for field in self._fields.values() for k, v in field.weights().items()}

    def state(self) -> Weights:
        return {k: v for field in self._fields.values() for k, v in field.state().items()}

    def load(self, state: Weights) -> None:
        for field in self._fields.values():
            field.load(state)
