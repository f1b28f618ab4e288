"""Takes one reset and one step before a run starts, so that an env of the wrong form is refused at once."""

import bdb
import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import MASK_KEY
from distrl.envs.batch import SyncEnvs
from distrl.envs.spaces import EnvError, NotFinite
from distrl.envs.wrappers.layers import can_patch, is_pool, layers_of
from distrl.system.notices import Topic

OLD_GYM = (
    "That is the old gym API. Port it to gymnasium's, where reset(self, *, seed=None, options=None) returns "
    "(observation, info), and step() returns (observation, reward, terminated, truncated, info)."
)

log = logging.getLogger(__name__)


def check_first_step(env: Any, batch: SyncEnvs) -> None:
    """Resets and steps an env, and raises `ConfigError` if its form is wrong. `batch` holds `env` alone."""
    layers = layers_of(env)
    results: dict[str, Any] = {}
    outermost: dict[str, Any] = {}
    with _recording_results(layers[0], results), _recording_results(env, outermost):
        try:
            tick = batch.reset([0])
            actions = {agent: legal_actions(batch.spaces[agent], x.observation) for agent, x in tick.agents.items()}
            results["stepping"] = True
            batch.step(actions)
        except Exception as error:
            cause = _sign_of_old_api(layers, results)
            if cause:
                raise ConfigError(f"The env's {cause}. {OLD_GYM}") from None
            if isinstance(error, EnvError) and not isinstance(error, NotFinite):
                raise ConfigError(str(error)) from None
            # An env may refuse an action that its policy would never take. A broken one fails again in the run.
            if isinstance(error, bdb.BdbQuit) or ("stepping" not in results and not isinstance(error, NotFinite)):
                raise
    info = getattr(env, "infos", None) if batch.takes_turns else outermost.get("reset", (None, None))[1]
    _check_mask(env, batch.spaces.values(), info)


def check_vector_env(env: Any, spaces: Spaces) -> None:
    """Resets a vector env, and refuses it if it has an action mask that policies would not see."""
    if not is_pool(env.unwrapped):
        _check_mask(env, [spaces], env.reset(seed=0)[1])


@contextlib.contextmanager
def _recording_results(env: Any, results: dict[str, Any]) -> Iterator[None]:
    """Puts what an env's `reset` and `step` return into `results`.

    A wrapper that cannot unpack the old API's results raises an error that does not show the cause.
    """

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


def _sign_of_old_api(layers: list[Any], results: dict[str, Any]) -> str | None:
    """Returns how the env follows the old gym API, as a phrase, or None if it does not."""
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


def legal_actions(spaces: Spaces, observation: Nest, noise: Callable[[Any], np.ndarray] = np.zeros) -> Nest:
    """Returns an action for each env: the legal choice with the most noise, and the number nearest to the noise."""
    size, leaves = len(nests.leaves(observation)[0]), []
    mask = observation.get(MASK_KEY) if isinstance(observation, dict) else None
    scores = noise((size, sum(spec.choices.sum() for spec in nests.leaves(spaces.action) if spec.categorical)))
    if mask is not None:
        allowed = np.hstack([x.reshape(size, -1) for x in nests.leaves(mask)])
        if allowed.size == scores.size:
            scores[allowed <= 0] = -np.inf
    for spec in nests.leaves(spaces.action):
        value = noise((size, *spec.shape)).clip(spec.low, spec.high)
        if spec.categorical:
            *parts, scores = np.split(scores, np.cumsum(spec.choices), 1)
            value = spec.low + np.stack([part.argmax(1) for part in parts], 1).reshape(value.shape)
        leaves.append(np.asarray(value, spec.dtype))
    return nests.unflatten(spaces.action, leaves)


def _check_mask(env: Any, spaces: Iterable[Spaces], info: Any) -> None:
    """Refuses an action mask that policies would not see, unless the env ignores an illegal action."""
    infos = info if isinstance(info, list | tuple) else []  # One for each env.
    if isinstance(info, Mapping):  # One, or one for each agent.
        infos = [info, *info.values()]
    if not any(isinstance(one, Mapping) and MASK_KEY in one for one in infos):
        return
    blind = [one for one in spaces if not (isinstance(one.observation, dict) and MASK_KEY in one.observation)]
    if not any(spec.categorical for one in blind for spec in nests.leaves(one.action)):
        return
    fix = "Add MaskFromInfo to Experiment.wrappers"
    if isinstance(env, gymnasium.vector.VectorEnv):
        fix = f"Put it in a Dict observation under {MASK_KEY!r}, as MaskFromInfo does for a single env"
    if not _ignores_illegal_actions(env):
        raise ConfigError(
            f"The env's info has an {MASK_KEY}, but policies obey one only in the observation, so they would take "
            f"illegal actions. {fix}. If such actions are part of the task, take the mask out of info."
        )
    log.info(f"the env's info has an {MASK_KEY}, which can speed up learning. {fix}.", extra={"topic": Topic.ABOUT_ENV})


def _ignores_illegal_actions(env: Any) -> bool:
    """Whether an illegal first action changes nothing and earns nothing, as in Taxi."""
    with contextlib.suppress(Exception):
        observation, info = env.reset(seed=0)
        before, mask = copy.deepcopy(observation), np.asarray(info[MASK_KEY], bool)
        space = getattr(env, "single_action_space", env.action_space)
        after, reward, terminated, truncated, _ = env.step(space.start + mask.argmin(-1))
        has_effect = np.any([mask.all(-1), np.greater(reward, 0), terminated, truncated])
        return not has_effect and all(map(np.array_equal, nests.leaves(before), nests.leaves(after)))
    return False
