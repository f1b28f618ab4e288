"""A collector's rate on 16 sleeping envs of very different speeds, as a share of the sum of their rates alone."""

import argparse
import multiprocessing
import time

import gymnasium
import numpy as np

from benchmarks.runs import run

ENVS, SPREAD, EPISODE_STEPS = 16, 100, 50


class Sleeper(gymnasium.Env):
    """The slowest env's step takes 100 times as long as the fastest one's, and resets vary as much the other way."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fastest: float, distrl_index: int = 0) -> None:
        place = distrl_index % ENVS / (ENVS - 1)
        self._step_seconds, self._reset_seconds = fastest * SPREAD**place, fastest * SPREAD ** (1 - place)

    def reset(self, *, seed=None, options=None):
        time.sleep(self._reset_seconds)
        self._steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(self._step_seconds)
        self._steps += 1
        return np.zeros(4, np.float32), float(action), self._steps == EPISODE_STEPS, False, {}


def rate_alone(fastest: float, index: int, seconds: float = 5.0) -> float:
    env, steps, started = Sleeper(fastest, index), 0, time.monotonic()
    while time.monotonic() < started + seconds:
        env.reset()
        steps += sum(1 for _ in map(env.step, [0] * EPISODE_STEPS))
    return steps / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fastest_ms", nargs="*", type=float, default=[1.0], help="the fastest env's step")
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    for fastest in (ms / 1000 for ms in arguments.fastest_ms):
        with multiprocessing.Pool(ENVS) as pool:
            rates = pool.starmap(rate_alone, [(fastest, index) for index in range(ENVS)])
        settings = [f"env_arguments={{'fastest': {fastest}}}", "vectorization='subprocess'", "num_eval_envs=0"]
        bindings = [f"Experiment.{setting}" for setting in (*settings, f"max_seconds={arguments.seconds}")]
        rows = run("ppo", "--env=benchmarks.stragglers:Sleeper", *bindings).train_rows
        first, *_, last = (row for row in rows if row.get("collect/episodes"))
        # Episodes are reported as they end. The run's own count of steps moves a whole batch at a time.
        rate = EPISODE_STEPS * (last["collect/episodes"] - first["collect/episodes"]) / (last["time"] - first["time"])
        print(f"{fastest * 1000:g} ms and up: {rate:,.0f} steps/s of {sum(rates):,.0f} alone, {rate / sum(rates):.0%}")


if __name__ == "__main__":
    main()
