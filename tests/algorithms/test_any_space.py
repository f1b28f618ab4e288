"""From a config to a trained and exported policy, in one process, on awkward spaces and on the presets' envs."""

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distrl
from distrl.acting.trained import TrainedPolicy
from distrl.algorithms.dqn import DQN
from distrl.backends.tensorflow.exports import save_model
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core import nests
from distrl.core.algorithm import to_env
from distrl.core.lazy import tf
from distrl.core.types import FIRST, MID, TimeStep
from distrl.envs.make import make_plain
from distrl.envs.spaces import stack, to_spaces, unstack
from distrl.saving.checkpoints import Checkpoint, Checkpoints
from distrl.testing.bench import Bench, Constant
from tests.algorithms.bench import DISCRETE

SMALL_PPO = ["PPO.batch_size = 64", "PPO.sequence_length = 8", "PPO.epochs = 4", "PPO.minibatches = 1"]
SMALL_DQN = ["DQN.batch_size = 16", "DQN.sequence_length = 8", "DQN.fused_updates = 4", "DQN.burn_in = 2"]
SMALL_SAC = [binding.replace("DQN", "SAC") for binding in SMALL_DQN] + ["SAC.initial_temperature = 0.1"]


class Bandit(gymnasium.Env):
    """Pays most for -1, next for 0, and fails on a choice that its mask forbids. Its keys come in any order."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        {
            "joint angles": spaces.Box(-np.inf, np.inf, (2,), np.float64),
            "deep": spaces.Tuple([spaces.Text(5), spaces.Dict(cell=spaces.Discrete(19, start=2))]),
            "camera": spaces.Box(0, 255, (2, 2), np.uint8),
            "action_mask": spaces.MultiBinary(3),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._steps += 1
        reward = self._reward(action)
        return self._observe(), reward, np.bool_(self._steps == 6), 0, {}

    def _reward(self, action):
        assert self._mask[action + 1]
        return np.int64(-action)

    def _observe(self):
        rng = self.np_random
        self._mask = np.arange(3) != rng.integers(3)
        parts = [("joint angles", rng.normal(1000, 1, 2)), ("deep", ("hi", {"cell": rng.integers(2, 21)}))]
        parts += [("camera", rng.integers(256, size=(2, 2))), ("action_mask", self._mask)]
        return dict(parts[index] for index in rng.permutation(4))


class Console(Bandit):
    """Pays for each of its many controls."""

    observation_space = spaces.Dict({k: v for k, v in Bandit.observation_space.items() if k != "action_mask"})
    action_space = spaces.Dict(
        dials=spaces.MultiDiscrete([[2, 5], [3, 2]]),
        keys=spaces.MultiBinary(2),
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(10, 20, (1,), np.float64)]),
    )

    def _reward(self, action):
        assert action["pair"][1].dtype == np.float64
        right = (action["dials"] == [[1, 4], [0, 1]]).sum() + (action["keys"] == [1, 0]).sum()
        return int(right + (action["pair"][0] == -1) + (action["pair"][1][0] > 16))


gymnasium.register("MaskedBandit-v0", Bandit)
gymnasium.register("Console-v0", Console)


@gin.configurable
def small_layers(units):
    return tf.keras.Sequential([tf.keras.layers.Dense(units, "tanh"), tf.keras.layers.Dense(3)])


def bench_for(run_spec, num_envs=4):
    return Bench(run_spec.experiment.algorithm, lambda: make_plain(run_spec.experiment, 1)._envs[0], num_envs)


def train(preset, bindings, batches, root):
    """Leaves in `root` what a run would: the config, a checkpoint and the SavedModel."""
    with own_gin_state():
        run_spec = make_run_spec(read_config([preset], bindings))
        bench = bench_for(run_spec)
        bench.train(batches)
        (root / "config.gin").write_text(run_spec.config_text())
        checkpoint = Checkpoint(
            bench.clock, 0, bench.learner.state(), bench.weights(), bench.policy.spaces.to_json(), ""
        )
        Checkpoints(root, "main").save(checkpoint, keep=1)
        save_model(bench.policy, bench.weights(), bench.clock, root / "model")
    return bench


def play_in_agreement(bench, root, env):
    """Yields greedy steps on which the learner's backend, a collector's, `load_policy` and the SavedModel agree."""
    policy, ops, actor = bench.policy, TensorFlowOps(), bench.greedy()
    loaded, model = distrl.load_policy(root), tf.saved_model.load(str(root / "model"))
    assert "0/observation/camera" in [
        spec.name for spec in model.signatures["action"].structured_input_signature[1].values()
    ]
    model_state = model.get_initial_state(1)  # Never reset here: the model does that at a first step.
    for seed in range(2):
        observation, state = env.reset(seed=seed)[0], policy.initial_state(1)
        loaded.reset()
        for kind in (FIRST, MID, MID, MID):
            batch = stack(policy.spaces.observation, [observation], "observation")
            learners = policy.act(ops, bench.weights(), batch, state, greedy=True).action
            step = actor.act(batch, state, 1)
            raw = nests.map_leaves(lambda spec, leaf: tf.constant(leaf, spec.dtype), policy.spaces.observation, batch)
            exported = model.action(TimeStep(tf.constant([kind], tf.int32), tf.zeros(1), tf.ones(1), raw), model_state)
            action, state, model_state = loaded.act(observation), step.state, exported.state
            np.testing.assert_allclose(model_state, state, atol=1e-4)
            for other in (to_env(ops, policy.spaces.action, learners), actor.to_env(step.action), exported.action):
                other = unstack(nests.map_leaves(np.asarray, other))[0]
                nests.map_leaves(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), action, other)
            following, reward, *_ = env.step(action)
            yield observation, action, reward
            observation = following


def test_recurrent_ppo_learns_every_kind_of_action_and_all_of_its_forms_agree(tmp_path):
    bindings = ["PPO.lstm_size = 4", "PPO.hidden_sizes = []", "PPO.learning_rate = 0.02", "PPO.gamma = 0.0"]
    bench = train("ppo.gin", ["Experiment.env = 'Console-v0'", *SMALL_PPO, *bindings], 40, tmp_path)
    assert {reward for *_, reward in play_in_agreement(bench, tmp_path, Console())} == {8}


@pytest.mark.parametrize("critics", [[], ["SAC.bins = 51", "SAC.normalize_critics = True"]], ids=["plain", "bins"])
def test_sac_learns_every_kind_of_action_and_all_of_its_forms_agree(critics, tmp_path):
    bindings = ["SAC.hidden_sizes = [32]", "SAC.learning_rate = 0.01", "SAC.gamma = 0.0", "SAC.fused_updates = 16"]
    bindings += ["SAC.normalize_observations = 'running'"]
    bench = train("sac.gin", ["Experiment.env = 'Console-v0'", *SMALL_SAC, *bindings, *critics], 40, tmp_path)
    assert {reward for *_, reward in play_in_agreement(bench, tmp_path, Console())} == {8}
    assert distrl.load_policy(tmp_path).value(Console().reset(seed=0)[0]) == pytest.approx(8, abs=1)


class Pairs(Constant):
    """Pays for one pair of choices, and else a little for each high one."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 2.0 if list(action) == [1, 0] else 0.1 * sum(action), *rest


@pytest.mark.parametrize("kind", [distrl.DQN, distrl.SAC])
def test_the_best_pair_of_choices_is_learned_with_its_value(kind):
    small = {"hidden_sizes": [16], "batch_size": 16, "sequence_length": 8, "fused_updates": 8, "learning_rate": 0.01}
    own = {"epsilon": 0.1} if kind is DQN else {"initial_temperature": 0.1}
    bench = Bench(kind(gamma=0, **small, **own), lambda: Pairs(spaces.MultiDiscrete([2, 3])))
    bench.train(40)
    assert bench.greedy().act(np.ones((1, 1), np.float32), (), 1).action.tolist() == [[1, 0]]
    assert bench.value(np.ones(1, np.float32)) == pytest.approx(2, abs=0.2)


def test_sac_reaches_an_amount_that_has_no_bounds():
    class Far(Constant):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -abs(action[0] - 3), *rest

    algorithm = distrl.SAC(gamma=0, hidden_sizes=[32], batch_size=16, sequence_length=8, learning_rate=0.01)
    bench = Bench(algorithm, lambda: Far(spaces.Box(-np.inf, np.inf, (1,))))
    bench.train(40)
    assert bench.greedy().act(np.ones((1, 1), np.float32), (), 1).action == pytest.approx(3, abs=0.4)


@pytest.mark.parametrize(
    ("name", "bindings"),
    [
        (
            "PPO",
            [
                *SMALL_PPO,
                "PPO.encoders = {'*/joint angles': @KerasEncoder(), 'observation/camera': @Flatten()}",
                "KerasEncoder.layer = @small_layers",
                "small_layers.units = 5",
            ],
        ),
        ("DQN", [*SMALL_DQN, "DQN.lstm_size = 4", "DQN.normalize_observations = 'running'"]),
        ("DQN", [*SMALL_DQN, "DQN.lstm_size = 4", "DQN.normalize_observations = 'running'", "DQN.ensemble = 3"]),
        ("SAC", [*SMALL_SAC, "SAC.recurrent_core = @GRU()", "GRU.size = 4", "SAC.normalize_observations = 'running'"]),
    ],
)
def test_the_best_legal_action_is_learned_and_no_other_form_of_the_policy_differs(name, bindings, tmp_path):
    common = ["Experiment.env = 'MaskedBandit-v0'", f"{name}.gamma = 0.0", f"{name}.learning_rate = 0.01"]
    bench = train(f"{name.lower()}.gin", [*common, f"{name}.hidden_sizes = [8]", *bindings], 30, tmp_path)
    for observation, action, _ in play_in_agreement(bench, tmp_path, Bandit()):
        assert action == observation["action_mask"].argmax() - 1
    moved = [array.any() for key, array in bench.learner.state().items() if "adam_variance/" in key and "trunk" in key]
    assert len(moved) >= 3
    assert all(moved)


@pytest.mark.parametrize("env", ["MaskedBandit-v0", "Console-v0"])
def test_the_random_baseline_tries_every_legal_action_and_learns_nothing(env):
    with own_gin_state():
        bench = bench_for(make_run_spec(read_config(["random.gin"], [f"Experiment.env = {env!r}"])))
    items = bench.collect()
    assert not len(bench.update(items).losses)
    if env == "Console-v0":
        assert set(items.action["dials"][..., 0, 1].ravel()) == set(range(5))
        assert 0.9 < np.abs(items.action["pair"][1]).max() <= 1
    else:
        np.testing.assert_allclose(np.bincount(items.action.ravel()) / items.action.size, 1 / 3, atol=0.1)


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(distrl.ConfigError, match="3 entries, but its actions have 2 choices"):
        DQN().policy(to_spaces(Bandit.observation_space, DISCRETE))


def test_collectors_take_their_own_epsilons_once_the_warm_up_is_over():
    bench = Bench(DQN(collector_epsilons=[0.5, 0.25]), lambda: gymnasium.make("CartPole-v1"))
    for bench.clock.train_steps, expected in ((0, [1, 1, 1]), (1, [0.5, 0.25, 0.5])):
        assert [bench.algorithm.for_collector(bench.weights(), task)["epsilon"] for task in range(3)] == expected


@pytest.mark.parametrize(
    ("preset", "modules"),
    [
        ("ppo_atari", ["ale_py", "cv2"]),
        ("dqn_atari", ["ale_py", "cv2"]),
        ("ppo_minigrid", ["minigrid"]),
        ("ppo_lunarlander", ["Box2D"]),
        ("ppo_hopper", ["mujoco"]),
    ],
)
def test_a_preset_collects_stores_and_updates(preset, modules):
    for module in modules:
        pytest.importorskip(module)
    tiny = ["PPO.batch_size = 8", "PPO.sequence_length = 8", "PPO.epochs = 1", "PPO.minibatches = 1"]
    if preset.startswith("dqn"):
        tiny = ["DQN.batch_size = 8", "DQN.fused_updates = 1"]
    with own_gin_state():
        run_spec = make_run_spec(read_config([f"{preset}.gin"], tiny))
        bench, layout = bench_for(run_spec, num_envs=1), run_spec.policies["main"].layout
    items = bench.collect()
    stored, _ = layout.unpack([row.tobytes() for row in layout.pack(items)])
    np.testing.assert_equal(stored, items)
    losses = bench.update(stored).losses
    assert np.isfinite(losses).tolist() == [True]
    if "atari" in preset:
        assert stored.observation.dtype == np.uint8
        assert layout.item_bytes < (8 + 4 + 1) * 84 * 84


@pytest.mark.parametrize("kind", [distrl.PPO, distrl.SAC, DQN])
def test_probabilities_sum_to_one_where_a_mask_allows_nothing(kind):
    policy = kind().policy(to_spaces(spaces.Dict(action_mask=spaces.MultiBinary(2)), DISCRETE))
    trained = TrainedPolicy(policy, policy.initial_weights(np.random.default_rng(0)))
    assert trained.probabilities({"action_mask": [0, 0]}).sum() == pytest.approx(1)
