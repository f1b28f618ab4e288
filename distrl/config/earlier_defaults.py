"""Lets a run that began under an earlier release go on with the defaults that it had."""

import dataclasses
from pathlib import Path

from distrl.config.gin.statements import PRESETS, Binding, references_in
from distrl.config.history import first_bindings, stored_bindings
from distrl.config.python.digests import changed_fields
from distrl.config.run_settings import RunSettings
from distrl.core.settings import name_of

# The values that a class had, or the runs of one preset.
_EARLIER: dict[str, dict[str, object]] = {
    "Dreamer": {"updates_per_step": 0.125},
    "IMPALA": {"entropy_weight": 0.01, "optimizer": None, "sequence_length": 16, "trace_lambda": 0.95},
    "ppo_cartpole.gin": {"gae_lambda": 0.9, "gamma": 0.99},
    "ppo_hopper.gin": {"gamma": 0.995},
}
_ADDED_SINCE = "Experiment.check_units"  # A `config.gin` lists every setting, so one that lacks this is older.


def with_earlier_defaults(setup: RunSettings, root: Path) -> RunSettings:
    """Returns the settings with each earlier default that the run in `root` has, unless the user sets another value."""
    algorithm, bindings = setup.experiment.algorithm, setup.config.bindings
    if not algorithm or any(one.key == _ADDED_SINCE for one in first_bindings(root)):
        return setup
    owner = name_of(algorithm)
    presets = {key: preset for key, one in bindings.items() if (preset := _preset_of(one))}
    earlier = [pair for source in (owner, *presets.values()) for pair in _EARLIER.get(source, {}).items()]
    if setup.is_from_python:
        own = {f"{owner}.{name}" for name, _ in changed_fields(algorithm)}
    else:
        own = bindings.keys() - presets.keys()
    stored = [one for one in stored_bindings(root) if one.key == f"{owner}.{one.parameter}" and one.key not in own]
    kept = [one for one in stored if (one.parameter, one.value) in earlier]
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
