"""Trains presets on several seeds, and compares the median final return of 100 greedy episodes with a target."""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.runs import run

ONLY_FINAL_EVAL = ("Experiment.eval_episodes=100", "Experiment.eval_period=1e9")
# Name: the target, the preset, and further flags.
TARGETS = {
    "ppo_cartpole": (475, "ppo_cartpole"),
    "dqn_cartpole": (475, "dqn_cartpole"),
    "sac_pendulum": (-175, "sac_pendulum"),
    "ppo_lstm_cartpole": (450, "ppo_lstm_cartpole"),
    "ppo_lstm_cartpole_without_lstm": (0, "ppo_lstm_cartpole", "PPO.lstm_size=None"),
    "r2d2_cartpole": (400, "r2d2_cartpole"),
    "ppo_minigrid": (0.9, "ppo_minigrid"),
    "ppo_lunarlander": (200, "ppo_lunarlander"),
    "ppo_hopper": (2000, "ppo_hopper"),
    "td3_pendulum": (-200, "td3_pendulum"),
    "reinforce_cartpole": (400, "reinforce_cartpole"),
    # The untuned presets, on envs that they were not chosen for.
    "ppo_acrobot": (-100, "ppo", "--env=Acrobot-v1", "--steps=200000"),
    "ppo_pendulum": (-250, "ppo", "--env=Pendulum-v1", "--steps=500000"),
    "dqn_acrobot": (-100, "dqn", "--env=Acrobot-v1", "--steps=100000"),
    "dqn_frozenlake": (0.6, "dqn", "--env=FrozenLake-v1", "--steps=100000"),
    "sac_untuned_pendulum": (-200, "sac", "--env=Pendulum-v1", "--steps=10000"),
}


def final_return(name: str, seed: int) -> float:
    _, preset, *flags = TARGETS[name]
    return run(preset, f"--seed={seed}", *ONLY_FINAL_EVAL, *flags).summary["return_mean"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS), help=f"from: {', '.join(TARGETS)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    missed = False
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {name: [pool.submit(final_return, name, s) for s in range(arguments.seeds)] for name in arguments.names}
        for name, futures in runs.items():
            results, target = [future.result() for future in futures], TARGETS[name][0]
            median = statistics.median(results)
            missed |= median < target
            seeds = ", ".join(f"{result:.4g}" for result in results)
            print(f"{name}: median {median:.4g} ({seeds}), target {target}{'' if median >= target else ', MISSED'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
