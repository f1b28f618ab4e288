"""Takes a `Setup` that was given from Python to the roles that this process starts, and to nothing else."""

import contextlib
import dataclasses
import importlib
import io
import linecache
import marshal
import os
import pickle
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from distrl.config.setup import Setup
from distrl.core.errors import ConfigError
from distrl.core.scripts import importing
from distrl.core.settings import Settings


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # As tf.keras is.
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def pack(setup: Setup) -> bytes:
    # A notebook's cells are in no file, and tracebacks would lack their lines.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    try:
        return _dumps((setup, list(_registered_envs(setup.experiment.env)), cells))
    except Exception as error:  # An object's own __reduce__ can raise anything.
        culprit = next((name for part in setup[:3] for name in _unpicklable(part)), "The env's registration")
        raise ConfigError(
            f"{culprit} cannot be sent to another process: {error}. It holds or uses something like an open file, a "
            "lock or a connection. Open that inside the function or the constructor."
        ) from None


def unpack(descriptor: int) -> Setup:
    """Every role shares the descriptor, so this leaves its offset alone."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    os.close(descriptor)
    with importing():
        setup, registered, cells = pickle.loads(data)  # noqa: S301 - the parent wrote it, to a file with no name.
    linecache.cache.update(cells)
    for packed in registered:
        with importing(), contextlib.suppress(ImportError, ConfigError):  # If the run needs it, making the env says so.
            spec = pickle.loads(packed)  # noqa: S301
            gymnasium.registry[spec.id] = spec
    return Setup(*setup)


def _registered_envs(env: Any) -> Iterator[bytes]:
    """Any of them may be asked for inside the user's function."""
    for spec in gymnasium.registry.values():
        try:
            entries = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
            in_main = {name: entry for name, entry in entries.items() if str(entry).startswith("__main__:")}
            ours: dict[str, Any] = {name: load_env_creator(entry) for name, entry in in_main.items()}
            yield _dumps(dataclasses.replace(spec, **ours))
        except Exception:
            if spec.id == env:
                raise


def _unpicklable(settings: Any) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from _unpicklable(value)
        try:
            _dumps(value)
        except Exception:
            yield f"{type(settings).__name__}.{field.name}"
