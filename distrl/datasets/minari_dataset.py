"""A Minari dataset, read through that library."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, missing_module
from distrl.core.specs import Spaces, flat_spaces
from distrl.core.types import FIRST, MID, Trajectory
from distrl.datasets.dataset import Dataset, check_same, shapes_of
from distrl.envs.spaces import FLAG, REWARD, EnvError, conform_batch, to_spaces
from distrl.replay.packer import sealed
from distrl.replay.signatures import as_sampled

METADATA = "metadata.json"
_BYTES_ADVICE = " Minari 0.5.3 garbles a uint8 field that is no image as it writes it, so write that as int16."


def import_minari(module: str) -> Any:
    try:
        return importlib.import_module(f"minari.{module}")
    except ImportError as error:
        raise missing_module("A Minari dataset", error) from None


class MinariDataset(Dataset):
    spaces: Spaces

    def __init__(self, folder: Path) -> None:
        """`folder` has the metadata."""
        self._folder, kind = folder, import_minari("dataset.minari_storage").MinariStorage
        with self._reading():
            # Minari's own dataset class refuses the files of any later release, and those need NumPy 2.
            self._storage = kind.read(folder)
            self.size = self._storage.total_episodes
        self.spaces = to_spaces(self._storage.observation_space, self._storage.action_space)

    def check(self, spaces: Spaces) -> None:
        """The bounds and dtypes of observations may differ, as they do between an env's releases."""

        def described(one: Spaces) -> dict[str, str]:
            action = flat_spaces(Spaces((), one.action))
            return shapes_of(one) | {path: x for path, x in action.items() if not path.endswith("/dtype")}

        check_same(self._folder, described(spaces), described(self.spaces), "in the dataset")

    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        with self._reading():
            for episode in self._storage.get_episodes(indices):
                try:
                    if len(episode["rewards"]):
                        yield _rows(episode, spaces)
                except EnvError as error:
                    problem = str(error).replace("The env's", "its").partition(" Nothing from")[0].rstrip(".")
                    has_bytes = any(spec.dtype == np.uint8 for spec in nests.leaves(self.spaces.observation))
                    fix = "Mend or remove it." + _BYTES_ADVICE * has_bytes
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
    rows = sealed(Trajectory(kinds, observation, action, (), kinds, reward, (~terminated).astype(np.float32)))
    return rows._replace(action=nests.take(as_sampled(spaces.action, nests.take(rows, None)), 0))
