"""Measures what `Runtime.repeatable` and `Runtime.one_process` cost: speed, the time to start, and memory."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.install import distrl_beside_peers, peers_python
from benchmarks.peers.results import machine
from benchmarks.runs import read_rows, run

CARTPOLE = "--env=CartPole-v1"
NO_EVALS = ("Experiment.eval_period=1_000_000_000", "Experiment.eval_episodes=1")
WORKLOADS = {
    "bench_ppo, 2 collectors": ("bench_ppo", "--steps=8e5", "--num_collectors=2", "Experiment.num_envs=32"),
    "ppo, with its evals": ("ppo", "--steps=3e5", CARTPOLE),
    "impala, 2 collectors": ("impala", "--steps=2e5", CARTPOLE, "--num_collectors=2", *NO_EVALS),
}
MODES = {"usual": (), "repeatable": ("Runtime.repeatable=True",), "one process": ("--one_process",)}
FIRST_UPDATE = """
import sys, distrl
runtime = distrl.Runtime(one_process=True, backend="torch")
distrl.train("CartPole-v1", distrl.PPO(), steps=2048, root_dir=sys.argv[1], runtime=runtime)
"""
GROWTH = """
import sys, distrl, psutil

class Sizes(distrl.Callback):
    seen = []

    def on_train(self, row):
        if row["train_steps"]:
            self.seen.append((row["env_steps"], psutil.Process().memory_info().rss))

dqn = distrl.DQN(updates_per_step=0.001, capacity=1_000_000)
arguments = {"num_envs": 64, "num_eval_envs": 0, "runtime": distrl.Runtime(one_process=True), "callbacks": [Sizes()]}
distrl.train("CartPole-v1", dqn, steps=1_000_000, root_dir=sys.argv[1], **arguments)
(first, before), (last, _) = Sizes.seen[1], Sizes.seen[-1]
print((max(size for _, size in Sizes.seen) - before) / (last - first))
"""


def speed(repeats: int) -> None:
    for name, workload in WORKLOADS.items():
        rounds = [
            [run(*workload, *flags, f"--seed={seed}").steady_rate for flags in MODES.values()]
            for seed in range(repeats)
        ]
        usual = statistics.median(rates[0] for rates in rounds)
        for mode, rates in zip(MODES, zip(*rounds, strict=True), strict=True):
            rate = statistics.median(rates)
            words = f"{rate:8,.0f} steps/s ({min(rates):,.0f} to {max(rates):,.0f}), {rate / usual:.2f} of the usual"
            print(f"{name:<25}{mode:<13}{words}", flush=True)


def start(repeats: int) -> None:
    """Times a new Python up to its first update on torch, in turn with one that only imports torch."""
    distrl_beside_peers()
    imports, updates = [], []
    for _ in range(repeats):
        began = time.time()
        ended = subprocess.check_output([peers_python(), "-c", "import time, torch; print(time.time())"])
        imports.append(float(ended) - began)
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            subprocess.run([peers_python(), "-c", FIRST_UPDATE, folder], check=True, capture_output=True)
            rows = read_rows(Path(folder, "train", "metrics.jsonl"))
            updates.append(next(row["time"] for row in rows if row["train_steps"]) - began)
    print(f"import torch: {statistics.median(imports):.2f} s; first update done: {statistics.median(updates):.2f} s")


def memory(_repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run([sys.executable, "-c", GROWTH, folder], check=True, capture_output=True)
    print(f"DQN on CartPole in one process grows by {float(result.stdout):.0f} MB for a million steps")


def main() -> None:
    measures = {"speed": speed, "start": start, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(measures), help=f"from: {', '.join(measures)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.names:
        measures[name](arguments.repeats)


if __name__ == "__main__":
    main()
