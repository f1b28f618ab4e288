"""Env parameters: plain data, which may follow a schedule in env steps."""

import bisect
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.core import plain_data
from distrl.core.settings import is_number

MOST_BYTES = 1 << 16
_SHORTEST_SCHEDULE = 100  # Env steps. Smaller numbers are more likely to be a grid's cells than a schedule's steps.
_AS_DATA = "If those pairs are data, write [(0, THE_LIST)]."

# Values by name, as `plain_data.encode` gives them. They travel and are stored in this form, and compare with ==.
Encoded = dict[str, Any]


def encoded(values: Mapping[str, Any]) -> Encoded:
    """Encodes each value. Raises `ValueError` unless they are plain data, and small enough."""
    result = {}
    for name, value in values.items():
        try:
            result[name] = plain_data.encode(value)
        except TypeError as error:
            raise ValueError(
                f"has {error} in {name!r}, but takes only numbers, text, None, NumPy arrays, and lists, tuples, sets "
                "and dicts of those."
            ) from None
    as_json(result)
    return result


def as_json(values: Encoded) -> str:
    """Returns the values as text. Raises `ValueError` if that is too long."""
    text = json.dumps(values, allow_nan=False)
    if len(text) > MOST_BYTES:
        raise ValueError(f"can hold {MOST_BYTES:,} bytes at most. Keep the data in the env, and name it here.")
    return text


def as_metrics(values: Encoded) -> dict[str, Any]:
    """Returns the values as fields of a row of metrics."""
    return {f"env_parameters/{name}": plain_data.untagged(value) for name, value in values.items()}


def as_setting(values: Encoded) -> dict[str, Any]:
    """Returns an `Experiment.env_parameters` that keeps these values, even one that looks like a schedule."""
    return {name: [(0, plain_data.decode(value))] for name, value in values.items()}


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Raises `ValueError` for a value that is not plain data, and for pairs that are not clearly a schedule."""
    encoded(parameters)
    for name, points in parameters.items():
        if not _is_schedule(points):
            continue
        steps, values = map(list, zip(*points, strict=True))
        start = f"has a schedule for {name!r} at the env steps {steps}"
        if steps[0] != 0 or steps != sorted(set(steps)):
            raise ValueError(f"{start}, which must rise from 0. {_AS_DATA}")
        if 0 < steps[-1] < _SHORTEST_SCHEDULE and all(map(is_number, values)):
            raise ValueError(f"{start}, which would be over at once. {_AS_DATA}")


def parameters_at(parameters: Mapping[str, Any] | None, env_steps: float = math.inf) -> Encoded:
    """Returns the values that the schedules have after so many env steps, or at their ends."""
    return encoded({name: _at(x, env_steps) if _is_schedule(x) else x for name, x in (parameters or {}).items()})


def _is_schedule(value: Any) -> bool:
    pairs = value if isinstance(value, list | tuple) else ()
    return bool(pairs) and all(isinstance(x, list | tuple) and len(x) == 2 and is_number(x[0]) for x in pairs)


def _at(points: Any, env_steps: float) -> Any:
    """Returns a schedule's value. Numbers are interpolated, and anything else holds until the next point."""
    steps, values = zip(*points, strict=True)
    held = values[bisect.bisect_right(steps, env_steps) - 1]
    if len(points) == 1 or not all(is_number(value) and math.isfinite(value) for value in values):
        return held
    between = float(np.interp(env_steps, steps, values))
    return held + int(between - held) if all(isinstance(value, numbers.Integral) for value in values) else between
