"""Finds what the calling script has changed, by comparing its modules with a fresh import of them."""

import copy
import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import gin
import psutil

from distrl.config import bytecode, pickling
from distrl.config.bindings import Resolved
from distrl.config.digests import ATOMS, Digester, digest, is_secret, members
from distrl.config.gin_files import Binding, Import, Statement, is_literal
from distrl.config.script import modules
from distrl.config.script.changes import RECORD, Change, Changes
from distrl.config.script.modules import Keys

_EMPTY = set(map(digest, (None, 0, 0.0, False, {}, [], set())))
_LONGEST_VALUE = 1000  # Characters. The config has the digest of a longer one.
_DELETED = object()
_SECRET_NAME = re.compile(r"(?i)key|token|secret|auth|pass|pwd|credential|cookie|header|login|dsn")
_SECRET_TEXT = re.compile(r"://.*[@?]|(?=[A-Za-z]*\d)[A-Za-z\d]{16}")  # A URL's user or query, or a random word.

_first_seen: dict[str, str | None] = {}  # The digest of each value that varies between imports, at its first run.


@dataclasses.dataclass(frozen=True)
class ScriptState:
    changes: Changes = dataclasses.field(default_factory=Changes)
    imports: Sequence[str] = ()  # The script's modules that the call itself names.
    record: Sequence[Statement] = ()  # The changes, as far as gin can say them.

    def added_to(self, config: Resolved) -> Resolved:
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

    first = fresh = modules.import_afresh(wanted, loaded, timeout) if wanted else modules.Fresh({}, set())
    patches = _patches(loaded)
    found = _differences(loaded, fresh) | patches
    # A second import shows which values differ every time, and follows the changed ones to further modules.
    digester.of([list(found.values()), bound])
    further = sorted((modules.mentioned(digester) & loaded.keys()) - fresh.digests.keys())
    if further or len(found) > len(patches):
        fresh = modules.import_afresh(wanted + further, loaded, timeout)
        found = _differences(loaded, fresh) | patches

    homes, changes = _homes(loaded, fresh, found), []
    values, digests = dict[str, Any](), dict[str, str]()
    functions = (one for name in loaded.keys() & fresh.digests.keys() for _, one in _functions_in(loaded[name]))
    written = bytecode.written_by_envs(functions) if found else set()
    for (module, keys), value in found.items():
        before = fresh.digests.get(module, {}).get(keys)
        varies = first.digests.get(module, {}).get(keys) not in (before, None)
        change = _change(module, keys, value, homes)._replace(varies=varies)
        # A counter, a cache or a connection.
        is_library_cache = before == digest({}) and modules.is_installed(str(sys.modules[module].__file__))
        is_envs_own = is_library_cache or (before in _EMPTY and not written.isdisjoint(keys))
        if not (is_envs_own and change.problem):
            changes.append(change)
        is_as_imported = varies and _first_seen.setdefault(change.name, change.digest) == change.digest
        if is_envs_own or is_as_imported or is_secret(keys[-1], value):
            continue
        if _may_be_written({change.name.partition(":")[2]: value}) and all(str(key).isidentifier() for key in keys):
            values[change.name] = copy.deepcopy(value)
        else:
            digests[change.name] = change.digest or ""
    for name in sorted(variables & (digester.strings | fresh.variables)):
        if not is_secret(name, ""):
            digests[f"os:environ.{name}"] = digest([os.environ[name]])

    record = list(_said_in_gin(bound, fresh, digests))
    record += [Binding("", RECORD, name, part, "") for name, part in (("values", values), ("digests", digests)) if part]
    bindings = [_change("gin", (selector,), by_scope, homes) for selector, by_scope in bound.items()]
    hooked = (loaded.keys() & fresh.digests.keys()) | {change.module for change in changes}
    return ScriptState(Changes(changes, hooked, bindings), [name for name in loaded if name in named], record)


def _may_be_written(value: Any) -> bool:
    """Whether a config may hold it as it is. Configs are shared, so text that might be a credential is left out."""
    return is_literal(value) and len(repr(value)) <= _LONGEST_VALUE and not _might_hold_secret(value, "")


def _might_hold_secret(value: Any, name: str) -> bool:
    if isinstance(value, dict):
        return any(_might_hold_secret(part, f"{name} {key}") for key, part in value.items())
    if isinstance(value, list | tuple):
        return any(_might_hold_secret(part, name) for part in value)
    return isinstance(value, str | bytes) and bool(_SECRET_NAME.search(name) or _SECRET_TEXT.search(str(value)))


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
