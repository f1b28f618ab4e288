"""Draws learning curves. It needs the `plot` extra, and no display."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from distrl.core.statistics import interval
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
_WIDTH = 11.0
_ROW_HEIGHT = 4.0
_LEGEND_CHARACTERS = 120


def draw(groups: Mapping[str, Sequence[Group]]) -> Figure:
    """Returns a figure with rows for each env: its returns, each cost, its teams' returns, and any population."""
    rows: list[Callable[[Any], None]] = []
    for env, env_groups in groups.items():
        first = env_groups[0].runs[0]
        title = f"{first.algorithm} on {env}" if len({group.runs[0].algorithm for group in env_groups}) == 1 else env
        is_alone = len(env_groups) == len(env_groups[0].runs) == 1
        if not (is_alone and first.lineages):
            measure = " or ".join(dict.fromkeys(group.runs[0].measure for group in env_groups))
            rows.append(functools.partial(_draw_returns, title, measure, _series(env_groups, _policy_curves)))
        for cost in dict.fromkeys(name for group in env_groups for name in group.runs[0].costs):
            rows.append(functools.partial(_draw_cost, title, cost, env_groups))
        if teams := _series(env_groups, lambda run: {"team": run.team} if run.team else {}):
            rows.append(functools.partial(_draw_returns, f"{title}: all agents together", "Team's eval return", teams))
        for run in (group.runs[0] for group in env_groups if group.runs[0].lineages):
            where = title if is_alone else run.root.resolve().name
            rows.append(functools.partial(_draw_members, f"{where}: a population of {len(run.lineages)}", run))
            latest = [lineage[-1]["hyperparameters"] for lineage in run.lineages.values()]
            names = list(dict.fromkeys(name for values in latest for name in values))
            rows += [functools.partial(_draw_hyperparameters, run, names[i : i + 3]) for i in range(0, len(names), 3)]
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * len(rows)), layout="constrained")
        for row, subfigure in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
            row(subfigure)
    return figure


def _policy_curves(run: Run) -> dict[str, Curve]:
    """Returns a run's curves by label, with a population's members reduced to their best."""
    others = {name: curve for name, curve in run.returns.items() if name not in run.lineages}
    members = [run.returns[name] for name in run.lineages]
    return {"best member": best_of(members)} | others if members else others


def _series(groups: Sequence[Group], curves_of: Callable[[Run], Mapping[str, Curve]]) -> Series:
    """Gathers the curves that `curves_of` gives for each seed of each group, under a label for the legend."""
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


def _line_style(index: int) -> dict[str, Any]:
    """Returns the colour and the dashes of the line with this number."""
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)], "linewidth": 1.8}


def _draw_returns(
    title: str, quantity: str, series: Series, subfigure: Any, notes: Mapping[str, Any] | None = None
) -> None:
    """Draws curves by env steps and by time, side by side. `notes` are further entries for the legend."""
    by_steps, by_time = subfigure.subplots(1, 2, sharey=True)
    longest = max(curve.seconds[-1] for curves in series.values() for curve in curves)
    unit, seconds = _time_unit(longest)
    for index, curves in enumerate(series.values()):
        _draw_band(by_steps, [(curve.steps, curve.values) for curve in curves], _line_style(index))
        _draw_band(by_time, [(curve.seconds / seconds, curve.values) for curve in curves], _line_style(index))
    _label_steps(by_steps, quantity)
    by_time.set_xlabel(f"Training time ({unit})")
    if any(len(curves) > 1 for curves in series.values()):
        by_time.set_title("mean and its 95% interval over seeds", loc="right", fontsize=9, color="#777777")
    keys = {label: Line2D([], [], **_line_style(index)) for index, label in enumerate(series)} | dict(notes or {})
    widths = sorted((len(label) + 8 for label in keys), reverse=True)
    columns = max(1, int((np.cumsum(widths) <= _LEGEND_CHARACTERS).sum()))
    subfigure.legend(keys.values(), [*map(_escape, keys)], loc="outside lower center", ncols=columns)
    subfigure.suptitle(_escape(title), x=0.01, ha="left", fontweight="bold")


def _draw_cost(title: str, cost: str, groups: Sequence[Group], subfigure: Any) -> None:
    """Draws a constrained cost, and each limit that it had."""
    series = _series(groups, lambda run: {"main": run.costs[cost][0]} if cost in run.costs else {})
    limits = sorted({group.runs[0].costs[cost][1] for group in groups if cost in group.runs[0].costs})
    style: dict[str, Any] = {"color": "#444444", "linestyle": "--", "linewidth": 1.2}
    key = {f"limit: {', '.join(f'{limit:g}' for limit in limits)}": Line2D([], [], **style)}
    _draw_returns(f"{title}: {cost}", _escape(f"An episode's {cost}"), series, subfigure, key)
    for axes, limit in itertools.product(subfigure.axes, limits):
        axes.axhline(limit, **style)


def _time_unit(longest: float) -> tuple[str, int]:
    """Returns the name and the seconds of a unit that suits an axis of `longest` seconds."""
    if longest > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if longest > 300 else ("seconds", 1)


def _draw_band(axes: Any, lines: Sequence[tuple[np.ndarray, np.ndarray]], style: dict[str, Any]) -> None:
    """Draws the mean of several lines, and its 95% interval.

    The mean stops with the shortest run, since it would jump there. Longer runs go on as thin lines.
    """
    end = min(x[-1] for x, _ in lines)
    grid = np.unique(np.concatenate([x[x <= end] for x, _ in lines]))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    axes.plot(grid, values.mean(0), marker="o" if len(grid) == 1 else "", **style)
    if len(lines) > 1:
        axes.fill_between(grid, *interval(values), color=style["color"], alpha=0.16, linewidth=0)
        for x, y in lines:
            tail = np.append(end, x[x > end])
            axes.plot(tail, np.interp(tail, x, y), **style | {"linewidth": 0.8, "alpha": 0.6})


def _draw_members(title: str, run: Run, subfigure: Any) -> None:
    """Draws the return of each member of a population, and marks its clones."""
    series = {name: [run.returns[name]] for name in (*run.lineages, *run.returns)}
    key = Line2D([], [], linestyle="", marker="o", markerfacecolor="#bbbbbb", markeredgecolor="#444444")
    has_clones = any("parent" in event for lineage in run.lineages.values() for event in lineage)
    _draw_returns(title, run.measure, series, subfigure, {"clone, filled as its parent": key} if has_clones else {})
    for name, lineage in run.lineages.items():
        steps = [event["env_steps"] for event in lineage]
        curve = run.returns[name]
        _mark_clones(subfigure.axes[0], run, name, np.interp(steps, curve.steps, curve.values))


def _draw_hyperparameters(run: Run, names: Sequence[str], subfigure: Any) -> None:
    """Draws a panel for each of `names`, with each member's value over time."""
    for name, axes in zip(names, subfigure.subplots(1, len(names), squeeze=False).flat, strict=True):
        seen: list[float] = []
        for index, (member, lineage) in enumerate(run.lineages.items()):
            values = np.array([event["hyperparameters"].get(name, np.nan) for event in lineage])
            steps = [event["env_steps"] for event in lineage]
            end = max(steps[-1], run.returns[member].steps[-1])
            axes.step([*steps, end], [*values, values[-1]], where="post", **_line_style(index))
            _mark_clones(axes, run, member, values)
            seen += values[np.isfinite(values)].tolist()
        if min(seen) > 0 and max(seen) > 10 * min(seen):
            axes.set_yscale("log")
        _label_steps(axes, name)


def _mark_clones(axes: Any, run: Run, member: str, heights: np.ndarray) -> None:
    """Draws a dot wherever a member was cloned. `heights` has an entry for each event in its lineage."""
    colours = {name: _line_style(index)["color"] for index, name in enumerate(run.lineages)}
    for event, height in zip(run.lineages[member], heights, strict=True):
        if "parent" in event:
            fill = colours.get(event["parent"], "white")
            axes.plot(event["env_steps"], height, "o", ms=6, mew=1.3, mfc=fill, mec=colours[member], zorder=3)


def _label_steps(axes: Any, quantity: str) -> None:
    axes.set(xlabel="Env steps", ylabel=quantity)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _escape(text: str) -> str:
    """Escapes dollar signs, between which Matplotlib would read a formula."""
    return text.replace("$", r"\$")
