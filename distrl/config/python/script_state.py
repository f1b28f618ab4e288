"""Finds what the calling script has changed, by comparing its modules with a fresh import of them.

Nothing here knows what the user's code reads. So a call that has any such code is taken to depend on every change.
"""

import contextlib
import copy
import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

import gin
import gymnasium
import psutil

from distrl.config.gin.python_objects import SCRIPT_STATE, Fields, literal_of
from distrl.config.gin.statements import Binding, Import, Statement, is_literal
from distrl.config.python import modules, pickling
from distrl.config.python.changes import Change, Changes, Uncopyable
from distrl.config.python.digests import (
    ATOMS,
    Digester,
    digest,
    is_clock_reading,
    is_free_argument,
    is_secret,
    members,
    might_hold_secret,
)
from distrl.config.python.modules import SHAPE, FreshImport, Keys, is_installed, is_record

Changed = dict[tuple[str, Keys], Any]  # The script's values, by module and keys.

_LONGEST_VALUE = 1000  # Characters. The config has the digest of a longer one.
_DELETED = object()
_NOTHING = object()  # No part of a value counts.
# Libraries set these environment variables for themselves, as they are imported or used.
_LIBRARY_VARIABLES = re.compile(
    r"(DISTRL|TF2?|TPU|XLA|JAX|TORCH[A-Z]*|CUDA|CUBLAS|KMP|OMP|MKL|OPENBLAS|GRPC)_"
    r"|(WANDB|MLFLOW|SDL|PYGAME|QT|PYDEVD|PYTEST|LD)_"
    r"|(_.*|PATH|TERM|(GIT_)?PAGER|CLICOLOR.*|FORCE_COLOR|MPLBACKEND|LINES|COLUMNS|ENABLE_RUNTIME_UPTIME_TELEMETRY)$"
)

_first_seen: dict[tuple[str, Keys], str] = {}  # The digest, at the first call, of each value that varies by import.


@dataclasses.dataclass(frozen=True)
class ScriptState:
    """What a script has changed before it calls distrl."""

    changes: Changes = dataclasses.field(default_factory=Changes)
    imports: Sequence[str] = ()  # The modules that a role imports before it applies the changes.
    statements: Sequence[Statement] = ()  # The changes, as far as gin can say them.
    has_users_code: bool = False
    free: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The call's `free_arguments`.


def capture(passed: Any, names: Sequence[str], free: Mapping[str, Any], timeout: float, with_gin: bool) -> ScriptState:
    """Returns the state behind a call.

    Args:
        passed: The Python values of the call.
        names: The modules and envs that it names.
        free: Its `free_arguments`.
        timeout: Seconds that a fresh import may take.
        with_gin: Whether the script's own gin bindings go along.
    """
    loaded = modules.watched()
    bindings = _script_bindings() if with_gin else {}
    patches = _patches(loaded)
    digester = Digester()
    digester.of([passed, names])
    named = _modules_in(digester) | set(names)
    digester.of(list(patches.values()))

    def to_compare() -> tuple[list[str], bool]:
        """Returns the modules that the values so far lead to, and whether any is the user's."""
        mentioned = _modules_in(digester) | named
        has_users_code = any(map(modules.is_users_module, mentioned))
        mentioned.update(_importable_later(loaded) if has_users_code else ())
        return [name for name in loaded if name in mentioned], has_users_code

    compared_first = to_compare()[0]
    first = second = modules.import_afresh(compared_first, timeout)
    changed = _changed_values(loaded, first)
    digester.of([list(changed.values()), bindings])
    compared, has_users_code = to_compare()
    # A second import shows which values differ every time, and covers the modules that the changed ones lead to.
    if changed or compared != compared_first:
        second = modules.import_afresh(compared, timeout)
        changed = _changed_values(loaded, second)

    collector = _Collector(first, second, _homes(loaded, second, changed), free)
    for (module, keys), value in (changed | patches).items():
        collector.add(module, keys, value)
    collector.add_variables(_changed_variables() if has_users_code else ())
    statements = [*collector.binding_statements(bindings), *collector.statements()]
    gin_changes = [collector.change("gin", (selector,), by_scope)[0] for selector, by_scope in bindings.items()]
    hooked = (loaded.keys() & second.values.keys()) | {change.module for change in collector.changes}
    if has_users_code:  # A module that is imported later would register its envs again, over the script's versions.
        named.update(filter(modules.is_users_module, set(map(_entry_module, gymnasium.registry.values()))))
    imports = [name for name in loaded if name in named]
    return ScriptState(Changes(collector.changes, hooked, gin_changes), imports, statements, has_users_code, free)


def registrations(strings: Iterable[str] | None) -> list[Any]:
    """Returns how the envs that `strings` name are registered, or with None, how all are.

    It leaves out those of other installed packages, which the script may or may not have imported so far.
    """
    specs = gymnasium.registry.values() if strings is None else _specs_named(x for x in strings if ":" not in x)
    found = []
    for spec in specs:
        package = _entry_module(spec).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None)
        if package == "gymnasium" or not (file and is_installed(file)):
            name = [spec.id] if strings is None else []
            found.append([*name, spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])
    return found


class _Collector:
    """Turns changed values into `Change`s for the roles, and into the bindings of `script_state` for the config."""

    def __init__(self, first: FreshImport, second: FreshImport, homes: pickling.Homes, free: Mapping[str, Any]) -> None:
        self.changes: list[Change] = []
        self._first = first.fields
        self._second = second.fields
        self._homes = homes
        self._free = free
        self._record: dict[str, dict[str, Any]] = {"values": {}, "digests": {}, "objects": {}, "uncounted": {}}
        self._numbers: dict[int, int] = {}  # Of the objects in the record, by id.

    def add(self, module: str, keys: Keys, value: Any) -> None:
        """Adds one changed value."""
        change, copied = self.change(module, keys, value)
        before = self._second.get(module, {}).get(keys)
        is_uncopyable = isinstance(copied, Uncopyable)
        was_empty = before == digest({}) or (is_uncopyable and before == digest(None))
        is_library_cache = was_empty and is_installed(sys.modules[module].__file__)
        if not (is_uncopyable and (is_library_cache or change.varies)):  # If it is, each role keeps its own.
            self.changes.append(change)
        if is_library_cache:
            return
        if value is _DELETED:
            self._record["digests"][change.name] = ""
            return
        is_only_another_object = Digester(home=module).of(value) == before
        counted = copied if is_only_another_object else self._counted(module, keys, copied, is_new=False)
        if counted is not _NOTHING:
            self._write(change, counted)

    def add_variables(self, names: Iterable[str]) -> None:
        """Adds environment variables. The roles inherit them, so they are only recorded."""
        self._record["digests"] |= {f"os:environ.{name}": digest([os.environ[name]]) for name in names}

    def change(self, module: str, keys: Keys, value: Any) -> tuple[Change, Any]:
        """Returns the change that sets a value in the roles, and the value as they get it."""
        if value is _DELETED:
            return Change(module, keys, None), value
        copied, pickled, has_code = self._copy(module, keys, value)
        varies = self._varies(module, keys)
        change = Change(module, keys, digest(value), pickled, has_code=has_code, identity=id(value), varies=varies)
        return change, copied

    def binding_statements(self, bindings: Mapping[str, Any]) -> Iterator[Statement]:
        """Yields those of the script's gin bindings that the run may use, if they are plain, and digests the rest."""
        for selector, by_scope in bindings.items():
            home = str(getattr(gin.config._REGISTRY[selector].wrapped, "__module__", None))
            if home in self._second and by_scope.keys() == {""} and _may_be_written(by_scope):
                yield Import(home, "")
                yield from (Binding("", selector, name, value, "") for name, value in by_scope[""].items())
            elif home in self._second or selector == "gin.macro":
                self._record["digests"][f"gin:{selector}"] = digest(by_scope)

    def statements(self) -> list[Statement]:
        """Returns the bindings of `script_state`."""
        return [Binding("", SCRIPT_STATE, name, part, "") for name, part in self._record.items() if part]

    def _copy(self, module: str, keys: Keys, value: Any) -> tuple[Any, bytes, bool]:
        """Returns a value with an `Uncopyable` for each part that cannot be pickled, its pickle, and if it has code."""
        path = ".".join(map(str, keys))
        try:
            return value, *pickling.dump_member(value, module, path, self._homes)
        except Exception as error:  # An object's own __reduce__ can raise anything.
            placeholder = Uncopyable(f"{module}:{path}", str(error))
        if is_record(value, keys):
            with contextlib.suppress(Exception):
                fields = {key: self._copy(module, (*keys, key), field)[0] for key, field in members(value).items()}
                record = _with_fields(value, fields)
                return record, *pickling.dump_member(record, module, path, self._homes)
        return placeholder, *pickling.dump_member(placeholder, module, path, {})

    def _counted(self, module: str, keys: Keys, value: Any, is_new: bool) -> Any:
        """Returns the part of a value that tells calls apart, or `_NOTHING`.

        Of a record that a fresh import has too, that is the `Fields` that differ. Inside one that `is_new`, all differ.
        """
        shape = (*keys, SHAPE)
        if is_record(value, keys) and id(value) not in self._homes and not self._varies(module, shape):
            is_new = is_new or not self._is_as_imported(module, shape, modules.shape_of(value))
            parts = {key: self._counted(module, (*keys, key), field, is_new) for key, field in members(value).items()}
            counted = {key: part for key, part in parts.items() if part is not _NOTHING}
            if is_new:
                return _with_fields(value, counted)
            return Fields(type(value) is dict, counted) if counted else _NOTHING
        if not is_new and self._is_as_imported(module, keys, value):
            return _NOTHING
        if is_secret(keys[-1], value) or isinstance(value, Uncopyable):
            return _NOTHING
        if is_clock_reading(value) or is_free_argument(keys[-1], value, self._free):
            if _can_be_named(keys) and (literal := literal_of(value)) and _may_be_written({keys[-1]: literal}):
                self._record["uncounted"][f"{module}:{'.'.join(keys)}"] = literal
            return _NOTHING
        return value

    def _varies(self, module: str, keys: Keys) -> bool:
        """Returns whether each import gives another value, as with a time or a random seed."""
        return self._first.get(module, {}).get(keys) not in (self._second.get(module, {}).get(keys), None)

    def _is_as_imported(self, module: str, keys: Keys, value: Any) -> bool:
        """Returns whether a value is as a fresh import has it. One that varies is compared with the first call's."""
        text = Digester(home=module).of(value)
        if self._varies(module, keys):
            return text == _first_seen.setdefault((module, keys), text)
        return text == self._second.get(module, {}).get(keys)

    def _write(self, change: Change, value: Any) -> None:
        """Records a value in the plainest form that a config may hold."""
        path = change.name.partition(":")[2]
        literal = literal_of(value, self._homes) if _can_be_named(change.keys) else None
        if literal and _may_be_written({path: value}):
            self._record["values"][change.name] = copy.deepcopy(value)
        elif literal and _may_be_written({path: literal}):
            number = self._numbers.setdefault(change.identity, len(self._numbers) + 1)
            self._record["objects"][change.name] = number, copy.deepcopy(literal)
        else:
            self._record["digests"][change.name] = digest(value)


def _with_fields(record: Any, fields: dict[Any, Any]) -> Any:
    """Returns a record of the same type, with only these fields."""
    kind: Any = type(record)
    if kind is dict:
        return fields
    new = kind.__new__(kind)
    vars(new).update(fields)
    return new


def _can_be_named(keys: Keys) -> bool:
    return all(isinstance(key, str) and key.isidentifier() for key in keys)


def _may_be_written(value: Any) -> bool:
    """Returns whether a config may hold a value. Configs are shared, so text that might be a credential is left out."""
    return is_literal(value) and len(repr(value)) <= _LONGEST_VALUE and not might_hold_secret(value)


def _specs_named(strings: Iterable[str]) -> list[Any]:
    """Returns the registered envs that any of `strings` names, with or without a version."""
    ids = {text.rpartition(":")[2] for text in strings} - {""}
    return [spec for spec in gymnasium.registry.values() if {spec.id, spec.id.rpartition("-v")[0]} & ids]


def _entry_module(spec: Any) -> str:
    return str(spec.entry_point).partition(":")[0]


def _modules_in(digester: Digester) -> set[str]:
    """Returns the modules of what has been digested, and those that its strings name, as `module:name` or by an id."""
    digester.of(_specs_named(digester.strings))
    entry_points = [text for text in digester.strings if re.fullmatch(r"[\w.]+:[A-Za-z][\w./-]*", text)]
    return digester.modules | {text.partition(":")[0] for text in entry_points}


def _importable_later(loaded: Mapping[str, ModuleType]) -> Iterator[str]:
    """Yields the modules that the user's code might import inside a function.

    It leaves out one that is running this call as it is imported, and one that a tool such as pytest has rewritten.
    """
    for name, module in loaded.items():
        is_running = getattr(module.__spec__, "_initializing", False)
        if isinstance(module.__loader__, SourceFileLoader) and not is_running:
            yield name


def _changed_values(loaded: Mapping[str, ModuleType], fresh: FreshImport) -> Changed:
    """Returns the script's values that differ from a fresh import's, without the members of those."""
    changed: Changed = {}
    for module in filter(fresh.values.__contains__, loaded):
        theirs = fresh.values[module]
        ours = {keys: (text, value) for keys, text, value in modules.module_values(module)}
        covered: set[Keys] = set()
        for keys in ours | theirs:
            text, value = ours.get(keys, (None, _DELETED))
            if keys[:-1] in covered:
                covered.add(keys)
            elif text != theirs.get(keys):
                covered.add(keys)
                # After `importlib.reload`, a module keeps the classes that its file no longer has.
                is_leftover = keys not in theirs and isinstance(value, type) and value.__module__ == module
                if not is_leftover:
                    changed[module, keys] = value
    return changed


def _changed_variables() -> list[str]:
    """Returns the environment variables that the script has set, but for credentials."""
    at_start = psutil.Process().environ()
    changed = sorted(name for name, value in os.environ.items() if value != at_start.get(name))
    return [name for name in changed if not is_secret(name, "") and not _LIBRARY_VARIABLES.match(name)]


def _patches(loaded: Mapping[str, ModuleType]) -> Changed:
    """Returns the script's own functions that it has put into any other package, or into a class of one."""
    main = sys.modules["__main__"]
    patches: Changed = {}
    for name, module in list(sys.modules.items()):
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        if name in loaded or is_standard or module is main or type(module) is not ModuleType:
            continue
        patches |= {(name, keys): one for keys, one in _functions_in(module) if one.__globals__ is vars(main)}
    return patches


def _functions_in(module: ModuleType) -> Iterator[tuple[Keys, FunctionType]]:
    for name, value in list(vars(module).items()):
        if type(value) is FunctionType:
            yield (name,), value
        elif issubclass(type(value), type) and getattr(value, "__module__", None) == module.__name__:
            yield from (((name, key), x) for key, x in vars(value).items() if type(x) is FunctionType)


def _homes(loaded: Mapping[str, ModuleType], fresh: FreshImport, changed: Changed) -> pickling.Homes:
    """Returns where the objects are that the script has left alone. A changed value refers to them, and copies none."""
    needs_no_home = (*ATOMS, tuple, type, FunctionType, ModuleType)
    return {
        id(value): (module, key)
        for module in filter(fresh.values.__contains__, reversed(list(loaded)))  # The first to be imported wins.
        for key, value in members(loaded[module]).items()
        if (module, (key,)) not in changed and not issubclass(type(value), needs_no_home)
    }


def _script_bindings() -> dict[str, dict[str, dict[str, Any]]]:
    """Returns what the script has given to gin itself, by configurable and scope."""
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for (scope, selector), values in gin.config._CONFIG.items():
        if not selector.startswith("distrl."):
            found.setdefault(selector, {})[scope] = values
    return found
