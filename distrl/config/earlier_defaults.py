"""Lets a run that began under an earlier release go on with the defaults that it had."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.config.gin.statements import PRESETS, Binding, references_in
from distrl.config.history import first_bindings, stored_bindings
from distrl.config.python.digests import changed_fields
from distrl.config.run_settings import RunSettings
from distrl.core.settings import name_of

# The values that a class had, or the runs of one preset.
_EARLIER: dict[str, dict[str, Any]] = {
    "Dreamer": {"updates_per_step": 0.125},
    "IMPALA": {"entropy_weight": 0.01, "optimizer": None, "sequence_length": 16, "trace_lambda": 0.95},
    "ppo_cartpole.gin": {"gae_lambda": 0.9, "gamma": 0.99},
    "ppo_hopper.gin": {"gamma": 0.995},
}
_ADDED_SINCE = "Experiment.check_units"  # A `config.gin` lists every setting, so one that lacks this is older.


def is_earlier_run(root: Path) -> bool:
    """Returns whether the run in a folder began before the present defaults."""
    first = first_bindings(root)
    return bool(first) and all(one.key != _ADDED_SINCE for one in first)


def with_earlier_defaults(setup: RunSettings, root: Path) -> RunSettings:
    """Returns the settings with each earlier default that the run in `root` has, unless the user sets another value."""
    if not is_earlier_run(root):
        return setup
    stored = [(one.key, one.value) for one in stored_bindings(root)]
    return restoring_defaults(setup, lambda one: (one.key, one.value) in stored)


def restoring_defaults(setup: RunSettings, is_wanted: Callable[[Binding], bool]) -> RunSettings:
    """Returns the settings with each earlier default that `is_wanted`, unless the user sets another value."""
    algorithm, bindings = setup.experiment.algorithm, setup.config.bindings
    if not algorithm:
        return setup
    owner = name_of(algorithm)
    presets = {key: preset for key, one in bindings.items() if (preset := _preset_of(one))}
    earlier = {name: x for source in (owner, *presets.values()) for name, x in _EARLIER.get(source, {}).items()}
    if setup.is_from_python:
        own = {f"{owner}.{name}" for name, _ in changed_fields(algorithm)}
    else:
        own = bindings.keys() - presets.keys()
    known = [
        Binding("", owner, name, x, "an earlier default") for name, x in earlier.items() if hasattr(algorithm, name)
    ]
    kept = [one for one in known if one.key not in own and is_wanted(one)]
    if not kept:
        return setup
    unused = {(one.scope, one.selector) for one in references_in(bindings[b.key] for b in kept if b.key in bindings)}
    bindings = {key: one for key, one in bindings.items() if (one.scope, one.owner) not in unused}
    config = dataclasses.replace(setup.config, bindings=bindings).with_statements(kept)
    algorithm = dataclasses.replace(algorithm, **{one.parameter: one.value for one in kept})
    return setup._replace(experiment=dataclasses.replace(setup.experiment, algorithm=algorithm), config=config)


def _preset_of(binding: Binding) -> str | None:
    """Returns the name of the preset that a binding is from, or None if it is the user's."""
    path = Path(binding.origin.rpartition(", line ")[0])
    return path.name if path.resolve().parent == PRESETS.resolve() else None
