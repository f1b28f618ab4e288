"""Lays out a run in progress, as one screen or as one line. Pure functions."""

import dataclasses
import enum
import math
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import RoleStatus, Status

WIDTH = 80
_LABEL_WIDTH = 9
_BAR_WIDTH = 22
_SPARKLINE_WIDTH = 30
_MOST_ROLES = 6
_LEVELS = "▁▂▃▄▅▆▇█"


class RoleState(enum.Enum):
    STARTING = "starting"
    OK = "ok"
    DONE = "done"
    RESTARTING = "restarting"
    SILENT = "silent"
    STUCK = "stuck"


_HEALTHY_STYLES = {RoleState.STARTING: "dim", RoleState.OK: "green", RoleState.DONE: "dim"}


@dataclasses.dataclass(frozen=True)
class Progress:
    """What is known of a run. With several learners, the counts are those of the slowest."""

    status: Status | None = None
    children: Sequence[tuple[str, RoleState | None]] = ()  # Each role, with its state if the server cannot know it.
    env_steps: int | None = None
    max_env_steps: int | None = None
    steps_per_second: float = 0.0
    updates_per_second: float = 0.0
    seconds_left: float | None = None
    returns: Sequence[float] = ()
    returns_of: str = ""  # Whose they are, if that is not obvious.


def sparkline(values: Sequence[float], width: int) -> str:
    """Returns the whole history of `values` as bars, averaged down to at most `width`."""
    count = min(width, len(values))
    parts = [values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)]
    means = [sum(part) / len(part) for part in parts]
    low = min(means, default=0)
    span = (max(means, default=0) - low) or 1
    return "".join(_LEVELS[round((mean - low) / span * (len(_LEVELS) - 1))] for mean in means)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def number(value: float) -> str:
    """Formats a return, with enough digits whether it is near 1 or in the thousands."""
    return f"{value:.3f}" if abs(value) < 10 and value % 1 else f"{value:,.1f}"


def _short(count: float) -> str:
    """Formats a count with three digits, such as 12.3k."""
    power = min(int(math.log10(max(count, 1)) // 3), 3)
    return f"{count / 1000**power:.3g}{' kMG'[power]}".strip().replace("1e+03", "1000")


def line(progress: Progress) -> str:
    """Returns the progress as one plain line, for a log or a pipe."""
    if progress.env_steps is None:
        return "starting"
    share = f" ({min(1, progress.env_steps / progress.max_env_steps):.0%})" if progress.max_env_steps else ""
    parts = [f"{progress.env_steps:,} steps{share}", f"{progress.steps_per_second:,.0f} steps/s"]
    parts.append(f"{progress.updates_per_second:,.0f} updates/s")
    if progress.returns:
        parts.append(f"{progress.returns_of} return {number(progress.returns[-1])}".strip())
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)


def screen(progress: Progress, width: int = WIDTH, ascii_only: bool = False) -> RenderableType:
    """Returns the whole screen, for a terminal or a notebook."""
    content_width = min(width, WIDTH) - _LABEL_WIDTH
    grid = Table.grid()
    grid.add_column(style="bold", width=_LABEL_WIDTH)
    grid.add_column(width=content_width)
    grid.add_row("Progress", _bar(progress))
    grid.add_row("Return", _returns(progress, ascii_only))
    grid.add_row("Speed", f"{progress.steps_per_second:,.0f} steps/s   {progress.updates_per_second:,.0f} updates/s")
    grid.add_row("Replay", _replay(progress.status))
    grid.add_row("Roles", _roles(progress, content_width))
    words = explain.bottleneck(progress.status) if progress.status and progress.env_steps is not None else "Starting."
    # Two lines at least, so that the screen keeps its height as the sentence changes.
    grid.add_row("Limit\n", Text(words))
    return Group("", grid)


def _bar(progress: Progress) -> RenderableType:
    steps = progress.env_steps or 0
    total = progress.max_env_steps
    left = "" if progress.seconds_left is None else f"   {duration(progress.seconds_left)} left"
    if not total:
        return f"{steps:,} steps{left}"
    row = Table.grid(padding=(0, 1))
    words = f"{min(1, steps / total):4.0%}   {_short(steps)} of {_short(total)} steps{left}"
    bar = ProgressBar(total, steps, _BAR_WIDTH, complete_style="cyan", finished_style="green")
    row.add_row(bar, Text(words, no_wrap=True))
    return row


def _returns(progress: Progress, ascii_only: bool) -> Text:
    if not progress.returns:
        return Text(f"no {'episode' if progress.returns_of else 'eval'} yet", "dim")
    sparks = sparkline(progress.returns, _SPARKLINE_WIDTH)
    sparks = sparks.translate(str.maketrans(_LEVELS, "_.:-=+*#")) if ascii_only else sparks
    best = f"   best {number(max(progress.returns))}   {progress.returns_of}".rstrip()
    parts = ((sparks, "cyan"), "  ", (number(progress.returns[-1]), "bold"), (best, "dim"))
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _replay(status: Status | None) -> Text:
    if not status:
        return Text("starting", "dim")
    if explain.is_offline(status):
        return Text("none: the learner reads the dataset", "dim")
    tables = status["tables"].values()
    size = sum(table["size"] * table["steps_per_item"] for table in tables)
    capacity = sum(table["max_size"] * table["steps_per_item"] for table in tables)
    lags = [lag for lag in explain.policy_lags(status).values() if lag is not None]
    lag = f"   policy lag {max(lags):.1f}" if lags else ""
    return Text(f"{_short(size)} of {_short(capacity)} steps ({size / capacity:.0%} full){lag}")


def _reported_state(name: str, role: RoleStatus | None, has_status: bool) -> RoleState:
    """Returns a role's state as the server sees it."""
    if name == "replay":
        return RoleState.OK if has_status else RoleState.STARTING
    if role is None or role["activity"] == Activity.STARTING:
        return RoleState.STARTING
    if explain.trouble(role):
        return RoleState.SILENT if role["state"] == "silent" else RoleState.STUCK
    return RoleState.DONE if role["state"] == "left" else RoleState.OK


def _grouped(states: dict[str, RoleState]) -> dict[str, RoleState]:
    """Replaces healthy roles by their count, so that those in trouble stand out, unless there are many of those too."""
    for kind in ("collect", "env", "train"):
        for state in dict.fromkeys(states.values()):
            alike = {name for name, own in states.items() if name.startswith(kind) and own == state}
            if len(alike) > (1 if state in _HEALTHY_STYLES else _MOST_ROLES):
                states = {name: own for name, own in states.items() if name not in alike}
                states[f"{kind} x{len(alike)}"] = state
    return states


def _roles(progress: Progress, width: int) -> Text:
    """Returns each role's name and state, in lines of at most `width`."""
    oldest_first = sorted(progress.status["roles"] if progress.status else (), key=lambda role: -role["heartbeat_age"])
    latest = {role["name"]: role for role in oldest_first}
    has_status = bool(progress.status)
    states = {name: known or _reported_state(name, latest.get(name), has_status) for name, known in progress.children}
    if len(states) > _MOST_ROLES:
        states = _grouped(states)
    lines = [Text()]
    for name, state in states.items():
        entry = Text.assemble(f"{name} ", (state.value, _HEALTHY_STYLES.get(state, "red")))
        if len(lines[-1]) + len(entry) > width:
            lines.append(Text())
        lines[-1] += entry + "   "
    for row in lines:
        row.rstrip()
    return Text("\n").join(lines)
