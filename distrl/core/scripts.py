"""Imports the user's modules. One may be the script that is running, or a script that trains without a guard."""

import contextvars
import importlib
import sys
from pathlib import Path
from types import ModuleType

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


def import_module(name: str) -> ModuleType:
    """A script is run only as far as its call of `distrl.train`. What it has defined until then can be used."""
    if name not in sys.modules and name == main_name():
        return sys.modules["__main__"]
    token = _importing.set(name)
    try:
        return importlib.import_module(name)
    except _ReachedTraining as reached:
        sys.modules[name] = reached.module
        return reached.module
    finally:
        _importing.reset(token)


def halt_if_imported() -> None:
    """Called before a run starts."""
    name = _importing.get()
    if name in sys.modules:
        raise _ReachedTraining(sys.modules[name])
