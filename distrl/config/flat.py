"""A config as plain names and values, so that two can be compared however each was written."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from distrl.config.absent import Absent
from distrl.config.gin_files import Binding, Macro, Reference
from distrl.config.references import ROOTS, helpers_in, map_values
from distrl.config.registry import SETTINGS, find_configurable
from distrl.core.errors import ConfigError
from distrl.core.settings import as_text, name_of

Flat = dict[str, str]

_PYTHON_OBJECT = "python_object"
_DIGEST = "<values>"  # Earlier releases have not recorded it.
_OURS = {name_of(kind) for kind in SETTINGS}


def flat_settings(bindings: Iterable[Binding], keys: Iterable[str] | None = None, with_helpers: bool = False) -> Flat:
    """The bindings of `keys`, or of the whole run, and of all that they refer to.

    Scopes are left out, and a configurable that is used in a second one is numbered. Helpers are the configurables that
    are bound and never referred to.
    """
    walk = _Walk([binding for binding in bindings if binding.parameter])
    for binding in sorted(walk.bindings, key=lambda binding: binding.key):
        if _short(binding.owner) in ROOTS and (keys is None or binding.key in keys):
            walk.flat[f"{_short(binding.owner)}.{binding.parameter}"] = walk.text(binding.value, "")
    helpers = helpers_in(walk.bindings) if with_helpers else ()
    for binding in walk.bindings:
        if binding.owner in helpers:
            walk.visit(_short(binding.owner), binding.scope)
    return walk.flat


def arguments_of(bindings: Iterable[Binding], keys: Iterable[str]) -> Flat:
    """Those of the wrappers, agents and functions that `keys` refer to, without distrl's own settings."""
    return {key: text for key, text in flat_settings(bindings, keys).items() if _owner_in(key) not in _OURS}


def changes(
    ours: Flat, theirs: Flat, defaults: Mapping[str, str] | None = None, is_strict: bool = False
) -> dict[str, tuple[str, str]]:
    """Both values of each setting that differs. One that a side lacks has its default there.

    A process cannot know the defaults of a module that it has not imported. They count as the same unless `is_strict`.
    """
    found = {}
    for key in sorted(ours.keys() | theirs.keys()):
        default = None if key in ours and key in theirs else (defaults or {}).get(key) or _default(key)
        one, other = (side.get(key, default or ("not set" if is_strict else None)) for side in (ours, theirs))
        is_unrecorded = _DIGEST in key and not (key in ours and key in theirs)
        if one and other and not is_unrecorded and not _are_equal(one, other):
            found[key] = (one, other)
    return found


def in_words(found: Mapping[str, tuple[str, str]], where: str, most: int = 8) -> str:
    phrases = [f"{key} is {ours} here and {theirs} {where}" for key, (ours, theirs) in found.items()]
    return "; ".join(phrases[:most] + [f"and {len(phrases) - most} more"] * (len(phrases) > most))


def _are_equal(one: str, other: str) -> bool:
    """1e5 is 100000, and 1 is 1.0, at any depth."""
    return re.sub(r"(?<=\d)\.0\b", "", one) == re.sub(r"(?<=\d)\.0\b", "", other)


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _owner_in(key: str) -> str:
    return key.partition(".")[0].partition("#")[0]


def _default(key: str) -> str | None:
    with contextlib.suppress(ConfigError, KeyError, ValueError):
        function = find_configurable(_owner_in(key), "").wrapped
        default = inspect.signature(function).parameters[_short(key)].default
        return "not set" if default is inspect.Parameter.empty else as_text(default)
    return None


class _Walk:
    def __init__(self, bindings: list[Binding]) -> None:
        self.bindings = bindings
        self.flat: Flat = {}
        self._labels: dict[tuple[str, str], str] = {}

    def text(self, value: Any, scope: str) -> str:
        def named(part: Any) -> Any:
            if isinstance(part, Reference):
                return Absent(self.visit(part.owner, part.name.rpartition("/")[0] or scope))
            return Absent(_short(part.name)) if isinstance(part, Macro) else part

        return as_text(map_values(named, value))

    def visit(self, owner: str, scope: str) -> str:
        """Adds the arguments that a configurable has in a scope, and returns its label."""
        if (owner, scope) not in self._labels:
            applying = [b for b in self.bindings if _short(b.owner) == owner and _is_within(scope, b.scope)]
            values = {b.parameter: b.value for b in sorted(applying, key=lambda binding: len(binding.scope))}
            name = owner
            if owner == _PYTHON_OBJECT:
                where = f" of {values['setting']}" if "setting" in values else ""
                held = {_DIGEST + where: values["digest"]} if "digest" in values else {}
                name, values = re.split("[:.]", str(values.get("path")))[-1], (values.get("keywords") or {}) | held
            count = sum(label.partition("#")[0] == name for label in self._labels.values())
            label = self._labels[owner, scope] = f"{name}#{count + 1}" if count else name
            for parameter in sorted(values):
                self.flat[f"{label}.{parameter}"] = self.text(values[parameter], scope)
        return self._labels[owner, scope]


def _is_within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}/".startswith(f"{outer}/")
