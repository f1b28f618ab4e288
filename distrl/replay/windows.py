"""Cuts rows into items of `L+1` rows, in pure NumPy.

A `Cutter` takes the rows of a batch of envs as they come. A `Packer` takes rows that are there already.
"""

import abc
import itertools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow, ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, FIRST, HINDSIGHT, LAST, Lanes, Trajectory, steps_of

NOTE = "note"  # In `policy_info`, until a row is cut: what the env needs to compute that step's reward again.

_ALL = slice(None)
_LONGEST_RELABELLED = 1000  # Steps. Hindsight relabels a longer episode in parts.

Envs = np.ndarray | slice  # Indices into the batch.
# From an episode's `rows [T+1]`, their notes and `goals [T, K, ...]` to the rewards and discounts `[T, K]`.
Judge = Callable[[Trajectory, np.ndarray, Nest], tuple[np.ndarray, np.ndarray]]


def blank_item(row: Trajectory, length: int) -> Trajectory:
    """Returns zeros in the form of one item, given one `[envs, ...]` row."""
    return nests.zeros_like_rows(row, length + 1)


class Cutter(abc.ABC):
    """Takes one `[envs, ...]` row at a time, and returns `[items, L+1, ...]` as they are completed.

    Each env has a window of its own. Either every call says which `lanes` it is about, or none does.
    """

    overflows = 0  # How many episodes have been too long for an item.

    def __init__(self, length: int, stride: int | None = None) -> None:
        if not isinstance(length, numbers.Integral) or length < 1:
            raise ConfigError(f"An item must hold 1 step or more, not {length!r}.")
        self._length: int = length
        self._stride: int = length if stride is None else stride
        if not 1 <= self._stride <= length:
            raise ConfigError(f"The stride is {stride}, but must be from 1 to the length, {length}, or steps are lost.")
        self._rows: Trajectory  # [envs, L+1, ...]
        self._columns: list[np.ndarray] = []  # The leaves of `_rows`.
        self._completed: list[Trajectory] = []

    def add(self, row: Trajectory, lanes: Lanes | None = None) -> Trajectory | None:
        """Stores a row, and returns the items that it completes. An episode that was abandoned counts as truncated."""
        envs: Envs = lanes.indices if lanes else _ALL
        if not self._columns or (lanes and lanes.size != len(self._envs)):
            self._allocate(row, lanes.size if lanes else len(row.step_type))
        elif np.count_nonzero(is_abandoned := self._is_open[envs] & (row.step_type == FIRST)):
            self._end_episodes(self._envs[envs][is_abandoned])
        self._is_open[envs] = row.step_type != LAST
        self._append(row, envs)
        self._cut_completed(envs)
        return self._take_completed()

    def finish(self, observation: Nest = None, lanes: Lanes | None = None) -> Trajectory | None:
        """Ends the open episodes as if truncated, and returns all that is left.

        `observation` is what followed the latest row. Without it, that row has no successor and becomes the boundary.
        """
        if not self._columns:
            return None
        envs = lanes.indices if lanes else self._envs
        is_open = self._is_open[envs]
        unfinished = envs[is_open]
        if observation is not None:
            latest = nests.take(self._rows, (unfinished, self._position(unfinished, back=1)))
            self._append(latest._replace(observation=nests.take(observation, is_open)), unfinished)
        self._end_episodes(unfinished)
        self._cut_rest(envs)
        self._is_open[envs] = False
        if not lanes:
            self._columns = []  # The next batch may have another size.
        return self._take_completed()

    def _allocate(self, row: Trajectory, size: int) -> None:
        self._rows = nests.zeros_like_rows(row, size, self._length + 1)
        self._columns = nests.leaves(self._rows)
        self._envs = np.arange(size)
        self._seen = np.zeros(size, np.int64)  # Rows since the start of the window, or of the episode.
        self._is_open = np.zeros(size, bool)  # Whose latest row is still waiting for its successor.

    def _position(self, envs: Envs, back: int) -> np.ndarray:
        """Returns where in its ring buffer each env has the row that is so far `back`. The latest row is 1 back."""
        return (self._seen[envs] - back) % (self._length + 1)

    def _append(self, row: Trajectory, envs: Envs) -> None:
        """Stores a row and cuts nothing, so that the row can still become a boundary."""
        index = self._next_index(envs)
        for column, leaf in zip(self._columns, nests.leaves(row), strict=True):
            column[index] = leaf
        self._seen[envs] += 1

    def _end_episodes(self, envs: np.ndarray) -> None:
        """Turns the latest row of these envs into a boundary row."""
        rows = self._rows
        latest = (envs, self._position(envs, back=1))
        rows.step_type[latest] = LAST
        rows.next_step_type[latest] = FIRST
        rows.reward[latest] = 0
        rows.discount[latest] = 1
        before = self._position(envs, back=2)
        leads_there = (self._seen[envs] > 1) & (rows.step_type[envs, before] != LAST)
        rows.next_step_type[envs[leads_there], before[leads_there]] = LAST

    def _take_completed(self) -> Trajectory | None:
        completed, self._completed = self._completed, []
        return nests.concatenate(completed) if completed else None

    @abc.abstractmethod
    def _next_index(self, envs: Envs) -> tuple[Envs, Any]:
        """Returns where the next row of each of these envs goes."""

    @abc.abstractmethod
    def _cut_completed(self, envs: Envs) -> None:
        """Cuts the windows that the latest row completes."""

    @abc.abstractmethod
    def _cut_rest(self, envs: np.ndarray) -> None:
        """Cuts the steps that remain once the episodes of these envs have ended."""


class PackedCutter(Cutter):
    """Cuts windows that start every `stride` rows, and run on into the next episode."""

    def _next_index(self, envs: Envs) -> tuple[Envs, Any]:
        # In lockstep, all windows fill at the same pace, and a plain index is faster.
        return envs, self._seen[0] if envs is _ALL else self._seen[envs]

    def _cut_completed(self, envs: Envs) -> None:
        if envs is _ALL and self._seen[0] <= self._length:
            return
        full = self._envs[envs][self._seen[envs] > self._length]
        if len(full):
            self._completed.append(nests.take(self._rows, full))
            overlap = self._length + 1 - self._stride
            for column in self._columns:
                column[full, :overlap] = column[full, -overlap:]
            self._seen[full] = overlap

    def _cut_rest(self, envs: np.ndarray) -> None:
        rows = np.minimum(np.arange(self._length + 1), self._seen[envs, None] - 1)  # Padding repeats the last row.
        has_steps = (self._seen[envs] > 0) & (self._rows.step_type[envs[:, None], rows] != LAST).any(1)
        if has_steps.any():
            self._completed.append(nests.take(self._rows, (envs[has_steps, None], rows[has_steps])))
        self._seen[envs] = 0


class PaddedCutter(Cutter):
    """Cuts windows that start every `stride` steps of an episode, up to its last step, and are padded at its end."""

    def _allocate(self, row: Trajectory, size: int) -> None:
        super()._allocate(row, size)
        self._start = np.zeros(size, np.int64)  # Of the next window, in rows from the start of its episode.

    def _next_index(self, envs: Envs) -> tuple[Envs, Any]:
        return self._envs[envs], self._position(envs, back=0)

    def _cut_completed(self, envs: Envs) -> None:
        self._cut_windows(self._envs[envs], ~self._is_open[envs])

    def _end_episodes(self, envs: np.ndarray) -> None:
        envs = envs[self._seen[envs] > 0]
        super()._end_episodes(envs)
        self._cut_windows(envs, np.ones(len(envs), bool))

    def _cut_rest(self, envs: np.ndarray) -> None:
        """Does nothing, since the end of an episode has cut all of its windows."""

    def _cut_windows(self, envs: np.ndarray, has_ended: np.ndarray) -> None:
        """Cuts the next window of each env where that is full, and all that are left where the episode has ended."""
        is_full = self._seen[envs] - self._start[envs] > self._length
        windows = []
        for index in np.flatnonzero(has_ended | is_full):
            env = envs[index]
            latest = self._seen[env] - 1
            starts = range(self._start[env], latest, self._stride) if has_ended[index] else [self._start[env]]
            windows += [(env, start, latest) for start in starts if self._keeps(latest, has_ended[index])]
            self._start[env] += self._stride
        self._seen[envs[has_ended]] = self._start[envs[has_ended]] = 0
        if windows:
            env, start, latest = np.array(windows).T[:, :, None]
            rows = np.minimum(start + np.arange(self._length + 1), latest) % (self._length + 1)
            self._completed.append(nests.take(self._rows, (env, rows)))

    def _keeps(self, steps: int, has_ended: bool) -> bool:
        """Returns whether to keep a window that is cut when its episode has had `steps` steps."""
        return True


class EpisodeCutter(PaddedCutter):
    """Cuts whole episodes of at most L steps."""

    def __init__(self, length: int, on_overflow: Overflow) -> None:
        super().__init__(length)
        if on_overflow not in ("error", "split", "drop"):
            raise ConfigError(f"on_overflow is {on_overflow!r}, but must be 'error', 'split' or 'drop'.")
        self._on_overflow = on_overflow

    def add(self, row: Trajectory, lanes: Lanes | None = None) -> Trajectory | None:
        """Stores a row, and may raise `ConfigError` for an overflow. That episode is dropped, and the others go on."""
        overflows = self.overflows
        items = super().add(row, lanes)
        if self.overflows > overflows and self._on_overflow == "error":
            self._completed = [items] if items else []
            raise ConfigError(
                f"An episode reached step {self._length + 1}, but max_episode_steps is {self._length}. "
                "Raise it, or set on_overflow='split'."
            )
        return items

    def _keeps(self, steps: int, has_ended: bool) -> bool:
        self.overflows += int(steps == self._length and not has_ended)
        return self._on_overflow == "split" or (has_ended and steps <= self._length)


def with_boundary(rows: Trajectory) -> Trajectory:
    """Returns `rows [T+1]` with a boundary as the last row, which truncates an episode that goes on."""
    rows = rows._replace(step_type=rows.step_type.copy(), next_step_type=rows.next_step_type.copy())
    rows.step_type[-1] = LAST
    rows.next_step_type[:] = np.append(rows.step_type[1:], FIRST)
    return rows


class Packer:
    """Cuts stored rows into the items that the spec's observer would have cut."""

    def __init__(self, spec: ReplaySpec) -> None:
        self._spec = spec
        self._rest: list[Trajectory] = []  # The rows that have not filled a packed window yet.

    def add(self, rows: Trajectory) -> list[Trajectory]:
        """Returns the items that `rows [T+1]` complete. The last row must be a boundary."""
        stride = self._spec.steps_per_item
        if self._spec.observer != "pack":
            ends = np.flatnonzero(rows.step_type == LAST)
            by_episode = [np.arange(before + 1, end, stride) for before, end in itertools.pairwise([-1, *ends])]
            last_rows = np.repeat(ends, [len(starts) for starts in by_episode])
            return self._windows(rows, np.concatenate(by_episode), last_rows[:, None])
        # Only an episode's start may follow a boundary row.
        items = [] if rows.step_type[0] == FIRST else self.flush()
        rows = nests.concatenate([*self._rest, rows])
        starts = np.arange(0, len(rows.step_type) - self._spec.length, stride)
        self._rest = [nests.take(rows, slice(len(starts) * stride, None))]
        return items + self._windows(rows, starts, len(rows.step_type) - 1)

    def flush(self) -> list[Trajectory]:
        """Returns the rows that do not fill a window, padded."""
        if not self._rest:
            return []
        rows = self._rest.pop()
        return self._windows(rows, np.zeros(1, int), len(rows.step_type) - 1)

    def _windows(self, rows: Trajectory, starts: np.ndarray, last_rows: np.ndarray | int) -> list[Trajectory]:
        """Returns the windows at `starts`, padded with their `last_rows`, less those that hold no step."""
        index = np.minimum(starts[:, None] + np.arange(self._spec.length + 1), last_rows)
        index = index[(rows.step_type[index[:, :-1]] != LAST).any(1)]
        return [nests.take(rows, index)] if len(index) else []


def no_goals(observation: Nest, count: int, rows: int) -> dict[str, Nest]:
    """Returns hindsight's part of `policy_info`, with `count` unknown goals shaped by an `observation [B, ...]`."""
    zeros = {name: np.zeros((rows, count), np.float32) for name in ("reward", "discount")}
    goal = nests.zeros_like_rows(observation[DESIRED_GOAL], rows, count)
    return {HINDSIGHT: {"goal": goal, "known": np.zeros((rows, count), bool), **zeros}}


class HindsightCutter(PaddedCutter):
    """Gives each step some goals that its episode reached later (Andrychowicz et al., 2017).

    It holds each episode until its end, and then cuts it as the spec's observer would.
    """

    def __init__(self, spec: ReplaySpec, judge: Judge, seed: Any) -> None:
        super().__init__(_LONGEST_RELABELLED)
        self._count = spec.hindsight
        self._judge = judge
        self._packer = Packer(spec)
        self._rng = np.random.default_rng(seed)
        self._is_finishing = False

    def _cut_rest(self, envs: np.ndarray) -> None:
        self._is_finishing = True

    def _take_completed(self) -> Trajectory | None:
        items = []
        if episodes := super()._take_completed():
            for index, steps in enumerate(steps_of(episodes).sum(1)):
                rows = nests.take(episodes, np.s_[index, : steps + 1])
                items += self._packer.add(self._with_goals(with_boundary(rows)))
        if self._is_finishing:
            items += self._packer.flush()
            self._is_finishing = False
        return nests.concatenate(items) if items else None

    def _with_goals(self, rows: Trajectory) -> Trajectory:
        """Returns an episode's `rows [T+1]` with goals, and their rewards and discounts, in place of the notes."""
        size = len(rows.step_type)
        steps = np.arange(size - 1)[:, None].repeat(self._count, 1)
        goals = nests.take(rows.observation[ACHIEVED_GOAL], self._rng.integers(steps + 1, size))
        info = dict(rows.policy_info)
        reward, discount = self._judge(rows, info.pop(NOTE), goals)
        info |= no_goals(rows.observation, self._count, size)
        nests.put(info[HINDSIGHT], np.s_[:-1], {"goal": goals, "known": True, "reward": reward, "discount": discount})
        return rows._replace(policy_info=info)
