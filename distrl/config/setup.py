"""Where gin and Python meet: both give a `Setup`, and every process builds its `RunSpec` from that."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from distrl.config.bindings import Resolved
from distrl.config.python_objects import Unavailable
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.envs.make import make_plain
from distrl.population.lineups import agents_by_policy, make_lineups
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, best_match


class Setup(NamedTuple):
    experiment: Experiment
    runtime: Runtime
    policies: Policies
    config: Resolved  # The same in gin, as far as gin can say it.


def build_run_spec(setup: Setup) -> RunSpec:
    """Makes one env, to learn its spaces."""
    experiment, runtime, settings, config = setup
    assert experiment.algorithm is not None
    with _errors_at(config.origin("Experiment.env")), contextlib.closing(make_plain(experiment, 1)) as envs:
        spaces = envs.spaces
    with errors_located(config):
        entries, lineups = make_lineups(settings, spaces)
    policies, by_field = {}, runtime.table_format == "columns"
    for name, entry in entries.items():
        widest = max((agents_by_policy(lineup).get(name, []) for lineup in lineups), key=len)
        algorithm = best_match(settings.algorithms, entry.base) or experiment.algorithm
        with _errors_at(config.origin("Experiment.env"), f"policy {name!r}" if len(spaces) > 1 else None):
            policy = algorithm.policy(spaces[widest[0]])
        replay = algorithm.replay(experiment.num_envs * len(widest))
        policies[name] = PolicySpec(name, algorithm, policy, replay, entry, tuple(spaces), by_field)
        if isinstance(settings.population, PBT) and entry.kind == "member":
            with errors_located(config):
                _check_ranges(settings.population, algorithm)
    return RunSpec(experiment, runtime, settings, policies, lineups, config)


@contextlib.contextmanager
def errors_located(config: Resolved) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        # Of two parameters that do not go together, the first may be at its default.
        origin = next(filter(None, map(config.origin, error.parameters)), None)
        raise ConfigError(f"{origin}: {error.message}" if origin else error.message) from None
    except Unavailable as error:
        raise Unavailable(error.message) from None  # Without the call stack that gin appends.


@contextlib.contextmanager
def _errors_at(*places: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from error.__cause__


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
