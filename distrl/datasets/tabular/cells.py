"""Turns a table's cells into finite numbers, and names any cell that is none."""

import bisect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrl.core.errors import ConfigError

Cells = Any  # One column of some rows: a NumPy array of numbers, or an Arrow array of text.
Place = Callable[[int], str]  # Says where the cell at this index is, with its file.

_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_MARKS = {".": "point", ",": "comma"}
_LARGEST = float(np.finfo(np.float32).max)


class NumberReader:
    """Reads the numbers of one file, whose decimal mark is likely to be `usual_mark`. Call `finish` at its end."""

    def __init__(self, usual_mark: str = ".") -> None:
        self._usual_mark = usual_mark
        self._first_with: dict[str, str] = {}  # By mark, the first cell that has it, in words.
        self._decimal_marks: set[str] = set()  # Those that some cell has where no thousands separator can be.

    def numbers(self, cells: Cells, place: Place) -> np.ndarray:
        """Returns the cells as finite numbers, or raises `ConfigError`."""
        values = cells if isinstance(cells, np.ndarray) else self._parsed(cells, place)
        if values.dtype.kind == "f" and not (is_finite := np.abs(values) <= np.float64(_LARGEST)).all():
            index = tuple(np.argwhere(~is_finite)[0])
            problem = "is empty or NaN" if np.isnan(values[index]) else f"is {values[index]}, which is too large"
            refuse_cell(place(index[0]), problem)
        return values

    def finish(self) -> None:
        """Raises `ConfigError` if a mark may have been a thousands separator."""
        for mark in self._first_with.keys() - self._decimal_marks - {self._usual_mark}:
            raise ConfigError(
                f"{self._first_with[mark]}, whose {_MARKS[mark]} may separate decimals or thousands. Save the file "
                f"without thousands separators, and with a decimal {_MARKS[self._usual_mark]}."
            )

    def _parsed(self, text: Any, place: Place) -> np.ndarray:
        plain = text
        for mark in _MARKS:
            has_mark = pc.match_substring(text, mark)
            if not has_mark.true_count:
                continue
            first = pc.index(has_mark, True).as_py()
            self._first_with.setdefault(mark, f"{place(first)} is {text[first].as_py()!r:.80}")
            if mark not in self._decimal_marks and not _may_be_thousands(text.filter(has_mark)):
                self._decimal_marks.add(mark)
            plain = pc.replace_substring(plain, ",", ".") if mark == "," else plain
        values = _as_floats(plain)
        if values is None:
            plain = pc.replace_substring(pc.utf8_lower(plain), "\N{MINUS SIGN}", "-")
            flag = pc.index_in(plain, pa.array(_FLAGS))
            plain = pc.coalesce(pa.array(_FLAGS.values()).take(flag), plain)
            values = _as_floats(plain)
        if values is None:
            bad = bisect.bisect(range(len(plain)), False, key=lambda index: _as_floats(plain[: index + 1]) is None)
            cell = text[bad].as_py()
            refuse_cell(place(bad), f"is {cell!r:.80}, which is no number" if cell else "is empty")
        if len(self._first_with) > 1:
            cells = ", and ".join(self._first_with.values())
            raise ConfigError(f"{cells}. Save the file with one decimal mark, and without thousands separators.")
        return values


def refuse_cell(place: str, problem: str) -> NoReturn:
    raise ConfigError(f"{place} {problem}. Correct it, or remove that row and start a new episode after it.")


def as_text(cells: Any) -> Any:
    """Returns an Arrow array as text without outer spaces. A missing value is empty."""
    return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))


def _may_be_thousands(text: Any) -> bool:
    return not pc.match_substring_regex(text, _THOUSANDS).false_count


def _as_floats(text: Any) -> np.ndarray | None:
    try:
        return np.asarray(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
