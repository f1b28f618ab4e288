"""Observation normalisation. Its statistics are weights of the policy, so they go wherever the policy does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.fields import presences, unsized
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import MASK_KEY, Array, Weights
from distrl.networks.encoders import Encoder, Flatten, as_numbers, is_image
from distrl.networks.ops import Ops
from distrl.networks.statistics import RunningMoments, clip_wild, moments_of
from distrl.networks.trunk import choose_encoders

IS_NORMALIZED = "is_normalized"  # A weight of each measured field of whole numbers. It is 0 if the field `IS_OLD`.
IS_OLD = "is_format_1"  # In a field's state: it began in a checkpoint of format 1, and keeps the rules of that.
REACH = "reach"  # In a field's state: how far each entry that was constant in the warm-up has moved since.

_CLIP = np.float32(10)
# A deviation below these is rounding in float64: as a share of the mean, and about a mean of 0.
_ROUNDING, _DUST = 1e-9, 1e-15
_JUMP = 4.0  # A batch whose variance is up to this many times the running one can do no harm.
_LARGE = 1000.0  # Nor can a smaller value that is not normalised.


def _takes(path: str, spec: Spec, encoder: Encoder | None) -> bool:
    if spec.categorical or path.split("/")[1:2] == [MASK_KEY]:
        return False
    # Any other encoder may take whole numbers for categories or for indices.
    return spec.dtype.kind == "f" or (isinstance(encoder, Flatten) and not is_image(spec))


class Normalizer:
    """`given` fixes the mean and deviation of some fields. `measure` takes on all the others that hold amounts."""

    def __init__(
        self,
        spec: Nest,
        measure: bool,
        given: Mapping[str, tuple[Any, Any]] | None,
        encoders: Mapping[str, Encoder] | None = None,
    ) -> None:
        self.presences = presences(spec)  # The items of a set share their statistics.
        specs, chosen = dict(nests.named_leaves(unsized(spec), "observation")), choose_encoders(spec, encoders)
        fields = {path: leaf for path, leaf in specs.items() if _takes(path, leaf, chosen.get(path))}
        self._paths, self._specs = nests.unflatten(spec, list(specs)), specs
        self._given: Weights = {}
        for path, (mean, std) in (given or {}).items():
            if path not in fields:
                hint = did_you_mean(path, fields) or f" Those are: {', '.join(fields) or 'none'}."
                raise ConfigError(
                    f"observation_statistics names {path!r}, which is no float field of the env, nor one of whole "
                    f"numbers that can be normalised.{hint}"
                )
            shape = fields[path].shape
            if any(np.size(x) not in (1, fields[path].size) for x in (mean, std)) or not np.all(np.array(std) > 0):
                raise ConfigError(
                    f"observation_statistics for {path} need 1 or {fields[path].size} numbers each, "
                    "and deviations above 0."
                )
            self._given |= {
                f"{path}/{name}": np.resize(np.float32(x), shape) for name, x in (("mean", mean), ("std", std))
            }
        self.measured = {path: leaf.shape for path, leaf in fields.items() if measure and path not in (given or {})}
        self.whole = {path for path in self.measured if specs[path].dtype.kind != "f"}
        self._active = {*self.measured, *(given or {})}
        # By the path of each field of amounts that is not normalised, the largest size that needs no second look.
        self._raw = {
            path: float(np.abs(np.where(leaf.bounded, [leaf.low, leaf.high], 0.0)).max(initial=_LARGE))
            for path, leaf in fields.items()
            if path not in self._active
        }

    def initial_weights(self) -> Weights:
        weights = dict(self._given)
        for path, shape in self.measured.items():
            weights |= _Field(path, shape, path in self.whole).weights()
        return weights

    def __call__(self, ops: Ops, weights: Weights, observation: Nest) -> Nest:
        """The observation may lack some fields."""

        def normalize(leaf: Array, path: str) -> Array:
            if path not in self._active:
                return leaf
            scaled = (ops.cast(leaf, np.float32) - weights[f"{path}/mean"]) / weights[f"{path}/std"]
            scaled = ops.minimum(ops.maximum(scaled, -_CLIP), _CLIP)
            if path in self.whole:
                return ops.where(
                    weights[f"{path}/{IS_NORMALIZED}"] > 0, scaled, as_numbers(ops, self._specs[path], leaf)
                )
            return scaled

        return nests.map_leaves(normalize, observation, self._paths) if self._active else observation

    def without_wild_values(self, observation: Nest) -> Nest:
        """Clips them in the fields that are not normalised, whose gradients would swamp an optimizer's statistics."""

        def clip(leaf: np.ndarray, path: str) -> np.ndarray:
            limit = self._raw.get(path)
            if not limit or -limit <= leaf.min() <= leaf.max() <= limit:
                return leaf
            rows = leaf.reshape(-1, self._specs[path].size).copy()
            sizes = np.abs(rows.T, dtype=np.float64, order="C")
            suspects = sizes.max(1) > np.maximum(limit, _JUMP * sizes.mean(1))
            if suspects.any():
                rows[:, suspects] = clip_wild(rows[:, suspects], 1.0)
            return rows.reshape(leaf.shape)

        return nests.map_leaves(clip, observation, self._paths) if self._raw else observation


class _Field:
    """The statistics of one field. Nothing is added to a variance, since any amount would presume a unit."""

    def __init__(self, path: str, shape: tuple[int, ...], is_whole: bool) -> None:
        self.moments = RunningMoments(path, shape)
        self._path, self._is_whole = path, is_whole
        self._reach = np.zeros(shape)
        self._is_old = False

    @property
    def is_measured(self) -> bool:
        return not (self._is_old and self._is_whole)

    def measure(self, rows: np.ndarray, weight: float) -> None:
        """rows [N, ...]. Each counts as `weight` of one."""
        if not len(rows):
            return
        mean, variance = moments_of(rows)
        known = self.moments.variance * bool(self.moments.count)
        suspects = np.asarray(variance > _JUMP * known + _DUST**2)
        if suspects.any():
            rows = rows.astype(np.float64)
            rows[..., suspects] = clip_wild(rows[..., suspects], np.sqrt(known)[suspects])
            mean, variance = moments_of(rows)
        self.moments.merge(weight * len(rows), mean, variance)

    def watch_constants(self, leaf: np.ndarray, valid: np.ndarray) -> None:
        """leaf [B, T+1, ...], valid [B, T]. A constant has always been normalised to 0, so it can take any scale."""
        constant = self._constant()
        if self._is_old or not constant.any() or not valid.any():
            return
        rows, mean = leaf[:, :-1][..., constant][valid], self.moments.mean[constant]
        reach = np.maximum(rows.max(0) - mean, mean - rows.min(0))
        if (reach > _JUMP * self._reach[constant] + self._rounding()[constant]).any():
            reach = np.abs(clip_wild(rows, self._reach[constant]) - mean).max(0)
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
        return np.asarray(_ROUNDING * np.abs(self.moments.mean) + _DUST)

    def _constant(self) -> np.ndarray:
        return np.asarray(np.sqrt(self.moments.variance) <= self._rounding())


class ObservationStatistics:
    """The learner's side: it measures, and it alone. With a `limit`, it fixes what has varied in that many rows."""

    def __init__(self, normalizer: Normalizer, limit: int | None) -> None:
        self._fixed, self._limit, self._presences = normalizer.initial_weights(), limit, normalizer.presences
        self._fields = {
            path: _Field(path, shape, path in normalizer.whole) for path, shape in normalizer.measured.items()
        }

    @property
    def settling(self) -> bool:
        """Whether statistics that are to be fixed are still being measured."""
        counts = [field.moments.count for field in self._fields.values() if field.is_measured]
        return self._limit is not None and max(counts, default=self._limit) < self._limit

    def update(self, observation: Nest, valid: np.ndarray, pace: float = 1.0) -> None:
        """observation [B, T+1, ...], valid [B, T]"""
        is_measuring = self._limit is None or self.settling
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
                field.watch_constants(leaf, counted)

    def weights(self) -> Weights:
        return self._fixed | {k: v for field in self._fields.values() for k, v in field.weights().items()}

    def state(self) -> Weights:
        return {k: v for field in self._fields.values() for k, v in field.state().items()}

    def load(self, state: Weights) -> None:
        for field in self._fields.values():
            field.load(state)
