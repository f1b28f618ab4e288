"""The names that gin knows distrl's classes by, and how a name in a config is looked up."""

import dataclasses
from typing import Any

import gin
from gymnasium import wrappers

from distrl.algorithms.baseline import Random
from distrl.algorithms.bc import BC
from distrl.algorithms.dqn import DQN
from distrl.algorithms.dreamer.settings import Dreamer
from distrl.algorithms.impala import IMPALA
from distrl.algorithms.iql import IQL
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.algorithms.tf_agents.internals import action_spec, observation_spec
from distrl.algorithms.tf_agents.stock_agent import StockAgent
from distrl.config.absent import absent, absent_result
from distrl.config.python_objects import python_object
from distrl.config.script.changes import script_state
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import name_of
from distrl.envs.team_state import TeamState
from distrl.envs.wrappers import MaskFromInfo, SelectObservation
from distrl.learning import Adam, AdamW, LaProp
from distrl.networks import CNN, GRU, LSTM, Attention, Flatten, KerasEncoder, MessagePassing, OneHot, SetAttention
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, SelfPlay

ALGORITHMS = (PPO, DQN, SAC, IMPALA, Dreamer, BC, IQL, Random, StockAgent)
POPULATIONS = (SelfPlay, PBT)
CORES, OPTIMIZERS = (LSTM, GRU), (Adam, AdamW, LaProp)
ENCODERS = (Flatten, OneHot, CNN, Attention, SetAttention, MessagePassing, KerasEncoder)
SETTINGS: tuple[Any, ...] = (Experiment, Runtime, *ALGORITHMS, Policies, *POPULATIONS, *ENCODERS, *CORES, *OPTIMIZERS)
WRAPPERS = (
    MaskFromInfo,
    SelectObservation,
    TeamState,
    wrappers.AtariPreprocessing,
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DiscretizeAction,
    wrappers.FilterObservation,
    wrappers.FlattenObservation,
    wrappers.FrameStackObservation,
    wrappers.GrayscaleObservation,
    wrappers.RepeatAction,
    wrappers.RescaleAction,
    wrappers.RescaleObservation,
    wrappers.ResizeObservation,
    wrappers.TimeAwareObservation,
    wrappers.TimeLimit,
)

# From Python, a class has the values of its preset. A config that includes no preset has always had these.
GIN_DEFAULTS: dict[type, dict[str, Any]] = {PPO: {"anneal": (), "normalize_observations": "off"}, DQN: {"anneal": ()}}

# Keras has these names too. So they are registered only when a config asks for one that nothing else answers to.
_ON_DEMAND = {name_of(kind): kind for kind in (*CORES, *OPTIMIZERS, python_object, script_state, absent, absent_result)}

_registry: Any = gin.config._REGISTRY  # Gin has no public way to list its names.


def _with_gin_defaults(kind: Any) -> Any:
    if kind not in GIN_DEFAULTS:
        return kind
    hints = {field.name: field.type for field in dataclasses.fields(kind)}
    fields = [(name, hints[name], dataclasses.field(default=value)) for name, value in GIN_DEFAULTS[kind].items()]
    return dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True)


def _register(kind: Any) -> None:
    with gin.unlock_config():  # The calling program may have locked its own.
        gin.external_configurable(_with_gin_defaults(kind), module="distrl")


for _kind in (*SETTINGS, *WRAPPERS, observation_spec, action_spec):
    if _kind not in _ON_DEMAND.values():
        _register(_kind)


def find_configurable(name: str, origin: str) -> Any:
    matches, short = _registry.get_all_matches(name), name.removeprefix("distrl.")
    if not matches and short in _ON_DEMAND:
        _register(_ON_DEMAND[short])
        matches = _registry.get_all_matches(name)
    if not matches:
        known = [*(selector.rpartition(".")[2] for selector, _ in _registry.items()), *_ON_DEMAND]
        hint = did_you_mean(name, known) or " If it is your own, mark it @gin.configurable and import its module."
        raise ConfigError(f"{origin}: nothing called {name!r} is configurable.{hint}")
    # TF-Agents has wrappers of the same names as ours, once something has imported it.
    preferred = [match for match in matches if (match.module == "distrl") != (name in _ON_DEMAND)] or matches
    if len(preferred) > 1:
        raise ConfigError(f"{origin}: {name!r} is ambiguous. Write one of: {', '.join(x.selector for x in preferred)}.")
    return preferred[0]


def is_known(name: str, on_demand: bool = True) -> bool:
    """Of a configurable, or of a constant with its %."""
    if name.startswith("%"):
        return bool(gin.config._CONSTANTS.matching_selectors(name[1:]))
    if name.removeprefix("distrl.") in _ON_DEMAND and (on_demand or name.startswith("distrl.")):
        return True
    return any(match.module != "distrl" or name not in _ON_DEMAND for match in _registry.get_all_matches(name))


def stored_name(configurable: Any) -> str:
    """The shortest name that is sure to mean the same in every process."""
    is_shared = configurable.name in _ON_DEMAND or not dataclasses.is_dataclass(configurable.wrapped)
    if configurable.module == "distrl" and is_shared:
        return str(configurable.selector)
    return str(_registry.minimal_selector(configurable.selector))


def distrl_configurables() -> list[Any]:
    return [configurable for selector, configurable in _registry.items() if selector.startswith("distrl.")]
