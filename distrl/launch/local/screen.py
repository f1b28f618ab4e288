"""Lays out a run in progress, as one screen or as one line. Pure functions."""

import dataclasses
import math
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import Status

WIDTH = 80
_LABEL, _BAR, _SPARKS = 9, 22, 30
_MOST_ROLES = 6
_LEVELS = "▁▂▃▄▅▆▇█"


@dataclasses.dataclass(frozen=True)
class Moment:
    """What is known of a run. With several learners, the counts are those of the slowest."""

    status: Status | None = None
    children: Sequence[tuple[str, str | None]] = ()  # Each role's name, and what the supervisor alone knows of it.
    env_steps: int | None = None
    max_env_steps: int | None = None
    steps_per_second: float = 0.0
    updates_per_second: float = 0.0
    seconds_left: float | None = None
    returns: Sequence[float] = ()
    returns_of: str = ""  # Whose they are, if that is not obvious.


def sparkline(values: Sequence[float], width: int) -> str:
    """The whole history, averaged down to at most `width` bars."""
    count = min(width, len(values))
    parts = [values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)]
    means = [sum(part) / len(part) for part in parts]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_LEVELS[round((mean - low) / ((high - low) or 1) * (len(_LEVELS) - 1))] for mean in means)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def number(value: float) -> str:
    """A return, with enough digits whether it is near 1 or in the thousands."""
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3f}" if value % 1 else f"{value:.1f}"


def _short(count: float) -> str:
    power = min(int(math.log10(max(count, 1)) // 3), 3)
    return f"{count / 1000**power:.3g}{' kMG'[power]}".strip().replace("1e+03", "1000")


def line(moment: Moment) -> str:
    if moment.env_steps is None:
        return "starting"
    share = f" ({min(1, moment.env_steps / moment.max_env_steps):.0%})" if moment.max_env_steps else ""
    parts = [f"{moment.env_steps:,} steps{share}", f"{moment.steps_per_second:,.0f} steps/s"]
    parts += [f"{moment.updates_per_second:,.0f} updates/s"]
    parts += [f"{moment.returns_of} return {number(moment.returns[-1])}".strip()] if moment.returns else []
    parts += [] if moment.seconds_left is None else [f"{duration(moment.seconds_left)} left"]
    return ", ".join(parts)


def screen(moment: Moment, width: int = WIDTH, ascii_only: bool = False) -> RenderableType:
    grid = Table.grid()
    grid.add_column(style="bold", width=_LABEL)
    grid.add_column(width=min(width, WIDTH) - _LABEL)
    grid.add_row("Progress", _progress(moment))
    grid.add_row("Return", _returns(moment, ascii_only))
    grid.add_row("Speed", f"{moment.steps_per_second:,.0f} steps/s   {moment.updates_per_second:,.0f} updates/s")
    grid.add_row("Replay", _replay(moment.status))
    grid.add_row("Roles", _roles(moment, min(width, WIDTH) - _LABEL))
    words = explain.bottleneck(moment.status) if moment.status and moment.env_steps is not None else "Starting."
    # Two lines at least, so that the screen keeps its height as the sentence changes.
    grid.add_row("Limit\n", Text(words))
    return Group("", grid)


def _progress(moment: Moment) -> RenderableType:
    steps, total = moment.env_steps or 0, moment.max_env_steps
    left = "" if moment.seconds_left is None else f"   {duration(moment.seconds_left)} left"
    if not total:
        return f"{steps:,} steps{left}"
    row = Table.grid(padding=(0, 1))
    words = f"{min(1, steps / total):4.0%}   {_short(steps)} of {_short(total)} steps{left}"
    row.add_row(
        ProgressBar(total, steps, _BAR, complete_style="cyan", finished_style="green"), Text(words, no_wrap=True)
    )
    return row


def _returns(moment: Moment, ascii_only: bool) -> Text:
    if not moment.returns:
        return Text(f"no {'episode' if moment.returns_of else 'eval'} yet", "dim")
    sparks = sparkline(moment.returns, _SPARKS)
    sparks = sparks.translate(str.maketrans(_LEVELS, "_.:-=+*#")) if ascii_only else sparks
    best = f"   best {number(max(moment.returns))}   {moment.returns_of}".rstrip()
    parts = ((sparks, "cyan"), "  ", (number(moment.returns[-1]), "bold"), (best, "dim"))
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _replay(status: Status | None) -> Text:
    if not status:
        return Text("starting", "dim")
    if explain.is_offline(status):
        return Text("none: the learner reads the dataset", "dim")
    size, room = (sum(t[key] * t["steps_per_item"] for t in status["tables"].values()) for key in ("size", "max_size"))
    lags = [lag for lag in explain.policy_lags(status).values() if lag is not None]
    lag = f"   policy lag {max(lags):.1f}" if lags else ""
    return Text(f"{_short(size)} of {_short(room)} steps ({size / room:.0%} full){lag}")


def _health(name: str, known: str | None, role: explain.Role | None, has_status: bool) -> tuple[str, str]:
    """A word for a role's state, and its style."""
    if known:
        return known, {"done": "dim", "ok": "green"}.get(known, "red")
    if name == "replay":
        return ("ok", "green") if has_status else ("starting", "dim")
    if role is None or role["activity"] == Activity.STARTING:
        return "starting", "dim"
    if explain.trouble(role):
        return "silent" if role["state"] == "silent" else "stuck", "red"
    return ("done", "dim") if role["state"] == "left" else ("ok", "green")


def _roles(moment: Moment, width: int) -> Text:
    by_age = sorted(moment.status["roles"] if moment.status else (), key=lambda role: -role["heartbeat_age"])
    latest = {role["name"]: role for role in by_age}
    states = {name: _health(name, known, latest.get(name), bool(moment.status)) for name, known in moment.children}
    for kind in ("collect", "env", "train") if len(states) > _MOST_ROLES else ():
        # The healthy ones are counted, so that those in trouble stand out, unless there are many of those too.
        for state in dict.fromkeys(states.values()):
            alike = {name for name, health in states.items() if name.startswith(kind) and health == state}
            if len(alike) > (_MOST_ROLES if state[1] == "red" else 1):
                states = {name: health for name, health in states.items() if name not in alike}
                states[f"{kind} x{len(alike)}"] = state
    lines = [Text()]
    for entry in (Text.assemble(f"{name} ", state) for name, state in states.items()):
        if len(lines[-1]) + len(entry) > width:
            lines.append(Text())
        lines[-1] += entry + "   "
    for row in lines:
        row.rstrip()
    return Text("\n").join(lines)
