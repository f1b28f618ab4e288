"""Finds and locks a run's folder, and writes files that survive a crash at any moment."""

import contextlib
import ctypes
import errno
import functools
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from distrl.core.errors import ConfigError

_TURN_SECONDS = 3.0
_EXCLUSIVE_AT_ONCE = 6  # LOCK_EX | LOCK_NB, from sys/file.h.


def local_path(given: str | os.PathLike[str], name: str) -> Path:
    """Returns the user's value of the flag or setting `name` as a path, with `~` expanded. It refuses a URL."""
    # A Path has already reduced the two slashes of a URL to one.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(given)):
        raise ConfigError(
            f"{name} is {os.fspath(given)!r}, which is a URL, and distrl uses local paths only. "
            "Mount the storage as a folder, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's own raises for an unknown user.


def cache_folder() -> Path:
    """Returns the folder for what distrl can build again, which is this user's own."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "distrl"


def root_dir(given: str | os.PathLike[str] | None, gin_files: Sequence[str]) -> Path:
    """Returns a run's folder: the one that was given, or else `runs/<name of the last gin file>`."""
    if given:
        return local_path(given, "--root_dir")
    return Path("runs") / (Path(gin_files[-1]).stem if gin_files else "run")


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk. Windows can do that only for a file that is open for writing."""
    if sys.platform == "win32":
        return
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


def clear_partial(folder: Path) -> None:
    """Deletes what `replacing` left in a process that was killed. Nobody else may be writing in `folder`."""
    for path in folder.glob(".*.partial"):
        path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces a file with `data`, whole or not at all."""
    with replacing(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    """Replaces a file with `text`, whole or not at all."""
    write_bytes(path, text.encode())


def append(path: Path, data: bytes) -> None:
    """Adds all of `data` to a file, or on a full disk none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def briefly_locked(folder: Path) -> Iterator[None]:
    """Locks `folder` for a moment's work on a file that several learners write. It waits a few seconds at most."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".turn").open("a") as lock:
        deadline = time.monotonic() + _TURN_SECONDS
        # A learner that is frozen in its turn must not stop the others.
        while not try_lock(lock) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield


def try_lock(file: IO[str] | int) -> bool:
    """Locks a file until it is closed. Returns False if another process holds the lock."""
    descriptor = file if isinstance(file, int) else file.fileno()
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        elif _c_library().flock(descriptor, _EXCLUSIVE_AT_ONCE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except (BlockingIOError, PermissionError):
        return False
    return True


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def exclusive(folder: Path, user: str, lock_name: str = ".lock") -> Iterator[None]:
    """Makes `folder` and keeps other processes out of it. The kernel frees the lock however this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / lock_name).open("a")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another --root_dir.") from None
    with lock:
        if not try_lock(lock):
            raise ConfigError(f"Another {user} is using {folder}. Stop it, or choose another --root_dir.")
        yield
