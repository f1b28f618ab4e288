"""Runs policies on whichever rows are ready. Each agent in each env keeps its own memory and its own window."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrl.acting.driver import BaseDriver, Driver, Seat, restarted
from distrl.acting.episodes import Episode, PacedTally
from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.types import Lanes, PolicyStep, TimeStep, Trajectory
from distrl.envs.batch import WAITING, Envs, SyncEnvs, Tick
from distrl.replay.windows import NOTE
from distrl.system import env_progress


def driver_for(
    envs: Envs, seats: Sequence[Seat], seeds: Sequence[int], info: Mapping[str, str] | None = None
) -> BaseDriver:
    if not isinstance(envs, SyncEnvs) or envs.takes_turns:
        return PacedDriver(envs, seats, seeds, info)
    return Driver(envs, seats, seeds, info)


class PacedDriver(BaseDriver):
    """Its actors need `any_batch`."""

    _tally: PacedTally

    def __init__(
        self, envs: Envs, seats: Sequence[Seat], seeds: Sequence[int], info: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(envs, seats, info)
        self._envs, self._tally = envs, PacedTally(envs.spaces, envs.size, self._info)
        self._players = [_Player(seat, envs, stamp) for seat, stamp in zip(seats, self._stamps, strict=True)]
        envs.start(seeds)

    @property
    def mishaps(self) -> dict[str, int]:
        return {"collect/lost_episodes": self._tally.lost, "collect/env_rebuilds": self._envs.rebuilds}

    def end_episodes(self) -> None:
        for player in self._players:
            player.end(np.arange(self._size))

    def step(self) -> list[tuple[int, Episode]]:
        result = self._envs.receive()
        env_progress.beats[0] += 1
        if result.tick:
            actions: dict[str, Nest] = {}
            for player in self._players:
                actions |= player.act(result.envs, result.tick)
            self._envs.send(actions)  # First, so that the envs work while their rows are stored.
            for player in self._players:
                player.record(result.tick.notes)
        if len(result.lost):
            for player in self._players:
                player.end(np.asarray(result.lost))
        episodes, steps = self._tally.take(result, self.limit)
        self.env_steps += steps
        return episodes


class _Player:
    """One seat. A lane's row is complete only when that lane is ready again, so its first half waits here."""

    def __init__(self, seat: Seat, envs: Envs, stamp: dict[str, np.ndarray]) -> None:
        self._seat, self._stamp, self._takes_turns = seat, stamp, envs.takes_turns
        self._offsets, self._size = np.arange(len(seat.agents))[:, None] * envs.size, len(seat.agents) * envs.size
        self._initial = seat.actor.policy.initial_state(self._size)
        self._state = nests.map_leaves(np.array, self._initial)
        self._halves: Nest = None
        self._columns: list[np.ndarray] = []
        self._has_half = np.zeros(self._size, bool)
        self._acted: tuple[np.ndarray, TimeStep, PolicyStep] | None = None

    def act(self, envs: np.ndarray, tick: Tick) -> dict[str, Nest]:
        agents = self._seat.agents
        lanes, time_step = self._lanes(envs), nests.concatenate([tick.agents[agent] for agent in agents])
        if self._takes_turns:
            moves, spec = time_step.step_type != WAITING, self._seat.actor.policy.spaces.action
            action = nests.map_leaves(lambda leaf: np.zeros((len(lanes), *leaf.shape), leaf.dtype), spec)
            if moves.any():
                nests.put(action, moves, self._choose(lanes[moves], nests.take(time_step, moves)))
        else:
            action = self._choose(lanes, time_step)
        if len(agents) == 1:
            return {agents[0]: action}
        return {a: nests.take(action, slice(i * len(envs), (i + 1) * len(envs))) for i, a in enumerate(agents)}

    def record(self, notes: Any) -> None:
        if not (self._acted and self._seat.observers):
            return
        (lanes, after, step), self._acted = self._acted, None
        info = step.info | {name: values[lanes] for name, values in self._stamp.items()}
        half = (after.step_type, after.observation, step.action, info)
        if self._halves is None:
            self._halves = nests.zeros_like_rows(half, self._size)
            self._columns = nests.leaves(self._halves)
        known, has_half = lanes, self._has_half[lanes]
        if np.count_nonzero(has_half) < len(lanes):
            known, after = lanes[has_half], nests.take(after, has_half)
            self._has_half[lanes] = True
        if len(known):
            row = Trajectory._make((*nests.take(self._halves, known), after.step_type, after.reward, after.discount))
            if len(notes):
                row.policy_info[NOTE] = notes[has_half]
            for observer in self._seat.observers:
                observer.add_lanes(row, Lanes(known, self._size))
        for column, leaf in zip(self._columns, nests.leaves(half), strict=True):
            column[lanes] = leaf

    def end(self, envs: np.ndarray) -> None:
        """The observation that got no answer from the env becomes the final one."""
        lanes = self._lanes(envs)
        lanes = lanes[self._has_half[lanes]]
        self._has_half[lanes] = False
        for observer in self._seat.observers if len(lanes) else ():
            observer.end_lanes(nests.take(self._halves[1], lanes), Lanes(lanes, self._size))

    def _lanes(self, envs: np.ndarray) -> np.ndarray:
        return envs if len(self._offsets) == 1 else (self._offsets + envs).ravel()

    def _choose(self, lanes: np.ndarray, time_step: TimeStep) -> Nest:
        state = self._initial
        if len(state):
            state = restarted(nests.take(self._state, lanes), nests.take(state, lanes), time_step)
        step = self._seat.actor.act(time_step.observation, state, len(lanes))
        if len(state):
            nests.put(self._state, lanes, step.state)
        self._acted = (lanes, time_step, step)
        return self._seat.actor.to_env(step.action)
