"""Cuts the rows of a batch of envs into items. Pure NumPy."""

import abc
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow, ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL, FIRST, HINDSIGHT, LAST, Lanes, Trajectory, steps_of

_ALL = slice(None)
Envs = np.ndarray | slice


def blank_item(row: Trajectory, length: int) -> Trajectory:
    """Zeros in the form of one item, given one `[envs, ...]` row."""
    return nests.zeros_like_rows(row, length + 1)


class Cutter(abc.ABC):
    """Takes one `[envs, ...]` row at a time, and returns `[items, L+1, ...]` as they are completed.

    Each env has a window of its own. Either every call says which `lanes` it is about, or none does.
    """

    overflows = 0

    def __init__(self, length: int, stride: int | None = None) -> None:
        if not isinstance(length, numbers.Integral) or length < 1:
            raise ConfigError(f"An item must hold 1 step or more, not {length!r}.")
        self._length: int = length
        self._stride: int = length if stride is None else stride
        if not 1 <= self._stride <= length:
            raise ConfigError(f"The stride is {stride}, but must be from 1 to the length, {length}, or steps are lost.")
        self._rows: Trajectory  # [envs, L+1, ...]
        self._columns: list[np.ndarray] = []
        self._cut: list[Trajectory] = []

    def add(self, row: Trajectory, lanes: Lanes | None = None) -> Trajectory | None:
        envs: Envs = lanes.indices if lanes else _ALL
        if not self._columns or (lanes and lanes.size != len(self._envs)):
            self._allocate(row, lanes.size if lanes else len(row.step_type))
        elif np.count_nonzero(abandoned := self._open[envs] & (row.step_type == FIRST)):
            self._seal(self._envs[envs][abandoned])
        self._open[envs] = row.step_type != LAST
        self._append(row, envs)
        self._cut_completed(envs)
        return self._collect()

    def finish(self, observation: Nest = None, lanes: Lanes | None = None) -> Trajectory | None:
        """Ends the open episodes as if truncated, and returns all that is left.

        `observation` is what followed the latest row. Without it, that row has no successor and becomes the boundary.
        """
        if not self._columns:
            return None
        envs = lanes.indices if lanes else self._envs
        is_open = self._open[envs]
        unfinished = envs[is_open]
        if observation is not None:
            latest = nests.take(self._rows, (unfinished, self._back(unfinished, 1)))
            self._append(latest._replace(observation=nests.take(observation, is_open)), unfinished)
        self._seal(unfinished)
        self._drain(envs)
        self._open[envs] = False
        if not lanes:
            self._columns = []  # The next batch may have another size.
        return self._collect()

    def _allocate(self, row: Trajectory, size: int) -> None:
        self._rows = nests.zeros_like_rows(row, size, self._length + 1)
        self._columns = nests.leaves(self._rows)
        self._envs = np.arange(size)
        self._seen = np.zeros(size, np.int64)  # Rows since the start of the window, or of the episode.
        self._open = np.zeros(size, bool)  # Whose latest row is still waiting for its successor.

    def _back(self, envs: Envs, rows: int) -> np.ndarray:
        """Where each env's latest row is, for 1. An env's buffer is a ring."""
        return (self._seen[envs] - rows) % (self._length + 1)

    def _append(self, row: Trajectory, envs: Envs) -> None:
        """Stores a row and cuts nothing, so that the row can still be sealed."""
        at = self._next_places(envs)
        for column, leaf in zip(self._columns, nests.leaves(row), strict=True):
            column[at] = leaf
        self._seen[envs] += 1

    def _seal(self, envs: np.ndarray) -> None:
        """Turns the latest row of these envs into a boundary row."""
        rows, at = self._rows, (envs, self._back(envs, 1))
        rows.step_type[at], rows.next_step_type[at], rows.reward[at], rows.discount[at] = LAST, FIRST, 0, 1
        before = self._back(envs, 2)
        leads_there = (self._seen[envs] > 1) & (rows.step_type[envs, before] != LAST)
        rows.next_step_type[envs[leads_there], before[leads_there]] = LAST

    def _collect(self) -> Trajectory | None:
        cut, self._cut = self._cut, []
        return nests.concatenate(cut) if cut else None

    @abc.abstractmethod
    def _next_places(self, envs: Envs) -> tuple[Envs, Any]:
        """Where the next row of each of these envs goes."""

    @abc.abstractmethod
    def _cut_completed(self, envs: Envs) -> None:
        """Cuts the windows that the latest row completes."""

    @abc.abstractmethod
    def _drain(self, envs: np.ndarray) -> None:
        """Cuts the steps that remain once the episodes of these envs have ended."""


class PackedCutter(Cutter):
    """Windows that start every `stride` rows, across episode ends. In lockstep, all fill at the same pace."""

    def _next_places(self, envs: Envs) -> tuple[Envs, Any]:
        return envs, self._seen[0] if envs is _ALL else self._seen[envs]

    def _cut_completed(self, envs: Envs) -> None:
        if envs is _ALL and self._seen[0] <= self._length:
            return
        full = self._envs[envs][self._seen[envs] > self._length]
        if len(full):
            self._cut.append(nests.take(self._rows, full))
            shared = self._length + 1 - self._stride
            for column in self._columns:
                column[full, :shared] = column[full, -shared:]
            self._seen[full] = shared

    def _drain(self, envs: np.ndarray) -> None:
        rows = np.minimum(np.arange(self._length + 1), self._seen[envs, None] - 1)
        has_steps = (self._seen[envs] > 0) & (self._rows.step_type[envs[:, None], rows] != LAST).any(1)
        if has_steps.any():
            self._cut.append(nests.take(self._rows, (envs[has_steps, None], rows[has_steps])))
        self._seen[envs] = 0


class PaddedCutter(Cutter):
    """Windows that start every `stride` steps of an episode, up to its last step, and never leave it."""

    def _allocate(self, row: Trajectory, size: int) -> None:
        super()._allocate(row, size)
        self._start = np.zeros(size, np.int64)  # Of the next window, in rows from the start of its episode.

    def _next_places(self, envs: Envs) -> tuple[Envs, Any]:
        return self._envs[envs], self._back(envs, 0)

    def _cut_completed(self, envs: Envs) -> None:
        self._cut_windows(self._envs[envs], ~self._open[envs])

    def _seal(self, envs: np.ndarray) -> None:
        envs = envs[self._seen[envs] > 0]
        super()._seal(envs)
        self._cut_windows(envs, np.ones(len(envs), bool))

    def _drain(self, envs: np.ndarray) -> None:
        pass

    def _cut_windows(self, envs: np.ndarray, ended: np.ndarray) -> None:
        windows = []
        for place in np.flatnonzero(ended | (self._seen[envs] - self._start[envs] > self._length)):
            env = envs[place]
            latest, start = self._seen[env] - 1, self._start[env]
            starts = range(start, latest, self._stride) if ended[place] else [start]
            windows += [(env, first, latest) for first in starts if self._keeps(latest, ended[place])]
            self._start[env] += self._stride
        self._seen[envs[ended]] = self._start[envs[ended]] = 0
        if windows:
            env, first, latest = np.array(windows).T[:, :, None]
            rows = np.minimum(first + np.arange(self._length + 1), latest) % (self._length + 1)
            self._cut.append(nests.take(self._rows, (env, rows)))

    def _keeps(self, steps: int, ended: bool) -> bool:
        """Whether to keep a window that is cut when its episode has had `steps` steps."""
        return True


class EpisodeCutter(PaddedCutter):
    """Whole episodes of at most L steps."""

    def __init__(self, length: int, on_overflow: Overflow) -> None:
        super().__init__(length)
        if on_overflow not in ("error", "split", "drop"):
            raise ConfigError(f"on_overflow is {on_overflow!r}, but must be 'error', 'split' or 'drop'.")
        self._on_overflow = on_overflow

    def add(self, row: Trajectory, lanes: Lanes | None = None) -> Trajectory | None:
        """After an overflow's error the cutter is still sound: that episode is dropped and the others go on."""
        before = self.overflows
        items = super().add(row, lanes)
        if self.overflows > before and self._on_overflow == "error":
            self._cut = [items] if items else []
            raise ConfigError(
                f"An episode reached step {self._length + 1}, but max_episode_steps is {self._length}. "
                "Raise it, or set on_overflow='split'."
            )
        return items

    def _keeps(self, steps: int, ended: bool) -> bool:
        self.overflows += int(steps == self._length and not ended)
        return self._on_overflow == "split" or (ended and steps <= self._length)


def sealed(rows: Trajectory) -> Trajectory:
    """With a boundary in the last row's place, which truncates an episode that goes on."""
    rows = rows._replace(step_type=rows.step_type.copy(), next_step_type=rows.next_step_type.copy())
    rows.step_type[-1] = LAST
    rows.next_step_type[:] = np.append(rows.step_type[1:], FIRST)
    return rows


class Packer:
    """It cuts as the spec's observer would. Each call takes `[rows, ...]` that end with a boundary row."""

    def __init__(self, spec: ReplaySpec) -> None:
        self._length, self._stride, self._packs = spec.length, spec.steps_per_item, spec.observer == "pack"
        self._rest: list[Trajectory] = []

    def add(self, rows: Trajectory) -> list[Trajectory]:
        if not self._packs:
            ends = np.flatnonzero(rows.step_type == LAST)
            each = [np.arange(before + 1, end, self._stride) for before, end in zip([-1, *ends], ends, strict=False)]
            return self._windows(rows, np.concatenate(each), np.repeat(ends, [*map(len, each)])[:, None])
        # Only an episode's start may follow a boundary row.
        items = [] if rows.step_type[0] == FIRST else self.flush()
        rows = nests.concatenate([*self._rest, rows])
        starts = np.arange(0, len(rows.step_type) - self._length, self._stride)
        self._rest = [nests.take(rows, slice(len(starts) * self._stride, None))]
        return items + self._windows(rows, starts, len(rows.step_type) - 1)

    def flush(self) -> list[Trajectory]:
        """What does not fill a window, padded."""
        if not self._rest:
            return []
        rows = self._rest.pop()
        return self._windows(rows, np.zeros(1, int), len(rows.step_type) - 1)

    def _windows(self, rows: Trajectory, starts: np.ndarray, ends: np.ndarray | int) -> list[Trajectory]:
        index = np.minimum(starts[:, None] + np.arange(self._length + 1), ends)
        index = index[(rows.step_type[index[:, :-1]] != LAST).any(1)]
        return [nests.take(rows, index)] if len(index) else []


_LONGEST_WAIT = 1000  # Steps. A longer episode is relabelled in parts.
NOTE = "note"  # In `policy_info`, until a row is cut: what the env needs to judge that step again.

# From an episode's `rows [T+1]`, their notes and `goals [T, K, ...]` to the rewards and discounts `[T, K]`.
Judge = Callable[[Trajectory, np.ndarray, Nest], tuple[np.ndarray, np.ndarray]]


def no_goals(observation: Nest, count: int, rows: int) -> dict[str, Nest]:
    """For `policy_info`, shaped by an `observation [B, ...]`."""
    numbers = {name: np.zeros((rows, count), np.float32) for name in ("reward", "discount")}
    goal = nests.zeros_like_rows(observation[DESIRED_GOAL], rows, count)
    return {HINDSIGHT: {"goal": goal, "known": np.zeros((rows, count), bool), **numbers}}


class HindsightCutter(PaddedCutter):
    """Holds each episode until its end, and then packs it."""

    def __init__(self, spec: ReplaySpec, judge: Judge, seed: Any) -> None:
        super().__init__(_LONGEST_WAIT)
        self._count, self._judge, self._packer = spec.hindsight, judge, Packer(spec)
        self._rng, self._is_draining = np.random.default_rng(seed), False

    def _drain(self, envs: np.ndarray) -> None:
        self._is_draining = True

    def _collect(self) -> Trajectory | None:
        episodes, items = super()._collect(), []
        for index, steps in enumerate(steps_of(episodes).sum(1) if episodes else []):
            rows = nests.take(episodes, np.s_[index, : steps + 1])
            items += self._packer.add(self._with_goals(sealed(rows)))
        if self._is_draining:
            items, self._is_draining = items + self._packer.flush(), False
        return nests.concatenate(items) if items else None

    def _with_goals(self, rows: Trajectory) -> Trajectory:
        size, info = len(rows.step_type), dict(rows.policy_info)
        steps = np.arange(size - 1)[:, None].repeat(self._count, 1)
        goals = nests.take(rows.observation[ACHIEVED_GOAL], self._rng.integers(steps + 1, size))
        reward, discount = self._judge(rows, info.pop(NOTE), goals)
        info |= no_goals(rows.observation, self._count, size)
        nests.put(info[HINDSIGHT], np.s_[:-1], {"goal": goals, "known": True, "reward": reward, "discount": discount})
        return rows._replace(policy_info=info)
