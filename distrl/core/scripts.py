"""Imports the user's modules. One may be the script that is running, or a script that trains without a guard."""

import ast
import contextlib
import contextvars
import functools
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from distrl.core.errors import ConfigError

_importing: contextvars.ContextVar[str | None] = contextvars.ContextVar("importing", default=None)


class _ReachedTraining(BaseException):
    """Ends the import of a script at its call of distrl. The script's handlers of `Exception` let it pass."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module


def main_name() -> str | None:
    """Returns the name under which another process would import the running script, or None in a notebook or a REPL."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None):
        return str(main.__spec__.name)  # type: ignore[union-attr]
    return Path(main.__file__ or "").stem if hasattr(main, "__file__") else None


def is_importable(value: Any) -> bool:
    """Returns whether another process finds a class or function under its name.

    One of the script's does not count, even if `functools.wraps` has given it the name of what it replaces.
    """
    defined_in = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    if "__main__" in (value.__module__, defined_in):
        return False
    return member(sys.modules.get(value.__module__), value.__qualname__) is value


def member(module: Any, name: str) -> Any:
    """Returns what has the dotted `name` in a module, or None."""
    return functools.reduce(lambda parent, part: getattr(parent, part, None), name.split("."), module)


def has_guard(script: str) -> bool:
    """Returns whether a script has an `if __name__ == "__main__":` block, and so may be imported.

    This is the one place that reads a file of the user's. To find out by importing would run a script without a guard,
    whose first line may be to delete the run's folder.
    """
    try:
        statements = ast.parse(_source_of(script)).body
    except (SyntaxError, ValueError):
        return False
    parts = [part for one in statements if isinstance(one, ast.If) for part in ast.walk(one.test)]
    return any(isinstance(part, ast.Constant) and part.value == "__main__" for part in parts)


def _source_of(module: str) -> bytes:
    """Returns a module's file, or nothing if it is not on the path. It imports nothing, not even the package."""
    if module == main_name():
        candidates = [Path(sys.modules["__main__"].__file__ or "")]
    else:
        stems = [Path(folder, *module.split(".")) for folder in sys.path]
        candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    return next((path.read_bytes() for path in candidates if path.is_file()), b"")


@contextlib.contextmanager
def importing(name: str = "") -> Iterator[None]:
    """Keeps any run from starting in the block, or each role that imports a script would start roles of its own."""
    token = _importing.set(name)
    try:
        yield
    finally:
        _importing.reset(token)


def import_module(name: str) -> ModuleType:
    """Imports a module. A script runs only as far as its call of `distrl.train`, and has what it defined until then."""
    if name not in sys.modules and name == main_name():
        return sys.modules["__main__"]
    try:
        with importing(name):
            return importlib.import_module(name)
    except _ReachedTraining as reached:
        sys.modules[name] = reached.module
        return reached.module


def halt_if_imported() -> None:
    """Stops a run from starting inside `importing`. Call it before a run starts."""
    if _importing.get() is None:
        return
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    caller = next(frames).f_globals["__name__"]
    if caller == _importing.get():
        raise _ReachedTraining(sys.modules[caller])
    raise ConfigError(f'{caller} starts a run when it is imported. Put that call under if __name__ == "__main__":')
