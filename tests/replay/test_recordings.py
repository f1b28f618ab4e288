import json

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.core import nests
from distrl.core.lazy import import_tf_agents
from distrl.core.types import FIRST, LAST, MID, Trajectory, steps_of


def record(folder, steps=10, length=4, env="CartPole-v1", observe=lambda x: x, action=None):
    """Plays one env at random, and returns the observation of each step."""
    env, observer, seen = gymnasium.make(env), distrl.RecordingObserver(folder, length), []
    env.action_space.seed(0)
    observation, kind = env.reset(seed=0)[0], FIRST
    while len(seen) <= steps:
        chosen = env.action_space.sample() if action is None else action
        if kind == LAST:
            after, reward, ended, next_kind = env.reset()[0], 0, False, FIRST
        else:
            after, reward, ended, truncated, _ = env.step(chosen)
            next_kind = LAST if ended or truncated else MID
            seen.append(observation)
        numbers = (np.int32(next_kind), np.float32(reward), np.float32(not ended))
        observer(Trajectory(np.int32(kind), observe(observation), chosen, {"state": np.ones(3)}, *numbers))
        observation, kind = after, next_kind
    observer.close()
    return np.array(seen[:-1])


def load(path):
    return next(distrl.load_recording(path).batch(10_000).as_numpy_iterator())


def test_every_step_comes_back_once_in_a_stock_trajectory_without_the_recurrent_state(tmp_path):
    seen, windows = record(tmp_path, steps=50), load(tmp_path)
    assert type(windows) is import_tf_agents("trajectories.trajectory").Trajectory
    np.testing.assert_array_equal(steps_of(windows, windows.observation)[steps_of(windows)], seen)
    assert windows.policy_info == {}


def test_stock_tf_agents_reads_nested_observations_of_any_dtype(tmp_path):
    record(tmp_path, observe=lambda x: {"signs": x > 0, "parts": (x, np.full((2, 2), 200, np.uint8))})
    files = [str(path) for path in tmp_path.glob("*.tfrecord")]
    stock = import_tf_agents("utils.example_encoding_dataset").load_tfrecord_dataset(
        files, as_trajectories=True, add_batch_dim=False
    )
    windows = next(stock.batch(100).as_numpy_iterator())
    np.testing.assert_equal(nests.leaves(windows), nests.leaves(load(tmp_path)))
    np.testing.assert_array_equal(windows.observation["signs"], windows.observation["parts"][0] > 0)


def test_a_torn_file_keeps_its_whole_records_and_a_restart_adds_a_file(tmp_path):
    record(tmp_path)
    (path,), whole = tmp_path.glob("*.tfrecord"), len(load(tmp_path).reward)
    path.write_bytes(path.read_bytes()[:-7])
    record(tmp_path)
    assert len(load(tmp_path).reward) == 2 * whole - 1


def test_nothing_a_mixture_and_a_newer_format_are_refused(tmp_path):
    with pytest.raises(distrl.ConfigError, match="no recording at"):
        load(tmp_path)
    record(tmp_path)
    record(tmp_path, observe=lambda x: x[:2])
    with pytest.raises(distrl.ConfigError, match="differ in observation"):
        load(tmp_path)
    next(tmp_path.glob("*.json")).write_text(json.dumps({"format": 2}))
    with pytest.raises(distrl.ConfigError, match="newer distrl"):
        load(tmp_path)
