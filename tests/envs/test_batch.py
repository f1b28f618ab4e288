import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.envs.make import make_envs
from distrl.envs.spaces import EnvError
from distrl.envs.vectors import NativeEnvs
from tests.envs.toys import Altered, Counter, experiment


def play(envs, ticks):
    """The time steps from a reset on, as `[envs, ticks + 1]` fields."""
    actions = {AGENT: np.zeros(envs.size, np.int64)}
    steps = [tick.agents[AGENT] for tick in [envs.reset(range(envs.size)), *(envs.step(actions) for _ in range(ticks))]]
    return type(steps[0])(*(np.stack(field, 1) for field in zip(*steps, strict=True)))


@pytest.mark.parametrize(("terminated", "truncated", "discount"), [(True, False, 0), (False, True, 1), (True, True, 0)])
def test_an_episode_ends_on_its_final_observation_and_only_termination_zeroes_the_discount(
    terminated, truncated, discount
):
    steps = play(PlainEnvs([Counter(2, terminated=terminated, truncated=truncated)]), 4)
    assert steps.step_type[0].tolist() == [FIRST, MID, LAST, FIRST, MID]
    assert steps.observation[0, :, 2].tolist() == [0, 1, 2, 0, 1]
    assert steps.reward[0].tolist() == [0, 1, 2, 0, 1]
    assert steps.discount[0].tolist() == [1, 1, discount, 1, 1]
    assert [field.dtype for field in steps] == [np.int32, np.float32, np.float32, np.float32]


def test_plain_envs_give_the_stream_of_a_gymnasium_vector_env():
    makers = [lambda: Counter(1), lambda: Counter(2, 5, name=1), lambda: Counter(3, terminated=False, truncated=True)]
    plain, native = PlainEnvs([make() for make in makers]), NativeEnvs(gymnasium.vector.SyncVectorEnv(makers))
    np.testing.assert_equal(play(plain, 20), play(native, 20))


def test_an_env_and_its_own_vector_version_give_the_same_episodes():
    plain, native = (play(make_envs(experiment("CartPole-v1", vectorization=v), 1), 40) for v in ("plain", "native"))
    assert (plain.step_type == LAST).sum() > 1
    for ours, theirs in zip(plain, native, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_reset_forgets_that_an_episode_had_ended():
    envs = PlainEnvs([Counter(2)])
    play(envs, 2)
    assert play(envs, 1).step_type.tolist() == [[FIRST, MID]]


def test_rewards_and_flags_may_be_arrays_of_one_entry():
    def boxed(observation, reward, terminated, truncated, info):
        return observation[None], np.array([reward]), np.array([terminated]), np.array([truncated]), info

    altered = PlainEnvs([Altered(Counter(length), boxed) for length in (1, 3)])
    np.testing.assert_equal(play(altered, 6), play(PlainEnvs([Counter(1), Counter(3)]), 6))


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda observation, *rest: (observation * np.nan, *rest), "observation holds NaN"),
        (lambda observation, *rest: (observation[:2], *rest), r"shape \(2,\), but should have \(3,\)"),
        (lambda observation, *rest: ("text", *rest), "observation is 'text'"),
        (lambda observation, reward, *rest: (observation, np.inf, *rest), "reward holds NaN or infinity"),
        (lambda observation, reward, *rest: (observation, [1, 2], *rest), "reward has shape"),
        (lambda observation, reward, _, *rest: (observation, reward, [True, False], *rest), "terminated has shape"),
        (lambda *result: result[:4], r"step\(\) must return"),
        (lambda *result: None, r"step\(\) must return"),
    ],
)
def test_a_faulty_step_is_named(alter, message):
    with pytest.raises(EnvError, match=message):
        play(PlainEnvs([Counter(5), Altered(Counter(5), alter)]), 1)


def test_a_reset_without_info_is_named():
    class Old(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0]

    with pytest.raises(EnvError, match=r"reset\(\) must return"):
        PlainEnvs([Old(1)]).reset([0])


def test_each_env_gets_its_own_part_of_a_nested_action():
    seen = []

    class Nested(Counter):
        action_space = spaces.Dict(turn=spaces.Discrete(3, start=-1), arm=spaces.Tuple([spaces.Box(-1, 1, (2,))]))

        def step(self, action):
            seen.append(action)
            return super().step(action)

    envs = PlainEnvs([Nested(5), Nested(5)])
    envs.reset([0, 1])
    envs.step({AGENT: {"turn": np.array([-1, 1]), "arm": (np.eye(2, dtype=np.float32),)}})
    assert all(action in Nested.action_space for action in seen)
    np.testing.assert_equal(seen, [{"turn": -1, "arm": ([1, 0],)}, {"turn": 1, "arm": ([0, 1],)}])


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium.envs:CartPole-v1", lambda: Counter(3)])
def test_an_env_is_an_id_or_a_factory(env):
    assert play(make_envs(experiment(env), 3), 1).step_type.tolist() == [[FIRST, MID]] * 3


@pytest.mark.parametrize(
    ("env", "vectorization", "message"),
    [
        ("Cartpole-v1", "plain", "Did you mean 'CartPole-v1'"),
        ("Zzzzzzzzzzzz-v77", "plain", "write module:Id"),
        ("absent_module:Env-v0", "plain", "not installed or not on PYTHONPATH"),
        ("not an id", "plain", "could not be made"),
        (dict, "plain", "returned dict, but must return a gymnasium.Env"),
        (dict, "native", "Only a registered env"),
        ("Pendulum-v1", "native", "Set Experiment.vectorization to 'plain'"),
    ],
)
def test_an_env_that_cannot_be_made_is_a_config_error(env, vectorization, message):
    with pytest.raises(ConfigError, match=message):
        make_envs(experiment(env, vectorization=vectorization), 2)
