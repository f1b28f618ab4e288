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
from benchmarks.peers.install import DREAMER, venv_python
from distrl.cli.environment import prepare
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import read_config
from distrl.core.lazy import set_role_threads, tf
from distrl.testing.bench import Bench

GFLOP = 29  # In one update's matrix products.
SIDE = 2048  # Of the two products, one on each core, that set the limit.
PEER_WAYS = [(dtype, runtime) for dtype in ("float32", "bfloat16") for runtime in ("newer", "older")]


class Walker(gymnasium.Env):
    """Only its sizes matter."""

    observation_space = gymnasium.spaces.Box(-1, 1, (peer.OBSERVATION,))
    action_space = gymnasium.spaces.Box(-1, 1, (peer.ACTION,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def timed(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peer_seconds(checkout: str, dtype: str, runtime: str) -> float:
    command = [venv_python("dreamer", DREAMER), "-P", peer.__file__, checkout, dtype, runtime]
    clean = {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "OPENBLAS_NUM_THREADS")}
    return float(subprocess.run(command, env=clean, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of github.com/danijar/dreamerv3")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    prepare("benchmark")
    set_role_threads(1, inter_op=2)  # As in a learner on 2 cores.
    experiment = make_run_spec(read_config(["dreamer_1m.gin"], ["Experiment.env = 'Pendulum-v1'"])).experiment
    bench, matrices = Bench(experiment.algorithm, Walker), [tf.random.normal((SIDE, SIDE)) for _ in range(2)]
    items, products = bench.collect(), tf.function(lambda *both: [x @ x for x in both])
    works = (lambda: bench.update(items), lambda: products(*matrices))
    seconds, product_seconds = np.array([[*map(timed, works)] for _ in range(2 + arguments.rounds)])[2:].T
    rates = 4e-9 * SIDE**3 / product_seconds
    shares = GFLOP / rates / seconds
    print(f"An update takes {np.median(seconds):.3f} s, and large products run at {np.median(rates):.0f} GFLOP/s.")
    print("Of the limit: {:.0%} (quartiles {:.0%} and {:.0%})".format(*np.percentile(shares, (50, 25, 75))), flush=True)
    leads = []
    for way in PEER_WAYS if arguments.peer else ():
        theirs = peer_seconds(str(arguments.peer), *way)
        ours = statistics.median(timed(works[0]) for _ in range(peer.UPDATES))
        leads.append(theirs / ours)
        print(f"The authors', {' '.join(way)}: {theirs:.3f} s against {ours:.3f} s, {leads[-1]:.2f} times", flush=True)
    return int(min(leads, default=1) < 1)


if __name__ == "__main__":
    sys.exit(main())
