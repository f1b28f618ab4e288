"""Trains an expert, records it and a random policy, and compares BC and IQL on those data."""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

import distrl
from benchmarks.learning import ONLY_FINAL_EVAL
from benchmarks.runs import run
from distrl.core.types import FIRST, LAST, MID, Trajectory

TASKS = {"pendulum": ("Pendulum-v1", "sac_pendulum"), "lunarlander": ("LunarLander-v3", "ppo_lunarlander")}
STEPS = 30_000  # Of each policy.


def recorded(folder: Path, env_id: str, act: Callable) -> list[float]:
    """Records whole episodes of `act(env, observation)`, unless that has been done, and returns their returns."""
    if not folder.exists():
        env, observer, returns, steps = gymnasium.make(env_id), distrl.RecordingObserver(folder), [], 0
        env.action_space.seed(0)
        while steps < STEPS:
            kind, observation, total = FIRST, env.reset(seed=len(returns))[0], 0.0
            while kind != LAST:
                action = np.asarray(act(env, observation), env.action_space.dtype)
                after, reward, terminated, truncated, _ = env.step(action)
                next_kind = LAST if terminated or truncated else MID
                observer(
                    Trajectory(kind, observation, action, (), next_kind, np.float32(reward), np.float32(not terminated))
                )
                kind, observation, total, steps = next_kind, after, total + float(reward), steps + 1
            observer(Trajectory(LAST, observation, action, (), FIRST, np.float32(0), np.float32(1)))
            returns.append(total)
        observer.close()
        np.savetxt(folder / "returns.txt", returns)
    return list(np.loadtxt(folder / "returns.txt"))


def compare(root: Path, task: str, seeds: int, pool: ThreadPoolExecutor) -> bool:
    env, preset = TASKS[task]
    expert, data = root / task / "expert", root / task / "mixed"
    if not (expert / "summary.json").exists():
        distrl.run(preset, ONLY_FINAL_EVAL, expert)
    policy = distrl.load_policy(expert)
    best = np.mean(recorded(data / "expert", env, lambda _, observation: policy.act(observation)))
    worst = np.mean(recorded(data / "random", env, lambda env, _: env.action_space.sample()))
    print(f"{task}: the expert's data {best:.4g}, the random {worst:.4g}, their mean {(best + worst) / 2:.4g}")

    def started(name: str, dataset: Path, count: int) -> list:
        flags = f"--env={env}", f"--dataset={dataset}", *ONLY_FINAL_EVAL
        return [pool.submit(run, name, f"--seed={seed}", *flags) for seed in range(count)]

    cases = {
        "BC, expert": ("bc", data / "expert", seeds),
        "IQL, mixed": ("iql", data, seeds),
        "BC, mixed": ("bc", data, 1),
    }
    medians = []
    for label, futures in {label: started(*case) for label, case in cases.items()}.items():
        returns = [future.result().summary["return_mean"] for future in futures]
        medians.append(statistics.median(returns))
        each, seconds = (
            ", ".join(f"{value:.4g}" for value in returns),
            max(future.result().seconds for future in futures),
        )
        print(f"  {label}: median {medians[-1]:.4g} ({each}), in at most {seconds:.0f} s", flush=True)
    copied, improved, control = medians
    return copied >= best - 0.1 * (best - worst) and improved > max(control, (best + worst) / 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="for the experts and the data; those that are there are kept")
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        met = [compare(arguments.root, task, arguments.seeds, pool) for task in arguments.tasks]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
