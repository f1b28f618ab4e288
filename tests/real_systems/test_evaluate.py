"""`distrl.evaluate`, the numbers of eval's episodes, and what serving code asks of a policy."""

import contextlib
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distrl
from benchmarks.constrained_envs import Effort
from distrl.acting.driver import Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.acting.trained import TrainedPolicy
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.envs.batch import AGENT
from distrl.envs.make import make_envs
from distrl.envs.spaces import to_spaces
from distrl.networks.actor import Actor
from tests.problems.helpers import lively
from tests.real_systems.envs import Guided, Scenarios


def policy_of(algorithm, observation_space, action_space, **weights):
    networks = algorithm.policy(to_spaces(observation_space, action_space))
    return TrainedPolicy(networks, lively(networks) | weights)


def test_a_rule_gets_its_return_its_interval_and_the_numbers_in_info():
    result = distrl.evaluate(lambda observation: [0.5], Effort, episodes=3)
    returns = [row["return"] for row in result["episodes"]]
    half = 4.303 * np.std(returns, ddof=1) / np.sqrt(3)
    assert result["return_interval"] == pytest.approx((np.mean(returns) - half, np.mean(returns) + half))
    assert result["return_mean"] == pytest.approx(12.5, abs=0.25)
    assert (result["info/cost/sum"], result["info/cost/max"], result["length_mean"]) == (12.5, 0.25, 50)
    assert distrl.evaluate(lambda observation: np.zeros(1), Guided)["overridden_share"] == 0.5


def test_a_policy_and_a_rule_play_the_same_episodes_in_any_form_of_an_env():
    policy = policy_of(distrl.PPO(), Effort.observation_space, Effort.action_space)
    instance = Effort()
    results = [distrl.evaluate(*pair, seed=3) for pair in ((policy, Effort), (lambda x: policy.act(x), instance))]  # noqa: PLW0108
    assert results[0] == results[1] == distrl.evaluate(policy, "benchmarks.constrained_envs:Effort", seed=3)
    assert results[0] != distrl.evaluate(policy, Effort, seed=4)
    assert "close" not in vars(instance)


def test_the_return_is_the_envs_own_and_the_callers_generator_is_left_alone():
    np.random.seed(0)  # noqa: NPY002
    shaped = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 0)
    result = distrl.evaluate(lambda observation: 0, shaped)
    assert (result["return_mean"], np.random.random()) == (result["length_mean"], np.random.RandomState(0).rand())  # noqa: NPY002


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("runs/ppo", Effort), "must be a function"),
        ((policy_of(distrl.PPO(), Effort.observation_space, spaces.Discrete(3)), Effort), "actions are Discrete"),
        ((abs, Effort, 0), "episodes is 0"),
        ((abs, lambda: gymnasium.make_vec("CartPole-v1")), "one gymnasium env"),
    ],
)
def test_evaluate_refuses_what_it_cannot_play(arguments, words):
    with pytest.raises(ConfigError, match=words):
        distrl.evaluate(*arguments)


@pytest.mark.parametrize(("size", "vectorization"), [(1, "plain"), (4, "plain"), (3, "subprocess")])
def test_each_scenario_is_played_once_in_an_eval(size, vectorization):
    experiment = Experiment(Scenarios, algorithm=distrl.Random(), eval_episodes=25, vectorization=vectorization)
    with contextlib.closing(make_envs(experiment, size, for_eval=True)) as envs:
        actor = Actor(distrl.Random().policy(envs.spaces[AGENT]), greedy=True)
        for fresh in (False, True):
            episodes = EvalPlayer(experiment, envs).play([Seat(actor)], fresh=fresh)
            assert sorted(episode.returns[AGENT] for episode in episodes) == list(range(25))


def test_the_number_of_an_episode_is_set_by_evaluate_and_not_in_training():
    instance = Scenarios()
    assert [row["return"] for row in distrl.evaluate(abs, instance, episodes=50)["episodes"]] == list(range(50))
    assert instance.distrl_episode == -1
    envs = make_envs(Experiment(Scenarios, algorithm=distrl.Random()), 1)
    envs.reset([0])
    assert envs.step({AGENT: np.zeros(1, int)}).agents[AGENT].reward == -1


@pytest.mark.parametrize("algorithm", [distrl.PPO(lstm_size=4), distrl.BC(), distrl.DQN(), distrl.Random()])
def test_probabilities_are_those_with_which_actions_are_drawn(algorithm):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(-1, 1, (2,)))
    policy = policy_of(algorithm, observation_space, spaces.Discrete(3, start=1), epsilon=np.float32(0.4))
    assert (policy.observation_space, policy.action_space) == (observation_space, spaces.Discrete(3, start=1))
    observation = {"action_mask": [1, 0, 1], "x": [0.3, -0.6]}
    chances = policy.probabilities(observation)
    batch = {key: [value] * 4000 for key, value in observation.items()}
    values = policy.value_batch(batch)
    np.testing.assert_allclose(values, policy.value(observation), atol=1e-6)
    drawn = np.bincount(policy.act_batch(batch, greedy=False) - 1) / 4000
    assert (chances[1], values.shape) == (0, (4000,))
    np.testing.assert_allclose(chances, drawn, atol=0.05)


def test_probabilities_are_nested_as_a_hybrid_action_is():
    hybrid = spaces.Dict(amount=spaces.Box(0, 1, (1,)), choice=spaces.MultiDiscrete([2, 3]))
    chances = policy_of(distrl.PPO(), spaces.Discrete(2), hybrid).probabilities(1)
    assert (chances["amount"], chances["choice"][0, 2]) == (None, 0)
    np.testing.assert_allclose(chances["choice"].sum(1), 1, atol=1e-6)
    with pytest.raises(ConfigError, match="continuous"):
        policy_of(distrl.PPO(), spaces.Discrete(2), hybrid["amount"]).probabilities(1)


def test_an_onnx_file_carries_its_spaces(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    observation_space = spaces.Box(np.float32([0, -np.inf]), np.inf)
    policy_of(distrl.PPO(), observation_space, spaces.Discrete(3)).export(tmp_path / "policy.onnx")
    metadata = runtime.InferenceSession(str(tmp_path / "policy.onnx")).get_modelmeta().custom_metadata_map
    observation = {"dtype": "float32", "shape": [2], "discrete": False, "low": [0, None], "high": None}
    assert json.loads(metadata["observation_space"]) == {"observation": observation}
    action = {"dtype": "int64", "shape": [], "discrete": True, "low": 0, "high": 2}
    assert json.loads(metadata["action_space"]) == {"action": action}
