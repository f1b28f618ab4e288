"""The replay server's memory for 100k steps of Pong, as stacks of four 84x84 frames."""

import argparse
import sys

from benchmarks.runs import run

LIMIT_MB = 1000


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # All of it is warm-up, since the server's memory does not depend on training.
    flags = ["DQN.warmup_steps=110000", "DQN.capacity=110000", "Runtime.snapshot_replay=False"]
    flags += ["Experiment.eval_episodes=1", "Experiment.eval_max_episode_steps=10"]
    empty, full = (run("dqn_atari", f"--steps={steps}", *flags).peak_mb["replay"] for steps in (100, 100_000))
    print(f"100k Pong steps add {full - empty:.0f} MB to the replay server, for {full:.0f} MB in all; limit {LIMIT_MB}")
    return int(full > LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
