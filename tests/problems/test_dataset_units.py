"""Datasets whose values do not fit the env, and those that only seem not to."""

import io
import types

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import distrl
from distrl.core import nests
from distrl.datasets.opening import open_dataset
from distrl.envs.spaces import to_spaces
from tests.problems.helpers import as_minari, rows_of

X, NOISE = np.random.default_rng(0).uniform(-1, 1, (1001, 1)), np.random.default_rng(1).normal(size=(1001, 1))
UNIT, ANY = Box(-1, 1, (1,)), Box(-np.inf, np.inf, (1,), np.float64)


def write(folder, observations, actions, observation_space, action_space, count=1000):
    flags = np.zeros(count, bool)
    episode = {"rewards": np.zeros(count), "terminations": flags, "truncations": flags}
    declared = types.SimpleNamespace(observation_space=observation_space, action_space=action_space)
    return as_minari(folder / "log", declared, [episode | {"observations": observations, "actions": actions[:count]}])


def read(name, observation_space, action_space, has_env=True):
    spaces = to_spaces(observation_space, action_space)
    return next(open_dataset(name, "main", spaces, has_env=has_env).pieces([0], spaces))


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (50 * X + 50, UNIT),
        (2 * X, UNIT),
        (57 * 0.3 * NOISE, UNIT),
        (np.where(NOISE > 1.5, 80, X), UNIT),
        (X, Box(0, 1, (1,))),
        (X / 100, UNIT),
        (X, Box(0, 100, (1,))),
        (np.pi * X, Box(-180, 180, (1,))),
        (np.int64(X[:, 0] > 0) + 1, Discrete(2)),
    ],
)
def test_actions_in_other_units_are_refused(actions, space, tmp_path):
    with pytest.raises(distrl.ConfigError, match=r"action (runs from .* bounds|left its space)"):
        read(write(tmp_path, X, actions, UNIT, space), UNIT, space)


@pytest.mark.parametrize(
    "actions",
    [X + 0.3 * NOISE, np.sign(X) + NOISE, 1 + 2 * NOISE, 1.5 * X, X / 10, 0 * X, np.where(X.max() == X, 1e20, X)],
)
@pytest.mark.parametrize("declared", [UNIT, ANY])
def test_unclipped_and_small_actions_are_read_as_the_env_took_them(actions, declared, tmp_path):
    rows = read(write(tmp_path, X, actions, UNIT, declared), UNIT, UNIT)
    np.testing.assert_allclose(rows.action[:-1], actions[:-1].clip(-1, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("observations", "declared", "space", "words"),
    [
        (100 * X, UNIT, UNIT, "far outside"),
        (X + 273, ANY, UNIT, "far outside"),
        (np.abs(X), Box(0, 255, (1,)), Box(0, 255, (1,)), "a small part"),
        (np.abs(X), Box(0, 1, (1,)), Box(0, 255, (1,), np.uint8), "which uint8 cannot"),
        (X, UNIT, Box(-8, 8, (1,)), "The dataset declares -1 to 1"),
        (2 * X, Box(-2, 2, (1,)), UNIT, "The dataset declares -2 to 2"),
        (np.int64(X[:, 0] > 0) + 1, Discrete(3, start=1), Discrete(3), "observation/low is 0 here"),
        (1.7e9 + 30 * X, ANY, ANY, "float32"),
    ],
)
def test_observations_that_do_not_fit_are_refused(observations, declared, space, words, tmp_path):
    with pytest.raises(distrl.ConfigError, match=words):
        read(write(tmp_path, observations, X, declared, UNIT), space, UNIT)


@pytest.mark.parametrize(
    ("observations", "declared", "space", "has_env"),
    [
        (X + 0.5 * NOISE, UNIT, UNIT, True),
        (X, ANY, Box(-100, 100, (1,)), True),
        (X, Box(-10, 10, (1,)), UNIT, True),
        (X, Box(-1.2, 1.2, (1,)), UNIT, True),
        (1e6 + 30 * X, ANY, ANY, True),
        (100 * X, UNIT, UNIT, False),
    ],
)
def test_observations_may_stray_and_spaces_may_be_loose(observations, declared, space, has_env, tmp_path):
    rows = read(write(tmp_path, observations, X, declared, UNIT), space, UNIT, has_env)
    np.testing.assert_array_equal(rows.observation, np.float32(observations))


@pytest.mark.parametrize(
    ("action", "space", "words"),
    [(50 * X, UNIT, "action runs from"), (X, Box(0, 255, (1,), np.uint8), "which uint8 cannot")],
)
def test_a_recording_of_a_lone_observer_is_checked_too(action, space, words, tmp_path):
    rows = rows_of("F" + "M" * 63 + "L")
    rows = rows._replace(observation=np.float32(np.abs(X[:65])), action=np.float32(action[:65]))
    observer = distrl.RecordingObserver(tmp_path, 64)
    for row in range(65):
        observer(nests.take(rows, [row]))
    observer.close()
    with pytest.raises(distrl.ConfigError, match=words):
        read(str(tmp_path), space, UNIT)


def test_each_image_is_read_as_it_is_stored_whether_jpeg_or_raw(tmp_path):
    h5py, image = pytest.importorskip("h5py"), pytest.importorskip("PIL.Image")
    shapes = {"jpeg": (32, 32, 3), "raw": (32, 32, 3), "gray": (32, 32), "stack": (32, 32, 4)}
    space = Dict({key: Box(0, 255, shape, np.uint8) for key, shape in shapes.items()})
    frames = {key: np.random.default_rng(0).integers(256, size=(3, *x), dtype=np.uint8) for key, x in shapes.items()}
    name = write(tmp_path, {"jpeg": list(frames["jpeg"])}, X, space, UNIT, count=2)
    with h5py.File(f"{name}/data/main_data.hdf5", "a") as file:
        stored = file["episode_0/observations"]
        stored.update({key: frames[key] for key in ("raw", "gray", "stack")})
        frames["jpeg"] = np.array([image.open(io.BytesIO(frame)) for frame in stored["jpeg"]])
    np.testing.assert_equal(read(name, space, UNIT).observation, frames)
