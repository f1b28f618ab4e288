"""Envs that reuse arrays, draw from global streams, start processes, or follow an older API."""

import functools
import multiprocessing
import operator
import random
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from distrl.core.errors import ConfigError
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from distrl.envs.wrappers.builtin import MaskFromInfo
from tests.envs.test_workers import in_fresh_interpreter, workers
from tests.envs.toys import Altered, Counter, Scripted, experiment, roll
from tests.turn_envs import Nim

STACK = functools.partial(wrappers.FrameStackObservation, stack_size=2)


def seen(env, ticks=2, size=1, **settings):
    return next(iter(roll(make_envs(experiment(env, **settings), size), ticks).agents.values())).observation


@pytest.mark.parametrize(("env", "added"), [(lambda: Counter(9), [STACK]), (lambda: STACK(Counter(9)), [])])
def test_a_frame_stack_keeps_what_a_reused_array_held(env, added):
    assert seen(env, wrappers=added)[0, :, :, 2].tolist() == [[0, 0], [0, 1], [1, 2]]


def test_each_agent_gets_a_frame_stack():
    frames = seen(lambda: Scripted("++", "++", "++", "xx"), wrappers=[STACK])
    assert frames[0, :, :, 0].tolist() == [[10, 10], [10, 11], [11, 12]]


def test_envs_that_share_one_array_keep_their_own_observations():
    shared, names = np.zeros(3, np.float32), iter(range(2))

    class Sharing(Counter):
        def reset(self, **keywords):
            shared[:] = super().reset(**keywords)[0]
            return shared, {}

    assert seen(lambda: Sharing(9, name=next(names)), 0, size=2)[:, 0, 0].tolist() == [0, 1]


def noisy():
    return Altered(Counter(9), lambda o, _, *rest: (o, random.random() + np.random.random(), *rest))  # noqa: NPY002


def test_global_streams_follow_the_seeds():
    first, second = (roll(make_envs(experiment(noisy), 2), 3).agents[AGENT].reward for _ in range(2))
    np.testing.assert_equal(first, second)
    assert first[0, 1] != first[1, 1]


def test_an_eval_episode_does_not_depend_on_the_envs_beside_it():
    alone, together = (roll(make_envs(experiment(noisy), n, for_eval=True), 3).agents[AGENT].reward for n in (1, 3))
    np.testing.assert_equal(alone[0], together[0])


@in_fresh_interpreter
def test_an_env_in_a_worker_can_start_a_process():
    def with_child():
        child = multiprocessing.Process(target=int)
        child.start()
        child.join()
        return Counter(2 + child.exitcode)

    envs = workers(with_child, for_eval=True)
    assert roll(envs, 2).ended[:, 2].all()
    envs.close()


class NoSeed(Counter):
    def reset(self):
        return super().reset()


class NoInfo(Counter):
    def reset(self, **keywords):
        return super().reset(**keywords)[0]


class OneFlag(Counter):
    def step(self, action):
        return *super().step(action)[:3], {}


@pytest.mark.parametrize(
    ("kind", "words"), [(NoSeed, "no seed"), (NoInfo, "without an info"), (OneFlag, "four values")]
)
@pytest.mark.parametrize("added", [[], [STACK]])
def test_the_old_gym_api_is_named(kind, words, added):
    with pytest.raises(ConfigError, match=f"{words}.* old gym API"):
        make_envs(experiment(lambda: kind(3), wrappers=added), 2, tries_first=True)


def test_a_mistake_in_a_constructor_keeps_its_traceback():
    with pytest.raises(ConfigError) as raised:
        make_envs(experiment(lambda: {}["level"]), 1)
    assert isinstance(raised.value.__cause__, KeyError)


def test_each_agents_mask_comes_from_its_info():
    class Masked(Scripted):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {"a": {"action_mask": [0, 1]}, "b": {"action_mask": [1, 0]}}

    tick = make_envs(experiment(lambda: Masked("++", "xx"), wrappers=[MaskFromInfo]), 1).reset([0])
    assert [step.observation["action_mask"].tolist() for step in tick.agents.values()] == [[[0, 1]], [[1, 0]]]


class Telling(gymnasium.Wrapper):
    def reset(self, **keywords):
        return self.env.reset(**keywords)[0], {"action_mask": np.int8([1, 0])}


@pytest.mark.parametrize(
    "env",
    [
        lambda: Telling(Counter(9)),
        lambda: gymnasium.vector.SyncVectorEnv([lambda: Telling(Counter(9))] * 2),
        lambda: Nim(masks_in_info=True),
    ],
)
def test_a_mask_that_policies_would_not_see_is_refused(env):
    with pytest.raises(ConfigError, match="MaskFromInfo"):
        make_envs(experiment(env), 1, tries_first=True)


@pytest.mark.parametrize("env", ["Taxi-v4", lambda: gymnasium.make_vec("Taxi-v4", 2)])
def test_an_env_that_ignores_illegal_actions_needs_no_mask(env):
    assert make_envs(experiment(env), 2, tries_first=True).size == 2


class Unseeded(Counter):
    """Pays what it draws, and drops the seed of a reset."""

    def __init__(self, draw):
        super().__init__(3)
        self.draw, self.simulator = draw, types.SimpleNamespace(rng=np.random.default_rng())
        self.python, self.legacy = random.Random(), np.random.RandomState()

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, operator.attrgetter(self.draw)(self).random(), *rest


@pytest.mark.parametrize("draw", ["np_random", "simulator.rng", "python", "legacy"])
def test_eval_repeats_the_episodes_of_an_env_that_drops_its_seed(draw):
    envs = make_envs(experiment(lambda: Unseeded(draw), wrappers=[STACK]), 2, for_eval=True)
    first, second = (roll(envs, 6).agents[AGENT].reward for _ in range(2))
    np.testing.assert_equal(first, second)
    assert first[0, 1] != first[1, 1]


def test_a_vector_version_with_other_spaces_is_refused():
    def vector(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: STACK(Counter(3))] * num_envs)

    gymnasium.register("Unlike-v0", lambda: Counter(3), vector_entry_point=vector)
    with pytest.raises(ConfigError, match="other spaces than the plain env"):
        make_envs(experiment("Unlike-v0", vectorization="native"), 2)


def test_more_envs_than_memory_holds_are_refused_before_they_fill_it():
    class Heavy(Counter):
        observation_space = spaces.Box(0, 9, (3,))

        def __init__(self):
            super().__init__(3)
            self.ballast = np.ones(5_000_000)

    with pytest.raises(ConfigError, match=r"1,000,000 envs need about .* TB"):
        make_envs(experiment(Heavy), 1_000_000)
