"""Runs policies in a batch of envs, for collectors and for eval alike."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.acting.episodes import Episode, Tally
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, PLAYER, PolicyStep, TimeStep, Trajectory, Transition
from distrl.envs.batch import AGENT, Envs, SyncEnvs, Tick
from distrl.networks.actor import Actor
from distrl.replay.windows import NOTE
from distrl.system import env_progress


@dataclasses.dataclass(frozen=True)
class Seat:
    """One policy, the agents that it plays, and who watches it. A row has one entry for each agent in each env."""

    actor: Actor
    agents: Sequence[str] = (AGENT,)
    observers: Sequence[Any] = ()  # Each is called with every row.
    transition_observers: Sequence[Callable[[Transition], Any]] = ()  # In lockstep only.


def draw_seeds(count: int, *path: int) -> list[int]:
    """Seeds that depend on `path` alone, and are unrelated to those of any other path."""
    # Some envs take only 31 bits. The length keeps trailing zeros in the path from being ignored.
    return [int(seed) >> 1 for seed in np.random.SeedSequence([len(path), *path]).generate_state(count)]


class BaseDriver(abc.ABC):
    """Episodes and policy state carry on from one call of `run` to the next."""

    def __init__(self, envs: Envs, seats: Sequence[Seat], info: Mapping[str, str] | None) -> None:
        """`info` says how to sum up each value that the envs report over an episode."""
        self.env_steps = 0
        self.limit: int | None = None  # For eval: an episode is cut after so many steps, and its env plays no more.
        self._size, self._seats, self._info = envs.size, seats, info or {}
        self._tally: Tally
        agents = list(envs.spaces)
        self._stamps = [
            {PLAYER: np.repeat(np.array([*map(agents.index, seat.agents)], np.int32), envs.size)} if agents[1:] else {}
            for seat in seats
        ]

    @property
    def ticks(self) -> int:
        return self._tally.ticks

    @property
    def mishaps(self) -> dict[str, int]:
        """Counts since the start, by the names of their metrics."""
        return {}

    def run(
        self, max_steps: int | None = None, max_episodes: int | None = None, until: Callable[[], Any] | None = None
    ) -> list[Episode]:
        """Steps until a budget is spent or `until()` holds, and returns the episodes that ended.

        An episode budget gives each env a fixed share, and leaves out what it does beyond that. Taking the first
        episodes to end would favour short ones.
        """
        if min((budget for budget in (max_steps, max_episodes) if budget is not None), default=0) < 1:
            raise ConfigError("A driver needs a budget: pass max_steps or max_episodes, 1 or more.")
        size = self._size
        shares = [len(range(env, max_episodes, size)) if max_episodes else np.inf for env in range(size)]
        return [episode for _, episode in self.run_shares(shares, max_steps, until)]

    def run_shares(
        self, shares: Sequence[float], max_steps: int | None = None, until: Callable[[], Any] | None = None
    ) -> list[tuple[int, Episode]]:
        """As `run`, with a number of episodes for each env. Each episode comes with its env."""
        episodes: list[tuple[int, Episode]] = []
        left, wanted, last_step = list(shares), sum(shares), self.env_steps + (max_steps or np.inf)
        while self.env_steps < last_step and len(episodes) < wanted and not (until and until()):
            for env, episode in self.step():
                left[env] -= 1
                if left[env] >= 0:
                    episodes.append((env, episode))
                    if episode.is_cut:
                        wanted, left[env] = wanted - left[env], 0
        return episodes

    @abc.abstractmethod
    def end_episodes(self) -> None:
        """Has the observers store the episodes in progress as truncated ones."""

    @abc.abstractmethod
    def step(self) -> list[tuple[int, Episode]]:
        """One tick. Returns the episodes that it completes, each with its env."""


class Driver(BaseDriver):
    """For envs in lockstep, where every agent has a row on every tick."""

    def __init__(
        self, envs: SyncEnvs, seats: Sequence[Seat], seeds: Sequence[int], info: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(envs, seats, info)
        self._envs = envs
        self.reset(seeds)

    def reset(self, seeds: Sequence[int]) -> None:
        size = self._envs.size
        with env_progress.during(env_progress.STEP):
            self._tick = self._envs.reset(seeds)
        self.time_steps = [self._time_step(seat, self._tick) for seat in self._seats]
        self._initial_states = [seat.actor.policy.initial_state(size * len(seat.agents)) for seat in self._seats]
        self._states = list(self._initial_states)
        self._tally = Tally(self._envs.spaces, size, self._info)

    def end_episodes(self) -> None:
        for seat, time_step in zip(self._seats, self.time_steps, strict=True):
            for observer in seat.observers:
                observer.end_episodes(time_step)

    def step(self) -> list[tuple[int, Episode]]:
        size, actions, steps = self._envs.size, {}, []
        for seat, time_step, state, initial, stamp in zip(
            self._seats, self.time_steps, self._states, self._initial_states, self._stamps, strict=True
        ):
            if len(initial):
                state = restarted(state, initial, time_step)
            step = seat.actor.act(time_step.observation, state, len(time_step.step_type))
            step.info.update(stamp)
            steps.append((step, state))
            action = seat.actor.to_env(step.action)
            for index, agent in enumerate(seat.agents):
                alone = len(seat.agents) == 1
                actions[agent] = action if alone else nests.take(action, slice(index * size, (index + 1) * size))

        # The envs that had ended are reset in this tick. It is their boundary row, and no env step.
        env_progress.inside = env_progress.STEP  # A context manager would cost as much as a small env.
        try:
            previous, self._tick = self._tick, self._envs.step(actions)
        finally:
            env_progress.inside = None
            env_progress.beats[0] += 1
        for index, (seat, (step, state)) in enumerate(zip(self._seats, steps, strict=True)):
            before, after = self.time_steps[index], self._time_step(seat, self._tick)
            self.time_steps[index], self._states[index] = after, step.state
            if len(self._tick.notes):
                step.info[NOTE] = self._tick.notes
            row = Trajectory(
                before.step_type,
                before.observation,
                step.action,
                step.info,
                after.step_type,
                after.reward,
                after.discount,
            )
            for observer in seat.observers:
                observer(row)
            for transition_observer in seat.transition_observers:
                transition_observer(Transition(before, PolicyStep(step.action, state, step.info), after))
        episodes = self._tally.add(previous, self._tick)
        self.env_steps += size - len(episodes)
        if self.limit and self.ticks >= self.limit:
            episodes += self._tally.cut(self._tick, self.limit)
        return episodes

    @staticmethod
    def _time_step(seat: Seat, tick: Tick) -> TimeStep:
        return nests.concatenate([tick.agents[agent] for agent in seat.agents])


def restarted(state: nests.Nest, initial: nests.Nest, time_step: TimeStep) -> nests.Nest:
    def choose(carried: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        return np.where((time_step.step_type == FIRST).reshape(-1, *[1] * (fresh.ndim - 1)), fresh, carried)

    return nests.map_leaves(choose, state, initial)
