"""Refuses logged observations whose episodes start at a grossly other scale or offset than the env's.

A log that starts mid-task differs too. It is told apart by its steps, which are as long as the env's.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, LAST, Trajectory
from distrl.envs.batch import Envs
from distrl.envs.trial import legal_actions

Starts = dict[str, tuple[float, ...]]  # The result of `_summary`, by the name of each entry of the observation.

_EPISODES, _LEAST_EPISODES, _ROWS, _SECONDS = 32, 4, 16, 2.0
_LEAST_VALUES = 100  # Fewer may all be of a moment at rest.
_MOST_ENTRIES = 512  # A larger field is an image or a scan.
_SCALE, _STEP_SCALE = 15.0, 5.0  # How many times larger or smaller the values, and their steps, must be.
_GAP = 3.0  # Between two ranges, in widths of the wider one.
_DRIFT_STEPS = 300  # A log may start this far into an episode.


def measure_starts(envs: Envs) -> Starts:
    """Plays the first steps of some episodes with random actions. The envs need a reset afterwards."""
    (agent, spaces), paced = next(iter(envs.spaces.items())), envs
    if len(envs.spaces) > 1 or not _entries(spaces, spaces.zero_observation(1)):
        return {}
    rng, deadline, episodes = np.random.default_rng(0), time.monotonic() + _SECONDS, list[list[nests.Nest]]()
    with contextlib.suppress(Exception):  # An env may refuse an action that its policy would never take.
        while len(episodes) < _EPISODES and time.monotonic() < deadline:
            paced.start(rng.integers(2**30, size=envs.size).tolist())
            playing, ticks = defaultdict[int, list[nests.Nest]](list), 0
            while ticks < _ROWS and time.monotonic() < deadline:
                places, tick, *_ = paced.receive()
                if not tick:
                    continue
                step, ticks = tick.agents[agent], ticks + 1
                for row, place in enumerate(places[:_EPISODES]):
                    if step.step_type[row] == FIRST:
                        playing[place] = []
                        episodes.append(playing[place])
                    playing[place].append(nests.take(step.observation, [row]))
                paced.send({agent: legal_actions(spaces, step.observation, rng.standard_normal)})
    played = [_entries(spaces, nests.concatenate(rows)) for rows in episodes if len(rows) > 1]
    return {x: _summary([one[x] for one in played]) for x in played[0]} if len(played) >= _LEAST_EPISODES else {}


def check_starts(env: Starts, spaces: Spaces, declared: Spaces, pieces: Iterable[Trajectory], source: object) -> None:
    """`pieces` are episodes or windows. If none begins an episode, their first rows stand in."""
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
            )


def _entries(spaces: Spaces, observation: nests.Nest) -> dict[str, np.ndarray]:
    """observation [N, ...] -> [N] for each entry of its small float fields."""
    return {
        f"entry {entry} of its {path}": column
        for (path, spec), rows in zip(
            nests.named_leaves(spaces.observation, "observation"), nests.leaves(observation), strict=True
        )
        if spec.dtype.kind == "f" and spec.size <= _MOST_ENTRIES
        for entry, column in enumerate(rows.reshape(len(rows), -1).T.astype(float))
    }


def _summary(episodes: list[np.ndarray]) -> tuple[float, ...]:
    """The usual size at the start, the spreads of the steps and of the starts, the mean step, and the range."""
    values, steps = np.concatenate(episodes), np.concatenate([np.diff(one) for one in episodes])
    size = np.quantile(np.abs(np.concatenate([one[:2] for one in episodes])), 0.75)
    step, spread = (np.ptp(np.quantile(x, [0.05, 0.95])) for x in (steps, [one[0] for one in episodes]))
    step *= step > 1e-5 * np.abs(values).max()  # Less is rounding in float32.
    return tuple(map(float, (size, step, spread, steps.mean(), values.min(), values.max())))


def _is_scaled(long_step: float, short_step: float, factor: float) -> bool:
    """Whether the steps differ by about `factor`, as they do in other units. A policy can change them somewhat."""
    return max(_STEP_SCALE, factor / _SCALE) * short_step <= long_step <= factor * _SCALE * short_step
