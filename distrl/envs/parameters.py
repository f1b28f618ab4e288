"""Brings a curriculum's values to the next reset of each env, in this process and in the workers that it forks."""

import functools
import inspect
import json
import logging
import mmap
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from distrl.core.curriculum import MOST_BYTES, as_json
from distrl.core.notices import Topic

_HEADER = 8  # A checksum and a length.
_shared = mmap.mmap(-1, _HEADER + MOST_BYTES)

log = logging.getLogger(__name__)


def set_parameters(values: Mapping[str, Any]) -> None:
    text = as_json(values).encode()
    data = zlib.crc32(text).to_bytes(4, "little") + len(text).to_bytes(4, "little") + text
    _shared[: len(data)] = data


class _Options(dict):
    """It notes which entries are looked at."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def __iter__(self) -> Any:
        self.read.update(super().__iter__())
        return super().__iter__()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()


class ResetWithParameters:
    """Takes the place of the outermost layer's `reset`."""

    def __init__(self, layers: Sequence[Any], first: Mapping[str, Any]) -> None:
        self._layers, self._text = [*layers, getattr(layers[0], "unwrapped", layers[0])], as_json(first).encode()
        self._takes_options = all(map(_takes_options, layers))
        self.__wrapped__, layers[-1].reset = layers[-1].reset, self

    def __call__(self, **keywords: Any) -> Any:
        text = _shared[_HEADER : _HEADER + int.from_bytes(_shared[4:_HEADER], "little")]
        if text and zlib.crc32(text) == int.from_bytes(_shared[:4], "little"):  # Or else it is being written.
            self._text = text
        values = json.loads(self._text)
        options = _Options(values)
        for layer in self._layers:
            for name in filter(functools.partial(_is_attribute, layer), values):
                setattr(layer, name, options[name])
        result = self.__wrapped__(**keywords | ({"options": options} if self._takes_options else {}))
        for name in values.keys() - options.read:
            _warn_of_unused(name)
        return result


def _takes_options(layer: Any) -> bool:
    parameters = inspect.signature(layer.reset).parameters.values()
    return any(one.name == "options" or one.kind == one.VAR_KEYWORD for one in parameters)


def _is_attribute(layer: Any, name: str) -> bool:
    """Of this layer itself, and one that can be set."""
    found: Any = inspect.getattr_static(layer, name, callable)
    return found.fset is not None if isinstance(found, property) else not callable(found)


@functools.cache
def _warn_of_unused(name: str) -> None:
    log.warning(
        f"Experiment.env_parameters has {name!r}, but the env has no such attribute, and its reset() did not read "
        f"options[{name!r}]. Check the name.",
        extra={"topic": Topic.ABOUT_ENV},
    )
