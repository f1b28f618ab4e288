"""Takes a run's settings to the roles that this process starts, and to nothing else."""

import contextlib
import dataclasses
import linecache
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distrl.config import pickling
from distrl.config.gin_files import Statement
from distrl.config.imports import marked_for_learner, modules_named
from distrl.config.references import WITHOUT_ENV
from distrl.config.script import changes
from distrl.config.script.state import ScriptState
from distrl.config.setup import Setup
from distrl.core import pulse, scripts
from distrl.core.errors import ConfigError


class Handoff(NamedTuple):
    """The server and the learner get no part of the env."""

    with_env: bytes
    without_env: bytes
    modules: set[str]  # Those that `without_env` may need.


def pack(setup: Setup) -> Handoff:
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
    return Handoff(
        pickling.dump((state.changes, state.imports, with_env, registered, cells))[0],
        pickling.dump((state.changes.for_engine(), [], without_env, [], cells))[0],
        modules,
    )


def unpack(descriptor: int) -> Setup | list[Statement]:
    """Statements still know the user's own files and lines. Roles share the descriptor, so its offset stays."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    os.close(descriptor)
    changed, imports, packed, registered, cells = pickling.load(data)
    linecache.cache.update(cells)
    # As in the script: the imports come first, and then the changes.
    with changes.install(changed).after():
        for name in imports:
            with contextlib.suppress(Exception), pulse.during(f"the import of {name}"):  # Its user will say so.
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
