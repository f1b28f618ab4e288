"""Logged observations in other units are found by how episodes start, where the env's bounds say nothing."""

import dataclasses
import functools
import time

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.config.env_description import EnvDescription
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.types import FIRST, LAST, MID, Trajectory
from distrl.datasets import units
from distrl.datasets.units import check_starts, measure_starts
from distrl.envs.batch import AGENT, PlainEnvs

REAL = ["Pendulum-v1", "CartPole-v1", "Acrobot-v1", "MountainCar-v0"]


class Room(gymnasium.Env):
    """A temperature, a clock, a goal, and a position that starts at 0."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, spread=5.0, seconds=0.0):
        self.spread, self.seconds = spread, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.seconds)
        self.state = np.array([20 + self.spread * self.np_random.uniform(-1, 1), 0, self.np_random.uniform(-1, 1), 0])
        return np.float32(self.state), {}

    def step(self, action):
        self.state = self.state + np.array([0.3 * action[0], 0.1, 0, 0.05 * (action[0] + 0.5)])
        return np.float32(self.state), 0.0, False, self.state[1] > 20, {}


def make(name):
    return {"room": Room, "fixed": lambda: Room(0.0)}.get(name, lambda: gymnasium.make(name))()


@functools.cache
def measured(name):
    envs = PlainEnvs([make(name), make(name)])
    return measure_starts(envs), envs.spaces[AGENT]


@functools.cache
def played(name):
    env, episodes = make(name), []
    env.action_space.seed(0)
    for seed in range(12):
        rows, is_over = [env.reset(seed=seed)[0]], False
        while not is_over and len(rows) < 200:
            observation, _, *flags, _ = env.step(env.action_space.sample())
            rows.append(observation)
            is_over = any(flags)
        episodes.append(np.array(rows))
    return episodes


def check(name, episodes):
    kinds = [np.array([FIRST, *[MID] * (len(rows) - 2), LAST]) for rows in episodes]
    pieces = [Trajectory(kind, rows, *[()] * 5) for kind, rows in zip(kinds, episodes, strict=True)]
    env, spaces = measured(name)
    check_starts(env, spaces, spaces, pieces, "the log")


@pytest.mark.parametrize("name", [*REAL, "room", "fixed"])
def test_a_log_of_the_same_env_passes_however_short_and_wherever_it_starts(name):
    assert measured(name)[0]
    for share in (0, 0.3, 0.8):
        episodes = [rows[int(share * len(rows)) :] for rows in played(name)]
        check(name, episodes)
        for rows in episodes:
            check(name, [rows])


@pytest.mark.parametrize("is_one_episode", [False, True])
@pytest.mark.parametrize(
    ("name", "entry", "factor", "shift"),
    [
        ("CartPole-v1", 2, 57.3, 0),
        ("CartPole-v1", 0, 1000, 0),
        ("Pendulum-v1", 2, 57.3, 0),
        ("Pendulum-v1", 2, 0.001, 0),
        ("room", 0, 1, 273.15),
        ("fixed", 0, 1, 273.15),
        ("room", 3, 1000, 0),
    ],
)
def test_an_entry_in_other_units_is_refused_by_name(name, entry, factor, shift, is_one_episode):
    episodes = [rows.copy() for rows in played(name)]
    if is_one_episode:
        episodes = [np.concatenate(episodes)]
    for rows in episodes:
        rows[:, entry] = rows[:, entry] * factor + shift
    with pytest.raises(ConfigError, match=f"entry {entry} of its observation .* Convert the data"):
        check(name, episodes)


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0", "room"])
def test_normalized_observations_are_refused(name):
    rows = np.concatenate(played(name))
    with pytest.raises(ConfigError, match="normalisation"):
        check(name, [(one - rows.mean(0)) / rows.std(0) for one in played(name)])


def test_one_wild_value_is_no_other_unit():
    episodes = [rows.copy() for rows in played("room")]
    episodes[0][0] = 1e20
    check("room", episodes)


def test_slow_resets_end_the_measurement(monkeypatch):
    monkeypatch.setattr(units, "_SECONDS", 0.05)
    env = gymnasium.wrappers.RecordEpisodeStatistics(Room(seconds=0.06))
    assert measure_starts(PlainEnvs([env])) == {}
    assert env.episode_lengths == 0


def test_an_env_of_images_is_not_played():
    env = Room()
    env.observation_space = gymnasium.spaces.Box(0, 1, (32, 32, 1), np.float32)
    assert measure_starts(PlainEnvs([env])) == {}
    assert not hasattr(env, "state")


def test_the_summary_travels_only_with_logged_data_and_is_not_stored(tmp_path):
    envs = PlainEnvs([Room()])
    plain, experiment = EnvDescription("room", envs.spaces, {}), Experiment("Pendulum-v1", algorithm=distrl.SAC())
    assert plain.with_starts(experiment, envs).encode() == plain.encode()
    full = plain.with_starts(dataclasses.replace(experiment, prefill="log"), envs)
    assert len(full.starts) == 4
    assert EnvDescription.decode(full.encode()).starts == full.starts
    full.save(tmp_path)
    assert EnvDescription.stored(tmp_path).encode() == plain.encode()
