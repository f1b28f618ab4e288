"""Trains once on each of some public benchmarks, and draws the curves beside the published scores.

A task whose run has finished in the folder is only drawn.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare_chart import INK, OURS, THEIRS, save
from benchmarks.runs import DISTRL, read_rows


class Task(NamedTuple):
    title: str
    published: float
    flags: tuple[str, ...]


MUJOCO = ("--gin_file=ppo_hopper", "--gin_bindings=PPO.gamma=0.995")
TASKS = {
    "pong": Task("Pong, PPO", 21, ("--gin_file=ppo_pong", "--gin_bindings=Experiment.stop_at_return=19")),
    "breakout": Task("MinAtar Breakout, DQN", 9, ("--gin_file=dqn_minatar",)),
    "halfcheetah": Task("HalfCheetah-v5, PPO", 1443, (*MUJOCO, "--env=HalfCheetah-v5")),
    "walker2d": Task("Walker2d-v5, PPO", 2288, (*MUJOCO, "--env=Walker2d-v5")),
}
_BINS = 40


def has_finished(root: Path) -> bool:
    summary = root / "summary.json"
    return summary.exists() and json.loads(summary.read_text())["status"] == "finished"


def curve(path: Path, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Millions of env steps, and returns."""
    rows = [(row["env_steps"] / 1e6, row[metric]) for row in read_rows(path) if metric in row]
    steps, returns = np.transpose([part.mean(0) for part in np.array_split(rows, min(_BINS, len(rows)))])
    return steps, returns


def draw(axes: Axes, name: str, root: Path) -> None:
    collected = curve(root / "train" / "metrics.jsonl", "collect/return_mean")
    greedy = curve(root / "eval" / "metrics.jsonl", "return_mean")
    print(f"{name}: {greedy[1][-1]:.1f} greedy and {collected[1][-1]:.1f} collected, after {greedy[0][-1]:.2f}M steps")
    axes.plot(*collected, color=THEIRS, label="Collected episodes")
    axes.plot(*greedy, color=OURS, label="Greedy evals")
    axes.axhline(TASKS[name].published, color=INK, linewidth=1, linestyle=":", label="Published")
    axes.set_title(TASKS[name].title, loc="left", size=10, weight="bold", color=INK)
    axes.set_xlabel("Million env steps")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs, and scores.png")
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"from: {', '.join(TASKS)}; by default all")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.tasks if name not in TASKS]:
        parser.error(f"{unknown[0]!r} is unknown. Choose from: {', '.join(TASKS)}.")
    figure = Figure((2.7 * len(arguments.tasks), 2.9), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(arguments.tasks), squeeze=False)[0], arguments.tasks, strict=True):
        root = arguments.folder / name
        if not has_finished(root):
            subprocess.run([DISTRL, "run", *TASKS[name].flags, f"--root_dir={root}"], check=True)
        draw(axes, name, root)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, arguments.folder / "scores.png")


if __name__ == "__main__":
    main()
