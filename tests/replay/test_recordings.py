import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.core import nests
from distrl.core.lazy import import_tf_agents
from distrl.core.types import FIRST, LAST, MID, Trajectory, steps_of
from distrl.replay.recordings import copy_intact, find_recordings


def record(folder, steps=10, length=4, env="CartPole-v1", observe=lambda x: x, action=None, is_killed=False):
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
    (observer.end_episodes if is_killed else observer.close)()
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
    record(tmp_path, is_killed=True)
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


def observations(path):
    return [one.window(i)["observation"].tolist() for one in find_recordings(path) for i in range(len(one.offsets))]


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.mark.parametrize("suffix", ["", ".spec", ".json"])
def test_a_flipped_bit_anywhere_is_refused(tmp_path, suffix):
    record(tmp_path, steps=3, length=2, is_killed=not suffix)
    path = Path(f"{next(tmp_path.glob('*.tfrecord'))}{suffix}")
    data = path.read_bytes()
    for bit in range(0, 8 * len(data), 7):
        path.write_bytes(flipped(data, bit))
        with pytest.raises(distrl.ConfigError):
            find_recordings(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "damage", "kept"),
    [
        ("", lambda data, at: flipped(data, 8 * (at[1] + 4)), [0, 2]),
        ("", lambda data, at: flipped(data, 8 * (at[1] + 40)), [0, 2]),
        ("", lambda data, at: data[: at[1] + 40] + data[at[1] + 50 :], [0, 2]),
        ("", lambda data, at: data[: at[2]], [0, 1]),
        ("", lambda data, at: data[:-1], [0, 1]),
        ("", None, []),
        (".json", None, [0, 1, 2]),
        (".spec", None, [0, 1, 2]),
    ],
)
def test_damage_to_one_of_two_files_is_refused_and_what_is_intact_can_be_copied(tmp_path, suffix, damage, kept):
    for _ in range(2):
        record(tmp_path / "in")
    windows, last = observations(tmp_path / "in"), find_recordings(tmp_path / "in")[-1]
    path = Path(f"{last.path}{suffix}")
    path.write_bytes(damage(path.read_bytes(), last.offsets)) if damage else path.unlink()
    with pytest.raises(distrl.ConfigError, match=f"{last.path.name}.*--format=recording"):
        distrl.load_recording(tmp_path / "in")
    assert [count for _, count in copy_intact(tmp_path / "in", tmp_path / "out")] == [3, len(kept)]
    assert observations(tmp_path / "out") == windows[:3] + [windows[3 + index] for index in kept]


def test_a_killed_writer_may_stop_at_any_byte_and_other_programs_files_are_passed_over(tmp_path):
    record(tmp_path, is_killed=True)
    (recording,), windows = find_recordings(tmp_path), observations(tmp_path)
    (tmp_path / "items.tfrecord").write_bytes(b"of a snapshot")
    data = recording.path.read_bytes()
    for size in range(recording.offsets[2], len(data)):
        recording.path.write_bytes(data[:size])
        assert observations(tmp_path) == windows[:2]


@pytest.mark.parametrize("start", [0, 5, 40])
def test_a_killed_writers_file_may_end_in_zeros_but_not_before_its_count(tmp_path, start):
    record(tmp_path, steps=40, length=2, is_killed=True)
    (recording,), windows = find_recordings(tmp_path), observations(tmp_path)
    data, end = recording.path.read_bytes(), recording.offsets[-1] + start
    recording.path.write_bytes(data[:end] + bytes(1 << 20))
    assert observations(tmp_path) == windows[:-1]
    for tail in (b"", bytes(4096)):
        recording.path.write_bytes(data[: recording.offsets[9] + start] + tail)
        with pytest.raises(distrl.ConfigError, match=r"has 9 of the \d+ windows"):
            find_recordings(tmp_path)
