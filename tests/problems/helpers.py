import gymnasium
import numpy as np
import pytest

import distrl
from distrl.backends.tensorflow.exports import save_model, to_onnx
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.lazy import tf
from distrl.core.types import FIRST, LAST, MID, Trajectory
from distrl.networks.actor import Actor

SMALL = {"hidden_sizes": (16,), "batch_size": 32, "fused_updates": 2}


def lively(policy):
    """Weights with which every input shows in the action."""
    rng = np.random.default_rng(0)
    weights = policy.initial_weights(rng)
    return weights | {
        name: np.float32(0.3 * rng.standard_normal(x.shape)) for name, x in weights.items() if "output" in name
    }


def actions_of(policy, weights, observation):
    actor, size = Actor(policy, greedy=True), len(nests.leaves(observation)[0])
    actor.load(weights)
    return actor.to_env(actor.act(observation, policy.initial_state(size), size).action)


def assert_exports_agree(policy, weights, observation, folder):
    """Returns the names of ONNX's inputs."""
    expected, size = actions_of(policy, weights, observation), len(nests.leaves(observation)[0])
    save_model(policy, weights, Clock(), folder / "model")
    model, numbers = tf.saved_model.load(str(folder / "model")), tf.zeros(size)
    step = distrl.core.lazy.import_tf_agents("trajectories").TimeStep(
        tf.zeros(size, tf.int32), numbers, numbers, observation
    )
    np.testing.assert_allclose(model.action(step, model.get_initial_state(size)).action, expected, atol=1e-4)
    runtime, converted = pytest.importorskip("onnxruntime"), to_onnx(policy, weights)
    inputs = dict(
        [*nests.named_leaves(observation, "observation"), *nests.named_leaves(policy.initial_state(size), "state")]
    )
    np.testing.assert_allclose(
        runtime.InferenceSession(converted.content).run(["action"], inputs)[0], expected, atol=1e-4
    )
    return sorted(converted.inputs)


class Steer(gymnasium.Env):
    """The best action is twice the position. A negative position terminates the episode, and 5 steps truncate it."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, np.float32(self.np_random.uniform(-0.9, 0.9, 1))
        return self.position, {}

    def step(self, action):
        reward, terminated = -abs(action - 2 * self.position).item(), self.position[0] < -0.6
        self.steps, self.position = self.steps + 1, np.float32(self.np_random.uniform(-0.9, 0.9, 1))
        return self.position, reward, terminated, self.steps == 5, {}


class Reach(gymnasium.Env):
    """Only its spaces are used."""

    action_space = Steer.action_space
    observation_space = gymnasium.spaces.Dict(achieved_goal=action_space, desired_goal=action_space)


def play(env, act, count):
    """Episodes as Minari has them."""
    episodes = []
    for seed in range(count):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = act(observations[-1])
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(np.array, zip(*steps, strict=True)),
                strict=True,
            )
        )
        episodes.append({"observations": np.array(observations), **columns})
    return episodes


def as_minari(folder, env, episodes):
    minari = pytest.importorskip("minari")
    folder.mkdir(parents=True)
    storage = minari.dataset.minari_storage.MinariStorage.new(folder / "data", env.observation_space, env.action_space)
    storage.update_episodes([minari.data_collector.EpisodeBuffer(**episode, infos={}) for episode in episodes])
    return str(folder)


def steps_in(items):
    """Each step's observation, action, reward, discount and next observation, in a fixed order."""
    valid = items.step_type[:, :-1] != LAST
    columns = [x[:, :-1][valid] for x in (items.observation, items.action, items.reward, items.discount)]
    rows = np.column_stack([*columns, items.observation[:, 1:][valid]])
    return rows[np.lexsort(rows.T[::-1])]


def rows_of(kinds):
    """From text such as "FML": the observation counts the rows."""
    types, numbers = np.int32([{"F": FIRST, "M": MID, "L": LAST}[kind] for kind in kinds]), np.arange(len(kinds))
    return Trajectory(types, numbers, numbers, (), np.append(types[1:], np.int32(FIRST)), numbers, numbers)
