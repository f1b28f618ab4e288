"""Sequence and Graph observations."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

import distrl
from benchmarks.problem_envs import Heaviest, Successor
from distrl.acting.trained import TrainedPolicy
from distrl.core import nests
from distrl.envs.spaces import EnvError, stack, to_spaces
from distrl.networks import CNN, GRU, MessagePassing, SetAttention
from distrl.testing.bench import Bench
from tests.problems.helpers import SMALL, actions_of, assert_exports_agree, lively

POINT, ACTION = spaces.Box(-1, 1, (2,)), spaces.Box(-9, 9, (2,))
THING = spaces.Dict(at=POINT, kind=spaces.Discrete(3, start=1))
BOTH = spaces.Dict(me=POINT, things=spaces.Sequence(THING), map=spaces.Graph(POINT, spaces.Discrete(2)))
PPO = distrl.PPO(hidden_sizes=[16])


def scene(seed, things, nodes, edges):
    rng = np.random.default_rng(seed)
    graph = GraphInstance(
        rng.random((nodes, 2)), rng.integers(2, size=edges), rng.integers(max(nodes, 1), size=(edges, 2))
    )
    return {
        "me": rng.random(2),
        "things": [{"at": rng.random(2), "kind": rng.integers(1, 4)} for _ in range(things)],
        "map": graph,
    }


def shuffled(one, rng):
    nodes, edges, links = one["map"]
    order, other = rng.permutation(len(nodes)), rng.permutation(len(edges))
    return one | {
        "things": list(rng.permutation(one["things"])),
        "map": (nodes[order], edges[other], np.argsort(order)[links[other]]),
    }


SCENES = [scene(0, 3, 4, 5), scene(1, 0, 1, 0), scene(2, 6, 6, 6), scene(3, 1, 0, 0)]


def test_neither_order_nor_padding_nor_the_maximum_changes_the_action():
    small, large = (PPO.policy(to_spaces(BOTH, ACTION, max_items=most)) for most in (6, 11))
    weights, batch = lively(small), stack(small.spaces.observation, SCENES, "observation")
    expected = actions_of(small, weights, batch)
    mixed = [shuffled(one, np.random.default_rng(0)) for one in SCENES]
    other = stack(large.spaces.observation, mixed, "observation")
    other["things"]["items"]["at"][~other["things"]["present"]] = np.nan
    other["map"]["nodes"][~other["map"]["present"]] = 1e9
    other["map"]["edge_links"][~other["map"]["edge_present"]] = 1
    np.testing.assert_allclose(actions_of(large, weights, other), expected, atol=1e-4)
    for leaf, change in (
        (batch["things"]["items"]["at"], 0.5),
        (batch["map"]["edges"], 1),
        (batch["map"]["edge_links"], 1),
    ):
        leaf[0, 0] = (leaf[0, 0] + change) % 2
        expected, before = actions_of(small, weights, batch), expected
        assert np.abs(expected - before)[0].max() > 1e-4


def test_both_exports_take_the_padded_arrays(tmp_path):
    policy = PPO.policy(to_spaces(BOTH, ACTION, max_items=6))
    names = assert_exports_agree(
        policy, lively(policy), stack(policy.spaces.observation, SCENES, "observation"), tmp_path
    )
    assert {"observation/things/items/at", "observation/things/present", "observation/map/edge_links"} < set(names)


@pytest.mark.parametrize(
    "item", [POINT, THING, spaces.Tuple([POINT, spaces.Discrete(2)])], ids=["box", "dict", "tuple"]
)
def test_stacked_items_give_what_listed_ones_do(item):
    spec, mask = to_spaces(spaces.Sequence(item), ACTION, max_items=4).observation, (2, None)
    listed, stacked = (spaces.Sequence(item, stack=form, seed=0).sample(mask) for form in (False, True))
    padded = stack(spec, [listed, stacked], "observation")
    assert padded["present"].tolist() == [[True, True, False, False]] * 2
    assert all((leaf[0] == leaf[1]).all() and leaf[0, :2].shape[0] == 2 for leaf in nests.leaves(padded))


def test_a_loaded_policy_takes_the_envs_own_values_alone_or_as_a_batch():
    networks = PPO.policy(to_spaces(spaces.Sequence(THING), ACTION, max_items=6))
    policy, values = TrainedPolicy(networks, lively(networks)), [one["things"] for one in SCENES]
    np.testing.assert_allclose(policy.act_batch(values), [policy.act(value) for value in values], atol=1e-5)


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (scene(0, 7, 1, 1), distrl.ConfigError, "observation/things has 7 items, but Experiment.max_items allows 6"),
        (scene(0, 1, 2, 9), distrl.ConfigError, "observation/map/edges has 9 items, but Experiment.max_items"),
        (SCENES[0] | {"map": (np.zeros((2, 2)), [0], [[0, 2]])}, EnvError, "indices of its 2 nodes"),
        (SCENES[0] | {"map": (np.zeros((2, 2)), None, [[0, 1]])}, EnvError, "0 edges and 1 edge_links"),
        (SCENES[0] | {"things": 3}, EnvError, "observation/things \\(int\\) does not fit"),
        (SCENES[0] | {"things": [{"at": [0, 0]}]}, EnvError, "no observation/things/items\\[i\\]/kind"),
    ],
)
def test_a_value_that_does_not_fit_names_its_field(value, error, words):
    with pytest.raises(error, match=words):
        stack(to_spaces(BOTH, ACTION, max_items=6).observation, [value], "observation")


@pytest.mark.parametrize(
    ("algorithm", "most", "words"),
    [
        (PPO, None, "Experiment.max_items has no maximum"),
        (PPO, {"observation/things": 3, "observation/map/nodes": 3}, "observation/map/edges varies in size"),
        (distrl.PPO(encoders={"observation/things": CNN()}), 3, "CNN cannot encode it. Use SetAttention"),
        (distrl.PPO(encoders={"observation/me": SetAttention()}), 3, "has a fixed size"),
        (distrl.PPO(encoders={"observation/things": MessagePassing()}), 3, "is a Sequence. Use SetAttention"),
        (distrl.Dreamer(), 3, "Dreamer cannot predict a Sequence"),
    ],
)
def test_settings_that_cannot_work_are_refused(algorithm, most, words):
    with pytest.raises(distrl.ConfigError, match=words):
        algorithm.policy(to_spaces(BOTH, ACTION, max_items=most))


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (distrl.PPO(batch_size=64, sequence_length=8, epochs=1, minibatches=2, recurrent_core=GRU(8)), Heaviest),
        (distrl.DQN(**SMALL), Successor),
    ],
    ids=["ppo", "dqn"],
)
def test_the_encoders_train(algorithm, env):
    bench = Bench(algorithm, env, max_items=8)
    before = bench.weights()
    bench.train(2)
    kernels = [name for name in before if "trunk/observation" in name and name.endswith("kernel")]
    assert kernels
    assert all((bench.weights()[name] != before[name]).any() for name in kernels)


def test_items_share_their_statistics_and_padding_does_not_count():
    bench = Bench(distrl.PPO(batch_size=512, epochs=1, minibatches=1), Heaviest, max_items=30)
    bench.train(1)
    assert bench.weights()["observation/items/weight/mean"] == pytest.approx(50, abs=4)


@pytest.mark.slow
def test_a_run_that_outgrows_its_maximum_says_so_and_resumes_with_a_larger_one(tmp_path):
    class Growing(gymnasium.Env):
        observation_space, action_space, steps = spaces.Sequence(POINT), spaces.Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            return np.zeros((2, 2)), {}

        def step(self, action):
            self.steps += 1
            return np.zeros((2 + 3 * (self.steps > 300), 2)), 1.0, True, False, {}

    settings = {"root_dir": tmp_path, "steps": 1500, "num_envs": 2, "save_period": 100, "num_eval_envs": 0}
    algorithm = distrl.PPO(batch_size=64, sequence_length=8, epochs=1, minibatches=1)
    with pytest.raises(distrl.ConfigError, match=r"has 5 items, but Experiment\.max_items allows 3"):
        distrl.train(Growing, algorithm, max_items=3, vectorization="subprocess", **settings)
    assert distrl.train(Growing, algorithm, max_items=5, **settings)["status"] == "finished"
    assert "resuming main from" in (tmp_path / "logs" / "train.log").read_text()
    assert distrl.load_policy(tmp_path).act(np.zeros((5, 2))) in (0, 1)
