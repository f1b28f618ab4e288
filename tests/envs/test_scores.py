"""Wrappers may shape what is trained on, and not what is reported."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import columns
from distrl.acting.evaluation import eval_seeds
from distrl.algorithms.baseline import RandomPolicy
from distrl.envs import layers
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from tests.envs.toys import Counter, Scripted, experiment

CLIP = functools.partial(wrappers.ClipReward, max_reward=1)


class EpisodicLifeEnv(gymnasium.Wrapper):
    """Ends an episode at every step."""

    def step(self, action):
        return *self.env.step(action)[:2], True, False, {}


class Halved(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward / 2, *rest


def first_episode(env, for_eval=True, **settings):
    envs = make_envs(experiment(env, **settings), 1, for_eval=for_eval)
    actor = Actor(RandomPolicy(next(iter(envs.spaces.values()))), greedy=True)
    actor.load({})
    return columns(Driver(envs, [Seat(actor, [*envs.spaces])], [0]).run(max_episodes=1), [*envs.spaces])


@pytest.mark.parametrize(
    ("env", "added", "shaped"),
    [
        (lambda: Counter(4), [CLIP], 4),
        (lambda: CLIP(Counter(4)), [], 4),
        (lambda: Counter(4), [Halved], 5),
        (lambda: Counter(4), [CLIP, functools.partial(wrappers.RepeatAction, num_repeats=2), Halved], 2),
        (lambda: wrappers.TransformReward(Counter(4), lambda reward: -reward), [CLIP], -10),
    ],
)
@pytest.mark.parametrize("for_eval", [False, True])
def test_the_return_is_from_beneath_every_reward_wrapper(env, added, shaped, for_eval):
    found = first_episode(env, for_eval, wrappers=added)
    assert (found["return_mean"], found["shaped_return_mean"]) == ([10], [shaped])


def test_a_factorys_other_wrappers_are_part_of_the_task():
    found = first_episode(lambda: Halved(Counter(4)))
    assert found["return_mean"] == [5]
    assert "shaped_return_mean" not in found


def test_each_agent_has_its_own_return():
    found = first_episode(lambda: Scripted("++", "++", "+x", "x."), wrappers=[CLIP])
    assert (found["agents/a/return_mean"], found["agents/b/return_mean"]) == ([6], [3])
    assert found["shaped_return_mean"] == [2.5]


def test_a_lost_life_ends_an_episode_only_in_training():
    lengths = [first_episode(lambda: EpisodicLifeEnv(Counter(4)), flag)["length_mean"] for flag in (False, True)]
    assert lengths == [[1], [4]]


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_a_wrapper_with_running_statistics_is_warned_of(caplog, wrapper):
    layers._warn_once.cache_clear()
    make_envs(experiment(lambda: wrappers.TimeLimit(wrapper(Counter(4)), 9)), 3)
    assert caplog.text.count(f"wrapped in {wrapper.__name__}") == 1


def test_fresh_seeds_are_none_of_evals():
    settings = experiment("CartPole-v1", eval_episodes=50, num_envs=50)
    assert not np.intersect1d(eval_seeds(settings), eval_seeds(settings, fresh=True)).size
