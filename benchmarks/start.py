"""Times whole runs of a few updates, in turn with a bare import of TensorFlow. Each has been run once before."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.limits import tensorflow_import_seconds
from benchmarks.peers.install import distrl_beside_peers
from benchmarks.peers.results import machine
from benchmarks.runs import DISTRL

RUNS = {
    "ppo": ("--gin_file=ppo.gin", "--env=CartPole-v1", "--steps=4096"),
    "sac": ("--gin_file=sac.gin", "--env=Pendulum-v1", "--steps=1100"),
}


def seconds_of(name: str, backend: str) -> float:
    distrl, engine = (distrl_beside_peers(), sys.executable) if backend == "torch" else (DISTRL, "")
    environment = os.environ | {"DISTRL_ENGINE": engine, "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as root:
        command = [distrl, "run", *RUNS[name], f"--root_dir={root}", f"--gin_bindings=Runtime.backend='{backend}'"]
        started = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "torch"], choices=["tensorflow", "torch"])
    arguments = parser.parse_args()
    print(machine())
    for backend in arguments.backends:
        for name in RUNS:
            seconds_of(name, backend)
            pairs = [(seconds_of(name, backend), tensorflow_import_seconds()) for _ in range(arguments.repeats)]
            seconds, ratios = [run for run, _ in pairs], [run / bare for run, bare in pairs]
            imports = f"{statistics.median(ratios):.2f} imports ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name} on {backend}: {statistics.median(seconds):.1f} s, {imports}", flush=True)


if __name__ == "__main__":
    main()
