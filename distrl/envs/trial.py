"""One reset and one step before a run starts, so that an env of the wrong form is refused at once."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.notices import Topic
from distrl.core.specs import Spaces
from distrl.core.types import MASK_KEY
from distrl.envs.batch import Envs
from distrl.envs.layers import can_patch, layers_of
from distrl.envs.spaces import EnvError, NotFinite

OLD_GYM = (
    "That is the old gym API. Port it to gymnasium's, where reset(self, *, seed=None, options=None) returns "
    "(observation, info), and step() returns (observation, reward, terminated, truncated, info)."
)

log = logging.getLogger(__name__)


def try_out(env: Any, batch: Envs) -> None:
    """`batch` holds `env` alone."""
    layers = layers_of(env)
    results: dict[str, Any] = {}
    with _noting(layers[0], results):
        try:
            tick = batch.reset([0])
            actions = {agent: _action(batch.spaces[agent], step.observation) for agent, step in tick.agents.items()}
            results["stepping"] = True
            batch.step(actions)
        except Exception as error:
            cause = _old_api(layers, results)
            if cause:
                raise ConfigError(f"The env's {cause}. {OLD_GYM}") from None
            if isinstance(error, EnvError) and not isinstance(error, NotFinite):
                raise ConfigError(str(error)) from None
            # An env may refuse an action that its policy would never take. A broken one fails again in the run.
            if "stepping" not in results and not isinstance(error, NotFinite):
                raise
    observations = [spaces.observation for spaces in batch.spaces.values()]
    first = (None, getattr(env, "infos", None)) if batch.takes_turns else results.get("reset")
    if _has_mask(first) and not any(isinstance(x, dict) and MASK_KEY in x for x in observations):
        _warn_of_unused_mask()


@contextlib.contextmanager
def _noting(env: Any, results: dict[str, Any]) -> Iterator[None]:
    """What the innermost env returns. A wrapper that cannot unpack it raises an error that says nothing."""

    def noted(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            results[name] = method(*arguments, **keywords)
            return results[name]

        return call

    names = ("reset", "step") if can_patch(env) else ()
    before = {name: vars(env)[name] for name in names if name in vars(env)}
    for name in names:
        setattr(env, name, noted(name, getattr(env, name)))
    try:
        yield
    finally:
        for name in names:
            delattr(env, name)
        for name, method in before.items():
            setattr(env, name, method)


def _old_api(layers: list[Any], results: dict[str, Any]) -> str | None:
    if "stepping" not in results:
        for layer in layers:
            for keyword in ("seed", "options") if layer is not layers[-1] else ("seed",):
                if "reset" not in results and not _takes(type(layer).reset, keyword):
                    return f"reset() takes no {keyword}"
    if "reset" in results and not (isinstance(results["reset"], tuple) and len(results["reset"]) == 2):
        return "reset() returns an observation without an info"
    if isinstance(results.get("step"), tuple | list) and len(results["step"]) == 4:
        return "step() returns four values, with one flag in place of terminated and truncated"
    return None


def _takes(method: Any, keyword: str) -> bool:
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(one.kind == one.VAR_KEYWORD for one in parameters.values())


def _action(spaces: Spaces, observation: Nest) -> Nest:
    """For a batch of one: the first choice that the mask allows, and the number nearest to zero."""
    mask = observation.get(MASK_KEY) if isinstance(observation, dict) else None
    allowed = np.zeros(0) if mask is None else np.concatenate([leaf.ravel() for leaf in nests.leaves(mask)])
    leaves = []
    for spec in nests.leaves(spaces.action):
        value = np.zeros(spec.shape).clip(spec.low, spec.high)
        if spec.categorical:
            *parts, allowed = np.split(allowed, np.cumsum(spec.choices))
            value = spec.low + np.reshape([np.argmax(part > 0) if len(part) else 0 for part in parts], spec.shape)
        leaves.append(np.asarray(value, spec.dtype)[None])
    return nests.unflatten(spaces.action, leaves)


def _has_mask(reset: Any) -> bool:
    info = reset[1] if isinstance(reset, tuple) and len(reset) == 2 else None
    return isinstance(info, Mapping) and any(isinstance(x, Mapping) and MASK_KEY in x for x in (info, *info.values()))


@functools.cache
def _warn_of_unused_mask() -> None:
    log.warning(
        f"the env's info has an {MASK_KEY}, but policies obey one only in the observation, so they will take illegal "
        "actions. Add MaskFromInfo to Experiment.wrappers.",
        extra={"topic": Topic.ABOUT_ENV},
    )
