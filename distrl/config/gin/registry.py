"""What stands in for a value that only another process can have."""

import dataclasses
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gin
from gymnasium import wrappers

from distrl.algorithms.baseline import Random
from distrl.algorithms.bc import BC
from distrl.algorithms.dqn import DQN
from distrl.algorithms.dreamer.learner import Dreamer
from distrl.algorithms.impala import IMPALA
from distrl.algorithms.iql import IQL
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.algorithms.tf_agents.internals import action_spec, observation_spec
from distrl.algorithms.tf_agents.stock_agent import StockAgent
from distrl.config.gin.python_objects import MAIN_OF, python_object, script_state
from distrl.config.gin.statements import (
    ENV_KEYS,
    ROOTS,
    WITHOUT_ENV,
    Binding,
    Import,
    Statement,
    names_in,
    used_by,
    values_in,
)
from distrl.core import scripts
from distrl.core.errors import ConfigError, Hung, NeedsTensorFlow, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.lazy import import_tf_agents, is_whole_install
from distrl.core.settings import name_of
from distrl.engine.python import advice_on_imports
from distrl.envs.multi_agent.teams import TeamState
from distrl.envs.wrappers.builtin import MaskFromInfo, SelectObservation
from distrl.learning import Adam, AdamW, LaProp
from distrl.networks import CNN, GRU, LSTM, Attention, Flatten, KerasEncoder, MessagePassing, OneHot, SetAttention
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, SelfPlay
from distrl.system import env_progress


class NotImported:
    """A function or a class. To call it is to learn that the work belongs in the engine."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NeedsTensorFlow(
            f"Collectors need {self.__name__}, but its module imports TensorFlow, and distrl's light install has none. "
            "Import it inside the functions that use it, or write: from distrl.networks import tf"
        )


def absent() -> NotImported:
    """`@Name/distrl.absent()` takes the place of `@Name`."""
    return NotImported(gin.current_scope()[-1])


def absent_result() -> Any:
    """`@Name/distrl.absent_result()` takes the place of `@Name()`."""
    return absent()()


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

# Keras has these names too. So they are registered only when a config asks for one that nothing else answers to.
_ON_DEMAND = {name_of(kind): kind for kind in (*CORES, *OPTIMIZERS, python_object, script_state, absent, absent_result)}

_registry: Any = gin.config._REGISTRY  # Gin has no public way to list its names.


def _register(kind: Any) -> None:
    with gin.unlock_config():  # The calling program may have locked its own.
        gin.external_configurable(kind, module="distrl")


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


Importer = Callable[[Sequence[Statement]], list[str]]

_ENGINE_MODULES = re.compile(r"(tensorflow|tensorflow_probability|keras|tf_agents|reverb|gin\.tf)\b")


class NotInstalled(ConfigError):
    """A module that a config imports is missing, or one that it imports is."""


def import_all(statements: Sequence[Statement]) -> list[str]:
    return [statement.module for statement in _imports(statements) if not try_import(statement)]


def import_installed(statements: Sequence[Statement]) -> list[str]:
    """For a config whose roles will run in another image."""
    left_out = []
    for statement in _imports(statements):
        try:
            left_out += import_all([statement])
        except NotInstalled:
            left_out.append(statement.module)
    return left_out


def import_without_env(statements: Sequence[Statement]) -> list[str]:
    """Imports only what the algorithm and the runtime refer to."""
    return import_until_known(_names_without_env(statements), statements)


def import_until_known(names: set[str], statements: Sequence[Statement]) -> list[str]:
    """Imports one module after another, the likeliest first, until gin knows `names`.

    Gin cannot say which module has a name until it is imported.
    """
    bindings = [statement for statement in used_by(ENV_KEYS, statements) if isinstance(statement, Binding)]
    env_ids = {text.partition(":")[0] for text in values_in([binding.value for binding in bindings], str)}

    def rank(statement: Import) -> tuple[bool, bool]:
        is_of_env = statement.module in env_ids or _qualifies(statement.module, names_in(bindings))
        return not (statement.is_for_learner or _qualifies(statement.module, names)), is_of_env

    imports = _imports(statements)
    sure = [statement for statement in imports if _ENGINE_MODULES.match(statement.module)]
    left_out, failures = import_all(sure), []
    # Among equals the last goes first, since a config tends to begin with its env.
    for statement in sorted((one for one in reversed(imports) if one not in sure), key=rank):
        is_wanted = statement.is_for_learner or not all(map(is_known, names))
        try:
            if not (is_wanted and try_import(statement)):
                left_out.append(statement.module)
        except ConfigError as error:
            left_out.append(statement.module)
            failures.append(str(error))
    if failures and not all(map(is_known, names)):
        raise ConfigError("\n".join(failures))
    return left_out


def marked_for_learner(statements: Sequence[Statement]) -> list[Statement]:
    """Marks the imports that define what the learner needs. This process must have carried them out."""
    names = [name for name in _names_without_env(statements) if not name.startswith("%") and is_known(name)]
    homes = {getattr(find_configurable(name, "").wrapped, "__module__", None) for name in names}
    return [
        dataclasses.replace(one, is_for_learner=True) if isinstance(one, Import) and one.module in homes else one
        for one in statements
    ]


def _names_without_env(statements: Sequence[Statement]) -> set[str]:
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    keys = [b.key for b in bindings if b.owner.rpartition(".")[2] in ROOTS and b.parameter not in WITHOUT_ENV]
    return names_in(used_by(keys, statements))


def _qualifies(module: str, names: set[str]) -> bool:
    """Whether one of `names` is written with this module, as in `@nets.small`."""
    return any(f".{module}".endswith(f".{name.lstrip('%').rpartition('.')[0]}") for name in names)


def try_import(statement: Import) -> bool:
    """False if the module needs TensorFlow, and only the engine has that."""
    if _ENGINE_MODULES.match(statement.module) and not is_whole_install():
        return False
    try:
        if statement.module.partition(".")[0] == "tf_agents":
            import_tf_agents("agents")  # Quietly.
        with env_progress.during(f"the import of {statement.module}"):
            scripts.import_module(statement.module)
    except NeedsTensorFlow:
        return False
    except ImportError as error:
        if _ENGINE_MODULES.match(error.name or "") and not is_whole_install():
            return False
        raise NotInstalled(
            f"{statement.origin}: cannot import {statement.module}: {error}. {advice_on_imports()}"
        ) from None
    except Hung:
        raise
    except (Exception, SystemExit):
        raise ConfigError(
            f"{statement.origin}: importing {statement.module} failed:\n{traceback.format_exc(-1)}"
        ) from None
    return True


def modules_named(statements: Sequence[Statement]) -> list[str]:
    """Those that a config imports, and those of the objects that were given from Python."""
    paths = [s.value for s in statements if isinstance(s, Binding) and s.key.endswith("python_object.path")]
    given = [str(path).removeprefix(MAIN_OF).partition(":")[0] for path in paths]
    return [*(statement.module for statement in _imports(statements)), *given]


def _imports(statements: Sequence[Statement]) -> list[Import]:
    return list({statement.module: statement for statement in statements if isinstance(statement, Import)}.values())


Key = tuple[str, str]  # A scope, and the full name of a configurable.

late_bindings: dict[
    str, Callable[[], None]
] = {}  # By a configurable's name, with or without its module: what binds it.
_lock = threading.RLock()


class _Bindings(dict[Key, dict[str, Any]]):
    """Gin's table of bindings. It has no public hook for a lookup, so this takes the place of its dict."""

    def get(self, key: Key, default: Any = None) -> Any:
        _bind(key)
        return super().get(key, default)

    def setdefault(self, key: Key, default: Any = None) -> Any:
        _bind(key)
        return super().setdefault(key, default)

    def __contains__(self, key: Any) -> bool:
        _bind(key)
        return super().__contains__(key)


def _bind(key: Key) -> None:
    with _lock:
        names = [name for name in late_bindings if f".{key[1]}".endswith(f".{name}")]
        for bind in [late_bindings.pop(name) for name in names]:
            with gin.unlock_config():
                bind()


gin.config._CONFIG = _Bindings(gin.config._CONFIG)
