"""Turns gymnasium spaces into specs, and what envs return into arrays that match them.

A `Sequence` or a `Graph` is padded to the fixed arrays that `core.fields` describes.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.fields import EDGE_PRESENT, EDGES, ITEMS, LINKS, NODES, PRESENCE_OF, PRESENT, is_padded, one_item
from distrl.core.nests import Nest
from distrl.core.resolution import NOTICEABLE, is_too_narrow, too_narrow
from distrl.core.specs import Spaces, Spec
from distrl.system.notices import Topic

REWARD = Spec(False, np.dtype(np.float32), np.array(-np.inf), np.array(np.inf))
FLAG = Spec(False, np.dtype(bool), np.array(False), np.array(True))
MaxItems = int | Mapping[str, int] | None

_PRESENT = Spec(True, np.dtype(bool), np.array(False), np.array(True), marks_padding=True)
_LINK = Spec(False, np.dtype(np.int32), np.zeros(2, np.int32), np.full(2, np.iinfo(np.int32).max, np.int32))

log = logging.getLogger(__name__)


class EnvError(RunError):
    """An env returned something that cannot be trained on."""

    def about(self, owner: str) -> str:
        """Returns the message for a value that is not an env's. `owner`, such as "The", goes before its path."""
        return str(self).replace("The env's", owner, 1)


class NotFinite(EnvError):
    """An env returned NaN or infinity. Unlike a wrong shape, that may not happen again."""


def to_spaces(
    observation_space: spaces.Space, action_space: spaces.Space, stacked: bool = False, max_items: MaxItems = None
) -> Spaces:
    """Converts an agent's gymnasium spaces, and refuses those that cannot be trained on."""
    observation = to_spec(observation_space, "observation", max_items)
    specs = Spaces(observation, to_spec(action_space, "action"), stacked)
    if not nests.leaves(specs.observation) or not nests.leaves(specs.action):
        raise ConfigError("The env's observation or action has no numbers in it, so there is nothing to train on.")
    for path, spec in nests.named_leaves(specs.action, "action"):
        if spec.dtype.itemsize > 4 and not spec.categorical:
            low, high = spec.low[spec.bounded], spec.high[spec.bounded]
            for entry in np.flatnonzero(is_too_narrow(np.abs(high), high - low) & (high - low > NOTICEABLE)):
                raise too_narrow(f"The env's {path} space", low[entry], high[entry])
    return specs


def is_text(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Text) or (space.dtype is not None and np.dtype(space.dtype).kind in "US")


@functools.cache
def _mention_text(path: str) -> None:
    log.info(f"leaving out {path}, which is text.", extra={"topic": Topic.ABOUT_ENV})


def to_spec(space: spaces.Space, path: str, max_items: MaxItems = None) -> Nest:
    """Converts one gymnasium space to a nest of `Spec`. Text in an observation is left out."""
    if is_text(space) and path.startswith("observation"):
        _mention_text(path)
        return ()
    if isinstance(space, spaces.Dict):
        if not all(isinstance(key, str) for key in space):
            raise ConfigError(f"The env's {path} has keys that are not strings: {list(space)}. Rename them.")
        parts = {key: to_spec(space[key], f"{path}/{key}", max_items) for key in sorted(space)}
        return {key: part for key, part in parts.items() if nests.leaves(part)}
    if isinstance(space, spaces.Tuple):
        return tuple(to_spec(part, f"{path}/{index}", max_items) for index, part in enumerate(space))
    if isinstance(space, spaces.Sequence | spaces.Graph) and path.startswith("observation"):
        return padded_spec(space, path, max_items)
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        low, high = np.array(space.start), np.array(np.add(space.start, space.n) - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, np.add(space.start, space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise ConfigError(
            f"The env's {path} is {space}, which distrl cannot train on. Wrap the env so that it uses Box, Discrete, "
            "MultiDiscrete or MultiBinary, alone or in Dict and Tuple."
        )
    dtype = np.dtype(space.dtype)
    return Spec(not isinstance(space, spaces.Box), dtype, low.astype(dtype), high.astype(dtype))


def to_gymnasium(spec: Nest) -> spaces.Space:
    """Returns the gymnasium space for a nest of specs. A set or a graph is the Dict of its padded arrays."""
    if isinstance(spec, dict):
        return spaces.Dict({key: to_gymnasium(part) for key, part in spec.items()})
    if isinstance(spec, tuple):
        return spaces.Tuple(map(to_gymnasium, spec))
    if not spec.categorical:
        return spaces.Box(spec.low.astype(spec.dtype), spec.high.astype(spec.dtype), dtype=spec.dtype)
    if not spec.shape:
        return spaces.Discrete(int(spec.choices[0]), start=int(spec.low))
    if spec.dtype == bool or (spec.dtype == np.int8 and not spec.low.any() and (spec.high == 1).all()):
        return spaces.MultiBinary(spec.shape[0] if len(spec.shape) == 1 else list(spec.shape))
    return spaces.MultiDiscrete(spec.choices.reshape(spec.shape), spec.dtype, start=spec.low)


def stack(spec: Nest, values: Sequence[Any], path: str) -> Nest:
    """Stacks one value from each env into a nest of `[envs, ...]` arrays."""
    if isinstance(spec, Spec):
        return conform(spec, values, len(values), path)
    if is_padded(spec):
        values = [value if has_form(spec, value) else _padded(spec, value, path) for value in values]
    parts = {}
    for key in spec if isinstance(spec, dict) else range(len(spec)):
        try:
            column = [value[key] for value in values]
        except (LookupError, TypeError):
            raise EnvError(f"The env's {path} has no {path}/{key}, which its space declares.") from None
        parts[key] = stack(spec[key], column, f"{path}/{key}")
    return parts if isinstance(spec, dict) else tuple(parts.values())


def _padded(spec: Nest, value: Any, path: str) -> Nest:
    try:
        return pad(spec, value, path)
    except RunError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise EnvError(f"The env's {path} ({type(value).__name__}) does not fit its space: {error}.") from None


def conform_batch(spec: Nest, batch: Any, path: str) -> Nest:
    """Copies a nest of arrays that have a batch axis already."""

    def walk(part: Nest, values: Any, at: str) -> Nest:
        if isinstance(part, Spec):
            if np.ndim(values) <= part.low.squeeze().ndim:
                raise EnvError(f"The {at} has shape {np.shape(values)}, but needs a batch axis before {part.shape}.")
            return conform(part, values, len(values), at)
        if is_padded(part) and not has_form(part, values):  # A vector env lists each env's own.
            return stack(part, values, at)
        if isinstance(part, dict):
            return {key: walk(inner, values[key], f"{at}/{key}") for key, inner in part.items()}
        return tuple(walk(inner, values[index], f"{at}/{index}") for index, inner in enumerate(part))

    try:
        return walk(spec, batch, path)
    except (LookupError, TypeError):
        fields = ", ".join(name for name, _ in nests.named_leaves(spec, path))
        raise EnvError(f"A batch needs an array for each of {fields}, with a batch axis of its own.") from None


def conform(spec: Spec, values: Any, count: int, path: str) -> np.ndarray:
    """Copies `count` values into one array of the spec's shape and dtype. Stray axes of size 1 are forgiven."""
    shape = (count, *spec.shape)
    try:
        array = _converted(spec, values, path)
    except (ValueError, TypeError, OverflowError):
        array = values = np.array([_conform_one(spec, value, path) for value in values])
    if array.shape != shape:
        array = np.array([_conform_one(spec, value, path) for value in array])
    # On a small array, count_nonzero takes a quarter of the time of any() or all().
    if spec.categorical:
        if np.count_nonzero((array < spec.low) | (array > spec.high)):
            raise EnvError(f"The env's {path} left its space, which runs from {spec.low} to {spec.high}: {array}.")
    elif array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        raise NotFinite(f"The env's {path} holds NaN or infinity, but must be finite.")
    elif spec is not FLAG:
        spec.watch.add(values, path)
    return array


def _converted(spec: Spec, values: Any, path: str) -> np.ndarray:
    """Casts values to the spec's dtype, and refuses a cast that would change a whole number."""
    if spec.dtype.kind not in "iu":
        return np.array(values, spec.stored_dtype)
    given = np.array(values)
    if given.dtype == spec.dtype:
        return given
    # A plain cast would turn pixels from 0 to 1 into zeros, and 256 into 0, without a word.
    with np.errstate(invalid="ignore"):
        array = given.astype(spec.dtype)
    if given.dtype.kind in "fiu" and len(lost := given[array != given]):
        raise EnvError(
            f"The env's {path} holds {lost[0]}, which {spec.dtype} cannot. Fix the values or the space's dtype."
        )
    return array


def _conform_one(spec: Spec, value: Any, path: str) -> np.ndarray:
    """Converts one env's value to the spec's shape and dtype, or says what is wrong with it."""
    try:
        array = _converted(spec, value, path)
    except (ValueError, TypeError, OverflowError):
        raise EnvError(f"The env's {path} is {value!r:.200}, but should be numbers of shape {spec.shape}.") from None
    if array.squeeze().shape != spec.low.squeeze().shape:
        raise EnvError(f"The env's {path} has shape {array.shape}, but should have {spec.shape}.")
    return array.reshape(spec.shape)


def unstack(batch: Nest) -> list[Any]:
    """Splits a nest of `[envs, ...]` arrays into one value for each env."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in unstack(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(unstack, batch), strict=True))
    if batch.ndim > 1:
        return list(batch)
    return batch.tolist() if batch.dtype.kind in "iu" else [np.asarray(value) for value in batch]


def check_value(space: Any, value: Any, path: str) -> None:
    """Raises `EnvError` unless a value is in its space as gymnasium defines it, dtype included."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            try:
                part = value[key]
            except (LookupError, TypeError):
                raise EnvError(f"The env's {path} has no {key!r}, which its space declares.") from None
            check_value(subspace, part, f"{path}/{key}")
    elif not is_text(space) and not space.contains(value):
        kind = type(value).__name__ if space.shape is None else f"{np.asarray(value).dtype} of shape {np.shape(value)}"
        raise EnvError(f"The env's {path} is {value!r:.200} ({kind}), which is not in its space, {space}.")


def padded_spec(space: Any, path: str, max_items: MaxItems) -> Nest:
    """Returns the specs of the fixed arrays that a `Sequence` or a `Graph` is padded to."""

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
    """Returns the specs with a new first axis of size `count`."""

    def repeat(leaf: Spec) -> Spec:
        low, high = (np.broadcast_to(bound, (count, *leaf.shape)) for bound in (leaf.low, leaf.high))
        return dataclasses.replace(leaf, low=low, high=high)

    return nests.map_leaves(repeat, spec)


def has_form(spec: Nest, value: Any) -> bool:
    """Whether a set or a graph is padded already."""
    return isinstance(value, Mapping) and value.keys() == spec.keys()


def pad(spec: Nest, value: Any, path: str) -> Nest:
    """Pads one env's set or graph. A value that is not of its space may raise any of Python's errors."""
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
    """Returns the items one by one. With `stack=True`, a `Sequence` has an array for each of their leaves."""
    is_of_arrays = isinstance(value, tuple) and value and all(isinstance(x, np.ndarray | Mapping) for x in value)
    if isinstance(value, Mapping) or (isinstance(spec, tuple) and is_of_arrays):
        columns = nests.map_leaves(lambda _, column: column, spec, value)
        return [nests.unflatten(spec, list(row)) for row in zip(*nests.leaves(columns), strict=True)]
    return value


def _parts_of_graph(spec: Nest, graph: Any) -> dict[str, Sequence[Any]]:
    """Returns a graph's nodes, links and edges, and checks that they fit together."""
    nodes, edges, links = (() if part is None else part for part in graph)
    parts = {NODES: _listed(spec[NODES], nodes), LINKS: links}
    if len(links) and not 0 <= np.min(links) <= np.max(links) < len(parts[NODES]):
        raise ValueError(f"{LINKS} must hold indices of its {len(parts[NODES])} nodes")
    if EDGES in spec:
        parts[EDGES] = _listed(spec[EDGES], edges)
        if len(parts[EDGES]) != len(links):
            raise ValueError(f"it has {len(parts[EDGES])} {EDGES} and {len(links)} {LINKS}")
    return parts
