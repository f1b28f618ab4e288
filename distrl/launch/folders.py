"""The default folder of a run: the one that the same call has used before, or else one that no call has."""

import dataclasses
from pathlib import Path

from distrl.config import history
from distrl.config.build import RunSettings
from distrl.config.gin.statements import ROOTS, Binding, helpers_in, used_by, values_in
from distrl.config.python.digests import Digester, digest
from distrl.config.script.modules import registrations
from distrl.system import files

_FILE = ".call"
# A call may change these fields of `Experiment`, and all of `Runtime`, and still resume.
_FREE = ("max_env_steps", "max_seconds", "stop_at_return", "eval_period", "save_period", "eval_callback")


def default_folder(usual: Path, setup: RunSettings, varied: object = None) -> Path:
    """Returns `usual`, with a suffix if another call has taken that."""
    call = call_of(setup, varied)
    own = usual.with_name(f"{usual.name}_{call[:8]}")
    if own.exists():
        return own
    try:
        is_ours = (usual / _FILE).read_text() == call
    except OSError:  # It is new, or roles that were started by hand have made it.
        is_ours = not history.bearing_on_training(history.changed_since(usual, setup.config))
    return usual if is_ours else own


def mark(root: Path, call: str) -> None:
    """Notes which call a folder belongs to."""
    files.write_text(root / _FILE, call)


def is_marked(root: Path) -> bool:
    return (root / _FILE).exists()


def call_of(setup: RunSettings, varied: object = None) -> str:
    """Returns a digest of all that decides what a call trains. `varied` is the space of a sweep."""
    digester, statements = Digester(), setup.config.statements()
    if setup.is_from_python:
        fields = [field for field in dataclasses.fields(setup.experiment) if field.name not in _FREE]
        values = [(field, getattr(setup.experiment, field.name)) for field in fields]
        given = [(field.name, value) for field, value in values if digest(value) != digest(field.default)]
        used = setup.state.record if setup.state else []
        settings = digester.of([given, setup.policies])
    else:
        roots = [b for b in setup.config.bindings.values() if b.owner in ROOTS and b.owner != "Runtime"]
        used = used_by([b.key for b in roots if b.parameter not in _FREE], statements, helpers_in(statements))
        digester.of(values_in([binding.value for binding in roots], str))
        settings = digest(sorted(setup.config.imports))
    lines = sorted(f"{one.key} = {one.value!r}" for one in used if isinstance(one, Binding))
    return digest([settings, lines, varied, registrations(digester.strings)])
