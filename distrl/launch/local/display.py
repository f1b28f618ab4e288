"""What `distrl run` shows: one screen in a terminal or a notebook, and a plain line now and then anywhere else."""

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
from distrl.launch.local.screen import Moment
from distrl.monitoring import explain
from distrl.monitoring.metrics import has_team_return, read_returns
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import Status
from distrl.saving.checkpoints import Checkpoints, saved_policies

_LINE_SECONDS = 5.0
_SCREEN_SECONDS = 0.5
_COLLECTORS = "collectors"

Draw = Callable[[RenderableType], None]


class Display:
    """`draw` replaces the screen. Without it, progress comes as lines."""

    def __init__(self, console: Console, draw: Draw | None, experiment: Experiment, root: Path) -> None:
        self._console, self._draw, self._experiment, self._root = console, draw, experiment, root
        self._trained: list[str] = []
        self._moment = Moment(
            max_env_steps=experiment.max_env_steps,
            returns_of="" if experiment.has_eval or experiment.is_offline else _COLLECTORS,
        )
        self._shown_at = 0.0
        self._evals_size = 0

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line, markup=False, highlight=False, soft_wrap=True)

    def announce(self, trained: dict[str, str], address: str) -> None:
        """`trained` has the name of each policy's algorithm."""
        self._trained, env, root = list(trained), self._experiment.env or self._experiment.dataset, self._root
        self._shown_at = 0.0 if self._draw else time.monotonic()
        what = f"{' and '.join(dict.fromkeys(trained.values()))} on {env if isinstance(env, str) else name_of(env)}"
        self.say(f"Training {what}; replay server at {address}.", f"Logs are in {root / 'logs'}.")
        saved = [path for name in trained for path in Checkpoints(root, name).paths()[:1]]
        if saved:
            self.say(f"Resuming the run in {root} from {min(int(path.stem) for path in saved):,} steps.")

    def show(self, status: Status | None, children: Sequence[tuple[str, str | None]]) -> None:
        if time.monotonic() < self._shown_at + (_SCREEN_SECONDS if self._draw else _LINE_SECONDS):
            return
        self._shown_at = time.monotonic()
        learners = sum(name.startswith("train") for name, _ in children)
        news = {"status": status, "children": children, **self._progress(status, learners), **self._evals()}
        self._moment = dataclasses.replace(self._moment, **news)
        if self._draw:
            options = self._console.options
            self._draw(screen.screen(self._moment, options.max_width, options.ascii_only))
        else:
            self.say(screen.line(self._moment))

    def _progress(self, status: Status | None, expected: int) -> dict[str, Any]:
        learners = (
            [one for one in explain.alive(status, "train") if one["activity"] != Activity.STARTING] if status else []
        )
        # One that is away, or has not yet told where it resumes from, may be the slowest.
        if len({one["name"] for one in learners}) < expected:
            return {"steps_per_second": 0.0, "updates_per_second": 0.0, "seconds_left": None}
        slowest, experiment = min(learners, key=lambda one: one["env_steps"]), self._experiment
        steps, rate = slowest["env_steps"], slowest["env_steps_per_second"]
        left = [(experiment.max_env_steps - steps) / rate] if experiment.max_env_steps and rate else []
        if experiment.max_seconds:
            spent = [counters["seconds"] for counters in slowest["policies"].values() if "seconds" in counters]
            left += [experiment.max_seconds - min(spent)] if spent else []
        return {
            "env_steps": steps,
            "steps_per_second": rate,
            "updates_per_second": slowest["updates_per_second"],
            "seconds_left": max(0.0, min(left)) if left else None,
        }

    def _evals(self) -> dict[str, Any]:
        of_eval, of_train = (self._root / role / "metrics.jsonl" for role in ("eval", "train"))
        path = of_eval if of_eval.exists() and not self._moment.returns_of.endswith(_COLLECTORS) else of_train
        size = path.stat().st_size if path.exists() else 0
        if size == self._evals_size:
            return {}
        self._evals_size = size
        rows = read_returns(self._root, self._experiment.has_eval)
        returns, whose = leading_returns(rows, self._trained)
        is_eval = (
            "from_collectors" not in rows[-1] if rows else self._experiment.has_eval or self._experiment.is_offline
        )
        return {"returns": returns, "returns_of": whose if is_eval else f"{whose} {_COLLECTORS}".lstrip()}


def leading_returns(rows: Sequence[dict[str, Any]], policies: Sequence[str]) -> tuple[list[float], str]:
    """The eval returns of the policy that is ahead, or of its team, and a label that says whose they are."""
    by_policy = {name: [row for row in rows if row["policy"] == name] for name in policies}
    by_policy = {name: evals for name, evals in by_policy.items() if evals}
    if not by_policy:
        return [], ""
    name = max(by_policy, key=lambda name: by_policy[name][-1]["return_mean"])
    if has_team_return(by_policy[name]):
        return [row.get("team_return_mean", 0) for row in by_policy[name]], "team"
    return [row["return_mean"] for row in by_policy[name]], name if len(policies) > 1 else ""


@contextlib.contextmanager
def open_display(experiment: Experiment, root: Path, in_log: bool = False) -> Iterator[Display]:
    if in_log:
        with (root / "logs" / "launch.log").open("a") as file:
            yield Display(Console(file=file, force_jupyter=False), None, experiment, root)
        return
    console = Console(stderr=True, force_jupyter=False)
    with _drawing(console) as draw:
        yield Display(console, draw, experiment, root)


@contextlib.contextmanager
def _drawing(console: Console) -> Iterator[Draw | None]:
    if Console().is_jupyter:
        yield _in_notebook()
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield lambda content: live.update(content, refresh=True)
    else:
        yield None


def _in_notebook() -> Draw:
    """One output that is updated in place. Rich's own way needs ipywidgets."""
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
    words = _outcome(root, summary)
    if summary["status"] == "finished" and summary.get("cut_share"):
        words += f" Eval cut {summary['cut_share']:.0%} of its episodes at {summary['cut_at']:,.0f} steps;"
        words += " Experiment.eval_max_episode_steps sets that."
    if summary.get("before_last_stage"):
        words += " That is on an earlier stage of the curriculum than its last. Train for more steps to reach that."
    return words


def _outcome(root: Path, summary: dict[str, Any]) -> str:
    done = f"{summary['env_steps']:,} steps in {screen.duration(summary['seconds'])}"
    if summary["status"] != "finished":
        return f"{summary['status'].capitalize()} after {done}."
    if summary["return_mean"] is None:
        return f"Finished {done}."
    if "return_of" in summary:
        return f"Finished {done}. Eval is off; the collectors' return: {screen.number(summary['return_mean'])}."
    rows = read_returns(root, has_eval=True)
    returns, whose = leading_returns(rows, list(summary["policies"]))
    usual, fresh = returns[-1] if returns else summary["return_mean"], summary.get("fresh_return_mean")
    if whose == "team":
        fresh = next(
            (row.get("fresh_team_return_mean") for row in rows[::-1] if row.get("team_return_mean") == usual), None
        )
    notes = [whose, "against its opponents" if any("lineup_return_mean" in row for row in rows) else ""]
    label = f" ({', '.join(filter(None, notes))})" if any(notes) else ""
    if fresh is None:
        return f"Finished {done}. Final return: {screen.number(usual)}{label}."
    both = f"{screen.number(fresh)}{label}, on fresh seeds; {screen.number(usual)} on eval's"
    return f"Finished {done}. Final return: {both}."


def closing_words(root: Path, arguments: Sequence[str]) -> str:
    """The result of a run that has finished or was interrupted, and what to type next."""
    try:
        summary = json.loads((root / "summary.json").read_text())
    except (OSError, ValueError):
        summary = {"status": "interrupted", "env_steps": 0, "seconds": 0}
    words = result_words(root, summary)
    resume = ["distrl", "run", *arguments]
    if summary["status"] == "finished":
        resume = [word for word in resume if not word.startswith("--steps=")] + [
            f"--steps={_further(summary['env_steps'])}"
        ]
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
    return "\n".join([words, *(f"  {name:<8}{_typed(command)}" for name, command in commands.items())])


def _typed(command: list[str]) -> str:
    """For a shell. A gin string is in single quotes, so where double ones are as safe, they read better."""
    return " ".join(f'"{x}"' if "'" in x and set(x).isdisjoint('"$`\\!') else shlex.quote(x) for x in command)


def _further(steps: int) -> int:
    """About twice as many, as a round number."""
    return int(float(f"{2 * max(steps, 1):.1e}"))
