"""Checks statements against what gin knows, and binds them. Gin alone would let several kinds of mistake pass."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin

from distrl.config.gin.python_objects import PYTHON_OBJECT
from distrl.config.gin.registry import (
    ALGORITHMS,
    CORES,
    OPTIMIZERS,
    POPULATIONS,
    SETTINGS,
    Importer,
    distrl_configurables,
    find_configurable,
    import_all,
    import_until_known,
    is_known,
    late_bindings,
    stored_name,
    try_import,
)
from distrl.config.gin.statements import (
    HEADER,
    Binding,
    Import,
    Macro,
    Reference,
    Statement,
    bindings_in,
    helpers_in,
    is_literal,
    map_values,
    names_in,
    read_statements,
    references_in,
    short_name,
    used_by,
    values_in,
)
from distrl.core.errors import ConfigError, did_you_mean

# Gin keeps all of its state in module globals, and has no public way to list or to swap them.
_gin: Any = gin.config

# The parameters that choose one of several classes.
_CHOICES: dict[str, Sequence[type]] = {
    "algorithm": ALGORITHMS,
    "population": POPULATIONS,
    "recurrent_core": CORES,
    "optimizer": OPTIMIZERS,
}
_SET_BY_STOCK_AGENT = "train_step_counter"  # A binding of it would have no effect.


@contextlib.contextmanager
def own_gin_state() -> Iterator[None]:
    """Clears gin's bindings for the block, and gives the calling program its own back afterwards."""
    stores = (_gin._CONFIG, _gin._OPERATIVE_CONFIG, _gin._IMPORTS, _gin._SINGLETONS, late_bindings)
    saved = [store.copy() for store in stores]
    locked = gin.config_is_locked()
    clear_gin()
    try:
        yield
    finally:
        clear_gin()
        for store, content in zip(stores, saved, strict=True):
            store.update(content)
        _gin._set_config_is_locked(locked)


def clear_gin() -> None:
    """Removes all bindings, the late ones too."""
    late_bindings.clear()
    gin.clear_config()


@dataclasses.dataclass(frozen=True)
class GinConfig:
    """A config with its includes, macros and overrides worked out."""

    imports: list[str]
    bindings: dict[str, Binding]
    notes: Sequence[str] = ()  # They open its text, as comments.
    left_out: Sequence[str] = ()  # The imports that this process has not carried out.
    unknown: frozenset[str] = frozenset()  # The names that those modules may have. Another process checks them.

    def text(self) -> str:
        """Returns the config as a gin file."""
        lines = [*(f"# {note}" for note in self.notes), *(f"import {module}" for module in self.imports)]
        lines += [f"{key} = {binding.value!r}" for key, binding in self.bindings.items()]
        return HEADER + "".join(f"{line}\n" for line in lines)

    def statements(self) -> list[Statement]:
        """Returns the imports and the bindings."""
        return [*(Import(module, "the config") for module in self.imports), *self.bindings.values()]

    def known_text(self) -> str:
        """Returns what this process can give to gin, with a stand-in for each name that it does not know."""

        def stand_in(part: Any) -> Any:
            if isinstance(part, Reference) and part.selector in self.unknown:
                return _stand_in(part.owner, part.called)
            if isinstance(part, Macro) and repr(part) in self.unknown:
                return _stand_in(short_name(part.name), called=True)
            return part

        known = {key: binding for key, binding in self.bindings.items() if binding.owner not in self.unknown}
        bindings = {key: dataclasses.replace(b, value=map_values(stand_in, b.value)) for key, b in known.items()}
        return GinConfig([module for module in self.imports if module not in self.left_out], bindings).text()

    def give_to_gin(self) -> None:
        """Binds what this process knows. The rest is bound if its configurable is ever used."""
        gin.parse_config(self.known_text())
        for binding in self.bindings.values():
            # A light install has tried the modules of distrl's own settings already, and leaves them to the engine.
            is_ours = binding.owner.removeprefix("distrl.") in (kind.__name__ for kind in SETTINGS)
            if names_in([binding]) & self.unknown and not is_ours:
                late_bindings[binding.owner] = functools.partial(self._bind_late, binding.owner)

    def _bind_late(self, owner: str) -> None:
        """Imports what the bindings of `owner` refer to, and binds them."""
        own = {key: binding for key, binding in self.bindings.items() if binding.owner == owner}
        import_until_known(names_in(list(own.values())), self.statements())
        unknown = frozenset(name for name in self.unknown if not is_known(name))
        gin.parse_config(GinConfig([], own, unknown=unknown).known_text())

    def bound(self, *keys: str) -> list[Any]:
        """Gives the config to gin. Returns the values of `keys`, or None for one that is not bound."""
        self.give_to_gin()
        owners = {key.partition(".")[0] for key in keys}
        values = {f"{owner}.{name}": x for owner in owners for name, x in gin.get_bindings(f"distrl.{owner}").items()}
        return [values.get(key) for key in keys]

    def with_defaults(self, defaults: Sequence[Binding]) -> "GinConfig":
        """Returns the config with these bindings for the keys that it lacks, sorted by owner."""
        bindings = {binding.key: binding for binding in defaults} | self.bindings
        in_order = sorted(bindings.items(), key=lambda item: (item[1].owner, item[1].scope, item[1].parameter))
        return dataclasses.replace(self, bindings=dict(in_order))

    def with_statements(self, statements: Sequence[Statement]) -> "GinConfig":
        """Returns the config with more imports and bindings, which are not checked."""
        imports = [*self.imports, *(one.module for one in statements if isinstance(one, Import))]
        bindings = self.bindings | {binding.key: binding for binding in bindings_in(statements)}
        return dataclasses.replace(self, imports=list(dict.fromkeys(imports)), bindings=bindings)

    def origin(self, parameter: str) -> str | None:
        """Returns the file and line where `Owner.parameter` was bound, in any scope."""
        matches = [binding for key, binding in self.bindings.items() if key.rpartition("/")[2] == parameter]
        return matches[-1].origin if matches else None


def _stand_in(name: str, called: bool) -> Reference:
    function = find_configurable("distrl.not_imported_call" if called else "distrl.not_imported", name)
    return Reference(f"{name}/{function.selector}", called=True)


def defaults_used() -> list[Binding]:
    """Returns the arguments of every call that gin has made, so that a run can be repeated after a default changes."""
    return [
        Binding(scope, stored_name(_gin._REGISTRY[selector]), parameter, value, origin="")
        for (scope, selector), values in _gin._OPERATIVE_CONFIG.items()
        for parameter, value in values.items()
        if is_literal(value) and not selector.startswith("gin.")
    ]


def resolve(statements: Sequence[Statement], importer: Importer = import_all) -> GinConfig:
    """Imports the config's modules, and works out its macros and overrides. Refuses any name that leads nowhere."""
    imports = list(dict.fromkeys(statement.module for statement in statements if isinstance(statement, Import)))
    left_out = importer(statements)
    may_mean_keras = any(module.startswith("gin.tf") for module in left_out)  # Which has an Adam too.
    unknown = frozenset(name for name in names_in(statements) if left_out and not is_known(name, not may_mean_keras))
    bindings = bindings_in(statements)
    macros = {binding.key: binding for binding in bindings if not binding.parameter}
    final = {}
    for binding in bindings:
        if binding.parameter:
            owner = binding.owner if binding.owner in unknown else _check_parameter(binding)
            binding = dataclasses.replace(binding, owner=owner)
            final[binding.key] = binding
    for key, binding in final.items():
        final[key] = dataclasses.replace(binding, value=_expand(binding.value, macros, unknown, binding.origin, ()))
    _refuse_unused_macros_and_scopes(bindings, macros)
    return GinConfig(imports, final, left_out=left_out, unknown=unknown)


def resolve_available(statements: Sequence[Statement], keys: Sequence[str]) -> GinConfig:
    """Resolves what `keys` may need. A module that cannot be imported is an error only if they do need it."""
    available = []
    failures = []
    is_light = False
    for statement in statements:
        try:
            if isinstance(statement, Import):
                is_light |= not try_import(statement)
            available.append(statement)
        except ConfigError as error:
            failures.append(error)

    def can_be_bound(helper: str) -> bool:
        return is_light or all(map(is_known, names_in(used_by([], available, [helper]))))

    helpers = list(filter(can_be_bound, helpers_in(available)))
    try:
        return resolve(used_by(keys, available, helpers))
    except ConfigError as error:
        raise (failures[0] if failures else error) from None


def _parameters(configurable: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(configurable.wrapped).parameters.values())


def _owners_of(parameter: str) -> list[str]:
    """Returns the keys of distrl's own settings that have this name."""
    return [f"{c.name}.{parameter}" for c in distrl_configurables() if parameter in (p.name for p in _parameters(c))]


def _check_parameter(binding: Binding) -> str:
    """Refuses a parameter that the owner lacks, and returns the owner's shortest name.

    With that name, two spellings of one binding override each other.
    """
    configurable = find_configurable(binding.owner, binding.origin)
    parameters = _parameters(configurable)
    names = [parameter.name for parameter in parameters]
    if binding.parameter not in names and not any(p.kind == p.VAR_KEYWORD for p in parameters):
        elsewhere = " or ".join(_owners_of(binding.parameter))
        hint = f" Did you mean {elsewhere}?" if elsewhere else did_you_mean(binding.parameter, names)
        hint = hint or f" It has: {', '.join(names)}."
        raise ConfigError(f"{binding.origin}: {binding.owner} has no parameter {binding.parameter!r}.{hint}")
    return stored_name(configurable)


def _expand(
    value: Any, macros: dict[str, Binding], unknown: frozenset[str], origin: str, chain: tuple[str, ...]
) -> Any:
    """Returns a value with its macros replaced and its references by their stored names.

    `chain` has the macros that are being expanded, to catch one that is defined by itself.
    """

    def expand(part: Any) -> Any:
        if isinstance(part, Reference):
            scope, slash, name = part.name.rpartition("/")
            stored = name if name in unknown else stored_name(find_configurable(name, origin))
            return Reference(scope + slash + stored, part.called)
        if isinstance(part, float) and not math.isfinite(part):
            raise ConfigError(f"{origin}: a number is too large. For no limit, write None.")
        if not isinstance(part, Macro) or repr(part) in unknown:
            return part
        if part.name not in macros and is_known(repr(part)):  # A module's constant.
            return part
        if part.name not in macros:
            hint = did_you_mean(part.name, macros) or f" Add a line: {part.name} = ..."
            raise ConfigError(f"{origin}: the macro {part} is not defined.{hint}")
        if part.name in chain:
            raise ConfigError(f"{origin}: the macro {part} is defined by itself.")
        return _expand(macros[part.name].value, macros, unknown, macros[part.name].origin, (*chain, part.name))

    return map_values(expand, value)


def _refuse_unused_macros_and_scopes(bindings: list[Binding], macros: dict[str, Binding]) -> None:
    """Refuses what is nearly always a typing mistake, and what gin would ignore."""
    used = {macro.name for macro in values_in([binding.value for binding in bindings], Macro)}
    for name, macro in macros.items():
        if name not in used:
            owners = " or ".join(_owners_of(name))
            hint = f" Did you mean {owners}?" if owners else did_you_mean(name, used)
            raise ConfigError(f"{macro.origin}: {name} defines a macro that nothing uses as %{name}.{hint}")
    scopes = {scope for reference in references_in(bindings) for scope in reference.scope.split("/") if scope}
    for binding in bindings:
        for scope in filter(None, binding.scope.split("/") if binding.parameter else ()):
            if scope not in scopes:
                hint = did_you_mean(scope, scopes) or f" Remove '{scope}/', or refer to @{scope}/{binding.owner}."
                raise ConfigError(f"{binding.origin}: no reference uses the scope {scope!r}.{hint}")


def read_config(files: Sequence[str | Path], bindings: Sequence[str]) -> GinConfig:
    """Reads and checks gin files and bindings."""
    return checked(read_statements(files, bindings))


def checked(statements: Sequence[Statement], importer: Importer = import_all) -> GinConfig:
    """Resolves the statements of a whole run, and refuses or drops the bindings that would have no effect."""
    config = resolve(statements, importer)
    config = _with_algorithm_spelt_out(config)
    config = _without_replaced_objects(config)
    return _without_unused_choices(config, bindings_in(statements))


def _with_algorithm_spelt_out(config: GinConfig) -> GinConfig:
    """Rewrites `@PPO` and `'ppo'` as `@PPO()`, which is all that they can mean."""
    binding = config.bindings.get("Experiment.algorithm")
    if not binding:
        return config
    by_word = {kind.__name__.upper(): kind.__name__ for kind in ALGORITHMS}
    name = binding.value.name if isinstance(binding.value, Reference) else by_word.get(str(binding.value).upper())
    if not name:
        return config
    spelt_out = dataclasses.replace(binding, value=Reference(name, called=True))
    return dataclasses.replace(config, bindings=config.bindings | {binding.key: spelt_out})


def _without_replaced_objects(config: GinConfig) -> GinConfig:
    """Drops the bindings of a Python object that nothing refers to, as of an env that `--env` has replaced."""
    used = {reference.scope for reference in references_in(config.bindings.values())}
    kept = {key: b for key, b in config.bindings.items() if b.owner != PYTHON_OBJECT or b.scope in used}
    return dataclasses.replace(config, bindings=kept)


def _without_unused_choices(config: GinConfig, bindings: list[Binding]) -> GinConfig:
    """Refuses or drops the bindings of a class that the run does not use, such as `PPO.gamma` in a DQN run.

    One that comes after the last choice of a class is a mistake. Earlier ones belong to a preset whose choice was
    replaced. They are dropped, since the config is written down in another order and read again.
    """
    names = {reference.selector for reference in references_in(config.bindings.values())}
    if not names:
        return config
    used = {find_configurable(name, "").selector for name in names - config.unknown}
    dropped = set()
    for parameter, kinds in _CHOICES.items():
        unused = {f"distrl.{kind.__name__}" for kind in kinds} - used
        is_after_the_choice = True
        for binding in reversed([binding for binding in bindings if binding.parameter]):
            is_after_the_choice &= binding.parameter != parameter
            if binding.owner in config.unknown:
                continue
            owner = find_configurable(binding.owner, binding.origin)
            if owner.selector in unused and is_after_the_choice:
                problem = f"{binding.key} has no effect, since this run does not use {owner.name}."
                setting = "Policies.population" if kinds is POPULATIONS else f"the algorithm's {parameter}"
                fix = f"choose a {owner.name} preset" if kinds is ALGORITHMS else f"set {setting} = @{owner.name}()"
                raise ConfigError(f"{binding.origin}: {problem} Remove it, or {fix}.")
            if owner.selector in unused:
                dropped.add(stored_name(owner))
    return dataclasses.replace(
        config, bindings={key: b for key, b in config.bindings.items() if b.owner not in dropped}
    )


def full_text(config: GinConfig) -> str:
    """Returns a config with every default written out, in a block for each configurable that it uses.

    Unlike gin's operative config, it needs no env and builds nothing.
    """
    bindings = list(config.bindings.values())
    referred = [reference.selector for reference in references_in(bindings)]
    last = ["Policies", "Runtime"]
    owners = [owner for owner in ["Experiment", *referred, *(b.owner for b in bindings)] if owner not in last]
    blocks = [[HEADER + "# Edit this, and pass it as --gin_file. distrl's docs/reference.md explains each setting."]]
    blocks.append([f"import {module}" for module in config.imports])
    for owner in dict.fromkeys([*owners, *last]):
        lines = [f"{binding.key} = {binding.value!r}" for binding in bindings if binding.owner == owner]
        known = {} if owner in config.unknown else _defaults(owner)
        defaults = {f"{owner}.{name}": value for name, value in known.items()}
        unset = [f"{key} = {value!r}" for key, value in defaults.items() if key not in config.bindings]
        blocks.append([*lines, f"# Defaults of {owner}:", *unset] if unset else lines)
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _defaults(owner: str) -> dict[str, Any]:
    """Returns the defaults of a configurable that gin can say and bind."""
    configurable = find_configurable(owner, owner)
    parameters = inspect.signature(configurable.wrapped).parameters
    allowed = set(configurable.allowlist or parameters) - {*(configurable.denylist or ()), _SET_BY_STOCK_AGENT}
    return {name: p.default for name, p in parameters.items() if name in allowed and is_literal(p.default)}
