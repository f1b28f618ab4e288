"""Windows on disk, as TFRecord files that stock TF-Agents can read. `docs/offline.md` describes the format."""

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
from distrl.core.tf_formats import as_record, decode_example, encode_example, encode_spec, read_record
from distrl.core.types import STATE, Trajectory
from distrl.replay.hindsight import NOTE
from distrl.replay.signatures import Field, read_fields

FORMAT = 1
LENGTH = 64  # Steps in a window that a role records.

# TF-Agents cannot encode these.
_STAND_INS = {"bool": np.uint8, "uint32": np.int64, "uint64": np.int64}
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def without_state(row: Trajectory) -> Trajectory:
    """A recurrent state is large, and means nothing to other weights. A note for hindsight is no array."""
    if not isinstance(row.policy_info, dict):
        return row
    return row._replace(policy_info={name: part for name, part in row.policy_info.items() if name not in (STATE, NOTE)})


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
    offsets: list[int]  # Of its windows.
    fields: dict[str, Field]  # By path.
    spaces: Spaces | None  # None if it was not recorded by a role.

    def window(self, index: int) -> dict[str, np.ndarray]:
        """`[steps + 1, ...]` by path, without TensorFlow."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offsets[index])
                flat = decode_example(read_record(file), {path: field.dtype for path, field in self.fields.items()})
            return {path: flat[path].reshape(field.shape or ()) for path, field in self.fields.items()}
        except (OSError, ValueError, LookupError) as error:
            raise ConfigError(f"{self.path} is damaged ({error}). Move it away.") from None


def find_recordings(path: Path) -> list[Recording]:
    """The file at `path`, or those at any depth below it, in the order of their names."""
    paths = [path] if path.is_file() else sorted(path.rglob("*.tfrecord"))
    offsets = {file: _whole_records(file) for file in paths if Path(f"{file}.json").exists()}
    if not any(offsets.values()):
        raise ConfigError(
            f"There is no recording at {path}. Name a .tfrecord file that has its .json and .spec files beside it, or "
            "a folder of them. A run writes them to <root_dir>/recordings if Experiment.record is set."
        )
    return [_describe(file, found) for file, found in offsets.items() if found]


def load_recording(path: str | os.PathLike[str]) -> Any:
    """Returns a `tf.data.Dataset` of TF-Agents `Trajectory` windows, each of `[steps + 1]` rows, file after file.

    Args:
        path: A `.tfrecord` file, or a folder with such files at any depth. One whose writer was killed, or is still
            at work, is read up to its last whole record.
    """
    first, *others = recordings = find_recordings(Path(path))
    for other in others:
        ours, theirs = first.fields, other.fields
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ConfigError(f"{first.path} and {other.path} differ in {', '.join(names)}. Load them one by one.")
    spec = import_tf_agents("utils.example_encoding_dataset").parse_encoded_spec_from_file(f"{first.path}.spec")
    sizes = [str(file.path) for file in recordings], np.array([len(file.offsets) for file in recordings], np.int64)
    records = tf.data.Dataset.from_tensor_slices(sizes).flat_map(
        lambda x, count: tf.data.TFRecordDataset(x).take(count)
    )
    windows = records.map(import_tf_agents("utils.example_encoding").get_example_decoder(Trajectory(*spec)))
    stock = import_tf_agents("trajectories.trajectory").Trajectory
    return windows.map(lambda window: stock(*window))


def _describe(path: Path, offsets: list[int]) -> Recording:
    try:
        manifest = json.loads(Path(f"{path}.json").read_text())
        if manifest["format"] > FORMAT:
            raise ConfigError(f"{path} has format {manifest['format']}, from a newer distrl. Upgrade distrl.")
        with Path(f"{path}.spec").open("rb") as file:
            fields = read_fields(read_record(file))
        return Recording(path, offsets, fields, Spaces.from_json(manifest["spaces"]) if manifest["spaces"] else None)
    except RunError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"The .json or .spec file of {path} is missing or damaged ({error}). Restore it, or move the file away."
        ) from None


def _whole_records(path: Path) -> list[int]:
    """TensorFlow raises the same error for a torn end, which is harmless, as for damage, which must not be hidden."""
    size, ends = path.stat().st_size, [0]
    with path.open("rb", buffering=0) as file:
        while ends[-1] <= size:
            file.seek(ends[-1])
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            ends.append(ends[-1] + length + _LENGTH_BYTES + 2 * _CHECKSUM_BYTES)
    return ends[:-2]
