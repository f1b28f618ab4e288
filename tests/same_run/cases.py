"""Small runs of every kind, and what must be the same when one is repeated."""

import json
import random
import time
from unittest import mock

import gymnasium
import numpy as np

import distrl
from distrl.monitoring.metrics import read_rows
from distrl.saving.checkpoints import Checkpoints, saved_policies

_TIMED = ("time", "speed/", "resources/")


class Drift(gymnasium.Env):
    """Pays for actions near its first number, and draws from NumPy's global generator. A step may sleep at random."""

    observation_space = gymnasium.spaces.Box(-9, 9, (3,))

    def __init__(self, continuous=False, longest_sleep=0.0, distrl_index=0):
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,)) if continuous else gymnasium.spaces.Discrete(3, start=-1)
        self.spread = 1.0
        self._longest_sleep = longest_sleep * (distrl_index % 5) / 4  # So that collectors differ, too.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(5, 15)
        return self._observe(), {}

    def step(self, action):
        if self._longest_sleep and random.SystemRandom().random() < 0.05:
            time.sleep(random.SystemRandom().uniform(0, self._longest_sleep))
        reward = -abs(np.sum(action) - self._numbers[0])
        self._left -= 1
        return self._observe(), reward, self._left == 0, False, {}

    def _observe(self):
        self._numbers = np.random.uniform(-self.spread, self.spread, 3).astype(np.float32)  # noqa: NPY002
        return self._numbers


def bound(owner, **values):
    return [f"{owner}.{name} = {value!r}" for name, value in values.items()]


def algorithm(name, **values):
    return [f"Experiment.algorithm = @{name}()", *bound(name, hidden_sizes=[8], **values)]


DRIFT = bound("Experiment", env="tests.same_run.cases:Drift", num_envs=2, eval_episodes=2, seed=3)
DRIFT += bound("Experiment", max_env_steps=1200, eval_period=300, save_period=500)
CONTINUOUS = bound("Experiment", env_arguments={"continuous": True})
PPO = algorithm("PPO", batch_size=64, sequence_length=8, epochs=2, minibatches=2)
IMPALA = algorithm("IMPALA", batch_size=32, sequence_length=8)
_REPLAY = {"batch_size": 16, "sequence_length": 8, "fused_updates": 4, "warmup_steps": 200, "updates_per_step": 0.1}
DQN = algorithm("DQN", prioritized=0.5, **_REPLAY)
_DREAMER = {"memory_size": 8, "blocks": 2, "latents": 2, "classes": 3, "bins": 21, "horizon": 3, "burn_in": 2}
_DREAMER |= {"batch_size": 12, "sequence_length": 8, "warmup_steps": 200, "updates_per_step": 0.02}
_OFFLINE = bound("Experiment", max_env_steps=40, eval_period=20)
PBT = ["Policies.population = @PBT()", *bound("PBT", size=3, period=300, min_episodes=1, ranges={"gamma": (0.5, 1)})]
SELF_PLAY = ["Policies.population = @SelfPlay()", "SelfPlay.period = 300", "Experiment.env = 'tests.turn_envs:Nim'"]
CASES = {
    "ppo": PPO,
    "impala": IMPALA,
    "dqn": [*DQN, "Experiment.held_out_steps = 64"],
    "sac": [*algorithm("SAC", **_REPLAY), *CONTINUOUS],
    "dreamer": algorithm("Dreamer", **_DREAMER),
    "bc": [*algorithm("BC", batch_size=16, fused_updates=2), *_OFFLINE],
    "iql": [*algorithm("IQL", batch_size=16, fused_updates=2), *_OFFLINE],
    "team": [*PPO, "Experiment.env = 'tests.team_envs:mixed'"],
    "self-play": [*PPO, *SELF_PLAY],
    "population": [*PPO, *PBT, "Experiment.stop_at_return = 100"],
    "workers": [*PPO, *bound("Experiment", vectorization="subprocess", env_arguments={"longest_sleep": 0.01})],
}


def train(root, *bindings, **arguments):
    """Trains in this process, and returns the summary."""
    settings = [*DRIFT, "Runtime.one_process = True", "Runtime.export_seconds = None", *bindings]
    return distrl.run([], settings, root, **arguments)


def untimed(row):
    return {name: value for name, value in row.items() if not name.startswith(_TIMED)}


def bits_of(root):
    """Everything that a run has computed: the steps of its checkpoints, their arrays, and its rows of metrics."""
    found = {role: [untimed(row) for row in read_rows(root / role / "metrics.jsonl")] for role in ("train", "eval")}
    for policy in saved_policies(root):
        checkpoints = Checkpoints(root, policy)
        latest = checkpoints.latest()
        arrays = {name: array.tobytes() for name, array in (latest.state | latest.weights).items()}
        found[policy] = ([path.name for path in checkpoints.paths()], latest.clock, arrays)
    assert json.loads((root / "summary.json").read_text())["status"] == "finished"
    return found


def check_repeats(folder, case, *bindings):
    """Trains a case twice, the second time by a clock that runs 10,000 times as fast, so that every timer goes off."""
    if case in ("bc", "iql"):
        train(folder / "data", "Experiment.algorithm = @Random()", "Experiment.record = ['collect']", *bindings)
        bindings += (f"Experiment.dataset = '{folder}/data/recordings'",)
    bindings = [*CASES[case], *bindings]
    assert train(folder / "first", *bindings)["train_steps"]
    monotonic = time.monotonic
    with mock.patch.object(time, "monotonic", monotonic if case == "workers" else lambda: 1e4 * monotonic()):
        train(folder / "second", *bindings)
    assert bits_of(folder / "first") == bits_of(folder / "second")
