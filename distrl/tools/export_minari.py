"""Writes recordings out as a Minari dataset."""

import collections
import dataclasses
import importlib.metadata
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from distrl.backends.numpy_ops import NumpyOps
from distrl.core import nests
from distrl.core.algorithm import to_env
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import LAST, Trajectory
from distrl.datasets.minari_dataset import import_minari
from distrl.datasets.opening import RecordedDataset, window_of
from distrl.envs.spaces import to_gymnasium
from distrl.replay.recordings import Recording


def write_minari(source: Path, out: Path) -> tuple[int, int]:
    """Writes the dataset `out`, whole or not at all, and returns its numbers of episodes and steps."""
    if not re.fullmatch(r"[\w-]+-v\d+", out.name):
        raise ConfigError(f"Minari needs a name with a version, such as pendulum-v0, and --out ends in {out.name!r}.")
    recorded = RecordedDataset(source)
    spaces = recorded.spaces
    if not spaces:
        raise ConfigError(f"{source} does not say what its spaces are. Export what Experiment.record has written.")
    recorded.check(spaces)
    storage_class = import_minari("dataset.minari_storage").MinariStorage
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "dataset")
        folder.mkdir()
        storage = storage_class.new(folder / "data", _space(spaces.observation), _space(spaces.action))
        storage.update_metadata({"dataset_id": out.name, "minari_version": importlib.metadata.version("minari")})
        storage.update_episodes(
            _buffer(rows, spaces) for file in recorded.recordings for rows in episodes(file, spaces)
        )
        counts = storage.total_episodes, storage.total_steps
        folder.rename(out)
    return counts


def episodes(recording: Recording, spaces: Spaces) -> Iterator[Trajectory]:
    """Yields the episodes of a recording, and then the unfinished ones.

    The windows of several envs alternate in a file. Each begins with the row that its predecessor ended with, which
    is how they are joined.
    """
    waiting: dict[bytes, collections.deque[list[Trajectory]]] = collections.defaultdict(collections.deque)
    for index in range(len(recording.offsets)):
        rows = window_of(recording, index, spaces)
        last = len(rows.step_type) - 1
        parts = []  # The earlier pieces of the episode that this window continues.
        start = 0
        if (key := _key(rows, 0)) in waiting:
            parts = waiting[key].popleft()
            start = 1
            if not waiting[key]:
                del waiting[key]
        for end in np.flatnonzero(rows.step_type == LAST):
            if parts or end > start:
                yield nests.concatenate([*parts, nests.take(rows, slice(start, end + 1))])
            parts = []
            start = end + 1
        if start <= last:
            waiting[_key(rows, last)].append([*parts, nests.take(rows, slice(start, None))])
    unfinished = (nests.concatenate(parts) for alike in waiting.values() for parts in alike)
    yield from (rows for rows in unfinished if len(rows.step_type) > 1)


def _key(rows: Trajectory, row: int) -> bytes:
    """Returns the bytes of one row."""
    return b"".join(leaf[row].tobytes() for leaf in nests.leaves(rows))


def _buffer(rows: Trajectory, spaces: Spaces) -> Any:
    """Returns an episode as Minari's `EpisodeBuffer`."""

    def stored(specs: Nest, values: Nest) -> Nest:
        return nests.map_leaves(lambda spec, leaf: leaf.astype(_dtype(spec)), specs, values)

    steps = nests.take(rows, slice(-1))
    terminations = steps.discount == 0
    truncations = np.zeros_like(terminations)
    truncations[-1] = not terminations[-1]
    return import_minari("data_collector").EpisodeBuffer(
        observations=stored(spaces.observation, rows.observation),
        actions=stored(spaces.action, to_env(NumpyOps(), spaces.action, steps.action)),
        rewards=steps.reward,
        terminations=terminations,
        truncations=truncations,
        infos={},
    )


def _dtype(spec: Spec) -> np.dtype:
    """Returns the dtype to store a field in. Minari stores every `uint8` field as a JPEG, so those become `int16`."""
    return np.dtype(np.int16) if spec.dtype == np.uint8 else spec.dtype


def _space(spec: Nest) -> gymnasium.Space:
    """Returns the gymnasium space that a nest of specs is stored as."""
    return to_gymnasium(nests.map_leaves(lambda leaf: dataclasses.replace(leaf, dtype=_dtype(leaf)), spec))
