"""Says in gin what was given from Python, for a run's `config.gin`."""

import dataclasses
import functools
import re
from typing import Any

import numpy as np

from distrl.config.gin.python_objects import can_be_imported, literal_of, locate
from distrl.config.gin.registry import SETTINGS, WRAPPERS, find_configurable, stored_name
from distrl.config.gin.resolve import GinConfig
from distrl.config.gin.statements import Binding, Reference, is_literal
from distrl.config.python.digests import digest, might_hold_secret
from distrl.core.settings import Settings

_LONGEST_VALUE = 10_000  # Characters. Anything longer is data, which a config has no room for.
_ONLY_WATCHING = ("Runtime.", "Experiment.eval_callback")  # What these hold does not change what is learned.


def describe(*settings: Settings) -> GinConfig:
    writer = _Writer()
    for part in settings:
        writer.bind("", type(part).__name__, _fields(part))
    return GinConfig([], writer.bindings, writer.notes)


def _fields(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.init}


class _Writer:
    def __init__(self) -> None:
        self.bindings: dict[str, Binding] = {}
        self.notes: list[str] = []
        self._taken: set[tuple[str, str]] = set()

    def bind(self, scope: str, owner: str, values: dict[str, Any]) -> None:
        for parameter, value in values.items():
            binding = Binding(scope, owner, parameter, self._value(value, f"{owner}.{parameter}"), origin="")
            self.bindings[binding.key] = binding

    def _value(self, value: Any, setting: str, place: str = "") -> Any:
        """`place` is the way to the value within the setting, such as `['size']`."""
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
        owner, arguments = "distrl.python_object", dict[str, Any](locate(target))
        literal = literal_of(target)
        if literal and len(repr(literal)) <= _LONGEST_VALUE and not might_hold_secret(literal):
            arguments["literal"] = literal
        elif not can_be_imported(arguments["path"]):
            self.notes.append(f"{setting}{place} has {arguments['path']!r}, which gin cannot say.")
        if "key" in arguments and not setting.startswith(_ONLY_WATCHING):
            arguments["digest"] = digest(target, with_code=False)
            arguments["setting"] = setting + place
        said = {name: self._value(value, f"{setting}.{name}") for name, value in (keywords or {}).items()}
        scope = self._new_scope(owner, setting)
        for parameter, value in {**arguments, "keywords": said, "call": called}.items():
            if value:
                binding = Binding(scope, owner, parameter, value, origin="")
                self.bindings[binding.key] = binding
        return Reference(f"{scope}/{owner}", called=True)

    def _new_scope(self, owner: str, setting: str) -> str:
        scope = word = re.sub(r"\W", "_", setting.rpartition(".")[2], flags=re.ASCII)
        while (owner, scope) in self._taken:
            scope = f"{word}_{len(self._taken)}"
        self._taken.add((owner, scope))
        return scope
