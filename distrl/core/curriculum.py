"""Env parameters: plain data, which may follow a schedule in env steps."""

import bisect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

MOST_BYTES = 1 << 16


def as_json(values: Mapping[str, Any]) -> str:
    """Raises `ValueError` unless they are plain data. NumPy's numbers and arrays count as that."""
    try:
        text = json.dumps(values, allow_nan=False, default=lambda value: value.tolist())
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"has {values!r:.200}, but takes only finite numbers, text, lists and dicts.") from None
    if len(text) > MOST_BYTES:
        raise ValueError(f"can hold {MOST_BYTES:,} bytes at most. Keep the data in the env, and name it here.")
    return text


def check_parameters(parameters: Mapping[str, Any]) -> None:
    as_json(parameters)
    for name, value in parameters.items():
        steps = [point[0] for point in value] if _is_schedule(value) else []
        if steps and (steps[0] != 0 or steps != sorted(set(steps))):
            raise ValueError(
                f"has a schedule for {name!r} at the env steps {steps}, which must rise from 0. If those pairs are "
                "data, write [(0, THE_LIST)]."
            )


def parameters_at(parameters: Mapping[str, Any] | None, env_steps: int) -> dict[str, Any]:
    """As they come out of JSON, so that they are the same in every process."""
    values = {name: _at(x, env_steps) if _is_schedule(x) else x for name, x in (parameters or {}).items()}
    return dict(json.loads(as_json(values))) if values else {}


def _is_schedule(value: Any) -> bool:
    pairs = value if isinstance(value, list | tuple) else ()
    return bool(pairs) and all(
        isinstance(x, list | tuple) and len(x) == 2 and type(x[0]) in (int, float) for x in pairs
    )


def _at(points: Any, env_steps: int) -> Any:
    """Numbers are joined by straight lines, and whole ones stay whole. Anything else holds until the next point."""
    steps, values = zip(*points, strict=True)
    held = values[bisect.bisect_right(steps, env_steps) - 1]
    if not all(type(value) in (int, float) for value in values):
        return held
    between = float(np.interp(env_steps, steps, values))
    return held + int(between - held) if all(type(value) is int for value in values) else between
