"""Changes one setting of `dqn.gin` or `sac.gin` at a time, and prints how fast and how well each variant learns.

A cell has the mean of a run's ten evals, and then the last of them, both as means over the seeds.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import distrl

SHARED = ("Runtime.one_process=True", "Runtime.learner_threads=1", "Runtime.export_seconds=None")
SHARED += ("Experiment.save_period=1e9", "Experiment.eval_episodes=50", "Experiment.num_eval_envs=25")
TASKS = {
    "dqn": {"Acrobot-v1": 100_000, "FrozenLake-v1": 100_000, "CartPole-v1": 50_000},
    "sac": {"Pendulum-v1": 10_000},
}


def variants(preset: str) -> dict[str, tuple[str, ...]]:
    """Returns the gin file and the bindings of each variant."""
    owner = preset.upper()
    binned = ("import benchmarks.binned_dqn", "Experiment.algorithm=@BinnedDQN()")
    return {
        "as it is": (preset,),
        "3-step returns": (preset, f"{owner}.n_step=3"),
        "normalised layers": (preset, f"{owner}.normalize_critics=True"),
        "categorical loss": (preset, *(binned if preset == "dqn" else ["SAC.bins=101"])),
        "normalised observations": (preset, f"{owner}.normalize_observations='running'"),
        f"{preset}_efficient.gin": (f"{preset}_efficient",),
    }


def curve(variant: tuple[str, ...], env: str, steps: int, seed: int) -> list[float]:
    """Returns the greedy return after each tenth of a run."""
    own = {"env": env, "max_env_steps": steps, "eval_period": steps // 10, "seed": seed}
    with tempfile.TemporaryDirectory() as root:
        bindings = [*variant[1:], *SHARED, *(f"Experiment.{name}={value!r}" for name, value in own.items())]
        distrl.run(f"{variant[0]}.gin", bindings, root)
        rows = Path(root, "eval", "metrics.jsonl").read_text().splitlines()
    return [json.loads(row)["return_mean"] for row in rows[-10:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {
            (name, env): [pool.submit(curve, variant, env, steps, seed) for seed in range(arguments.seeds)]
            for name, variant in variants(arguments.preset).items()
            for env, steps in TASKS[arguments.preset].items()
        }
        for (name, env), runs in started.items():
            curves = np.array([run.result() for run in runs])
            seeds = ", ".join(f"{last:.3g}" for last in curves[:, -1])
            print(f"{name}, {env}: {curves.mean():.3g} / {curves[:, -1].mean():.3g} ({seeds})", flush=True)


if __name__ == "__main__":
    main()
