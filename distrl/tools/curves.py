"""Reads learning curves from the folders of runs, and groups the runs that differ only in seed."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distrl.config.gin.statements import Binding, read_statements
from distrl.core.errors import ConfigError
from distrl.monitoring.metrics import Row, has_team_return, read_returns, read_rows

Rows = list[Row]
TrainingTime = tuple[np.ndarray, np.ndarray]  # Env steps, and the seconds that the learner had run by then.

ENV = "Experiment.env"
ALGORITHM = "Experiment.algorithm"
_LONGEST_LABEL = 60
_OBJECT_KEY = "python_object.key"  # It differs from run to run.


class Curve(NamedTuple):
    """A return over the course of training."""

    steps: np.ndarray  # Env steps.
    seconds: np.ndarray  # Of training.
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Run:
    """What a chart needs of one run's folder."""

    root: Path
    settings: dict[str, str]  # Those that bear on learning, but for the seed.
    returns: dict[str, Curve]  # By policy, and by eval env or opponent if there are several.
    team: Curve | None
    lineages: dict[str, Rows]  # By member, if it is a population.
    costs: dict[str, tuple[Curve, float]]  # Each constrained cost, and its latest limit.

    @property
    def measure(self) -> str:
        """Whose return the curves show, as an axis label."""
        return "Eval return" if _has_eval(self.settings) else "Collectors' return"

    @property
    def env(self) -> str:
        return _shown(self.settings.get(ENV, ""))

    @property
    def algorithm(self) -> str:
        return _shown(self.settings.get(ALGORITHM, ""))


class Group(NamedTuple):
    """Runs that differ only in seed."""

    label: str  # What sets it apart from the other groups in its env. Empty if there are none.
    runs: list[Run]


def read_runs(paths: Sequence[Path], say: Callable[[str], None]) -> list[Run]:
    """Reads each run that is named, and each one below a folder that is named, such as a sweep's.

    A file is passed over, as a shell's `*` names those too. So is a run below a folder if it has no result yet.
    """
    folders = [path for path in paths if not path.is_file()] or paths
    roots = {root.resolve(): root for folder in folders for root in _runs_below(folder) or [folder]}
    runs = []
    reasons = []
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
    """Returns the folders of the runs in a tree."""
    found = []
    for parent, children, names in os.walk(folder):
        if "config.gin" in names:
            found.append(Path(parent))
            children.clear()
    return sorted(found)


def _is_trial(folder: Path) -> bool:
    """Returns whether a folder is a sweep's for one trial. That holds no run if the trial failed as it started."""
    return (folder.parent / ".owner").exists()


def read_run(root: Path) -> Run:
    """Reads one run's folder. Raises `ConfigError` if it has no result yet."""
    if not (root / "config.gin").is_file():
        raise ConfigError(_why_no_curve(root))
    settings = _read_settings(root)
    rows = read_returns(root, _has_eval(settings))
    if not rows:
        raise ConfigError(_why_no_curve(root))
    has_population = settings.get("Policies.population", "None") != "None"
    train_rows = _by_policy(read_rows(root / "train" / "metrics.jsonl"))
    returns: dict[str, Curve] = {}
    teams = {}
    lineages = {}
    costs = {}
    for name, policy_rows in _by_policy(rows).items():
        lineage = read_rows(root / "train" / "lineage" / f"{name}.jsonl") if has_population else []
        if lineage:
            lineages[name] = lineage
        elif has_population and re.search(r"_past_\d+$", name):  # Self-play's opponents show as "main against ...".
            continue
        clock = _training_time(train_rows.get(name) or policy_rows, lineage)
        returns |= _return_curves(name, policy_rows, clock)
        for key, limit in policy_rows[-1].items():
            if key.startswith("limit/"):
                cost = key.removeprefix("limit/")
                costs[cost] = (_curve(policy_rows, f"info/{cost}", clock), limit)
        if has_team_return(policy_rows):
            teams[name] = _curve(policy_rows, "team_return_mean", clock)
    # Policies that play together log the same sum, but each member has a team of its own.
    sums = [curve for name, curve in teams.items() if name in lineages] or [*teams.values()][:1]
    return Run(root, settings, returns, best_of(sums) if sums else None, lineages, costs)


def _read_settings(root: Path) -> dict[str, str]:
    """Returns the settings of a run that bear on learning, but for the seed, as text."""
    bindings = [one for one in read_statements([root / "config.gin"], []) if isinstance(one, Binding)]
    settings = {
        one.key: repr(one.value)
        for one in bindings
        if one.key != "Experiment.seed" and one.owner != "Runtime" and not one.key.endswith(_OBJECT_KEY)
    }
    for key in (ENV, ALGORITHM):  # One that was given from Python goes by its name.
        if path := settings.get(f"{_shown(settings.get(key, ''))}.path"):
            settings[key] = path.rpartition(":")[2]
    return settings


def _return_curves(name: str, rows: Rows, clock: TrainingTime) -> dict[str, Curve]:
    """Returns a policy's curves by label: its return, on each eval env if there are several, and by opponent."""
    keys = sorted({key for row in rows for key in row})
    against = {f"{name} against {key.split('/')[1]}": key for key in keys if key.startswith("against/")}
    on_envs = {f"{name} on {key.split('/')[1]}": key for key in keys if re.fullmatch("envs/[^/]+/return_mean", key)}
    shown = against | on_envs if on_envs else {name: "return_mean"} | against
    return {label: _curve(rows, key, clock) for label, key in shown.items()}


def best_of(curves: Sequence[Curve]) -> Curve:
    """Returns the highest of `curves`, at the steps of the one that goes furthest."""
    longest = max(curves, key=lambda curve: curve.steps[-1])
    return longest._replace(values=np.max([np.interp(longest.steps, c.steps, c.values) for c in curves], axis=0))


def grouped(runs: Sequence[Run]) -> dict[str, list[Group]]:
    """Returns the groups of runs by env, since the returns of two envs do not share a scale."""
    alike: dict[str, dict[frozenset, list[Run]]] = {}
    for run in runs:
        alike.setdefault(run.env, {}).setdefault(frozenset(run.settings.items()), []).append(run)
    return {
        env: list(map(Group, _labels([seeds[0] for seeds in groups.values()]), groups.values()))
        for env, groups in alike.items()
    }


def _labels(runs: Sequence[Run]) -> list[str]:
    """Returns a label for each run: as few settings as tell the runs apart, or else their folders."""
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
    """Returns a gin value as a label, such as "PPO" for `@distrl.PPO()`."""
    return value.strip("'").removeprefix("@").removeprefix("distrl.").removesuffix("()")


def _why_no_curve(root: Path) -> str:
    if (root / "config.gin").is_file() or (root / "logs").is_dir():
        return f"{root} has no eval result yet. Wait for the first eval, or copy in the eval/ folder of distrl-eval."
    return f"{root} holds no run. Pass the --root_dir of `distrl run`."


def _by_policy(rows: Rows) -> dict[str, Rows]:
    """Returns the rows of each policy, in an order that puts `main_2` before `main_10`."""
    names = sorted({row["policy"] for row in rows}, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(6), name))
    return {name: [row for row in rows if row["policy"] == name] for name in names}


def _training_time(rows: Rows, lineage: Rows) -> TrainingTime:
    """Returns how long the learner had run at each row, without the time between a stop and a resume.

    A new generation means a new start of the process, unless the lineage lists it as a clone.
    """
    clones = {event["generation"] for event in lineage if "parent" in event}
    starts: list[Rows] = []
    for row in rows:
        if not starts or row.get("generation") not in (starts[-1][-1].get("generation"), *clones):
            starts.append([])
        starts[-1].append(row)
    seconds = [0.0]
    for start in starts:
        # These two count from the start of the process. A row written during a long update lacks them.
        first = next((row for row in start if "time/training" in row), start[0])
        began = first["time"] - first.get("time/training", 0.0) - first.get("time/waiting", 0.0)
        seconds += [seconds[-1] + row["time"] - began for row in start]
    return np.maximum.accumulate([0, *(row["env_steps"] for row in rows)]), np.maximum.accumulate(seconds)


def _curve(rows: Rows, key: str, clock: TrainingTime) -> Curve:
    """Returns the values of one metric by env steps and by training time."""
    points = {row["env_steps"]: row[key] for row in rows if key in row}
    steps, values = np.array(sorted(points.items()), float).T
    return Curve(steps, np.where(steps > 0, np.interp(steps, *clock), 0.0), values)
