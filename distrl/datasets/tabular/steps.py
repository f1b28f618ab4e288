"""Turns a table's rows into those of the data contract: it finds the episodes, and gives each a boundary row."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, MID
from distrl.datasets.tabular.cells import Cells, NumberReader, refuse_cell
from distrl.datasets.tabular.columns import (
    ACTION,
    EPISODE,
    NEXT,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Columns,
    field_of,
)
from distrl.datasets.tabular.readers import Table

STEP_TYPE, DISCOUNT = "step_type", "discount"

Rows = dict[str, np.ndarray]  # `[N, ...]` by the path of a field.


class Extremes:
    """The range of each entry of one field, and the cells that show it.

    Attributes:
        low, high: The lowest and the highest value of each entry, flattened.
        fraction: A value that is no whole number, with its place, in words. It is empty if there is none.
    """

    def __init__(self, size: int) -> None:
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self.fraction = ""
        self._places = np.full((2, size), "", object)

    def add(self, values: np.ndarray, rows: np.ndarray, table: Table, columns: list[str]) -> None:
        """Takes in `values [N, size]`, which are from these `rows` and `columns`."""

        def cell(row: Any, entry: int) -> str:
            column = columns[entry] if len(columns) == values.shape[1] else ", ".join(columns)
            return f"{table.place(rows[row], column)} is {values[row, entry]:g}"

        for entry in np.flatnonzero(values.min(0) < self.low):
            self._places[0, entry] = cell(values[:, entry].argmin(), entry)
        for entry in np.flatnonzero(values.max(0) > self.high):
            self._places[1, entry] = cell(values[:, entry].argmax(), entry)
        self.low, self.high = np.minimum(self.low, values.min(0)), np.maximum(self.high, values.max(0))
        if not self.fraction and len(fractions := np.argwhere(values % 1)):
            self.fraction = cell(*fractions[0])

    def outside(self, low: np.ndarray, high: np.ndarray) -> str:
        """Returns a value that is not a whole number within these bounds, with its place, or an empty string."""
        places = self._places[np.stack([self.low < low.ravel(), self.high > high.ravel()])]
        return str(places[0]) if len(places) else self.fraction


class StepReader:
    """Reads one table. `extremes` gathers the range of each small field, over all tables.

    Without a next observation, the last row of an episode that has not terminated gives only the observation that
    followed the row before. With `keeps_last_rows`, for a learner that needs no successor, it is a step too.
    """

    def __init__(self, table: Table, columns: Columns, extremes: dict[str, Extremes], keeps_last_rows: bool) -> None:
        self.wanted = list(dict.fromkeys(name for names in columns.values() for name in names))
        self._table = table
        self._columns = columns
        self._extremes = extremes
        self._keeps_last_rows = keeps_last_rows
        self._numbers = NumberReader(table.usual_mark)
        self._rewards = np.zeros((2, 2))  # The count and the total size of those that are dropped, and of those kept.
        self._totals: Rows = {}  # Of each field of the observation and the action.
        self._starts_episode = True  # Of the next row.
        self._latest_id: np.ndarray | None = None
        self._id_starts: list[np.ndarray] = []  # `[N, 2]`: the hash of each run of equal ids, and its first row.

    def rows(self) -> Iterator[Rows]:
        """Yields the `step_type`, `reward` and `discount`, and each field of the observation and the action."""
        waiting: list[Rows] = []  # One row, whose successor has yet to come.
        for numbers, cells in self._table.chunks(self.wanted):
            if len(numbers):
                rows = nests.concatenate([*waiting, self._fields(numbers, cells)])
                waiting = [nests.take(rows, slice(-1, None))]
                yield self._with_boundaries(nests.take(rows, slice(-1)), self._ends(rows))
        self._numbers.finish()
        self._refuse_interleaving()
        for last in waiting:
            self._refuse_totals(last)
            yield self._with_boundaries(last, np.ones(1, bool))

    def refuse_lost_rewards(self) -> None:
        """Raises `ConfigError` if most of the reward is in the last rows of episodes, which were taken as truncated."""
        (dropped, dropped_size), (kept, kept_size) = self._rewards
        if dropped_size > kept_size and dropped_size * kept > 3 * kept_size * dropped:
            raise ConfigError(
                f"{self._table.name} has most of its reward in the last rows of its episodes, which go unused unless "
                "they have terminated. Add a column 'terminated', or map it in Experiment.dataset_columns."
            )

    def _refuse_totals(self, last: Rows) -> None:
        """Raises `ConfigError` if the `last` row is the sum of the others, as a spreadsheet's often is."""
        is_sum = all(np.allclose(total, 2.0 * last[path][0], 1e-3, 0) for path, total in self._totals.items())
        if is_sum and self._rewards[:, 0].sum() > 2 and any(total.any() for total in self._totals.values()):
            raise ConfigError(f"{self._table.name} ends with a row of totals. Remove it.")

    def _fields(self, numbers: np.ndarray, cells: dict[str, Cells]) -> Rows:
        """Returns each field's values, and in place of the episode's id, whether it is another than before."""
        count = len(numbers)
        rows = {REWARD: np.zeros(count), TERMINATED: np.zeros(count, bool), TRUNCATED: np.zeros(count, bool)}
        rows[EPISODE] = self._has_new_id(numbers, cells)
        for path, names in self._columns.items():
            if path == EPISODE:
                continue
            places = [functools.partial(self._place, numbers, name) for name in names]
            parts = [self._numbers.numbers(cells[name], place) for name, place in zip(names, places, strict=True)]
            flat = [part.reshape(count, -1) for part in parts]
            if field_of(path) in (OBSERVATION, NEXT, ACTION):
                rows[path] = parts[0] if len(parts) == 1 and parts[0].ndim > 1 else np.hstack(flat)
                self._measure(path, rows[path].reshape(count, -1), numbers)
                self._totals[path] = self._totals.get(path, 0) + rows[path].sum(0, dtype=float)
                continue
            for part, place in zip(flat, places, strict=True):
                if part.shape[1] != 1:
                    raise ConfigError(f"{place(0)} has {part.shape[1]} numbers. Give each step a row of its own.")
                for index in np.flatnonzero((part != 0) & (part != 1) & (path != REWARD)):
                    refuse_cell(place(index), f"is {part[index, 0]:g}, but must be 0, 1, TRUE or FALSE")
            rows[path] = np.hstack(flat).sum(1, dtype=float) if path == REWARD else np.hstack(flat).any(1)
        return rows

    def _place(self, numbers: np.ndarray, column: str, index: int) -> str:
        return self._table.place(numbers[index], column)

    def _measure(self, path: str, values: np.ndarray, numbers: np.ndarray) -> None:
        size = values.shape[1]
        own_path = path.removeprefix("next_")
        extremes = self._extremes.setdefault(own_path, Extremes(size))
        if size != len(extremes.low):
            where = self._place(numbers, ", ".join(self._columns[path]), 0)
            raise ConfigError(f"{where} has {size} numbers, but the {own_path} has {len(extremes.low)} elsewhere.")
        if values.dtype != np.uint8 or size < 1024:  # Not for images.
            extremes.add(values.astype(float, copy=False), numbers, self._table, self._columns[path])

    def _has_new_id(self, numbers: np.ndarray, cells: dict[str, Cells]) -> np.ndarray:
        """Returns whether each row's episode id differs from that of the row before."""
        ids = []
        for name in self._columns.get(EPISODE, ()):
            column = np.asarray(cells[name]).reshape(len(numbers), -1)[:, 0]
            is_empty = column != column if column.dtype != object else np.isin(column, ("", "nan", "NaN"))
            for index in np.flatnonzero(is_empty):
                refuse_cell(self._place(numbers, name, index), "is empty or NaN")
            ids.append(column)
        if not ids:
            return np.zeros(len(numbers), bool)
        table = np.column_stack(ids)
        is_first_new = self._latest_id is None or (table[0] != self._latest_id).any()
        is_new = np.append(is_first_new, (table[1:] != table[:-1]).any(1))
        self._latest_id = table[-1]
        hashes = np.array([hash(repr(one)) for one in table[is_new].tolist()], np.int64)
        self._id_starts.append(np.column_stack([hashes, numbers[is_new]]))
        return is_new

    def _refuse_interleaving(self) -> None:
        if not self._id_starts:
            return
        hashes, rows = np.concatenate(self._id_starts).T
        self._id_starts = []
        order = np.argsort(hashes, kind="stable")
        repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
        if len(repeats):
            first = repeats[order[repeats + 1].argmin()]
            earlier, later = rows[order[first : first + 2]]
            raise ConfigError(
                f"{self._table.place(later, ', '.join(self._columns[EPISODE]))} goes back to the episode that began "
                f"in row {earlier}, so episodes are interleaved. Sort the rows by episode and then by time. If ids "
                "repeat, map 'episode' to all the columns that tell episodes apart."
            )

    def _successors(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the next observation by the paths of the observation, or nothing if the table has none."""
        paths = {path for path in rows if field_of(path) == OBSERVATION}
        found = {path.removeprefix("next_"): values for path, values in rows.items() if field_of(path) == NEXT}
        if found and found.keys() != paths:
            raise ConfigError(f"{self._table.name} has {sorted(paths)}, but next values of {sorted(found)}.")
        return {path: values.reshape(rows[path].shape) for path, values in found.items()}

    def _ends(self, rows: Rows) -> np.ndarray:
        """Returns whether each row but the last ends an episode. One does if the next row is not its successor."""
        ends = (rows[TERMINATED] | rows[TRUNCATED])[:-1] | rows[EPISODE][1:]
        for path, successors in self._successors(rows).items():
            differs = successors[:-1] != rows[path][1:]
            ends |= differs.reshape(len(ends), math.prod(differs.shape[1:])).any(1)
        return np.asarray(ends)

    def _with_boundaries(self, rows: Rows, ends: np.ndarray) -> Rows:
        successors = self._successors(rows)
        starts = np.append(self._starts_episode, ends)
        self._starts_episode = bool(starts[-1])
        is_step = ~ends | rows[TERMINATED] | bool(successors) | self._keeps_last_rows
        self._rewards += [[np.count_nonzero(x), np.abs(rows[REWARD][x]).sum()] for x in (~is_step, is_step)]
        has_boundary = ends & (is_step | ~starts[:-1])  # An episode without a step leaves no row.
        index = np.repeat(np.arange(len(ends)), is_step.astype(int) + has_boundary)
        is_boundary = has_boundary[index] & (index != np.append(index[1:], -1))

        made = {path: values[index] for path, values in rows.items() if field_of(path) in (OBSERVATION, ACTION)}
        for path, values in successors.items():
            made[path] = made[path].astype(np.result_type(made[path], values), copy=False)
            made[path][is_boundary] = values[index[is_boundary]]
        made[STEP_TYPE] = np.where(is_boundary, LAST, np.where(starts[index], FIRST, MID)).astype(np.uint8)
        made[REWARD] = np.where(is_boundary, 0.0, rows[REWARD][index])
        made[DISCOUNT] = (is_boundary | ~rows[TERMINATED][index]).astype(np.uint8)
        return made
