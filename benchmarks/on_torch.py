"""Runs the torch backend in turn with Stable-Baselines3 on the same torch, and with the TensorFlow backend."""

import argparse
import contextlib
import dataclasses
import os
import statistics
import sys

from benchmarks.compare import WORKLOADS, distrl_rate
from benchmarks.peers.install import distrl_beside_peers
from benchmarks.peers.launch import SETTINGS, run_peer
from benchmarks.peers.results import machine
from benchmarks.runs import DISTRL

NAMES = ("ppo", "dqn", "sac", "pong")
ON_TORCH = "Runtime.backend='torch'"
# A default run is the first for 10,000 updates, and then the second, unless it has bfloat16 on a CPU.
OURS = {"eager": (ON_TORCH, "Runtime.xla=False"), "compiled": (ON_TORCH, "Runtime.xla=True"), "tensorflow": ()}


def measure(contender: str, name: str, seed: int) -> tuple[float, float]:
    """Env steps a second, and for distrl the sum of its roles' peak memory, in MB."""
    workload = WORKLOADS[name]
    if contender == "sb3":
        return run_peer("sb3", name, seed, workload.seconds, SETTINGS[name]["sb3"])["value"], 0
    distrl = DISTRL if contender == "tensorflow" else distrl_beside_peers()
    os.environ["DISTRL_ENGINE"] = "" if contender == "tensorflow" else sys.executable
    workload = dataclasses.replace(workload, flags=(*workload.flags, *OURS[contender]))
    if contender == "compiled" and not seed:
        with contextlib.suppress(RuntimeError):  # It may end with too few updates for a rate.
            distrl_rate(workload, seed, 3, distrl)  # This fills the compiler's cache.
    rate, run = distrl_rate(workload, seed, workload.seconds + 8 * (contender == "compiled"), distrl)
    return rate, sum(run.peak_mb.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"from: {', '.join(NAMES)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", default=["sb3", *OURS], choices=["sb3", *OURS])
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.names:
        rounds = [[measure(one, name, seed) for one in arguments.contenders] for seed in range(arguments.repeats)]
        first = statistics.median(results[0][0] for results in rounds)
        for contender, results in zip(arguments.contenders, zip(*rounds, strict=True), strict=True):
            rates, sizes = zip(*results, strict=True)
            rate = statistics.median(rates)
            words = f"{rate:8,.0f} steps/s ({min(rates):,.0f} to {max(rates):,.0f}), {rate / first:.2f} of the first"
            print(f"{name:<5}{contender:<11}{words}" + f", {max(sizes):,.0f} MB" * any(sizes), flush=True)


if __name__ == "__main__":
    main()
