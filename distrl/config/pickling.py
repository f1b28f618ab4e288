"""Pickles the user's objects for a child of this process, which may run in another Python."""

import dataclasses
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle

from distrl.core import pulse
from distrl.core.errors import ConfigError
from distrl.core.scripts import importing
from distrl.core.settings import Settings
from distrl.engine import python as engine


class _CannotCross(Exception):
    """Bytecode means something only to the version of Python that made it."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, takes_code: bool) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()  # Those that the pickle names.
        self._takes_code = takes_code

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # As tf.keras is.
            return importlib.import_module, (value.__name__,)
        reduced = super().reducer_override(value)
        if isinstance(value, type | types.FunctionType):
            if reduced is not NotImplemented and not self._takes_code and value.__module__ != "builtins":
                raise _CannotCross(value.__qualname__)
            self.modules.add(str(value.__module__))
        return reduced


def dump(value: Any, takes_code: bool = True) -> tuple[bytes, set[str]]:
    file = io.BytesIO()
    pickler = _Pickler(file, takes_code)
    pickler.dump(value)
    return file.getvalue(), pickler.modules


def for_this_python(value: Any, settings: Iterable[Settings]) -> bytes:
    """`settings` are where to look for the culprit, if a part of `value` cannot be sent."""
    return _explained(value, settings, takes_code=True)[0]


def for_engine(value: Any, settings: Iterable[Settings]) -> tuple[bytes, set[str]]:
    """As `for_this_python`. It also returns the modules that the engine has to find."""
    return _explained(value, settings, takes_code=engine.version() == sys.version_info[:2])


def load(data: bytes) -> Any:
    try:
        with importing(), pulse.during("an import"):
            return pickle.loads(data)  # noqa: S301 - the parent wrote it, to a file or a pipe with no name.
    except ImportError as error:
        raise ConfigError(f"A setting cannot be loaded: {error}. {engine.advice_on_imports()}") from error


def _explained(value: Any, settings: Iterable[Settings], takes_code: bool) -> tuple[bytes, set[str]]:
    try:
        return dump(value, takes_code)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        culprit = next((name for part in settings for name in _culprits(part, takes_code)), None)
        if isinstance(error, _CannotCross):
            ours, theirs = (".".join(map(str, version)) for version in (sys.version_info[:2], engine.version()))
            raise ConfigError(
                f"{culprit or 'The algorithm'} has {error}, whose code cannot go from this Python {ours} to the "
                f"engine's {theirs}, where the learner runs. Define it at the top level of a module of its own, beside "
                "your script, and import it from there. Only the env may be defined anywhere."
            ) from None
        raise ConfigError(
            f"{culprit or 'The registration of the env'} cannot be sent to another process: {error}. It holds or uses "
            "something like an open file, a lock or a connection. Open that inside the function or the constructor."
        ) from None


def _culprits(settings: Any, takes_code: bool) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from _culprits(value, takes_code)
        try:
            dump(value, takes_code)
        except Exception:
            yield f"{type(settings).__name__}.{field.name}"
