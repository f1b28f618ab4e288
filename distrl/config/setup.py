"""Where gin and Python meet: both give a `Setup`, and every process builds its `RunSpec` from that."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from distrl.config.bindings import Resolved
from distrl.config.data_checks import check_data
from distrl.config.env_description import EnvDescription
from distrl.config.policies import build_policy
from distrl.config.python_objects import Unavailable
from distrl.config.references import names_in
from distrl.config.registry import find_configurable
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.script.state import ScriptState
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, NeedsTensorFlow, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.envs.batch import Envs
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, agents_by_policy, best_match, make_lineups


class Setup(NamedTuple):
    experiment: Experiment
    runtime: Runtime
    policies: Policies
    config: Resolved  # The same in gin, as far as gin can say it.
    is_from_python: bool = False
    state: ScriptState | None = None  # Of the script that has called distrl, if one has.


def build_run_spec(setup: Setup, env: EnvDescription) -> RunSpec:
    experiment, runtime, settings, config, is_from_python = setup[:5]
    default = experiment.algorithm
    assert default is not None
    spaces, statements = env.spaces, None if is_from_python else config.statements()
    with errors_located(config):
        if env.is_external or runtime.env_hosts:
            _check_clients(setup, env)
        if env.is_external:  # Greedy clients are its eval.
            experiment = dataclasses.replace(experiment, num_eval_envs=0)
        entries, lineups = make_lineups(settings, spaces)
    policies, by_field = {}, runtime.table_format == "columns"
    for name, entry in entries.items():
        widest = max((agents_by_policy(lineup).get(name, []) for lineup in lineups), key=len)
        algorithm = best_match(settings.algorithms, entry.base) or default
        with _errors_at(config.origin("Experiment.env"), f"policy {name!r}" if len(spaces) > 1 else None):
            policy = build_policy(algorithm, spaces[widest[0]], entry.base, statements)
        replay = algorithm.replay(experiment.num_envs * max(1, runtime.env_hosts) * len(widest))
        policies[name] = PolicySpec(name, algorithm, policy, replay, entry, tuple(spaces), by_field)
        if isinstance(settings.population, PBT) and entry.kind == "member":
            with errors_located(config):
                _check_ranges(settings.population, algorithm)
    run_spec = RunSpec(experiment, runtime, settings, policies, lineups, config, env)
    with errors_located(config):
        check_data(run_spec)
    return run_spec


def run_spec_for(setup: Setup, envs: Envs) -> RunSpec:
    """For a process that has made its envs."""
    return build_run_spec(setup, EnvDescription.of(setup.experiment, setup.config, envs))


def run_spec_without_env(setup: Setup, env: EnvDescription) -> RunSpec:
    """For the server and the learner. A name that neither they nor the env's roles know is a mistake."""
    for binding in setup.config.bindings.values():
        for name in names_in([binding]) & setup.config.unknown & set(env.unknown):
            find_configurable(name, binding.origin)
    return build_run_spec(setup, env)


def env_errors_located(setup: Setup, setting: str = "env") -> contextlib.AbstractContextManager[None]:
    origin = setup.config.origin(f"Experiment.{setting}")
    return _errors_at(origin or (None if setting == "env" else f"Experiment.{setting}"))


@contextlib.contextmanager
def errors_located(config: Resolved) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        # Of two parameters that do not go together, the first may be at its default.
        origin = next(filter(None, map(config.origin, error.parameters)), None)
        raise ConfigError(f"{origin}: {error.message}" if origin else error.message) from None
    except NeedsTensorFlow as error:
        raise NeedsTensorFlow(error.args[0]) from None
    except Unavailable as error:
        raise Unavailable(error.message) from None  # Without the call stack that gin appends.


@contextlib.contextmanager
def _errors_at(*places: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from error.__cause__


def _check_clients(setup: Setup, env: EnvDescription) -> None:
    experiment, runtime, policies = setup[:3]
    if env.is_external and runtime.env_hosts:
        raise SettingError(runtime, "env_hosts", "is set, but a distrl.External has nothing to step. Set it to 0.")
    if policies.population:
        raise SettingError(policies, "population", "needs envs in each collector, and these are in clients. Remove it.")
    if experiment.env_parameters:
        raise SettingError(experiment, "env_parameters", "needs envs in each collector, and these are in clients.")
    if env.is_external and (
        experiment.eval_env or experiment.held_out_steps or experiment.eval_callback or "eval" in experiment.record
    ):
        problem = "is a distrl.External, which has no eval role. Remove eval_env, held_out_steps, eval_callback and "
        problem += "record='eval'."
        raise SettingError(experiment, "env", problem)


def _check_ranges(pbt: PBT, algorithm: Algorithm) -> None:
    """Only the inputs of an update can evolve. Anything else would need a new graph, or new tables."""
    changeable, kind = algorithm.hyperparameters(0, None), type(algorithm).__name__
    for name, ends in (pbt.ranges or {}).items():
        if name not in changeable:
            choices = f"It can change {', '.join(changeable) or 'nothing'}.{did_you_mean(name, changeable)}"
            raise SettingError(pbt, "ranges", f"names {name!r}, which {kind} cannot change during a run. {choices}")
        for value in (*ends, *(pbt.initial or {}).get(name, ())):
            try:
                algorithm.with_values({name: value})
            except SettingError as error:
                raise SettingError(pbt, "ranges", f"or PBT.initial goes too far: {error}", "initial") from None
