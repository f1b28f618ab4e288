"""The config of a run on Kubernetes, checked as far as it can be without the image that the roles will run in."""

import dataclasses
import importlib
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distrl.core.errors import ConfigError
from distrl.launch.children import check_num_learners

if TYPE_CHECKING:
    from distrl.config.bindings import Resolved
    from distrl.config.gin_files import Statement

# A pod can wait minutes for a node and an image, and sees all of its node's cores whatever it has asked for.
CLUSTER_DEFAULTS = {"connect_timeout": 1800, "final_eval_timeout": 600, "linger_seconds": 300, "learner_threads": 2}
ENV_WORKERS = 4


def bound_value(config: "Resolved", key: str) -> Any:
    return config.bindings[key].value if key in config.bindings else None


def has_workers(config: "Resolved") -> bool:
    return bool(bound_value(config, "Experiment.vectorization") == "subprocess")


def checked_config(files: Sequence[str], bindings: Sequence[str], num_learners: int) -> "Resolved":
    from distrl.config.bindings import values_in
    from distrl.config.gin_config import bind, read_config
    from distrl.config.gin_files import Binding, Macro, Reference, read_statements

    statements = read_statements(files, bindings)
    absent = _stand_in_for_modules(statements)
    trusted = _stand_in_for_names(statements) if absent else []
    config = read_config(files, bindings)
    defaults = CLUSTER_DEFAULTS | ({"env_workers": ENV_WORKERS} if has_workers(config) else {})
    ours = [Binding("", "Runtime", parameter, value, "distrl k8s") for parameter, value in defaults.items()]
    config = dataclasses.replace(config, bindings={binding.key: binding for binding in ours} | config.bindings)
    if not absent:
        _check_env(config, num_learners)
        return config
    unchecked = ["the env", *trusted, *["--num_learners"] * (num_learners > 1)]
    settings = [b.value for key, b in config.bindings.items() if key != "Experiment.env" and b.owner not in trusted]
    names = [part.name for kind in (Reference, Macro) for part in values_in(settings, kind)]
    if any(name.rpartition("/")[2] in trusted for name in names):
        unchecked.append("all values")
    else:
        bind(config)
    _warn(f"cannot import {', '.join(absent)} here. Not checked until the pods start: {', '.join(unchecked)}.")
    return config


def _check_env(config: "Resolved", num_learners: int) -> None:
    from distrl.config.gin_config import bind
    from distrl.config.setup import build_run_spec

    setup = bind(config)
    try:
        run_spec = build_run_spec(setup)
    except Exception as error:
        # An env that fails in its own way may only lack the image's files or devices.
        if isinstance(error, ConfigError) and not _lacks_a_module(error):
            raise
        unchecked = "the env and --num_learners are" if num_learners > 1 else "the env is"
        _warn(f"{unchecked} not checked until the pods start, since the env cannot be made here: {error}")
    else:
        check_num_learners(num_learners, run_spec.trained)


def _lacks_a_module(error: BaseException | None) -> bool:
    from gymnasium.error import DependencyNotInstalled

    while error and not isinstance(error, ImportError | DependencyNotInstalled):
        error = error.__context__
    return error is not None


def _stand_in_for_modules(statements: Sequence["Statement"]) -> list[str]:
    """Puts an empty module in the place of each that the config imports and only the image has."""
    from distrl.config.gin_files import Import

    absent = []
    for module in dict.fromkeys(statement.module for statement in statements if isinstance(statement, Import)):
        try:
            importlib.import_module(module)
        except ImportError:
            absent.append(module)
        except Exception as error:
            raise ConfigError(f"Importing {module} failed: {type(error).__name__}: {error}") from None
    for module in absent:
        while module:
            sys.modules.setdefault(module, types.ModuleType(module))
            module = module.rpartition(".")[0]
    return absent


def _stand_in_for_names(statements: Sequence["Statement"]) -> list[str]:
    """Registers the configurables and constants that those modules may define, so that the rest can be checked."""
    import gin

    from distrl.config.bindings import values_in
    from distrl.config.gin_files import Binding, Macro, Reference

    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    values = [binding.value for binding in bindings]
    names = {binding.owner for binding in bindings if binding.parameter}
    names |= {reference.name.rpartition("/")[2] for reference in values_in(values, Reference)}
    unknown = [name for name in names if not gin.config._REGISTRY.matching_selectors(name)]
    for name in sorted(unknown, key=len, reverse=True):  # `make` may be short for `my_envs.make`.
        if not gin.config._REGISTRY.matching_selectors(name):
            module, _, short = name.rpartition(".")
            gin.external_configurable(lambda **_: None, short, module or "image")
    macros = {macro.name for macro in values_in(values, Macro)} - {binding.key for binding in bindings}
    constants = [name for name in macros if not gin.config._CONSTANTS.matching_selectors(name)]
    for name in sorted(constants, key=len):
        gin.constant(name, None)
    return sorted([*unknown, *constants])


def _warn(message: str) -> None:
    print(f"distrl: {message}", file=sys.stderr)
