import dataclasses

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import distrl
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.tensorflow.exports import save_model
from distrl.core import nests
from distrl.core.lazy import import_tf_agents
from distrl.core.types import STATE
from distrl.networks import GRU, RecurrentCore
from distrl.replay.items import Layout
from distrl.testing.bench import Bench


@dataclasses.dataclass(frozen=True)
class Leaky(RecurrentCore):
    """A core of a user's own, with a nested state."""

    def input_size(self):
        return self.size + 1

    def state_sizes(self):
        return {"fast": self.size, "slow": (1,)}

    def initial_weights(self, rng):
        return {"mix": rng.normal(size=(1, self.size))}

    def step(self, ops, weights, inputs, state):
        slow = 0.9 * state["slow"][0] + inputs[:, -1:]
        return {"fast": ops.tanh(inputs[:, :-1] + state["fast"] + slow @ weights["mix"]), "slow": (slow,)}

    def output(self, state):
        return state["fast"]


def test_the_gru_is_that_of_keras():
    rng, cell = np.random.default_rng(0), tf.keras.layers.GRUCell(3)
    inputs, state = rng.normal(size=(2, 5, 9)).astype(np.float32)
    weights = GRU(3).initial_weights(rng)
    cell.build((None, 9))
    cell.set_weights([np.eye(9), weights["recurrent"], np.zeros((2, 9))])
    expected = cell(inputs, tf.constant(state[:, :3]))[0]
    np.testing.assert_allclose(GRU(3).step(NumpyOps(), weights, inputs, state[:, :3]), expected, atol=1e-6)


@pytest.mark.parametrize("core", [GRU(3), Leaky(3)], ids=["gru", "nested"])
def test_a_core_is_stored_unrolled_trained_and_exported(core, tmp_path):
    sizes = {"hidden_sizes": [4], "batch_size": 128, "sequence_length": 16, "epochs": 1, "minibatches": 1}
    algorithm = distrl.PPO(**sizes, recurrent_core=core, normalize_observations="off")
    bench = Bench(algorithm, lambda: gymnasium.make("CartPole-v1"))
    before = bench.weights()
    bench.learner.load(bench.learner.state() | {"weights/actor/output/kernel": 100 * before["actor/output/kernel"]})
    items = bench.collect()
    layout = Layout(nests.take(items, 0))
    stored, _ = layout.unpack(list(layout.pack(items)))
    assert all(leaf.shape[:2] == (8, 1) and leaf.any() for leaf in nests.leaves(stored.policy_info[STATE]))
    assert bench.update(stored).metrics["policy/log_prob_drift"] < 1e-5
    after = bench.weights()
    assert [name for name in after if name.startswith("trunk/") and (after[name] == before[name]).all()] == []

    save_model(bench.policy, after, bench.clock, tmp_path / "model")
    model, observation = tf.saved_model.load(str(tmp_path / "model")), items.observation[:, 0]
    step = model.action(import_tf_agents("trajectories").restart(observation, 8), model.get_initial_state(8))
    expected = bench.greedy().act(observation, bench.policy.initial_state(8), 8).state
    nests.map_leaves(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), expected, step.state)


def test_dqn_takes_a_core_with_a_nested_state():
    sizes = {"hidden_sizes": [4], "batch_size": 8, "sequence_length": 4, "burn_in": 2, "fused_updates": 2}
    distrl.testing.check_masks(distrl.DQN(**sizes, recurrent_core=Leaky(3)))
