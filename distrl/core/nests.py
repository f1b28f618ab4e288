"""Nests: dicts and tuples of arrays, to any depth.

The first nest given to a function sets the structure, so the others may have extra keys, or keys in another order.
These run on every env step, where dm-tree's structure checks would cost more than a small policy does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Nest = Any  # An array, or dicts and tuples of arrays to any depth.
_SEQUENCES, _CONTAINERS = (tuple, list), (dict, tuple, list)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Calls `function` on each leaf, with the matching leaves of `others`, and returns a nest of the results."""
    if isinstance(nest, dict):
        return {key: map_leaves(function, nest[key], *(other[key] for other in others)) for key in sorted(nest)}
    if isinstance(nest, _SEQUENCES):
        parts = [map_leaves(function, part, *(other[i] for other in others)) for i, part in enumerate(nest)]
        return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
    return function(nest, *others)


def leaves(nest: Nest) -> list[Any]:
    """Returns the leaves, in the order of their sorted keys."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    elif not isinstance(nest, _SEQUENCES):
        return [nest]
    flat = []
    for part in nest:
        if isinstance(part, _CONTAINERS):
            flat += leaves(part)
        else:
            flat.append(part)
    return flat


def unflatten(nest: Nest, flat: list[Any]) -> Nest:
    """Returns a nest with the structure of `nest` and the leaves in `flat`."""
    remaining = iter(flat)
    return map_leaves(lambda _: next(remaining), nest)


def named_leaves(nest: Nest, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves with their paths, such as `observation/arm/0`."""
    if isinstance(nest, Mapping):
        parts = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, _SEQUENCES):
        parts = list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    else:
        yield prefix, nest
        return
    for key, part in parts:
        yield from named_leaves(part, f"{prefix}/{key}" if prefix else str(key))


def take(nest: Nest, index: Any) -> Nest:
    """Returns `leaf[index]` for each leaf."""
    return map_leaves(lambda leaf: leaf[index], nest)


def put(nest: Nest, index: Any, values: Nest) -> None:
    """Sets `leaf[index]` of each leaf to the matching one of `values`."""
    for leaf, value in zip(leaves(nest), leaves(values), strict=True):
        leaf[index] = value


def zeros_like_rows(nest: Nest, *batch: int) -> Nest:
    """Returns zeros `[*batch, ...]` for each leaf `[B, ...]`."""
    return map_leaves(lambda leaf: np.zeros((*batch, *leaf.shape[1:]), leaf.dtype), nest)


def concatenate(parts: Sequence[Nest]) -> Nest:
    """Joins nests of arrays along their first axis."""
    return parts[0] if len(parts) == 1 else map_leaves(lambda *arrays: np.concatenate(arrays), *parts)


def merge_axes(nest: Nest) -> Nest:
    """Reshapes each leaf `[B, T, ...]` to `[B * T, ...]`."""
    return map_leaves(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), nest)
