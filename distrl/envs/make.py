"""Builds batches of envs from an `Experiment`."""

import functools
import importlib
from typing import Any

import gymnasium

from distrl.core.errors import ConfigError, did_you_mean, missing_module
from distrl.core.experiment import Experiment
from distrl.core.process import usable_cores
from distrl.envs.batch import Envs, NativeEnvs, PlainEnvs
from distrl.envs.workers import SubprocessEnvs
from distrl.envs.wrappers import SpaceCheck

# The modules that register well-known ids.
_HOMES = {"ALE/": "ale_py", "MiniGrid-": "minigrid"}
_BAD_ARGUMENTS = (gymnasium.error.Error, TypeError, ValueError, LookupError, AssertionError)


def make_envs(experiment: Experiment, size: int, workers: int | None = None, for_eval: bool = False) -> Envs:
    """Eval never uses a native vector env, which takes neither a time limit nor a seed for each env."""
    if experiment.vectorization == "native" and not for_eval:
        return _make_native(experiment, size)
    make_share = functools.partial(make_plain, experiment, for_eval=for_eval)
    if experiment.vectorization == "subprocess":
        return SubprocessEnvs(make_share, size, workers or usable_cores())
    return make_share(size)


def make_plain(experiment: Experiment, size: int, for_eval: bool = False) -> Envs:
    envs = [_wrapped(experiment, _make_one(experiment)) for _ in range(size)]
    if for_eval:
        envs = [gymnasium.wrappers.TimeLimit(env, experiment.eval_max_episode_steps) for env in envs]
    return PlainEnvs(envs)


def _first_line(error: Exception) -> str:
    line = str(error).split("\n")[0]
    return line if line and not isinstance(error, LookupError) else f"{type(error).__name__} {line}".strip()


def _wrapped(experiment: Experiment, env: gymnasium.Env) -> gymnasium.Env:
    for wrapper in experiment.wrappers:
        try:
            env = wrapper(env)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise missing_module(f"The wrapper {wrapper.__name__}", error) from None
        except _BAD_ARGUMENTS as error:
            cause = _first_line(error) if str(error) else "it does not fit this env's spaces"
            raise ConfigError(f"The wrapper {wrapper.__name__} could not be applied: {cause}") from None
    return SpaceCheck(env) if experiment.check_spaces else env


def _make_one(experiment: Experiment) -> gymnasium.Env:
    arguments = experiment.env_arguments or {}
    if callable(experiment.env):
        try:
            env = experiment.env(**arguments)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise missing_module("The env", error) from None
        except _BAD_ARGUMENTS as error:
            raise ConfigError(f"The env could not be made: {_first_line(error)}") from None
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(f"Experiment.env returned {type(env).__name__}, but must return a gymnasium.Env.")
        return env
    return _from_registry(gymnasium.make, str(experiment.env), **{"disable_env_checker": True, **arguments})


def _make_native(experiment: Experiment, size: int) -> Envs:
    way_out = "Set Experiment.vectorization to 'plain' or 'subprocess'."
    if not isinstance(experiment.env, str):
        raise ConfigError(f"Only a registered env can have a vector version. {way_out}")
    if experiment.wrappers or experiment.check_spaces:
        raise ConfigError(f"An env's vector version takes neither wrappers nor check_spaces. {way_out}")
    arguments = {"num_envs": size, "vectorization_mode": "vector_entry_point", **(experiment.env_arguments or {})}
    try:
        env = _from_registry(gymnasium.make_vec, experiment.env, **arguments)
    except ConfigError as error:
        raise ConfigError(f"{error} {way_out}") from None
    # The metadata is shared between instances, so the attribute is the better witness.
    mode = getattr(env, "autoreset_mode", env.metadata.get("autoreset_mode", "NextStep"))
    if getattr(mode, "value", mode) != "NextStep":
        raise ConfigError(f"The vector version of {experiment.env} resets by {mode}, not on the next step. {way_out}")
    return NativeEnvs(env)


def _from_registry(make: Any, name: str, /, **arguments: Any) -> Any:
    module, _, env_id = name.rpartition(":")
    module = module or next((home for prefix, home in _HOMES.items() if env_id.startswith(prefix)), "")
    try:
        if module:
            importlib.import_module(module)
        return make(env_id, **arguments)
    except gymnasium.error.UnregisteredEnv:
        hint = did_you_mean(env_id, gymnasium.registry) or " For an env of your own, write module:Id."
        raise ConfigError(f"No env is registered as {env_id!r}.{hint}") from None
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_module(f"The env {name!r}", error) from None
    except _BAD_ARGUMENTS as error:
        raise ConfigError(f"The env {name!r} could not be made: {_first_line(error)}") from None
