"""`distrl k8s`: its flags, and the config that it checks here for roles that will run in an image."""

import contextlib
import ctypes
import dataclasses
import importlib
import json
import os
import re
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from distrl.cli import flags, manifests
from distrl.cli.children import check_num_learners
from distrl.core.errors import ConfigError

if TYPE_CHECKING:
    from distrl.runtime.bindings import Resolved
    from distrl.runtime.gin_files import Statement

# A pod can wait minutes for a node and an image, and sees all of its node's cores whatever it has asked for.
CLUSTER_DEFAULTS = {"connect_timeout": 1800, "final_eval_timeout": 600, "linger": 300, "learner_threads": 2}
_ENV_WORKERS = 4
_LONGEST_NAME = 40  # Pod names add a role and an index, and must fit in 63 characters.
_LARGEST_CONFIG = 200_000  # `kubectl apply` copies an object into an annotation, which holds 256 KiB.


def define_flags(values: Any) -> None:
    absl_flags.DEFINE_string("image", None, "An image that holds distrl and your env. Required.", values)
    absl_flags.DEFINE_string("name", None, "Starts every object's name. Default: from the last gin file.", values)
    flags.define_count(values, "num_collectors", 1, "Collector pods.", least=1, most=100_000)
    flags.define_count(values, "num_learners", 1, "Learner pods, which divide the policies.", least=1, most=1000)
    flags.define_count(values, "num_shards", 1, "Replay servers.", least=1, most=100)
    flags.define_count(values, "num_gpus", 0, "NVIDIA GPUs for each learner.")
    absl_flags.DEFINE_string("volume_size", "10Gi", "Of each volume: every learner's and shard's, and eval's.", values)


def render(values: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]*", values.image or "", re.ASCII):
        given = f"is {values.image!r}" if values.image else "is missing"
        raise ConfigError(f"--image {given}. Name one that the cluster can pull, such as --image=example.com/distrl:1.")
    if not re.fullmatch(r"[1-9][0-9]*[MGT]i?", values.volume_size):
        raise ConfigError(f"--volume_size is {values.volume_size!r}. Write it like 500Mi or 10Gi.")
    name = _name(values.name, values.gin_file)
    with _stdout_to_stderr():
        config = _checked_config(values.gin_file, flags.bindings(values), values.num_learners)
    if (size := len(json.dumps(config.text()))) > _LARGEST_CONFIG:
        raise ConfigError(f"The config has {size:,} bytes, and {_LARGEST_CONFIG:,} fit. Keep data in the image.")

    def number(parameter: str, otherwise: float) -> float:
        value = _value(config, f"Runtime.{parameter}")
        return value if isinstance(value, int | float) else otherwise

    run = manifests.Run(
        name=name,
        image=values.image,
        config=config.text(),
        num_collectors=values.num_collectors,
        num_learners=values.num_learners,
        num_shards=values.num_shards,
        num_gpus=values.num_gpus,
        volume_size=values.volume_size,
        learner_cores=int(number("learner_threads", CLUSTER_DEFAULTS["learner_threads"])),
        env_cores=int(number("env_workers", _ENV_WORKERS)) if _has_workers(config) else 1,
        connect_timeout=number("connect_timeout", CLUSTER_DEFAULTS["connect_timeout"]),
    )
    return manifests.to_yaml(manifests.manifests(run))


def _name(given: str | None, gin_files: Sequence[str]) -> str:
    if given is None:
        stem = Path(gin_files[-1]).stem.lower() if gin_files else ""
        words = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")
        return (words if words[:1].isalpha() else f"run-{words}")[:_LONGEST_NAME].rstrip("-")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", given) or len(given) > _LONGEST_NAME:
        rule = f"up to {_LONGEST_NAME} lower-case letters, digits and inner hyphens, starting with a letter"
        raise ConfigError(f"--name is {given!r}. Kubernetes needs {rule}, such as --name=ppo-2.")
    return given


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What an env prints, from Python or from C, must not end up among the manifests."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _value(config: "Resolved", key: str) -> Any:
    return config.bindings[key].value if key in config.bindings else None


def _has_workers(config: "Resolved") -> bool:
    return bool(_value(config, "Experiment.vectorization") == "subprocess")


def _checked_config(files: Sequence[str], bindings: Sequence[str], num_learners: int) -> "Resolved":
    from distrl.runtime.bindings import values_in
    from distrl.runtime.config import bind, read_config
    from distrl.runtime.gin_files import Binding, Macro, Reference, read_statements

    statements = read_statements(files, bindings)
    absent = _stand_in_for_modules(statements)
    trusted = _stand_in_for_names(statements) if absent else []
    config = read_config(files, bindings)
    defaults = CLUSTER_DEFAULTS | ({"env_workers": _ENV_WORKERS} if _has_workers(config) else {})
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
    from distrl.runtime.config import bind, make_plan

    bind(config)
    try:
        plan = make_plan(config)
    except Exception as error:
        # An env that fails in its own way may only lack the image's files or devices.
        if isinstance(error, ConfigError) and not _lacks_a_module(error):
            raise
        unchecked = "the env and --num_learners are" if num_learners > 1 else "the env is"
        _warn(f"{unchecked} not checked until the pods start, since the env cannot be made here: {error}")
    else:
        check_num_learners(num_learners, plan.trained)


def _lacks_a_module(error: BaseException | None) -> bool:
    from gymnasium.error import DependencyNotInstalled

    while error and not isinstance(error, ImportError | DependencyNotInstalled):
        error = error.__context__
    return error is not None


def _stand_in_for_modules(statements: Sequence["Statement"]) -> list[str]:
    """Puts an empty module in the place of each that the config imports and only the image has."""
    from distrl.runtime.gin_files import Import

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

    from distrl.runtime.bindings import values_in
    from distrl.runtime.gin_files import Binding, Macro, Reference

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
