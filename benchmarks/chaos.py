"""Kills and freezes roles at random during a run, which must still reach its return."""

import argparse
import contextlib
import json
import random
import signal
import sys
import time

import gymnasium
import psutil

from benchmarks.runs import run

TARGET = 475
# The preset, and the seconds that an env step is slowed by, so that the run lasts through every fault.
PRESETS = {"dqn_cartpole": 0.002, "ppo_cartpole": 0.001}


class Slow(gymnasium.Wrapper):
    metadata = {}  # noqa: RUF012 - gymnasium reads it from the class.

    def __init__(self, seconds: float) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action):
        # Only collectors are slowed: they have a task, and eval has none.
        if any(word.startswith("--task=") for word in sys.argv):
            time.sleep(self._seconds)
        return self.env.step(action)


for _name, _seconds in PRESETS.items():
    gymnasium.register(f"slow_{_name}-v0", Slow, kwargs={"seconds": _seconds})


class Chaos:
    """Strikes each time that the run has gone further by a share of its steps. The seed fixes whom, and how."""

    def __init__(self, seed: int, faults: int, total_steps: int) -> None:
        rng = random.Random(seed)
        self.done: list[str] = []
        self._plan = [
            (
                0.85 * total_steps * (index + 1) / faults,
                rng.choice(["replay", "train", "collect", "eval"]),
                rng.choice([None, rng.uniform(1, 15)]),  # A kill, or a pause of this many seconds.
            )
            for index in range(faults)
        ]
        self._paused: list[tuple[float, psutil.Process]] = []

    def __call__(self, roles: dict[psutil.Process, str], root) -> None:
        for until, process in list(self._paused):
            if time.monotonic() > until:
                self._paused.remove((until, process))
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGCONT)
        if not self._plan or self._steps(root) < self._plan[0][0]:
            return
        _, role, pause = self._plan[0]
        with contextlib.suppress(psutil.Error, StopIteration):
            process = next(process for process, name in roles.items() if name == role)
            process.send_signal(signal.SIGSTOP if pause else signal.SIGKILL)
            if pause:
                self._paused.append((time.monotonic() + pause, process))
            self.done.append(f"pause {role} {pause:.0f} s" if pause else f"kill {role}")
            del self._plan[0]

    @staticmethod
    def _steps(root) -> int:
        with contextlib.suppress(OSError, IndexError, ValueError):
            return json.loads((root / "train" / "metrics.jsonl").read_text().splitlines()[-1])["env_steps"]
        return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=20)
    arguments = parser.parse_args()
    missed = False
    for preset in arguments.presets:
        steps = 50_000 if preset.startswith("dqn") else 100_000
        chaos = Chaos(arguments.seed, arguments.faults, steps)
        flags = [f"--env=benchmarks.chaos:slow_{preset}-v0", f"--seed={arguments.seed}", f"--steps={steps}"]
        flags += ["--num_collectors=2", "Experiment.eval_episodes=100", "Experiment.eval_period=25000"]
        result = run(preset, *flags, "Experiment.save_period=2000", "Runtime.max_restarts=20", on_tick=chaos)
        logged = [row["env_steps"] for row in result.train_rows]
        final, in_order = result.summary["return_mean"], logged == sorted(logged)
        missed |= final < TARGET or len(chaos.done) < arguments.faults or not in_order
        print(f"{preset}: return {final:.1f} (target {TARGET}) in {result.seconds:.0f} s; metrics in order: {in_order}")
        print(f"  {len(chaos.done)} faults: {', '.join(chaos.done)}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
