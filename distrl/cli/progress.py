"""What `distrl run` shows: a progress bar in a terminal, and a plain line now and then anywhere else."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from distrl.runtime import explain
from distrl.runtime.board import Status
from distrl.runtime.plan import Plan

_LINE_SECONDS = 5.0


class Display:
    def __init__(self, console: Console, bar: Progress | None, total: int | None) -> None:
        self._console, self._bar = console, bar
        self._task = bar.add_task("starting", total=total) if bar else None
        self._printed = time.monotonic()

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line, markup=False, highlight=False, soft_wrap=True)

    def show(self, status: Status | None, num_learners: int) -> None:
        """The slowest learner's steps, and the best policy's return."""
        learners = [one for one in explain.alive(status, "train") if one["activity"] != "starting"] if status else []
        # One that is away, or has not yet told where it resumes from, may be the slowest.
        if len({one["name"] for one in learners}) < num_learners:
            return
        learner = min(learners, key=lambda one: one["env_steps"])
        words = f"{learner['env_steps']:,} steps, {learner['env_steps_per_second']:,.0f}/s"
        policies = [own for one in learners for own in one["policies"].values()]
        if returns := [own["return_mean"] for own in policies if "return_mean" in own]:
            words += f", return {max(returns):,.1f}"
        if self._bar and self._task is not None:
            self._bar.update(self._task, completed=learner["env_steps"], description=words, refresh=False)
        elif time.monotonic() > self._printed + _LINE_SECONDS:
            self._printed = time.monotonic()
            self.say(words)


@contextlib.contextmanager
def open_display(plan: Plan, root: Path, address: str) -> Iterator[Display]:
    console, experiment = Console(stderr=True), plan.experiment
    columns = (BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2) if console.is_terminal else None
    with bar or contextlib.nullcontext():
        display = Display(console, bar, experiment.max_env_steps)
        env = getattr(experiment.env, "__name__", experiment.env)
        display.say(f"Training {type(experiment.algorithm).__name__} on {env} in {root}; replay server at {address}.")
        yield display
