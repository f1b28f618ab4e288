"""From gin files and bindings to the `RunSpec` that every role works from."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin

from distrl.algorithms.baseline import Random
from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.algorithms.tf_agents.internals import action_spec, observation_spec
from distrl.algorithms.tf_agents.stock_agent import StockAgent
from distrl.config.bindings import Resolved, resolve, values_in
from distrl.config.gin_files import HEADER, Import, Reference, read_statements
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.envs.make import make_plain
from distrl.envs.wrappers import WRAPPERS
from distrl.networks.attention import Attention
from distrl.networks.encoders import CNN, Flatten, KerasEncoder, OneHot
from distrl.population.lineups import agents_by_policy, make_lineups
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, SelfPlay, best_match

ALGORITHMS = (PPO, DQN, SAC, Random, StockAgent)
CONFIGURABLES = (
    Experiment,
    Runtime,
    *ALGORITHMS,
    Policies,
    SelfPlay,
    PBT,
    Flatten,
    OneHot,
    CNN,
    Attention,
    KerasEncoder,
)

with gin.unlock_config():  # The calling program may have locked its own.
    _WITH_BINDINGS = {kind: gin.external_configurable(kind, module="distrl") for kind in (*CONFIGURABLES, *WRAPPERS)}
    for _spec in (observation_spec, action_spec):
        gin.external_configurable(_spec, module="distrl")


def read_config(files: Sequence[str | Path], bindings: Sequence[str]) -> Resolved:
    statements = read_statements(files, bindings)
    config = _with_short_forms_spelt_out(resolve(statements))
    # A binding such as PPO.gamma would be ignored in a DQN run. Only the last word on the matter can be the mistake:
    # earlier ones belong to a preset whose algorithm was replaced.
    used = {reference.owner for reference in values_in([b.value for b in config.bindings.values()], Reference)}
    for parameter, kinds in (("algorithm", ALGORITHMS), ("population", (PBT, SelfPlay))):
        for statement in reversed(statements):
            if isinstance(statement, Import):
                continue
            if statement.parameter == parameter:
                break
            owner = statement.owner.removeprefix("distrl.")
            if used and owner in (kind.__name__ for kind in kinds) and owner not in used:
                problem = f"{statement.key} has no effect, since this run does not use {owner}."
                fix = f"choose a {owner} preset" if kinds is ALGORITHMS else f"set Policies.population = @{owner}()"
                raise ConfigError(f"{statement.origin}: {problem} Remove it, or {fix}.")
    # The earlier ones are left out, since the config is written down in another order and read again.
    idle = {kind.__name__ for kind in (*ALGORITHMS, PBT, SelfPlay)} - used if used else set()
    return dataclasses.replace(config, bindings={key: b for key, b in config.bindings.items() if b.owner not in idle})


@contextlib.contextmanager
def _errors_located(config: Resolved) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        message = str(error).split("\n  In call to")[0]  # Gin appends its call stack.
        # Of two parameters that do not go together, the first may be at its default.
        origins = map(config.origin, (error.parameter, *re.findall(r"\w+\.\w+", message)))
        origin = next(filter(None, origins), None)
        raise ConfigError(f"{origin}: {message}" if origin else message) from None


@contextlib.contextmanager
def _errors_at(*places: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from None


def bind(config: Resolved) -> tuple[Experiment, Runtime, Policies]:
    """Makes `config` gin's own, for the rest of the process."""
    gin.parse_config(config.text())
    with _errors_located(config):
        return _WITH_BINDINGS[Experiment](), _WITH_BINDINGS[Runtime](), _WITH_BINDINGS[Policies]()


def bind_algorithm(config: Resolved, base: str) -> Algorithm:
    """As `bind`, for a config that holds only the algorithms. `base` is a policy's name in the assignment."""
    gin.parse_config(config.text())
    with _errors_located(config):
        algorithm: Algorithm = gin.get_bindings("distrl.Experiment")["algorithm"]
        return best_match(gin.get_bindings("distrl.Policies").get("algorithms"), base) or algorithm


def _with_short_forms_spelt_out(config: Resolved) -> Resolved:
    """`@PPO` and `'ppo'` can only mean `@PPO()`."""
    if not (binding := config.bindings.get("Experiment.algorithm")):
        return config
    if isinstance(binding.value, Reference):
        name = binding.value.name
    elif not (
        name := {kind.__name__.upper(): kind.__name__ for kind in ALGORITHMS}.get(str(binding.value).upper(), "")
    ):
        return config
    spelt_out = dataclasses.replace(binding, value=Reference(name, called=True))
    return dataclasses.replace(config, bindings=config.bindings | {binding.key: spelt_out})


def make_run_spec(config: Resolved) -> RunSpec:
    """Binds the config, and makes one env to learn its spaces."""
    experiment, runtime, settings = bind(config)
    assert experiment.algorithm is not None
    with _errors_at(config.origin("Experiment.env")), contextlib.closing(make_plain(experiment, 1)) as envs:
        spaces = envs.spaces
    with _errors_located(config):
        entries, lineups = make_lineups(settings, spaces)
    policies = {}
    for name, entry in entries.items():
        seats = [agents_by_policy(lineup).get(name, []) for lineup in lineups]
        widest = max(seats, key=len)
        algorithm = best_match(settings.algorithms, entry.base) or experiment.algorithm
        with _errors_at(config.origin("Experiment.env"), f"policy {name!r}" if len(spaces) > 1 else None):
            policy = algorithm.policy(spaces[widest[0]])
        replay = algorithm.replay(experiment.num_envs * len(widest))
        policies[name] = PolicySpec(
            name, algorithm, policy, replay, entry, tuple(spaces), runtime.table_format == "columns"
        )
        if isinstance(settings.population, PBT) and entry.kind == "member":
            with _errors_located(config):
                _check_ranges(settings.population, algorithm)
    return RunSpec(experiment, runtime, settings, policies, lineups, config)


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
                raise SettingError(pbt, "ranges", f"or PBT.initial goes too far: {error}") from None


def operative_config() -> str:
    """Every parameter in use, defaults included, so that the run can be repeated after a default has changed."""
    return HEADER + "\n" + gin.operative_config_str(max_line_length=120)
