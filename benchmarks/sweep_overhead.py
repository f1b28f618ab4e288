"""Times short runs as the trials of a sweep, and as commands of their own, one at a time and in turn."""

import argparse
import statistics
import subprocess
import tempfile
import time

from benchmarks.runs import DISTRL

RUNS = 6
FLAGS = ("--gin_file=ppo_cartpole", "--steps=4000")


def seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        subprocess.run([DISTRL, *arguments, *FLAGS, f"--root_dir={folder}"], check=True, capture_output=True)
        return time.monotonic() - started


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    alone = [seconds("run")]
    swept = seconds("sweep", "--vary=PPO.gamma=[0.9, 0.99]", f"--seeds={RUNS // 2}", "--jobs=1") / RUNS
    alone.append(seconds("run"))
    print(f"A run: {statistics.mean(alone):.1f} s alone, and {swept:.1f} s in a sweep of {RUNS}, its start included.")


if __name__ == "__main__":
    main()
