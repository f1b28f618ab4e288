"""Trains presets on bsuite (Osband et al., 2020) and POPGym (Morad et al., 2023), and prints their scores.

It needs `pip install bsuite popgym`. Results are kept in the folder, so a second call runs only what is missing.
After a change, use a new folder. Its scores are of a `subset` without MNIST. bsuite seeds no task, so reruns differ.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from bsuite import sweep
from bsuite.experiments.summary_analysis import BSUITE_INFO

import distrl
from benchmarks.bsuite_envs import Bsuite, Log

CATEGORIES = ("basic", "noise", "scale", "credit_assignment", "exploration", "memory")
# The scores of bsuite's baselines on whole sweeps, read to 0.01 from its reports/standalone/images/bar_plot.png.
PUBLISHED = pd.DataFrame(
    {
        "bandit": (0.94, 0.98, 0.88),
        "catch": (0.86, 0.98, 0.91),
        "mountain_car": (0.93, 0.96, 0.94),
        "cartpole": (0.67, 0.69, 0.79),
        "bandit_noise": (0.73, 0.74, 0.60),
        "catch_noise": (0.37, 0.66, 0.46),
        "mountain_car_noise": (0.41, 0.93, 0.82),
        "cartpole_noise": (0.38, 0.68, 0.71),
        "bandit_scale": (0.67, 0.84, 0.59),
        "catch_scale": (0.20, 0.70, 0.59),
        "mountain_car_scale": (0.94, 0.41, 0.89),
        "cartpole_scale": (0.24, 0.53, 0.45),
        "deep_sea": (0, 1, 0),
        "deep_sea_stochastic": (0.05, 0.86, 0),
        "cartpole_swingup": (0, 0.28, 0),
        "umbrella_length": (0.35, 0.39, 0.48),
        "umbrella_distract": (0.17, 0.26, 0.48),
        "discounting_chain": (0.38, 0.21, 0.25),
        "memory_len": (0.65, 0.04, 0.04),
        "memory_size": (0.35, 0, 0),
    },
    index=("recurrent actor-critic", "bootstrapped DQN", "DQN"),
)
PASS_OR_FAIL = ("deep_sea", "umbrella", "memory")  # These score the share of ids that pass, and later ids are harder.
POPGYM = ("RepeatFirstEasy", "RepeatPreviousEasy", "PositionOnlyCartPoleEasy")
POPGYM_STEPS, POPGYM_SEEDS = 500_000, 3

PRESETS = {"exploration": "explore.gin", "memory": "ppo.gin"}  # By an experiment's type.
OTHERWISE = "dqn_efficient.gin"
MEMORY = ("PPO.lstm_size=64",)
SHARED = ("Runtime.one_process=True", "Runtime.learner_threads=1", "Runtime.export_seconds=None")
SHARED += ("Experiment.save_period=1e9",)
LONGEST_EPISODES = {"cartpole": 1001, "mountain_car": 1000}  # In other tasks, all are as long as the first.

# bsuite's analysis of deep sea needs this method, which pandas 2 has dropped.
pd.Series.append = lambda first, second: pd.concat([first, second])


def whole_sweep(experiment: str) -> list[str]:
    """Returns all of an experiment's ids, in order."""
    return [name for name in sweep.SWEEP if name.partition("/")[0] == experiment]


def subset(experiment: str) -> list[str]:
    """Returns the middle id of each third of an experiment's sweep, or of a basic one the first, or POPGym's seeds."""
    if experiment in POPGYM:
        return [f"{experiment}/{seed}" for seed in range(POPGYM_SEEDS)]
    names = whole_sweep(experiment)
    return names[:1] if BSUITE_INFO[experiment].type == "basic" else [names[len(names) * x // 6] for x in (1, 3, 5)]


def baselines(experiment: str) -> pd.Series:
    """Returns the published scores. Where ids pass or fail, they are for the `subset`, if the easiest ones passed."""
    if not experiment.startswith(PASS_OR_FAIL):
        return PUBLISHED[experiment]
    names = whole_sweep(experiment)
    ids = np.array([names.index(name) for name in subset(experiment)])
    return PUBLISHED[experiment].map(lambda score: np.mean(ids < round(score * len(names))))


def longest_episode(name: str) -> int:
    for task, steps in LONGEST_EPISODES.items():
        if name.startswith(task):
            return steps
    env, steps = Bsuite(name, "eval"), 1
    env.reset()
    while not env.step(0)[2]:
        steps += 1
    return steps


class UntilScored(distrl.Callback):
    """Ends a run after bsuite's last episode, or once deep sea counts as solved."""

    def on_eval(self, row: dict) -> bool:
        return any(
            x["episode"] == sweep.EPISODES[x["bsuite_id"]] or x.get("total_bad_episodes", np.inf) < 0.8 * x["episode"]
            for x in Bsuite.log.rows
        )


def final_return(preset: str, steps: int, *bindings: str) -> float:
    periods = (f"Experiment.max_env_steps={steps}", f"Experiment.eval_period={steps // 25}")
    with tempfile.TemporaryDirectory() as root:
        return distrl.run(preset, [*bindings, *periods, *SHARED], root, callbacks=[UntilScored()])["return_mean"]


def train_on_bsuite(name: str) -> dict:
    kind = BSUITE_INFO[name.partition("/")[0]].type
    env = ("Experiment.env='benchmarks.bsuite_envs:Bsuite'", f"Experiment.env_arguments={ {'name': name} }")
    steps = sweep.EPISODES[name] * longest_episode(name) * 21 // 20  # Some copies are in mid-episode at the end.
    greedy = final_return(PRESETS.get(kind, OTHERWISE), steps, *env, *MEMORY * (kind == "memory"))
    return {"greedy": greedy, "rows": Bsuite.log.rows}


def train_on_popgym(name: str) -> dict:
    task, seed = name.split("/")
    bindings = (f"Experiment.env='popgym:popgym-{task}-v0'", f"Experiment.seed={seed}", *MEMORY)
    return {"greedy": final_return("ppo.gin", POPGYM_STEPS, *bindings)}


def result_of(name: str, folder: Path) -> dict:
    path = folder / f"{name.replace('/', '-')}.json"
    if not path.exists():
        Bsuite.log = Log()
        result = train_on_bsuite(name) if name in sweep.SETTINGS else train_on_popgym(name)
        path.write_text(json.dumps(result, default=float))
    return json.loads(path.read_text())


def with_interval(values: list[float]) -> str:
    """Returns the mean of `values`, and its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    return "{:.2f} ({:.2f} to {:.2f})".format(np.mean(values), *np.quantile(means, (0.025, 0.975)))


def main() -> int:
    known = [*PUBLISHED, *POPGYM]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/suites"))
    parser.add_argument("--experiments", nargs="+", default=known, choices=known, metavar="NAME")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    scores = {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {
            experiment: {name: pool.submit(result_of, name, arguments.folder) for name in subset(experiment)}
            for experiment in arguments.experiments
        }
        for experiment, runs in started.items():
            results = {name: run.result() for name, run in runs.items()}
            if experiment in POPGYM:
                print(f"{experiment}: return {with_interval([x['greedy'] for x in results.values()])}", flush=True)
                continue
            scores[experiment] = BSUITE_INFO[experiment].score(
                pd.DataFrame(r for x in results.values() for r in x["rows"])
            )
            greedy = ", ".join(f"{name}: {result['greedy']:.3g}" for name, result in results.items())
            words = f"score {scores[experiment]:.2f}, against at best {baselines(experiment).max():.2f}"
            print(f"{experiment}: {words}. Final greedy returns: {greedy}", flush=True)
    missed = False
    for tag in CATEGORIES:
        needed = [name for name in PUBLISHED if tag in BSUITE_INFO[name].tags]
        if all(name in scores for name in needed):
            own = [scores[name] for name in needed]
            theirs = sum(map(baselines, needed)) / len(needed)
            print(f"{tag}: {with_interval(own)}, against {theirs.max():.2f} ({theirs.idxmax()})")
            missed |= np.mean(own) <= theirs.max()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
