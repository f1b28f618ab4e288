import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

from distrl.acting.driver import Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.core.errors import ConfigError
from distrl.core.types import LAST
from distrl.envs.batch import PlainEnvs
from distrl.envs.make import make_envs
from distrl.networks.actor import Actor
from tests.acting.stored import Counting, Stored
from tests.acting.test_async_envs import by_env, counters
from tests.envs.toys import Altered, Counter, experiment

each_mode = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def vector(envs, mode):
    return SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode, copy=False)


def evaluate(settings, size):
    envs = make_envs(settings, size, for_eval=True)
    player, seats = EvalPlayer(settings, envs), [Seat(Actor(Counting(envs.spaces["agent"]), greedy=True))]
    first, second = player.play(seats), player.play(seats)
    assert first == second
    return [episode.length for episode in first]


@each_mode
@pytest.mark.parametrize("cut", ["pack", "pad"])
def test_the_items_are_those_of_plain_envs(mode, cut):
    ours, plain = (
        Stored(make_envs(experiment(lambda: vector(counters(), mode)), 8), cut),
        Stored(PlainEnvs(counters()), cut),
    )
    ours.driver.run(max_steps=200)
    plain.driver.run(max_steps=600)
    for name, items in by_env(ours.items).items():
        assert len(items) > 5
        np.testing.assert_equal(items, by_env(plain.items)[name][: len(items)])


@each_mode
def test_the_last_steps_info_counts(mode):
    def make():
        return vector([Altered(Counter(3), lambda *result: (*result[:4], {"t": result[1]}))], mode)

    stored = Stored(make_envs(experiment(make, info_metrics={"t": "sum"}), 1), info={"t": "sum"})
    assert [episode.info for episode in stored.driver.run(max_episodes=2)] == [{"t": 6}] * 2


@each_mode
def test_eval_plays_the_episodes_of_plain_envs_and_has_its_limit(mode):
    def make(distrl_num_envs):
        return gymnasium.make_vec("CartPole-v1", distrl_num_envs, "sync", {"autoreset_mode": mode})

    assert evaluate(experiment(make), 5) == evaluate(experiment("CartPole-v1"), 5)
    assert evaluate(experiment(lambda: vector([Counter(99)], mode), eval_max_episode_steps=7), 1) == [7] * 10


def test_a_wrapper_for_one_env_is_refused_and_one_for_vectors_applies():
    def make():
        return vector([Counter(2)], "NextStep")

    with pytest.raises(ConfigError, match="FlattenObservation is for one env"):
        make_envs(experiment(make, wrappers=[gymnasium.wrappers.FlattenObservation]), 1)
    doubled = experiment(make, wrappers=[lambda env: gymnasium.wrappers.vector.TransformReward(env, lambda x: 2 * x)])
    assert Stored(make_envs(doubled, 1)).driver.run(max_episodes=1)[0].returns == {"agent": 6}


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("batch_size", [6, 2])
def test_a_pools_steps_are_those_of_the_plain_env(batch_size):
    envpool = pytest.importorskip("envpool")

    def make(distrl_seed):
        return envpool.make_gymnasium(
            "CartPole-v1", num_envs=6, batch_size=batch_size, seed=distrl_seed, max_episode_steps=9
        )

    stored, plain, ends = Stored(make_envs(experiment(make), 1)), gymnasium.make("CartPole-v1").unwrapped, set()
    stored.driver.run(max_steps=600)
    for item in stored.items:
        for row in np.flatnonzero(item.step_type[:-1] != LAST):
            plain.reset()
            plain.state = item.observation[row].astype(float)
            observation, reward, terminated, _, _ = plain.step(0)
            np.testing.assert_allclose(item.observation[row + 1], observation, atol=1e-5)
            is_last, calls = item.step_type[row + 1] == LAST, item.policy_info["calls"][row]
            assert (item.reward[row], is_last) == (reward, terminated or calls == 8)
            assert calls == 8 or item.discount[row] == (not terminated)
            ends |= {item.discount[row]} if is_last else set()
    assert ends == {0, 1}
    assert len(evaluate(experiment(make), 6)) == 10


@each_mode
def test_a_reset_earns_nothing_under_a_reward_wrapper(mode):
    def make():
        return wrappers.vector.TransformReward(vector([Counter(2), Counter(2)], mode), lambda reward: reward + 10)

    stored = Stored(make_envs(experiment(make), 1))
    assert [episode.returns["agent"] for episode in stored.driver.run(max_episodes=8)] == [23] * 8
    assert {reward for item in stored.items for reward in item.reward[item.step_type == LAST]} == {0}


@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*autoreset_mode")
def test_a_wrapped_pool_plays_the_episodes_of_the_bare_one():
    envpool = pytest.importorskip("envpool")

    def bare(distrl_seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=5, seed=distrl_seed)

    wrapped = experiment(bare, wrappers=[gymnasium.vector.VectorWrapper])
    assert evaluate(wrapped, 5) == evaluate(experiment(bare), 5)
    for without_seed in (lambda: bare(7), lambda: gymnasium.vector.VectorWrapper(bare(7))):
        assert evaluate(experiment(without_seed), 5) == evaluate(wrapped, 5)
