"""The fields of an observation: its arrays, except that the arrays of a set or a graph make one field together.

Those are padded along their first axis. A set is `{items, present}`, and a graph is `{nodes, present, edge_links,
edge_present}`, with `edges` if they have features.
"""

import dataclasses
import fnmatch
import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.specs import Spec

ITEMS, PRESENT = "items", "present"
NODES, EDGES, LINKS, EDGE_PRESENT = "nodes", "edges", "edge_links", "edge_present"
PRESENCE_OF = {ITEMS: PRESENT, NODES: PRESENT, EDGES: EDGE_PRESENT, LINKS: EDGE_PRESENT}


class Field(NamedTuple):
    """One field of an observation: the keys that lead to it, and its specs."""

    keys: tuple[str | int, ...]
    spec: Nest

    def of(self, observation: Nest) -> Nest:
        return functools.reduce(operator.getitem, self.keys, observation)


def is_padded(spec: Nest) -> bool:
    """Whether these are the specs of a set or a graph."""
    return isinstance(spec, dict) and getattr(spec.get(PRESENT), "marks_padding", False)


def fields_of(spec: Nest) -> dict[str, Field]:
    """Returns the fields by path, such as `observation/arm/0`, in the order of the leaves."""

    def walk(part: Nest, keys: tuple[str | int, ...]) -> Iterator[Field]:
        if isinstance(part, Spec) or is_padded(part):
            yield Field(keys, part)
            return
        for key in sorted(part) if isinstance(part, dict) else range(len(part)):
            yield from walk(part[key], (*keys, key))

    return {_path_of(field.keys): field for field in walk(spec, ())}


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """Returns the paths that fit the pattern, or else those of the fields inside it."""
    found = [path for path in paths if pattern == path or fnmatch.fnmatchcase(path, pattern)]
    return found or [path for path in paths if path.startswith(f"{pattern}/")]


def joined(spec: Nest, fields: dict[str, Field], parent: str, paths: Sequence[str]) -> dict[str, Field]:
    """Returns `fields` with one field at the path `parent` in place of those at `paths`, which lie inside it."""
    keys = fields[paths[0]].keys
    depth = next(depth for depth in range(len(keys)) if _path_of(keys[:depth]) == parent)
    whole = Field(keys[:depth], None)
    whole = whole._replace(spec=whole.of(without(spec, fields_of(spec).keys() - set(paths))))
    return {parent if path in paths else path: whole if path in paths else field for path, field in fields.items()}


def _path_of(keys: Sequence[str | int]) -> str:
    return "/".join(["observation", *map(str, keys)])


def without(spec: Nest, paths: Collection[str], path: str = "observation") -> Nest:
    """Returns the specs without the fields at `paths`. A tuple keeps its length, and gets `()` in their place."""
    if path in paths:
        return ()
    if isinstance(spec, dict):
        parts = {key: without(part, paths, f"{path}/{key}") for key, part in spec.items()}
        return {key: part for key, part in parts.items() if nests.leaves(part)}
    if isinstance(spec, tuple):
        return tuple(without(part, paths, f"{path}/{index}") for index, part in enumerate(spec))
    return spec


def one_item(spec: Nest) -> Nest:
    """Returns the specs of padded arrays without their first axis."""
    return nests.map_leaves(lambda leaf: dataclasses.replace(leaf, low=leaf.low[0, ...], high=leaf.high[0, ...]), spec)


def unsized(spec: Nest) -> Nest:
    """Returns the specs in a form that is the same for any maximum of items, as a network's weights are."""
    if is_padded(spec):
        return one_item(spec)
    if isinstance(spec, dict):
        return {key: unsized(part) for key, part in spec.items()}
    return tuple(map(unsized, spec)) if isinstance(spec, tuple) else spec


def presences(spec: Nest) -> dict[str, Field]:
    """Returns, by the path of each padded array, the array that says which of its rows are items."""
    return {
        leaf: Field((*field.keys, PRESENCE_OF[part]), field.spec[PRESENCE_OF[part]])
        for path, field in fields_of(spec).items()
        if is_padded(field.spec)
        for part in PRESENCE_OF.keys() & field.spec.keys()
        for leaf, _ in nests.named_leaves(field.spec[part], f"{path}/{part}")
    }
