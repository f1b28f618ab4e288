"""Trains the multi-agent presets beside a random team, and the PBT preset beside the same population with PBT off."""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.learning import ONLY_FINAL_EVAL
from benchmarks.runs import run

RANDOM = ("Experiment.algorithm=@Random()", "--steps=1000")
# Preset: the flags of its baseline, and whether a median result is good enough beside the baseline's.
COMPARISONS = {
    "ppo_spread": (RANDOM, lambda result, baseline: result >= 0.8 * baseline),
    "ppo_foraging": (RANDOM, lambda result, baseline: result >= 0.8),
    "pbt_cartpole": (("PBT.replaced_share=0",), lambda result, baseline: result >= max(475, 1.5 * baseline)),
}


def outcome(preset: str, seed: int, *flags: str) -> tuple[float, float]:
    """The team's or the best member's final return, and the run's seconds."""
    result = run(preset, f"--seed={seed}", *ONLY_FINAL_EVAL, *flags)
    return result.eval_rows[-1].get("team_return_mean", result.summary["return_mean"]), result.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(COMPARISONS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    missed = False
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            preset: [[pool.submit(outcome, preset, s, *flags) for s in range(arguments.seeds)] for flags in ((), base)]
            for preset in arguments.presets
            for base in [COMPARISONS[preset][0]]
        }
        for preset, groups in runs.items():
            medians = []
            for name, futures in zip((preset, "  baseline"), groups, strict=True):
                returns, seconds = zip(*(future.result() for future in futures), strict=True)
                medians.append(statistics.median(returns))
                seeds = ", ".join(f"{value:.4g}" for value in returns)
                print(f"{name}: median {medians[-1]:.4g} ({seeds}), in at most {max(seconds):.0f} s", flush=True)
            if not COMPARISONS[preset][1](*medians):
                missed = True
                print("  MISSED")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
