"""Checks statements against what gin knows, and binds them. Gin alone would let several kinds of mistake pass."""

import contextlib
import dataclasses
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin

from distrl.config.gin_files import HEADER, Binding, Import, Macro, Reference, Statement, is_literal
from distrl.config.registry import distrl_configurables, find_configurable, stored_name
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.lazy import import_tf_agents
from distrl.core.scripts import import_module

# Gin keeps all of its state in module globals, and has no public way to list or to swap them.
_gin: Any = gin.config


@contextlib.contextmanager
def own_gin_state() -> Iterator[None]:
    """Starts from no bindings, and gives the calling program its own back afterwards."""
    stores = (_gin._CONFIG, _gin._OPERATIVE_CONFIG, _gin._IMPORTS, _gin._SINGLETONS)
    saved, locked = [store.copy() for store in stores], gin.config_is_locked()
    gin.clear_config()
    try:
        yield
    finally:
        gin.clear_config()
        for store, content in zip(stores, saved, strict=True):
            store.update(content)
        _gin._set_config_is_locked(locked)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A config with its includes, macros and overrides worked out."""

    imports: list[str]
    bindings: dict[str, Binding]
    notes: Sequence[str] = ()  # They open its text, as comments.

    def text(self) -> str:
        lines = [*(f"# {note}" for note in self.notes), *(f"import {module}" for module in self.imports)]
        lines += [f"{key} = {binding.value!r}" for key, binding in self.bindings.items()]
        return HEADER + "".join(f"{line}\n" for line in lines)

    def with_defaults_used(self) -> "Resolved":
        """Adds those of every call that gin has made, so that the run can be repeated after a default has changed."""
        used = [
            Binding(scope, stored_name(_gin._REGISTRY[selector]), parameter, value, origin="")
            for (scope, selector), values in _gin._OPERATIVE_CONFIG.items()
            for parameter, value in values.items()
            if is_literal(value) and not selector.startswith("gin.")
        ]
        bindings = {binding.key: binding for binding in used} | self.bindings
        in_order = sorted(bindings.items(), key=lambda item: (item[1].owner, item[1].scope, item[1].parameter))
        return dataclasses.replace(self, bindings=dict(in_order))

    def origin(self, parameter: str) -> str | None:
        """Where `Owner.parameter` was bound, in any scope."""
        matches = [binding for key, binding in self.bindings.items() if key.rpartition("/")[2] == parameter]
        return matches[-1].origin if matches else None


def resolve(statements: Sequence[Statement]) -> Resolved:
    """Imports the modules that the config names, and raises `ConfigError` for any name that leads nowhere."""
    imports = {statement.module: statement for statement in statements if isinstance(statement, Import)}
    for statement in imports.values():
        _import(statement)
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    macros = {binding.key: binding for binding in bindings if not binding.parameter}
    final = {}
    for binding in bindings:
        if binding.parameter:
            binding = dataclasses.replace(binding, owner=_check_parameter(binding))
            final[binding.key] = binding
    final = {key: dataclasses.replace(b, value=_expand(b.value, macros, b.origin, ())) for key, b in final.items()}
    _check_nothing_is_idle(bindings, macros)
    return Resolved(list(imports), final)


def resolve_available(statements: Sequence[Statement]) -> Resolved:
    """As `resolve`, but a module that cannot be imported is an error only if a binding turns out to need it."""
    available, failures = [], []
    for statement in statements:
        try:
            if isinstance(statement, Import):
                _import(statement)
            available.append(statement)
        except ConfigError as error:
            failures.append(error)
    try:
        return resolve(available)
    except ConfigError as error:
        raise (failures[0] if failures else error) from None


def used_by(keys: Sequence[str], statements: Sequence[Statement]) -> list[Statement]:
    """The imports, the bindings of `keys`, and the bindings of everything that they refer to."""
    owners: set[str] = set()
    scopes = {""}

    def is_used(binding: Binding) -> bool:
        is_referred_to = binding.owner.rpartition(".")[2] in owners and set(binding.scope.split("/")) <= scopes
        return binding.key in keys or is_referred_to

    kept: list[Statement] = []
    while True:
        more = [statement for statement in statements if isinstance(statement, Import) or is_used(statement)]
        if len(more) == len(kept):
            return kept
        kept = more
        for reference in values_in([s.value for s in kept if isinstance(s, Binding)], Reference):
            owners.add(reference.owner)
            scopes.update(reference.name.split("/")[:-1])


def values_in(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _map_values(lambda part: found.append(part) if isinstance(part, kind) else None, value)
    return found


def _map_values(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_values(function, key): _map_values(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_values(function, part) for part in value)
    return function(value)


def _import(statement: Import) -> None:
    try:
        if statement.module.partition(".")[0] == "tf_agents":
            import_tf_agents("agents")  # Quietly.
        import_module(statement.module)
    except ImportError as error:
        problem = f"cannot import {statement.module}: {error}. Install it, or put it on PYTHONPATH."
        raise ConfigError(f"{statement.origin}: {problem}") from None
    except Exception:
        raise ConfigError(
            f"{statement.origin}: importing {statement.module} failed:\n{traceback.format_exc(-1)}"
        ) from None


def _parameters(configurable: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(configurable.wrapped).parameters.values())


def _owners_of(parameter: str) -> list[str]:
    return [f"{c.name}.{parameter}" for c in distrl_configurables() if parameter in (p.name for p in _parameters(c))]


def _check_parameter(binding: Binding) -> str:
    """Returns the owner's shortest name, so that two spellings of one binding override each other."""
    configurable = find_configurable(binding.owner, binding.origin)
    parameters = _parameters(configurable)
    names = [parameter.name for parameter in parameters]
    if binding.parameter not in names and not any(p.kind == p.VAR_KEYWORD for p in parameters):
        elsewhere = " or ".join(_owners_of(binding.parameter))
        hint = f" Did you mean {elsewhere}?" if elsewhere else did_you_mean(binding.parameter, names)
        hint = hint or f" It has: {', '.join(names)}."
        raise ConfigError(f"{binding.origin}: {binding.owner} has no parameter {binding.parameter!r}.{hint}")
    return stored_name(configurable)


def _expand(value: Any, macros: dict[str, Binding], origin: str, chain: tuple[str, ...]) -> Any:
    def expand(part: Any) -> Any:
        if isinstance(part, Reference):
            scope, slash, name = part.name.rpartition("/")
            return Reference(scope + slash + stored_name(find_configurable(name, origin)), part.called)
        if isinstance(part, float) and not math.isfinite(part):
            raise ConfigError(f"{origin}: a number is too large. For no limit, write None.")
        if not isinstance(part, Macro) or (part.name not in macros and _gin._CONSTANTS.matching_selectors(part.name)):
            return part
        if part.name not in macros:
            hint = did_you_mean(part.name, macros) or f" Add a line: {part.name} = ..."
            raise ConfigError(f"{origin}: the macro {part} is not defined.{hint}")
        if part.name in chain:
            raise ConfigError(f"{origin}: the macro {part} is defined by itself.")
        return _expand(macros[part.name].value, macros, macros[part.name].origin, (*chain, part.name))

    return _map_values(expand, value)


def _check_nothing_is_idle(bindings: list[Binding], macros: dict[str, Binding]) -> None:
    """An unused macro or scope is nearly always a typing mistake, and gin would ignore it."""
    values = [binding.value for binding in bindings]
    used = {macro.name for macro in values_in(values, Macro)}
    for name, macro in macros.items():
        if name not in used:
            owners = " or ".join(_owners_of(name))
            hint = f" Did you mean {owners}?" if owners else did_you_mean(name, used)
            raise ConfigError(f"{macro.origin}: {name} defines a macro that nothing uses as %{name}.{hint}")
    scopes = {scope for reference in values_in(values, Reference) for scope in reference.name.split("/")[:-1]}
    for binding in bindings:
        for scope in filter(None, binding.scope.split("/") if binding.parameter else ()):
            if scope not in scopes:
                hint = did_you_mean(scope, scopes) or f" Remove '{scope}/', or refer to @{scope}/{binding.owner}."
                raise ConfigError(f"{binding.origin}: no reference uses the scope {scope!r}.{hint}")
