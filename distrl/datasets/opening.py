"""Finds the dataset that a setting names."""

import re

from distrl.core.errors import ConfigError
from distrl.core.specs import Spaces
from distrl.datasets.dataset import Dataset
from distrl.datasets.minari_dataset import METADATA, MinariDataset, import_minari
from distrl.datasets.recorded import Recorded
from distrl.datasets.starts import Starts
from distrl.system.files import local_path


def open_dataset(
    name: str,
    policy: str,
    spaces: Spaces | None = None,
    setting: str = "Experiment.dataset",
    has_env: bool = True,
    starts: Starts | None = None,
) -> Dataset:
    """Of a run's recordings, it takes the policy's own if there are any. It is checked against the env."""
    try:
        dataset = _found(name, policy)
        if spaces:
            dataset.check(spaces)
            dataset.check_values(spaces, name, has_env, starts)
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from None
    return dataset


def _found(name: str, policy: str) -> Dataset:
    path = local_path(name, "It")
    if not path.exists() and re.fullmatch(r"\w[\w/-]*-v\d+", name):
        path = import_minari("storage").get_dataset_path(name)
        if not path.exists():
            raise ConfigError(f"There is no such folder, and no Minari dataset at {path}. Run: minari download {name}")
    for folder in (path, path / "data", *[path.parent] * path.is_file()):
        if (folder / METADATA).is_file() and path.suffix != ".tfrecord":
            return MinariDataset(folder)
    return Recorded(next((own for own in (path / policy, path / "recordings" / policy) if own.is_dir()), path))
