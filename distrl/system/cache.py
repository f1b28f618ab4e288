"""Keeps results that are slow to make again, in a folder that only this user can open. A failure is only a miss."""

import contextlib
import hashlib
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from distrl.system import files

Entry = dict[str, bytes]

_MOST_ENTRIES = 256


def cached(kind: str, key: bytes, make: Callable[[], Entry]) -> Entry:
    """Returns what `make` gave for this `key` before, or else calls it. `key` must hold all that it depends on."""
    name = hashlib.sha256(key).hexdigest()
    with contextlib.suppress(Exception), zipfile.ZipFile(_private_folder(kind) / name) as archive:
        entry = {part: archive.read(part) for part in archive.namelist()}
        if archive.comment == _digest(name, entry):
            return entry
    entry = make()
    with contextlib.suppress(Exception):  # There may be no home, no room, or no user ids.
        _store(_private_folder(kind), name, entry)
    return entry


def _digest(name: str, entry: Entry) -> bytes:
    return hashlib.sha256(repr((name, entry)).encode()).hexdigest().encode()


def _private_folder(kind: str) -> Path:
    folder = files.cache_folder() / kind
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"Others can open {folder}.")
    return folder


def _store(folder: Path, name: str, entry: Entry) -> None:
    """Writes an entry, which several processes may do at once, and removes the oldest."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _digest(name, entry)
        for part, content in entry.items():
            archive.writestr(part, content)
    Path(file.name).replace(folder / name)
    for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
        path.unlink()
