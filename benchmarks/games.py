"""Trains `selfplay.gin` on PettingZoo's games, and plays the final policy against a random player from each seat."""

import argparse
import json
import subprocess
import tempfile
import time

from benchmarks.runs import DISTRL

SEEDS = {"tictactoe_v3": 3, "connect_four_v3": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(SEEDS))
    for game in parser.parse_args().games:
        for seed in range(SEEDS.get(game, 1)):
            with tempfile.TemporaryDirectory() as root:
                flags = ["--gin_file=selfplay.gin", f"--env=pettingzoo.classic.{game}", f"--seed={seed}"]
                started = time.monotonic()
                subprocess.run([DISTRL, "run", f"--root_dir={root}", *flags], check=True, capture_output=True)
                seconds = time.monotonic() - started
                play = [
                    DISTRL,
                    "play",
                    f"--root_dir={root}",
                    "--against=random",
                    "--episodes=2000",
                    "--seed=99",
                    "--json",
                ]
                seats = json.loads(subprocess.check_output(play))["seats"]
            records = (f"{seat} wins {one['wins']:.1%}, loses {one['losses']:.1%}" for seat, one in seats.items())
            print(f"{game}, seed {seed}, {seconds:.0f} s: {'; '.join(records)}", flush=True)


if __name__ == "__main__":
    main()
