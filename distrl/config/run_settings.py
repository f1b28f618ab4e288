"""The settings of a run: from gin or from Python, and on their way to the roles that a launcher starts."""

import contextlib
import dataclasses
import functools
import linecache
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distrl.config.gin.python_objects import UNCOUNTED, MissingObject
from distrl.config.gin.registry import (
    find_configurable,
    import_without_env,
    marked_for_learner,
    modules_named,
)
from distrl.config.gin.resolve import GinConfig, checked, resolve_available
from distrl.config.gin.statements import (
    ENV_KEYS,
    ENV_SOURCE_KEYS,
    ROOTS,
    WITHOUT_ENV,
    Statement,
    bindings_in,
    helpers_in,
    is_literal,
    used_by,
    values_in,
)
from distrl.config.python import changes, pickling
from distrl.config.python.describe import describe
from distrl.config.python.digests import FREE_FIELDS, Digester, changed_fields, digest, free_arguments
from distrl.config.python.script_state import ScriptState, capture, registrations
from distrl.core import scripts
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, NeedsTensorFlow
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.envs.external import External
from distrl.population.policies import Policies
from distrl.system import env_progress


class RunSettings(NamedTuple):
    """What a user has asked for. Every role builds its `RunSpec` from this."""

    experiment: Experiment
    runtime: Runtime
    policies: Policies
    config: GinConfig  # The same in gin, as far as gin can say it.
    is_from_python: bool = False
    state: ScriptState | None = None  # Of the script that has called distrl, if one has.

    @property
    def backend(self) -> str:
        """What the learners train with: `'tensorflow'` or `'torch'`."""
        return backend_of(self.runtime, self.experiment, self.policies)


def backend_of(runtime: Runtime, experiment: Experiment, policies: Policies) -> str:
    """Returns `Runtime.backend`, or what `'auto'` means for these algorithms."""
    if runtime.backend != "auto":
        return runtime.backend
    return "torch" if any(algorithm.needs_torch for algorithm in algorithms_of(experiment, policies)) else "tensorflow"


def algorithms_of(experiment: Experiment, policies: Policies) -> list[Algorithm]:
    """Returns every algorithm that the settings name."""
    return [algorithm for algorithm in (experiment.algorithm, *(policies.algorithms or {}).values()) if algorithm]


def env_errors_located(settings: RunSettings, setting: str = "env") -> contextlib.AbstractContextManager[None]:
    """Adds the file and line of an env's setting to a `ConfigError` that the block raises."""
    origin = settings.config.origin(f"Experiment.{setting}")
    return errors_at(origin or (None if setting == "env" else f"Experiment.{setting}"))


@contextlib.contextmanager
def errors_located(config: GinConfig) -> Iterator[None]:
    """Adds the file and line of the setting at fault to a `SettingError`, and drops the call stack that gin appends."""
    try:
        yield
    except SettingError as error:
        # Of two parameters that do not go together, the first may be at its default.
        origin = next(filter(None, map(config.origin, error.parameters)), None)
        raise ConfigError(f"{origin}: {error.message}" if origin else error.message) from None
    except NeedsTensorFlow as error:
        raise NeedsTensorFlow(error.args[0]) from None
    except MissingObject as error:
        raise MissingObject(error.message) from None


@contextlib.contextmanager
def errors_at(*places: str | None) -> Iterator[None]:
    """Puts each of `places` that is not None before the message of a `ConfigError` that the block raises."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from error.__cause__


def bind(config: GinConfig) -> RunSettings:
    """Gives a config to gin, for the rest of the process, and returns the settings that it makes."""
    config.give_to_gin()
    with errors_located(config):
        experiment, runtime, policies = (find_configurable(f"distrl.{name}", "").wrapper() for name in ROOTS)
    return RunSettings(experiment, runtime, policies, config)


def bind_without_env(statements: Sequence[Statement]) -> RunSettings:
    """Binds a config without running any of the env's code. The `Experiment` that it gives cannot make an env."""
    config = checked(statements, import_without_env)
    bindings = dict(config.bindings)
    for key in ENV_KEYS:
        if key in bindings and not (key in ENV_SOURCE_KEYS and is_literal(bindings[key].value)):
            bindings[key] = dataclasses.replace(bindings[key], value=WITHOUT_ENV[key.partition(".")[2]])
    return bind(dataclasses.replace(config, bindings=bindings))._replace(config=config)


def bind_part(statements: Sequence[Statement], *keys: str) -> list[Any]:
    """Binds what `keys` need and no more. Returns their values, or None for one that is not bound."""
    config = resolve_available(statements, keys)
    with errors_located(config):
        return config.bound(*keys)


def from_python(experiment: Experiment, runtime: Runtime, policies: Policies, root_dir: object = None) -> RunSettings:
    """Returns the settings of a call of `distrl.train`, with the state of its script."""
    config = describe(experiment, runtime, policies, free=free_arguments(experiment, runtime, root_dir))
    return with_script_state(RunSettings(experiment, runtime, policies, config, is_from_python=True), root_dir)


def with_script_state(settings: RunSettings, root_dir: object = None) -> RunSettings:
    """Returns the settings with what the calling script has changed in its modules."""
    experiment, runtime, policies, config = settings[:4]
    envs = [experiment.env, *(own.env for own in experiment.eval_envs().values())]
    names = [env for env in envs if isinstance(env, str)]
    if not settings.is_from_python:
        names += modules_named(config.statements())
    state = capture(
        passed=(experiment, runtime, policies) if settings.is_from_python else (),
        names=names,
        free=free_arguments(experiment, runtime, root_dir),
        timeout=5 * runtime.env_timeout,
        with_gin=settings.is_from_python,
    )
    return settings._replace(config=config.with_statements(state.statements), state=state)


def call_digest(settings: RunSettings, varied: object = None) -> str:
    """Returns a digest of all that decides what a call trains. `varied` is the space of a sweep."""
    state = settings.state or ScriptState()
    digester = Digester(free=state.free)
    if settings.is_from_python:
        given = [(name, value) for name, value in changed_fields(settings.experiment) if name not in FREE_FIELDS]
        identity = digester.of([given, settings.policies])
        used = state.statements
    else:
        statements = settings.config.statements()
        roots = [one for one in bindings_in(statements) if one.owner in ("Experiment", "Policies")]
        digester.of(values_in([binding.value for binding in roots], str))
        identity = digest(sorted(settings.config.imports))
        used = used_by(
            [one.key for one in roots if one.parameter not in FREE_FIELDS], statements, helpers_in(statements)
        )
    lines = sorted(f"{one.key} = {one.value!r}" for one in bindings_in(used) if one.key != UNCOUNTED)
    registered = registrations(None if state.has_users_code else digester.strings)
    return digester.of([identity, lines, varied, registered])


class PackedSettings(NamedTuple):
    """A run's settings as pickles, for the roles with the env and for those without."""

    with_env: bytes
    without_env: bytes
    modules: set[str]  # Those that `without_env` may need.


def pack(settings: RunSettings) -> PackedSettings:
    """Pickles the settings and the script's state. Raises a `ConfigError` that names what cannot be sent."""
    registered = list(_registered_envs(settings.experiment.env)) if settings.state or settings.is_from_python else []
    state = settings.state or ScriptState()
    settings = settings._replace(state=None)
    on_torch = settings.backend == "torch"  # Then the learner runs in this Python.
    for_learner = functools.partial(pickling.dump_or_explain, takes_code=on_torch or pickling.engine_takes_code())
    # A notebook's cells are in no file, and tracebacks would lack their lines.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    if settings.is_from_python:
        with_env = pickling.for_this_python(settings, settings[:3])
        experiment = settings.experiment
        stand_ins = {field: value for field, value in WITHOUT_ENV.items() if getattr(experiment, field) is not None}
        if isinstance(experiment.env, External) and not experiment.has_envs:  # No other role can give its spaces.
            del stand_ins["env"]
        bare = settings._replace(experiment=dataclasses.replace(experiment, **stand_ins))
        without_env, modules = for_learner(bare, bare[:3])
    else:
        statements = marked_for_learner(settings.config.statements())
        with_env = without_env = for_learner(statements, [])[0]
        modules = set(modules_named(statements))
    return PackedSettings(
        pickling.dump((state.changes, state.imports, with_env, registered, cells))[0],
        pickling.dump((state.changes if on_torch else state.changes.for_engine(), [], without_env, [], cells))[0],
        modules,
    )


def unpack(descriptor: int) -> RunSettings | list[Statement]:
    """Applies the script's state from a file of `pack`'s, and returns the settings, or the statements of a gin config.

    Statements still know the user's own files and lines. Roles share the descriptor, so its offset stays.
    """
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    os.close(descriptor)
    changed, imports, packed, registered, cells = pickling.load(data)
    linecache.cache.update(cells)
    # As in the script: the imports come first, and then the changes.
    with changes.install(changed).after():
        for name in imports:
            # If it fails, so will the code that needs it, with a better message.
            with contextlib.suppress(Exception), env_progress.during(f"the import of {name}"):
                scripts.import_module(name)
        given = pickling.load(packed)
    for packed in registered:
        with contextlib.suppress(ConfigError):  # If the run needs it, making the env says so.
            spec = pickling.load(packed)
            gymnasium.registry[spec.id] = spec
    return given


def _registered_envs(env: Any) -> Iterator[bytes]:
    """Yields a pickle of every registered env, since the user's code may ask for any. Only `env` has to pickle."""
    for spec in gymnasium.registry.values():
        try:
            entries = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
            in_main = {name: entry for name, entry in entries.items() if str(entry).startswith("__main__:")}
            ours: dict[str, Any] = {name: load_env_creator(entry) for name, entry in in_main.items()}
            yield pickling.for_this_python(dataclasses.replace(spec, **ours), [])
        except Exception:
            if spec.id == env:
                raise
