"""From gin files and bindings to the `RunSettings` of a run."""

import contextlib
import dataclasses
import linecache
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distrl.config.gin.python_objects import MissingObject
from distrl.config.gin.registry import (
    find_configurable,
    import_without_env,
    marked_for_learner,
    modules_named,
)
from distrl.config.gin.resolve import GinConfig, checked, resolve_available
from distrl.config.gin.statements import (
    ENV_KEYS,
    ROOTS,
    WITHOUT_ENV,
    Statement,
    is_literal,
)
from distrl.config.python import changes, pickling
from distrl.config.run_spec import ENV_SOURCE_KEYS
from distrl.config.script.state import ScriptState
from distrl.core import scripts
from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.population.policies import Policies
from distrl.system import env_progress


class RunSettings(NamedTuple):
    experiment: Experiment
    runtime: Runtime
    policies: Policies
    config: GinConfig  # The same in gin, as far as gin can say it.
    is_from_python: bool = False
    state: ScriptState | None = None  # Of the script that has called distrl, if one has.


def env_errors_located(setup: RunSettings, setting: str = "env") -> contextlib.AbstractContextManager[None]:
    origin = setup.config.origin(f"Experiment.{setting}")
    return errors_at(origin or (None if setting == "env" else f"Experiment.{setting}"))


@contextlib.contextmanager
def errors_located(config: GinConfig) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        # Of two parameters that do not go together, the first may be at its default.
        origin = next(filter(None, map(config.origin, error.parameters)), None)
        raise ConfigError(f"{origin}: {error.message}" if origin else error.message) from None
    except NeedsTensorFlow as error:
        raise NeedsTensorFlow(error.args[0]) from None
    except MissingObject as error:
        raise MissingObject(error.message) from None  # Without the call stack that gin appends.


@contextlib.contextmanager
def errors_at(*places: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from error.__cause__


def bind(config: GinConfig) -> RunSettings:
    """Makes `config` gin's own, for the rest of the process."""
    config.give_to_gin()
    with errors_located(config):
        parts = [find_configurable(f"distrl.{name}", "").wrapper() for name in ROOTS]
    return RunSettings(parts[0], parts[1], parts[2], config)


def bind_without_env(statements: Sequence[Statement]) -> RunSettings:
    """For the server and the learner. It runs none of the env's code, and the `Experiment` cannot make an env."""
    config = checked(statements, import_without_env)
    bindings = dict(config.bindings)
    for key in ENV_KEYS:
        if key in bindings and not (key in ENV_SOURCE_KEYS and is_literal(bindings[key].value)):
            bindings[key] = dataclasses.replace(bindings[key], value=WITHOUT_ENV[key.partition(".")[2]])
    return bind(dataclasses.replace(config, bindings=bindings))._replace(config=config)


def bind_part(statements: Sequence[Statement], *keys: str) -> list[Any]:
    """As `bind`, for what `keys` need and no more. Returns their values, or None for one that is not bound."""
    config = resolve_available(statements, keys)
    with errors_located(config):
        return config.bound(*keys)


class PackedSettings(NamedTuple):
    """The server and the learner get no part of the env."""

    with_env: bytes
    without_env: bytes
    modules: set[str]  # Those that `without_env` may need.


def pack(setup: RunSettings) -> PackedSettings:
    registered = list(_registered_envs(setup.experiment.env)) if setup.state or setup.is_from_python else []
    state, setup = setup.state or ScriptState(), setup._replace(state=None)
    # A notebook's cells are in no file, and tracebacks would lack their lines.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    if setup.is_from_python:
        with_env = pickling.for_this_python(setup, setup[:3])
        experiment = setup.experiment
        stand_ins = {field: value for field, value in WITHOUT_ENV.items() if getattr(experiment, field) is not None}
        bare = setup._replace(experiment=dataclasses.replace(experiment, **stand_ins))
        without_env, modules = pickling.for_engine(bare, bare[:3])
    else:
        statements = marked_for_learner(setup.config.statements())
        with_env = without_env = pickling.for_engine(statements, [])[0]
        modules = set(modules_named(statements))
    return PackedSettings(
        pickling.dump((state.changes, state.imports, with_env, registered, cells))[0],
        pickling.dump((state.changes.for_engine(), [], without_env, [], cells))[0],
        modules,
    )


def unpack(descriptor: int) -> RunSettings | list[Statement]:
    """Statements still know the user's own files and lines. Roles share the descriptor, so its offset stays."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    os.close(descriptor)
    changed, imports, packed, registered, cells = pickling.load(data)
    linecache.cache.update(cells)
    # As in the script: the imports come first, and then the changes.
    with changes.install(changed).after():
        for name in imports:
            with contextlib.suppress(Exception), env_progress.during(f"the import of {name}"):  # Its user will say so.
                scripts.import_module(name)
        given = pickling.load(packed)
    for packed in registered:
        with contextlib.suppress(ConfigError):  # If the run needs it, making the env says so.
            spec = pickling.load(packed)
            gymnasium.registry[spec.id] = spec
    return given


def _registered_envs(env: Any) -> Iterator[bytes]:
    """Any of them may be asked for inside the user's function."""
    for spec in gymnasium.registry.values():
        try:
            entries = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
            in_main = {name: entry for name, entry in entries.items() if str(entry).startswith("__main__:")}
            ours: dict[str, Any] = {name: load_env_creator(entry) for name, entry in in_main.items()}
            yield pickling.for_this_python(dataclasses.replace(spec, **ours), [])
        except Exception:
            if spec.id == env:
                raise
