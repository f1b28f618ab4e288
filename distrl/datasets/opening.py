"""Opens the dataset that a setting names. Recordings are read here, and the other kinds in modules of their own."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec, flat_spaces
from distrl.core.types import LAST, Trajectory
from distrl.datasets.dataset import Dataset, check_same, other_spaces, shapes_of
from distrl.datasets.minari_dataset import METADATA, MinariDataset, import_minari
from distrl.datasets.tabular import SUFFIXES, import_dataset
from distrl.datasets.units import Starts
from distrl.envs.spaces import EnvError, conform_batch
from distrl.replay.items import as_sampled
from distrl.replay.recordings import Recording, find_recordings
from distrl.replay.windows import with_boundary
from distrl.system.files import local_path


def open_dataset(
    name: str,
    policy: str,
    spaces: Spaces | None = None,
    setting: str = "Experiment.dataset",
    has_env: bool = True,
    starts: Starts | None = None,
    columns: dict[str, Any] | None = None,
    needs_rewards: bool = True,
    check_units: bool = True,
) -> Dataset:
    """Opens a dataset, and checks it against the env. Of a run's recordings, it takes the policy's own, if any.

    The last three arguments are `Experiment.dataset_options`.
    """
    with about_setting(setting):
        if paths := _tables_at(local_path(name, "It")):
            dataset: Dataset = import_dataset().TableDataset.of_files(paths, columns, needs_rewards)
        else:
            dataset = _found(name, policy)
        if spaces:
            dataset.check(spaces)
            dataset.check_values(spaces, name, has_env, starts, check_units)
    return dataset


def check_tables(experiment: Experiment) -> None:
    """Reads all of a run's tables, so that a launcher can name a fault in one before it starts any role."""
    for field in ("dataset", "prefill"):
        setting = f"Experiment.{field}"
        if (name := getattr(experiment, field)) and _tables_at(local_path(name, setting)):
            open_dataset(name, "", setting=setting, **experiment.dataset_options)


@contextlib.contextmanager
def about_setting(setting: str) -> Iterator[None]:
    """Puts the name of a setting before the message of a `ConfigError` that the block raises."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from None


def _tables_at(path: Path) -> list[Path]:
    """Returns the table at `path`, or those at any depth below it, unless that is a dataset of another kind."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES else []
    # Hidden files, and the locks of spreadsheet programs, are no tables.
    found = [one for one in path.rglob("*") if not any(part[0] in ".~" for part in one.relative_to(path).parts)]
    is_minari = any(one.name == METADATA and b'"total_episodes"' in one.read_bytes() for one in found)
    if is_minari or any(one.name == "config.gin" or ".tfrecord" in one.suffixes for one in found):
        return []
    return sorted(one for one in found if one.suffix.lower() in SUFFIXES and one.is_file())


def _found(name: str, policy: str) -> Dataset:
    """Returns the recordings or the Minari dataset at a path, or with a Minari id."""
    path = local_path(name, "It")
    if not path.exists() and re.fullmatch(r"\w[\w/-]*-v\d+", name):
        path = import_minari("storage").get_dataset_path(name)
        if not path.exists():
            raise ConfigError(f"There is no such folder, and no Minari dataset at {path}. Run: minari download {name}")
    for folder in (path, path / "data", *[path.parent] * path.is_file()):
        if (folder / METADATA).is_file() and path.suffix != ".tfrecord":
            return MinariDataset(folder)
    if path.is_file() and ".tfrecord" not in path.suffixes and not Path(f"{path}.spec").exists():
        raise ConfigError(f"{path} is of a kind that distrl does not read. Save it as one of {', '.join(SUFFIXES)}.")
    return RecordedDataset(next((own for own in (path / policy, path / "recordings" / policy) if own.is_dir()), path))


class RecordedDataset(Dataset):
    """distrl's own recordings. Each piece is a window."""

    def __init__(self, path: Path) -> None:
        self.recordings = find_recordings(path)
        self._ends = np.cumsum([len(recording.offsets) for recording in self.recordings])
        self.size = int(self._ends[-1])
        self.spaces = next((recording.spaces for recording in self.recordings if recording.spaces), None)

    def check(self, spaces: Spaces) -> None:
        for recording in self.recordings:
            stored = {path: x for path, x in recording.fields.items() if path.startswith(("observation", "action"))}
            ours, theirs = (
                shapes_of(spaces),
                {f"the shape of {path}": str((x.shape or ())[1:]) for path, x in stored.items()},
            )
            if recording.spaces:
                ours, theirs = ours | flat_spaces(spaces), theirs | flat_spaces(recording.spaces)
            check_same(recording.path, ours, theirs, "in the recording")

    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        """Yields the windows. A window's last row is the next one's first, so here it is only a boundary."""
        for index, place in zip(indices, np.searchsorted(self._ends, indices, "right"), strict=True):
            yield with_boundary(window_of(self.recordings[place], index - self._ends[place], spaces))

    def logged(self, indices: Sequence[int], spaces: Spaces) -> Iterator[tuple[Nest, Nest, np.ndarray]]:
        """Yields what lone observers recorded. distrl's roles always record in the env's units."""
        for index, place in zip(indices, np.searchsorted(self._ends, indices, "right"), strict=True):
            recording = self.recordings[place]
            if _is_by_distrl(recording):
                continue
            rows = _stored_rows(recording, index - self._ends[place], spaces)
            steps = np.flatnonzero(rows.step_type[:-1] != LAST)
            if not len(steps):
                continue
            observation, action = nests.take((rows.observation, rows.action), steps)
            try:
                conform_batch(spaces.observation, observation, "observation")
            except EnvError as error:
                raise other_spaces(recording.path, error.about("its").rstrip(".")) from None
            yield observation, action, rows.reward[steps]


def _is_by_distrl(recording: Recording) -> bool:
    return bool(recording.spaces) or "policy_info/version" in recording.fields  # Only its actors stamp a version.


def _stored_rows(recording: Recording, index: int, spaces: Spaces) -> Trajectory:
    """Returns one window as its file has it."""
    arrays = recording.window(index)
    form = Trajectory(*[None] * len(Trajectory._fields))._replace(  # type: ignore[arg-type]
        observation=spaces.observation, action=spaces.action, policy_info=()
    )
    rows: Trajectory = nests.unflatten(form, [arrays[path] for path, _ in nests.named_leaves(form)])
    return rows


def window_of(recording: Recording, index: int, spaces: Spaces) -> Trajectory:
    """Returns one window as the data contract has it."""

    def clipped(spec: Spec, leaf: np.ndarray) -> np.ndarray:
        return leaf if spec.categorical else spec.clip_unit(leaf)  # The env saw that, and a learner should too.

    rows = _stored_rows(recording, index, spaces)
    # A recording's observations may have dtypes that stand in for the real ones.
    observation = nests.map_leaves(lambda spec, x: x.astype(spec.stored_dtype), spaces.observation, rows.observation)
    if _is_by_distrl(recording):
        return rows._replace(observation=observation, action=nests.map_leaves(clipped, spaces.action, rows.action))
    try:  # An observer on its own records the env's actions.
        action = nests.take(as_sampled(spaces.action, nests.take(rows, None)), 0)
    except ConfigError as error:
        raise other_spaces(recording.path, str(error)) from None
    return rows._replace(observation=observation, action=action)
