"""Inspects and patches an env's layers: the env itself, the factory's wrappers, and `Experiment.wrappers`.

Methods are replaced on the instance. A new layer would hide the env from a wrapper that reads `self.env.x`.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.tensors import is_tensor

_HOLD_OBSERVATIONS = (wrappers.FrameStackObservation, wrappers.DelayObservation, wrappers.MaxAndSkipObservation)
# What gymnasium, PettingZoo, MiniGrid, Isaac Lab, EnvPool and the ALE call the most steps of an episode.
_LIMITS = ("max_episode_steps", "_max_episode_steps", "max_cycles", "max_steps", "max_episode_length")
_LIMITS_IN_ARGUMENTS = ("max_episode_steps", "max_num_frames_per_episode")
_NO_LIMIT = 10**8  # A number this large stands for "never".


def layers_of(env: Any) -> list[Any]:
    """Returns the env and what it wraps, innermost first."""
    inner = vars(env).get("env") if hasattr(env, "__dict__") else None
    is_wrapper = isinstance(env, gymnasium.Wrapper | VectorWrapper) or (is_parallel(env) and inner is not None)
    return [*layers_of(inner), env] if is_wrapper and hasattr(inner, "step") else [env]


def is_parallel(env: Any) -> bool:
    """Whether an env has PettingZoo's parallel API, whose spaces are functions. PettingZoo need not be installed."""
    return callable(getattr(env, "observation_space", None)) and not is_turn_based(env)


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def is_vector(env: Any) -> bool:
    return isinstance(env, gymnasium.vector.VectorEnv) or is_pool(env)


def is_pool(env: Any) -> bool:
    """Whether an env is one of EnvPool's."""
    return hasattr(type(env), "async_reset") and hasattr(type(env), "recv")


def inner_envs(env: Any) -> list[Any]:
    """Returns the envs of a vector env, if they are in this process."""
    vector = layers_of(env)[0]
    return vector.envs if isinstance(vector, SyncVectorEnv) else []


def has_remote(env: Any, name: str) -> bool:
    """Whether a vector env's envs are in other processes, and have such an attribute under their wrappers."""
    vector = layers_of(env)[0]
    return isinstance(vector, AsyncVectorEnv) and all(vector.call("has_wrapper_attr", name))


def can_patch(env: Any) -> bool:
    """Whether a layer is one env whose `reset` and `step` can be replaced."""
    is_one = isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv)  # A pool is both.
    return hasattr(env, "__dict__") and (is_one or is_parallel(env))


def kind_of(layer: Any) -> type:
    """Returns the class of the wrapper that does a layer's work, without the subclass that gin adds."""
    kind = type(getattr(layer, "sample_wrapper", layer))
    while kind.__base__ and (kind.__name__, kind.__module__) == (kind.__base__.__name__, kind.__base__.__module__):
        kind = kind.__base__
    return kind


def is_stock(layer: Any) -> bool:
    """Whether a layer is gymnasium's, the ALE's or distrl's, so that what it does is known."""
    kind = kind_of(layer)
    return kind.__module__.startswith(("gymnasium.", "ale_py.", "distrl.envs."))


class _Copying:
    """Takes the place of `reset` or `step`, and copies the observation.

    It is a class and not a closure, so that a copy of the env steps itself.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__(*arguments, **keywords)
        return (_copied(result[0]), *result[1:]) if isinstance(result, tuple) and result else result


def _copied(observation: Any) -> Any:
    if isinstance(observation, np.ndarray):
        return observation.copy()
    if is_tensor(observation):
        return observation.clone()
    if type(observation) is dict:
        return {key: _copied(part) for key, part in observation.items()}
    if type(observation) in (tuple, list):
        return type(observation)(map(_copied, observation))
    return copy.deepcopy(observation) if isinstance(observation, dict | tuple) else observation


def copy_observations(env: Any) -> None:
    """Makes a layer return a copy of each observation."""
    if can_patch(env) and not isinstance(env.step, _Copying):
        env.reset, env.step = _Copying(env.reset), _Copying(env.step)


def share_an_array(one: Any, other: Any) -> bool:
    """Whether two envs' observations share memory, as when the array belongs to their class."""
    arrays = [[leaf for _, leaf in nests.named_leaves(x) if isinstance(leaf, np.ndarray)] for x in (one, other)]
    return any(map(np.may_share_memory, *arrays))


def protect_kept_observations(layers: Sequence[Any]) -> None:
    """Copies observations beneath any wrapper that may keep one, since the env may reuse its array."""
    for inner, outer in itertools.pairwise(layers):
        if issubclass(kind_of(outer), _HOLD_OBSERVATIONS) or not is_stock(outer):
            copy_observations(inner)


def ignore_lost_lives(layers: Sequence[Any]) -> None:
    """Turns off the wrappers that end an episode at each lost life. Call it before anything else is patched."""
    for layer in layers[1:]:
        if vars(layer).get("terminal_on_life_loss"):
            layer.terminal_on_life_loss = False
        elif "was_real_done" in vars(layer) or "episodiclife" in type(layer).__name__.lower():
            layer.reset = MethodType(gymnasium.Wrapper.reset, layer)
            layer.step = MethodType(gymnasium.Wrapper.step, layer)
    if has_remote(layers[0], "terminal_on_life_loss"):
        layers[0].call("set_wrapper_attr", "terminal_on_life_loss", False)


def declared_limit(env: Any) -> int:
    """Returns the most steps that an env says an episode can take, or 0."""
    layers = layers_of(env)
    found: list[Any] = [*map(declared_limit, inner_envs(env))]
    for layer in (*layers, getattr(env, "unwrapped", None)):
        spec = getattr(layer, "spec", None)
        arguments = layer.config if is_pool(layer) else getattr(spec, "kwargs", None) or {}
        found += [getattr(holder, name, None) for holder in (layer, spec) for name in _LIMITS]
        found += [arguments.get(name) for name in _LIMITS_IN_ARGUMENTS]
    if has_remote(env, "_max_episode_steps"):
        found += layers[0].get_attr("_max_episode_steps")
    most = max((int(one) for one in found if isinstance(one, int | float | np.number) and one < _NO_LIMIT), default=0)
    return most * len(env.possible_agents) if is_turn_based(env) else most  # It may count rounds.


def refuse_running_statistics(layers: Sequence[Any]) -> None:
    """Refuses a wrapper that normalises observations by statistics that it keeps updating."""
    names = [
        kind_of(layer).__name__ for layer in layers if _updates_statistics(getattr(layer, "sample_wrapper", layer))
    ]
    if has_remote(layers[0], "obs_rms") and (
        not has_remote(layers[0], "update_running_mean") or any(layers[0].get_attr("update_running_mean"))
    ):
        names.append("NormalizeObservation")
    if names:
        raise ConfigError(
            f"{names[0]} normalises the env's observations by running statistics, which are neither shared between "
            "envs nor saved with the policy. Remove it, and set normalize_observations = 'running' on the algorithm, "
            "as ppo.gin does. If its statistics are fixed, stop it from updating them, and say so by giving it the "
            "attribute update_running_mean = False. Only gymnasium's own wrapper stops because of that attribute."
        )


def _updates_statistics(layer: Any) -> bool:
    """Whether a layer has running statistics of the observations, and still updates them."""
    attributes = getattr(layer, "__dict__", {})
    changes_observations = isinstance(layer, gymnasium.ObservationWrapper | VectorObservationWrapper)
    has_statistics = changes_observations and any(isinstance(one, RunningMeanStd) for one in attributes.values())
    return (has_statistics or attributes.get("obs_rms") is not None) and getattr(layer, "update_running_mean", True)
