"""What gin knows in this process: distrl's own names, and those that a config's imports add.

Not every process carries out every import. The server and the learner leave out the env's, and a light install leaves
out those that need TensorFlow.
"""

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
    Import,
    Statement,
    bindings_in,
    names_in,
    short_name,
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
from distrl.networks import (
    CNN,
    GRU,
    LSTM,
    Attention,
    Flatten,
    KerasEncoder,
    MessagePassing,
    OneHot,
    SetAttention,
    TorchEncoder,
)
from distrl.population.pbt import PBT
from distrl.population.policies import Policies, SelfPlay
from distrl.system import env_progress

ALGORITHMS = (PPO, DQN, SAC, IMPALA, Dreamer, BC, IQL, Random, StockAgent)
POPULATIONS = (SelfPlay, PBT)
CORES = (LSTM, GRU)
OPTIMIZERS = (Adam, AdamW, LaProp)
ENCODERS = (Flatten, OneHot, CNN, Attention, SetAttention, MessagePassing, KerasEncoder, TorchEncoder)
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

Importer = Callable[[Sequence[Statement]], list[str]]  # Carries out imports, and returns the modules that it left out.

_ENGINE_MODULES = re.compile(r"(tensorflow|tensorflow_probability|keras|tf_agents|reverb|gin\.tf)\b")

# Gin refuses a binding until its module is imported, and a role imports some modules late or never. So these functions
# bind when gin first looks their configurable up. They are by its name, with or without its module.
late_bindings: dict[str, Callable[[], None]] = {}
_late_bindings_lock = threading.RLock()


class NotInstalled(ConfigError):
    """A module that a config imports is missing, or one that it imports is."""


def not_imported() -> Callable[..., Any]:
    """Returns a function that refuses to run. `@Name/distrl.not_imported()` replaces `@Name` in a light install."""
    return _NotImported(gin.current_scope()[-1])


def not_imported_call() -> Any:
    """Refuses at once. `@Name/distrl.not_imported_call()` replaces `@Name()` in a light install."""
    return not_imported()()


class _NotImported:
    """Stands in for a function or a class whose module needs TensorFlow, in a process that has none."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NeedsTensorFlow(
            f"Collectors need {self.__name__}, but its module imports TensorFlow, and distrl's light install has none. "
            "Import it inside the functions that use it, or write: from distrl.networks import tf"
        )


# Keras has these names too. So they are registered only when a config asks for one that nothing else answers to.
_ON_DEMAND = {
    name_of(kind): kind for kind in (*CORES, *OPTIMIZERS, python_object, script_state, not_imported, not_imported_call)
}

_registry: Any = gin.config._REGISTRY  # Gin has no public way to list its names.


def _register(kind: Any) -> None:
    with gin.unlock_config():  # The calling program may have locked its own.
        gin.external_configurable(kind, module="distrl")


for _kind in (*SETTINGS, *WRAPPERS, observation_spec, action_spec):
    if _kind not in _ON_DEMAND.values():
        _register(_kind)


def find_configurable(name: str, origin: str) -> Any:
    """Returns gin's entry for a name, or raises a `ConfigError` that starts with `origin`."""
    matches = _registry.get_all_matches(name)
    short = name.removeprefix("distrl.")
    if not matches and short in _ON_DEMAND:
        _register(_ON_DEMAND[short])
        matches = _registry.get_all_matches(name)
    if not matches:
        known = [*(short_name(selector) for selector, _ in _registry.items()), *_ON_DEMAND]
        hint = did_you_mean(name, known) or " If it is your own, mark it @gin.configurable and import its module."
        raise ConfigError(f"{origin}: nothing called {name!r} is configurable.{hint}")
    # TF-Agents has wrappers of the same names as ours, which win. A name that we register on demand yields.
    preferred = [match for match in matches if (match.module == "distrl") != (name in _ON_DEMAND)] or matches
    if len(preferred) > 1:
        raise ConfigError(f"{origin}: {name!r} is ambiguous. Write one of: {', '.join(x.selector for x in preferred)}.")
    return preferred[0]


def is_known(name: str, on_demand: bool = True) -> bool:
    """Returns whether this process has a configurable, or a constant, whose name starts with %."""
    if name.startswith("%"):
        return bool(gin.config._CONSTANTS.matching_selectors(name[1:]))
    if name.removeprefix("distrl.") in _ON_DEMAND and (on_demand or name.startswith("distrl.")):
        return True
    return any(match.module != "distrl" or name not in _ON_DEMAND for match in _registry.get_all_matches(name))


def stored_name(configurable: Any) -> str:
    """Returns the shortest name of a configurable that is sure to mean the same in every process."""
    is_shared = configurable.name in _ON_DEMAND or not dataclasses.is_dataclass(configurable.wrapped)
    if configurable.module == "distrl" and is_shared:
        return str(configurable.selector)
    return str(_registry.minimal_selector(configurable.selector))


def distrl_configurables() -> list[Any]:
    """Returns gin's entries for distrl's own names."""
    return [configurable for selector, configurable in _registry.items() if selector.startswith("distrl.")]


def import_all(statements: Sequence[Statement]) -> list[str]:
    """Imports every module that this install can. Returns the others."""
    return [statement.module for statement in _imports(statements) if not try_import(statement)]


def import_installed(statements: Sequence[Statement]) -> list[str]:
    """Imports what is installed here, for a config whose roles run in another image. Returns the others."""
    left_out = []
    for statement in _imports(statements):
        try:
            left_out += import_all([statement])
        except NotInstalled:
            left_out.append(statement.module)
    return left_out


def import_without_env(statements: Sequence[Statement]) -> list[str]:
    """Imports only what the algorithm and the runtime refer to. Returns the other modules."""
    return import_until_known(_names_without_env(statements), statements)


def import_until_known(names: set[str], statements: Sequence[Statement]) -> list[str]:
    """Imports one module after another, the likeliest first, until gin knows `names`. Returns the others.

    Gin cannot say which module has a name until it is imported.
    """
    bindings = bindings_in(used_by(ENV_KEYS, statements))
    env_ids = {text.partition(":")[0] for text in values_in([binding.value for binding in bindings], str)}

    def rank(statement: Import) -> tuple[bool, bool]:
        is_of_env = statement.module in env_ids or _is_written_with(statement.module, names_in(bindings))
        return not (statement.is_for_learner or _is_written_with(statement.module, names)), is_of_env

    imports = _imports(statements)
    of_engine = [statement for statement in imports if _ENGINE_MODULES.match(statement.module)]
    left_out = import_all(of_engine)
    failures = []
    # Among equals the last goes first, since a config tends to begin with its env.
    for statement in sorted((one for one in reversed(imports) if one not in of_engine), key=rank):
        is_wanted = statement.is_for_learner or not all(map(is_known, names))
        try:
            if not (is_wanted and try_import(statement)):
                left_out.append(statement.module)
        except ConfigError as error:
            left_out.append(statement.module)
            failures.append(error)
    if failures and not all(map(is_known, names)):
        raise type(failures[0])("\n".join(map(str, failures)))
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
    """Returns the names that the settings refer to, but for those of the env."""
    roots = [binding for binding in bindings_in(statements) if short_name(binding.owner) in ROOTS]
    keys = [binding.key for binding in roots if binding.parameter not in WITHOUT_ENV]
    return names_in(used_by(keys, statements))


def _is_written_with(module: str, names: set[str]) -> bool:
    """Returns whether one of `names` is written with this module, as in `@nets.small`."""
    return any(f".{module}".endswith(f".{name.lstrip('%').rpartition('.')[0]}") for name in names)


def try_import(statement: Import) -> bool:
    """Imports a module. Returns False if it needs TensorFlow, and only the engine has that."""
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
    """Returns the modules that a config imports, and those of the objects that were given from Python."""
    paths = [binding.value for binding in bindings_in(statements) if binding.key.endswith("python_object.path")]
    given = [str(path).removeprefix(MAIN_OF).partition(":")[0] for path in paths]
    return [*(statement.module for statement in _imports(statements)), *given]


def _imports(statements: Sequence[Statement]) -> list[Import]:
    return list({statement.module: statement for statement in statements if isinstance(statement, Import)}.values())


class _LateBindingTable(dict[tuple[str, str], dict[str, Any]]):
    """Replaces gin's dict of bindings, to run `late_bindings` before a lookup. Gin has no public hook for that."""

    def get(self, key: tuple[str, str], default: Any = None) -> Any:
        _bind_late(key)
        return super().get(key, default)

    def setdefault(self, key: tuple[str, str], default: Any = None) -> Any:
        _bind_late(key)
        return super().setdefault(key, default)

    def __contains__(self, key: Any) -> bool:
        _bind_late(key)
        return super().__contains__(key)


def _bind_late(key: tuple[str, str]) -> None:
    """Runs the late bindings of a key, which is a scope and the full name of a configurable."""
    with _late_bindings_lock:
        names = [name for name in late_bindings if f".{key[1]}".endswith(f".{name}")]
        for bind in [late_bindings.pop(name) for name in names]:
            with gin.unlock_config():
                bind()


gin.config._CONFIG = _LateBindingTable(gin.config._CONFIG)
