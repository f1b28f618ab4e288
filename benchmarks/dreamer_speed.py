"""Times Dreamer's update at the published 1M size, beside the matrix-product limit and the authors' JAX code."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.peers import dreamer as peer
from benchmarks.peers.install import dreamer_python
from distrl.cli.environment import prepare
from distrl.config.gin_config import make_run_spec, read_config
from distrl.core.lazy import set_tensorflow_threads, tf
from distrl.testing.bench import Bench

GFLOP = 29  # In one update's matrix products.
SIDE = 2048
PEER_WAYS = [(dtype, runtime) for dtype in ("float32", "bfloat16") for runtime in ("newer", "older")]


class Walker(gymnasium.Env):
    """Only its sizes matter."""

    observation_space = gymnasium.spaces.Box(-1, 1, (peer.OBSERVATION,))
    action_space = gymnasium.spaces.Box(-1, 1, (peer.ACTION,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def median_seconds(work) -> float:
    seconds = []
    for _ in range(2 + peer.UPDATES):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def peer_seconds(checkout: str, dtype: str, runtime: str) -> float:
    command = [dreamer_python(), "-P", peer.__file__, checkout, dtype, runtime]
    clean = {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "OPENBLAS_NUM_THREADS")}
    return float(subprocess.run(command, env=clean, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of github.com/danijar/dreamerv3")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    prepare("benchmark")
    set_tensorflow_threads(len(os.sched_getaffinity(0)), inter_op=2)
    experiment = make_run_spec(read_config(["dreamer_1m.gin"], ["Experiment.env = 'Pendulum-v1'"])).experiment
    bench, matrix = Bench(experiment.algorithm, Walker), tf.constant(np.ones((SIDE, SIDE), np.float32))
    items, shares = bench.collect(), []
    for _ in range(arguments.rounds):
        rate = 2e-9 * SIDE**3 / median_seconds(lambda: matrix @ matrix)
        seconds = median_seconds(lambda: bench.update(items))
        shares.append(GFLOP / rate / seconds)
        print(f"distrl: {seconds:.3f} s; large products run at {rate:.0f} GFLOP/s, so {shares[-1]:.0%} of the limit")
    leads = []
    for way in PEER_WAYS if arguments.peer else ():
        theirs, ours = peer_seconds(str(arguments.peer), *way), median_seconds(lambda: bench.update(items))
        leads.append(theirs / ours)
        print(f"authors', {' '.join(way)}: {theirs:.3f} s against {ours:.3f} s, {leads[-1]:.2f} times", flush=True)
    return int(statistics.median(shares) < 0.5 or min(leads, default=1) < 1)


if __name__ == "__main__":
    sys.exit(main())
