"""From gin files and bindings to the `Plan` that every role works from."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from distrl.algorithms.baseline import Random
from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.algorithms.stock import StockAgent
from distrl.algorithms.stock_internals import action_spec, observation_spec
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Policy, ReplayPlan
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import SettingError
from distrl.core.specs import Spaces
from distrl.core.types import Trajectory, Weights
from distrl.envs.make import make_plain
from distrl.envs.wrappers import WRAPPERS
from distrl.networks.actor import Actor, acting_weights
from distrl.networks.encoders import CNN, Flatten, KerasEncoder, OneHot
from distrl.population.lineups import Lineup, make_lineups
from distrl.replay.layout import Layout
from distrl.replay.windows import blank_item
from distrl.runtime.bindings import Resolved, resolve, values_in
from distrl.runtime.gin_files import HEADER, Import, Reference, read_statements

ALGORITHMS = (PPO, DQN, SAC, Random, StockAgent)
CONFIGURABLES = (Experiment, Runtime, *ALGORITHMS, Flatten, OneHot, CNN, KerasEncoder)
PROTOCOL = 1  # Of the tables and messages. Roles of different protocols refuse each other.

with gin.unlock_config():  # The calling program may have locked its own.
    _WITH_BINDINGS = {kind: gin.external_configurable(kind, module="distrl") for kind in (*CONFIGURABLES, *WRAPPERS)}
    for _spec in (observation_spec, action_spec):
        gin.external_configurable(_spec, module="distrl")


@dataclasses.dataclass(frozen=True)
class PolicyPlan:
    name: str
    algorithm: Algorithm
    policy: Policy
    replay: ReplayPlan

    @functools.cached_property
    def blank_weights(self) -> Weights:
        """Weights shaped like those that the learner publishes."""
        return acting_weights(self.policy.initial_weights(np.random.default_rng(0)))

    @functools.cached_property
    def layout(self) -> Layout:
        actor = Actor(self.policy, greedy=False)
        actor.load(self.blank_weights)
        observation = self.policy.spaces.zero_observation(1)
        step = actor.act(observation, self.policy.initial_state(1), 1)
        kind, number = np.zeros(1, np.int32), np.zeros(1, np.float32)
        row = Trajectory(kind, observation, step.action, step.info, kind, number, number)
        return Layout(blank_item(row, self.replay.length), self.policy.spaces.stacked)


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    runtime: Runtime
    policies: dict[str, PolicyPlan]
    lineups: list[Lineup]
    config: Resolved

    def fingerprint(self) -> dict[str, Any]:
        """What all roles of a run must agree on, as flat JSON."""
        shared = ("Experiment.env", "Experiment.env_arguments", "Experiment.wrappers")
        fields: dict[str, Any] = {"protocol": PROTOCOL} | {name: self.experiment.to_json()[name] for name in shared}
        fields["policies"] = " ".join(self.policies)
        for name, own in self.policies.items():
            prefix = f"{name}/" if len(self.policies) > 1 else ""
            fields[f"{prefix}Experiment.algorithm"] = type(own.algorithm).__name__
            fields |= {prefix + key: value for key, value in own.algorithm.to_json().items()}
            fields |= flat_spaces(own.policy.spaces, prefix)
        return fields


def flat_spaces(spaces: Spaces, prefix: str = "") -> dict[str, Any]:
    return {prefix + path: value for path, value in nests.named_leaves(spaces.to_json())}


def differences(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[str]:
    """A phrase for each field that differs. Fields that only one side has are listed if nothing else explains them."""
    changed = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    keys = changed or sorted(ours.keys() ^ theirs.keys())
    return [f"{key} is {ours.get(key, 'absent')} here and {theirs.get(key, 'absent')} {where}" for key in keys]


def read_config(files: Sequence[str | Path], bindings: Sequence[str]) -> Resolved:
    statements = read_statements(files, bindings)
    config = _with_short_forms_spelt_out(resolve(statements))
    # A binding such as PPO.gamma would be ignored in a DQN run. Only the last word on the matter can be the mistake:
    # earlier ones belong to a preset whose algorithm was replaced.
    used = {reference.owner for reference in values_in([b.value for b in config.bindings.values()], Reference)}
    for statement in reversed(statements):
        if isinstance(statement, Import):
            continue
        if statement.parameter == "algorithm":
            break
        owner = statement.owner.removeprefix("distrl.")
        if used and owner in (kind.__name__ for kind in ALGORITHMS) and owner not in used:
            problem = f"{statement.key} has no effect, since this run does not use {owner}."
            raise ConfigError(f"{statement.origin}: {problem} Remove it, or choose a {owner} preset.")
    return config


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
def _errors_at(origin: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def bind(config: Resolved) -> tuple[Experiment, Runtime]:
    """Makes `config` gin's own, for the rest of the process."""
    gin.parse_config(config.text())
    with _errors_located(config):
        return _WITH_BINDINGS[Experiment](), _WITH_BINDINGS[Runtime]()


def bind_algorithm(config: Resolved) -> Algorithm:
    """As `bind`, for a config that holds only the algorithm."""
    gin.parse_config(config.text())
    with _errors_located(config):
        algorithm: Algorithm = gin.get_bindings("distrl.Experiment")["algorithm"]
    return algorithm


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


def make_plan(config: Resolved) -> Plan:
    """Binds the config, and makes one env to learn its spaces."""
    experiment, runtime = bind(config)
    assert experiment.algorithm is not None
    with _errors_at(config.origin("Experiment.env")), contextlib.closing(make_plain(experiment, 1)) as envs:
        spaces = envs.spaces
    lineups = make_lineups(list(spaces))
    policies = {}
    for agent, name in (seat for lineup in lineups for seat in lineup.items()):
        algorithm = experiment.algorithm
        with _errors_at(config.origin("Experiment.env")):
            policy = algorithm.policy(spaces[agent])
        policies[name] = PolicyPlan(name, algorithm, policy, algorithm.replay(experiment.num_envs))
    return Plan(experiment, runtime, policies, lineups, config)


def operative_config() -> str:
    """Every parameter in use, defaults included, so that the run can be repeated after a default has changed."""
    return HEADER + "\n" + gin.operative_config_str(max_line_length=120)
