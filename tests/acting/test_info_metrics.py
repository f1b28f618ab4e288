"""Keys of `info` that an env gives only when something happens."""

import gymnasium
import pytest

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import columns, summarize
from distrl.algorithms.baseline import Random
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.networks.actor import Actor


class Rare(gymnasium.Env):
    """Episodes have two steps, and every fourth gives `value` on its last. With `always`, all other steps give 0."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, key, value, always):
        self.key, self.value, self.always, self.steps = key, value, always, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        info = {self.key: self.value} if self.steps % 8 == 0 else {self.key: 0} if self.always else {}
        return 0, 0.0, self.steps % 2 == 0, False, info


def row(key, value, how, always=False, episodes=8):
    envs = PlainEnvs([Rare(key, value, always)], [key])
    policy = Random().policy(envs.spaces[AGENT])
    actor = Actor(policy, greedy=False)
    actor.load(Random().learner(policy, 0).weights(None, {}))
    played = Driver(envs, [Seat(actor)], [0], {key: how}).run(max_episodes=episodes)
    return summarize(columns(played, [AGENT]))


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("value", [True, 1.0])
@pytest.mark.parametrize(("how", "expected"), [("last", 0.25), ("sum", 0.25), ("max", 0.25), ("mean", 0.125)])
@pytest.mark.parametrize("key", ["is_success", "crashed"])
def test_a_flag_that_is_absent_is_false(key, how, expected, value, always):
    found = row(key, value, how, always)
    assert found[f"info/{key}"] == expected
    assert found.get("success_rate") == (expected if key == "is_success" else None)


@pytest.mark.parametrize(("episodes", "expected", "share"), [(8, 0.75, 0.25), (3, 0, 0)])
def test_a_sum_counts_every_episode(episodes, expected, share):
    found = row("damage", 3, "sum", episodes=episodes)
    assert (found["info/damage"], found["info_share/damage"]) == (expected, share)


@pytest.mark.parametrize("how", ["last", "max", "mean"])
def test_a_measurement_is_over_the_episodes_that_have_it_and_says_how_many_do(how):
    found = row("landing_speed", 3.0, how)
    assert (found["info/landing_speed"], found["info_share/landing_speed"]) == (3, 0.25)
