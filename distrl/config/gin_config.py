"""From gin files and bindings to the `Setup` of a run."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.config.bindings import Resolved, resolve, resolve_available
from distrl.config.gin_files import Binding, Reference, Statement, is_literal, read_statements
from distrl.config.imports import Importer, import_all, import_without_env
from distrl.config.references import ENV_KEYS, ROOTS, WITHOUT_ENV, values_in
from distrl.config.registry import ALGORITHMS, CORES, OPTIMIZERS, POPULATIONS, find_configurable, stored_name
from distrl.config.run_spec import ENV_SOURCE_KEYS, RunSpec
from distrl.config.setup import Setup, env_errors_located, errors_located, run_spec_for
from distrl.core.errors import ConfigError
from distrl.envs.make import make_plain

# The parameters that choose one of several classes.
_CHOICES: dict[str, Sequence[type]] = {
    "algorithm": ALGORITHMS,
    "population": POPULATIONS,
    "recurrent_core": CORES,
    "optimizer": OPTIMIZERS,
}


def read_config(files: Sequence[str | Path], bindings: Sequence[str]) -> Resolved:
    return checked(read_statements(files, bindings))


def checked(statements: Sequence[Statement], importer: Importer = import_all) -> Resolved:
    config = _with_short_forms_spelt_out(resolve(statements, importer))
    config = _without_replaced_objects(config)
    return _without_idle_bindings(config, [statement for statement in statements if isinstance(statement, Binding)])


def bind(config: Resolved) -> Setup:
    """Makes `config` gin's own, for the rest of the process."""
    config.give_to_gin()
    with errors_located(config):
        parts = [find_configurable(f"distrl.{name}", "").wrapper() for name in ROOTS]
    return Setup(parts[0], parts[1], parts[2], config)


def bind_without_env(statements: Sequence[Statement]) -> Setup:
    """For the server and the learner. It runs none of the env's code, and the `Experiment` cannot make an env."""
    config = checked(statements, import_without_env)
    bindings = dict(config.bindings)
    for key in ENV_KEYS:
        if key in bindings and not (key in ENV_SOURCE_KEYS and is_literal(bindings[key].value)):
            bindings[key] = dataclasses.replace(bindings[key], value=WITHOUT_ENV[key.partition(".")[2]])
    return bind(dataclasses.replace(config, bindings=bindings))._replace(config=config)


def make_run_spec(config: Resolved) -> RunSpec:
    """For a check from outside any run. It makes one env, to learn its spaces."""
    setup = bind(config)
    with env_errors_located(setup):
        envs = make_plain(setup.experiment, 1)
    with contextlib.closing(envs):
        return run_spec_for(setup, envs)


def bind_part(statements: Sequence[Statement], *keys: str) -> list[Any]:
    """As `bind`, for what `keys` need and no more. Returns their values, or None for one that is not bound."""
    config = resolve_available(statements, keys)
    with errors_located(config):
        return config.bound(*keys)


def _with_short_forms_spelt_out(config: Resolved) -> Resolved:
    """`@PPO` and `'ppo'` can only mean `@PPO()`."""
    binding = config.bindings.get("Experiment.algorithm")
    if not binding:
        return config
    by_word = {kind.__name__.upper(): kind.__name__ for kind in ALGORITHMS}
    name = binding.value.name if isinstance(binding.value, Reference) else by_word.get(str(binding.value).upper())
    if not name:
        return config
    spelt_out = dataclasses.replace(binding, value=Reference(name, called=True))
    return dataclasses.replace(config, bindings=config.bindings | {binding.key: spelt_out})


def _without_replaced_objects(config: Resolved) -> Resolved:
    """A config that was written from Python describes its env in a scope, which `--env` leaves without a use."""
    references = values_in([binding.value for binding in config.bindings.values()], Reference)
    used = {reference.name.rpartition("/")[0] for reference in references}
    kept = {key: b for key, b in config.bindings.items() if b.owner != "distrl.python_object" or b.scope in used}
    return dataclasses.replace(config, bindings=kept)


def _without_idle_bindings(config: Resolved, bindings: list[Binding]) -> Resolved:
    """A binding such as PPO.gamma would be ignored in a DQN run.

    Only the last word on the matter can be the mistake. Earlier ones belong to a preset whose choice was replaced, and
    are left out, since the config is written down in another order and read again.
    """
    references = values_in([binding.value for binding in config.bindings.values()], Reference)
    if not references:
        return config
    names = {reference.name.rpartition("/")[2] for reference in references}
    used = {find_configurable(name, "").selector for name in names - config.unknown}
    idle = set()
    for parameter, kinds in _CHOICES.items():
        unused = {f"distrl.{kind.__name__}" for kind in kinds} - used
        is_last_word = True
        for binding in reversed([binding for binding in bindings if binding.parameter]):
            is_last_word &= binding.parameter != parameter
            if binding.owner in config.unknown:
                continue
            owner = find_configurable(binding.owner, binding.origin)
            if owner.selector in unused and is_last_word:
                problem = f"{binding.key} has no effect, since this run does not use {owner.name}."
                setting = "Policies.population" if kinds is POPULATIONS else f"the algorithm's {parameter}"
                fix = f"choose a {owner.name} preset" if kinds is ALGORITHMS else f"set {setting} = @{owner.name}()"
                raise ConfigError(f"{binding.origin}: {problem} Remove it, or {fix}.")
            if owner.selector in unused:
                idle.add(stored_name(owner))
    return dataclasses.replace(config, bindings={key: b for key, b in config.bindings.items() if b.owner not in idle})
