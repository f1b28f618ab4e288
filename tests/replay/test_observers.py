"""The observers alone, between a stock TF-Agents driver and a stock TF-Agents replay buffer."""

import numpy as np
import pytest
import reverb
import tensorflow as tf
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.policies.random_py_policy import RandomPyPolicy
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tf_agents.specs import ArraySpec, BoundedArraySpec, tensor_spec
from tf_agents.trajectories import time_step

import distrl
from distrl.core import nests
from distrl.core.types import LAST, Trajectory, steps_of
from distrl.replay import observers
from tests.envs.toys import Counter
from tests.replay.helpers import PATIENCE, queue


class StockEnv(PyEnvironment):
    def __init__(self, *lengths, **options):
        super().__init__(handle_auto_reset=True)
        self._env = Counter(*lengths, **options)

    def observation_spec(self):
        return {"where": ArraySpec([3], np.float32), "odd": ArraySpec([], np.int64)}

    def action_spec(self):
        return BoundedArraySpec([], np.int32, 0, 1)

    def _reset(self):
        return time_step.restart(self._nested(self._env.reset()[0]))

    def _step(self, action):
        observation, reward, terminated, truncated, _ = self._env.step(action)
        make = time_step.termination if terminated else time_step.truncation if truncated else time_step.transition
        return make(self._nested(observation), reward)

    def _nested(self, observation):
        return {"where": observation.copy(), "odd": np.int64(observation[2] % 2)}


POLICY = RandomPyPolicy(StockEnv().time_step_spec(), StockEnv().action_spec())
SPEC = tensor_spec.from_spec(POLICY.collect_data_spec)


def drive(env, observer, **budget):
    return PyDriver(env, POLICY, [observer], **budget).run(env.reset())[0]


def read(address, rows):
    """Every item in the table, as one batch."""
    # Without a timeout, the dataset takes seconds to let go of an empty table.
    buffer = ReverbReplayBuffer(SPEC, "items", rows, server_address=address, rate_limiter_timeout_ms=50)
    count = buffer.num_frames()
    dataset = buffer.as_dataset(num_parallel_calls=1).take(count).batch(count)
    items, _ = next(dataset.as_numpy_iterator())
    return Trajectory(*items)


@pytest.fixture
def address(start_server):
    return start_server(queue()).address


@pytest.mark.parametrize("rows", [21, None])
@pytest.mark.parametrize("has_signature", [False, True])
def test_episodes_of_any_length_up_to_the_limit_are_read_as_one_batch(start_server, has_signature, rows):
    signature = tensor_spec.add_outer_dim(SPEC, rows) if has_signature else None
    address = start_server(queue(signature=signature)).address
    observer = distrl.EpisodeObserver(reverb.Client(address), "items", 20, on_overflow="drop")
    drive(StockEnv(1, 7, 19, 20, 21, 3), observer, max_episodes=6)
    observer.close(timeout=PATIENCE)
    items = read(address, rows)
    lengths = np.array([1, 7, 19, 20, 3])
    np.testing.assert_equal(steps_of(items).sum(1), lengths)
    np.testing.assert_equal(items.observation["where"][:, :, 2], np.minimum(np.arange(21), lengths[:, None]))
    np.testing.assert_equal(items.observation["odd"], items.observation["where"][:, :, 2] % 2)
    np.testing.assert_equal(items.reward.sum(1), lengths * (lengths + 1) / 2)
    assert observer.overflows == 1


@pytest.mark.parametrize("mode", ["pack", "pad"])
@pytest.mark.parametrize("batched", [False, True])
def test_every_step_is_read_back_once_with_its_successor(address, batched, mode):
    envs = [StockEnv(length, name=length, terminated=length == 5, truncated=True) for length in (5, 2, 9)]
    env = BatchedPyEnvironment(envs, multithreading=False) if batched else envs[0]
    observer = distrl.SequenceObserver(address, "items", 4, mode=mode)
    observer.close(drive(env, observer, max_steps=43, end_episode_on_boundary=False), PATIENCE)
    items = read(address, 5)
    valid, where = steps_of(items), items.observation["where"]
    steps, successors = where[:, :-1][valid], where[:, 1:][valid]
    assert len(np.unique(steps, axis=0)) == len(steps) == sum(env._env.steps for env in envs)
    np.testing.assert_equal(successors, np.add(steps, [0, 0, 1]))
    terminal = (successors[:, 0] == 5) & (successors[:, 2] == 5)
    np.testing.assert_equal(steps_of(items, items.discount)[valid], ~terminal)
    assert not items.reward[items.step_type == LAST].any()


def test_a_reset_between_runs_truncates_the_episode(address):
    env, observer = StockEnv(9), distrl.SequenceObserver(address, "items", 3, mode="pad", stride=2)
    for steps in (4, 2):
        drive(env, observer, max_steps=steps)
    observer.close(timeout=PATIENCE)
    items = read(address, 4)
    assert items.observation["where"][:, :, 2].tolist() == [[0, 1, 2, 3], [2, 3, 3, 3], [0, 1, 1, 1]]
    assert items.discount.all()


def test_rows_may_be_tensors(address):
    observer = distrl.EpisodeObserver(address, "items", 3)
    drive(StockEnv(2), lambda row: observer(nests.map_leaves(tf.constant, row)), max_episodes=1)
    observer.close(timeout=PATIENCE)
    assert read(address, 4).reward.tolist() == [[1, 2, 0, 0]]


def test_a_long_episode_is_an_error_by_default(address, closing):
    with pytest.raises(distrl.ConfigError, match="step 4, but max_episode_steps is 3"):
        drive(StockEnv(4), closing(distrl.EpisodeObserver(address, "items", 3)), max_episodes=1)


def test_a_closed_observer_takes_no_more(address):
    observer = distrl.SequenceObserver(address, "items", 3)
    observer.close()
    observer.close()
    with pytest.raises(ValueError, match="closed"):
        drive(StockEnv(2), observer, max_steps=1)


def test_a_missing_table_is_named(address):
    observer = distrl.EpisodeObserver(address, "other", 3)
    with pytest.raises(distrl.RunError, match="has no table 'other'"):
        observer.close(drive(StockEnv(9), observer, max_steps=2), PATIENCE)
    observer.close()


def test_a_full_table_is_explained_and_closing_can_be_tried_again(start_server, caplog, monkeypatch):
    monkeypatch.setattr(observers, "_EXPLAIN_SECONDS", 0.02)
    address = start_server(queue(2)).address
    observer = distrl.EpisodeObserver(address, "items", 1)
    drive(StockEnv(1), observer, max_episodes=3)
    with pytest.raises(TimeoutError, match=f"waiting for table 'items' at {address}, whose rate limiter"):
        observer.close(timeout=0.3)
    assert "until something samples it" in caplog.text
    next(reverb.Client(address).sample("items", emit_timesteps=False))
    observer.close(timeout=PATIENCE)
    assert read(address, 2).observation["where"][:, 0, 1].tolist() == [1, 2]


def test_a_dead_server_is_explained(start_server):
    server = start_server(queue())
    address, port = server.address, server.port
    server.stop()
    observer = distrl.EpisodeObserver(address, "items", 1)
    drive(StockEnv(1), observer, max_episodes=2)
    with pytest.raises(TimeoutError, match=f"2 items are waiting .* {address}: no connection. Check the address"):
        observer.flush(0.05)
    start_server(queue(), port=port)
    observer.close(timeout=PATIENCE)
    assert len(read(address, 2).reward) == 2


@pytest.mark.parametrize(
    ("kind", "length", "options", "message"),
    [
        (distrl.SequenceObserver, 0, {}, "1 step or more, not 0"),
        (distrl.SequenceObserver, 4, {"mode": "wrap"}, "'pack' or 'pad'"),
        (distrl.SequenceObserver, 4, {"stride": 5}, "steps are lost"),
        (distrl.SequenceObserver, 4, {"mode": "pad", "stride": 5}, "steps are lost"),
        (distrl.SequenceObserver, 4, {"mode": "pad", "stride": 0}, "stride is 0"),
        (distrl.EpisodeObserver, -1, {}, "1 step or more"),
        (distrl.EpisodeObserver, None, {}, "1 step or more, not None"),
        (distrl.EpisodeObserver, 2.5, {}, "1 step or more, not 2.5"),
        (distrl.EpisodeObserver, 4, {"on_overflow": "clip"}, "'error', 'split' or 'drop'"),
    ],
)
def test_bad_arguments_are_refused(dead_address, kind, length, options, message):
    with pytest.raises(distrl.ConfigError, match=message):
        kind(dead_address, "items", length, **options)
