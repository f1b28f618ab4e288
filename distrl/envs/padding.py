"""Pads gymnasium's `Sequence` and `Graph` to the fixed arrays that `core.fields` describes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.fields import EDGE_PRESENT, EDGES, ITEMS, LINKS, NODES, PRESENCE_OF, PRESENT, one_item
from distrl.core.nests import Nest
from distrl.core.specs import Spec

MaxItems = int | Mapping[str, int] | None

_PRESENT = Spec(True, np.dtype(bool), np.array(False), np.array(True), marks_padding=True)
_LINK = Spec(False, np.dtype(np.int32), np.zeros(2, np.int32), np.full(2, np.iinfo(np.int32).max, np.int32))


def padded_spec(space: Any, path: str, max_items: MaxItems, to_spec: Callable[..., Nest]) -> Nest:
    def item(inner: Any) -> Nest:
        spec = to_spec(inner, path, 1)
        if not nests.leaves(spec) or any(leaf.marks_padding for leaf in nests.leaves(spec)):
            raise ConfigError(f"The env's {path} has items of {inner}. Give each item some numbers, of a fixed shape.")
        return spec

    if isinstance(space, spaces.Sequence):
        return _repeated({ITEMS: item(space.feature_space), PRESENT: _PRESENT}, _maximum(max_items, path))
    nodes = {NODES: item(space.node_space), PRESENT: _PRESENT}
    edges = {LINKS: _LINK, EDGE_PRESENT: _PRESENT}
    if space.edge_space is not None:
        edges[EDGES] = item(space.edge_space)
    most_nodes, most_edges = (_maximum(max_items, f"{path}/{part}") for part in (NODES, EDGES))
    return _repeated(nodes, most_nodes) | _repeated(edges, most_edges)


def _maximum(max_items: MaxItems, path: str) -> int:
    most = max_items.get(path) if isinstance(max_items, Mapping) else max_items
    if not most:
        raise ConfigError(
            f"The env's {path} varies in size, and Experiment.max_items has no maximum for it. "
            f"Set that to a number, or to one for each such field, as in {{{path!r}: 32}}."
        )
    return most


def _repeated(spec: Nest, count: int) -> Nest:
    def repeat(leaf: Spec) -> Spec:
        low, high = (np.broadcast_to(bound, (count, *leaf.shape)) for bound in (leaf.low, leaf.high))
        return dataclasses.replace(leaf, low=low, high=high)

    return nests.map_leaves(repeat, spec)


def has_form(spec: Nest, value: Any) -> bool:
    """Whether it is padded already."""
    return isinstance(value, Mapping) and value.keys() == spec.keys()


def pad(spec: Nest, value: Any, path: str, stack: Callable[[Nest, Sequence[Any], str], Nest]) -> Nest:
    """One env's value. One that is not of its space raises what Python does."""
    parts = {ITEMS: _listed(spec[ITEMS], value)} if ITEMS in spec else _parts_of_graph(spec, value)
    padded = {}
    for name, items in parts.items():
        count, most = len(items), spec[PRESENCE_OF[name]].size
        if count > most:
            where = path if name == ITEMS else f"{path}/{NODES if name == NODES else EDGES}"
            raise ConfigError(
                f"The env's {where} has {count} items, but Experiment.max_items allows {most}. Raise that, and "
                "resume the run: the policy's weights fit any maximum."
            )
        padded[PRESENCE_OF[name]] = np.arange(most) < count
        padded[name] = nests.map_leaves(lambda leaf: _blank(leaf).copy(), spec[name])
        if count:
            nests.put(padded[name], slice(count), stack(nests.map_leaves(_one, spec[name]), items, f"{path}/{name}[i]"))
    return padded


_blank = functools.lru_cache(1024)(Spec.nearest_zeros)
_one = functools.lru_cache(1024)(one_item)


def _listed(spec: Nest, value: Any) -> Sequence[Any]:
    """The items one by one. With `stack=True`, a `Sequence` has an array for each of their leaves."""
    is_of_arrays = isinstance(value, tuple) and value and all(isinstance(x, np.ndarray | Mapping) for x in value)
    if isinstance(value, Mapping) or (isinstance(spec, tuple) and is_of_arrays):
        columns = nests.map_leaves(lambda _, column: column, spec, value)
        return [nests.unflatten(spec, list(row)) for row in zip(*nests.leaves(columns), strict=True)]
    return value


def _parts_of_graph(spec: Nest, graph: Any) -> dict[str, Sequence[Any]]:
    nodes, edges, links = (() if part is None else part for part in graph)
    parts = {NODES: _listed(spec[NODES], nodes), LINKS: links}
    if len(links) and not 0 <= np.min(links) <= np.max(links) < len(parts[NODES]):
        raise ValueError(f"{LINKS} must hold indices of its {len(parts[NODES])} nodes")
    if EDGES in spec:
        parts[EDGES] = _listed(spec[EDGES], edges)
        if len(parts[EDGES]) != len(links):
            raise ValueError(f"it has {len(parts[EDGES])} {EDGES} and {len(links)} {LINKS}")
    return parts
