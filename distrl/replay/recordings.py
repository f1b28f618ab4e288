"""Windows on disk, as TFRecord files that stock TF-Agents can read. `docs/replay.md` describes the format."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.core import files, nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.specs import Spaces
from distrl.core.tf_formats import as_record, encode_example, encode_spec
from distrl.core.types import STATE, Trajectory

FORMAT = 1
LENGTH = 64  # Steps in a window that a role records.

# TF-Agents cannot encode these.
_STAND_INS = {"bool": np.uint8, "uint32": np.int64, "uint64": np.int64}
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def without_state(row: Trajectory) -> Trajectory:
    """A recurrent state is large, and means nothing to other weights."""
    if not isinstance(row.policy_info, dict):
        return row
    return row._replace(policy_info={name: part for name, part in row.policy_info.items() if name != STATE})


class RecordingFile:
    """One new file in `folder`, made when the first window comes. Raises `OSError` if it cannot be written."""

    def __init__(self, folder: Path, name: str, spaces: Spaces | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        started = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        self.path = folder / f"{name}-{started}-{secrets.token_hex(4)}.tfrecord"
        self._manifest = {"format": FORMAT, "spaces": spaces.to_json() if spaces else None}
        self._is_described = False

    def write(self, windows: Trajectory) -> None:
        stored = nests.map_leaves(lambda x: x.astype(_STAND_INS.get(x.dtype.name, x.dtype), copy=False), windows)
        for index in range(len(stored.step_type)):
            window = nests.take(stored, index)
            # The data comes last, so that a kill never leaves any without its description.
            if not self._is_described:
                self._describe(window)
            files.append(self.path, as_record(encode_example(window)))

    def _describe(self, window: Trajectory) -> None:
        with Path(f"{self.path}.json").open("x") as file:
            json.dump(self._manifest, file)
        Path(f"{self.path}.spec").write_bytes(as_record(encode_spec(window)))
        self._is_described = True


class Recording(NamedTuple):
    """One file, as far as it was whole when it was found."""

    path: Path
    windows: int
    spec: Trajectory
    spaces: Spaces | None  # None if it was not recorded by a role.

    def dataset(self) -> Any:
        return _decoded([self])


def find_recordings(path: Path) -> list[Recording]:
    """The file at `path`, or those at any depth below it, in the order of their names."""
    paths = [path] if path.is_file() else sorted(path.rglob("*.tfrecord"))
    counts = {file: _whole_records(file) for file in paths if Path(f"{file}.json").exists()}
    if not any(counts.values()):
        raise ConfigError(
            f"There is no recording at {path}. Name a .tfrecord file that has its .json and .spec files beside it, or "
            "a folder of them. A run writes them to <root_dir>/recordings if Experiment.record is set."
        )
    return [_describe(file, count) for file, count in counts.items() if count]


def load_recording(path: str | os.PathLike[str]) -> Any:
    """Returns a `tf.data.Dataset` of TF-Agents `Trajectory` windows, each of `[steps + 1]` rows, file after file.

    Args:
        path: A `.tfrecord` file, or a folder with such files at any depth. One whose writer was killed, or is still
            at work, is read up to its last whole record.
    """
    first, *others = recordings = find_recordings(Path(path))
    for other in others:
        ours, theirs = dict(nests.named_leaves(first.spec)), dict(nests.named_leaves(other.spec))
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ConfigError(f"{first.path} and {other.path} differ in {', '.join(names)}. Load them one by one.")
    stock = import_tf_agents("trajectories.trajectory").Trajectory
    return _decoded(recordings).map(lambda window: stock(*window))


def _decoded(recordings: list[Recording]) -> Any:
    sizes = tf.data.Dataset.from_tensor_slices(
        ([str(file.path) for file in recordings], np.array([file.windows for file in recordings], np.int64))
    )
    records = sizes.flat_map(lambda path, count: tf.data.TFRecordDataset(path).take(count))
    return records.map(import_tf_agents("utils.example_encoding").get_example_decoder(recordings[0].spec))


def _describe(path: Path, windows: int) -> Recording:
    stock = import_tf_agents("utils.example_encoding_dataset")
    try:
        manifest = json.loads(Path(f"{path}.json").read_text())
        if manifest["format"] > FORMAT:
            raise ConfigError(f"{path} has format {manifest['format']}, from a newer distrl. Upgrade distrl.")
        spec = Trajectory(*stock.parse_encoded_spec_from_file(f"{path}.spec"))
        return Recording(path, windows, spec, Spaces.from_json(manifest["spaces"]) if manifest["spaces"] else None)
    except RunError:
        raise
    except (OSError, ValueError, KeyError, TypeError, StopIteration, tf.errors.OpError) as error:
        raise ConfigError(
            f"The .json or .spec file of {path} is missing or damaged ({error}). Restore it, or move the file away."
        ) from None


def _whole_records(path: Path) -> int:
    """TensorFlow raises the same error for a torn end, which is harmless, as for damage, which must not be hidden."""
    size, end, count = path.stat().st_size, 0, 0
    with path.open("rb", buffering=0) as file:
        while True:
            file.seek(end)
            end += int.from_bytes(file.read(_LENGTH_BYTES), "little") + _LENGTH_BYTES + 2 * _CHECKSUM_BYTES
            if end > size:
                return count
            count += 1
