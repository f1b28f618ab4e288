"""Draws learning curves. It needs the `plot` extra, and no display."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from distrl.tools.curves import Curve, Group, Run, best_of

Series = dict[str, list[Curve]]  # By label, a curve for each seed.

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_DASHES = ("-", "--", ":", "-.")
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "grid.color": "#ebebeb",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    "legend.frameon": False,
}
_WIDTH, _ROW_HEIGHT = 11.0, 4.0
_LEGEND_CHARACTERS = 120


def draw(groups: Mapping[str, Sequence[Group]]) -> Figure:
    """A row for each env's returns and one for its teams', and two for a population."""
    rows: list[Callable[[Any], None]] = []
    for env, env_groups in groups.items():
        first = env_groups[0].runs[0]
        title = f"{first.algorithm} on {env}" if len({group.runs[0].algorithm for group in env_groups}) == 1 else env
        is_alone = len(env_groups) == len(env_groups[0].runs) == 1
        if not (is_alone and first.lineages):
            measure = " or ".join(dict.fromkeys(group.runs[0].measure for group in env_groups))
            rows.append(functools.partial(_returns, title, measure, _series(env_groups, _policies)))
        if teams := _series(env_groups, lambda run: {"team": run.team} if run.team else {}):
            rows.append(functools.partial(_returns, f"{title}: all agents together", "Team's eval return", teams))
        for run in (group.runs[0] for group in env_groups if group.runs[0].lineages):
            where = title if is_alone else run.root.resolve().name
            rows.append(functools.partial(_members, f"{where}: a population of {len(run.lineages)}", run))
            names = list(dict.fromkeys(k for rows in run.lineages.values() for k in rows[-1]["hyperparameters"]))
            rows += [functools.partial(_hyperparameters, run, names[i : i + 3]) for i in range(0, len(names), 3)]
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * len(rows)), layout="constrained")
        for row, part in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
            row(part)
    return figure


def _policies(run: Run) -> dict[str, Curve]:
    others = {name: curve for name, curve in run.returns.items() if name not in run.lineages}
    return ({"best member": best_of([run.returns[name] for name in run.lineages])} if run.lineages else {}) | others


def _series(groups: Sequence[Group], curves_of: Callable[[Run], Mapping[str, Curve]]) -> Series:
    series: Series = {}
    for group in groups:
        each = [curves_of(run) for run in group.runs]
        names = list(dict.fromkeys(name for curves in each for name in curves))
        for name in names:
            found = [curves[name] for curves in each if name in curves]
            label = group.label if names == ["main"] else ": ".join(filter(None, (group.label, name)))
            label = label or group.runs[0].algorithm
            series[f"{label} ({len(found)} seeds)" if len(found) > 1 else label] = found
    return series


def _pen(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)], "linewidth": 1.8}


def _returns(title: str, quantity: str, series: Series, part: Any, notes: Mapping[str, Any] | None = None) -> None:
    by_steps, by_time = part.subplots(1, 2, sharey=True)
    longest = max(curve.seconds[-1] for curves in series.values() for curve in curves)
    unit, seconds = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    for index, curves in enumerate(series.values()):
        _band(by_steps, [(curve.steps, curve.values) for curve in curves], _pen(index))
        _band(by_time, [(curve.seconds / seconds, curve.values) for curve in curves], _pen(index))
    _label_steps(by_steps, quantity)
    by_time.set_xlabel(f"Training time ({unit})")
    if any(len(curves) > 1 for curves in series.values()):
        by_time.set_title("mean and range over seeds", loc="right", fontsize=9, color="#777777")
    keys = {label: Line2D([], [], **_pen(index)) for index, label in enumerate(series)} | dict(notes or {})
    widths = sorted((len(label) + 8 for label in keys), reverse=True)
    columns = max(1, int((np.cumsum(widths) <= _LEGEND_CHARACTERS).sum()))
    part.legend(keys.values(), [*map(_literal, keys)], loc="outside lower center", ncols=columns)
    part.suptitle(_literal(title), x=0.01, ha="left", fontweight="bold")


def _band(axes: Any, lines: Sequence[tuple[np.ndarray, np.ndarray]], pen: dict[str, Any]) -> None:
    """The mean stops with the shortest run, since it would jump there. Longer runs go on as thin lines."""
    end = min(x[-1] for x, _ in lines)
    grid = np.unique(np.concatenate([x[x <= end] for x, _ in lines]))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    axes.plot(grid, values.mean(0), marker="o" if len(grid) == 1 else "", **pen)
    if len(lines) > 1:
        axes.fill_between(grid, values.min(0), values.max(0), color=pen["color"], alpha=0.16, linewidth=0)
        for x, y in lines:
            tail = np.append(end, x[x > end])
            axes.plot(tail, np.interp(tail, x, y), **pen | {"linewidth": 0.8, "alpha": 0.6})


def _members(title: str, run: Run, part: Any) -> None:
    series = {name: [run.returns[name]] for name in (*run.lineages, *run.returns)}
    key = Line2D([], [], linestyle="", marker="o", markerfacecolor="#bbbbbb", markeredgecolor="#444444")
    has_clones = any("parent" in event for lineage in run.lineages.values() for event in lineage)
    _returns(title, run.measure, series, part, {"clone, filled as its parent": key} if has_clones else {})
    for name, lineage in run.lineages.items():
        steps, curve = [event["env_steps"] for event in lineage], run.returns[name]
        _mark_clones(part.axes[0], run, name, np.interp(steps, curve.steps, curve.values))


def _hyperparameters(run: Run, names: Sequence[str], part: Any) -> None:
    for name, axes in zip(names, part.subplots(1, len(names), squeeze=False).flat, strict=True):
        seen: list[float] = []
        for index, (member, lineage) in enumerate(run.lineages.items()):
            values = np.array([event["hyperparameters"].get(name, np.nan) for event in lineage])
            steps = [event["env_steps"] for event in lineage]
            end = max(steps[-1], run.returns[member].steps[-1])
            axes.step([*steps, end], [*values, values[-1]], where="post", **_pen(index))
            _mark_clones(axes, run, member, values)
            seen += values[np.isfinite(values)].tolist()
        if min(seen) > 0 and max(seen) > 10 * min(seen):
            axes.set_yscale("log")
        _label_steps(axes, name)


def _mark_clones(axes: Any, run: Run, member: str, heights: np.ndarray) -> None:
    """`heights` has an entry for each event in the member's lineage."""
    colours = {name: _pen(index)["color"] for index, name in enumerate(run.lineages)}
    for event, height in zip(run.lineages[member], heights, strict=True):
        if "parent" in event:
            fill = colours.get(event["parent"], "white")
            axes.plot(event["env_steps"], height, "o", ms=6, mew=1.3, mfc=fill, mec=colours[member], zorder=3)


def _label_steps(axes: Any, quantity: str) -> None:
    axes.set(xlabel="Env steps", ylabel=quantity)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _literal(text: str) -> str:
    """Matplotlib reads what stands between two dollar signs as a formula."""
    return text.replace("$", r"\$")
