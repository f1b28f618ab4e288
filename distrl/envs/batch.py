"""The protocol of a batch of envs, and the plain batch that steps gymnasium envs one after another.

The step after an episode's last resets that env and ignores its action. That tick is the data contract's boundary
row, so a batch stays rectangular.
"""

import abc
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import FIRST, LAST, MID, TimeStep
from distrl.envs.infos import no_infos, plain_infos
from distrl.envs.overrides import Executed, plain_overrides
from distrl.envs.spaces import FLAG, REWARD, EnvError, MaxItems, conform, stack, to_spaces, unstack
from distrl.envs.wrappers.builtin import stacks_frames
from distrl.envs.wrappers.layers import copy_observations, share_an_array
from distrl.envs.wrappers.seeding import seed_globals
from distrl.system import env_progress

AGENT = "agent"  # The one agent of an ordinary env.
WAITING = 3  # In place of a step type: it is another agent's turn. No policy and no observer gets such a row.
TIMED_OUT = "TimeLimit.truncated"  # In `info`, from gym and Stable-Baselines3: this end is a truncation.
POLL_SECONDS = 0.1  # The longest that `Envs.receive` waits for a row.
_STEP_TYPE = np.array([MID, LAST], np.int32)  # By whether the episode has ended.
_DISCOUNT = np.array([1, 0], np.float32)  # By whether it has terminated.


class Tick(NamedTuple):
    """One row from each of some envs. Every array has a leading `[envs]` axis."""

    agents: dict[str, TimeStep]
    ended: np.ndarray  # Which envs' episodes are over, so that their next step is a reset.
    # Floats from the env's `info`, by name: NaN where the env gave none, and on a reset.
    info: dict[str, np.ndarray] = {}  # noqa: RUF012
    # By agent, if wrappers shape the rewards: those from beneath the wrappers.
    own_rewards: dict[str, np.ndarray] = {}  # noqa: RUF012
    notes: Any = ()  # For hindsight: objects with what `compute_reward` may read of each step.
    executed: Executed = {}  # The actions that led to these rows in place of the policy's. # noqa: RUF012


class StepResult(NamedTuple):
    """The rows that a batch has ready, and the episodes that it could not follow from start to end."""

    envs: np.ndarray = np.zeros(0, np.intp)  # The indices of the envs whose rows `tick` has.
    tick: Tick | None = None
    lost: Sequence[int] = ()  # The envs whose episodes end with the last row that they have given, even in this tick.
    resumed: Sequence[int] = ()  # The envs whose `FIRST` row is from the middle of an episode.


class Envs(abc.ABC):
    """A batch of envs. Call `start`, and then answer each tick from `receive` with `send` before receiving the next."""

    size: int
    spaces: dict[str, Spaces]  # By agent.
    is_async = True  # Whether a tick can have the rows of only some envs, or none.
    is_ordered = True  # Whether the order of the rows is the same however long each env's step takes.
    takes_turns = False  # Whether an agent's row can be `WAITING`.
    declared_limit = 0  # The most steps of an episode, if the env says.
    is_made_once = False  # Whether it is a simulator of which a process may be able to make no other.
    origins: Collection[int] = ()  # The ids of the objects that the env's factory has made for it.
    rebuilds = 0  # How often an env has failed and been made again.

    @property
    def taken(self) -> int:
        """How many of the `size` slots have an env now."""
        return self.size

    @property
    def is_lockstep(self) -> bool:
        """Whether every agent of every env acts on every tick."""
        return not (self.is_async or self.takes_turns)

    @abc.abstractmethod
    def start(self, seeds: Sequence[int]) -> None:
        """Resets every env. Rows from before are never received."""

    @abc.abstractmethod
    def receive(self) -> StepResult:
        """Returns the rows that are ready. If it can, it returns after `POLL_SECONDS` even with none."""

    @abc.abstractmethod
    def send(self, actions: dict[str, Nest]) -> None:
        """Gives the envs of the latest tick their actions, by agent."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes every env."""

    def first(self, count: int) -> "SyncEnvs | None":
        """Returns a batch of the first `count` envs, if they can be stepped without the others. It needs a reset."""
        return None

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        """Returns the envs themselves, if they are gymnasium's and in this process."""
        return ()


class SyncEnvs(Envs):
    """A batch whose envs all step in one call. A subclass writes `reset`, `step` and `close`.

    `receive` only returns the latest tick, so it can be called more than once.
    """

    is_async = False

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> Tick:
        """Resets every env, and returns their first rows."""

    @abc.abstractmethod
    def step(self, actions: dict[str, Nest]) -> Tick:
        """Steps every env, and returns their next rows. An env whose episode had ended is reset instead."""

    def start(self, seeds: Sequence[int]) -> None:
        with env_progress.during(env_progress.STEP):
            self._step_result = StepResult(np.arange(self.size), self.reset(seeds))

    def receive(self) -> StepResult:
        return self._step_result

    def send(self, actions: dict[str, Nest]) -> None:
        env_progress.inside = env_progress.STEP  # `env_progress.during` would cost as much as a small env's step.
        try:
            self._step_result = StepResult(self._step_result.envs, self.step(actions))
        finally:
            env_progress.inside = None
            env_progress.beats[0] += 1


def first_tick(observation: Nest, size: int, info_names: Sequence[str]) -> Tick:
    """Returns the tick of `size` single-agent envs that have just been reset."""
    step = TimeStep(np.full(size, FIRST, np.int32), np.zeros(size, np.float32), np.ones(size, np.float32), observation)
    return Tick({AGENT: step}, np.zeros(size, bool), no_infos(info_names, size))


def next_tick(was_reset: np.ndarray, observation: Nest, reward: Any, terminated: Any, truncated: Any) -> Tick:
    """Checks what a step of single-agent envs returned, and makes a tick of it. `was_reset` marks first rows."""
    size = len(was_reset)
    terminated = conform(FLAG, terminated, size, "terminated")
    ended = terminated | conform(FLAG, truncated, size, "truncated")
    step_type = _STEP_TYPE.take(ended)
    step_type[was_reset] = FIRST
    step = TimeStep(step_type, conform(REWARD, reward, size, "reward"), _DISCOUNT.take(terminated), observation)
    return Tick({AGENT: step}, ended)


class PlainEnvs(SyncEnvs):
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
        results = []
        beats = env_progress.beats
        for env, action, ended in zip(self._envs, unstack(actions[AGENT]), self._ended.tolist(), strict=True):
            results.append((env.reset()[0], 0.0, False, False, {}) if ended else env.step(action))
            beats[0] += 1
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (ValueError, TypeError):
            raise EnvError("The env's step() must return (observation, reward, terminated, truncated, info).") from None
        tick = next_tick(self._ended, self._stack(observations), rewards, terminated, truncated)
        if any(terminated):
            timed_out = [isinstance(info, dict) and bool(info.get(TIMED_OUT)) for info in infos]
            tick.agents[AGENT].discount[timed_out] = 1
        if self._info_names:
            tick = tick._replace(info=plain_infos(self._info_names, infos))
        if executed := plain_overrides(AGENT, infos):
            tick = tick._replace(executed=executed)
        self._ended = tick.ended
        return tick

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def first(self, count: int) -> SyncEnvs:
        return PlainEnvs(self._envs[:count], self._info_names, self._max_items)

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        return self._envs

    def _reset(self, seeds: Sequence[int]) -> list[Any]:
        seed_globals(seeds[0])
        observations = []
        for env, seed in zip(self._envs, seeds, strict=True):
            result = env.reset(seed=seed)
            env_progress.beats[0] += 1
            if not (isinstance(result, tuple) and len(result) == 2):
                raise EnvError("The env's reset() must return (observation, info), as gymnasium defines it.")
            observations.append(result[0])
        return observations

    def _stack(self, observations: Sequence[Any]) -> Nest:
        return stack(self.spaces[AGENT].observation, observations, "observation")
