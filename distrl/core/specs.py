"""Observation and action spaces in a form that needs no env and turns into JSON."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.resolution import ResolutionCheck

_OPTIONAL = ("critic_only", "costs")  # The fields of `Spaces` that its JSON has only if they are set.


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """The dtype and the bounds of one array. Each entry of a categorical one is an integer from `low` to `high`."""

    categorical: bool
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    marks_padding: bool = False  # It is the `present` of a set or a graph: see `core.fields`.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def choices(self) -> np.ndarray:
        """The number of choices of each entry, flattened."""
        return (self.high.astype(np.int64) - self.low + 1).reshape(-1)

    @functools.cached_property
    def bounded(self) -> np.ndarray:
        """Whether each entry has both bounds."""
        # Envs often write "no bound" as the largest float32.
        return np.asarray((np.abs(self.low) < 1e30) & (np.abs(self.high) < 1e30))

    @functools.cached_property
    def stored_dtype(self) -> np.dtype:
        """The dtype in replay. Networks compute in float32, so floats are stored as that."""
        return np.dtype(np.float32) if self.dtype.kind == "f" else self.dtype

    @functools.cached_property
    def unit_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The factor and the offset that take -1 and 1 to the bounds, where there are any."""
        low, high = np.where(self.bounded, self.low, -1.0), np.where(self.bounded, self.high, 1.0)
        return np.asarray(high / 2 - low / 2, np.float32), np.asarray(high / 2 + low / 2, np.float32)

    @functools.cached_property
    def span(self) -> np.ndarray:
        """The distance between each entry's bounds, which is infinite where one is missing."""
        return np.where(self.bounded, 2.0 * self.unit_scale[0], np.inf)

    @functools.cached_property
    def watch(self) -> ResolutionCheck:
        """The check of this array's resolution, over the values that this process has seen."""
        return ResolutionCheck(self.span)

    def clip_unit(self, action: np.ndarray) -> np.ndarray:
        """Clips a sampled action to run from -1 to 1, where there are bounds."""
        return np.where(self.bounded, np.clip(action, -1, 1), action)

    def as_sampled(self, action: np.ndarray) -> np.ndarray:
        """Returns an action of the env's as a policy samples it: a choice counts from 0, and a number spans -1 to 1."""
        if self.categorical:
            return np.asarray(action.astype(np.int64) - self.low, np.int32)
        factor, offset = self.unit_scale
        return self.clip_unit((action - offset) / np.where(factor, factor, 1)).astype(np.float32)

    def zeros(self, *batch: int) -> np.ndarray:
        return np.zeros((*batch, *self.shape), self.stored_dtype)

    def nearest_zeros(self, *batch: int) -> np.ndarray:
        """Returns the values nearest to zero that are within the bounds."""
        return self.zeros(*batch).clip(self.low, self.high).astype(self.stored_dtype)


@dataclasses.dataclass(frozen=True)
class Spaces:
    """One agent's `observation` and `action`, each a nest of `Spec`."""

    observation: Nest
    action: Nest
    stacked: bool = False  # Each leaf of the observation is a stack of frames, which replay need not store again.
    critic_only: tuple[str, ...] = ()  # The paths of the fields that the env has for a critic alone.
    costs: tuple[str, ...] = ()  # The keys of `info` that the run has limits on. They are no part of comparisons.

    def to_json(self) -> dict[str, Any]:
        marks = {name: list(value) for name in _OPTIONAL if (value := getattr(self, name))}
        return {"observation": _to_json(self.observation), "action": _to_json(self.action), **marks}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spaces":
        marks: dict[str, Any] = {name: tuple(data.get(name, ())) for name in _OPTIONAL}
        return cls(_from_json(data["observation"]), _from_json(data["action"]), **marks)

    def zero_observation(self, *batch: int) -> Nest:
        return nests.map_leaves(lambda spec: spec.zeros(*batch), self.observation)


def flat_spaces(spaces: Spaces, prefix: str = "") -> dict[str, Any]:
    """Returns the spaces as plain values by path, for comparing."""
    return {prefix + path: value for path, value in nests.named_leaves(spaces.to_json() | {"costs": ()})}


def _bound_to_json(bound: np.ndarray) -> str:
    # As text, since JSON has no infinity.
    values = bound.reshape(-1)
    return " ".join(map(repr, (values[:1] if (values == values[:1]).all() else values).tolist()))


def _to_json(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, dict):
        return {"dict": {key: _to_json(part) for key, part in nest.items()}}
    if isinstance(nest, tuple):
        return {"tuple": [_to_json(part) for part in nest]}
    return {
        "categorical": nest.categorical,
        "dtype": nest.dtype.name,
        "shape": "x".join(map(str, nest.shape)),
        "low": _bound_to_json(nest.low),
        "high": _bound_to_json(nest.high),
    } | ({"marks_padding": True} if nest.marks_padding else {})


def _from_json(data: dict[str, Any]) -> Nest:
    if "dict" in data:
        return {key: _from_json(part) for key, part in data["dict"].items()}
    if "tuple" in data:
        return tuple(map(_from_json, data["tuple"]))
    dtype, shape = np.dtype(data["dtype"]), tuple(int(size) for size in data["shape"].split("x") if size)
    parsers: dict[str, Any] = {"f": float, "b": "True".__eq__}
    parse = parsers.get(dtype.kind, int)
    low, high = (np.resize(np.array([*map(parse, data[end].split())], dtype), shape) for end in ("low", "high"))
    return Spec(data["categorical"], dtype, low, high, bool(data.get("marks_padding")))
