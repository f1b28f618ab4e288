"""Shows a run: as one screen in a terminal or a notebook, as plain lines elsewhere, and its result at the end."""

import contextlib
import dataclasses
import importlib
import io
import json
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live

from distrl.config.env_description import EnvDescription
from distrl.core.experiment import Experiment
from distrl.core.settings import name_of
from distrl.launch.local import screen
from distrl.launch.local.screen import Progress, RoleState
from distrl.monitoring import explain
from distrl.monitoring.metrics import has_team_return, read_returns
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import Status
from distrl.saving.checkpoints import Checkpoints, saved_policies

_LINE_SECONDS = 5.0
_SCREEN_SECONDS = 0.5
_COLLECTORS = "collectors"
_TEAM = "team"

Draw = Callable[[RenderableType], None]


class Display:
    """Shows a run's progress and messages. `draw` replaces the screen; without it, progress comes as lines."""

    def __init__(self, console: Console, draw: Draw | None, experiment: Experiment, root: Path) -> None:
        self._console = console
        self._draw = draw
        self._experiment = experiment
        self._root = root
        self._trained: list[str] = []
        self._expects_eval = experiment.has_eval or experiment.is_offline
        self._shows_eval = self._expects_eval  # Otherwise, the returns are the collectors'.
        self._progress = Progress(
            max_env_steps=experiment.max_env_steps, returns_of="" if self._shows_eval else _COLLECTORS
        )
        self._shown_at = 0.0
        self._metrics_bytes = 0

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line, markup=False, highlight=False, soft_wrap=True)

    def announce(self, trained: dict[str, str], address: str | None) -> None:
        """Says what trains, and where it resumes from. `trained` has the name of each policy's algorithm."""
        self._trained = list(trained)
        self._shown_at = 0.0 if self._draw else time.monotonic()
        algorithms = " and ".join(dict.fromkeys(trained.values()))
        env = self._experiment.env or self._experiment.dataset
        where = f"; replay server at {address}" if address else ", in this process"
        self.say(f"Training {algorithms} on {env if isinstance(env, str) else name_of(env)}{where}.")
        self.say(f"Logs are in {self._root / 'logs'}.")
        saved_steps = [int(path.stem) for name in trained for path in Checkpoints(self._root, name).paths()[:1]]
        if saved_steps:
            self.say(f"Resuming the run in {self._root} from {min(saved_steps):,} steps.")

    def show(self, status: Status | None, children: Sequence[tuple[str, RoleState | None]]) -> None:
        """Redraws the screen or prints a line, if that is due."""
        if time.monotonic() < self._shown_at + (_SCREEN_SECONDS if self._draw else _LINE_SECONDS):
            return
        self._shown_at = time.monotonic()
        self._update(status=status, children=children)
        self._update_counts(status, num_learners=sum(name.startswith("train") for name, _ in children))
        self._update_returns()
        if self._draw:
            options = self._console.options
            self._draw(screen.screen(self._progress, options.max_width, options.ascii_only))
        else:
            self.say(screen.line(self._progress))

    def _update(self, **fields: Any) -> None:
        self._progress = dataclasses.replace(self._progress, **fields)

    def _update_counts(self, status: Status | None, num_learners: int) -> None:
        """Takes the steps, the rates and the time left from the slowest learner."""
        alive = explain.alive(status, "train") if status else []
        learners = [learner for learner in alive if learner["activity"] != Activity.STARTING]
        # A learner that is away, or has not yet said where it resumes from, may be the slowest.
        if len({learner["name"] for learner in learners}) < num_learners:
            self._update(steps_per_second=0.0, updates_per_second=0.0, seconds_left=None)
            return
        slowest = min(learners, key=lambda learner: learner["env_steps"])
        steps = slowest["env_steps"]
        rate = slowest["env_steps_per_second"]
        spent = [counters["seconds"] for counters in slowest["policies"].values() if "seconds" in counters]
        left = []  # In seconds, until each limit.
        if self._experiment.max_env_steps and rate:
            left.append((self._experiment.max_env_steps - steps) / rate)
        if self._experiment.max_seconds and spent:
            left.append(self._experiment.max_seconds - min(spent))
        self._update(
            env_steps=steps,
            steps_per_second=rate,
            updates_per_second=slowest["updates_per_second"],
            seconds_left=max(0.0, min(left)) if left else None,
        )

    def _update_returns(self) -> None:
        """Reads the returns again if their file has changed."""
        path = self._root / "eval" / "metrics.jsonl"
        if not (self._shows_eval and path.exists()):
            path = self._root / "train" / "metrics.jsonl"
        size = path.stat().st_size if path.exists() else 0
        if size == self._metrics_bytes:
            return
        self._metrics_bytes = size
        rows = read_returns(self._root, self._experiment.has_eval)
        returns, whose = leading_returns(rows, self._trained)
        self._shows_eval = "from_collectors" not in rows[-1] if rows else self._expects_eval
        self._update(returns=returns, returns_of=whose if self._shows_eval else f"{whose} {_COLLECTORS}".lstrip())


def leading_returns(rows: Sequence[dict[str, Any]], policies: Sequence[str]) -> tuple[list[float], str]:
    """Returns the eval returns of the policy that is ahead, or of its team, and a label that says whose they are."""
    by_policy = {name: [row for row in rows if row["policy"] == name] for name in policies}
    by_policy = {name: evals for name, evals in by_policy.items() if evals}
    if not by_policy:
        return [], ""
    leader = max(by_policy, key=lambda name: by_policy[name][-1]["return_mean"])
    if has_team_return(by_policy[leader]):
        return [row.get("team_return_mean", 0) for row in by_policy[leader]], _TEAM
    return [row["return_mean"] for row in by_policy[leader]], leader if len(policies) > 1 else ""


@contextlib.contextmanager
def open_display(experiment: Experiment, root: Path, in_log: bool = False, as_lines: bool = False) -> Iterator[Display]:
    """Opens the display that suits the output, or with `in_log` one that writes to `logs/launch.log`.

    `as_lines` is for a run that shares the terminal with a debugger, whose prompt a screen would draw over.
    """
    if in_log:
        with (root / "logs" / "launch.log").open("a") as file:
            yield Display(Console(file=file, force_jupyter=False), None, experiment, root)
        return
    console = Console(stderr=True, force_jupyter=False)
    with contextlib.nullcontext() if as_lines else _drawing(console) as draw:
        yield Display(console, draw, experiment, root)


@contextlib.contextmanager
def _drawing(console: Console) -> Iterator[Draw | None]:
    """Yields a function that redraws the screen, or None if the output is no screen."""
    if Console().is_jupyter:
        yield _in_notebook()
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield lambda content: live.update(content, refresh=True)
    else:
        yield None


def _in_notebook() -> Draw:
    """Returns a function that updates one output cell in place. Rich's own way needs ipywidgets."""
    handle = importlib.import_module("IPython.display").DisplayHandle()
    send = handle.display

    def draw(content: RenderableType) -> None:
        nonlocal send
        text = io.StringIO()
        Console(file=text, force_jupyter=False, force_terminal=True, width=screen.WIDTH).print(content)
        send({"text/plain": text.getvalue()}, raw=True)
        send = handle.update

    return draw


def result_words(root: Path, summary: dict[str, Any]) -> str:
    """Returns a line with a run's result, and any caveats about it."""
    words = _outcome(root, summary)
    if summary["status"] == "finished" and summary.get("cut_share"):
        words += f" Eval cut {summary['cut_share']:.0%} of its episodes at {summary['cut_at']:,.0f} steps;"
        words += " Experiment.eval_max_episode_steps sets that."
    for name, cost in summary.get("costs", {}).items():
        words += f" Its {name} is {cost:,.4g}, with a limit of {summary['limits'][name]:,.4g}."
    if summary.get("any_kept_limits") is False:
        words += " No policy has kept the limits, so there is no best checkpoint. Train for longer, or raise them."
    elif summary.get("keeps_limits") is False:
        steps, mean = summary["best"]["env_steps"], screen.number(summary["best"]["return_mean"])
        words += f" It breaks the limits. The best checkpoint kept them, at {steps:,} steps, with a return of {mean}."
    if summary.get("before_last_stage"):
        words += " That is on an earlier stage of the curriculum than its last. Train for more steps to reach that."
    return words


def _outcome(root: Path, summary: dict[str, Any]) -> str:
    """Returns how the run ended, and its final return if it finished."""
    done = f"{summary['env_steps']:,} steps in {screen.duration(summary['seconds'])}"
    if summary["status"] != "finished":
        return f"{summary['status'].capitalize()} after {done}."
    if summary["return_mean"] is None:
        return f"Finished {done}."
    if "return_of" in summary:
        return f"Finished {done}. Eval is off; the collectors' return: {screen.number(summary['return_mean'])}."
    rows = read_returns(root, has_eval=True)
    returns, whose = leading_returns(rows, list(summary["policies"]))
    usual = returns[-1] if returns else summary["return_mean"]
    fresh = summary.get("fresh_return_mean")
    if whose == _TEAM:
        matching = [row for row in rows if row.get("team_return_mean") == usual]
        fresh = matching[-1].get("fresh_team_return_mean") if matching else None
    notes = [whose, "against its opponents" if any("lineup_return_mean" in row for row in rows) else ""]
    label = f" ({', '.join(filter(None, notes))})" if any(notes) else ""
    if fresh is None:
        return f"Finished {done}. Final return: {screen.number(usual)}{label}."
    both = f"{screen.number(fresh)}{label}, on fresh seeds; {screen.number(usual)} on eval's"
    return f"Finished {done}. Final return: {both}."


def closing_words(root: Path, arguments: Sequence[str]) -> str:
    """Returns the result of a run that has finished or was interrupted, and what to type next."""
    try:
        summary = json.loads((root / "summary.json").read_text())
    except (OSError, ValueError):
        summary = {"status": "interrupted", "env_steps": 0, "seconds": 0}
    resume = ["distrl", "run", *arguments]
    if summary["status"] == "finished":
        about_twice = int(float(f"{2 * max(summary['env_steps'], 1):.1e}"))
        resume = [word for word in resume if not word.startswith("--steps=")]
        resume.append(f"--steps={about_twice}")
    commands = {
        "Play": ["distrl", "play", f"--root_dir={root}"],
        "Plot": ["distrl", "plot", str(root), "--out=curves.png"],
        "Resume": resume,
    }
    if any("against/random/return_mean" in row for row in read_returns(root, has_eval=True)):
        commands["Play"].append("--against=random")  # Against itself, its return would say nothing.
    if (env := EnvDescription.stored(root)) and env.is_external:
        del commands["Play"]
    if env and not env.name:  # It had only a dataset.
        commands["Play"] += ["--checkpoint=best", "--env=ENV"]
        del commands["Plot"]
    if not saved_policies(root):
        commands = {"Resume": resume}
    lines = [f"  {name:<8}{_quoted(command)}" for name, command in commands.items()]
    return "\n".join([result_words(root, summary), *lines])


def _quoted(command: list[str]) -> str:
    """Quotes a command for a shell. Double quotes read better around a gin string, and are used where safe."""
    return " ".join(f'"{x}"' if "'" in x and set(x).isdisjoint('"$`\\!') else shlex.quote(x) for x in command)
