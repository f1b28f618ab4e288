"""Refuses logged observations and actions that are in other units than the env's.

They are compared with the env's bounds, and with the first steps of its episodes. A log that starts in mid-task
differs from those too, but its steps are as long as the env's. Distances count in half widths of the env's space from
its middle, so its bounds are at 1.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import FIRST, LAST, Trajectory
from distrl.envs.batch import Envs
from distrl.envs.trial import legal_actions

_OPT_OUT = " Or set Experiment.check_units = False."
LEAST_ROWS = 20  # Fewer values than this prove nothing.
_NOISE = 2.75  # The median distance of the actions outside, if all are. Up to twice that, if most are inside.
_LEAST_EDGE = 1.75  # Actions that reach only this far may be those of a controller that relies on the env's clipping.
_TAIL = 2.3  # The 99th percentile of overshoots over their mean: 2 if they are uniform, above 3 for normal noise.
_STRAY, _STRAY_SHARE = 2.0, 0.25  # Envs' own observations leave their spaces, but not this far so often.
_SPECK = 1 / 55  # Of the bounds. Radians are 1/57.3 of degrees.
_OTHER_BOUNDS = 0.4  # Of the wider space, summed over both ends.
Starts = dict[str, tuple[float, ...]]  # The result of `_summary`, by the name of each entry of the observation.

_EPISODES, _LEAST_EPISODES, _ROWS, _SECONDS = 32, 4, 16, 2.0
_LEAST_VALUES = 100  # Fewer may all be of a moment at rest.
_MOST_ENTRIES = 512  # A larger field is an image or a scan.
_SCALE, _STEP_SCALE = 15.0, 5.0  # How many times larger or smaller the values, and their steps, must be.
_GAP = 3.0  # Between two ranges, in widths of the wider one.
_DRIFT_STEPS = 300  # A log may start this far into an episode.


def check_actions(spaces: Spaces, declared: Spaces, action: Nest, source: object) -> None:
    """Refuses actions `[N, ...]` that are far outside the bounds, or in a small part of them.

    A field that is `declared` without bounds is taken as it is.
    """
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
    """Refuses observations `[N, ...]` that do not fit the env's bounds. The dataset has the spaces `declared`."""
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
    """Returns, by entry, whether the declared bounds mean other units. They may just be wider than needed."""
    (half, middle), (other_half, other_middle) = ours.unit_scale, theirs.unit_scale
    gap = np.maximum(np.abs(other_half - half), np.abs(other_middle - middle))
    differs = ours.bounded & theirs.bounded & (gap > _OTHER_BOUNDS * np.maximum(half, other_half))
    return np.asarray(differs.ravel() & ((other_half < half).ravel() | is_outside))


def _amounts(spec: Nest, declared: Nest, values: Nest, path: str) -> Iterator[tuple[str, Spec, Spec, np.ndarray]]:
    """Yields each field of bounded numbers, with its declared spec and its values as `[N, entries]`."""
    theirs = dict(nests.named_leaves(declared, path))
    for (name, leaf), rows in zip(nests.named_leaves(spec, path), nests.leaves(values), strict=True):
        if not leaf.categorical and leaf.bounded.any() and len(rows) >= LEAST_ROWS:
            yield name, leaf, theirs[name], rows.reshape(len(rows), -1)


def _distances(spec: Spec, values: np.ndarray) -> np.ndarray:
    """Returns each value's distance from the middle of its space, or 0 for an entry without bounds or room."""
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
        f"{_bounds(spec, entry)}. Convert the data to the env's units. {fix}{_OPT_OUT}"
    )


def measure_starts(envs: Envs) -> Starts:
    """Plays the first steps of some episodes with random actions. The envs need a reset afterwards."""
    agent, spaces = next(iter(envs.spaces.items()))
    if len(envs.spaces) > 1 or not _entries(spaces, spaces.zero_observation(1)):
        return {}
    rng, deadline, episodes = np.random.default_rng(0), time.monotonic() + _SECONDS, list[list[nests.Nest]]()
    with contextlib.suppress(Exception):  # An env may refuse an action that its policy would never take.
        while len(episodes) < _EPISODES and time.monotonic() < deadline:
            envs.start(rng.integers(2**30, size=envs.size).tolist())
            playing, ticks = defaultdict[int, list[nests.Nest]](list), 0
            while ticks < _ROWS and time.monotonic() < deadline:
                places, tick, *_ = envs.receive()
                if not tick:
                    continue
                step, ticks = tick.agents[agent], ticks + 1
                for row, place in enumerate(places[:_EPISODES]):
                    if step.step_type[row] == FIRST:
                        playing[place] = []
                        episodes.append(playing[place])
                    playing[place].append(nests.take(step.observation, [row]))
                envs.send({agent: legal_actions(spaces, step.observation, rng.standard_normal)})
    played = [_entries(spaces, nests.concatenate(rows)) for rows in episodes if len(rows) > 1]
    return {x: _summary([one[x] for one in played]) for x in played[0]} if len(played) >= _LEAST_EPISODES else {}


def check_starts(env: Starts, spaces: Spaces, declared: Spaces, pieces: Iterable[Trajectory], source: object) -> None:
    """Refuses episodes that start at a grossly other scale or offset than the env's.

    `pieces` are episodes or windows. If none begins an episode, their first rows stand in.
    """
    sample, openers, deadline = [], [], time.monotonic() + 5 * _SECONDS
    for piece in itertools.takewhile(lambda _: time.monotonic() < deadline, pieces):
        sample.append(_entries(spaces, piece.observation))
        for first in np.flatnonzero(piece.step_type[:-1] == FIRST):
            end = first + np.argmax(piece.step_type[first:] == LAST)
            openers.append({name: values[first : end + 1] for name, values in sample[-1].items()})
    everything = {name: np.concatenate([one[name] for one in sample]) for name in env if sample}
    are_standard = (abs(x.mean()) < 0.1 and abs(x.std() - 1) < 0.1 for x in everything.values() if np.ptp(x))
    is_normalized = len(sample) >= _LEAST_EPISODES and all(are_standard)
    bounds = (nests.map_leaves(lambda x: np.stack([x.low, x.high]), one.observation) for one in (spaces, declared))
    ours, theirs = (_entries(spaces, one) for one in bounds)
    logged = {name: _summary([one[name][:_ROWS] for one in openers or sample]) for name in everything}
    # An entry that starts wider with the env's steps explains why a constant one does too.
    starts_wider = any(logged[x][0] > _STEP_SCALE * env[x][0] > 0 < logged[x][1] < _GAP * env[x][1] for x in logged)
    for name, values in everything.items():
        size, step, spread, drift, low, high = env[name]
        their_size, their_step, their_spread, _, their_low, their_high = logged[name]
        least, most = np.quantile(values, [0.001, 0.999], method="nearest")
        # A constant, a clock or a rare event shows no unit.
        if not (spread or step) or least == most or len(values) < _LEAST_VALUES:
            continue
        is_larger = their_size > _SCALE * size > 0 and _is_scaled(their_step, step, their_size / size)
        is_smaller = size > _SCALE * max(-least, most) and _is_scaled(step, their_step, size / max(their_size, 1e-30))
        gap = max(least - high - _DRIFT_STEPS * max(drift, 0), low - most - _DRIFT_STEPS * max(-drift, 0))
        is_shifted = gap > _GAP * max(high - low, most - least) and their_spread <= _GAP * spread
        is_apart = their_low > high or their_high < low or not 1 / _GAP < their_size / (size or 1) < _GAP
        is_elsewhere = (is_larger and not starts_wider) or is_smaller or is_shifted or (is_normalized and is_apart)
        is_declared = (ours[name] != theirs[name]).any() and -1e30 < theirs[name][0] <= low <= high <= theirs[name][1]
        if ((is_larger or is_smaller) and step) or (is_elsewhere and not is_declared):
            raise ConfigError(
                f"{source} seems to be in other units than the env: {name} runs from {their_low:.4g} to "
                f"{their_high:.4g} in the first steps of its episodes, and from {low:.4g} to {high:.4g} in the "
                "env's. Convert the data to the env's units, and undo any normalisation. If it only starts elsewhere, "
                "say so: in a Minari dataset, declare finite bounds, other than the env's, that hold both ranges."
                + _OPT_OUT
            )


def _entries(spaces: Spaces, observation: nests.Nest) -> dict[str, np.ndarray]:
    """Splits observations `[N, ...]` into `[N]` for each entry of their small float fields."""
    return {
        f"entry {entry} of its {path}": column
        for (path, spec), rows in zip(
            nests.named_leaves(spaces.observation, "observation"), nests.leaves(observation), strict=True
        )
        if spec.dtype.kind == "f" and spec.size <= _MOST_ENTRIES
        for entry, column in enumerate(rows.reshape(len(rows), -1).T.astype(float))
    }


def _summary(episodes: list[np.ndarray]) -> tuple[float, ...]:
    """Returns one entry's usual size at the start, the spreads of its steps and starts, its mean step and its range."""
    values, steps = np.concatenate(episodes), np.concatenate([np.diff(one) for one in episodes])
    size = np.quantile(np.abs(np.concatenate([one[:2] for one in episodes])), 0.75)
    step, spread = (np.ptp(np.quantile(x, [0.05, 0.95])) for x in (steps, [one[0] for one in episodes]))
    step *= step > 1e-5 * np.abs(values).max()  # Less is rounding in float32.
    return tuple(map(float, (size, step, spread, steps.mean(), values.min(), values.max())))


def _is_scaled(long_step: float, short_step: float, factor: float) -> bool:
    """Whether the steps differ by about `factor`, as they do in other units. A policy can change them somewhat."""
    return max(_STEP_SCALE, factor / _SCALE) * short_step <= long_step <= factor * _SCALE * short_step
