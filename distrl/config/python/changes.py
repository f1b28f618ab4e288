"""Values that a script has changed in a module, and how another process takes them over."""

import contextlib
import functools
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gin

from distrl.config.gin import registry
from distrl.config.gin.python_objects import RECORD, Fields, Literal, MissingObject, rebuilt
from distrl.config.gin.statements import Binding, Statement
from distrl.config.python import pickling
from distrl.config.python.digests import digest
from distrl.core.errors import ConfigError


class Change(NamedTuple):
    module: str
    keys: tuple[Any, ...]
    digest: str | None  # None if the script has deleted the value.
    pickled: bytes | None = None
    problem: str = ""  # Why there is no pickle.
    has_code: bool = False
    identity: int = 0  # Changes that share one are one object.
    varies: bool = False  # Each import gives another value, so a role may keep its own if it has to.
    literal: Literal | None = None  # What a config has in place of a pickle.

    @property
    def name(self) -> str:
        return f"{self.module}:{'.'.join(map(str, self.keys))}"

    def for_engine(self) -> "Change":
        if not self.has_code or pickling.engine_takes_code():
            return self
        problem = "its code cannot go to the engine's Python. Define it at the top level of a module, and import it"
        return self._replace(pickled=None, problem=problem)


class Changes(NamedTuple):
    """All that a process needs to see the modules as the script does."""

    values: Sequence[Change] = ()
    modules: Collection[str] = ()  # Those that the script had imported before it changed the values.
    bindings: Sequence[Change] = ()  # The script's own gin bindings. The one key of each is a configurable.

    def for_engine(self) -> "Changes":
        values, bindings = ([change.for_engine() for change in part] for part in (self.values, self.bindings))
        return Changes(values, self.modules, bindings)


def recorded(statements: Sequence[Statement], with_digests: bool = True) -> Changes:
    """Returns the changes that a config lists, for the modules that this process has yet to import."""
    record = {one.parameter: one.value for one in statements if isinstance(one, Binding) and one.owner == RECORD}
    plain = {name: (0, ("value", value)) for name, value in (record.get("values") or {}).items()}
    found = {name: ("", *entry) for name, entry in (plain | (record.get("objects") or {})).items()}
    others = {name: (text, 0, None) for name, text in (record.get("digests") or {}).items() if with_digests}
    values = []
    for name, (text, identity, literal) in (found | others).items():
        module, _, keys = name.partition(":")
        if module not in sys.modules:
            values.append(Change(module, tuple(keys.split(".")), text, identity=identity, literal=literal))
    return Changes(values, {change.module for change in values})


class Applier:
    """An import hook that applies changes once their module, and any that is importing it, has been imported."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self._waiting = list(changes.values)
        self._objects: dict[int, Any] = {}
        self._imports = threading.local()

    def find_spec(self, name: str, *arguments: Any) -> Any:
        if name not in self.changes.modules or not self._waiting:
            return None
        specs = (finder.find_spec(name, *arguments) for finder in sys.meta_path if not isinstance(finder, Applier))
        spec = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        with self.after():
            execute(module)

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Applies the changes of all loaded modules when the outermost such block ends."""
        is_outermost = not getattr(self._imports, "are_running", False)
        self._imports.are_running = True
        try:
            yield
            while is_outermost and (due := [one for one in self._waiting if one.module in sys.modules]):
                for change in due:
                    self._apply(change)
                    self._waiting.remove(change)
        finally:
            self._imports.are_running = not is_outermost

    def _apply(self, change: Change) -> None:
        *way, key = change.keys
        with contextlib.suppress(ConfigError) if change.varies else contextlib.nullcontext():
            holder = functools.reduce(lambda holder, key: _contents(holder).get(key), way, sys.modules[change.module])
            if change.digest is None and key not in _contents(holder):
                return
            if change.pickled is None and change.digest == digest(_contents(holder).get(key)):
                return
            if isinstance(holder, type | FunctionType):
                put, remove = functools.partial(setattr, holder), functools.partial(delattr, holder)
            else:
                put, remove = _contents(holder).__setitem__, _contents(holder).__delitem__
            if change.digest is None:
                remove(key)
            else:
                value = _loaded(change)
                value = value.set_in(_contents(holder).get(key)) if isinstance(value, Fields) else value
                put(key, self._objects.setdefault(change.identity, value) if change.identity else value)


def _contents(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _loaded(change: Change) -> Any:
    if change.literal:
        try:
            return rebuilt(change.literal)
        except (ImportError, AttributeError, ValueError) as error:
            raise MissingObject(
                f"The run's script had changed {change.name}, which cannot be rebuilt: {error}."
            ) from None
    if change.pickled is None and not change.problem:
        raise MissingObject(f"The run's script had changed {change.name}, to a value that its config cannot say.")
    try:
        if change.pickled is None:
            raise ConfigError(change.problem)
        return pickling.load(change.pickled)
    except ConfigError as error:
        problem = str(error).rstrip(".")
        raise ConfigError(f"The script has changed {change.name}, which cannot reach the roles: {problem}.") from None


def _bind(change: Change) -> None:
    for scope, values in _loaded(change).items():
        gin.config._CONFIG.setdefault((scope, change.keys[0]), {}).update(values)


def install(changes: Changes) -> Applier:
    """Makes the changes hold in this process from now on."""
    for change in changes.bindings:
        registry.waiting[change.keys[0]] = functools.partial(_bind, change)
    applier = Applier(changes)
    sys.meta_path.insert(0, applier)
    return applier


@contextlib.contextmanager
def installed(changes: Changes) -> Iterator[Applier]:
    """Applies the changes to the modules that the block imports."""
    applier = install(changes)
    try:
        yield applier
    finally:
        sys.meta_path.remove(applier)


def current() -> Changes:
    """Returns those that were installed last, to pass on to a child."""
    return next((finder.changes for finder in sys.meta_path if isinstance(finder, Applier)), Changes())
