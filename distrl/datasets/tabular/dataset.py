"""Tables as a dataset. They are read and checked once, into a temporary file from which any piece can be read."""

import hashlib
import math
import re
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import LAST, Trajectory
from distrl.datasets.dataset import Dataset
from distrl.datasets.tabular.columns import (
    ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Given,
    field_of,
    find_columns,
    listing,
    plain,
)
from distrl.datasets.tabular.readers import InMemory, Table, opened
from distrl.datasets.tabular.steps import DISCOUNT, STEP_TYPE, Extremes, Rows, StepReader
from distrl.replay.items import as_sampled
from distrl.replay.recordings import LENGTH
from distrl.replay.windows import with_boundary
from distrl.system import files

_MOST_CHOICES = 64  # If integer actions span more values than this, they are taken to be continuous.
_ENOUGH_PIECES, _LONGEST_PIECE = 100, 16 * LENGTH


class TableDataset(Dataset):
    """The steps in some tables. Each piece is a window, and no episode goes on into the next table."""

    spaces: Spaces
    declares_spaces = False

    def __init__(self, given: Given | None, needs_rewards: bool) -> None:
        """Makes an empty one. `given` is `Experiment.dataset_columns`."""
        self._given = given or {}
        self._needs_rewards = needs_rewards
        self._extremes: dict[str, Extremes] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._record = np.dtype([])
        self._first_table = ""
        self._rows = 0
        self._tables = 0
        self._unused: dict[str, None] = {}  # The names of columns, in order.

    @classmethod
    def of_files(cls, paths: Iterable[Path], given: Given | None, needs_rewards: bool) -> "TableDataset":
        """Reads the files. Raises `ConfigError` for the first fault in any, with its place."""
        dataset = cls(given, needs_rewards)
        for path in paths:
            with opened(path, given or {}) as table:
                dataset.add(table)
        dataset.finish()
        return dataset

    def add(self, table: Table) -> list[str]:
        """Reads a table, and returns the columns that it has used."""
        columns = find_columns(table.name, table.names, self._given, self._needs_rewards)
        self._first_table = self._first_table or table.name
        reader = StepReader(table, columns, self._extremes, keeps_last_rows=not self._needs_rewards)
        for rows in reader.rows():
            self._store(rows, table.name)
        if TERMINATED not in columns and TERMINATED not in self._given:
            reader.refuse_lost_rewards()
        self._tables += 1
        self._unused |= {name: None for name in table.names if name and name not in reader.wanted}
        return reader.wanted

    def finish(self) -> None:
        """Sets `size` and `spaces`, once all tables have been added."""
        if not self._rows:
            raise ConfigError(
                f"{self._first_table} holds no step. A step needs the observation that followed it: in the next row "
                "of its episode or in a column 'next_observation', unless it has terminated."
            )
        unused = f", and leaves out the columns {listing(list(self._unused))}" if self._unused else ""
        self.description = f"the dataset has {self._tables:,} table{'s' * (self._tables > 1)}{unused}."
        self._length = min(_LONGEST_PIECE, LENGTH * math.ceil(self._rows / LENGTH / _ENOUGH_PIECES))
        self.size = math.ceil((self._rows - 1) / self._length)
        specs = {path: self._inferred(path) for path in self._extremes}
        self.spaces = Spaces(_nested(specs, OBSERVATION), _nested(specs, ACTION))

    def check(self, spaces: Spaces) -> None:
        """Compares the fields' sizes, and checks each value that must be a choice or a whole number."""
        specs = _by_path(spaces)
        if set(map(plain, specs)) != set(map(plain, self._extremes)):
            raise ConfigError(
                f"{self._first_table} has the fields {', '.join(self._extremes)}, but the env has {', '.join(specs)}. "
                "Map each of the env's to its columns in Experiment.dataset_columns."
            )
        for path, spec in specs.items():
            stored = self._stored_path(path)
            extremes, shape = self._extremes[stored], self._record[stored].shape
            if len(extremes.low) != spec.size or (len(shape) > 1 and _squeezed(shape) != _squeezed(spec.shape)):
                raise ConfigError(
                    f"{self._first_table} has an {path} of shape {shape}, but the env's has {spec.shape}. Add the "
                    "missing columns, or name the right ones in Experiment.dataset_columns."
                )
            if spec.dtype.kind != "f" and (cell := extremes.outside(spec.low, spec.high)):
                raise ConfigError(
                    f"{cell}, but the env's {path} is a whole number from {spec.low.min()} to {spec.high.max()}. "
                    "Convert the data to the env's units."
                )

    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        """Yields the windows. A window's last row is the next one's first, so here it is only a boundary."""
        for records in map(self._read, indices):
            observation, action = self._fields(records, spaces)
            observation = nests.map_leaves(lambda spec, x: x.astype(spec.stored_dtype), spaces.observation, observation)
            kinds = records[STEP_TYPE].astype(np.int32)
            reward, discount = (records[name].astype(np.float32) for name in (REWARD, DISCOUNT))
            rows = with_boundary(Trajectory(kinds, observation, action, (), kinds, reward, discount))
            yield rows._replace(action=nests.take(as_sampled(spaces.action, nests.take(rows, None)), 0))

    def logged(self, indices: Sequence[int], spaces: Spaces) -> Iterator[tuple[Nest, Nest, np.ndarray]]:
        for records in map(self._read, indices):
            steps = records[records[STEP_TYPE] != LAST]
            if len(steps):
                yield *self._fields(steps, spaces), steps[REWARD]

    def _store(self, rows: Rows, table: str) -> None:
        """Appends the rows to the temporary file. The first set the fields and their types."""
        shapes = {path: values.shape[1:] for path, values in sorted(rows.items())}
        if not self._record.names:
            types = {path: x.dtype if x.dtype in (np.uint8, np.float32) else float for path, x in rows.items()}
            self._record = np.dtype([(path, types[path], shape) for path, shape in shapes.items()])
        known = {path: self._record[path] for path in self._record.names or ()}
        fits = known.keys() == rows.keys() and all(
            known[path].shape == shapes[path] and np.can_cast(values.dtype, known[path].base, "same_kind")
            for path, values in rows.items()
        )
        if not fits:
            raise ConfigError(f"{table} has other fields, shapes or types than {self._first_table}. Make them alike.")
        records = np.empty(len(rows[STEP_TYPE]), self._record)
        for path, values in rows.items():
            records[path] = values
        try:
            self._file.write(records.data)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise ConfigError(
                f"Cannot copy {table} to {folder}: {error.strerror}. Set TMPDIR to a larger one."
            ) from None
        self._rows += len(records)

    def _read(self, index: int) -> np.ndarray:
        self._file.seek(index * self._length * self._record.itemsize)
        return np.frombuffer(self._file.read((self._length + 1) * self._record.itemsize), self._record)

    def _stored_path(self, path: str) -> str:
        return next(stored for stored in self._extremes if plain(stored) == plain(path))

    def _fields(self, records: np.ndarray, spaces: Spaces) -> tuple[Nest, Nest]:
        """Returns the observations and the actions in the structure and the shapes of `spaces`."""
        specs = _by_path(spaces)
        leaves = [records[self._stored_path(path)].reshape(-1, *spec.shape) for path, spec in specs.items()]
        observation, action = nests.unflatten((spaces.observation, spaces.action), leaves)
        return observation, action

    def _inferred(self, path: str) -> Spec:
        """Returns a field's space, for a run without an env. Only the actions are bounded by the data."""
        stored, extremes = self._record[path], self._extremes[path]
        if field_of(path) == OBSERVATION:
            dtype = np.dtype(np.uint8 if stored.base == np.uint8 else np.float32)
            ends = (0, 255) if dtype == np.uint8 else (-np.inf, np.inf)
            return Spec(False, dtype, *(np.full(stored.shape, end, dtype) for end in ends))  # type: ignore[arg-type]
        are_choices = not extremes.fraction and bool((extremes.high - extremes.low < _MOST_CHOICES).all())
        dtype = np.dtype(np.int64 if are_choices else np.float32)
        shape = () if are_choices and stored.shape == (1,) else stored.shape
        low, high = (end.astype(dtype).reshape(shape) for end in (extremes.low, extremes.high))
        return Spec(are_choices, dtype, low, high)


def _by_path(spaces: Spaces) -> dict[str, Spec]:
    return dict([*nests.named_leaves(spaces.observation, OBSERVATION), *nests.named_leaves(spaces.action, ACTION)])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _nested(specs: dict[str, Spec], path: str) -> Nest:
    """Returns the specs at or below `path`, as a nest."""
    keys = {match[1] for name in specs if (match := re.match(rf"{re.escape(path)}/([^/]+)", name))}
    if keys and path in specs:
        raise ConfigError(f"The table has both {path} and fields inside it. Name one in Experiment.dataset_columns.")
    return {key: _nested(specs, f"{path}/{key}") for key in sorted(keys)} if keys else specs[path]


def save_table(data: Any, folder: Path, given: Given | None, needs_rewards: bool) -> Path:
    """Checks a DataFrame or a dict of arrays, and writes the columns in use to an NPZ file, which every role can read.

    The file is named after its content, so the same data makes the same config.
    """
    table = InMemory(data)
    dataset = TableDataset(given, needs_rewards)
    arrays = table.arrays(dataset.add(table))
    dataset.finish()
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    path = folder / f"table-{digest.hexdigest()[:12]}.npz"
    try:
        with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():  # `np.savez` would take some names for its own arguments.
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.ascontiguousarray(array), allow_pickle=False)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another root_dir.") from None
    return path
