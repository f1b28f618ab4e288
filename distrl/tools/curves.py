"""Reads learning curves from the folders of runs, and groups the runs that differ only in seed."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.config.gin.statements import Binding, read_statements
from distrl.core.errors import ConfigError
from distrl.monitoring.metrics import has_team_return, read_returns, read_rows

Rows = list[dict[str, Any]]

ENV, ALGORITHM = "Experiment.env", "Experiment.algorithm"
_LONGEST_LABEL = 60
_KEY = "python_object.key"  # It differs from run to run.


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray  # Of training.
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Run:
    root: Path
    settings: dict[str, str]  # Those that bear on learning, but for the seed.
    returns: dict[str, Curve]  # By policy, and by eval env or opponent if there are several.
    team: Curve | None
    lineages: dict[str, Rows]  # By member, if it is a population.

    @property
    def measure(self) -> str:
        return "Eval return" if _has_eval(self.settings) else "Collectors' return"

    @property
    def env(self) -> str:
        return _shown(self.settings.get(ENV, ""))

    @property
    def algorithm(self) -> str:
        return _shown(self.settings.get(ALGORITHM, ""))


class Group(NamedTuple):
    label: str  # What sets it apart from the other groups in its env. Empty if there are none.
    runs: list[Run]


def read_runs(paths: Sequence[Path], say: Callable[[str], None]) -> list[Run]:
    """Reads each run that is named, and each one below a folder that is named, such as a sweep's.

    A file is passed over, as a shell's `*` names those too. So is a run below a folder if it has no result yet.
    """
    folders = [path for path in paths if not path.is_file()] or paths
    roots = {root.resolve(): root for folder in folders for root in _runs_below(folder) or [folder]}
    runs, reasons = [], []
    for root in roots.values():
        try:
            runs.append(read_run(root))
        except ConfigError as error:
            if root in paths and not _is_trial(root):
                raise
            reasons.append(error)
    if not runs:
        raise reasons[0]
    for reason in reasons:
        say(f"Left out: {reason}")
    return runs


def _runs_below(folder: Path) -> list[Path]:
    found = []
    for parent, children, names in os.walk(folder):
        if "config.gin" in names:
            found.append(Path(parent))
            children.clear()
    return sorted(found)


def _is_trial(folder: Path) -> bool:
    """Whether it is a sweep's folder for one trial. That holds no run if the trial failed as it started."""
    return (folder.parent / ".owner").exists()


def read_run(root: Path) -> Run:
    if not (root / "config.gin").is_file():
        raise ConfigError(_why_no_curve(root))
    settings = {
        s.key: repr(s.value)
        for s in read_statements([root / "config.gin"], [])
        if isinstance(s, Binding) and s.key != "Experiment.seed" and s.owner != "Runtime" and not s.key.endswith(_KEY)
    }
    rows = read_returns(root, _has_eval(settings))
    if not rows:
        raise ConfigError(_why_no_curve(root))
    for key in (ENV, ALGORITHM):  # One that was given from Python goes by its name.
        path = settings.get(f"{_shown(settings.get(key, ''))}.path")
        settings |= {key: path.rpartition(":")[2]} if path else {}
    population = settings.get("Policies.population", "")
    evals, trains = _by_policy(rows), _by_policy(read_rows(root / "train" / "metrics.jsonl"))
    returns, teams, lineages = {}, {}, {}
    for name, policy_rows in evals.items():
        if "SelfPlay" in population and re.search(r"_past_\d+$", name):
            continue
        if "PBT" in population and (lineage := read_rows(root / "train" / "lineage" / f"{name}.jsonl")):
            lineages[name] = lineage
        clock = _training_time(trains.get(name) or policy_rows, lineages.get(name, []))
        returns[name] = _curve(policy_rows, "return_mean", clock)
        for key in sorted({key for row in policy_rows for key in row if key.startswith("against/")}):
            returns[f"{name} against {key.split('/')[1]}"] = _curve(policy_rows, key, clock)
        for key in sorted({key for row in policy_rows for key in row if re.fullmatch("envs/[^/]+/return_mean", key)}):
            returns.pop(name, None)  # It is one of these.
            returns[f"{name} on {key.split('/')[1]}"] = _curve(policy_rows, key, clock)
        if has_team_return(policy_rows):
            teams[name] = _curve(policy_rows, "team_return_mean", clock)
    # Policies that play together log the same sum, but each member has a team of its own.
    sums = [curve for name, curve in teams.items() if name in lineages] or [*teams.values()][:1]
    return Run(root, settings, returns, best_of(sums) if sums else None, lineages)


def best_of(curves: Sequence[Curve]) -> Curve:
    """The highest of `curves`, at the steps of the one that goes furthest."""
    longest = max(curves, key=lambda curve: curve.steps[-1])
    return longest._replace(values=np.max([np.interp(longest.steps, c.steps, c.values) for c in curves], axis=0))


def grouped(runs: Sequence[Run]) -> dict[str, list[Group]]:
    """By env, since the returns of two envs do not share a scale."""
    alike: dict[str, dict[frozenset, list[Run]]] = {}
    for run in runs:
        alike.setdefault(run.env, {}).setdefault(frozenset(run.settings.items()), []).append(run)
    return {
        env: list(map(Group, _labels([seeds[0] for seeds in groups.values()]), groups.values()))
        for env, groups in alike.items()
    }


def _labels(runs: Sequence[Run]) -> list[str]:
    """Names as few settings as tell the runs apart, or else their folders."""
    parts: list[tuple[str, ...]] = [() for _ in runs]
    keys = {key for run in runs for key in run.settings}
    # A setting that only some have follows from another, such as the algorithm.
    for key in sorted(keys, key=lambda key: (key != ALGORITHM, key.startswith("Experiment."), key)):
        if len({run.settings[key] for run in runs if key in run.settings}) < 2:
            continue
        name = "" if key == ALGORITHM else f"{key if '/' in key else key.rpartition('.')[2]}="
        longer = [
            (*label, name + _shown(run.settings[key])) if key in run.settings else label
            for label, run in zip(parts, runs, strict=True)
        ]
        if len(set(longer)) > len(set(parts)):
            parts = longer
    labels = [", ".join(label) for label in parts]
    if len(set(labels)) == len(runs) and max(map(len, labels)) <= _LONGEST_LABEL:
        return labels
    names = [run.root.resolve().name for run in runs]
    return names if len(set(names)) == len(runs) else [str(run.root) for run in runs]


def _has_eval(settings: dict[str, str]) -> bool:
    return settings.get("Experiment.num_eval_envs") != "0"


def _shown(value: str) -> str:
    return value.strip("'").removeprefix("@").removeprefix("distrl.").removesuffix("()")


def _why_no_curve(root: Path) -> str:
    if (root / "config.gin").is_file() or (root / "logs").is_dir():
        return f"{root} has no eval result yet. Wait for the first eval, or copy in the eval/ folder of distrl-eval."
    return f"{root} holds no run. Pass the --root_dir of `distrl run`."


def _by_policy(rows: Rows) -> dict[str, Rows]:
    names = sorted({row["policy"] for row in rows}, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(6), name))
    return {name: [row for row in rows if row["policy"] == name] for name in names}


def _training_time(rows: Rows, lineage: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Env steps, and the seconds that the learner had run by then. A new generation is a restart, or else a clone."""
    clones = {event["generation"] for event in lineage if "parent" in event}
    stints: list[Rows] = []
    for row in rows:
        if not stints or row.get("generation") not in (stints[-1][-1].get("generation"), *clones):
            stints.append([])
        stints[-1].append(row)
    seconds = [0.0]
    for stint in stints:
        # These two count from the start of the process. A row written during a long update lacks them.
        first = next((row for row in stint if "time/training" in row), stint[0])
        began = first["time"] - first.get("time/training", 0.0) - first.get("time/waiting", 0.0)
        seconds += [seconds[-1] + row["time"] - began for row in stint]
    return np.maximum.accumulate([0, *(row["env_steps"] for row in rows)]), np.maximum.accumulate(seconds)


def _curve(rows: Rows, key: str, clock: tuple[np.ndarray, np.ndarray]) -> Curve:
    points = {row["env_steps"]: row[key] for row in rows if key in row}
    steps, values = np.array(sorted(points.items()), float).T
    return Curve(steps, np.where(steps > 0, np.interp(steps, *clock), 0.0), values)
