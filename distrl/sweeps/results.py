"""Writes what a sweep ends with: a ranked table, `results.csv`, `results.png`, `best.gin`, and the link `best`."""

import ast
import contextlib
import csv
import importlib
import io
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from distrl.core.errors import missing_module
from distrl.core.statistics import interval
from distrl.sweeps.space import Values
from distrl.sweeps.study import Outcome, Study, number_of, outcome_of, scores_of
from distrl.system import files

Row = dict[str, Any]

RANKED = (Outcome.FINISHED, Outcome.PARTIAL)  # A trial with one of these can be the best.
_MOST_SHOWN = 30


def require_plots() -> Any:
    """Returns matplotlib's `Figure`, or says how to install it."""
    try:
        return importlib.import_module("matplotlib.figure").Figure
    except ImportError as error:
        raise missing_module("A sweep", error) from None


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)


def write(root: Path, study: Study, metric: str, config_of: Callable[[Values], str]) -> list[Row]:
    """Writes and prints the results. Returns the rows, best first, with the settings' own values."""
    ranked = [(_row(study, trial, metric), trial) for trial in study.trials()]
    ranked.sort(key=lambda pair: _rank(pair[0], metric))
    rows = [row for row, _ in ranked]
    if not rows:
        return rows
    names = list(ranked[0][1].params)
    with files.briefly_locked(root):
        files.write_text(root / "results.csv", as_csv(rows))
        _plot(root / "results.png", [row for row in rows if row["status"] in RANKED], names or ["trial"], metric)
        if rows[0]["status"] in RANKED:
            files.write_text(root / "best.gin", config_of(study.values(ranked[0][1])))
            if (root / "best").is_symlink():
                (root / "best").unlink()
            with contextlib.suppress(OSError):
                if rows[0]["root_dir"]:
                    (root / "best").symlink_to(Path(rows[0]["root_dir"]).relative_to(root))
    _print(rows, names, metric)
    return [row | study.values(trial) for row, trial in ranked]


def as_csv(rows: list[Row]) -> str:
    """Returns the rows as CSV. An apostrophe leads text that a spreadsheet would take for a formula or a number."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@.\d]|[\t\r]", value) else value

    text = io.StringIO()
    csv.writer(text).writerows([map(cell, rows[0]), *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def _row(study: Study, trial: Any, metric: str) -> Row:
    """Returns a trial's row of `results.csv`."""
    scores = scores_of(trial)
    low, high = map(float, interval(scores)) if len(scores) > 1 else (None, None)
    runs = list(study.folder(trial).glob("seed-*")) if study.is_here(trial) else []
    runs.sort(key=lambda path: (len(path.name), path))
    by_seed = zip(trial.user_attrs.get("scores", []), runs, strict=False)
    scored = [(score, run) for score, run in by_seed if score is not None]
    _, best_run = max(scored, default=(0, runs[0] if runs else ""))
    values = {name: _plain(value) for name, value in trial.params.items()}
    figures = {metric: statistics.mean(scores) if scores else None, "low": low, "high": high, "seeds": len(scores)}
    return {
        "trial": number_of(trial),
        "status": outcome_of(trial).value,
        **figures,
        **values,
        "root_dir": str(best_run),
        "error": trial.user_attrs.get("error", ""),
    }


def _plain(parameter: Any) -> Any:
    """Returns the number or the text that a label stands for, or else the label."""
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(parameter, str) and isinstance(value := ast.literal_eval(parameter), int | float | str):
            return value
    return parameter


def _rank(row: Row, metric: str) -> tuple[int, int, float]:
    """Returns a row's sort key. Among partial trials, one in which more seeds have the metric comes first."""
    seeds = row["seeds"] if row["status"] == Outcome.PARTIAL else 0
    return list(Outcome).index(row["status"]), -seeds, math.inf if row[metric] is None else -row[metric]


def _print(rows: list[Row], names: list[str], metric: str) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("trial", metric, "95% interval", *names, "status"):
        table.add_column(Text(heading), overflow="fold")
    for row in rows[:_MOST_SHOWN]:
        span = "" if row["low"] is None else f"{shown(row['low'])} to {shown(row['high'])}"
        table.add_row(*(Text(shown(x)) for x in (row["trial"], row[metric], span, *map(row.get, names), row["status"])))
    console = Console(force_jupyter=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _plot(path: Path, rows: list[Row], names: list[str], metric: str) -> None:
    """Draws a panel for each setting, with each finished trial's mean and interval."""
    columns = min(len(names), 3)
    lines = math.ceil(len(names) / columns)
    figure = require_plots()(figsize=(4.2 * columns, 3.6 * lines), layout="constrained")
    means = [row[metric] for row in rows]
    halves = [0 if row["high"] is None else row["high"] - row[metric] for row in rows]
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, place)
        xs = [row[name] for row in rows]
        if not all(type(x) in (int, float) for x in xs):
            kinds = sorted(set(map(str, xs)))
            xs = [kinds.index(str(x)) for x in xs]
            axes.set_xticks(range(len(kinds)), [kind[:24] for kind in kinds], rotation=20, parse_math=False)
            axes.set_xmargin(0.2)
        elif xs and 0 < min(xs) < max(xs) / 10:
            axes.set_xscale("log")
        axes.errorbar(xs, means, halves, fmt="o", color="#0072b2", alpha=0.7, capsize=3)
        axes.plot(xs[:1], means[:1], "*", color="#d55e00", markersize=14, zorder=3)
        axes.set(xlabel=name, ylabel=metric)
    with files.replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
