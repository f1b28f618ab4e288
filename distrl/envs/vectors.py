"""Envs that come as a batch already: gymnasium's vector envs, in any autoreset mode, and EnvPool's pools."""

import abc
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from distrl.core import nests, pulse
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import LAST
from distrl.envs.batch import AGENT, Envs, Tick, first_tick, next_tick
from distrl.envs.infos import vector_infos
from distrl.envs.layers import copy_observations
from distrl.envs.paced import AnyEnvs, Handover, PacedEnvs
from distrl.envs.spaces import EnvError, conform, stack, to_spaces
from distrl.envs.streams import seed_globals
from distrl.envs.tuples import has_paired_tuples, pays_each_agent

_FINAL_KEYS = ("final_obs", "final_observation")
_STOCK = (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv)
_SUSPECT_ENDS = 10

log = logging.getLogger(__name__)


def is_vector(env: Any) -> bool:
    return isinstance(env, gymnasium.vector.VectorEnv) or _is_pool(env)


def _is_pool(env: Any) -> bool:
    return hasattr(type(env), "async_reset") and hasattr(type(env), "recv")


def vector_batch(
    env: Any, remake: Callable[[int], Any], info_names: Iterable[str], max_steps: int | None = None
) -> AnyEnvs:
    """`remake` makes the env again from a seed, which is the only way to seed a pool."""
    if not hasattr(env, "single_observation_space"):
        raise ConfigError("The env's pool does not have gymnasium's API. Make it with envpool.make_gymnasium.")
    if _is_pool(env):
        if env.config["max_num_players"] > 1:
            raise ConfigError("The env's pool has several players in each env, and a vector env can have only one.")
        return PoolEnvs(env, remake, info_names, max_steps)
    if _is_pool(env.unwrapped) and env.unwrapped.is_async:
        raise ConfigError("Vector wrappers need every env in each step. Remove them, or the pool's batch_size.")
    if has_paired_tuples(env.single_observation_space, env.single_action_space) and pays_each_agent(env):
        raise ConfigError("The env has several agents, and a vector env can have only one.")
    if _mode(env) == "NextStep" and not max_steps:
        return NativeEnvs(env, info_names)
    if _mode(env) == "SameStep":
        # Gymnasium keeps the final observation as the env gave it, and then lets the reset write over it.
        for one in getattr(env.unwrapped, "envs", ()):
            copy_observations(one)
    return VectorEnvs(env, info_names, max_steps)


def _mode(env: Any) -> str:
    # The metadata is shared between instances, so the attribute is the better witness.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
    return str(gymnasium.vector.AutoresetMode(mode).value)


def _spaces(env: Any) -> dict[str, Spaces]:
    spaces = to_spaces(env.single_observation_space, env.single_action_space, max_items=1)
    if any(leaf.marks_padding for leaf in nests.leaves(spaces.observation)):
        raise ConfigError("A vector env cannot have a Sequence or a Graph in its observation. Use the plain env.")
    return {AGENT: spaces}


def _observed(spaces: dict[str, Spaces], observation: Nest, count: int) -> Nest:
    spec = spaces[AGENT].observation
    return nests.map_leaves(lambda leaf, values: conform(leaf, values, count, "observation"), spec, observation)


def _reset(env: Any, seeds: Sequence[int]) -> Any:
    seed_globals(seeds[0])
    return env.reset(seed=list(seeds) if isinstance(env.unwrapped, _STOCK) else seeds[0])[0]


def _refuse_hidden_resets(info: Any) -> None:
    if isinstance(info, Mapping) and any(key in info for key in _FINAL_KEYS):
        raise EnvError(
            "The vector env's info has a final observation, so it resets on the same step. Say so in its metadata: "
            "{'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}."
        )


class NativeEnvs(Envs):
    """A vector env that resets on the next step, as gymnasium's do by default. That is lockstep as it stands."""

    def __init__(self, env: gymnasium.vector.VectorEnv, info_names: Iterable[str] = ()) -> None:
        self.size, self.spaces = env.num_envs, _spaces(env)
        self._env, self._info_names = env, tuple(info_names)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seeds: Sequence[int]) -> Tick:
        self._ended = np.zeros(self.size, bool)
        return first_tick(_observed(self.spaces, _reset(self._env, seeds), self.size), self.size, self._info_names)

    def step(self, actions: dict[str, Nest]) -> Tick:
        observation, reward, terminated, truncated, info = self._env.step(actions[AGENT])
        tick = next_tick(self._ended, _observed(self.spaces, observation, self.size), reward, terminated, truncated)
        if info:
            _refuse_hidden_resets(info)
        if self._info_names:
            tick = tick._replace(info=vector_infos(self._info_names, info, ~self._ended))
        self._ended = tick.ended
        return tick

    def close(self) -> None:
        self._env.close()


class _Restarting(PacedEnvs):
    """An env whose next episode is there at once hands over twice, its last row and its first, before any steps on.

    One env of such a batch cannot be reset alone. So at `max_steps`, what follows counts as a new episode.
    """

    def __init__(self, env: Any, info_names: Iterable[str], max_steps: int | None) -> None:
        self.size, self.spaces = env.num_envs, _spaces(env)
        self._env, self._info_names, self._max_steps = env, tuple(info_names), max_steps
        self._actions = nests.map_leaves(
            lambda spec: np.zeros((self.size, *spec.shape), spec.dtype), self.spaces[AGENT].action
        )

    def start(self, seeds: Sequence[int]) -> None:
        self._steps = np.zeros(self.size, np.int64)
        self._is_resetting = np.ones(self.size, bool)
        self._firsts: Handover | None = None
        with pulse.during(pulse.STEP):
            self._begin(seeds)

    def receive(self) -> Handover:
        if self._firsts:
            handover, self._firsts = self._firsts, None
        else:
            with pulse.during(pulse.STEP):
                handover = self._stepped()
            self._waiting = handover.envs
        self._asked = handover.envs
        return handover

    def send(self, actions: dict[str, Nest]) -> None:
        nests.put(self._actions, self._asked, actions[AGENT])
        if not self._firsts:
            self._submit(nests.take(self._actions, self._waiting), self._waiting)

    def close(self) -> None:
        self._env.close()

    def _stepped(self) -> Handover:
        envs, observation, reward, terminated, truncated, info = self._fetch()
        was_reset = self._is_resetting[envs]
        tick = next_tick(was_reset, _observed(self.spaces, observation, len(envs)), reward, terminated, truncated)
        tick = tick._replace(info=vector_infos(self._info_names, info, ~was_reset))
        step = tick.agents[AGENT]
        following = nests.map_leaves(np.copy, step.observation) if self._max_steps or tick.ended.any() else None
        restarts = tick.ended & self._restart(tick, info, following)
        self._is_resetting[envs] = tick.ended & ~restarts
        self._steps[envs] += ~was_reset
        if self._max_steps:
            is_cut = ~tick.ended & (self._steps[envs] >= self._max_steps)
            step.step_type[is_cut], tick.ended[is_cut], restarts[is_cut] = LAST, True, True
        self._steps[envs[tick.ended]] = 0
        if restarts.any():
            first = first_tick(nests.take(following, restarts), int(restarts.sum()), self._info_names)
            self._firsts = Handover(envs[restarts], first)
        return Handover(envs, tick)

    def _restart(self, tick: Tick, info: Any, following: Nest) -> bool:
        """Whether the envs that have ended have begun again. If so, it puts the right observations in both places."""
        return False

    @abc.abstractmethod
    def _begin(self, seeds: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def _submit(self, actions: Nest, envs: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _fetch(self) -> tuple[Any, ...]:
        """Which envs, and then what their `step` returned."""


class VectorEnvs(_Restarting):
    _same_ends = 0.0

    def _begin(self, seeds: Sequence[int]) -> None:
        self._mode, never = _mode(self._env), np.zeros(self.size, bool)
        self._result: Any = (_reset(self._env, seeds), np.zeros(self.size), never, never, {})

    def _submit(self, actions: Nest, envs: np.ndarray) -> None:
        with pulse.during(pulse.STEP):
            self._result = self._env.step(actions)

    def _fetch(self) -> tuple[Any, ...]:
        return np.arange(self.size), *self._result

    def _restart(self, tick: Tick, info: Any, following: Nest) -> bool:
        if not tick.ended.any():
            return False
        if self._mode == "NextStep":
            _refuse_hidden_resets(info)
            return False
        if self._mode == "Disabled":
            first = self._env.reset(options={"reset_mask": tick.ended.copy()})[0]
            nests.put(following, tick.ended, nests.take(_observed(self.spaces, first, self.size), tick.ended))
            return True
        finals = self._finals(info, tick.ended)
        self._watch_for_overwriting(finals, nests.take(following, tick.ended))
        nests.put(tick.agents[AGENT].observation, tick.ended, finals)
        for name, column in vector_infos(self._info_names, info.get("final_info"), tick.ended).items():
            tick.info[name][tick.ended] = column[tick.ended]
        return True

    def _watch_for_overwriting(self, finals: Nest, firsts: Nest) -> None:
        """For envs in other processes, whose observations cannot be copied in time."""
        are_same = all(map(np.array_equal, nests.leaves(finals), nests.leaves(firsts)))
        self._same_ends = self._same_ends + 1 if are_same else -math.inf
        if self._same_ends == _SUSPECT_ENDS:
            log.warning(
                "each final observation of the vector env is the next episode's first. If its envs reuse an array, "
                "make them return a copy, or use the autoreset mode NEXT_STEP."
            )

    def _finals(self, info: Any, ended: np.ndarray) -> Nest:
        finals = next((info[key] for key in _FINAL_KEYS if key in info), None)
        if finals is None:
            raise EnvError("The vector env resets on the same step, so it must give info['final_obs'] when it does.")
        is_batched = isinstance(finals, dict)
        each = [nests.take(finals, env) if is_batched else finals[env] for env in ended.nonzero()[0].tolist()]
        return stack(self.spaces[AGENT].observation, each, "final observation")


class PoolEnvs(_Restarting):
    """A synchronous pool is one whose `batch_size` is all of its envs."""

    def __init__(
        self, pool: Any, remake: Callable[[int], Any], info_names: Iterable[str], max_steps: int | None
    ) -> None:
        super().__init__(pool, info_names, max_steps)
        self._remake = remake

    def _begin(self, seeds: Sequence[int]) -> None:
        self._env.close()
        self._env = self._remake(seeds[0] // 2)  # It adds each env's number, and the sum must fit in 31 bits.
        self._env.async_reset()

    def _submit(self, actions: Nest, envs: np.ndarray) -> None:
        self._env.send(actions, envs)

    def _fetch(self) -> tuple[Any, ...]:
        result = self._env.recv()
        return result[-1]["env_id"].copy(), *result
