"""Keeps an env's results right under its wrappers: those that the factory has added, and `Experiment.wrappers`.

Methods are replaced on the instance. A layer in between would hide the env from a wrapper that reads `self.env.x`.
"""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorWrapper

from distrl.core import nests
from distrl.core.notices import Topic
from distrl.envs.roster import is_parallel
from distrl.envs.team_state import TeamState
from distrl.envs.tuples import TupleAgents
from distrl.envs.wrappers import MaskFromInfo, SelectObservation

_KEEPERS = (wrappers.FrameStackObservation, wrappers.DelayObservation, wrappers.MaxAndSkipObservation)
_OURS = (MaskFromInfo, SelectObservation, TeamState, TupleAgents)
_STATISTICS = {
    "obs_rms": "normalize_observations = 'running' on the algorithm, as ppo.gin has it",
    "return_rms": "nothing in its place, since the algorithms scale rewards themselves",
}

log = logging.getLogger(__name__)


def layers_of(env: Any) -> list[Any]:
    """The env and what it wraps, innermost first."""
    inner = vars(env).get("env") if hasattr(env, "__dict__") else None
    is_wrapper = isinstance(env, gymnasium.Wrapper | VectorWrapper) or (is_parallel(env) and inner is not None)
    return [*layers_of(inner), env] if is_wrapper and hasattr(inner, "step") else [env]


def can_patch(env: Any) -> bool:
    is_one = isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv)  # A pool is both.
    return hasattr(env, "__dict__") and (is_one or is_parallel(env))


def kind_of(layer: Any) -> type:
    """The class of the wrapper that does a layer's work, without the subclass that gin adds."""
    kind = type(getattr(layer, "sample_wrapper", layer))
    while kind.__base__ and (kind.__name__, kind.__module__) == (kind.__base__.__name__, kind.__base__.__module__):
        kind = kind.__base__
    return kind


def is_stock(layer: Any) -> bool:
    """Whether what it does is known."""
    kind = kind_of(layer)
    return kind.__module__.startswith(("gymnasium.", "ale_py.")) or kind in _OURS


class _Copying:
    """A class and not a closure, so that a copy of the env steps itself."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__(*arguments, **keywords)
        return (_copied(result[0]), *result[1:]) if isinstance(result, tuple) and result else result


def _copied(observation: Any) -> Any:
    if isinstance(observation, np.ndarray):
        return observation.copy()
    if type(observation) is dict:
        return {key: _copied(part) for key, part in observation.items()}
    if type(observation) in (tuple, list):
        return type(observation)(map(_copied, observation))
    return copy.deepcopy(observation) if isinstance(observation, dict | tuple) else observation


def copy_observations(env: Any) -> None:
    if can_patch(env) and not isinstance(env.step, _Copying):
        env.reset, env.step = _Copying(env.reset), _Copying(env.step)


def share_an_array(one: Any, other: Any) -> bool:
    """Of the observations of two envs, as when the array belongs to their class."""
    arrays = [[leaf for _, leaf in nests.named_leaves(x) if isinstance(leaf, np.ndarray)] for x in (one, other)]
    return any(map(np.may_share_memory, *arrays))


def protect_kept_observations(layers: Sequence[Any]) -> None:
    """An env or a wrapper may write each observation into the same array, while one further out keeps the last."""
    for inner, outer in itertools.pairwise(layers):
        if issubclass(kind_of(outer), _KEEPERS) or not is_stock(outer):
            copy_observations(inner)


def play_whole_games(layers: Sequence[Any]) -> None:
    """Turns off the wrappers that end an episode at each lost life."""
    for inner, layer in itertools.pairwise(layers):
        if vars(layer).get("terminal_on_life_loss"):
            layer.terminal_on_life_loss = False
        elif "was_real_done" in vars(layer) or "episodiclife" in type(layer).__name__.lower():
            layer.reset, layer.step = inner.reset, inner.step


def warn_of_statistics(layers: Sequence[Any]) -> None:
    for layer in layers:
        attributes = vars(getattr(layer, "sample_wrapper", layer)) if hasattr(layer, "__dict__") else {}
        for name in attributes.keys() & _STATISTICS.keys():
            if attributes.get("_update_running_mean", True):
                _warn_once(kind_of(layer).__name__, _STATISTICS[name])


@functools.cache
def _warn_once(wrapper: str, instead: str) -> None:
    log.warning(
        f"the env is wrapped in {wrapper}, whose running statistics are neither shared between envs nor saved. Each "
        f"env, eval and a loaded policy would see other numbers. Remove it, and use {instead}.",
        extra={"topic": Topic.ABOUT_ENV},
    )
