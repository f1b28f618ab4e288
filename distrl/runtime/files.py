"""Files that survive a crash at any moment, and the layout of a run's folder."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from distrl.core.errors import ConfigError

SUMMARY_FORMAT = 1


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all. If writing fails, the old one stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_summary(root: Path, summary: dict[str, Any]) -> None:
    write_text(root / "summary.json", json.dumps({"format": SUMMARY_FORMAT, **summary}, indent=2) + "\n")


@contextlib.contextmanager
def exclusive(folder: Path, user: str) -> Iterator[None]:
    """Makes `folder` and keeps other processes out of it. The kernel frees the lock however this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another --root_dir.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another {user} is using {folder}. Stop it, or choose another --root_dir.") from None
        yield
