"""Writes and reads recordings: windows on disk, as TFRecord files that stock TF-Agents can read.

`docs/offline.md` describes the format.
"""

import collections
import contextlib
import json
import os
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.protos import as_record, decode_example, encode_example, encode_spec, read_record, scan_records
from distrl.core.specs import Spaces
from distrl.core.types import STATE, Lanes, Trajectory
from distrl.replay.items import Field, read_fields
from distrl.replay.observers import Observer
from distrl.replay.windows import NOTE, PackedCutter
from distrl.system import files

FORMAT = 1
LENGTH = 64  # Steps in a window that a role records.
# An open file's count of windows is renewed so often, and whenever it has doubled.
_COUNT_SECONDS = 10.0
_FIRST_COUNT = 16

# TF-Agents cannot encode these dtypes, so others are stored in their place.
_STAND_INS = {"bool": np.uint8, "uint32": np.int64, "uint64": np.int64}
_OUR_NAME = re.compile(r".*-\d{8}T\d{6}-[0-9a-f]{8}\.tfrecord")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def _without_state(row: Trajectory) -> Trajectory:
    """Returns the row without its recurrent state, which means nothing to other weights, and hindsight's note."""
    if not isinstance(row.policy_info, dict):
        return row
    return row._replace(policy_info={name: part for name, part in row.policy_info.items() if name not in (STATE, NOTE)})


class RecordingFile:
    """Writes windows to one new file in `folder`, which is made when the first one comes.

    Its methods raise `OSError` if it cannot be written. The windows then wait in memory for the next call.
    """

    def __init__(self, folder: Path, name: str, spaces: Spaces | None = None) -> None:
        started = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        self.path = folder / f"{name}-{started}-{secrets.token_hex(4)}.tfrecord"
        self.waiting: collections.deque[bytes] = collections.deque()
        self._spaces = spaces
        self._spec = b""
        self._written = 0
        self._counted = 0
        self._counted_at = time.monotonic()

    def write(self, windows: Trajectory) -> None:
        """Appends `windows [B, L+1, ...]` to the file."""
        stored = nests.map_leaves(lambda x: x.astype(_STAND_INS.get(x.dtype.name, x.dtype), copy=False), windows)
        for index in range(len(stored.step_type)):
            window = nests.take(stored, index)
            self._spec = self._spec or as_record(encode_spec(window))
            self.waiting.append(as_record(encode_example(window)))
        self._write_waiting()
        has_doubled = self._written >= max(2 * self._counted, _FIRST_COUNT)
        if has_doubled or time.monotonic() > self._counted_at + _COUNT_SECONDS:
            with contextlib.suppress(OSError):  # The earlier count is still true.
                self._count()

    def close(self) -> None:
        self._write_waiting()
        self._count()

    def _count(self) -> None:
        """Notes how many windows are on the disk, so that a reader can tell if the file was cut short later."""
        self._counted = self._written
        self._counted_at = time.monotonic()
        if self._written:
            files.sync(self.path)
            _write_manifest(self.path, self._spaces, self._written)

    def _write_waiting(self) -> None:
        # The data comes last, so that a kill never leaves any without its description.
        if self.waiting and not self._written:
            _write_manifest(self.path, self._spaces, 0)
            with files.replacing(Path(f"{self.path}.spec")) as file:
                file.write(self._spec)
        while self.waiting:
            files.append(self.path, self.waiting[0])
            self.waiting.popleft()
            self._written += 1


class RecordingObserver(Observer):
    """Writes packed windows of `sequence_length` steps to a new TFRecord file, each as soon as it is complete.

    Args:
        folder: Where the file goes. Earlier recordings there are kept.
        sequence_length: Steps in a window, which has `sequence_length + 1` rows.
    """

    def __init__(self, folder: str | os.PathLike[str] | RecordingFile, sequence_length: int = LENGTH) -> None:
        cutter = PackedCutter(sequence_length)
        if not isinstance(folder, RecordingFile):
            folder = RecordingFile(files.local_path(folder, "folder"), "recording")
            folder.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = folder
        super().__init__(cutter, folder.write)

    def __call__(self, trajectory: Any) -> None:
        super().__call__(_without_state(trajectory))

    def add_lanes(self, row: Trajectory, lanes: Lanes) -> None:
        super().add_lanes(_without_state(row), lanes)

    def close(self, time_step: Any = None) -> None:
        """Ends the episodes as `end_episodes` does, and takes no more rows. After an `OSError`, call it again."""
        if not self._is_closed:
            self._is_closed = True
            self.end_episodes(time_step)
        self._file.close()


class Recording(NamedTuple):
    """One file of windows, as far as it was whole when it was found."""

    path: Path
    offsets: list[int]  # Of its windows.
    fields: dict[str, Field]  # By path.
    spaces: Spaces | None  # None if it was not recorded by a role.

    def window(self, index: int) -> dict[str, np.ndarray]:
        """Reads one window, `[steps + 1, ...]` by path, without TensorFlow."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offsets[index])
                flat = decode_example(read_record(file), {path: field.dtype for path, field in self.fields.items()})
            return {path: flat[path].reshape(field.shape or ()) for path, field in self.fields.items()}
        except (OSError, ValueError, LookupError) as error:
            raise _damaged(self.path, f"has a damaged window ({error})") from None


def find_recordings(path: Path) -> list[Recording]:
    """Returns the file at `path`, or those at any depth below it, in the order of their names. It checks each one."""
    recordings = [found for file in _files(path) if (found := _checked(file))]
    if not recordings:
        raise ConfigError(
            f"There is no recording at {path}. Name a .tfrecord file that has its .json and .spec files beside it, or "
            "a folder of them. A run writes them to <root_dir>/recordings if Experiment.record is set."
        )
    return recordings


def load_recording(path: str | os.PathLike[str]) -> Any:
    """Returns a `tf.data.Dataset` of TF-Agents `Trajectory` windows, each of `[steps + 1]` rows, file after file.

    Args:
        path: A `.tfrecord` file, or a folder with such files at any depth. One whose writer was killed, or is still
            at work, is read up to its last whole record. A damaged or incomplete one raises `ConfigError`.
    """
    first, *others = recordings = find_recordings(files.local_path(path, "path"))
    for other in others:
        ours, theirs = first.fields, other.fields
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ConfigError(f"{first.path} and {other.path} differ in {', '.join(names)}. Load them one by one.")
    spec = import_tf_agents("utils.example_encoding_dataset").parse_encoded_spec_from_file(f"{first.path}.spec")
    paths = [str(file.path) for file in recordings]
    counts = np.array([len(file.offsets) for file in recordings], np.int64)
    sources = tf.data.Dataset.from_tensor_slices((paths, counts))
    records = sources.flat_map(lambda path, count: tf.data.TFRecordDataset(path).take(count))
    windows = records.map(import_tf_agents("utils.example_encoding").get_example_decoder(Trajectory(*spec)))
    stock = import_tf_agents("trajectories.trajectory").Trajectory
    return windows.map(lambda window: stock(*window))


def copy_intact(source: Path, out: Path) -> Iterator[tuple[Path, int]]:
    """Writes the intact windows of the recordings at `source` below `out`. Yields each file, and how many it kept."""
    paths = _files(source)
    for path in paths:
        try:
            spaces = _read_manifest(path)[0]
        except _UNREADABLE:
            spaces = None
        offsets = [at for at in scan_records(path) if at is not None] if path.exists() else []
        target = out / path.relative_to(source.parent if source.is_file() else source)
        neighbours = [other for other in paths if other.parent == path.parent]
        spec = _fitting_spec(path, offsets, [path, *neighbours])
        if spec:
            with path.open("rb") as damaged, files.replacing(target) as copy:
                for offset in offsets:
                    damaged.seek(offset)
                    copy.write(as_record(read_record(damaged)))
            Path(f"{target}.spec").write_bytes(spec)
            _write_manifest(target, spaces, len(offsets))
        yield path, len(offsets) if spec else 0


def _fitting_spec(path: Path, offsets: list[int], candidates: list[Path]) -> bytes | None:
    """Returns the first of the candidates' .spec files with which the file's windows can be read."""
    for candidate in candidates:
        with contextlib.suppress(*_UNREADABLE):
            Recording(path, offsets, _read_spec(candidate), None).window(0)
            return Path(f"{candidate}.spec").read_bytes()
    return None


def _files(path: Path) -> list[Path]:
    """Returns the data files, even lost ones whose .json or .spec is left. Other programs' files are left out."""
    if path.is_file():
        return [path] if path.suffix not in (".json", ".spec") else []
    described = {file.with_suffix("") for file in path.rglob("*.tfrecord.json")}
    others = [*path.rglob("*.tfrecord"), *(file.with_suffix("") for file in path.rglob("*.tfrecord.spec"))]
    return sorted(described | {file for file in others if _OUR_NAME.fullmatch(file.name)})


def _checked(path: Path) -> Recording | None:
    """Returns the recording at `path`, or None if it has no window yet. Raises `ConfigError` if it is damaged."""
    try:
        spaces, promised = _read_manifest(path)  # First, since the writer may close the file meanwhile.
        scanned = list(scan_records(path)) if path.exists() else []
        fields = _read_spec(path) if scanned else {}
    except RunError:
        raise
    except _UNREADABLE as error:
        raise _damaged(path, f"cannot be read with the .json and .spec files beside it ({error})") from None
    offsets = [at for at in scanned if at is not None]
    if None in scanned[: len(offsets)] or (None in scanned and not _ends_in_zeros(path)):
        raise _damaged(path, f"is damaged after {scanned.index(None):,} windows")
    if len(offsets) < promised:
        raise _damaged(path, f"has {len(offsets):,} of the {promised:,} windows that were written to it")
    return Recording(path, offsets, fields, spaces) if offsets else None


def _ends_in_zeros(path: Path) -> bool:
    """Returns whether the last checksum is zeros, which is how a power cut leaves what had not reached the disk."""
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return not any(file.read(4))


def _damaged(path: Path, problem: str) -> ConfigError:
    return ConfigError(
        f"The recording {path} {problem}. Restore it, or copy what is intact: "
        f"distrl export --format=recording --root_dir={path.parent} --out=NEW_FOLDER"
    )


def _read_spec(path: Path) -> dict[str, Field]:
    with Path(f"{path}.spec").open("rb") as file:
        return read_fields(read_record(file))


def _write_manifest(path: Path, spaces: Spaces | None, windows: int) -> None:
    manifest = {"format": FORMAT, "spaces": spaces.to_json() if spaces else None, "windows": windows}
    files.write_text(Path(f"{path}.json"), json.dumps(manifest | {"crc32": _checksum(manifest)}))


def _read_manifest(path: Path) -> tuple[Spaces | None, int]:
    """Returns the spaces, and how many windows the file has at least."""
    manifest = json.loads(Path(f"{path}.json").read_text())
    is_checked = len(manifest) > 2  # The first releases wrote the format and the spaces alone.
    if manifest["format"] > FORMAT:
        raise ConfigError(f"{path} has format {manifest['format']}, from a newer distrl. Upgrade distrl.")
    if is_checked and manifest.pop("crc32") != _checksum(manifest):
        raise ValueError("the .json has a wrong checksum")
    return Spaces.from_json(manifest["spaces"]) if manifest["spaces"] else None, manifest.get("windows", 0)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
