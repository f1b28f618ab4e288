"""A Minari dataset, read through that library."""

import contextlib
import importlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, missing_module
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import FIRST, MID, Trajectory
from distrl.datasets.dataset import Dataset, check_same, shapes_of
from distrl.envs.spaces import FLAG, REWARD, EnvError, conform_batch, to_spaces
from distrl.replay.items import as_sampled
from distrl.replay.windows import with_boundary

METADATA = "metadata.json"
_BYTES_ADVICE = " Minari 0.5.3 garbles a uint8 field that is no image as it writes it, so write that as int16."


def import_minari(module: str) -> Any:
    try:
        return importlib.import_module(f"minari.{module}")
    except ImportError as error:
        raise missing_module("A Minari dataset", error) from None


class MinariDataset(Dataset):
    """A Minari dataset in HDF5. Each piece is an episode."""

    spaces: Spaces

    def __init__(self, folder: Path) -> None:
        """Opens the dataset whose metadata is in `folder`."""
        self._folder, kind = folder, import_minari("dataset.minari_storage").MinariStorage
        with self._reading():
            # Minari's own dataset class refuses the files of any later release, and those need NumPy 2.
            declared = kind.read(folder)
            self.size, self._declared = declared.total_episodes, (declared.observation_space, declared.action_space)
            self._storage = type(declared)(folder, *map(_without_images, self._declared))
        self.spaces = to_spaces(*self._declared)

    def check(self, spaces: Spaces) -> None:
        """Compares shapes, choices and the actions' bounds. Dtypes may differ, as between an env's releases."""
        ours, theirs = shapes_of(spaces), shapes_of(self.spaces)
        fields = [
            dict(nests.named_leaves({"observation": x.observation, "action": x.action})) for x in (spaces, self.spaces)
        ]
        for path in fields[0].keys() & fields[1].keys():
            env, logged = fields[0][path], fields[1][path]
            # A log of unclipped actions may declare no bounds.
            if path.startswith("action") and (env.categorical or logged.bounded.any()):
                ours, theirs = ours | _described(env, path), theirs | _described(logged, path)
            elif env.categorical and logged.categorical:
                ours[f"{path}/low"], theirs[f"{path}/low"] = str(env.low), str(logged.low)
        check_same(self._folder, ours, theirs, "in the dataset")

    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        return (rows for _, rows in self._episodes(indices, spaces))

    def logged(self, indices: Sequence[int], spaces: Spaces) -> Iterator[tuple[Nest, Nest, np.ndarray]]:
        def shaped(spec: Nest, values: Nest) -> Nest:
            return nests.map_leaves(lambda leaf, rows: np.reshape(rows, (-1, *leaf.shape)), spec, values)

        for episode, _ in self._episodes(indices, spaces):
            observation = shaped(spaces.observation, episode["observations"])
            yield observation, shaped(spaces.action, episode["actions"]), np.ravel(episode["rewards"])

    def _episodes(self, indices: Sequence[int], spaces: Spaces) -> Iterator[tuple[dict[str, Any], Trajectory]]:
        """Each episode that has steps, as it is stored and as rows."""
        with self._reading():
            for episode in self._storage.get_episodes(indices):
                if not len(episode["rewards"]):
                    continue
                for name, space in zip(("observations", "actions"), self._declared, strict=True):
                    episode[name] = _with_images(space, episode[name])
                try:
                    yield episode, _rows(episode, spaces)
                except EnvError as error:
                    has_bytes = any(spec.dtype == np.uint8 for spec in nests.leaves(self.spaces.observation))
                    fix = "Mend or remove it." + _BYTES_ADVICE * has_bytes
                    problem = error.about("its").rstrip(".")
                    raise ConfigError(f"Episode {episode['id']} of {self._folder}: {problem}. {fix}") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except ImportError as error:
            raise missing_module(f"The dataset {self._folder}", error) from None
        except Exception as error:  # Minari checks files with assertions.
            raise ConfigError(
                f"Minari cannot read {self._folder}: {type(error).__name__}: {error}. Download or write it again."
            ) from None


def _described(spec: Spec, path: str) -> dict[str, Any]:
    bounds = Spaces((), spec).to_json()["action"]
    return {f"{path}/{key}": bounds[key] for key in ("categorical", "low", "high")}


def _is_image(space: gymnasium.Space) -> bool:
    """Whether any release of Minari may have stored it as JPEG. Which did depends on the release and its options."""
    return bool(import_minari("dataset.minari_storage").is_image_space(space))


def _without_images(space: gymnasium.Space) -> gymnasium.Space:
    """The space with which Minari returns images as they are stored."""
    if isinstance(space, gymnasium.spaces.Dict):
        return gymnasium.spaces.Dict({key: _without_images(part) for key, part in space.items()})
    if isinstance(space, gymnasium.spaces.Tuple):
        return gymnasium.spaces.Tuple(map(_without_images, space))
    return gymnasium.Space() if _is_image(space) else space


def _with_images(space: gymnasium.Space, stored: Any) -> Any:
    """Decodes the images that are stored as JPEG. The others have a number for each entry."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _with_images(space[key], part) for key, part in stored.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_with_images, space, stored))
    if not _is_image(space):
        return stored
    if isinstance(stored, list) and isinstance(stored[0], list):  # Arrow flattens each frame.
        return np.array(stored, np.uint8).reshape(-1, *space.shape or ())
    if np.ndim(stored[0]) > 1:
        return stored
    from PIL import Image

    return np.array([Image.open(io.BytesIO(frame)) for frame in stored])


def _rows(episode: dict[str, Any], spaces: Spaces) -> Trajectory:
    """An episode that has not terminated is truncated, whatever its flags say."""
    observation = conform_batch(spaces.observation, episode["observations"], "observation")
    columns = {"action": spaces.action, "reward": REWARD, "termination": FLAG}
    steps = tuple(conform_batch(spec, episode[f"{name}s"], name) for name, spec in columns.items())
    count = len(steps[1])
    if {len(x) - 1 for x in nests.leaves(observation)} | {len(x) for x in nests.leaves(steps)} != {count}:
        raise EnvError(f"it has {count} rewards, so it needs as many actions and flags, and {count + 1} observations")
    action, reward, terminated = nests.map_leaves(lambda x: np.concatenate([x, np.zeros_like(x[:1])]), steps)
    kinds = np.array([FIRST, *[MID] * count], np.int32)
    rows = with_boundary(Trajectory(kinds, observation, action, (), kinds, reward, (~terminated).astype(np.float32)))
    return rows._replace(action=nests.take(as_sampled(spaces.action, nests.take(rows, None)), 0))
