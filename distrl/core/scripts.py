"""Imports the user's modules. One may be the script that is running, or a script that trains without a guard."""

import contextlib
import contextvars
import functools
import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from distrl.core.errors import ConfigError

_importing: contextvars.ContextVar[str | None] = contextvars.ContextVar("importing", default=None)


class _ReachedTraining(BaseException):
    """Not an `Exception`, so that the script's own handlers let it pass."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module


def main_name() -> str | None:
    """The name under which another process would import the running script."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None):
        return str(main.__spec__.name)  # type: ignore[union-attr]
    return Path(main.__file__ or "").stem if hasattr(main, "__file__") else None


def is_importable(value: Any) -> bool:
    """Whether another process finds a class or function under its name.

    One of the script's does not count, even if `functools.wraps` has given it the name of what it replaces.
    """
    if "__main__" in (value.__module__, isinstance(value, FunctionType) and value.__globals__.get("__name__")):
        return False
    return member(sys.modules.get(value.__module__), value.__qualname__) is value


def member(module: Any, name: str) -> Any:
    """Returns what has the dotted `name` in a module, or None."""
    return functools.reduce(lambda parent, part: getattr(parent, part, None), name.split("."), module)


def has_guard(script: str) -> bool:
    """Importing a script without a guard would run it, and its first line may be to delete the run's folder."""
    return bool(re.search(rb"^if\b.*__main__", _source_of(script), re.MULTILINE))


def _source_of(module: str) -> bytes:
    """It imports nothing, not even the module's package. Empty if there is no such file on the path."""
    if module == main_name():
        candidates = [Path(sys.modules["__main__"].__file__ or "")]
    else:
        stems = [Path(folder, *module.split(".")) for folder in sys.path]
        candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    return next((path.read_bytes() for path in candidates if path.is_file()), b"")


@contextlib.contextmanager
def importing(name: str = "") -> Iterator[None]:
    """No run can start inside. Otherwise each role that imports such a script would start roles of its own."""
    token = _importing.set(name)
    try:
        yield
    finally:
        _importing.reset(token)


def import_module(name: str) -> ModuleType:
    """A script is run only as far as its call of `distrl.train`. What it has defined until then can be used."""
    if name not in sys.modules and name == main_name():
        return sys.modules["__main__"]
    try:
        with importing(name):
            return importlib.import_module(name)
    except _ReachedTraining as reached:
        sys.modules[name] = reached.module
        return reached.module


def halt_if_imported() -> None:
    """Called before a run starts."""
    if _importing.get() is None:
        return
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    caller = next(frames).f_globals["__name__"]
    if caller == _importing.get():
        raise _ReachedTraining(sys.modules[caller])
    raise ConfigError(f'{caller} starts a run when it is imported. Put that call under if __name__ == "__main__":')
