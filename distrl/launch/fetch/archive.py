"""Unpacks a pod's tar stream. The user's env has run in that pod, so nothing in the stream is trusted."""

import contextlib
import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO, cast

from distrl.core.errors import RunError

_END_BYTES = 2 * tarfile.BLOCKSIZE  # The zeros that close an archive.


class BrokenArchive(RunError):
    """The stream ended early, or is no archive."""


class _Counted:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.count += len(data)
        return data


def inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise RunError(f"The name {name!r} leads out of the run's folder, so nothing was fetched.")
    return folder / path


def unpack(stream: IO[bytes], folder: Path) -> list[str]:
    """Makes only folders and plain files, with this user's own modes. Returns the names of the other entries."""
    counted = _Counted(stream)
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
    path = inside(folder, member.name)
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
