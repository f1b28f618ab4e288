"""The few wrappers that gymnasium lacks."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from distrl.core.types import MASK_KEY
from distrl.envs.spaces import EnvError, check_value


class SelectObservation(gymnasium.ObservationWrapper):
    """Keeps the given entries of a Box observation."""

    def __init__(self, env: gymnasium.Env, indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._indices = list(indices)
        self.observation_space = spaces.Box(space.low[self._indices], space.high[self._indices], dtype=space.dtype)

    def observation(self, observation: Any) -> Any:
        return np.asarray(observation)[self._indices]


class MaskFromInfo(gymnasium.Wrapper):
    """Moves `info["action_mask"]`, as Taxi gives it, to where policies look: a Dict observation's `action_mask`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        mask = spaces.MultiBinary(spaces.flatdim(env.action_space))
        self.observation_space = spaces.Dict({"observation": env.observation_space, MASK_KEY: mask})

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return self._with_mask(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._with_mask(observation, info), *outcome, info

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        if MASK_KEY not in info:
            raise EnvError(f"MaskFromInfo needs info[{MASK_KEY!r}] from every reset and step, and the env gave none.")
        return {"observation": observation, MASK_KEY: np.hstack(info[MASK_KEY]).astype(np.int8)}


class SpaceCheck(gymnasium.Wrapper):
    """Raises `EnvError` for any observation or action that is not in its space."""

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        check_value(self.observation_space, result[0], "observation")
        return result

    def step(self, action: Any) -> Any:
        check_value(self.action_space, action, "action")
        result = self.env.step(action)
        check_value(self.observation_space, result[0], "observation")
        return result


# These leave observations alone, so a frame stack inside them is still one. A subclass with its own `step` may not.
_KEEP_OBSERVATIONS: tuple[Any, ...] = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    SpaceCheck,
)


def stacks_frames(env: gymnasium.Env) -> bool:
    """Whether each observation is the one before it, shifted by a frame, and starts as copies of the first frame."""
    while isinstance(env, _KEEP_OBSERVATIONS) and any(type(env).step is kind.step for kind in _KEEP_OBSERVATIONS):
        env = env.env
    return type(env) is wrappers.FrameStackObservation and env.padding_type == "reset"
