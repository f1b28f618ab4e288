"""Brings a curriculum's values to each env, in this process and in the workers that it forks."""

import inspect
import json
import math
import mmap
import numbers
import weakref
import zlib
from collections.abc import Collection, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from distrl.core import plain_data
from distrl.core.curriculum import MOST_BYTES, Encoded, as_json
from distrl.core.errors import ConfigError, did_you_mean
from distrl.envs.tensors import Simulator
from distrl.envs.wrappers.layers import layers_of

_HEADER = 8  # A checksum and a length.
_shared = mmap.mmap(-1, _HEADER + MOST_BYTES)


def set_parameters(values: Encoded) -> None:
    """Makes these the values that every env takes next."""
    text = as_json(values).encode()
    data = zlib.crc32(text).to_bytes(4, "little") + len(text).to_bytes(4, "little") + text
    _shared[: len(data)] = data


def follow_parameters(layers: Sequence[Any], first: Encoded) -> None:
    """Has an env take the values of `set_parameters`, and `first` until there are some. `layers` is innermost first."""
    if not hasattr(layers[0], "single_observation_space"):
        _OnReset(layers, first)
        return
    vector, remote = layers[0], set()
    if isinstance(vector, Simulator):
        layers = [*vector.layers, *layers]
    own = {name for name in first if any(_is_attribute(layer, name) for layer in layers)}
    if isinstance(vector, AsyncVectorEnv):
        remote = {name for name in first if all(vector.call("has_wrapper_attr", name))}
    if isinstance(vector, SyncVectorEnv):
        for env in vector.envs:
            _OnReset(layers_of(env), first, used_elsewhere=own)
    else:
        _refuse(first.keys() - own - remote, layers, "It is a vector env, which resets its envs without options")
    _OnChange(layers, first, own, remote)


def _newest(known: bytes) -> bytes:
    """Returns the JSON of the latest values, or `known` if there are none or they are being written."""
    text = _shared[_HEADER : _HEADER + int.from_bytes(_shared[4:_HEADER], "little")]
    return text if text and zlib.crc32(text) == int.from_bytes(_shared[:4], "little") else known


def _decoded(text: bytes) -> dict[str, Any]:
    return {name: plain_data.decode(value) for name, value in json.loads(text).items()}


class _Options(dict):
    """The options of a reset. It adds the name of each entry that the env reads to `used`."""

    def __init__(self, values: dict[str, Any], used: set[str]) -> None:
        super().__init__(values)
        self._used = used

    def __getitem__(self, name: str) -> Any:
        self._used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        self._used.add(name)
        return super().pop(name, *default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        self._used.add(name)
        return super().setdefault(name, default)

    def __iter__(self) -> Any:
        self._used.update(super().__iter__())
        return super().__iter__()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return {name: self[name] for name in self}.values()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class _OnReset:
    """Takes the place of the outermost layer's `reset`, and passes it the values as attributes and as options."""

    def __init__(self, layers: Sequence[Any], first: Encoded, used_elsewhere: Collection[str] = ()) -> None:
        self._layers, self._text = [*layers, getattr(layers[0], "unwrapped", layers[0])], as_json(first).encode()
        self._takes_options = all(map(_takes_options, layers))
        self._used, self._has_reset = set(used_elsewhere), False
        self.__wrapped__, layers[-1].reset = layers[-1].reset, self

    def __call__(self, **keywords: Any) -> Any:
        self._text = _newest(self._text)
        values = _decoded(self._text)
        attributes = _set_attributes(self._layers, values)
        options = _Options(values, self._used)
        result = self.__wrapped__(**keywords | ({"options": options} if self._takes_options else {}))
        self._used |= {name for layer, name in attributes if not _is_overwritten(layer, name, values[name])}
        kept = weakref.ref(options)
        del options
        # An env that keeps its options may read them in a step, so it has until an episode ends.
        has_ended_one, self._has_reset = self._has_reset and keywords.get("seed") is None, True
        if kept() is None or has_ended_one:
            _refuse(values.keys() - self._used, self._layers, "Nor did reset() read that entry of its options")
        return result


class _OnChange:
    """Sets attributes of a vector env before the first `reset` or `step` after their values change.

    `own` are those of its layers, and `remote` those of the envs in the processes of an `AsyncVectorEnv`.
    """

    def __init__(self, layers: Sequence[Any], first: Encoded, own: set[str], remote: set[str]) -> None:
        self._layers, self._own, self._remote = layers, own, remote
        self._set(as_json(first).encode())
        layers[-1].reset, layers[-1].step = self._updating(layers[-1].reset), self._updating(layers[-1].step)

    def _updating(self, method: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if (text := _newest(self._text)) != self._text:
                self._set(text)
            return method(*arguments, **keywords)

        return call

    def _set(self, text: bytes) -> None:
        self._text, values = text, _decoded(text)
        _set_attributes(self._layers, {name: values[name] for name in self._own if name in values})
        for name in values.keys() & self._remote:
            self._layers[0].call("set_wrapper_attr", name, values[name])


def _set_attributes(layers: Sequence[Any], values: dict[str, Any]) -> list[tuple[Any, str]]:
    """Sets each value on the layers that have an attribute of its name, and returns those layers with the names."""
    found = [(layer, name) for layer in layers for name in values if _is_attribute(layer, name)]
    for layer, name in found:
        setattr(layer, name, values[name])
    return found


def _is_overwritten(layer: Any, name: str, value: Any) -> bool:
    """Whether a number or a text has been replaced by another. Any other value may only have been converted."""
    now = vars(layer).get(name, value) if hasattr(layer, "__dict__") else value
    if isinstance(value, numbers.Real) and isinstance(now, numbers.Real):
        is_rounded = isinstance(now, numbers.Integral) and abs(float(now) - float(value)) < 1
        return not (is_rounded or math.isclose(now, value, rel_tol=1e-3))
    return isinstance(value, str) and isinstance(now, str) and now != value


def _takes_options(layer: Any) -> bool:
    parameters = inspect.signature(layer.reset).parameters.values()
    return any(one.name == "options" or one.kind == one.VAR_KEYWORD for one in parameters)


def _is_attribute(layer: Any, name: str) -> bool:
    """Whether this layer itself has such an attribute, and it can be set."""
    found: Any = inspect.getattr_static(layer, name, callable)
    return found.fset is not None if isinstance(found, property) else not callable(found)


def _refuse(unused: Collection[str], layers: Sequence[Any], about_options: str) -> None:
    """Raises `ConfigError` for the first of the parameters that the env does not use, if there are any."""
    for name in sorted(unused):
        attributes = [key for layer in layers for key in dir(layer) if _is_attribute(layer, key)]
        hint = did_you_mean(name, set(attributes) - {name}) or " Correct the name, or have the env use it."
        raise ConfigError(
            f"Experiment.env_parameters has {name!r}, which would change nothing. The env has no such attribute, "
            "or its reset() overwrites it. "
            f"{about_options}.{hint}"
        )
