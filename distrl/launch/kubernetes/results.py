"""Unpacks the copies of a run's volumes, and merges them into one folder that is an ordinary `--root_dir`."""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, cast

from distrl.core.errors import ConfigError, RunError
from distrl.saving import records
from distrl.system import files

_END_BYTES = 2 * tarfile.BLOCKSIZE  # The zeros that close an archive.
_RECORD = ".fetched.json"  # Which run, and which files. Those alone are a later fetch's to replace.
_STAGING = ".fetching-"
_LOGS = ("train/metrics.jsonl", records.STARTS_FILE)


class BrokenArchive(RunError):
    """The stream ended early, or is no archive."""


class _CountingReader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.count += len(data)
        return data


def _path_inside(folder: Path, name: str) -> Path:
    """Returns `folder / name`, and refuses a name that leads out of `folder`."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise RunError(f"The name {name!r} leads out of the run's folder, so nothing was fetched.")
    return folder / path


def unpack(stream: IO[bytes], folder: Path) -> list[str]:
    """Unpacks a pod's tar stream, and returns the names of the entries that it has left out.

    The user's env has run in that pod, so nothing is trusted: only folders and plain files are made, with this
    user's own modes.
    """
    counted = _CountingReader(stream)
    try:
        with tarfile.open(fileobj=cast("IO[bytes]", counted), mode="r|") as archive:
            left_out = [member.name for member in archive if not _unpack_one(archive, member, folder)]
            end = archive.offset + _END_BYTES
    except tarfile.TarError as error:
        raise BrokenArchive(f"the archive is broken ({error}).") from None
    while counted.read(tarfile.RECORDSIZE):
        pass
    # tarfile takes a stream that is cut between two files for a whole one.
    if counted.count < end:
        raise BrokenArchive("the archive was cut short.")
    return left_out


def _unpack_one(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> bool:
    """Writes a folder or a plain file, and returns False for any other entry."""
    path = _path_inside(folder, member.name)
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
        return True
    content = archive.extractfile(member) if member.isfile() else None
    if content is None:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    with contextlib.suppress(OverflowError, ValueError):
        os.utime(path, (member.mtime, member.mtime))
    return True


class Destination:
    """The folder that a run is fetched to. It must be empty, or hold an earlier fetch of the same run."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder = folder
        self._run = run
        self._earlier = self._read_record()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a temporary folder inside, so that files can be moved. A fetch that fails changes nothing else."""
        is_new = not self._folder.exists()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=self._folder) as staging:
                yield Path(staging)
        except OSError as error:
            raise RunError(f"Cannot write to {self._folder}: {error}. Make room, or choose another --out.") from None
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    self._folder.rmdir()

    def take(self, merged: Path) -> None:
        """Replaces the files of the last fetch. A checkpoint that the cluster has dropped could pass for the newest."""
        names = _files_in(merged)
        self._write_record([*self._earlier, *names])
        for name in self._earlier:
            _path_inside(self._folder, name).unlink(missing_ok=True)
        _move_files(merged, self._folder)
        self._write_record(names)

    def _read_record(self) -> list[str]:
        """Returns the files of the last fetch."""
        way_out = "Choose a new folder for --out, or remove this one."
        try:
            if not self._folder.exists() or all(path.name.startswith(_STAGING) for path in self._folder.iterdir()):
                return []
            fetched = json.loads((self._folder / _RECORD).read_bytes())
            run, names = fetched["run"], fetched["files"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{self._folder} is neither an empty folder nor an earlier fetch. {way_out}") from None
        if run != self._run:
            raise ConfigError(f"{self._folder} has the results of the run {run}, not of {self._run}. {way_out}")
        return list(names)

    def _write_record(self, names: Sequence[str]) -> None:
        files.write_text(self._folder / _RECORD, json.dumps({"run": self._run, "files": names}))


def merge(parts: Sequence[Path], merged: Path) -> None:
    """Moves each volume's files into `merged`. Learners share some names, whose contents are put together."""
    learners = [part for part in parts if part.name.startswith("train")]
    logs = {name: parts[0].with_name(Path(name).name) for name in _LOGS}
    for name, joined in logs.items():
        with joined.open("wb") as file:
            for learner in learners:
                file.writelines(_whole_lines(learner / name))
    summaries = [learner / "summary.json" for learner in learners]
    ended = [json.loads(path.read_bytes()) for path in summaries if path.is_file()]
    for part in parts:
        _move_files(part, merged)
    for name, joined in logs.items():
        if (merged / name).is_file():
            shutil.move(joined, merged / name)
    if len(learners) > 1:
        (merged / "summary.json").unlink(missing_ok=True)
        if len(ended) == len(learners):
            trained = sorted(policy for one in ended for policy in one["policies"])
            records.add_results(merged, {}, trained, has_eval="return_of" not in ended[0])


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Yields a file's complete lines. A learner that still runs may be halfway through one."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _move_files(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in sorted(source.rglob("*")):
        moved = target / path.relative_to(source)
        if path.is_dir():
            moved.mkdir(exist_ok=True)
        elif moved != target / _RECORD:
            path.replace(moved)
