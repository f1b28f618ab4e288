"""Reads a table some rows at a time: from a CSV, Parquet or NPZ file, or from memory. Nothing is unpickled."""

import abc
import contextlib
import csv
import functools
import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from distrl.core.errors import ConfigError
from distrl.datasets.tabular.cells import Cells, as_text
from distrl.datasets.tabular.columns import Given, is_header

_CHUNK_BYTES = 4 << 20
_DELIMITERS = ",;\t|"
_LINES_TO_SEARCH = 100  # For the header.
_LINES_OF_A_HEADER = 20  # A quoted name may hold a line break.
_UNREADABLE = (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error, pa.ArrowException)

Chunk = tuple[np.ndarray, dict[str, Cells]]  # The numbers of some rows, and their cells by column.


class Table(abc.ABC):
    """One table. `name` is for messages, and `names` are those of its columns."""

    name: str
    names: list[str]
    usual_mark = "."  # Between a number's whole part and its decimals, in text.

    @abc.abstractmethod
    def chunks(self, wanted: Sequence[str]) -> Iterator[Chunk]:
        """Yields all rows in order, with the cells of the `wanted` columns."""

    def place(self, row: int, column: str) -> str:
        """Says where a cell is."""
        return f"{self.name}, row {row} (counting from 0), column {column!r}"


@contextlib.contextmanager
def opened(path: Path, given: Given) -> Iterator[Table]:
    """Yields the table in a file. A failure to read it, in the block too, becomes a `ConfigError`."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise ConfigError(f"There is no file {path}. Correct the path, which counts from {Path.cwd()}.")
    try:
        yield _Npz(path) if suffix == ".npz" else _Parquet(path) if suffix == ".parquet" else _Csv(path, given)
    except ConfigError:
        raise
    except _UNREADABLE as error:
        raise ConfigError(f"{path} cannot be read as {suffix[1:].upper()}: {error!s:.300}. Save it again.") from None


class _Csv(Table):
    """A text file. Its header is the first line that names a column of the action, and that shows the delimiter too."""

    def __init__(self, path: Path, given: Given) -> None:
        self.name = str(path)
        with path.open("rb") as file:
            self._lines = file.read(_CHUNK_BYTES).splitlines(keepends=True)[:_LINES_TO_SEARCH]
        text = [line.decode("utf-8-sig", "replace") for line in self._lines]
        if not text or "\0" in "".join(text):
            raise ConfigError(f"{path} is empty, or is not text in UTF-8. Save it as CSV in that encoding.")
        candidates = []
        for start, delimiter in itertools.product(range(len(text)), _DELIMITERS):
            reader = csv.reader(text[start : start + _LINES_OF_A_HEADER], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in next(reader)]
            rank = (is_header(names, given), sum(map(bool, names)), -start)
            candidates.append((rank, names, delimiter, start + 1, start + reader.line_num))
        _, self.names, self._delimiter, self._header_row, self._header_lines = max(candidates)
        self.usual_mark = "," if self._delimiter == ";" else "."

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, row {row}, column {column!r}"

    def chunks(self, wanted: Sequence[str]) -> Iterator[Chunk]:
        misfits: list[Any] = []  # The rows with another number of cells than the header.

        def note(row: Any) -> str:
            misfits.append(row)
            return "error" if row.text.replace(self._delimiter, "").strip() else "skip"

        keys = [str(index) for index in range(len(self.names))]  # Names may repeat, or be empty.
        options = (
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=_CHUNK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
        )
        last_row = 0
        with pa.OSFile(self.name) as file:
            file.seek(sum(map(len, self._lines[: self._header_lines])))
            try:
                for batch in pyarrow.csv.open_csv(file, *options) if file.tell() < file.size() else ():
                    skipped = [row.number for row in misfits]
                    rows = np.setdiff1d(last_row + 1 + np.arange(len(batch) + len(skipped)), skipped, True)
                    rows = rows[: len(batch)]
                    last_row = rows[-1] if len(rows) else last_row
                    yield self._filled_rows(rows + self._header_row, batch, wanted)
            except pa.ArrowInvalid:
                if not (misfits and note(row := misfits[-1]) == "error"):
                    raise
                raise ConfigError(
                    f"{self.name}, row {row.number + self._header_row} has {row.actual_columns} cells, and the header "
                    f"has {row.expected_columns}: {row.text!r:.200}. Correct or remove it."
                ) from None

    def _filled_rows(self, rows: np.ndarray, batch: Any, wanted: Sequence[str]) -> Chunk:
        """Returns the `wanted` cells without spaces and quotes around them, less the rows that are wholly empty."""
        columns = [pc.ascii_trim(column, ' \t"') for column in batch.columns]
        is_filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        cells = {name: columns[self.names.index(name)].filter(is_filled) for name in wanted}
        return rows[np.asarray(is_filled)], {name: _checked_text(text) for name, text in cells.items()}


def _checked_text(text: Any) -> Any:
    """Returns text without outer spaces of any kind. What is not UTF-8 is replaced, so that a message can show it."""
    if not pc.string_is_ascii(text).false_count:
        return text
    return as_text(pa.array([cell.decode(errors="replace") for cell in text.cast(pa.binary()).to_pylist()]))


class _Parquet(Table):
    """A Parquet file. A cell may hold a list of numbers, and the fields of a struct are columns."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=_CHUNK_BYTES // 16, pre_buffer=False)
        self.names = _flat(self._file.schema_arrow.empty_table()).column_names

    def chunks(self, wanted: Sequence[str]) -> Iterator[Chunk]:
        about = self._file.metadata
        groups = [about.row_group(index) for index in range(about.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        size = math.ceil(_CHUNK_BYTES / 8 * max(about.num_rows, 1) / max(values, 1))
        start = 0
        for batch in self._file.iter_batches(size, columns=list(wanted), use_threads=False):
            table = _flat(pa.Table.from_batches([batch]))
            rows = start + np.arange(len(table))
            start += len(table)
            yield rows, {name: self._cells(table[name].combine_chunks(), rows, name) for name in wanted}

    def _cells(self, column: Any, rows: np.ndarray, name: str) -> Cells:
        shape = [len(column)]
        while pa.types.is_nested(column.type):
            lengths = np.asarray(pc.list_value_length(column).fill_null(0)).reshape(len(rows), -1)
            usual = int(np.median(lengths))
            for index in np.flatnonzero((lengths != usual).any(1)):
                raise ConfigError(f"{self.place(rows[index], name)} must have {usual} numbers, like the other rows.")
            shape.append(usual)
            column = column.flatten()
        if len(shape) > 1 or pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values = column.to_numpy(zero_copy_only=False)
            return (values.astype(float) if values.dtype == object else values).reshape(shape)
        return as_text(column)


def _flat(table: Any) -> Any:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


class _ArrayTable(Table):
    """A table whose columns are arrays, with a row for each entry of their first axis."""

    def chunks(self, wanted: Sequence[str]) -> Iterator[Chunk]:
        with contextlib.ExitStack() as stack:
            columns = {name: self._column(name, stack) for name in wanted}
            lengths = {name: column.shape[0] if column.shape else 0 for name, column in columns.items()}
            if len(set(lengths.values())) > 1:
                words = ", ".join(f"{name!r} has {count:,}" for name, count in lengths.items())
                raise ConfigError(f"{self.name} needs as many rows in each column, one for each step, but {words}.")
            count = lengths[wanted[0]]
            size = math.ceil(_CHUNK_BYTES / 8 / max(1, sum(math.prod(x.shape[1:]) for x in columns.values())))
            for start in range(0, count, size):
                end = min(start + size, count)
                parts = {name: column[start:end] for name, column in columns.items()}
                cells = {name: x if x.dtype.kind in "biuf" else _text_of(x) for name, x in parts.items()}
                yield np.arange(start, end), cells

    @abc.abstractmethod
    def _column(self, name: str, stack: contextlib.ExitStack) -> Any:
        """Returns what has the column's `shape`, and gives its rows as consecutive slices."""


def _text_of(cells: np.ndarray) -> Any:
    return as_text(pa.array(map(" ".join, cells.astype(str).reshape(len(cells), -1)), pa.string()))


class _Npz(_ArrayTable):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        with zipfile.ZipFile(path) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def _column(self, name: str, stack: contextlib.ExitStack) -> Any:
        file = stack.enter_context(stack.enter_context(zipfile.ZipFile(self.name)).open(f"{name}.npy"))
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_by_column, dtype = read_header(file)
        if dtype.hasobject:
            raise ConfigError(
                f"{self.name} has Python objects in {name!r}, which only unpickling could read. Save plain arrays."
            )
        if is_by_column:  # Its rows are not stored one after another.
            return np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        return _StoredArray(file, shape, dtype)


class _StoredArray:
    """An array in an open file. Each slice must begin where the last one ended."""

    def __init__(self, file: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self._file = file
        self._dtype = dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shape[1:])
        return np.frombuffer(self._file.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)


class InMemory(_ArrayTable):
    """A DataFrame, or a dict of arrays, which may hold further dicts."""

    def __init__(self, data: Any) -> None:
        self.name = f"The {type(data).__name__}"
        if any(getattr(getattr(data, "index", None), "names", ())):  # A named index of pandas may be the episode.
            data = data.reset_index(allow_duplicates=True)
        columns = list(_columns_of(data))
        self.names = [name for name, _ in columns]
        self._columns = dict(columns)

    def _column(self, name: str, stack: contextlib.ExitStack | None = None) -> np.ndarray:
        column = self._columns[name]
        with contextlib.suppress(ValueError):  # Its cells have several shapes.
            if (array := np.asarray(column)).dtype != object:
                return array
        cells = [np.asarray(cell) for cell in column]
        for row, cell in enumerate(cells):
            if cell.dtype == object and str(cell) in ("None", "<NA>", "NaT"):
                raise ConfigError(f"{self.place(row, name)} is empty. Correct it.")
            if cell.shape != cells[0].shape:
                raise ConfigError(f"{self.place(row, name)} has shape {cell.shape}, and row 0 has {cells[0].shape}.")
        array = np.array(cells)
        return array.astype(str) if array.dtype == object else array

    def arrays(self, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the `wanted` columns as arrays that need no pickling."""
        return {name: self._column(name) for name in wanted}


def _columns_of(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in data if isinstance(data, Mapping) else data.columns:
        if isinstance(data[key], Mapping):
            yield from _columns_of(data[key], f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", data[key]
