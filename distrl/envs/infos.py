"""Reads named numbers out of what envs return as `info`. NaN stands for a name that is absent.

A NaN that the env itself gives becomes infinity. Metrics leave that out too, and a cost with a limit refuses it.
"""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.envs.spaces import EnvError

_ABSENT = object()


def no_infos(names: Sequence[str], size: int) -> dict[str, np.ndarray]:
    """Returns a column of NaN for each name."""
    return {name: np.full(size, np.nan) for name in names}


def plain_infos(names: Sequence[str], infos: Sequence[Any]) -> dict[str, np.ndarray]:
    """Returns a column for each name, from one `info` for each env."""
    return {name: np.array([_number(_find(info, name), name) for info in infos]) for name in names}


def team_infos(names: Sequence[str], infos: Sequence[Any], agents: Sequence[Any]) -> dict[str, np.ndarray]:
    """Returns a column for each name, from multi-agent envs.

    An entry is the mean over the agents whose own info has the name, or else that of the top-level value.
    """
    return {name: np.array([_team_mean(info, name, agents) for info in infos]) for name in names}


def vector_infos(names: Sequence[str], info: Any, stepped: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a column for each name, from a vector env's dict of arrays. Its `_key` says which envs gave `key`."""
    columns = no_infos(names, len(stepped))
    for name, column in columns.items():
        if (values := _find(info, name)) is _ABSENT:
            continue
        parent, slash, key = name.rpartition("/")
        masks = (_find(info, f"_{name}"), _find(info, f"{parent}{slash}_{key}"))
        given = stepped & next((np.asarray(mask, bool) for mask in masks if mask is not _ABSENT), True)
        has_one_each = _is_list(values) and len(values) == len(stepped)
        if not has_one_each:
            column[given] = _number(values, name) if given.any() else math.nan
        elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
            column[given] = np.where(np.isnan(values), np.inf, values)[given]
        else:
            column[given] = [_number(values[env], name) for env in given.nonzero()[0]]
    return columns


def numbers_in(info: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Returns every single number in one env's `info`, by its path."""
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{key}/")
            continue
        with contextlib.suppress(EnvError, ValueError, TypeError):
            found[f"{prefix}{key}"] = _number(value, key)
    return found


def _find(info: Any, name: str) -> Any:
    """Returns the value at a path such as `outer/inner`, or `_ABSENT`."""
    if not isinstance(info, Mapping):
        return _ABSENT
    # A key may hold a slash of its own.
    if name in info:
        return info[name]
    key, slash, rest = name.partition("/")
    return _find(info.get(key), rest) if slash else _ABSENT


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _number(value: Any, name: str) -> float:
    """Converts a value to one float, or raises `EnvError`."""
    if value is _ABSENT:
        return math.nan
    number = value
    while _is_list(number) and len(number) == 1:
        number = number[0]
    if isinstance(number, numbers.Real) or (not _is_list(number) and np.asarray(number).dtype.kind in "biuf"):
        return math.inf if math.isnan(number) else float(number)
    raise EnvError(
        f"The env's info[{name!r}] is {value!r:.200}, but should be one number. Make it one, or in "
        "Experiment.info_metrics or constraints, name a number inside it, as in 'outer/inner'."
    )


def _team_mean(info: Any, name: str, agents: Sequence[Any]) -> float:
    if not isinstance(info, Mapping):
        return math.nan
    by_agent = [value for agent in agents if (value := _find(info.get(agent), name)) is not _ABSENT]
    if by_agent:
        return _mean(by_agent, name)
    shared = _find(info, name)
    return _mean(shared if _is_list(shared) else [shared], name)


def _mean(values: Iterable[Any], name: str) -> float:
    known = [number for value in values if math.isfinite(number := _number(value, name))]
    return sum(known) / len(known) if known else math.nan
