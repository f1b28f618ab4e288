"""Puts `Experiment.wrappers` around an env, and says what was wrong if an env or a wrapper cannot be made."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium

from distrl.core.errors import ConfigError, missing_module
from distrl.envs.multi_agent.wrappers import PerAgent, per_turn
from distrl.envs.wrappers.layers import is_parallel, is_turn_based, is_vector, layers_of, protect_kept_observations

_BAD_ARGUMENTS = (gymnasium.error.Error, TypeError, ValueError, LookupError, AssertionError)
_NOT_THE_USERS = ("distrl", "gymnasium", "gin", "contextlib", "importlib", "numpy", "ale_py")


def wrap(wrappers: Sequence[Callable], env: Any) -> Any:
    """Returns the env inside the wrappers."""
    return wrapped_layers(wrappers, env)[-1]


def wrapped_layers(wrappers: Sequence[Callable], env: Any) -> list[Any]:
    """Applies the wrappers, and returns the env and each layer around it, innermost first."""
    layers = layers_of(env)
    for wrapper in wrappers:
        env = _wrapped(wrapper, env)
        layers += [layer for layer in layers_of(env) if not any(layer is known for known in layers)]
        layers += [env] * (layers[-1] is not env)  # A function may also take wrappers off.
    protect_kept_observations(layers)
    return layers


def _wrapped(wrapper: Any, env: Any) -> Any:
    """Applies one wrapper: to the env, or to each agent of a PettingZoo env."""
    kind = getattr(wrapper, "func", wrapper)
    name = getattr(kind, "__name__", repr(kind))
    is_for_one = isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)
    if is_for_one and is_vector(env):
        raise ConfigError(
            f"The wrapper {name} is for one env, and this is a vector env. Apply it to each env inside your factory, "
            "or use one from gymnasium.wrappers.vector."
        )
    if is_for_one and not isinstance(env, gymnasium.Env):
        if not (is_parallel(env) or is_turn_based(env)) or issubclass(kind, gymnasium.wrappers.AtariPreprocessing):
            raise ConfigError(
                f"The wrapper {name} is for gymnasium envs, and cannot be applied to each agent of this PettingZoo "
                "env. Take it out of Experiment.wrappers, or use a wrapper that takes a parallel env and returns one."
            )
        wrapper = functools.partial(PerAgent if is_parallel(env) else per_turn, wrapper=wrapper)
    with as_config_error(f"The wrapper {name}", "could not be applied", "it does not fit this env's spaces"):
        return wrapper(env)


@contextlib.contextmanager
def as_config_error(what: str, failed: str, usual_cause: str = "") -> Iterator[None]:
    """Turns the errors that wrong arguments cause into `ConfigError`. One from the user's code keeps its traceback."""
    try:
        yield
    except ConfigError:
        raise
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_module(what, error) from None
    except _BAD_ARGUMENTS as error:
        cause = _first_line(error) if str(error) or not usual_cause else usual_cause
        raise ConfigError(f"{what} {failed}: {cause}") from _in_users_code(error)


def _first_line(error: Exception) -> str:
    line = str(error).split("\n")[0]
    return line if line and not isinstance(error, LookupError) else f"{type(error).__name__} {line}".strip()


def _in_users_code(error: BaseException | None) -> BaseException | None:
    """Returns the first error in the chain that passed through the user's code, or None.

    `gymnasium.make` raises an error of its own in place of the constructor's.
    """
    while error:
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(module.partition(".")[0] not in _NOT_THE_USERS for module in modules):
            return error
        error = error.__cause__ or error.__context__
    return None
