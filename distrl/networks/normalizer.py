"""Observation normalisation. Its statistics are weights of the policy, so they go wherever the policy does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.nests import Nest
from distrl.core.types import MASK_KEY, Weights
from distrl.networks.ops import Ops
from distrl.networks.statistics import RunningMoments

_CLIP = np.float32(10)


class Normalizer:
    """Applies to float leaves only. `given` fixes the mean and deviation of some; `measure` takes on all the others."""

    def __init__(self, spec: Nest, measure: bool, given: Mapping[str, tuple[Any, Any]] | None) -> None:
        specs = dict(nests.named_leaves(spec, "observation"))
        floats = {p: s for p, s in specs.items() if s.dtype.kind == "f" and p.split("/")[1:2] != [MASK_KEY]}
        self._spec, self._paths = spec, list(specs)
        self._given: Weights = {}
        for path, (mean, std) in (given or {}).items():
            if path not in floats:
                hint = did_you_mean(path, floats) or f" Its float fields are: {', '.join(floats) or 'none'}."
                raise ConfigError(f"observation_statistics names {path!r}, which is no float field of the env.{hint}")
            shape = floats[path].shape
            if any(np.size(x) not in (1, floats[path].size) for x in (mean, std)) or not np.all(np.array(std) > 0):
                raise ConfigError(
                    f"observation_statistics for {path} need 1 or {floats[path].size} numbers each, "
                    "and deviations above 0."
                )
            self._given |= {
                f"{path}/{name}": np.resize(np.float32(x), shape) for name, x in (("mean", mean), ("std", std))
            }
        self.measured = {path: leaf.shape for path, leaf in floats.items() if measure and path not in (given or {})}
        self._active = {*self.measured, *(given or {})}

    def initial_weights(self) -> Weights:
        return self._given | {
            k: v for path, shape in self.measured.items() for k, v in RunningMoments(path, shape).weights().items()
        }

    def __call__(self, ops: Ops, weights: Weights, observation: Nest) -> Nest:
        if not self._active:
            return observation
        leaves = nests.leaves(observation)
        for index, path in enumerate(self._paths):
            if path in self._active:
                scaled = (ops.cast(leaves[index], np.float32) - weights[f"{path}/mean"]) / weights[f"{path}/std"]
                leaves[index] = ops.minimum(ops.maximum(scaled, -_CLIP), _CLIP)
        return nests.unflatten(self._spec, leaves)


class ObservationStatistics:
    """The learner's side: it measures, and it alone. With a `limit`, it stops for good after that many rows."""

    def __init__(self, normalizer: Normalizer, limit: int | None) -> None:
        self._fixed, self._limit = normalizer.initial_weights(), limit
        self._moments = {path: RunningMoments(path, shape) for path, shape in normalizer.measured.items()}

    @property
    def settling(self) -> bool:
        """Whether statistics that are to be fixed are still being measured."""
        return self._limit is not None and any(moments.count < self._limit for moments in self._moments.values())

    def update(self, observation: Nest, valid: np.ndarray) -> None:
        """observation [B, T+1, ...], valid [B, T]"""
        if self._limit is None or self.settling:
            for path, leaf in nests.named_leaves(observation, "observation"):
                if path in self._moments:
                    self._moments[path].update(leaf[:, :-1][valid])

    def weights(self) -> Weights:
        return self._fixed | {k: v for moments in self._moments.values() for k, v in moments.weights().items()}

    def state(self) -> Weights:
        return {k: v for moments in self._moments.values() for k, v in moments.state().items()}

    def load(self, state: Weights) -> None:
        for moments in self._moments.values():
            moments.load(state)
