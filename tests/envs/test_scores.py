"""Wrappers may shape what is trained on, and not what is reported."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import columns
from distrl.acting.evaluation import eval_seeds
from distrl.algorithms.baseline import RandomPolicy
from distrl.core.errors import ConfigError
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from tests.acting.stored import Stored
from tests.envs.test_workers import in_fresh_interpreter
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


class Scaled(wrappers.NormalizeReward):
    pass


class Whitened(wrappers.NormalizeObservation):
    pass


def batched(make, kind=SyncVectorEnv):
    return lambda: kind([make])


@pytest.mark.parametrize(
    ("env", "added"),
    [
        (lambda: Scaled(Counter(4)), []),
        (lambda: Counter(4), [wrappers.NormalizeReward]),
        (batched(lambda: Counter(4)), [wrappers.vector.NormalizeReward]),
        (lambda: wrappers.vector.ClipReward(SyncVectorEnv([lambda: Counter(4)]), 0, 1), []),
        (batched(lambda: CLIP(Counter(4))), []),
        (batched(lambda: Scaled(EpisodicLifeEnv(Counter(4)))), []),
    ],
)
def test_the_return_is_from_beneath_clipping_and_normalising(env, added):
    found = first_episode(env, wrappers=added)
    assert found["return_mean"] == [10] != found["shaped_return_mean"]


def test_steps_that_a_wrapper_takes_in_a_reset_earn_nothing():
    class WarmedUp(gymnasium.Wrapper):
        def reset(self, **keywords):
            self.env.reset(**keywords)
            return self.env.step(0)[0], {}

    stored = Stored(make_envs(experiment(lambda: Counter(4), wrappers=[WarmedUp]), 1))
    assert [episode.returns["agent"] for episode in stored.driver.run(max_episodes=3)] == [9] * 3


@pytest.mark.parametrize(
    ("env", "added"),
    [
        (lambda: wrappers.TimeLimit(Whitened(Counter(4)), 9), []),
        (lambda: Counter(4), [wrappers.NormalizeObservation]),
        (lambda: Scripted("++", "xx"), [wrappers.NormalizeObservation]),
        (batched(lambda: Counter(4)), [wrappers.vector.NormalizeObservation]),
        (batched(lambda: Whitened(Counter(4))), []),
    ],
)
def test_running_statistics_of_observations_are_refused(env, added):
    with pytest.raises(ConfigError, match="set normalize_observations"):
        make_envs(experiment(env, wrappers=added), 1)


def test_fixed_statistics_are_fine():
    def make():
        env = Whitened(Counter(4))
        env.update_running_mean = False
        return env

    assert first_episode(make)["return_mean"] == [10]


@in_fresh_interpreter
def test_wrappers_in_the_processes_of_a_vector_env_are_seen():
    with pytest.raises(ConfigError, match="set normalize_observations"):
        first_episode(batched(lambda: Whitened(Counter(4)), AsyncVectorEnv))
    with pytest.raises(ConfigError, match=r"applies ClipReward .* distrl_role"):
        first_episode(batched(lambda: CLIP(Counter(4)), AsyncVectorEnv))
    assert first_episode(batched(lambda: CLIP(Counter(4)), AsyncVectorEnv), False)["return_mean"] == [4]


def test_fresh_seeds_are_none_of_evals():
    settings = experiment("CartPole-v1", eval_episodes=50, num_envs=50)
    assert not np.intersect1d(eval_seeds(settings), eval_seeds(settings, fresh=True)).size


@pytest.mark.slow
def test_eval_refuses_a_vector_env_that_clips_rewards_inside():
    pytest.importorskip("ale_py")

    def pong(**arguments):
        return make_envs(experiment(lambda: gymnasium.make_vec("ALE/Pong-v5", 1, **arguments)), 1, for_eval=True)

    with pytest.raises(ConfigError, match="applies reward_clipping"):
        pong()
    assert pong(reward_clipping=False).size == 1
