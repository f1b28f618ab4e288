import contextlib
import functools

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.acting.driver import Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.envs.make import make_plain
from distrl.envs.slots import num_eval_envs
from distrl.networks.actor import Actor

experiment_of = functools.partial(Experiment, env="CartPole-v1", algorithm=distrl.PPO())


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"num_envs": 1}, 1),
        ({"num_envs": 8}, 5),  # Two turns of five, where eight would leave six idle in the second.
        ({"num_envs": 16}, 10),
        ({"num_envs": 16, "eval_episodes": 3}, 3),
        ({"num_envs": 1, "eval_episodes": 40, "num_eval_envs": 20}, 20),
        ({"num_eval_envs": 0}, 0),
    ],
)
def test_the_number_of_evals_envs(settings, count):
    assert num_eval_envs(experiment_of(**settings)) == count


def test_eval_plays_the_same_episodes_on_any_number_of_envs():
    experiment, played = experiment_of(eval_episodes=13), []
    for size in (1, 3, 10):
        with contextlib.closing(make_plain(experiment, size, for_eval=True)) as envs:
            actor = Actor(experiment.algorithm.policy(envs.spaces["agent"]), greedy=True)
            actor.load(actor.policy.initial_weights(np.random.default_rng(1)))
            played.append([episode.length for episode in EvalPlayer(experiment, envs).play([Seat(actor)])])
    assert played[0] == played[1] == played[2]
    assert (len(played[0]), len(set(played[0])) > 2) == (13, True)


def test_only_a_factory_that_names_the_index_gets_it(monkeypatch):
    seen = []

    def asking(distrl_index, role="attacker", **others):
        seen.append((distrl_index, role, others))
        return gymnasium.make("CartPole-v1").unwrapped

    monkeypatch.setitem(gymnasium.registry, "Asking-v2", gymnasium.envs.registration.EnvSpec("Asking-v2", asking))
    for env in (asking, "Asking-v2"):
        make_plain(experiment_of(env=env), 1, first_index=4)
    make_plain(experiment_of(env=asking, env_arguments={"distrl_index": 9}), 1)
    assert seen == [(4, "attacker", {}), (4, "attacker", {}), (9, "attacker", {})]


def test_what_needs_eval_is_refused_with_eval_off():
    with pytest.raises(ConfigError, match=r"Experiment\.record needs eval"):
        experiment_of(num_eval_envs=0, record=["eval"])
