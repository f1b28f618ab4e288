"""Values that a script has changed in its modules, and the import hook that sets them in another process."""

import contextlib
import functools
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import gin

from distrl.config.gin.python_objects import REBUILD_ERRORS, SCRIPT_STATE, Fields, Literal, MissingObject, from_literal
from distrl.config.gin.registry import late_bindings
from distrl.config.gin.statements import Statement, bindings_in
from distrl.config.python import pickling
from distrl.config.python.digests import digest
from distrl.core.errors import ConfigError


class Change(NamedTuple):
    """One value of the script's. It has a pickle if it comes from the script, and may have a literal from a config."""

    module: str
    keys: tuple[Any, ...]  # The way from the module to the value.
    digest: str | None  # None if the script has deleted the value.
    pickled: bytes | None = None
    literal: Literal | None = None
    has_code: bool = False
    identity: int = 0  # Changes that share one are one object.
    varies: bool = False  # Each import gives another value, so a role may keep its own if it has to.

    @property
    def name(self) -> str:
        return f"{self.module}:{'.'.join(map(str, self.keys))}"

    def for_engine(self) -> "Change":
        """Returns the change without its pickle, if that has code which the engine's Python cannot run."""
        return self._replace(pickled=None) if self.has_code and not pickling.engine_takes_code() else self

    def value(self) -> Any:
        """Rebuilds the value, or raises a `ConfigError` that names it."""
        if self.literal:
            try:
                return from_literal(self.literal)
            except REBUILD_ERRORS as error:
                problem = f"which cannot be rebuilt: {error}"
                raise MissingObject(f"The run's script had changed {self.name}, {problem}.") from None
        if self.pickled is not None:
            try:
                return pickling.load(self.pickled)
            except ConfigError as error:
                raise _cannot_reach(self.name, str(error).rstrip(".")) from None
        if self.has_code:
            fix = "Define it at the top level of a module, and import it"
            raise _cannot_reach(self.name, f"its code cannot go to the engine's Python. {fix}")
        raise MissingObject(f"The run's script had changed {self.name}, to a value that its config cannot say.")


class Changes(NamedTuple):
    """All that a process needs to see the modules as the script does."""

    values: Sequence[Change] = ()
    modules: Collection[str] = ()  # Those that the script had imported before it changed the values.
    bindings: Sequence[Change] = ()  # The script's own gin bindings. The one key of each is a configurable.

    def for_engine(self) -> "Changes":
        values = [change.for_engine() for change in self.values]
        return Changes(values, self.modules, [change.for_engine() for change in self.bindings])


class Uncopyable:
    """Takes the place of an open file, a lock or the like in a role, and refuses by name if the role uses it."""

    def __init__(self, name: str, problem: str) -> None:
        self.__dict__["__about__"] = name, problem

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("__"):  # Pickle, NumPy and others probe for protocols.
            raise AttributeError(attribute)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        name, problem = self.__dict__["__about__"]
        fix = "Leave it as the module has it when you call distrl, and set it inside the function that makes the env"
        raise _cannot_reach(name, f"{problem}. {fix}")

    __bool__ = __call__ = __enter__ = __exit__ = __setattr__ = _refuse
    __len__ = __iter__ = __next__ = __contains__ = __getitem__ = __setitem__ = _refuse


def _cannot_reach(name: str, problem: str) -> ConfigError:
    return ConfigError(f"The script has changed {name}, which cannot reach the roles: {problem}.")


def recorded(statements: Sequence[Statement], with_digests: bool = True) -> Changes:
    """Returns the changes that a config lists, for the modules that this process has yet to import.

    A change that has only a digest cannot be applied, so the import of its module then fails.
    """
    record = {one.parameter: one.value or {} for one in bindings_in(statements) if one.owner == SCRIPT_STATE}
    changes = []

    def add(name: str, text: str = "", literal: Literal | None = None, identity: int = 0) -> None:
        module, _, path = name.partition(":")
        if module not in sys.modules:
            changes.append(Change(module, tuple(path.split(".")), text, literal=literal, identity=identity))

    for name, value in record.get("values", {}).items():
        add(name, literal=("value", value))
    for name, (identity, literal) in record.get("objects", {}).items():
        add(name, literal=literal, identity=identity)
    for name, literal in record.get("uncounted", {}).items():
        add(name, literal=literal)
    for name, text in record.get("digests", {}).items() if with_digests else ():
        add(name, text)
    return Changes(changes, {change.module for change in changes})


class ImportHook:
    """Applies changes once their module, and any that is importing it, has been imported."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self._waiting = list(changes.values)
        self._objects: dict[int, Any] = {}  # By `Change.identity`.
        self._thread = threading.local()

    def find_spec(self, name: str, *arguments: Any) -> Any:
        """Returns the spec that the other finders give a hooked module, with its loader wrapped in `after`."""
        if name not in self.changes.modules or not self._waiting:
            return None
        finders = [finder for finder in sys.meta_path if not isinstance(finder, ImportHook)]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in finders)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        with self.after():
            execute(module)

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Applies the changes of all loaded modules when the outermost such block ends."""
        is_outermost = not getattr(self._thread, "is_importing", False)
        self._thread.is_importing = True
        try:
            yield
            while is_outermost and (due := [one for one in self._waiting if one.module in sys.modules]):
                for change in due:
                    with contextlib.suppress(ConfigError) if change.varies else contextlib.nullcontext():
                        self._apply(change)
                    self._waiting.remove(change)
        finally:
            self._thread.is_importing = not is_outermost

    def _apply(self, change: Change) -> None:
        *way, key = change.keys
        holder = functools.reduce(lambda outer, step: _contents(outer).get(step), way, sys.modules[change.module])
        contents = _contents(holder)
        is_read_only = isinstance(holder, type | FunctionType)  # Only `setattr` changes these.
        if change.digest is None:
            if key in contents:
                delattr(holder, key) if is_read_only else contents.pop(key)
            return
        if change.pickled is None and not change.literal and change.digest == digest(contents.get(key)):
            return  # The module now has that value by itself.
        value = change.value()
        if isinstance(value, Fields):
            value = value.set_in(contents.get(key))
        if change.identity:
            value = self._objects.setdefault(change.identity, value)
        if is_read_only:
            setattr(holder, key, value)
        else:
            contents[key] = value


def _contents(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _bind(change: Change) -> None:
    for scope, values in change.value().items():
        gin.config._CONFIG.setdefault((scope, change.keys[0]), {}).update(values)


def install(changes: Changes) -> ImportHook:
    """Makes the changes hold in this process from now on."""
    for change in changes.bindings:
        late_bindings[change.keys[0]] = functools.partial(_bind, change)
    hook = ImportHook(changes)
    sys.meta_path.insert(0, hook)
    return hook


@contextlib.contextmanager
def installed(changes: Changes) -> Iterator[ImportHook]:
    """Applies the changes to the modules that the block imports."""
    hook = install(changes)
    try:
        yield hook
    finally:
        sys.meta_path.remove(hook)


def current() -> Changes:
    """Returns the changes that were installed last, to pass on to a child."""
    return next((finder.changes for finder in sys.meta_path if isinstance(finder, ImportHook)), Changes())
