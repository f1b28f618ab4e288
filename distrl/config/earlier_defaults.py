"""Lets a run that began under an earlier release go on with the defaults that it had."""

import dataclasses
from pathlib import Path

from distrl.config.gin.statements import PRESETS
from distrl.config.history import first_bindings, stored_bindings
from distrl.config.python.digests import changed_fields
from distrl.config.run_settings import RunSettings
from distrl.core.settings import name_of

# The values that a class or a preset had, and has no longer.
_EARLIER = (
    ("Dreamer.updates_per_step", 0.125),
    ("IMPALA.entropy_weight", 0.01),
    ("IMPALA.optimizer", None),
    ("IMPALA.sequence_length", 16),
    ("IMPALA.trace_lambda", 0.95),
    ("PPO.gae_lambda", 0.9),
    ("PPO.gamma", 0.99),
    ("PPO.gamma", 0.995),
)
_ADDED_SINCE = "Experiment.check_units"  # A `config.gin` lists every setting, so one that lacks this is older.


def with_earlier_defaults(setup: RunSettings, root: Path) -> RunSettings:
    """Returns the settings with each earlier default that the run in `root` has, unless the user sets another value."""
    algorithm = setup.experiment.algorithm
    if not algorithm or any(one.key == _ADDED_SINCE for one in first_bindings(root)):
        return setup
    if setup.is_from_python:
        own = {f"{name_of(algorithm)}.{name}" for name, _ in changed_fields(algorithm)}
    else:
        own = {key for key, one in setup.config.bindings.items() if not one.origin.startswith(str(PRESETS))}
    stored = [one for one in stored_bindings(root) if one.owner == name_of(algorithm) and one.key not in own]
    kept = [one for one in stored if (one.key, one.value) in _EARLIER]
    if not kept:
        return setup
    algorithm = dataclasses.replace(algorithm, **{one.parameter: one.value for one in kept})
    experiment = dataclasses.replace(setup.experiment, algorithm=algorithm)
    return setup._replace(experiment=experiment, config=setup.config.with_statements(kept))
