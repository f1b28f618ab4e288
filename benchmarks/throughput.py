"""Steady-state env steps a second of the bench presets, beside one core stepping a bare CartPole env."""

import argparse
import statistics
import sys

from benchmarks.limits import bare_rate
from benchmarks.runs import run

FLOORS = {"bench_ppo": 0.25, "bench_dqn": 0.10, "bench_sac": None}


def replay_megabytes_per_million() -> float:
    """The replay server's peak with a million CartPole steps in it, less its peak with a few thousand."""
    light = ["DQN.updates_per_step=0.01", "DQN.sequence_length=32", "DQN.fused_updates=8"]
    small, large = (run("bench_dqn", f"--steps={steps}", *light) for steps in (5_000, 1_005_000))
    return large.peak_mb["replay"] - small.peak_mb["replay"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=[*FLOORS, "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    missed = False
    for preset in (name for name in arguments.presets if name != "memory"):
        pairs = [(bare_rate(), run(preset)) for _ in range(arguments.repeats)]
        rates = sorted(result.steady_rate for _, result in pairs)
        share = statistics.median(result.steady_rate / bare for bare, result in pairs)
        floor, last = FLOORS.get(preset), pairs[-1][1]
        missed |= share < (floor or 0) or max(last.peak_mb.values()) > 1000
        print(f"{preset}: {statistics.median(rates):,.0f} steps/s ({rates[0]:,.0f} to {rates[-1]:,.0f})")
        print(f"  {share:.1%} of a bare CartPole env" + (f", floor {floor:.0%}" if floor else ""))
        print("  peak MB:", ", ".join(f"{role} {size:.0f}" for role, size in last.peak_mb.items()))
        print("  CPU s:", ", ".join(f"{role} {seconds:.1f}" for role, seconds in last.cpu_seconds.items()))
    if "memory" in arguments.presets:
        megabytes = replay_megabytes_per_million()
        missed |= megabytes > 200
        print(f"A million CartPole transitions add {megabytes:.0f} MB to the replay server, limit 200")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
