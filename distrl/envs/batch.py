"""Batches of envs that step together.

The step after an episode's last resets that env and ignores its action. That tick is the data contract's boundary
row, so a batch stays rectangular.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from distrl.core import pulse
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, LAST, MID, TimeStep
from distrl.envs.infos import no_infos, plain_infos
from distrl.envs.layers import copy_observations, share_an_array
from distrl.envs.padding import MaxItems
from distrl.envs.spaces import FLAG, REWARD, EnvError, conform, stack, to_spaces, unstack
from distrl.envs.streams import seed_globals
from distrl.envs.wrappers import stacks_frames

AGENT = "agent"  # The one agent of an ordinary env.
WAITING = 3  # In place of a step type: it is another agent's turn. No policy and no observer gets such a row.
TIMED_OUT = "TimeLimit.truncated"  # In `info`, from gym and Stable-Baselines3: this end is a truncation.
_STEP_TYPE = np.array([MID, LAST], np.int32)  # By whether the episode has ended.
_DISCOUNT = np.array([1, 0], np.float32)  # By whether it has terminated.


class Tick(NamedTuple):
    agents: dict[str, TimeStep]
    ended: np.ndarray  # Which envs' episodes are over, so that their next step is a reset.
    # `[envs]` floats by name: NaN where the env gave none, and on a reset.
    info: dict[str, np.ndarray] = {}  # noqa: RUF012
    # `[envs]` by agent, if wrappers shape the rewards: those from beneath them.
    own_rewards: dict[str, np.ndarray] = {}  # noqa: RUF012
    notes: Any = ()  # For hindsight: `[envs]` objects, with what `compute_reward` may read of each step.


class Envs(Protocol):
    size: int
    spaces: dict[str, Spaces]  # By agent.
    takes_turns: bool = False  # Whether an agent's row can be `WAITING`.
    declared_limit: int = 0  # The most steps of an episode, if the env says.

    def reset(self, seeds: Sequence[int]) -> Tick: ...

    def step(self, actions: dict[str, Nest]) -> Tick: ...

    def close(self) -> None: ...

    def first(self, count: int) -> "Envs | None":
        """A batch of so many of these envs, if they can be stepped without the others. It needs a reset."""
        return None

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        """The envs themselves, if they are gymnasium's and in this process."""
        return ()


def first_tick(observation: Nest, size: int, info_names: Sequence[str]) -> Tick:
    step = TimeStep(np.full(size, FIRST, np.int32), np.zeros(size, np.float32), np.ones(size, np.float32), observation)
    return Tick({AGENT: step}, np.zeros(size, bool), no_infos(info_names, size))


def next_tick(was_reset: np.ndarray, observation: Nest, reward: Any, terminated: Any, truncated: Any) -> Tick:
    size = len(was_reset)
    terminated = conform(FLAG, terminated, size, "terminated")
    ended = terminated | conform(FLAG, truncated, size, "truncated")
    step_type = _STEP_TYPE.take(ended)
    step_type[was_reset] = FIRST
    step = TimeStep(step_type, conform(REWARD, reward, size, "reward"), _DISCOUNT.take(terminated), observation)
    return Tick({AGENT: step}, ended)


class PlainEnvs(Envs):
    """Steps each env in turn. Gymnasium's `SyncVectorEnv` does the same at twice the cost of a small env's step."""

    def __init__(
        self, envs: Sequence[gymnasium.Env], info_names: Iterable[str] = (), max_items: MaxItems = None
    ) -> None:
        self.size = len(envs)
        one = envs[0]
        self.spaces = {AGENT: to_spaces(one.observation_space, one.action_space, stacks_frames(one), max_items)}
        self._envs, self._max_items = envs, max_items
        self._info_names = tuple(info_names)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seeds: Sequence[int]) -> Tick:
        observations = self._reset(seeds)
        if self.size > 1 and share_an_array(*observations[:2]):
            for env in self._envs:
                copy_observations(env)
            observations = self._reset(seeds)
        self._ended = np.zeros(self.size, bool)
        return first_tick(self._stack(observations), self.size, self._info_names)

    def step(self, actions: dict[str, Nest]) -> Tick:
        results, beats = [], pulse.beats
        for env, action, ended in zip(self._envs, unstack(actions[AGENT]), self._ended.tolist(), strict=True):
            results.append((env.reset()[0], 0.0, False, False, {}) if ended else env.step(action))
            beats[0] += 1
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (ValueError, TypeError):
            raise EnvError("The env's step() must return (observation, reward, terminated, truncated, info).") from None
        tick = next_tick(self._ended, self._stack(observations), rewards, terminated, truncated)
        if any(terminated):
            tick.agents[AGENT].discount[[isinstance(x, dict) and bool(x.get(TIMED_OUT)) for x in infos]] = 1
        if self._info_names:
            tick = tick._replace(info=plain_infos(self._info_names, infos))
        self._ended = tick.ended
        return tick

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def first(self, count: int) -> Envs:
        return PlainEnvs(self._envs[:count], self._info_names, self._max_items)

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        return self._envs

    def _reset(self, seeds: Sequence[int]) -> list[Any]:
        seed_globals(seeds[0])
        observations = []
        for env, seed in zip(self._envs, seeds, strict=True):
            result = env.reset(seed=seed)
            pulse.beats[0] += 1
            if not (isinstance(result, tuple) and len(result) == 2):
                raise EnvError("The env's reset() must return (observation, info), as gymnasium defines it.")
            observations.append(result[0])
        return observations

    def _stack(self, observations: Sequence[Any]) -> Nest:
        return stack(self.spaces[AGENT].observation, observations, "observation")
