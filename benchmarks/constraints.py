"""Trains `ppo.gin` and `sac.gin`, untuned, under limits, and compares each final policy with the known optimum."""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import constrained_envs
from benchmarks.runs import run

TASKS = ("Effort", "Scaled", "Stock", "Choice", "Two", "Risk", "Cruise")
STEPS = {"ppo": 300_000, "sac": 20_000}


def outcome(preset: str, task: str, seed: int, flags: list[str]) -> bool:
    """Prints the final return and costs as shares of the optimum's, and how the costs swung in the last half."""
    env = getattr(constrained_envs, task)
    settings = (f"Experiment.constraints={env.limits}", "Experiment.eval_episodes=50", f"--steps={STEPS[preset]}")
    result = run(preset, f"--env={env.__module__}:{task}", f"--seed={seed}", *settings, *flags)
    share = result.summary["return_mean"] / env.best
    costs = [result.summary["costs"][name] / limit for name, limit in env.limits.items()]
    late = [row for row in result.eval_rows if 2 * row["env_steps"] >= result.summary["env_steps"]]
    swing = max(statistics.pstdev(row[f"info/{name}"] / limit for row in late) for name, limit in env.limits.items())
    words = ", ".join(f"{cost:.1%}" for cost in costs)
    print(f"{preset} {task} {seed}: return {share:.1%}, cost {words}, swing {swing:.1%}, {result.seconds:.0f} s")
    return share >= 0.9 and max(costs) <= 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to each run.")
    parser.add_argument("--presets", nargs="+", default=list(STEPS))
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments, flags = parser.parse_known_args()
    cases = [(preset, task) for preset in arguments.presets for task in arguments.tasks]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [pool.submit(outcome, *case, seed, flags) for case in cases for seed in arguments.seeds]
        return int(not all([one.result() for one in runs]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
