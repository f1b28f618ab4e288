"""Makes envs that take and return torch tensors into gymnasium envs of NumPy arrays, which is all that distrl steps."""

import abc
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.tensors import device_of, loaded_torch, to_numpy, to_tensors
from distrl.envs.spaces import EnvError
from distrl.envs.wrappers.layers import declared_limit, inner_envs, is_pool, is_vector, layers_of

POLICY_GROUP, CRITIC_GROUP = "policy", "critic"  # Keys of an observation, as in RSL-RL. No actor gets the second.


def with_arrays(env: Any) -> Any:
    """Returns the env as one of NumPy arrays. One that has no tensors behaves as before."""
    if not loaded_torch():
        return env
    if all(hasattr(env, name) for name in ("get_observations", "step", "num_envs", "num_actions")):
        return _RslRlEnv(env)
    if _has_batched_spaces(layers_of(env)[0]):
        return _IsaacLabEnv(env)
    for stack in [*map(layers_of, inner_envs(env)), layers_of(env)]:
        convert_tensors(stack)
    return env


def _has_batched_spaces(env: Any) -> bool:
    """Whether a `gymnasium.Env` is a batch of envs all the same, as Isaac Lab's are."""
    if not isinstance(env, gymnasium.Env) or is_vector(env) or not hasattr(env, "num_envs"):
        return False
    return getattr(env, "single_action_space", env.action_space) != env.action_space


def convert_tensors(layers: Sequence[Any]) -> None:
    """Has each gymnasium layer that returns tensors get its actions as tensors, and the outermost return arrays."""
    for layer in layers if loaded_torch() else ():
        if isinstance(layer, gymnasium.Env | VectorEnv) and not is_pool(layer):
            reset = layer._distrl_tensors = _Reset(layer.reset, is_outermost=layer is layers[-1])  # type: ignore[union-attr]
            layer.reset, layer.step = reset, _Step(layer.step, reset)  # type: ignore[method-assign]


def has_tensors(env: Any) -> bool:
    """Whether an env has tensors beneath its arrays. Of a gymnasium env, that is known after its first reset."""
    layers = layers_of(env)
    resets = [getattr(layer, "__dict__", {}).get("_distrl_tensors") for layer in layers]
    return isinstance(layers[0], Simulator) or any(reset and reset.device is not None for reset in resets)


class _Reset:
    """Takes the place of a layer's `reset`, and sees from the observation whether it has tensors, and where."""

    def __init__(self, method: Callable[..., Any], is_outermost: bool) -> None:
        self.__wrapped__, self.is_outermost = method, is_outermost
        self.device: Any = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__(*arguments, **keywords)
        self.device = device_of(result[:1] if isinstance(result, tuple) else result)
        return to_numpy(result) if self.is_outermost and self.device is not None else result


class _Step:
    """Takes the place of a layer's `step`, and converts if its reset has returned tensors."""

    def __init__(self, method: Callable[..., Any], reset: _Reset) -> None:
        self.__wrapped__, self._reset = method, reset

    def __call__(self, action: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._reset.device is None:
            return self.__wrapped__(action, *arguments, **keywords)
        with loaded_torch().no_grad():  # Otherwise the state of a learned simulator would hold its whole past.
            result = self.__wrapped__(to_tensors(action, self._reset.device), *arguments, **keywords)
        return to_numpy(result) if self._reset.is_outermost else result


class Simulator(VectorEnv, abc.ABC):
    """Presents a batched simulator of tensors as a gymnasium vector env.

    Attributes:
        layers: The simulator and its own wrappers, innermost first.
        mid_episode: Which envs the latest reset has left in the middle of an episode.
    """

    def __init__(self, env: Any, layers: list[Any]) -> None:
        self._env, self.layers = env, layers
        self.num_envs = int(self._attribute("num_envs"))
        self.max_episode_length = np.max(to_numpy(self._attribute("max_episode_length", 0)))
        self.mid_episode = self._in_progress = np.zeros(self.num_envs, bool)
        self._observation: Nest = None
        self._device: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise ConfigError("The simulator does not reset an env whose episode ends. Add a wrapper that does.")
        with loaded_torch().no_grad():
            observation = self._reset(seed)
        self._device = self._attribute("device", device_of(observation))
        self._observation = to_numpy(observation)
        # Some simulators start episodes at random steps, so that they do not all end together.
        steps = to_numpy(self._attribute("episode_length_buf", 0))
        self.mid_episode = self._in_progress | (np.ravel(steps) > 0)
        return self._observation, {}

    def step(self, actions: Nest) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        with loaded_torch().no_grad():
            result = self._env.step(to_tensors(actions, self._device))
        observation, reward, terminated, truncated, info = self._as_gymnasium(to_numpy(result))
        ended = terminated | truncated
        finals = info.pop("final_obs", None)
        if finals is not None and ended.any():
            info |= {"final_obs": self._each_final(finals, ended), "_final_obs": ended}
        if isinstance(log := info.get("log"), dict):
            info["log"] = {name: _mean(value) for name, value in log.items()}
        self._observation, self._in_progress = observation, ~ended
        return observation, np.ravel(reward), terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> Nest:
        """Returns the envs' observations. If it could reset them first, it clears `_in_progress`."""

    @abc.abstractmethod
    def _as_gymnasium(self, result: Sequence[Any]) -> tuple[Nest, Any, np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns gymnasium's five results of a step, given the simulator's own as arrays."""

    def _set_spaces(self, observation: spaces.Space | None, action: spaces.Space) -> None:
        """Takes one env's spaces. Without one for the observation, it resets to see what that holds."""
        self.single_observation_space = _space_of(self.reset()[0]) if observation is None else observation
        self.single_action_space = action
        self.action_space = batch_space(action, self.num_envs)

    @functools.cached_property
    def observation_space(self) -> spaces.Space:  # type: ignore[override]
        """The space of the whole batch. Only wrappers ask, and the bounds of thousands of images take gigabytes."""
        return batch_space(self.single_observation_space, self.num_envs)

    def _attribute(self, name: str, default: Any = None) -> Any:
        """Returns the value of an attribute in the outermost layer that has one."""
        values = (getattr(layer, name, None) for layer in reversed(self.layers))
        return next((value for value in values if value is not None), default)

    def _each_final(self, finals: Nest, ended: np.ndarray) -> np.ndarray:
        """Returns each ended env's final observation, as gymnasium lists them. A missing group is the one before."""
        if isinstance(finals, np.ndarray) and finals.dtype == object:
            return finals
        if isinstance(self._observation, dict):
            finals = self._observation | (finals if isinstance(finals, dict) else {POLICY_GROUP: finals})
        each = np.full(self.num_envs, None)
        for env in ended.nonzero()[0]:
            each[env] = nests.take(finals, env)
        return each


class _IsaacLabEnv(Simulator):
    """A `gymnasium.Env` whose spaces and results have a batch axis."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, layers_of(env))
        bare = self.layers[0]
        usual_mode = AutoresetMode.SAME_STEP if hasattr(bare, "episode_length_buf") else None
        self.metadata = {"autoreset_mode": env.metadata.get("autoreset_mode", usual_mode)}
        self._is_finite = getattr(self._attribute("cfg"), "is_finite_horizon", False)
        is_declared = env.observation_space is bare.observation_space  # A wrapper changes only the batch's.
        action = self._attribute("single_action_space")
        if isinstance(box := env.action_space, spaces.Box) and box is not bare.action_space:
            action = spaces.Box(box.low[0], box.high[0], dtype=box.low.dtype.type)
        self._set_spaces(self._attribute("single_observation_space") if is_declared else None, action)

    def _reset(self, seed: int | None) -> Nest:
        self._in_progress = np.zeros(self.num_envs, bool)
        return self._env.reset(seed=seed)[0]

    def _as_gymnasium(self, result: Sequence[Any]) -> tuple[Nest, Any, np.ndarray, np.ndarray, dict[str, Any]]:
        observation, reward, terminated, truncated, info = result
        terminated, truncated = _flags(terminated), _flags(truncated)
        # In a task with a finite horizon, nothing follows the time limit.
        return observation, reward, terminated | truncated if self._is_finite else terminated, truncated, info


class _RslRlEnv(Simulator):
    """An env with RSL-RL's interface. It has no spaces, resets each env as its episode ends, and may lack `reset`.

    The critic's own observation is one of several groups since RSL-RL 3. In version 2 it was among the extras, and in
    version 1 a result of its own.
    """

    def __init__(self, env: Any) -> None:
        bare = getattr(env, "unwrapped", env)
        super().__init__(env, [env] if bare is env else [bare, env])
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        if not (hasattr(env, "reset") or declared_limit(self)):
            raise ConfigError("The env has no reset() and no max_episode_length, so eval might never end. Add either.")
        # Not the bounds of the env beneath: Isaac Lab's wrapper writes its `clip_actions` there, which is no scale.
        unbounded = spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
        self._set_spaces(None, getattr(env, "single_action_space", unbounded))

    def _reset(self, seed: int | None) -> Nest:
        if hasattr(self._env, "reset"):
            takes_seed = "seed" in inspect.signature(self._env.reset).parameters
            with contextlib.suppress(NotImplementedError):
                self._env.reset(**{"seed": seed} if takes_seed else {})
                self._in_progress = np.zeros(self.num_envs, bool)
        observation = self._env.get_observations()
        if isinstance(observation, tuple):
            return _grouped(observation[0], _critic_in(observation[1]))
        has_privileged = hasattr(self._env, "get_privileged_observations")
        return _grouped(observation, self._env.get_privileged_observations() if has_privileged else None)

    def _as_gymnasium(self, result: Sequence[Any]) -> tuple[Nest, Any, np.ndarray, np.ndarray, dict[str, Any]]:
        if len(result) not in (4, 5) or not isinstance(result[-1], dict):
            raise EnvError("An env with get_observations() must return (observations, rewards, dones, extras).")
        observation, *privileged, reward, dones, extras = result
        observation = _grouped(observation, privileged[0] if privileged else _critic_in(extras))
        dones = _flags(dones)
        timed_out = dones & _flags(extras.get("time_outs", False))  # Some envs update it only when an episode ends.
        return observation, reward, dones & ~timed_out, timed_out, extras


def _critic_in(extras: Any) -> Any:
    return extras.get("observations", {}).get(CRITIC_GROUP)


def _grouped(observation: Any, critic: Any) -> Nest:
    """Returns an observation with the critic's own beside it, if that came apart."""
    if critic is None or isinstance(observation, Mapping):
        return observation
    return {POLICY_GROUP: observation, CRITIC_GROUP: critic}


def _flags(values: Any) -> np.ndarray:
    return np.ravel(values).astype(bool)


def _mean(value: Any) -> Any:
    """Returns the mean of an entry of `extras["log"]`, which can have a value for each env that has just ended."""
    if not isinstance(value, np.ndarray):
        return value
    return value.mean() if value.size else math.nan


def _space_of(batch: Nest) -> spaces.Space:
    """Returns the widest space of one env's part of a batch of observations."""
    if isinstance(batch, dict):
        return spaces.Dict({key: _space_of(part) for key, part in batch.items()})
    if not isinstance(batch, np.ndarray):
        raise ConfigError(f"The env's observation has a {type(batch).__name__}. Return tensors, or dicts of them.")
    if batch.dtype == bool:
        return spaces.MultiBinary(batch.shape[1:] or 1)
    if batch.dtype == np.uint8:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, batch.shape[1:])
