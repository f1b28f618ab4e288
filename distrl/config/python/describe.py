"""Writes settings that were given from Python as gin bindings, for a run's `config.gin`."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.config.gin.python_objects import PYTHON_OBJECT, can_be_found, literal_of, locate
from distrl.config.gin.registry import SETTINGS, WRAPPERS, find_configurable, stored_name
from distrl.config.gin.resolve import GinConfig
from distrl.config.gin.statements import Binding, Reference, is_literal
from distrl.config.python.digests import Digester, might_hold_secret
from distrl.core.settings import Settings

_LONGEST_VALUE = 10_000  # Characters. Anything longer is data, which a config has no room for.
_NO_EFFECT_ON_TRAINING = ("Runtime.", "Experiment.eval_callback")


def describe(*settings: Settings, free: Mapping[str, Any] | None = None) -> GinConfig:
    """Returns the config that says these settings. `free` has the call's `free_arguments`."""
    writer = _Writer(free)
    for part in settings:
        writer.bind("", type(part).__name__, _fields(part))
    return GinConfig([], writer.bindings, writer.notes)


def _fields(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.init}


class _Writer:
    """Collects the bindings, and notes on what gin cannot say."""

    def __init__(self, free: Mapping[str, Any] | None) -> None:
        self.bindings: dict[str, Binding] = {}
        self.notes: list[str] = []
        self._free = free
        self._taken: set[tuple[str, str]] = set()  # Owners, each with a scope.

    def bind(self, scope: str, owner: str, values: dict[str, Any]) -> None:
        """Adds a binding for each value, and those of all that it holds."""
        for parameter, value in values.items():
            self._add(scope, owner, parameter, self._value(value, f"{owner}.{parameter}"))

    def _add(self, scope: str, owner: str, parameter: str, value: Any) -> None:
        binding = Binding(scope, owner, parameter, value, origin="")
        self.bindings[binding.key] = binding

    def _value(self, value: Any, setting: str, place: str = "") -> Any:
        """Returns a value as gin says it. `place` is the way to it within the setting, such as `['size']`."""
        value = value.item() if isinstance(value, np.generic) else value
        if is_literal(value):
            return value if len(repr(value)) <= _LONGEST_VALUE else self._python_object(value, setting, place)
        if type(value) is dict and is_literal(list(value)):
            return {key: self._value(part, setting, f"{place}[{key!r}]") for key, part in value.items()}
        if type(value) in (tuple, list):
            return type(value)(self._value(part, setting, f"{place}[{index}]") for index, part in enumerate(value))
        if isinstance(value, Settings):
            return self._reference(type(value), _fields(value), setting, called=True)
        if isinstance(value, functools.partial) and not value.args:
            return self._reference(value.func, value.keywords, setting, called=False)
        if not callable(value):
            return self._python_object(value, setting, place)
        return self._reference(value, {}, setting, called=False)

    def _reference(self, target: Any, keywords: dict[str, Any], setting: str, called: bool) -> Reference:
        """Returns a reference to a class or function, and binds its keywords."""
        if not any(target is known for known in (*SETTINGS, *WRAPPERS)):
            return self._python_object(target, setting, "", keywords, called)
        owner = stored_name(find_configurable(f"distrl.{target.__name__}", setting))
        # The first of a kind needs no scope if every field is written out, since the others then inherit nothing.
        scope = self._new_scope(owner, "" if called and (owner, "") not in self._taken else setting)
        self.bind(scope, owner, keywords)
        return Reference(f"{scope}/{owner}".lstrip("/"), called)

    def _python_object(
        self, target: Any, setting: str, place: str, keywords: dict[str, Any] | None = None, called: bool = False
    ) -> Reference:
        """Returns a reference to a value that has no gin name, and binds what `python_object` needs to find it."""
        arguments = dict[str, Any](locate(target))
        literal = literal_of(target)
        if literal and len(repr(literal)) <= _LONGEST_VALUE and not might_hold_secret(literal):
            arguments["literal"] = literal
        elif not can_be_found(arguments["path"]):
            self.notes.append(f"{setting}{place} has {arguments['path']!r}, which gin cannot say.")
        if "key" in arguments and not setting.startswith(_NO_EFFECT_ON_TRAINING):
            arguments["digest"] = Digester(with_code=False, free=self._free).of(target)
            arguments["setting"] = setting + place
        said = {name: self._value(value, f"{setting}.{name}") for name, value in (keywords or {}).items()}
        scope = self._new_scope(PYTHON_OBJECT, setting)
        for parameter, value in {**arguments, "keywords": said, "call": called}.items():
            if value:
                self._add(scope, PYTHON_OBJECT, parameter, value)
        return Reference(f"{scope}/{PYTHON_OBJECT}", called=True)

    def _new_scope(self, owner: str, setting: str) -> str:
        """Returns a scope that is named after the setting, and in which `owner` has no bindings yet."""
        scope = word = re.sub(r"\W", "_", setting.rpartition(".")[2], flags=re.ASCII)
        while (owner, scope) in self._taken:
            scope = f"{word}_{len(self._taken)}"
        self._taken.add((owner, scope))
        return scope
