"""Compares configs, however each was written, and keeps those that a run's folder has been run with."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from distrl.config.gin.python_objects import UNCOUNTED
from distrl.config.gin.registry import SETTINGS, find_configurable
from distrl.config.gin.resolve import GinConfig
from distrl.config.gin.statements import (
    ROOTS,
    Binding,
    Reference,
    bindings_in,
    helpers_in,
    map_values,
    read_statements,
    short_name,
)
from distrl.core.compare import DIGEST_MARK, Difference, differences, in_words
from distrl.core.errors import ConfigError, OtherSetup
from distrl.core.settings import as_text, name_of
from distrl.system import files

FlatSettings = dict[str, str]  # The text of each value, by `Owner.parameter`.

_PYTHON_OBJECT = "python_object"
_DISTRL_SETTINGS = {name_of(kind) for kind in SETTINGS}
# These say when to stop, or what to measure and keep. What has been learned does not depend on them.
_ABOUT_THE_RUN = (
    "Runtime.",
    *(f"Experiment.{start}" for start in ("max_", "stop_at_return", "eval_", "num_eval_envs", "save_period", "record")),
    *(f"Experiment.{start}" for start in ("held_out_steps", "info_metrics", "check_spaces", "best_eval_env")),
)


def flat_settings(
    bindings: Iterable[Binding], keys: Iterable[str] | None = None, with_helpers: bool = False
) -> FlatSettings:
    """Returns the bindings of `keys`, or of the whole run, and of all that they refer to, as plain names and text.

    Scopes are left out, and a configurable that is used in a second one is numbered, as in `TimeLimit#2`. Helpers are
    the configurables that are bound and never referred to.
    """
    flattener = _Flattener([binding for binding in bindings if binding.parameter and binding.key != UNCOUNTED])
    for binding in sorted(flattener.bindings, key=lambda binding: binding.key):
        if short_name(binding.owner) in ROOTS and (keys is None or binding.key in keys):
            flattener.flat[f"{short_name(binding.owner)}.{binding.parameter}"] = flattener.text(binding.value, "")
    helpers = helpers_in(flattener.bindings) if with_helpers else ()
    for binding in flattener.bindings:
        if binding.owner in helpers:
            flattener.visit(short_name(binding.owner), binding.scope)
    return flattener.flat


def arguments_of(bindings: Iterable[Binding], keys: Iterable[str]) -> FlatSettings:
    """Returns the arguments of the wrappers, agents and functions that `keys` refer to, without distrl's settings."""
    return {key: text for key, text in flat_settings(bindings, keys).items() if _owner_in(key) not in _DISTRL_SETTINGS}


def setting_differences(ours: FlatSettings, theirs: FlatSettings, is_strict: bool = False) -> list[Difference]:
    """Returns the `differences` of two configs, where a setting that one side lacks has its default."""
    return differences(ours, theirs, defaults_of(ours, theirs), is_strict)


def defaults_of(*sides: FlatSettings) -> FlatSettings:
    """Returns the default of every parameter of the configurables in `sides`, as far as this process knows them."""
    defaults = {}
    for label in {key.partition(".")[0] for side in sides for key in side}:
        with contextlib.suppress(ConfigError, ValueError):  # Gin does not know it, or it has no signature.
            function = find_configurable(_owner_in(label), "").wrapped
            for name, parameter in inspect.signature(function).parameters.items():
                is_required = parameter.default is inspect.Parameter.empty
                defaults[f"{label}.{name}"] = "not set" if is_required else as_text(parameter.default)
    return defaults


def _owner_in(key: str) -> str:
    return key.partition(".")[0].partition("#")[0]


class _Flattener:
    """Follows references from binding to binding, and collects their text in `flat`."""

    def __init__(self, bindings: list[Binding]) -> None:
        self.bindings = bindings
        self.flat: FlatSettings = {}
        self._labels: dict[tuple[str, str], str] = {}

    def text(self, value: Any, scope: str) -> str:
        """Returns a value as text, and visits what it refers to."""

        def named(part: Any) -> Any:
            is_reference = isinstance(part, Reference)
            return Reference(self.visit(part.owner, part.scope or scope), called=False) if is_reference else part

        return as_text(map_values(named, value))

    def visit(self, owner: str, scope: str) -> str:
        """Adds the arguments that a configurable has in a scope, and returns its label."""
        if (owner, scope) not in self._labels:
            applying = [b for b in self.bindings if short_name(b.owner) == owner and _is_within(scope, b.scope)]
            values = {b.parameter: b.value for b in sorted(applying, key=lambda binding: len(binding.scope))}
            name = owner
            if owner == _PYTHON_OBJECT:
                where = f" of {values['setting']}" if "setting" in values else ""
                held = {DIGEST_MARK + where: values["digest"]} if "digest" in values else {}
                name = re.split("[:.]", str(values.get("path")))[-1]
                values = (values.get("keywords") or {}) | held
            count = sum(label.partition("#")[0] == name for label in self._labels.values())
            label = self._labels[owner, scope] = f"{name}#{count + 1}" if count else name
            for parameter in sorted(values):
                self.flat[f"{label}.{parameter}"] = self.text(values[parameter], scope)
        return self._labels[owner, scope]


def _is_within(scope: str, outer: str) -> bool:
    """Returns whether a binding in the scope `outer` applies in `scope`."""
    return not outer or f"{scope}/".startswith(f"{outer}/")


def stored_bindings(root: Path) -> list[Binding]:
    """Returns the bindings of a folder's `config.gin`, or none if that cannot be read. It imports nothing."""
    return _bindings_of(root / "config.gin")


def first_bindings(root: Path) -> list[Binding]:
    """Returns the bindings that the run in a folder began with."""
    return _bindings_of(root / "configs" / "001.gin") or stored_bindings(root)


def _bindings_of(path: Path) -> list[Binding]:
    with contextlib.suppress(ConfigError):
        if path.is_file():
            return bindings_in(read_statements([path], []))
    return []


def changed_since(root: Path, config: GinConfig) -> list[Difference]:
    """Returns the settings that differ from those in the folder's `config.gin`."""
    before = stored_bindings(root)
    ours, theirs = (flat_settings(side, with_helpers=True) for side in (config.bindings.values(), before))
    return setting_differences(ours, theirs) if before else []


def bearing_on_training(found: list[Difference]) -> list[Difference]:
    """Returns the differences that affect what is learned."""
    return [one for one in found if not one.key.startswith(_ABOUT_THE_RUN)]


@contextlib.contextmanager
def naming_changes(root: Path, config: GinConfig) -> Iterator[None]:
    """Adds the changed settings to an `OtherSetup`, since stored arrays that do not fit cannot say which is why."""
    try:
        yield
    except OtherSetup as error:
        changed = [one for one in bearing_on_training(changed_since(root, config)) if one.key not in error.keys]
        if changed:
            raise ConfigError(f"Settings have changed: {in_words(changed, 'before')}. {error}") from None
        raise


def replace_config(root: Path, text: str) -> Path | None:
    """Writes `config.gin`. An earlier one that differs is kept in `configs/`, and its path is returned."""
    path = root / "config.gin"
    kept = None
    if path.is_file() and _without_keys(path.read_bytes()) != _without_keys(text.encode()):
        kept = next(name for n in itertools.count(1) if not (name := root / "configs" / f"{n:03d}.gin").exists())
        with files.replacing(kept) as file:
            file.write(path.read_bytes())
    files.write_text(path, text)
    return kept


def _without_keys(config: bytes) -> bytes:
    """Removes the keys of Python objects, which each process draws anew."""
    return re.sub(rb"python_object\.key = .*", b"", config)
