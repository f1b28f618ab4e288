"""The work that every peer does, which mirrors the gin presets, and the clock that measures it."""

import dataclasses
import importlib.metadata
import json
import sys
import time
from pathlib import Path

import gymnasium

EVAL_EPISODES = 10
PONG = "ale_py:ALE/Pong-v5"


@dataclasses.dataclass(frozen=True)
class OnPolicy:
    env: str
    num_envs: int
    hidden_sizes: tuple[int, ...]
    batch_size: int
    epochs: int
    minibatches: int
    learning_rate: float
    clip_range: float
    entropy_weight: float
    gamma: float = 0.99
    gae_lambda: float = 0.95


@dataclasses.dataclass(frozen=True)
class OffPolicy:
    env: str
    num_envs: int
    hidden_sizes: tuple[int, ...]
    batch_size: int
    updates_per_step: float
    learning_rate: float
    capacity: int = 1_000_000
    warmup_steps: int = 1000


@dataclasses.dataclass(frozen=True)
class Goal:
    env: str
    mean_return: float
    eval_period: int


THROUGHPUT = {
    "ppo": OnPolicy("CartPole-v1", 64, (64, 64), 4096, 2, 4, learning_rate=5e-4, clip_range=0.2, entropy_weight=0.0),
    "dqn": OffPolicy("CartPole-v1", 16, (64, 64), batch_size=64, updates_per_step=0.25, learning_rate=5e-4),
    "sac": OffPolicy("Pendulum-v1", 16, (256, 256), batch_size=256, updates_per_step=1, learning_rate=3e-4),
    "sac_small": OffPolicy("Pendulum-v1", 16, (64, 64), batch_size=256, updates_per_step=1, learning_rate=3e-4),
    "pong": OnPolicy(PONG, 8, (), 1024, 4, 4, learning_rate=2.5e-4, clip_range=0.1, entropy_weight=0.01),
    "robots": OnPolicy("robots", 4096, (256, 128, 64), 131_072, 5, 4, 5e-4, clip_range=0.2, entropy_weight=0.0),
    "cartpoles": OnPolicy("CartPole-v1", 1024, (64, 64), 65_536, 1, 8, 5e-4, clip_range=0.2, entropy_weight=0.0),
}
GOALS = {
    "lunarlander": Goal("LunarLander-v3", 200, 25_000),
    "pendulum": Goal("Pendulum-v1", -200, 1000),
    "sleepy": Goal("CartPole-v1", 475, 2000),  # Its training envs are slow.
}
TO_SOLVE = {
    "lunarlander": OnPolicy("LunarLander-v3", 16, (64, 64), 4096, 8, 16, 1e-3, 0.2, 0.005, 0.999, 0.98),
    "pendulum": OffPolicy("Pendulum-v1", 1, (64, 64), 256, updates_per_step=1, learning_rate=1e-3, warmup_steps=500),
}
ANNEALING_STEPS = 1_000_000  # Of `ppo.gin`, which also normalises observations and returns.
DQN_TARGET_PERIOD, DQN_EXPLORATION_STEPS = 500, 20_000


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of one peer. `seconds` is how long to measure a rate for, or when to give up on a goal."""

    peer: str
    workload: str
    seed: int
    seconds: float
    settings: dict
    launched: float
    folder: str

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))

    def report(self, value: float | None, *packages: str, **details: float) -> None:
        versions = {name: importlib.metadata.version(name) for name in (*packages, "gymnasium", "numpy")}
        (Path(self.folder) / "result.json").write_text(json.dumps({"value": value, "versions": versions, **details}))


class Meter:
    """A steady rate. Mark it only when an update has ended, so it spans whole rounds of collecting and training."""

    _WARMUP_SECONDS = 1.0

    def __init__(self, seconds: float) -> None:
        self._seconds, self._warm_at = seconds, None
        self._marks: list[tuple[float, int]] = []

    def mark(self, trained_steps: int) -> None:
        now = time.perf_counter()
        # The first update compiles, and the second may compile again.
        if self._warm_at is None:
            self._warm_at = now + self._WARMUP_SECONDS
        elif now >= self._warm_at and not self.done:
            self._marks.append((now, trained_steps))

    @property
    def done(self) -> bool:
        return len(self._marks) > 1 and self._marks[-1][0] - self._marks[0][0] >= self._seconds

    @property
    def rate(self) -> float:
        (started, first), (ended, last) = self._marks[0], self._marks[-1]
        return (last - first) / (ended - started)


def make_env(env_id: str) -> gymnasium.Env:
    if env_id != PONG:
        return gymnasium.make(env_id, disable_env_checker=True)
    frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(env_id, frameskip=1, disable_env_checker=True))
    return gymnasium.wrappers.FrameStackObservation(frames, 4)
