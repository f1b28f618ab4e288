"""Whether a preset ends near its best eval, with one collector and with many."""

import argparse
import statistics
import sys

from benchmarks.runs import run

STEPS = {"CartPole-v1": 150_000, "Acrobot-v1": 300_000}
MOST_LOSS = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bindings", nargs="*")
    parser.add_argument("--preset", default="ppo")
    parser.add_argument("--envs", nargs="+", default=list(STEPS), choices=STEPS)
    parser.add_argument("--collectors", nargs="+", type=int, default=[1, 12])
    parser.add_argument("--seeds", type=int, default=5)
    arguments, missed = parser.parse_args(), 0
    for env in arguments.envs:
        for count in arguments.collectors:
            for seed in range(arguments.seeds):
                flags = [f"--env={env}", f"--steps={STEPS[env]}", f"--num_collectors={count}", f"--seed={seed}"]
                result = run(arguments.preset, *flags, *arguments.bindings)
                returns = [row["return_mean"] for row in result.eval_rows]
                lag = statistics.median(row["policy/lag"] for row in result.train_rows if "policy/lag" in row)
                loss = (max(returns) - returns[-1]) / abs(max(returns))
                missed += loss > MOST_LOSS
                evals = " ".join(f"{value:.0f}" for value in returns)
                found = f"{loss:.0%} below its best, lag {lag:.1f}, {result.seconds:.0f} s ({evals})"
                print(f"{env}, {count} collectors, seed {seed}: {found}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
