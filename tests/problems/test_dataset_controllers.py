"""Honest logs of controllers are told from data in other units."""

import types

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import distrl
from distrl.core import nests
from distrl.datasets.opening import open_dataset
from distrl.datasets.units import measure_starts
from distrl.envs.batch import AGENT, PlainEnvs
from tests.problems.helpers import as_minari
from tests.roles.test_recording import prefill_of

UNBOUNDED = Box(-np.inf, np.inf, (1,))


class Tank(gymnasium.Env):
    """A level that the action moves, and a constant."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, bound=1, start=1):
        self.action_space, self.start = Box(-bound, bound, (1,)), np.array(start)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.start * self.np_random.uniform(-1, 1, 2)
        return np.float32(self.state), {}

    def step(self, action):
        self.state[0] += 0.1 * np.clip(action, self.action_space.low, self.action_space.high)[0]
        return np.float32(self.state), 0.0, False, False, {}


def episode_of(observations, actions):
    flags = np.zeros(len(actions), bool)
    ends = {"rewards": np.zeros(len(actions)), "terminations": flags, "truncations": flags}
    return {"observations": np.float32(observations), "actions": np.float32(actions)} | ends


def check(folder, bound=1, start=1, log_start=None, gain=10, limit=np.inf, factor=1, shift=0, **declared):
    """Opens the log of a P controller, whose actions are stored times `factor` plus `shift`."""
    env, rng, episodes = Tank(bound, log_start or start), np.random.default_rng(0), []
    for seed in range(25):
        observations, actions = [env.reset(seed=seed)[0]], []
        for _ in range(20):
            actions.append(np.clip(-gain * observations[-1][:1] + rng.normal(0, 0.02), -limit, limit))
            observations.append(env.step(actions[-1])[0])
        episodes.append(episode_of(observations, np.array(actions) * factor + shift))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space} | declared
    name, envs = as_minari(folder / "log", types.SimpleNamespace(**spaces), episodes), PlainEnvs([Tank(bound, start)])
    return open_dataset(name, "main", envs.spaces[AGENT], starts=measure_starts(envs))


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"bound": 100, "start": 0.22},
        {"start": 0.05, "log_start": 1, "limit": 1},
    ],
)
def test_unclipped_actions_gentle_actions_and_wider_starts_are_accepted(case, tmp_path):
    assert check(tmp_path, **case).size == 25


@pytest.mark.parametrize(
    "case",
    [
        {"bound": 5, "limit": 5, "factor": 0.2},
        {"limit": 1, "factor": 0.5, "shift": 0.5},
        {"limit": 1, "factor": 100},
        {"factor": 100},
        {"gain": 1, "factor": 57.3},
        {"limit": 1, "factor": 127.5, "shift": 127.5},
        {"bound": 180, "start": 3, "factor": 1 / 57.3},
    ],
)
def test_actions_in_other_units_are_refused_with_the_way_out(case, tmp_path):
    with pytest.raises(distrl.ConfigError, match=r"action runs from .* declare an unbounded action space"):
        check(tmp_path, **case)


@pytest.mark.parametrize(
    ("case", "declared", "words"),
    [
        ({"gain": 50}, {"action_space": UNBOUNDED}, "unbounded action space"),
        ({"bound": 100, "start": 0.05}, {"action_space": UNBOUNDED}, "unbounded action space"),
        ({"bound": 5, "limit": 1}, {"action_space": UNBOUNDED}, "unbounded action space"),
        ({"log_start": (1, 50), "limit": 1}, {"observation_space": Box(-50, 50, (2,))}, "finite bounds"),
    ],
)
def test_declared_spaces_settle_what_the_numbers_cannot(case, declared, words, tmp_path):
    with pytest.raises(distrl.ConfigError, match=words):
        check(tmp_path / "plain", **case)
    assert check(tmp_path / "declared", **case, **declared).size == 25


def test_a_prefill_larger_than_replay_is_an_even_sample(tmp_path):
    episodes = [episode_of(np.full((17, 3), index / 40), np.zeros((16, 1))) for index in range(40)]
    name = as_minari(tmp_path / "log", gymnasium.make("Pendulum-v1"), episodes)
    bindings = ("SAC.sequence_length = 16", "SAC.warmup_steps = 16", "SAC.capacity = 256")
    prefill = prefill_of(name, *bindings, preset="sac.gin", env="Pendulum-v1")
    kept = nests.concatenate(list(prefill.items())).observation[:, 0, 0]
    assert len(kept) == 16
    assert np.histogram(kept, 4, (0, 1))[0].min() >= 3
