import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distrl.algorithms.dqn import DQN
from distrl.algorithms.ppo import PPO
from distrl.algorithms.sac import SAC
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.envs.spaces import to_spaces
from distrl.networks import LSTM
from distrl.networks.recurrent import Attention
from distrl.networks.trunk import Trunk
from distrl.testing.bench import Bench
from tests.algorithms.bench import CONTINUOUS, DISCRETE, assert_log_probs_follow_the_stored_state

IMAGE = spaces.Box(0, 255, (6, 6, 1), np.uint8)
MIXED = spaces.Dict(
    eye_left=IMAGE, gear=spaces.Discrete(3), map=IMAGE, rear_eye=spaces.Box(0, 255, (2, 7, 9), np.uint8)
)
SMALL = Attention(layers=((8, 2, 1),), heads=2, key_size=4, value_size=8)
SETTINGS = {"encoders": {"observation": SMALL}, "lstm_size": 8, "hidden_sizes": (16,), "sequence_length": 4}
ALGORITHMS = {
    "ppo": PPO(**SETTINGS, gamma=0.0, learning_rate=0.01, batch_size=64, epochs=4, minibatches=1),
    "dqn": DQN(**SETTINGS, gamma=0.0, learning_rate=0.01, burn_in=1, batch_size=32, fused_updates=4),
}
BATCH, LENGTH = 3, 5


class Spot(gymnasium.Env):
    """Pays for naming the side that a spot is on. The spot looks the same everywhere, so only its position tells."""

    observation_space, action_space = IMAGE, DISCRETE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def show(self):
        row, column = self.np_random.integers(1, 5, 2)
        self.side, image = int(column > 2), np.zeros(IMAGE.shape, np.uint8)
        image[row, column] = 255
        return image

    def step(self, action):
        self.t, reward = self.t + 1, float(action == self.side)
        return self.show(), reward, self.t == 6, False, {}


def build(space):
    """A trunk, its weights, and sequences in which episodes start at different rows."""
    spec, rng = to_spaces(space, DISCRETE).observation, np.random.default_rng(0)
    trunk = Trunk("trunk", spec, {"*eye*" if space is MIXED else "observation": SMALL}, LSTM(6))
    first = np.zeros((BATCH, LENGTH), bool)
    first[0, 0] = first[1, 2] = first[1, 3] = True
    observation = nests.map_leaves(
        lambda leaf: rng.integers(int(leaf.high.max()) + 1, size=(BATCH, LENGTH, *leaf.shape)).astype(leaf.dtype), spec
    )
    state = rng.uniform(-1, 1, (BATCH, 12)).astype(np.float32)
    weights = {name: tf.constant(array) for name, array in trunk.initial_weights(rng).items()}
    return trunk, weights, {"observation": observation, "first": first, "state": state}


def row_of(sequences, t):
    return nests.map_leaves(lambda leaf: leaf[:, t], sequences["observation"])


@pytest.mark.parametrize("space", [IMAGE, MIXED], ids=["alone", "mixed"])
def test_stepping_on_numpy_equals_unrolling_across_episode_starts(space):
    trunk, weights, sequences = build(space)
    unrolled = trunk.unroll(TensorFlowOps(), weights, sequences).numpy().reshape(BATCH, LENGTH, trunk.size)
    state = sequences["state"]
    for t in range(LENGTH):
        state = np.where(sequences["first"][:, t, None], 0.0, state)
        features, state = trunk(NumpyOps(), nests.map_leaves(np.array, weights), row_of(sequences, t), state)
        np.testing.assert_allclose(features, unrolled[:, t], atol=1e-5)


def test_the_answers_depend_on_the_last_output_and_not_on_the_cell():
    trunk, weights, sequences = build(IMAGE)
    whole, no_cell, no_output = (
        trunk(TensorFlowOps(), weights, row_of(sequences, 0), sequences["state"] * kept)[0].numpy()[:, :-6]
        for kept in np.float32([[1, 1], [1, 0], [0, 1]]).repeat(6, 1)
    )
    np.testing.assert_array_equal(whole, no_cell)
    assert np.abs(whole - no_output).max(1).min() > 1e-3


def test_gradients_reach_every_weight_through_the_lstm():
    trunk, weights, sequences = build(MIXED)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        outputs = trunk.unroll(TensorFlowOps(), weights, sequences)[:, -6:]
    gradients = tape.gradient(outputs, weights)
    for field in ("eye_left", "rear_eye"):
        assert {f"trunk/observation/{field}/{part}/kernel" for part in ("0", "query", "key", "value")} <= set(gradients)
    assert [name for name, gradient in gradients.items() if np.abs(gradient).max() < 1e-5] == []


def test_no_gradient_flows_back_through_the_queries_past_a_detach():
    trunk, weights, sequences = build(IMAGE)
    state, detach = tf.constant(sequences["state"]), np.zeros((BATCH, LENGTH), bool)
    detach[2, 0] = True
    with tf.GradientTape() as tape:
        tape.watch(state)
        features = trunk.unroll(TensorFlowOps(), weights, sequences | {"state": state, "detach": detach})
    assert tape.gradient(features, state).numpy().any(1).tolist() == [False, True, False]


def test_convolutions_keys_and_values_stay_outside_the_loop():
    trunk, weights, sequences = build(IMAGE)
    graph = tf.function(lambda: trunk.unroll(TensorFlowOps(), weights, sequences), autograph=False)
    inside = [
        node.op for f in graph.get_concrete_function().graph.as_graph_def().library.function for node in f.node_def
    ]
    assert "Softmax" in inside
    assert "Conv2D" not in inside
    assert inside.count("MatMul") == len(["query", "answers into the LSTM", "recurrent"])


def test_a_saved_model_takes_any_batch_size(tmp_path):
    trunk, weights, sequences = build(IMAGE)
    module, inputs = tf.Module(), (row_of(sequences, 0), sequences["state"])
    signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]
    module.step = tf.function(lambda *x: trunk(TensorFlowOps(), weights, *x), signature, autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.step(*inputs)[0], trunk(TensorFlowOps(), weights, *inputs)[0], atol=1e-5)


def test_log_probs_recomputed_from_the_stored_state_equal_the_collected_ones():
    bench = Bench(ALGORITHMS["ppo"], Spot)
    assert_log_probs_follow_the_stored_state(bench)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_learns_where_a_spot_is(name):
    bench = Bench(ALGORITHMS[name], Spot)
    start = bench.weights()
    bench.train(60)
    assert all((array != start[key]).any() for key, array in bench.weights().items() if "trunk/" in key)
    actor, env, rewards = bench.greedy(), Spot(), []
    for seed in range(10):
        observation, state, done = env.reset(seed=seed)[0], bench.policy.initial_state(1), False
        while not done:
            step = actor.act(observation[None], state, 1)
            (observation, reward, done, *_), state = env.step(step.action[0]), step.state
            rewards.append(reward)
    assert np.mean(rewards) > 0.9


@pytest.mark.parametrize(("algorithm", "action"), [(PPO, DISCRETE), (DQN, DISCRETE), (SAC, CONTINUOUS)])
def test_it_is_refused_without_an_lstm(algorithm, action):
    with pytest.raises(ConfigError, match=r"observation has none.*Set the algorithm's recurrent_core.*use CNN"):
        algorithm(encoders={"observation": Attention()}).policy(to_spaces(IMAGE, action))


def test_a_feature_map_of_one_position_is_refused():
    spec = to_spaces(spaces.Box(0, 255, (5, 5, 3), np.uint8), DISCRETE).observation
    with pytest.raises(ConfigError, match=r"one position.*Set Attention\.layers"):
        Trunk("x", spec, {"observation": Attention()}, LSTM(4))
