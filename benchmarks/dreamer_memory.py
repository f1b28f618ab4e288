"""The memory of Dreamer's roles on images, over a run that is twenty times as long as replay."""

import argparse
import statistics
import sys

from benchmarks.runs import run

CAPACITY, STEPS, MOST_GROWTH_MB = 10_000, 200_000, 30


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sizes = {"replay": [], "train": []}

    def measure(roles, root):
        for process, role in roles.items():
            if role in sizes and process.is_running():
                sizes[role].append(process.memory_info().rss / 1e6)

    flags = (
        f"Dreamer.capacity={CAPACITY}",
        "Dreamer.updates_per_step=0.003",
        "Experiment.num_envs=8",
        f"--steps={STEPS}",
    )
    periods = "Experiment.eval_period=10_000", "Experiment.save_period=10_000"
    run("dreamer", "--env=benchmarks.dreamer_envs:Catch", *flags, *periods, on_tick=measure)
    growth = []
    for role, values in sizes.items():
        fifths = [statistics.median(values[part * len(values) // 5 :][: len(values) // 5]) for part in range(1, 5)]
        growth.append(fifths[-1] - fifths[0])
        print(f"{role}, in each fifth of the run after the first: {', '.join(f'{x:.0f}' for x in fifths)} MB")
    return int(max(growth) > MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
