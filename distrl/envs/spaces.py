"""Turns gymnasium spaces into specs, and what envs return into arrays that match them."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.fields import is_padded
from distrl.core.nests import Nest
from distrl.core.resolution import NOTICEABLE, is_too_narrow, too_narrow
from distrl.core.specs import Spaces, Spec
from distrl.envs import padding
from distrl.envs.padding import MaxItems
from distrl.system.notices import Topic

REWARD = Spec(False, np.dtype(np.float32), np.array(-np.inf), np.array(np.inf))
FLAG = Spec(False, np.dtype(bool), np.array(False), np.array(True))

log = logging.getLogger(__name__)


class EnvError(RunError):
    """An env returned something that cannot be trained on."""

    def about(self, owner: str) -> str:
        """The message for a value that came from elsewhere. `owner`, such as "The", goes before the value's path."""
        return str(self).replace("The env's", owner, 1)


class NotFinite(EnvError):
    """Unlike a wrong form, it may not happen again."""


def to_spaces(
    observation_space: spaces.Space, action_space: spaces.Space, stacked: bool = False, max_items: MaxItems = None
) -> Spaces:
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
        return padding.padded_spec(space, path, max_items, to_spec)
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


def stack(spec: Nest, values: Sequence[Any], path: str) -> Nest:
    """Stacks one value from each env into a nest of `[envs, ...]` arrays."""
    if isinstance(spec, Spec):
        return conform(spec, values, len(values), path)
    if is_padded(spec):
        values = [value if padding.has_form(spec, value) else _padded(spec, value, path) for value in values]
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
        return padding.pad(spec, value, path, stack)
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
        if is_padded(part) and not padding.has_form(part, values):  # A vector env lists each env's own.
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
