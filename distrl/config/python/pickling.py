"""Pickles the user's objects for a child of this process, which may have other versions of Python and of NumPy."""

import contextlib
import dataclasses
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import gin
import numpy as np

from distrl.core.errors import ConfigError
from distrl.core.scripts import importing, is_importable
from distrl.core.settings import Settings
from distrl.engine import python as engine
from distrl.system import env_progress

Homes = Mapping[int, tuple[str, str]]  # By an object's id: a module that holds it, and its name there.

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_NUMPY_CORES = ("numpy._core", "numpy.core")  # In NumPy 2 and NumPy 1.
_OUR_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"


def _reduce_numpy(value: Any) -> Any:
    """Reduces those of NumPy's objects whose own pickles changed in NumPy 2. Others give `NotImplemented`."""
    if isinstance(value, np.random.Generator):
        return np.random.Generator, (value.bit_generator,)
    if isinstance(value, np.random.BitGenerator):
        return _with_state, (type(value), value.state)
    if type(value) is np.random.RandomState and value.get_state(legacy=False)["bit_generator"] == "MT19937":
        return np.random.RandomState, (), value.get_state(legacy=False)
    if value is np.bool_:
        return getattr, (np.dtype(bool), "type")
    if type(value) is np.ndarray and not (value.flags.c_contiguous or value.flags.f_contiguous):
        return np.array, (np.ascontiguousarray(value),)
    return NotImplemented


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    bits = kind()
    bits.state = state
    return bits


class _Unpickler(pickle.Unpickler):
    """Finds a name that another version keeps in another private module, such as `pathlib._local.PosixPath`."""

    def persistent_load(self, name: str) -> Any:
        return pkgutil.resolve_name(name)

    def find_class(self, module: str, name: str) -> Any:
        for core in _NUMPY_CORES:
            if f"{module}.".startswith(f"{core}."):
                module = _OUR_NUMPY_CORE + module.removeprefix(core)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            public = module.partition("._")[0]
            if public != module:
                with contextlib.suppress(ImportError, AttributeError):
                    return super().find_class(public, name)
            raise


class _NeedsCode(Exception):
    """A class or function would have to go as bytecode, which only the version of Python that made it can run."""


class _Pickler(cloudpickle.Pickler):
    """Cloudpickle, with gin's references and NumPy's objects made portable. It notes the modules that it names."""

    def __init__(self, file: io.BytesIO, takes_code: bool) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()  # Those that the pickle names.
        self.has_code = False
        self._takes_code = takes_code
        self._copies: dict[Any, Any] = {}  # Of functions, so that each is pickled once.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which a traceback needs.
            self.has_code = True
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # As tf.keras is.
            return importlib.import_module, (value.__name__,)
        if isinstance(value, gin.config.ConfigurableReference):
            target = value.configurable
            return _gin_reference, (
                target.wrapped.__module__,
                "/".join([*value.scopes, target.selector]),
                value.evaluate,
            )
        reduced = _reduce_numpy(value)
        if reduced is NotImplemented:
            reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, types.FunctionType) and not is_importable(value):
            # cloudpickle would go by the name that functools.wraps has given it. A copy has no such place.
            reduced = _same, (self._copies.setdefault(value, _copy(value)),)
        if isinstance(value, type | types.FunctionType):
            is_by_value = reduced is not NotImplemented and not is_importable(value) and value.__module__ != "builtins"
            if is_by_value and not self._takes_code:
                raise _NeedsCode(value.__qualname__)
            self.modules.add(str(value.__module__))
        return reduced


class _MemberPickler(_Pickler):
    """Pickles a value that is to replace `module:name`. It stays connected to the modules that it belongs to."""

    def __init__(self, file: io.BytesIO, place: tuple[str, str], homes: Homes) -> None:
        super().__init__(file, takes_code=True)
        self._place = place
        self._homes = homes

    def persistent_id(self, value: Any) -> str | None:
        return ":".join(self._homes[id(value)]) if id(value) in self._homes else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            home = str(value.__globals__.get("__name__"))
            is_in_module = home != "__main__" and getattr(sys.modules.get(home), "__dict__", None) is value.__globals__
            if is_in_module and (not is_importable(value) or (value.__module__, value.__qualname__) == self._place):
                about = {name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}
                return _function_in, (value.__code__, home, value.__closure__), (vars(value), about)
        return super().reducer_override(value)


def _same(value: Any) -> Any:
    return value


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in (*_FUNCTION_ATTRIBUTES, "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def _function_in(code: types.CodeType, module: str, closure: Any) -> types.FunctionType:
    """Rebuilds a function whose globals are those of a module."""
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _gin_reference(module: str, name: str, is_called: bool) -> Any:
    importlib.import_module(module)
    return gin.config.ConfigurableReference(name, is_called)


def dump(value: Any, takes_code: bool = True) -> tuple[bytes, set[str]]:
    """Returns a value's pickle, and the modules that it names."""
    file = io.BytesIO()
    pickler = _Pickler(file, takes_code)
    pickler.dump(value)
    return file.getvalue(), pickler.modules


def dump_member(value: Any, module: str, name: str, homes: Homes) -> tuple[bytes, bool]:
    """Returns the pickle of the new value of a name in a module, and whether it holds code."""
    file = io.BytesIO()
    pickler = _MemberPickler(file, (module, name), homes)
    pickler.dump(value)
    return file.getvalue(), pickler.has_code


def engine_takes_code() -> bool:
    """Returns whether the engine has this version of Python, and so can run its bytecode."""
    return engine.version() == sys.version_info[:2]


def for_this_python(value: Any, settings: Iterable[Settings]) -> bytes:
    """Pickles a value with its code, for a process of the same Python."""
    return dump_or_explain(value, settings, takes_code=True)[0]


def for_engine(value: Any, settings: Iterable[Settings]) -> tuple[bytes, set[str]]:
    """Pickles a value for the engine's Python. It also returns the modules that the engine has to find."""
    return dump_or_explain(value, settings, takes_code=engine_takes_code())


def load(data: bytes) -> Any:
    """Unpickles what a parent process wrote, or raises a `ConfigError` that says what is missing."""
    try:
        with importing(), env_progress.during("an import"):
            return _Unpickler(io.BytesIO(data)).load()  # The parent wrote it, to a file or a pipe with no name.
    except ImportError as error:
        raise ConfigError(f"A setting cannot be loaded: {error}. {engine.advice_on_imports()}") from error
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"A setting cannot be loaded: {error}. Its class is missing here, or is of another version. "
            "Pass plain data, and build the object from that where it is used."
        ) from error


def dump_or_explain(value: Any, settings: Iterable[Settings], takes_code: bool) -> tuple[bytes, set[str]]:
    """Does `dump`. If a part cannot be sent, the `ConfigError` names the field of `settings` that has it."""
    try:
        return dump(value, takes_code)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        setting = next((name for part in settings for name in _unpicklable_fields(part, takes_code)), None)
        if isinstance(error, _NeedsCode):
            ours, theirs = (".".join(map(str, version)) for version in (sys.version_info[:2], engine.version()))
            raise ConfigError(
                f"{setting or 'The algorithm'} has {error}, whose code cannot go from this Python {ours} to the "
                f"engine's {theirs}, where the learner runs. Define it at the top level of a module of its own, beside "
                "your script, and import it from there. Only the env may be defined anywhere."
            ) from None
        raise ConfigError(
            f"{setting or 'The registration of the env'} cannot be sent to another process: {error}. It holds or uses "
            "something like an open file, a lock or a connection. Open that inside the function or the constructor."
        ) from None


def _unpicklable_fields(settings: Any, takes_code: bool) -> Iterator[str]:
    """Yields the names of the fields that cannot be pickled, the innermost first."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from _unpicklable_fields(value, takes_code)
        try:
            dump(value, takes_code)
        except Exception:
            yield f"{type(settings).__name__}.{field.name}"
