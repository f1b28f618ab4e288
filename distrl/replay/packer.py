"""Cuts rows that are there already, such as a whole episode's, into items. Pure NumPy."""

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.types import FIRST, LAST, Trajectory


def sealed(rows: Trajectory) -> Trajectory:
    """With a boundary in the last row's place, which truncates an episode that goes on."""
    rows = rows._replace(step_type=rows.step_type.copy(), next_step_type=rows.next_step_type.copy())
    rows.step_type[-1] = LAST
    rows.next_step_type[:] = np.append(rows.step_type[1:], FIRST)
    return rows


class Packer:
    """It cuts as the spec's observer would. Each call takes `[rows, ...]` that end with a boundary row."""

    def __init__(self, spec: ReplaySpec) -> None:
        self._length, self._stride, self._packs = spec.length, spec.stride or spec.length, spec.observer == "pack"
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
