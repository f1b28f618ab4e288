"""Cuts the rows of a batch of envs into items. Pure NumPy."""

import abc
import numbers

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Overflow
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.types import FIRST, LAST, Trajectory


def blank_item(row: Trajectory, length: int) -> Trajectory:
    """Zeros in the form of one item, given one `[envs, ...]` row."""
    return nests.map_leaves(lambda leaf: np.zeros((length + 1, *leaf.shape[1:]), leaf.dtype), row)


class Cutter(abc.ABC):
    """Takes one `[envs, ...]` row at a time, and returns `[items, L+1, ...]` as they are completed."""

    overflows = 0

    def __init__(self, length: int) -> None:
        if not isinstance(length, numbers.Integral) or length < 1:
            raise ConfigError(f"An item must hold 1 step or more, not {length!r}.")
        self._length: int = length
        self._rows: Trajectory  # [envs, L+1, ...]
        self._columns: list[np.ndarray] = []
        self._open: np.ndarray = np.zeros(0, bool)  # Whose latest row is still waiting for its successor.
        self._latest: Trajectory | None = None
        self._cut: list[Trajectory] = []

    def add(self, row: Trajectory) -> Trajectory | None:
        if self._latest is None:
            self._allocate(row)
        elif np.count_nonzero(abandoned := self._open & (row.step_type == FIRST)):
            self._seal(abandoned)
        self._latest, self._open = row, row.step_type != LAST
        self._append(row)
        self._cut_completed()
        return self._collect()

    def finish(self, observation: Nest = None) -> Trajectory | None:
        """Ends every open episode as if truncated, and returns all that is left.

        `observation` is what followed the latest row. Without it, that row has no successor and becomes the boundary.
        """
        if self._latest is None:
            return None
        if observation is not None:
            self._append(self._latest._replace(step_type=np.full(len(self._open), LAST), observation=observation))
        self._seal(self._open)
        self._drain()
        self._latest = None
        return self._collect()

    def _allocate(self, row: Trajectory) -> None:
        size = len(row.step_type)
        self._rows = nests.map_leaves(lambda leaf: np.repeat(leaf[None], size, 0), blank_item(row, self._length))
        self._columns = nests.leaves(self._rows)

    def _collect(self) -> Trajectory | None:
        cut, self._cut = self._cut, []
        return nests.concatenate(cut) if cut else None

    def _make_boundary(self, envs: np.ndarray, at: np.ndarray | int) -> None:
        self._rows.step_type[envs, at], self._rows.next_step_type[envs, at] = LAST, FIRST
        self._rows.reward[envs, at], self._rows.discount[envs, at] = 0, 1

    @abc.abstractmethod
    def _append(self, row: Trajectory) -> None:
        """Stores a row and cuts nothing, so that the row can still be sealed."""

    @abc.abstractmethod
    def _cut_completed(self) -> None:
        """Cuts the windows that the latest row completes."""

    @abc.abstractmethod
    def _seal(self, envs: np.ndarray) -> None:
        """Turns the latest row of the masked envs into a boundary row."""

    @abc.abstractmethod
    def _drain(self) -> None:
        """Cuts the steps that remain once every episode has ended."""


class PackedCutter(Cutter):
    """Windows of L rows that follow each other, across episode ends."""

    def _allocate(self, row: Trajectory) -> None:
        super()._allocate(row)
        self._filled = 0

    def _append(self, row: Trajectory) -> None:
        for column, leaf in zip(self._columns, nests.leaves(row), strict=True):
            column[:, self._filled] = leaf
        self._filled += 1

    def _cut_completed(self) -> None:
        if self._filled > self._length:
            self._cut.append(nests.map_leaves(np.copy, self._rows))
            for column in self._columns:
                column[:, 0] = column[:, -1]
            self._filled = 1

    def _seal(self, envs: np.ndarray) -> None:
        self._make_boundary(envs, self._filled - 1)
        if self._filled > 1:
            before = self._filled - 2
            self._rows.next_step_type[envs & (self._rows.step_type[:, before] != LAST), before] = LAST

    def _drain(self) -> None:
        with_steps = np.flatnonzero((self._rows.step_type[:, : self._filled] != LAST).any(1))
        if len(with_steps):
            padded = np.minimum(np.arange(self._length + 1), self._filled - 1)
            self._cut.append(nests.take(self._rows, (with_steps[:, None], padded)))


class PaddedCutter(Cutter):
    """Windows that start every `stride` steps of an episode, up to its last step, and never leave it."""

    def __init__(self, length: int, stride: int | None = None) -> None:
        super().__init__(length)
        self._stride = length if stride is None else stride
        if not 1 <= self._stride <= length:
            raise ConfigError(f"The stride is {stride}, but must be from 1 to the length, {length}, or steps are lost.")

    def _allocate(self, row: Trajectory) -> None:
        super()._allocate(row)
        # An env's buffer is a ring. Both of these count rows from the start of its episode.
        self._seen, self._start = np.zeros((2, len(row.step_type)), np.int64)
        self._envs = np.arange(len(row.step_type))

    def _append(self, row: Trajectory) -> None:
        at = (self._envs, self._seen % (self._length + 1))
        for column, leaf in zip(self._columns, nests.leaves(row), strict=True):
            column[at] = leaf
        self._seen += 1

    def _cut_completed(self) -> None:
        self._cut_windows(~self._open)

    def _seal(self, envs: np.ndarray) -> None:
        envs = envs & (self._seen > 0)
        self._make_boundary(envs, (self._seen[envs] - 1) % (self._length + 1))
        self._rows.next_step_type[envs, (self._seen[envs] - 2) % (self._length + 1)] = LAST
        self._cut_windows(envs)

    def _drain(self) -> None:
        pass

    def _cut_windows(self, ended: np.ndarray) -> None:
        windows = []
        for env in np.flatnonzero(ended | (self._seen - self._start > self._length)):
            latest, start = self._seen[env] - 1, self._start[env]
            starts = range(start, latest, self._stride) if ended[env] else [start]
            windows += [(env, first, latest) for first in starts if self._keeps(latest, ended[env])]
            self._start[env] += self._stride
        self._seen[ended] = self._start[ended] = 0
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

    def add(self, row: Trajectory) -> Trajectory | None:
        """After an overflow's error the cutter is still sound: that episode is dropped and the others go on."""
        before = self.overflows
        items = super().add(row)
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
