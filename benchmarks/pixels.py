"""The replay server's memory for 100k steps of Pong, as stacks of four 84x84 frames."""

import argparse
import sys

from benchmarks.runs import run

LIMIT_MB = 1000


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # Nearly all of it is warm-up, since the server's memory does not depend on training.
    flags = ["DQN.capacity=110000", "Runtime.snapshot_replay=False"]
    flags += ["Experiment.eval_episodes=1", "Experiment.eval_max_episode_steps=10"]
    runs = (run("dqn_atari", f"DQN.warmup_steps={x}", f"--steps={x + 1000}", *flags) for x in (1000, 101_000))
    empty, full = (one.peak_mb["replay"] for one in runs)
    print(f"100k Pong steps add {full - empty:.0f} MB to the replay server, for {full:.0f} MB in all; limit {LIMIT_MB}")
    return int(full > LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
