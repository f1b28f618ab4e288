"""Compares installs in turn: a collector's speed on Pong while it collects, and the time to the first update."""

import argparse
import statistics

from benchmarks.runs import run


def collector_speed(distrl: str) -> float:
    """One thread for the learner leaves the collector a core."""
    rows = run("bench_pong", "--steps=4000", "Runtime.learner_threads=1", "PPO.epochs=1", distrl=distrl).updated_rows
    return (rows[-1]["env_steps"] - rows[0]["env_steps"]) / (rows[-1]["time/collecting"] - rows[0]["time/collecting"])


def first_update(distrl: str) -> float:
    result = run("ppo_cartpole", "--steps=1000", distrl=distrl)
    return result.updated_rows[0]["time"] - result.started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", help="The path of each install's distrl command.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for measure, unit in ((collector_speed, "steps/s of collecting"), (first_update, "s to the first update")):
        rounds = [[measure(command) for command in arguments.commands] for _ in range(arguments.repeats)]
        for command, values in zip(arguments.commands, zip(*rounds, strict=True), strict=True):
            each = ", ".join(f"{value:.1f}" for value in values)
            print(f"{command}: {statistics.median(values):.1f} {unit} ({each})", flush=True)


if __name__ == "__main__":
    main()
