"""How a curriculum's values reach plain envs and vector envs."""

import functools

import gymnasium
import numpy as np
import pytest

from distrl.core.curriculum import encoded, parameters_at
from distrl.core.errors import ConfigError
from distrl.envs.make import make_envs
from distrl.envs.parameters import set_parameters
from tests.envs.test_workers import in_fresh_interpreter
from tests.envs.toys import experiment, roll
from tests.research.envs import Paid


@pytest.fixture(autouse=True)
def _no_values_left_over():
    yield
    set_parameters({})


def made(env, parameters, **settings):
    set_parameters(parameters_at(parameters, 0))
    return make_envs(experiment(env, env_parameters=parameters, **settings), 1, tries_first=True)


class Keeping(Paid):
    """It reads its options only as an episode ends."""

    def reset(self, *, seed=None, options=None):
        self.kept = options
        return super().reset(seed=seed)

    def step(self, action):
        self.bonus_now = self.kept.get("late", 0) if self.steps == 4 else 0
        return super().step(action)


@pytest.mark.parametrize("value", [(1, 0), {1: 2.0}, np.float32([[1, 2], [3, 4]]), {"a", "b"}])
def test_an_env_gets_the_type_that_was_passed(value):
    envs = made(lambda: gymnasium.wrappers.Autoreset(Paid()), {"bonus": 0, "metadata": value})
    got = envs.gym_envs()[0].unwrapped.metadata
    assert type(got) is type(value)
    np.testing.assert_equal(got, value)


def test_a_schedule_may_be_made_with_numpy():
    points = list(zip(np.arange(0, 2000, 1000), np.linspace(1, 2, 2), strict=True))
    assert parameters_at({"pay": points}, 250) == {"pay": 1.25}


@pytest.mark.parametrize("cells", [[[0, 1], [1, 0]], ((0, 0), (3, 4))])
def test_cells_are_not_taken_for_a_schedule(cells):
    with pytest.raises(ConfigError, match="If those pairs are data"):
        experiment(Paid, env_parameters={"walls": cells})
    assert parameters_at({"walls": [(0, cells)]}, 5) == encoded({"walls": cells})


@pytest.mark.parametrize("vectorization", ["plain", "native"])
def test_a_name_that_the_env_does_not_use_is_refused(vectorization):
    with pytest.raises(ConfigError, match=r"has 'gravty', which would change nothing.*Did you mean 'gravity'"):
        made("CartPole-v1", {"gravty": 5.0}, vectorization=vectorization)


def test_an_attribute_that_reset_overwrites_is_refused():
    def started():
        env = Paid()
        env.reset()
        return env

    with pytest.raises(ConfigError, match="has 'steps', which would change nothing"):
        made(started, {"steps": 3})


def test_an_env_that_keeps_its_options_has_an_episode_to_read_them():
    assert roll(made(Keeping, {"late": 7}), 6).agents["agent"].reward.tolist() == [[0, 1, 1, 1, 1, 8, 0]]
    with pytest.raises(ConfigError, match="has 'ltae'"):
        roll(made(Keeping, {"ltae": 7}), 6)


def rewards_around_a_change(envs, **values):
    actions = {"agent": np.zeros(envs.size, np.int64)}
    envs.reset([0] * envs.size)
    first = envs.step(actions).agents["agent"].reward[0]
    set_parameters(encoded(values))
    rest = [envs.step(actions).agents["agent"].reward[0] for _ in range(6)]
    envs.close()
    return [first, *rest]


def test_the_envs_of_a_sync_vector_env_get_values_at_their_resets():
    envs = made(functools.partial(gymnasium.vector.SyncVectorEnv, [Paid] * 2), {"pay": 2, "bonus": 0})
    assert rewards_around_a_change(envs, pay=3, bonus=10) == [2, 2, 2, 2, 2, 0, 13]


@in_fresh_interpreter
def test_the_envs_of_an_async_vector_env_get_attributes_at_once():
    make = functools.partial(gymnasium.vector.AsyncVectorEnv, [Paid] * 2)
    assert rewards_around_a_change(made(make, {"pay": 2}), pay=3) == [2, 3, 3, 3, 3, 0, 3]
    with pytest.raises(ConfigError, match=r"has 'bonus'.*without options"):
        made(make, {"bonus": 1})


def test_a_native_vector_env_follows_an_attribute():
    envs = made("CartPole-v1", {"force_mag": 0.0}, vectorization="native")
    push, speeds = {"agent": np.ones(1, np.int64)}, [envs.reset([0]).agents["agent"].observation[0, 1]]
    for force in (0.0, 10.0):
        set_parameters({"force_mag": force})
        speeds.append(envs.step(push).agents["agent"].observation[0, 1])
    assert np.diff(speeds) == pytest.approx([0, 0.195], abs=0.005)
