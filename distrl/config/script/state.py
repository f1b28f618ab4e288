"""Finds what the calling script has changed, by comparing its modules with a fresh import of them."""

import copy
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import gin
import gymnasium
import psutil

from distrl.config import bytecode
from distrl.config.gin.python_objects import Fields, literal_of
from distrl.config.gin.resolve import GinConfig
from distrl.config.gin.statements import Binding, Import, Statement, is_literal
from distrl.config.python import pickling
from distrl.config.python.changes import RECORD, Change, Changes
from distrl.config.python.digests import ATOMS, Digester, digest, is_secret, members, might_hold_secret
from distrl.config.script import modules
from distrl.config.script.modules import Keys
from distrl.config.script.reach import Reach, held_by_packages, is_users

_EMPTY = set(map(digest, (None, 0, 0.0, False, {}, [], set())))
_LONGEST_VALUE = 1000  # Characters. The config has the digest of a longer one.
_DELETED, _UNCHANGED = object(), object()

# The digest of each value that varies between imports, at its first run.
_first_seen: dict[tuple[str, Keys], str | None] = {}


@dataclasses.dataclass(frozen=True)
class ScriptState:
    changes: Changes = dataclasses.field(default_factory=Changes)
    imports: Sequence[str] = ()  # The script's modules that the call itself names.
    record: Sequence[Statement] = ()  # The changes, as far as gin can say them.

    def added_to(self, config: GinConfig) -> GinConfig:
        imports = [*config.imports, *(one.module for one in self.record if isinstance(one, Import))]
        bindings = config.bindings | {one.key: one for one in self.record if isinstance(one, Binding)}
        return dataclasses.replace(config, imports=list(dict.fromkeys(imports)), bindings=bindings)


def capture(passed: Any, names: Sequence[str], timeout: float, with_gin: bool) -> ScriptState:
    """Returns the state behind a call. `passed` has its values, and `names` the modules and envs that it names."""
    digester, loaded = Digester(), modules.watched()
    bound = _own_bindings() if with_gin else {}
    digester.of([passed, names])
    named = modules.mentioned(digester) | set(names)
    started_with = psutil.Process().environ()
    variables = {name for name, value in os.environ.items() if value != started_with.get(name)}
    # A module that only the roles import may itself import one that the script has changed.
    others = [name for name in (*names, *sorted(named)) if (loaded or variables) and modules.is_users_module(name)]
    wanted = list(dict.fromkeys([*(name for name in loaded if name in named or name in digester.strings), *others]))

    first = fresh = modules.import_afresh(wanted, loaded, timeout) if wanted else modules.Fresh({}, set(), {})
    patches = _patches(loaded)
    found = _differences(loaded, fresh) | patches
    # A second import shows which values differ every time, and follows the changed ones to further modules.
    digester.of([list(found.values()), bound])
    further = sorted((modules.mentioned(digester) & loaded.keys()) - fresh.digests.keys())
    if further or len(found) > len(patches):
        fresh = modules.import_afresh(wanted + further, loaded, timeout)
        found = _differences(loaded, fresh) | patches

    homes, changes = _homes(loaded, fresh, found), []
    values, digests, objects = dict[str, Any](), dict[str, str](), dict[str, Any]()
    numbers: dict[int, int] = {}  # Of the objects, by id.
    # The script has not run a module that only the roles import, and a fresh import may have failed.
    users = {name.partition(":")[0].removesuffix(".py") for name in others}
    is_unknown = not users <= (loaded.keys() & fresh.digests.keys())
    reach = Reach(
        _roots(passed, names, loaded, found) if found else (), is_unknown, fresh.fields.keys() - loaded.keys()
    )
    functions = (one for name in loaded.keys() & fresh.digests.keys() for _, one in _functions_in(loaded[name]))
    written = bytecode.written_by_envs(functions) if found else set()
    for (module, keys), value in found.items():
        before = fresh.digests.get(module, {}).get(keys)
        varies = first.digests.get(module, {}).get(keys) not in (before, None)
        change = _change(module, keys, value, homes)._replace(varies=varies)
        # A counter, a cache or a connection.
        is_library_cache = before == digest({}) and modules.is_installed(str(sys.modules[module].__file__))
        is_envs_own = is_library_cache or (before in _EMPTY and not written.isdisjoint(keys))
        counts = reach.includes(sys.modules[module], keys, value) and not is_envs_own
        read = _read_part(value, reach, len(keys))
        if change.problem and isinstance(read, Fields):
            change = _change(module, keys, read, homes)._replace(varies=varies, identity=id(value))
        if counts or not change.problem:
            changes.append(change)
        if isinstance(read, Fields):
            read = _changed_part(read, module, keys, first, fresh)
        elif varies and _is_as_first_seen(module, keys, change.digest):
            read = _UNCHANGED
        if not counts or read is _UNCHANGED or is_secret(keys[-1], value):
            continue
        path, can_be_named = change.name.partition(":")[2], all(str(key).isidentifier() for key in keys)
        if can_be_named and _may_be_written({path: read}):
            values[change.name] = copy.deepcopy(read)
        elif can_be_named and (literal := literal_of(read, homes)) and _may_be_written({path: literal}):
            objects[change.name] = numbers.setdefault(id(value), len(numbers) + 1), copy.deepcopy(literal)
        else:
            digests[change.name] = digest(read) if isinstance(read, Fields) else change.digest or ""
    for name in sorted(variables & (digester.strings | fresh.variables)):
        if not is_secret(name, ""):
            digests[f"os:environ.{name}"] = digest([os.environ[name]])

    record = list(_said_in_gin(bound, fresh, digests))
    parts = {"values": values, "digests": digests, "objects": objects}
    record += [Binding("", RECORD, name, part, "") for name, part in parts.items() if part]
    bindings = [_change("gin", (selector,), by_scope, homes) for selector, by_scope in bound.items()]
    hooked = (loaded.keys() & fresh.digests.keys()) | {change.module for change in changes}
    return ScriptState(Changes(changes, hooked, bindings), [name for name in loaded if name in named], record)


def _roots(
    passed: Any, names: Sequence[str], loaded: Mapping[str, ModuleType], found: Mapping[tuple[str, Keys], Any]
) -> Iterator[Any]:
    """Yields what the roles start from: the call's values, and what gymnasium, gin or another package may call."""
    yield from (passed, [loaded.get(name, name) for name in names], gymnasium.registry)
    yield from (gin.config._CONFIG, [value for _, value in gin.config._CONSTANTS.items()])
    yield from (configurable.wrapped for _, configurable in gin.config._REGISTRY.items())
    yield from (value for (module, _), value in found.items() if not is_users(vars(sys.modules[module])))
    yield from held_by_packages()


def _read_part(value: Any, reach: Reach, depth: int) -> Any:
    """Returns the fields of a value that the roles read, or the value itself if they can read all of it."""
    fields = reach.fields_of(value) if depth < modules.DEEPEST else None
    if fields is None:
        return value
    return Fields(type(value) is dict, {name: _read_part(field, reach, depth + 1) for name, field in fields.items()})


def _changed_part(read: Any, module: str, keys: Keys, first: modules.Fresh, fresh: modules.Fresh) -> Any:
    """Returns `read` without the fields that are as a fresh import has them."""
    theirs = fresh.fields.get(module, {})
    if isinstance(read, Fields):
        parts = {name: _changed_part(part, module, (*keys, name), first, fresh) for name, part in read.values.items()}
        changed = {name: part for name, part in parts.items() if part is not _UNCHANGED and not is_secret(name, part)}
        had_fields = any(other[:-1] == keys for other in theirs)
        return Fields(read.of_dict, changed) if changed or not had_fields else _UNCHANGED
    text, varies = (
        Digester(home=module).of(read),
        first.fields.get(module, {}).get(keys) not in (theirs.get(keys), None),
    )
    return _UNCHANGED if text == theirs.get(keys) or (varies and _is_as_first_seen(module, keys, text)) else read


def _is_as_first_seen(module: str, keys: Keys, text: str | None) -> bool:
    return _first_seen.setdefault((module, keys), text) == text


def _may_be_written(value: Any) -> bool:
    """Whether a config may hold it as it is. Configs are shared, so text that might be a credential is left out."""
    return is_literal(value) and len(repr(value)) <= _LONGEST_VALUE and not might_hold_secret(value)


def _said_in_gin(bound: dict[str, Any], fresh: modules.Fresh, digests: dict[str, str]) -> Iterator[Statement]:
    """Yields those of the script's bindings that the run may use, if they are plain. The rest go into `digests`."""
    for selector, by_scope in bound.items():
        home = str(getattr(gin.config._REGISTRY[selector].wrapped, "__module__", None))
        if home in fresh.digests and by_scope.keys() == {""} and _may_be_written(by_scope):
            yield Import(home, "")
            yield from (Binding("", selector, name, value, "") for name, value in by_scope[""].items())
        elif home in fresh.digests or selector == "gin.macro":
            digests[f"gin:{selector}"] = digest(by_scope)


def _differences(loaded: Mapping[str, ModuleType], fresh: modules.Fresh) -> dict[tuple[str, Keys], Any]:
    """Returns the script's values that differ, without the members of those."""
    found: dict[tuple[str, Keys], Any] = {}
    for name in filter(fresh.digests.__contains__, loaded):
        theirs, settled = fresh.digests[name], set[Keys]()
        ours = {keys: (text, value) for keys, text, value in modules.slots(loaded[name], Digester(home=name), name)}
        for keys in ours | theirs:
            text, value = ours.get(keys, (None, _DELETED))
            if keys[:-1] in settled:
                settled.add(keys)
            elif text != theirs.get(keys):
                settled.add(keys)
                # After `importlib.reload`, a module keeps the classes that its file no longer has.
                is_leftover = keys not in theirs and isinstance(value, type) and value.__module__ == name
                if not is_leftover:
                    found[name, keys] = value
    return found


def _patches(loaded: Mapping[str, ModuleType]) -> dict[tuple[str, Keys], Any]:
    """Returns the script's own functions that it has put into any other package, or into a class of one."""
    main, found = sys.modules["__main__"], {}
    for name, module in list(sys.modules.items()):
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        if name in loaded or is_standard or module is main or type(module) is not ModuleType:
            continue
        for keys, value in _functions_in(module):
            if value.__globals__ is vars(main):
                found[name, keys] = value
    return found


def _functions_in(module: ModuleType) -> Iterator[tuple[Keys, FunctionType]]:
    for name, value in list(vars(module).items()):
        if type(value) is FunctionType:
            yield (name,), value
        elif issubclass(type(value), type) and value.__module__ == module.__name__:
            yield from (((name, key), x) for key, x in vars(value).items() if type(x) is FunctionType)


def _homes(loaded: Mapping[str, ModuleType], fresh: modules.Fresh, found: Mapping[Any, Any]) -> pickling.Homes:
    """Returns where the objects are that the script has left alone. A changed value refers to them, and copies none."""
    return {
        id(value): (name, key)
        for name in filter(fresh.digests.__contains__, reversed(list(loaded)))  # The first to be imported wins.
        for key, value in members(loaded[name]).items()
        if (name, (key,)) not in found and not issubclass(type(value), (*ATOMS, tuple, type, FunctionType, ModuleType))
    }


def _change(module: str, keys: Keys, value: Any, homes: pickling.Homes) -> Change:
    if value is _DELETED:
        return Change(module, keys, None)
    change = Change(module, keys, digest(value), identity=id(value))
    try:
        pickled, has_code = pickling.dump_member(value, module, ".".join(map(str, keys)), homes)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        return change._replace(problem=f"{error}. Set it inside the function that makes the env, or in the module")
    return change._replace(pickled=pickled, has_code=has_code)


def _own_bindings() -> dict[str, dict[str, dict[str, Any]]]:
    """Returns what the script has given to gin itself, by configurable and scope."""
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for (scope, selector), values in gin.config._CONFIG.items():
        if not selector.startswith("distrl."):
            found.setdefault(selector, {})[scope] = values
    return found
