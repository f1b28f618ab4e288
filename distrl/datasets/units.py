"""Refuses logged observations and actions that are in other units than the env's.

Distances count in half widths of the env's space from its middle, so its bounds are at 1.
"""

from collections.abc import Iterator

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec

LEAST_ROWS = 20  # Fewer values than this prove nothing.
_NOISE = 2.75  # The median distance of the actions outside, if all are. Up to twice that, if most are inside.
_LEAST_EDGE = 1.75  # Actions that reach only this far may be those of a controller that relies on the env's clipping.
_TAIL = 2.3  # The 99th percentile of overshoots over their mean: 2 if they are uniform, above 3 for normal noise.
_STRAY, _STRAY_SHARE = 2.0, 0.25  # Envs' own observations leave their spaces, but not this far so often.
_SPECK = 1 / 55  # Of the bounds. Radians are 1/57.3 of degrees.
_OTHER_BOUNDS = 0.4  # Of the wider space, summed over both ends.


def check_actions(spaces: Spaces, declared: Spaces, action: Nest, source: object) -> None:
    """`action [N, ...]` is as the env would get it. A field that is `declared` without bounds is taken as it is."""
    fix = "If they are what the env was given, say so: declare an unbounded action space in a Minari dataset."
    for path, spec, theirs, values in _amounts(spaces.action, declared.action, action, "action"):
        if not theirs.bounded.any():
            continue
        distances = _distances(spec, values)
        for entry in np.flatnonzero((distances > 1).sum(0) >= max(LEAST_ROWS, len(values) / 100)):
            outside = distances[distances[:, entry] > 1, entry]
            edge, inside = np.quantile(outside, 0.99), 1 - len(outside) / len(values)
            ends_sharply = len(outside) >= 10 * LEAST_ROWS and edge - 1 < _TAIL * (outside - 1).mean()
            if np.median(outside) > _NOISE * (1 + inside) or (ends_sharply and edge > _LEAST_EDGE):
                raise _other_units(source, path, spec, values, entry, "far outside", fix)
        size, bound = np.abs(values).max(), np.maximum(np.abs(spec.low), np.abs(spec.high)).ravel()
        is_small = size < _SPECK * bound.min() or (0.9 < size <= 1 and bound.min() > 10)
        is_saturated = (size == 1 and spec.dtype.kind == "f") & ((np.abs(values) == 1).mean(0) > 0.01)
        is_normalized = is_saturated & ((bound > 1) | ((spec.low.ravel() < 0) & (values.min() == 0)))
        for entry in np.flatnonzero((is_small | is_normalized) & spec.bounded.all() & (np.ptp(values, axis=0) > 0)):
            raise _other_units(source, path, spec, values, entry, "only a part of", fix)


def check_observations(spaces: Spaces, declared: Spaces, observation: Nest, source: object) -> None:
    """`observation [N, ...]` is from a dataset that has the spaces `declared`."""
    fix = "If they are right, correct the declared spaces."
    for path, spec, theirs, values in _amounts(spaces.observation, declared.observation, observation, "observation"):
        distances = _distances(spec, values)
        for entry in np.flatnonzero((distances > _STRAY).mean(0) > _STRAY_SHARE):
            raise _other_units(source, path, spec, values, entry, "far outside", fix)
        is_of_pixels_or_percent = not spec.low.any() and np.isin(spec.high, (100, 255)).all()
        if is_of_pixels_or_percent and values.min() >= 0 and values.max() <= 1 and (values % 1).any():
            raise _other_units(source, path, spec, values, values.max(0).argmax(), "a small part of", fix)
        for entry in np.flatnonzero(_has_other_bounds(spec, theirs, (distances > 1).mean(0) > 0.01)):
            fix = f"The dataset declares {_bounds(theirs, entry)}. {fix}"
            raise _other_units(source, path, spec, values, entry, "in a space other than", fix)


def _has_other_bounds(ours: Spec, theirs: Spec, is_outside: np.ndarray) -> np.ndarray:
    """By entry. A dataset may declare a wider space than it needs."""
    (half, middle), (other_half, other_middle) = ours.unit_scale, theirs.unit_scale
    gap = np.maximum(np.abs(other_half - half), np.abs(other_middle - middle))
    differs = ours.bounded & theirs.bounded & (gap > _OTHER_BOUNDS * np.maximum(half, other_half))
    return np.asarray(differs.ravel() & ((other_half < half).ravel() | is_outside))


def _amounts(spec: Nest, declared: Nest, values: Nest, path: str) -> Iterator[tuple[str, Spec, Spec, np.ndarray]]:
    """The fields that are no choices and have bounds, with their declared specs and their values as `[N, entries]`."""
    theirs = dict(nests.named_leaves(declared, path))
    for (name, leaf), rows in zip(nests.named_leaves(spec, path), nests.leaves(values), strict=True):
        if not leaf.categorical and leaf.bounded.any() and len(rows) >= LEAST_ROWS:
            yield name, leaf, theirs[name], rows.reshape(len(rows), -1)


def _distances(spec: Spec, values: np.ndarray) -> np.ndarray:
    """0 for an entry without bounds, or without room between them."""
    half_width, middle = np.where(spec.span > 0, spec.span / 2, np.inf), spec.unit_scale[1]
    with np.errstate(over="ignore"):
        return np.asarray(np.abs(values - middle.ravel()) / half_width.ravel())


def _bounds(spec: Spec, entry: int) -> str:
    return f"{spec.low.flat[entry]:.4g} to {spec.high.flat[entry]:.4g}"


def _other_units(
    source: object, path: str, spec: Spec, values: np.ndarray, entry: int, relation: str, fix: str
) -> ConfigError:
    return ConfigError(
        f"{source} seems to be in other units than the env: entry {entry} of its {path} runs from "
        f"{values[:, entry].min():.4g} to {values[:, entry].max():.4g}, {relation} the env's bounds, "
        f"{_bounds(spec, entry)}. Convert the data to the env's units. {fix}"
    )
