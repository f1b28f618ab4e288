"""Datasets as items, and recordings as Minari datasets."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import distrl
from distrl.acting.driver import Driver, Seat
from distrl.cli.results import export_command
from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.types import LAST
from distrl.datasets.buffer import DatasetBuffer
from distrl.datasets.opening import open_dataset
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.envs.spaces import to_spaces
from distrl.networks.actor import Actor
from distrl.replay.observers import ItemList, observer_for
from distrl.replay.recordings import RecordingFile
from distrl.replay.windows import Packer
from tests.problems.helpers import Steer, as_minari, play, rows_of, steps_in

SPACES, SPEC = to_spaces(Steer.observation_space, Steer.action_space), ReplaySpec("pack", 8, 4, 100)
EPISODES = play(Steer(), lambda observation: 2 * observation, 60)


def items_of(name, spaces=SPACES):
    dataset = open_dataset(str(name), "main", spaces)
    return nests.concatenate(list(dataset.items(range(dataset.size), spaces, SPEC)))


def record(folder, make_env):
    """Three envs at random. Returns the same steps as items."""
    envs, cut = PlainEnvs([make_env() for _ in range(3)]), ItemList()
    policy = distrl.Random().policy(envs.spaces[AGENT])
    actor = Actor(policy, greedy=False, seed=0)
    actor.load(policy.initial_weights(np.random.default_rng(0)))
    observers = [
        distrl.RecordingObserver(RecordingFile(folder, "collect-0", policy.spaces), 7),
        observer_for(SPEC, cut),
    ]
    driver = Driver(envs, [Seat(actor, observers=observers)], range(3))
    episodes = driver.run(max_steps=200)
    driver.end_episodes()
    return nests.concatenate(cut), episodes


@hypothesis.settings(derandomize=True, deadline=None, max_examples=60)
@hypothesis.given(
    strategies.lists(strategies.integers(1, 9), min_size=1, max_size=6),
    strategies.sampled_from(["pack", "pad"]),
    strategies.integers(1, 4),
)
def test_the_packer_cuts_what_an_observer_would(lengths, mode, stride):
    spec, cut = dataclasses.replace(SPEC, observer=mode, length=4, stride=stride), ItemList()
    rows, observer, packer = (
        rows_of("".join(f"F{'M' * (n - 1)}L" for n in lengths)),
        observer_for(spec, cut),
        Packer(spec),
    )
    for row in range(len(rows.step_type)):
        observer(nests.take(rows, [row]))
    observer.end_episodes()
    ends = np.cumsum(np.add(lengths, 1))
    ours = [
        items
        for end, n in zip(ends, lengths, strict=True)
        for items in packer.add(nests.take(rows, slice(end - n - 1, end)))
    ]
    np.testing.assert_equal(nests.concatenate(ours + packer.flush()), nests.concatenate(cut))


def test_minaris_terminations_and_truncations_keep_their_meaning(tmp_path):
    unflagged = [one | {"truncations": np.zeros_like(one["truncations"])} for one in EPISODES[:30]]
    steps = steps_in(items_of(as_minari(tmp_path / "steer-v0", Steer, unflagged + EPISODES[30:])))
    expected = np.concatenate(
        [
            np.column_stack(
                [x["observations"][:-1], x["actions"] / 2, x["rewards"], ~x["terminations"], x["observations"][1:]]
            )
            for x in EPISODES
        ]
    )
    assert 0 < (steps[:, 3] == 0).sum() < len(EPISODES)
    np.testing.assert_allclose(steps, expected[np.lexsort(expected.T[::-1])], atol=1e-6)


def test_a_dataset_is_found_by_its_id_even_if_a_later_minari_wrote_it(tmp_path, monkeypatch):
    metadata = Path(as_minari(tmp_path / "ours" / "steer-v0", Steer, EPISODES), "data", "metadata.json")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"minari_version": "0.6.0"}))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert open_dataset("ours/steer-v0", "main").size == len(EPISODES)
    with pytest.raises(distrl.ConfigError, match=r"Experiment.dataset: .*minari download ours/steer-v1"):
        open_dataset("ours/steer-v1", "main")


@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("rewards", lambda x: x * np.nan, "Episode 1 of .*its reward holds NaN"),
        ("observations", lambda x: x[:-1], "Episode 1 of .* observations"),
        ("actions", lambda x: np.hstack([x, x]), r"its action has shape \(2,\)"),
    ],
)
def test_a_bad_episode_is_named(field, change, words, tmp_path):
    episodes = [EPISODES[0], EPISODES[1] | {field: change(EPISODES[1][field])}]
    with pytest.raises(distrl.ConfigError, match=words):
        items_of(as_minari(tmp_path / "bad", Steer, episodes))


def test_another_envs_dataset_is_refused(tmp_path):
    other = to_spaces(gymnasium.spaces.Box(0, 1, (3,)), Steer.action_space)
    with pytest.raises(distrl.ConfigError, match=r"the shape of observation is \(3,\) here and \(1,\) in the dataset"):
        items_of(as_minari(tmp_path / "steer", Steer, EPISODES), other)


def test_a_recording_becomes_whole_minari_episodes_with_every_step(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    items, episodes = record(tmp_path / "run" / "recordings" / "main", Steer)
    np.testing.assert_array_equal(steps_in(items_of(tmp_path / "run")), steps_in(items))
    export_command("", [f"--root_dir={tmp_path / 'run'}", "--format=minari", f"--out={tmp_path / 'steer-v0'}"])
    np.testing.assert_allclose(steps_in(items_of(tmp_path / "steer-v0")), steps_in(items), atol=1e-6)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    written = list(minari.load_dataset("steer-v0"))
    assert len(episodes) <= len(written) <= len(episodes) + 3
    assert all(np.isclose([x.rewards.sum() for x in written], one.returns[AGENT]).any() for one in episodes)
    assert all((x.terminations | x.truncations).tolist() == [False] * (len(x) - 1) + [True] for x in written)


def test_pixels_and_choices_survive_the_export(tmp_path):
    class Noise(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict(
            image=gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8), bits=gymnasium.spaces.MultiBinary(2)
        )
        action_space = gymnasium.spaces.Discrete(3, start=-1)

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), float(action), False, False, {}

    pytest.importorskip("minari")
    items, _ = record(tmp_path / "recording", Noise)
    with pytest.raises(distrl.ConfigError, match="needs a name with a version"):
        export_command("", [f"--root_dir={tmp_path / 'recording'}", "--format=minari", f"--out={tmp_path / 'x'}"])
    export_command("", [f"--root_dir={tmp_path / 'recording'}", "--format=minari", f"--out={tmp_path / 'noise-v0'}"])
    read = items_of(tmp_path / "noise-v0", to_spaces(Noise.observation_space, Noise.action_space))
    images = [{image.tobytes() for image in nests.merge_axes(x.observation["image"])} for x in (items, read)]
    assert images[0] == images[1]
    assert (read.action - 1 == read.reward)[read.step_type != LAST].all()


@pytest.mark.parametrize("capacity", [5, 1000])
def test_every_step_is_sampled_whether_or_not_the_dataset_fits(capacity, tmp_path):
    dataset, rng = open_dataset(as_minari(tmp_path / "steer", Steer, EPISODES), "main"), np.random.default_rng(0)
    pool = DatasetBuffer(dataset, np.arange(dataset.size), SPACES, SPEC, capacity, rng)
    assert pool.fill(60)
    assert (pool.is_whole, pool.size <= capacity) == (capacity == 1000, True)
    sampled = steps_in(nests.concatenate([pool.sample(8, rng) for _ in range(150)]))
    np.testing.assert_array_equal(np.unique(sampled, axis=0), steps_in(items_of(tmp_path / "steer")))
