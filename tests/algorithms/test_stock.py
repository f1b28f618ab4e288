import functools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.algorithms.tf_agents.internals import action_spec, observation_spec
from distrl.algorithms.tf_agents.stock_agent import StockAgent
from distrl.backends.tensorflow.exports import save_model
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.types import LAST, steps_of
from distrl.saving.checkpoints import Checkpoint, Checkpoints
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.bench import CONTINUOUS, DISCRETE

ONE = np.ones(1, np.float32)
TRANSITIONS = {"batch_size": 16, "sequence_length": 8, "fused_updates": 8}
EPISODES = {"data": "episodes", "batch_episodes": 4, "max_episode_steps": 8}


def stock(path):
    module, _, name = path.rpartition(".")
    return getattr(import_tf_agents(module), name)


def td3(**given):
    specs = observation_spec(), action_spec()
    return stock("agents.Td3Agent")(
        actor_network=stock("agents.ddpg.actor_network.ActorNetwork")(*specs),
        critic_network=stock("agents.ddpg.critic_network.CriticNetwork")(specs),
        actor_optimizer=tf.keras.optimizers.legacy.Adam(0.01),
        critic_optimizer=tf.keras.optimizers.Adam(0.05),
        target_update_period=3,
        target_policy_noise=0.0,
        gamma=0.5,
        **given,
    )


def reinforce(network="actor_distribution_network.ActorDistributionNetwork", **given):
    sizes = {"lstm_size": (2,)} if "Rnn" in network else {"fc_layer_params": (4,)}
    actor = stock(f"networks.{network}")(observation_spec(), action_spec(), **sizes)
    optimizer = tf.compat.v1.train.AdamOptimizer(0.01)
    return stock("agents.ReinforceAgent")(actor_network=actor, optimizer=optimizer, **given)


def dqn(**given):
    network = stock("networks.q_network.QNetwork")(observation_spec(), action_spec(), fc_layer_params=())
    return stock("agents.DqnAgent")(q_network=network, optimizer=tf.keras.optimizers.SGD(0.1), gamma=0.5, **given)


def started(agent, settings, action_space):
    bench = Bench(StockAgent(agent, **settings), lambda: Constant(action_space))
    bench.initial_state = bench.learner.state()
    return bench


@functools.cache
def squared_td3():
    return started(functools.partial(td3, td_errors_loss_fn=tf.math.squared_difference), TRANSITIONS, CONTINUOUS)


def rewound(bench):
    bench.learner.load(bench.initial_state)
    bench.clock = Clock(generation=bench.clock.generation)
    bench.cut.clear()
    return bench


@pytest.fixture(scope="module")
def benches():
    return {"td3": started(td3, TRANSITIONS, CONTINUOUS), "reinforce": started(reinforce, EPISODES, DISCRETE)}


@pytest.fixture(params=["td3", "reinforce"])
def bench(request, benches):
    return rewound(benches[request.param])


def after(bench, items):
    rewound(bench).update(items)
    return bench.learner.state()


def test_importing_the_adapter_loads_no_tensorflow():
    code = "import sys, distrl.algorithms.tf_agents.stock_agent; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_another_learner_goes_on_exactly_from_the_saved_state(bench):
    bench.train(2)
    other, items = bench.algorithm.learner(bench.policy, seed=0), bench.collect()
    other.load(bench.learner.state())
    other.update(items, bench.clock, {})
    assert len(bench.update(items).losses)
    assert_same_state(bench.learner.state(), other.state())
    assert bench.learner.state()["agent/train_step_counter"] == bench.clock.train_steps


def test_a_batch_without_steps_changes_nothing(bench):
    items = bench.collect()
    assert not len(bench.update(items._replace(step_type=np.full_like(items.step_type, LAST))).losses)
    assert_same_state(bench.learner.state(), bench.initial_state)


def test_boundary_rows_and_padding_only_lend_their_observation(bench):
    items = bench.collect()
    reward, discount = (np.where(items.step_type == LAST, np.float32("nan"), x) for x in (items.reward, items.discount))
    assert_same_state(after(bench, items), after(bench, items._replace(reward=reward, discount=discount)))


def test_a_loss_that_is_not_finite_is_returned_and_not_raised(bench):
    items = bench.collect()
    assert np.isnan(bench.update(items._replace(reward=items.reward * np.nan)).losses).all()


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_one_wild_value_does_not_stop_the_learning(field):
    bench = rewound(squared_td3())
    items = bench.collect()
    values = getattr(items, field).copy()
    values[0, 1] = 1e8
    bench.update(items._replace(**{field: values}))
    bench.train(60)
    assert bench.value(ONE) == pytest.approx(2, abs=0.3)


def test_updates_keep_pace_with_the_transitions_sampled(benches):
    bench = rewound(benches["td3"])
    items = bench.collect()
    for _ in range(5):
        bench.update(items)
    assert bench.clock.train_steps == np.ceil(5 * steps_of(items).sum() / 16)


def test_actions_are_random_until_the_first_update(benches):
    bench = rewound(benches["td3"])
    assert bench.collect().action.std() > 0.4
    bench.train(1)
    bench.collect()
    assert bench.collect().action.std() < 0.2


def test_an_epsilon_that_depends_on_the_train_step_falls_in_the_collector():
    def decaying(train_step_counter, **given):
        schedule = tf.keras.optimizers.schedules.PolynomialDecay(1.0, decay_steps=100, end_learning_rate=0.0)
        return dqn(epsilon_greedy=lambda: schedule(train_step_counter), train_step_counter=train_step_counter, **given)

    bench, spreads = started(decaying, TRANSITIONS, DISCRETE), []
    for batches in (1, 15):
        bench.train(batches)
        bench.collect()
        items = bench.collect()
        spreads.append(steps_of(items, items.action)[steps_of(items)].std())
    assert spreads[0] > 0.4
    assert spreads[1] == 0


@pytest.mark.parametrize(("terminated", "value"), [(False, 2.0), (True, 1.0)])
def test_values_bootstrap_at_truncation_only(terminated, value):
    bench = Bench(StockAgent(dqn, **TRANSITIONS), lambda: Constant(DISCRETE, terminated, not terminated, steps=1))
    items = bench.collect()
    for _ in range(40):
        bench.update(items)
    assert bench.value(ONE) == pytest.approx(value, abs=0.05)


def test_padding_does_not_enter_the_normalised_returns(benches):
    bench = rewound(benches["reinforce"])
    items = bench.collect()
    # Normalised returns sum to 0, so with one action throughout their loss does too, unless padding shifts them.
    assert bench.update(items._replace(action=0 * items.action)).losses[0] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("field", "value"), [("version", -4), ("generation", 7)])
def test_an_episode_with_one_stale_step_is_left_out_whole(benches, field, value):
    bench = rewound(benches["reinforce"])
    items = bench.collect()
    without = items.step_type.copy()
    without[0] = LAST
    expected = after(bench, items._replace(step_type=without))
    items.policy_info[field][0, 0] = value
    assert_same_state(after(bench, items), expected)


def test_an_agent_without_a_critic_says_that_it_has_no_values(benches):
    with pytest.raises(ConfigError, match="no critic"):
        benches["reinforce"].value(ONE)


def test_a_preset_loads_from_its_folder_and_exports(tmp_path):
    with own_gin_state():
        run_spec = make_run_spec(read_config(["td3_pendulum"], []))
        own = run_spec.policies["main"]
        weights = own.policy.initial_weights(np.random.default_rng(0))
        (tmp_path / "config.gin").write_text(run_spec.config_text())
    weights = {name: np.full_like(array, 0.01) for name, array in weights.items()}
    Checkpoints(tmp_path, "main").save(
        Checkpoint(Clock(), 0, {}, weights, own.policy.spaces.to_json(), "StockAgent"), 1
    )
    policy, observation = distrl.load_policy(tmp_path), np.ones(3, np.float32)
    action = 2 * np.tanh(0.64 * (0.64 * 0.04 + 0.01) + 0.01)
    assert policy.act(observation) == pytest.approx([action])
    assert policy.value(observation) == pytest.approx(0.64 * (0.64 * (0.04 + 0.005 * action) + 0.01) + 0.01)
    save_model(own.policy, weights, Clock(), tmp_path / "saved")
    step = import_tf_agents("trajectories").restart(np.stack([observation] * 2), 2)
    assert tf.saved_model.load(str(tmp_path / "saved")).action(step).action.numpy() == pytest.approx(action)


def recurrent(**given):
    return reinforce("actor_distribution_rnn_network.ActorDistributionRnnNetwork", **given)


@pytest.mark.parametrize(
    ("agent", "settings", "action_space", "message"),
    [
        (None, {}, DISCRETE, "is not set"),
        (td3, EPISODES, CONTINUOUS, "Set it to 'transitions'"),
        (reinforce, {}, DISCRETE, "Set it to 'episodes'"),
        (reinforce, EPISODES | {"on_overflow": "split"}, DISCRETE, "'error' or 'drop'"),
        (reinforce, EPISODES | {"xla": True}, DISCRETE, "batches of one size"),
        (recurrent, EPISODES, DISCRETE, "is recurrent"),
        (lambda **given: dqn(n_step_update=3, **given), {}, DISCRETE, "cross episode ends"),
        (lambda **given: dqn(emit_log_probability=True, **given), {}, DISCRETE, "policy_info"),
        (lambda **given: 1, {}, DISCRETE, "not a TFAgent"),
        (td3, {}, DISCRETE, "could not be built"),
        (td3, {}, gymnasium.spaces.Box(-np.inf, np.inf, (1,)), "no bounds"),
    ],
)
def test_unsupported_setups_are_refused(agent, settings, action_space, message):
    with pytest.raises(ConfigError, match=message):
        started(agent, settings, action_space)


def test_specs_are_only_there_while_an_agent_is_built():
    with pytest.raises(ConfigError, match=r"Leave the \(\) off"):
        observation_spec()
